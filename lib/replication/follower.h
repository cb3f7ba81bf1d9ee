// Keeps a replica or proxy attached to one of its upstreams.
#pragma once

#include <atomic>
#include <optional>
#include <thread>
#include <vector>

#include "lib/node/core.h"
#include "lib/replication/link.h"

namespace qs::internal {

class Follower final : public Component {
 public:
  // The values that a proxy wants with a snapshot.
  struct Window {
    absl::Duration age;
    uint64_t bytes = 0;
  };

  Follower(Core& core, std::vector<Peer> upstreams, FollowOptions options,
           std::optional<Window> window);

  void Start() override;
  void Report(NodeStats& stats) override;
  void Stop() override;

  // Ends the pause between two attempts.
  void RetryNow();

 private:
  void Run();
  // Returns why the stream ended.
  absl::Status Follow(Peer& upstream, bool snapshot);
  absl::Status CheckUseful(const v1::Frame& frame, bool caught_up) const;
  void NoteFailure(const Peer& upstream, const absl::Status& status);

  Core& core_;
  std::vector<Peer> upstreams_;
  const FollowOptions options_;
  const std::optional<Window> window_;

  std::atomic<bool> retry_now_ = false;
  std::atomic<Index> parent_index_ = 0;
  std::atomic<uint64_t> received_bytes_ = 0;

  // Used only by the thread.
  std::vector<std::string> failures_;  // The last of each upstream, since following last worked.
  bool advanced_ = false;              // By the current attempt.
  bool copied_ = false;                // Some of a snapshot, likewise.
  std::thread thread_;
};

}  // namespace qs::internal
