// How a node reaches another. gRPC implements it, and tests replace it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "lib/util/deadline.h"

namespace qs::v1 {
class FetchReply;
class FetchRequest;
class FollowRequest;
class Frame;
}  // namespace qs::v1

namespace qs::internal {

class FrameStream {
 public:
  virtual ~FrameStream() = default;

  // False if the deadline passes first. The stream ends only with an error.
  virtual absl::StatusOr<bool> Read(v1::Frame& frame, Deadline deadline) = 0;
};

// Thread-safe. It must outlive its streams.
class Link {
 public:
  using Cancel = std::function<void()>;
  using OnReply = std::function<void(absl::StatusOr<v1::FetchReply>)>;

  virtual ~Link() = default;

  // Such as an archive: followed only while no other upstream answers.
  virtual bool IsLastResort() const { return false; }

  // Waits for a connection, or for an attempt to fail.
  virtual void Connect(Deadline deadline) = 0;
  virtual std::unique_ptr<FrameStream> Follow(const v1::FollowRequest& request) = 0;
  // Calls `done` once, on another thread, by the deadline. `done` must not block.
  virtual Cancel Fetch(const v1::FetchRequest& request, Deadline deadline, OnReply done) = 0;
  // Fails every call, in progress or to come.
  virtual void Close() = 0;
};

// Checks the address and does not wait for the network.
using Dialer = std::function<absl::StatusOr<std::unique_ptr<Link>>(const std::string& address)>;

}  // namespace qs::internal
