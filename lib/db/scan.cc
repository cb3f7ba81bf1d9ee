#include "lib/db/scan.h"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/db/pending_items.h"
#include "lib/db/range_cursor.h"
#include "lib/db/read_path.h"
#include "lib/db/shared_view.h"
#include "lib/util/compression.h"
#include "lib/util/hash.h"
#include "lib/util/read_meter.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr size_t kPageBytes = size_t{1} << 20;
// A proxy fetches the values of a page together. Pages start this small and grow by this factor, so
// a scan that stops early has fetched little, and a long one makes few calls.
constexpr size_t kPageGrowth = 4;

// A small limit says how many items the caller wants, so one page can hold them all.
size_t FirstPageItems(const ScanOptions& options) {
  const bool small = options.limit != 0 && options.limit <= ItemSource::kPageItems;
  return small ? options.limit : kPageGrowth;
}

// A scan may take values from the hot table only until a resync replaces the view's data, which
// ends the era that this returns. It returns none if that has happened already. It does so, too, on
// a node that is no proxy, whose scan finds each value beside its key and has no use for the table.
std::optional<uint64_t> EraOf(PinnedView& pinned) {
  Core& core = pinned.core();
  if (core.value_source() == nullptr) return std::nullopt;
  const uint64_t era = core.cache().era();
  const auto view = pinned.Use();
  const auto current = core.db().Current();
  if (!view.ok() || !current.ok() || (*view)->database != *current) return std::nullopt;
  return era;
}

class LocalScan final : public ItemSource {
 public:
  LocalScan(std::shared_ptr<PinnedView> view, std::optional<uint64_t> era,
            const ScanOptions& options, size_t first_page_items)
      : view_(std::move(view)),
        core_(view_->core()),
        era_(era),
        keys_only_(options.keys_only),
        fetch_context_(FetchContext::Of(options.read)),
        cursor_(*view_, options),
        left_(options.limit == 0 ? UINT64_MAX : options.limit),
        page_items_(first_page_items) {}
  ~LocalScan() override { cursor_.Pause(); }

  bool TryNext(Item& item, int64_t& expires_micros) override {
    if (core_.closed() || !failure_.ok() || !page_.empty()) return false;
    if (items_ahead() == 0) {
      if (all_read()) return false;
      if (!values_in_table()) return ReadItems(item, expires_micros);
      ReadKeys();
      if (items_ahead() == 0) return false;
    }
    ItemAhead& ahead = ahead_[next_ahead_];
    std::string& value = item.entry.value;
    if (!values_in_table()) {
      value.swap(ahead.value);
    } else if (!FindInMemory(ahead.key, ahead.hash, ahead.id, Form::kDecoded, value)) {
      return false;
    }
    item.key.swap(ahead.key);
    item.entry.index = ahead.id.index;
    expires_micros = ahead.expires_micros;
    ++next_ahead_;
    return true;
  }

  absl::StatusOr<std::vector<StoredItem>> NextPage(Deadline deadline) override {
    if (core_.closed()) return ClosedError();
    UnreadKeysAhead();
    if (finished()) return std::vector<StoredItem>();
    QS_ASSIGN_OR_RETURN(const auto view, view_->Use());
    if (failure_.ok() && page_.empty()) failure_ = ReadPage(*view);
    QS_RETURN_IF_ERROR(failure_);
    QS_ASSIGN_OR_RETURN(std::vector<StoredItem> items,
                        page_.Complete(core_, *view->database, fetch_context_, deadline));
    for (const auto& [position, micros] : page_expiries_) items[position].expires_micros = micros;
    page_expiries_.clear();
    return items;
  }

  bool finished() const override {
    return all_read() && items_ahead() == 0 && page_.empty() && failure_.ok();
  }

  absl::Status Seek(std::string_view key, size_t unread) override {
    if (core_.closed()) return ClosedError();
    UnreadKeysAhead();
    run_items_ = 1;
    left_ += unread + page_.size();
    page_ = PendingItems();
    page_expiries_.clear();
    page_items_ = kPageGrowth;
    cursor_.Seek(key);
    return failure_;
  }

  Index index() const override { return view_->index(); }

 private:
  using Taken = RangeCursor::Taken;

  // An item that has been read before it was asked for. A proxy has yet to look for its value.
  struct ItemAhead {
    std::string key;
    std::string value;
    uint64_t hash = 0;
    ValueId id;
    int64_t expires_micros = 0;
  };

  bool all_read() const { return left_ == 0 || cursor_.at_end(); }
  bool values_in_table() const { return era_ && !keys_only_; }
  size_t items_ahead() const { return end_ahead_ - next_ahead_; }

  // Items are read in runs, which grow as the scan goes on. Returns the length of the next.
  size_t BeginRun(size_t most) {
    next_ahead_ = end_ahead_ = 0;
    const size_t count = std::min({run_items_, most, static_cast<size_t>(left_)});
    run_items_ = 2 * count;
    return count;
  }

  // The slots keep their buffers from run to run.
  ItemAhead& AddAhead(std::string_view key, const Record& record, size_t count) {
    if (ahead_.size() < count) ahead_.resize(count);
    ItemAhead& ahead = ahead_[end_ahead_++];
    ahead.key.assign(key);
    ahead.id = record.id;
    ahead.expires_micros = record.expires_micros;
    --left_;
    return ahead;
  }

  // Reads `item` and, while the iterator is locked anyway, the small ones that follow it.
  bool ReadItems(Item& item, int64_t& expires_micros) {
    constexpr size_t kMostItems = 8;
    constexpr size_t kMostBytesAhead = 4096;
    const size_t count = BeginRun(kMostItems);
    bool found = false;
    failure_ = cursor_.Walk([&](std::string_view key, const Record& record) {
      if (!found) {
        if (!DecodeValue(record, item.entry.value)) return Taken::kNo;
        item.key.assign(key);
        item.entry.index = record.id.index;
        expires_micros = record.expires_micros;
        --left_;
        found = true;
      } else if (keys_only_) {
        AddAhead(key, record, count - 1).value.clear();
      } else if (record.bytes && record.id.encoding == Encoding::kRaw &&
                 record.id.length <= kMostBytesAhead) {
        AddAhead(key, record, count - 1).value.assign(*record.bytes);
      } else {
        return Taken::kNo;
      }
      return end_ahead_ + 1 < count ? Taken::kAndGoOn : Taken::kAndStop;
    });
    return found;
  }

  // Finding a value in memory is mostly cache misses, so a proxy overlaps those of a run.
  void ReadKeys() {
    constexpr size_t kMostKeys = 16;
    const size_t count = BeginRun(kMostKeys);
    const HotReader& table = core_.cache().values();
    failure_ = cursor_.Walk([&](std::string_view key, const Record& record) {
      const uint64_t hash = Hash(key);
      table.PrefetchBucket(hash);
      if (fetch_context_.store) core_.value_source()->Prefetch(hash);
      AddAhead(key, record, count).hash = hash;
      return end_ahead_ < count ? Taken::kAndGoOn : Taken::kAndStop;
    });
    for (size_t i = 0; i < end_ahead_; ++i) table.PrefetchItem(ahead_[i].hash);
  }

  // Moves the cursor back to the first key that has been read ahead and not returned.
  void UnreadKeysAhead() {
    if (items_ahead() == 0) return;
    cursor_.Seek(ahead_[next_ahead_].key);
    left_ += items_ahead();
    next_ahead_ = end_ahead_ = 0;
  }

  // A proxy keeps its values apart from its keys, and memory is the cheapest place to find one.
  bool FindInMemory(std::string_view key, uint64_t hash, const ValueId& wanted, Form form,
                    std::string& bytes) {
    ValueId id;
    if (!FindInTable(core_, key, hash, form, fetch_context_.store, bytes, id) ||
        id.index != wanted.index || !core_.cache().StillIs(*era_)) {
      return false;
    }
    if (fetch_context_.store) core_.value_source()->NoteRead(hash);
    return true;
  }

  // False if the record must go through a page, which fetches values and reports damaged ones.
  bool DecodeValue(const Record& record, std::string& value) {
    if (keys_only_) {
      value.clear();
      return true;
    }
    if (!record.bytes) return false;
    ReadMeter::ChargeAnswer(record.id.length);
    if (record.id.encoding == Encoding::kRaw) {
      value.assign(*record.bytes);
      return true;
    }
    absl::StatusOr<std::string> decoded = Decompress(*record.bytes, record.id.length);
    if (!decoded.ok()) return false;
    core_.counters().Increment(Counter::kDecodes);
    value = *std::move(decoded);
    return true;
  }

  absl::StatusOr<Lookup> Resolve(const View& view, std::string_view key, const Record& record) {
    if (keys_only_) return Lookup(StoredEntry{.bytes = {}, .index = record.id.index});
    if (std::string bytes; era_ && FindInMemory(key, Hash(key), record.id, Form::kStored, bytes)) {
      return Lookup(ToStoredEntry(std::move(bytes), record.id));
    }
    if (fetch_context_.store && core_.value_source() != nullptr) {
      core_.value_source()->NoteRead(Hash(key));
    }
    return view.database->Resolve(key, record, &view);
  }

  absl::Status ReadPage(const View& view) {
    size_t bytes = 0;
    absl::Status resolved;
    const auto add = [&](std::string_view key, const Record& record) {
      absl::StatusOr<Lookup> found = Resolve(view, key, record);
      resolved = found.status();
      if (!found.ok()) return Taken::kNo;
      bytes += key.size() + found->id()->length;
      if (record.expires_micros != 0)
        page_expiries_.emplace_back(page_.size(), record.expires_micros);
      page_.Add(std::string(key), *std::move(found));
      const bool more = --left_ != 0 && page_.size() < page_items_ && bytes < kPageBytes;
      return more ? Taken::kAndGoOn : Taken::kAndStop;
    };
    if (!all_read()) QS_RETURN_IF_ERROR(cursor_.Walk(add));
    QS_RETURN_IF_ERROR(resolved);
    page_items_ = std::min(kPageGrowth * page_items_, kPageItems);
    // The page may now wait for a replica or for a remote caller.
    cursor_.Pause();
    return absl::OkStatus();
  }

  const std::shared_ptr<PinnedView> view_;
  Core& core_;                         // Kept alive by the view.
  const std::optional<uint64_t> era_;  // None if the hot table is not to be used.
  const bool keys_only_;
  const FetchContext fetch_context_;
  RangeCursor cursor_;
  std::vector<ItemAhead> ahead_;
  size_t next_ahead_ = 0;  // Those before it have been returned.
  size_t end_ahead_ = 0;
  uint64_t left_;      // How many more records the limit allows to be read.
  size_t page_items_;  // The most in the next page.
  size_t run_items_ = page_items_ == kPageGrowth ? 1 : page_items_;
  PendingItems page_;     // Read, and waiting for its values.
  absl::Status failure_;  // Of reading the disk, which is not tried again.
  // Of the items in `page_` that expire, each with its position.
  std::vector<std::pair<size_t, int64_t>> page_expiries_;
};

}  // namespace

std::unique_ptr<ItemSource> ScanView(std::shared_ptr<PinnedView> view, const ScanOptions& options) {
  const std::optional<uint64_t> era = EraOf(*view);
  return std::make_unique<LocalScan>(std::move(view), era, options, FirstPageItems(options));
}

std::unique_ptr<ItemSource> ScanView(std::shared_ptr<Core> core, View view,
                                     const ScanOptions& options) {
  auto pinned = std::make_shared<PinnedView>(std::move(core), std::move(view));
  const std::optional<uint64_t> era = EraOf(*pinned);
  return std::make_unique<LocalScan>(std::move(pinned), era, options, ItemSource::kPageItems);
}

absl::StatusOr<std::unique_ptr<ItemSource>> OpenScan(const std::shared_ptr<Core>& core,
                                                     const ScanOptions& options) {
  QS_RETURN_IF_ERROR(CheckAge(*core, options.read));
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<SharedView> view, SharedView::Current(*core));
  // This is what EraOf would give, but the shared view knows it already.
  const auto era =
      core->value_source() != nullptr ? std::optional(view->point().era) : std::nullopt;
  return std::make_unique<LocalScan>(std::shared_ptr<PinnedView>(view, &view->pinned()), era,
                                     options, FirstPageItems(options));
}

}  // namespace qs::internal
