// The background parts of a node, and the role that owns them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "qs/security.h"
#include "qs/stats.h"

namespace qs::v1 {
class Generation;
}

namespace qs::internal {

class FetchServer;
class RootWriter;

enum class MaintenanceMode : uint8_t {
  kPaced,       // What is due, spaced out so as not to keep the disk busy.
  kDue,         // All that is due.
  kEverything,  // Whether or not it is worth the work.
};

// Something that works on a core in the background, and lives as long as it.
class Component {
 public:
  virtual ~Component() = default;
  // Called once every component has been constructed.
  virtual void Start() {}
  // Does its periodic work on the caller's thread.
  virtual absl::Status Work(MaintenanceMode /*mode*/) { return absl::OkStatus(); }
  virtual void Report(NodeStats& /*stats*/) {}
  // Waits for its work to end. The core already refuses new calls.
  virtual void Stop() {}
};

// What a store, replica or proxy adds to a core. Each is defined in lib/api, and this is how the
// layers below reach it.
class RoleParts {
 public:
  virtual ~RoleParts() = default;

  // In the order in which they start. They stop in reverse. Those that the node lacks are null.
  virtual std::vector<Component*> components() = 0;
  // Null if the node can never take writes.
  virtual RootWriter* writer() { return nullptr; }
  // Null unless the node is a proxy.
  virtual FetchServer* relay() { return nullptr; }
  // Adds what only a follower knows to the node's own row of the tree.
  virtual void Describe(TreeNode& /*self*/) const {}
  // A server has begun to serve the node at `address`, under the name `database`.
  virtual void OnServed(const std::string& /*address*/, const std::string& /*database*/,
                        const Security& /*security*/) {}
  // Makes the running node the root of a new generation, and tells its former parent.
  virtual absl::Status Promote(uint64_t min_generation) = 0;
  // Passes a child's news of a later generation on to a replica's parent. Returns the generation
  // that has deposed the root above, or 0 if none is known to have.
  virtual uint64_t ForwardGeneration(const v1::Generation& /*news*/) { return 0; }
};

}  // namespace qs::internal
