#include "lib/db/scan.h"

#include <algorithm>
#include <utility>

#include "lib/db/pending_items.h"
#include "lib/db/read_path.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr size_t kPageItems = 256;
constexpr size_t kPageBytes = size_t{1} << 20;

// The first key beyond the range; empty if there is none.
std::string EndOf(const ScanOptions& options) {
  const std::string end = PrefixEnd(options.prefix);
  return end.empty() || (!options.end.empty() && options.end < end) ? options.end : end;
}

class LocalScan final : public ItemSource {
 public:
  LocalScan(std::shared_ptr<PinnedView> view, ScanOptions options)
      : view_(std::move(view)),
        core_(&view_->core()),
        options_(std::move(options)),
        fetch_context_(FetchContext::Of(options_.read)),
        end_(EndOf(options_)),
        left_(options_.limit == 0 ? UINT64_MAX : options_.limit),
        next_(std::max(options_.prefix, options_.begin)) {
    if (!end_.empty() && next_ >= end_) left_ = 0;
  }

  absl::StatusOr<std::vector<StoredItem>> NextPage(Deadline deadline) override {
    if (core_->closed()) return ClosedError();
    if (left_ == 0 && page_.empty() && failure_.ok()) return std::vector<StoredItem>();
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<View> view, view_->Use());
    if (failure_.ok() && page_.empty()) failure_ = ReadPage(*view);
    QS_RETURN_IF_ERROR(failure_);
    return page_.Complete(*core_, *view->database, fetch_context_, deadline);
  }

  Index index() const override { return view_->index(); }

 private:
  // Each page has an iterator of its own, since one that is kept also keeps write buffers and
  // files.
  absl::Status ReadPage(const View& view) {
    PendingItems items;
    Engine::Iterator it = view.database->engine().NewIterator(Column::kData, view.snapshot,
                                                              !options_.read.fill_cache, end_);
    size_t bytes = 0;
    for (it.Seek(next_);; it.Next()) {
      QS_RETURN_IF_ERROR(it.status());
      if (!it.valid()) {
        left_ = 0;
        break;
      }
      QS_ASSIGN_OR_RETURN(const Record record, Record::Decode(it.value()));
      Lookup found(StoredEntry{.bytes = {}, .index = record.id.index});
      if (!options_.keys_only) {
        QS_ASSIGN_OR_RETURN(found, view.database->Resolve(it.key(), record, &view));
        if (options_.read.fill_cache && core_->value_source() != nullptr) {
          core_->value_source()->NoteRead(Hash(it.key()));
        }
      }
      bytes += it.key().size() + found.id()->length;
      items.Add(std::string(it.key()), std::move(found));
      if (--left_ == 0 || items.size() == kPageItems || bytes >= kPageBytes) {
        next_ = std::string(it.key()) + '\0';
        break;
      }
    }
    page_ = std::move(items);
    return absl::OkStatus();
  }

  const std::shared_ptr<PinnedView> view_;
  Core* const core_;  // Kept alive by the view.
  const ScanOptions options_;
  const FetchContext fetch_context_;  // Owns the traceparent, which options_ only views.
  const std::string end_;
  uint64_t left_;
  std::string next_;  // Where the next page starts.
  PendingItems page_;
  absl::Status failure_;  // Of reading a page, which is not tried again.
};

}  // namespace

absl::StatusOr<View> CurrentView(const Core& core, const ReadOptions& options) {
  QS_RETURN_IF_ERROR(CheckAge(core, options));
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database, core.db().Readable());
  return View::Of(std::move(database));
}

std::unique_ptr<ItemSource> ScanView(std::shared_ptr<PinnedView> view, const ScanOptions& options) {
  return std::make_unique<LocalScan>(std::move(view), options);
}

std::unique_ptr<ItemSource> ScanView(std::shared_ptr<Core> core, View view,
                                     const ScanOptions& options) {
  return std::make_unique<LocalScan>(std::make_shared<PinnedView>(std::move(core), std::move(view)),
                                     options);
}

absl::StatusOr<std::unique_ptr<ItemSource>> OpenScan(const std::shared_ptr<Core>& core,
                                                     const ScanOptions& options) {
  QS_ASSIGN_OR_RETURN(View view, CurrentView(*core, options.read));
  return ScanView(core, std::move(view), options);
}

}  // namespace qs::internal
