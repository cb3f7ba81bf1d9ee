#include "lib/db/stored.h"

#include <utility>

#include "lib/util/compression.h"
#include "lib/util/process.h"
#include "lib/util/status.h"

namespace qs {

absl::StatusOr<Entry> Decode(StoredEntry stored) {
  if (stored.encoding == Encoding::kRaw && stored.bytes.size() == stored.length) {
    return Entry{std::move(stored.bytes), stored.index};
  }
  if (stored.encoding != Encoding::kZstd || stored.length > kMaxValueBytes) {
    return absl::DataLossError("a value does not match its recorded encoding and length");
  }
  QS_RETURN_IF_ERROR(internal::CheckProcess());  // A forked child must not take zstd's pool lock.
  QS_ASSIGN_OR_RETURN(std::string value, internal::Decompress(stored.bytes, stored.length));
  return Entry{std::move(value), stored.index};
}

namespace internal {
namespace {

class DecodingScanner final : public Scanner {
 public:
  DecodingScanner(Decoder decoder, std::unique_ptr<ItemSource> source, absl::Duration timeout)
      : decode_(std::move(decoder)), source_(std::move(source)), timeout_(timeout) {}
  ~DecodingScanner() override { LeakIfAbandoned(source_); }

  absl::StatusOr<std::optional<Item>> Next() override {
    absl::StatusOr<std::optional<Item>> item = Item();
    if (!TryNext(**item)) item = NextFromPage();
    return item;  // There is only this return, so that the item is built in the caller's place.
  }

  absl::StatusOr<bool> NextInto(Item& item) override {
    if (TryNext(item)) return true;
    QS_ASSIGN_OR_RETURN(std::optional<Item> next, NextFromPage());
    if (!next) return false;
    item = *std::move(next);
    return true;
  }

  absl::Status Seek(std::string_view key) override {
    QS_RETURN_IF_ERROR(CheckProcess());
    QS_RETURN_IF_ERROR(failure_);
    QS_RETURN_IF_ERROR(decode_.NoteScanStatus(source_->Seek(key, page_.size() - next_)));
    page_.clear();
    next_ = 0;
    return absl::OkStatus();
  }

  absl::Time expires() const override {
    return expires_micros_ == 0 ? absl::InfiniteFuture() : absl::FromUnixMicros(expires_micros_);
  }
  Index index() const override { return source_->index(); }

 private:
  bool TryNext(Item& item) {
    return !Abandoned() && failure_.ok() && next_ == page_.size() &&
           source_->TryNext(item, expires_micros_);
  }

  absl::StatusOr<std::optional<Item>> NextFromPage() {
    QS_RETURN_IF_ERROR(CheckProcess());
    QS_RETURN_IF_ERROR(failure_);
    absl::StatusOr<std::optional<Item>> item = TakeFromPage();
    if (!item.ok()) failure_ = decode_.NoteScanStatus(item.status());
    return item;
  }

  absl::StatusOr<std::optional<Item>> TakeFromPage() {
    if (next_ == page_.size()) {
      QS_ASSIGN_OR_RETURN(page_, source_->NextPage(Deadline::After(timeout_)));
      next_ = 0;
      if (page_.empty()) return std::nullopt;
    }
    StoredItem& item = page_[next_++];
    expires_micros_ = item.expires_micros;
    QS_ASSIGN_OR_RETURN(std::optional<Entry> entry, decode_(std::move(item.entry)));
    if (!entry) return absl::DataLossError("a scan returned a key without an entry");
    return Item{std::move(item.key), *std::move(entry)};
  }

  const Decoder decode_;
  std::unique_ptr<ItemSource> source_;
  const absl::Duration timeout_;
  std::vector<StoredItem> page_;
  size_t next_ = 0;
  int64_t expires_micros_ = 0;
  absl::Status failure_;
};

class DecodingSnapshot final : public Snapshot {
 public:
  DecodingSnapshot(Decoder decoder, std::unique_ptr<SnapshotSource> source)
      : decode_(std::move(decoder)), source_(std::move(source)) {}
  ~DecodingSnapshot() override { LeakIfAbandoned(source_); }

  Index index() const override { return source_->index(); }

  Result Get(std::string_view key, const ReadOptions& options) override {
    QS_ASSIGN_OR_RETURN(Entries found, MultiGet({std::string(key)}, options));
    return std::move(found.entries.front());
  }

  absl::StatusOr<Entries> MultiGet(const std::vector<std::string>& keys,
                                   const ReadOptions& options) override {
    QS_RETURN_IF_ERROR(CheckProcess());
    return decode_(source_->MultiGet(keys, options));
  }

  absl::StatusOr<std::unique_ptr<Scanner>> Scan(const ScanOptions& options) override {
    QS_RETURN_IF_ERROR(CheckProcess());
    return decode_.Wrap(source_->Scan(options), options.read.timeout);
  }

 private:
  const Decoder decode_;
  std::unique_ptr<SnapshotSource> source_;
};

class DecodingWatcher final : public Watcher {
 public:
  DecodingWatcher(Decoder decoder, std::unique_ptr<EventSource> source)
      : decode_(std::move(decoder)), source_(std::move(source)) {}
  ~DecodingWatcher() override { LeakIfAbandoned(source_); }

  absl::StatusOr<WatchEvent> Next(absl::Duration timeout) override {
    QS_RETURN_IF_ERROR(CheckProcess());
    QS_RETURN_IF_ERROR(failure_);
    cursor_before_ = source_->cursor();
    QS_ASSIGN_OR_RETURN(StoredEvent stored, source_->Next(Deadline::After(timeout)));
    WatchEvent event{stored.kind, {}, stored.cursor};
    event.changes.reserve(stored.changes.size());
    for (StoredItem& item : stored.changes) {
      Result entry = decode_(std::move(item.entry));
      if (!entry.ok()) return failure_ = entry.status();  // Going on would skip the event.
      event.changes.push_back({std::move(item.key), *std::move(entry)});
    }
    return event;
  }

  std::optional<Cursor> cursor() const override {
    return failure_.ok() ? source_->cursor() : cursor_before_;
  }

  void Cancel() override {
    if (!Abandoned()) source_->Cancel();
  }

  absl::Status OnReady(std::function<void()> ready) override {
    QS_RETURN_IF_ERROR(CheckProcess());
    failure_.ok() ? source_->OnReady(std::move(ready)) : ready();
    return absl::OkStatus();
  }

 private:
  const Decoder decode_;
  std::unique_ptr<EventSource> source_;
  absl::Status failure_;
  std::optional<Cursor> cursor_before_;
};

}  // namespace

Result Decoder::operator()(StoredResult stored) const {
  QS_ASSIGN_OR_RETURN(std::optional<StoredEntry> entry, std::move(stored));
  if (!entry) return std::nullopt;
  if (entry->encoding != Encoding::kRaw && count_) count_();
  return Decode(*std::move(entry));
}

absl::StatusOr<Entries> Decoder::operator()(absl::StatusOr<StoredItems> stored) const {
  QS_RETURN_IF_ERROR(stored.status());
  Entries decoded{{}, stored->index};
  decoded.entries.reserve(stored->items.size());
  for (StoredItem& item : stored->items) {
    QS_ASSIGN_OR_RETURN(decoded.entries.emplace_back(), (*this)(std::move(item.entry)));
  }
  return decoded;
}

absl::StatusOr<std::unique_ptr<Scanner>> Decoder::Wrap(
    absl::StatusOr<std::unique_ptr<ItemSource>> source, absl::Duration timeout) const {
  QS_RETURN_IF_ERROR(source.status());
  return std::make_unique<DecodingScanner>(*this, *std::move(source), timeout);
}

absl::StatusOr<std::unique_ptr<Snapshot>> Decoder::Wrap(
    absl::StatusOr<std::unique_ptr<SnapshotSource>> source) const {
  QS_RETURN_IF_ERROR(source.status());
  return std::make_unique<DecodingSnapshot>(*this, *std::move(source));
}

std::unique_ptr<Watcher> Decoder::Wrap(std::unique_ptr<EventSource> source) const {
  return std::make_unique<DecodingWatcher>(*this, std::move(source));
}

}  // namespace internal
}  // namespace qs
