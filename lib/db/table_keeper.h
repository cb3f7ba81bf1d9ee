// The background work on a node's hot table: loading it, tidying it and saving its hot set.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "lib/db/core.h"
#include "lib/db/maintenance_task.h"

namespace qs::internal {

class TableKeeper final : public Component {
 public:
  explicit TableKeeper(Core& core);

  // Before Start, on a proxy with pinned prefixes. `holds_pinned` says whether all their values are
  // on its disk.
  void set_holds_pinned(std::function<bool()> holds_pinned) {
    holds_pinned_ = std::move(holds_pinned);
  }

  void Start() override;
  absl::Status Work(MaintenanceMode mode) override;
  void Report(NodeStats& stats) override;
  void Stop() override;

 private:
  static constexpr uint64_t kNoEra = UINT64_MAX;

  bool loads() const { return core_.cache().table().enabled() && !core_.options().read_only; }
  bool loaded() const { return core_.cache().StillIs(loaded_era_); }
  bool PinnedAreDue() const { return holds_pinned_ && !loaded_pinned_ && holds_pinned_(); }
  // Whether a table that was too small may hold more now.
  bool RoomHasAppeared();
  absl::Status LoadIfDue();
  absl::Status Load(bool only_pinned);
  absl::Status Tidy(MaintenanceMode mode);
  absl::Status Save();

  Core& core_;
  std::function<bool()> holds_pinned_;
  std::atomic<uint64_t> loaded_era_ = kNoEra;
  std::atomic<bool> loaded_pinned_ = false;
  // The table has turned values away since it was last loaded in full.
  std::atomic<bool> incomplete_ = false;
  Deadline reload_at_ = Deadline::Now();  // Used only by loading, as is the next.
  Deadline save_at_ = Deadline::Now();

  MaintenanceTask loading_;
  MaintenanceTask tidying_;
  std::optional<CommitNotifier::Subscription> on_change_;
};

}  // namespace qs::internal
