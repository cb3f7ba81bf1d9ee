// Builds the key filter, and builds it again as keys come and go.
#pragma once

#include <atomic>
#include <optional>

#include "lib/node/chore.h"
#include "lib/node/core.h"

namespace qs::internal {

class FilterKeeper final : public Component {
 public:
  explicit FilterKeeper(Core& core);

  void Start() override;
  absl::Status Work(Effort effort) override { return chore_.Run(effort); }
  void Report(NodeStats& stats) override { stats.filter_rebuilds = rebuilds_; }
  void Stop() override;

 private:
  // A filter saved at a clean close, which lacks only the keys logged after `index`.
  struct Saved {
    KeyFilter::Draft filter;
    uint64_t keys = 0;
    Index index = 0;
  };

  absl::Status Keep(Effort effort);
  absl::Status Rebuild(const std::shared_ptr<Database>& database,
                       const std::optional<Saved>& saved);
  absl::Status AddAllKeys(const View& view, BloomFilter& filter) const;
  std::optional<Saved> Load(const Database& database) const;
  absl::Status Save(const Database& database) const;

  Core& core_;
  std::atomic<uint64_t> rebuilds_ = 0;
  // Used only by the chore.
  bool looked_for_saved_ = false;
  Index index_seen_ = 0;
  Deadline rested_ = Deadline::Now();
  Chore chore_;
};

}  // namespace qs::internal
