// Moves one stream of frames from an upstream into a node. A follower, a root on etcd that copies
// from another root, and a restore from an archive all use it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "lib/replication/frame_applier.h"
#include "lib/replication/link.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

// Why only a snapshot can bring a node up to date. Nothing else causes a resync: the status of such
// a stream is OutOfRange, but that code has other meanings too.
enum class Resync : uint8_t {
  kNotNeeded,
  kLogTrimmed,  // The upstream's log no longer reaches back to this node. Another's may.
  kDiverged,    // This node has writes that the upstream's later generation lacks.
  kDamaged,     // This node's own data is damaged.
};

// Not thread-safe. After an error, only resync() may be called.
class StreamPump {
 public:
  struct Options {
    std::string upstream = {};  // Its name in the log. Without one, nothing is logged.
    absl::Duration silence_timeout = absl::InfiniteDuration();
    // How often to check whether the node has closed, if that does not close the link.
    absl::Duration poll_period = absl::InfiniteDuration();
  };

  // Sends the request, with the format that this node reads. The link must outlive the pump.
  StreamPump(Core& core, Link& link, const v1::FollowRequest& request, Options options);

  // Receives and applies frames until `done` is true after one.
  absl::Status RunUntil(absl::FunctionRef<bool()> done);
  // The two halves of one step, for a caller that has work to do between them.
  absl::Status Receive();
  absl::Status Apply(const ClockReading& upstream_clock = {});
  // Records that the stream must give way to a snapshot, and returns the error to end it with.
  absl::Status RequireSnapshot(Resync cause, const absl::Status& why);

  const v1::Frame& frame() const { return frame_; }
  const FrameApplier& applier() const { return applier_; }
  Resync resync() const { return resync_; }

 private:
  Core& core_;
  const Options options_;
  FrameApplier applier_;  // Before the stream, since it notes when the request is sent.
  const std::unique_ptr<FrameStream> stream_;
  v1::Frame frame_;
  Resync resync_ = Resync::kNotNeeded;
};

}  // namespace qs::internal
