#include "lib/db/scan.h"

#include <algorithm>
#include <utility>

#include "lib/db/pending_items.h"
#include "lib/db/range_cursor.h"
#include "lib/db/read_path.h"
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

class LocalScan final : public ItemSource {
 public:
  LocalScan(std::shared_ptr<PinnedView> view, const ScanOptions& options, size_t first_page_items)
      : view_(std::move(view)),
        core_(view_->core()),
        keys_only_(options.keys_only),
        fetch_context_(FetchContext::Of(options.read)),
        cursor_(*view_, options),
        left_(options.limit == 0 ? UINT64_MAX : options.limit),
        page_items_(first_page_items) {}
  ~LocalScan() override { cursor_.Pause(); }

  void TryNext(std::optional<Item>& item) override {
    if (core_.closed() || !failure_.ok() || !page_.empty() || all_read()) return;
    absl::Status status = cursor_.Step([&](std::string_view key, const Record& record) {
      std::optional<std::string> value = ValueWithoutFetch(record);
      if (!value) return false;
      item.emplace(Item{std::string(key), {*std::move(value), record.id.index}});
      --left_;
      return true;
    });
    if (!status.ok()) failure_ = std::move(status);
  }

  absl::StatusOr<std::vector<StoredItem>> NextPage(Deadline deadline) override {
    if (core_.closed()) return ClosedError();
    if (finished()) return std::vector<StoredItem>();
    QS_ASSIGN_OR_RETURN(const auto view, view_->Use());
    if (failure_.ok() && page_.empty()) failure_ = ReadPage(*view);
    QS_RETURN_IF_ERROR(failure_);
    return page_.Complete(core_, *view->database, fetch_context_, deadline);
  }

  bool finished() const override { return all_read() && page_.empty() && failure_.ok(); }

  absl::Status Seek(std::string_view key, size_t unread) override {
    if (core_.closed()) return ClosedError();
    left_ += unread + page_.size();
    page_ = PendingItems();
    page_items_ = kPageGrowth;
    cursor_.Seek(key);
    return failure_;
  }

  Index index() const override { return view_->index(); }

 private:
  bool all_read() const { return left_ == 0 || cursor_.at_end(); }

  // None if the record must go through a page, which fetches values and reports damaged ones.
  std::optional<std::string> ValueWithoutFetch(const Record& record) {
    if (keys_only_) return std::string();
    if (!record.bytes) return std::nullopt;
    ReadMeter::ChargeAnswer(record.id.length);
    if (record.id.encoding == Encoding::kRaw) return std::string(*record.bytes);
    absl::StatusOr<std::string> value = Decompress(*record.bytes, record.id.length);
    if (!value.ok()) return std::nullopt;
    core_.counters().Increment(Counter::kDecodes);
    return *std::move(value);
  }

  absl::StatusOr<Lookup> Resolve(const View& view, std::string_view key, const Record& record) {
    if (keys_only_) return Lookup(StoredEntry{.bytes = {}, .index = record.id.index});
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
      if (!found.ok()) return false;
      bytes += key.size() + found->id()->length;
      page_.Add(std::string(key), *std::move(found));
      --left_;
      return true;
    };
    while (!all_read() && page_.size() < page_items_ && bytes < kPageBytes) {
      QS_RETURN_IF_ERROR(cursor_.Step(add));
      QS_RETURN_IF_ERROR(resolved);
    }
    page_items_ = std::min(kPageGrowth * page_items_, kPageItems);
    // The page may now wait for a replica or for a remote caller.
    cursor_.Pause();
    return absl::OkStatus();
  }

  const std::shared_ptr<PinnedView> view_;
  Core& core_;  // Kept alive by the view.
  const bool keys_only_;
  const FetchContext fetch_context_;
  RangeCursor cursor_;
  uint64_t left_;         // How many more records the limit allows to be read.
  size_t page_items_;     // The most in the next page.
  PendingItems page_;     // Read, and waiting for its values.
  absl::Status failure_;  // Of reading the disk, which is not tried again.
};

}  // namespace

absl::StatusOr<View> CurrentView(const Core& core, const ReadOptions& options) {
  QS_RETURN_IF_ERROR(CheckAge(core, options));
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database, core.db().Readable());
  return View::Of(std::move(database));
}

std::unique_ptr<ItemSource> ScanView(std::shared_ptr<PinnedView> view, const ScanOptions& options) {
  return std::make_unique<LocalScan>(std::move(view), options, FirstPageItems(options));
}

std::unique_ptr<ItemSource> ScanView(std::shared_ptr<Core> core, View view,
                                     const ScanOptions& options) {
  return std::make_unique<LocalScan>(std::make_shared<PinnedView>(std::move(core), std::move(view)),
                                     options, ItemSource::kPageItems);
}

absl::StatusOr<std::unique_ptr<ItemSource>> OpenScan(const std::shared_ptr<Core>& core,
                                                     const ScanOptions& options) {
  QS_ASSIGN_OR_RETURN(View view, CurrentView(*core, options.read));
  return ScanView(std::make_shared<PinnedView>(core, std::move(view)), options);
}

}  // namespace qs::internal
