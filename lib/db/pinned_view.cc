#include "lib/db/pinned_view.h"

#include <utility>

namespace qs::internal {

PinnedView::PinnedView(std::shared_ptr<Core> core, View view)
    : core_(std::move(core)),
      index_(view.head.index),
      replaced_before_(view.database->replaced_bytes()),
      used_at_seconds_(UptimeSeconds()) {
  const Database* database = view.database.get();
  view_ = core_->handles().Grant(std::make_shared<View>(std::move(view)),
                                 [this, database] { return Expire(*database); });
}

absl::StatusOr<std::shared_ptr<View>> PinnedView::Use() {
  used_at_seconds_ = UptimeSeconds();
  absl::StatusOr<std::shared_ptr<View>> view = view_.Use();
  if (view.ok() || !expired_ || core_->closed()) return view;
  return absl::OutOfRangeError(fmt::format(
      "the scan or snapshot at index {} is too old: it was left unused for {} while it kept more "
      "than {} MiB of replaced data on disk; start a new one",
      index_, absl::FormatDuration(kLongestPause), kPinnedBytes >> 20));
}

bool PinnedView::Expire(const Database& database) {
  if (touched_.exchange(false)) used_at_seconds_ = UptimeSeconds();
  if (absl::Seconds(UptimeSeconds() - used_at_seconds_) < kLongestPause) return false;
  const absl::StatusOr<std::shared_ptr<Database>> current = core_->db().Current();
  if (!current.ok()) return false;
  const Engine& engine = database.engine();
  if (current->get() == &database) {
    const uint64_t pinned = database.replaced_bytes() - replaced_before_;
    expired_ = pinned > kPinnedBytes && pinned > engine.TableBytes(Column::kData) / 4;
  } else {
    // After a resync, a view keeps all of the old data.
    uint64_t pinned = database.unflushed_bytes();
    for (size_t i = 0; i < kColumns; ++i) pinned += engine.TableBytes(static_cast<Column>(i));
    expired_ = pinned > kPinnedBytes;
  }
  return expired_;
}

}  // namespace qs::internal
