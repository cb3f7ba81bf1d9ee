// What every part of a node may know: its options, its runtime, its role and whether it is open.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "lib/storage/engine.h"
#include "lib/util/runtime.h"
#include "qs/node.h"

namespace qs::internal {

class ValueSource;

struct CoreOptions {
  std::string dir;
  Role role = Role::kRoot;
  NodeOptions node = {};
  EngineOptions engine = {};
  Runtime* runtime = &Runtime::System();
  bool on_etcd = false;     // One of several roots.
  bool can_resync = false;  // It has somewhere to copy from, so it opens although it is damaged.
};

// Thread-safe.
class NodeContext {
 public:
  explicit NodeContext(CoreOptions options);

  const NodeOptions& options() const { return options_.node; }
  const CoreOptions& core_options() const { return options_; }
  Runtime& runtime() const { return *options_.runtime; }
  // Random for each opening.
  uint64_t id() const { return id_; }
  bool closed() const { return closed_; }
  void Log(LogLevel level, std::string line) const;

  Role role() const { return role_; }
  // No other node can have a write that this one lacks. A root on etcd can lag like a follower.
  bool sole_root() const { return role() == Role::kRoot && !options_.on_etcd; }
  // The later generation that has replaced this root; 0 if none has, or the node has reached it.
  uint64_t deposed_by() const { return deposed_by_; }
  // FailedPrecondition, with the ways out, unless this is a root that has not been deposed.
  absl::Status CheckLeads() const;
  // These two change only between commits; see succession.h.
  void BecomeRoot() { role_ = Role::kRoot; }
  void set_deposed_by(uint64_t generation) { deposed_by_ = generation; }

  // Where the values come from that the node does not hold. Null if it holds them all.
  ValueSource* value_source() const { return value_source_; }
  // Call it before the node starts.
  void set_value_source(ValueSource* source) { value_source_ = source; }

 protected:
  // Returns whether the node was open.
  bool MarkClosed() { return !closed_.exchange(true); }

 private:
  const CoreOptions options_;
  const uint64_t id_;
  ValueSource* value_source_ = nullptr;
  std::atomic<Role> role_;
  std::atomic<uint64_t> deposed_by_ = 0;
  std::atomic<bool> closed_ = false;
};

}  // namespace qs::internal
