#include "lib/db/local_snapshot.h"

#include <utility>

#include "lib/db/read_path.h"
#include "lib/db/scan.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

class LocalSnapshot final : public SnapshotSource {
 public:
  LocalSnapshot(std::shared_ptr<Core> core, View view, absl::Duration fresh_at)
      : core_(std::move(core)),
        index_(view.head.index),
        fresh_at_(fresh_at),
        view_(std::make_shared<PinnedView>(core_, std::move(view))) {}

  Index index() const override { return index_; }

  absl::StatusOr<StoredItems> MultiGet(const std::vector<std::string>& keys,
                                       const ReadOptions& options) override {
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<View> view, Use(options));
    return ReadManyAt(*core_, *view, keys, options);
  }

  absl::StatusOr<std::unique_ptr<ItemSource>> Scan(const ScanOptions& options) override {
    QS_RETURN_IF_ERROR(Use(options.read).status());
    return ScanView(view_, options);
  }

 private:
  absl::StatusOr<std::shared_ptr<View>> Use(const ReadOptions& options) const {
    if (core_->closed()) return ClosedError();
    QS_RETURN_IF_ERROR(CheckMaxAge(*core_, options, core_->freshness().AgeSince(fresh_at_)));
    return view_->Use();
  }

  const std::shared_ptr<Core> core_;
  const Index index_;
  const absl::Duration fresh_at_;
  const std::shared_ptr<PinnedView> view_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<SnapshotSource>> OpenSnapshot(const std::shared_ptr<Core>& core,
                                                             const ReadOptions& options) {
  const absl::Duration fresh_at = core->freshness().fresh_at();
  QS_ASSIGN_OR_RETURN(View view, CurrentView(*core, options));
  return std::make_unique<LocalSnapshot>(core, std::move(view), fresh_at);
}

}  // namespace qs::internal
