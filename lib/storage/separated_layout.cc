// The layout of proxies: key/value separation. Keys stay, while values come and go as in a cache.
#include <utility>

#include "lib/storage/layout.h"
#include "lib/storage/transaction.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// Carries over the cached values that are still current, so that a resync leaves the cache warm.
class SeparatedSink final : public SnapshotSink {
 public:
  SeparatedSink(Database& database, const Database& old, AdmitValue admit)
      : database_(database),
        admit_(std::move(admit)),
        lineage_(database.lineage()),
        old_lineage_(old.lineage()),
        old_values_(old.engine().NewIterator(Column::kValues, nullptr, /*bulk=*/true)),
        keys_(database.engine(), Column::kData),
        values_(database.engine(), Column::kValues),
        value_bytes_(old.value_bytes()) {
    old_values_.Seek("");
  }

  absl::Status Add(std::string_view key, const Record& record) override {
    if (record.expires_micros != 0) QS_RETURN_IF_ERROR(database_.RaiseFormat(kNewestFormat));
    encoded_.clear();
    record.WithoutValue().AppendTo(encoded_);
    QS_RETURN_IF_ERROR(keys_.Add(key, encoded_));
    if (WasCached(key, record.id)) return values_.Add(key, old_values_.value());
    if (!record.bytes) return absl::OkStatus();
    const uint64_t bytes = key.size() + record.bytes->size();
    if (!admit_(key, bytes, value_bytes_)) return absl::OkStatus();
    value_bytes_ += bytes;
    return values_.Add(key, record.Encode());
  }

  absl::Status Finish() override {
    QS_RETURN_IF_ERROR(keys_.Finish());
    QS_RETURN_IF_ERROR(values_.Finish());
    database_.MeasureValues();
    return absl::OkStatus();
  }

 private:
  // Whether the old database had this very version cached; if so, `old_values_` is left at it. An
  // error in reading the old values only ends their reuse.
  bool WasCached(std::string_view key, const ValueId& id) {
    while (old_values_.valid() && old_values_.key() < key) old_values_.Next();
    if (!old_values_.valid() || old_values_.key() != key) return false;
    const absl::StatusOr<Record> held = Record::Decode(old_values_.value());
    return held.ok() && held->id == id &&
           old_lineage_->EpochAt(id.index) == lineage_->EpochAt(id.index);
  }

  Database& database_;
  const AdmitValue admit_;
  const std::shared_ptr<const Lineage> lineage_;
  const std::shared_ptr<const Lineage> old_lineage_;
  Engine::Iterator old_values_;
  Engine::TableWriter keys_;
  Engine::TableWriter values_;
  uint64_t value_bytes_;
  std::string encoded_;
};

// A cached value that cannot be read is only a miss.
Lookup ReadCached(const Database& database, std::string_view key, const View* view) {
  return database.Read(Column::kValues, key, view != nullptr ? view->snapshot : nullptr)
      .value_or(Lookup());
}

}  // namespace

class SeparatedLayout final : public Layout {
 public:
  bool separated() const override { return true; }

  absl::StatusOr<Lookup> Find(const Database& database, std::string_view key,
                              const View* view) const override {
    const Index before = database.index();
    if (view == nullptr) {
      // Every commit overwrites or removes the values of its keys, so a cached value is current.
      Lookup cached = ReadCached(database, key, nullptr);
      if (!cached.absent()) return cached;
    }
    absl::StatusOr<Lookup> found =
        database.Read(Column::kData, key, view != nullptr ? view->snapshot : nullptr);
    if (!found.ok() || found->reference() == nullptr) return found;
    // The cache was searched just now, and only a commit since then can have changed the answer.
    if (view == nullptr && found->reference()->index <= before) return found;
    return Resolve(database, key, *found->reference(), view);
  }

  absl::StatusOr<Lookup> Resolve(const Database& database, std::string_view key, const ValueId& id,
                                 const View* view) const override {
    Lookup cached = ReadCached(database, key, view);
    if (cached.id() == id) return cached;
    return view != nullptr ? Resolve(database, key, id, nullptr) : Lookup(id);
  }

  absl::Status Retire(Transaction& /*transaction*/, const LogEntry& /*entry*/) const override {
    return absl::OkStatus();
  }

  std::string_view LogRecord(const LogEntry& entry, std::string_view /*encoded*/,
                             std::string& buffer) const override {
    return buffer = entry.EncodeWithoutValues();
  }

  void Apply(Transaction& transaction, const Mutation& mutation) const override {
    const auto& [key, record] = mutation;
    Engine::WriteSet& writes = transaction.writes_;
    if (record) {
      transaction.Put(Column::kData, key, record->WithoutValue());
    } else {
      writes.Delete(Column::kData, key);
    }
    const bool seen_here = transaction.known_.contains(key);
    const bool may_exist = seen_here || transaction.hooks_.may_exist(transaction.hashes_.back());
    const uint64_t bytes = key.size() + (record ? record->bytes->size() : 0);
    // A proxy does not read what it replaces, so it takes the old value to be as large as the new.
    if (may_exist) transaction.replaced_bytes_ += bytes;
    const uint64_t used_bytes = transaction.database().value_bytes() + writes.value_bytes();
    if (record && transaction.hooks_.keep_value(key, bytes, used_bytes)) {
      transaction.Put(Column::kValues, key, *record);
    } else if (may_exist) {
      writes.Delete(Column::kValues, key);
    }
  }

  std::unique_ptr<SnapshotSink> NewSnapshotSink(Database& database, const Database& old,
                                                AdmitValue admit) const override {
    return std::make_unique<SeparatedSink>(database, old, std::move(admit));
  }
};

const Layout& Layout::Separated() {
  static const auto* const layout = new SeparatedLayout;
  return *layout;
}

}  // namespace qs::internal
