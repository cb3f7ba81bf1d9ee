// The layout of roots and replicas: every value, and its earlier versions in the MVCC column.
#include "lib/storage/expiry_index.h"
#include "lib/storage/layout.h"
#include "lib/storage/transaction.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

class FullSink final : public SnapshotSink {
 public:
  explicit FullSink(Database& database)
      : data_(database.engine(), Column::kData), expiries_(database) {}

  absl::Status Add(std::string_view key, const Record& record) override {
    QS_RETURN_IF_ERROR(expiries_.Add(key, record));
    encoded_.clear();
    record.AppendTo(encoded_);
    return data_.Add(key, encoded_);
  }
  absl::Status Finish() override {
    QS_RETURN_IF_ERROR(expiries_.Flush());
    return data_.Finish();
  }

 private:
  Engine::TableWriter data_;
  ExpiryIndexWriter expiries_;
  std::string encoded_;
};

}  // namespace

class FullLayout final : public Layout {
 public:
  bool separated() const override { return false; }

  absl::StatusOr<Lookup> Find(const Database& database, std::string_view key,
                              const View* view) const override {
    absl::StatusOr<Lookup> found =
        database.Read(Column::kData, key, view != nullptr ? view->snapshot : nullptr);
    if (!found.ok() || found->reference() == nullptr) return found;
    return Resolve(database, key, *found->reference(), view);
  }

  absl::StatusOr<Lookup> Resolve(const Database& database, std::string_view key,
                                 const ValueId& /*id*/, const View* /*view*/) const override {
    return database.engine().health().Note(
        Column::kData, absl::DataLossError(fmt::format("key {} has lost its value", Quote(key))));
  }

  absl::Status Retire(Transaction& transaction, const LogEntry& entry) const override {
    for (const Mutation& mutation : entry.mutations) {
      QS_ASSIGN_OR_RETURN(const std::optional<Record> old, transaction.Current(mutation.key));
      if (old) transaction.Retire(mutation.key, *old);
    }
    return absl::OkStatus();
  }

  std::string_view LogRecord(const LogEntry& /*entry*/, std::string_view encoded,
                             std::string& /*buffer*/) const override {
    return encoded;
  }

  void Apply(Transaction& transaction, const Mutation& mutation) const override {
    if (!mutation.record) return transaction.writes_.Delete(Column::kData, mutation.key);
    transaction.Put(Column::kData, mutation.key, *mutation.record);
    if (const int64_t expires = mutation.record->expires_micros; expires != 0) {
      transaction.writes_.Put(Column::kMeta, Expiry{expires, mutation.key}.Key(), "");
    }
  }

  std::unique_ptr<SnapshotSink> NewSnapshotSink(Database& database, const Database& /*old*/,
                                                AdmitValue /*admit*/) const override {
    return std::make_unique<FullSink>(database);
  }
};

const Layout& Layout::Full() {
  static const auto* const layout = new FullLayout;
  return *layout;
}

}  // namespace qs::internal
