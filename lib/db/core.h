// The parts that a node of any role has, and their lifetime.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/db/commit_notifier.h"
#include "lib/db/component.h"
#include "lib/db/freshness.h"
#include "lib/db/handle_registry.h"
#include "lib/db/local_db.h"
#include "lib/db/log_holds.h"
#include "lib/db/node_context.h"
#include "lib/db/read_cache.h"
#include "lib/db/topology.h"
#include "lib/db/value_source.h"
#include "lib/storage/memory_pool.h"
#include "lib/util/per_thread.h"

namespace qs::internal {

class LogTail;
class WatchRegistry;

enum class Counter : uint8_t {
  kAbsentByFilter,
  kAbsentByDisk,
  kHotHits,
  kDiskHits,
  kMisses,
  kReadsRefused,
  kReadsFailed,
  kDecodes,
  kEntriesEncoded,
};

// Thread-safe once started.
class Core : public NodeContext, public std::enable_shared_from_this<Core> {
 public:
  static absl::StatusOr<std::shared_ptr<Core>> Open(CoreOptions options);
  ~Core();

  // Takes the role's parts, and starts them.
  void Start(std::unique_ptr<RoleParts> parts);
  void Close();
  // Does the periodic work of every part on the caller's thread.
  absl::Status Work(MaintenanceMode mode);

  RoleParts& parts() const { return *parts_; }
  LocalDb& db() const { return db_; }
  ReadCache& cache() const { return cache_; }
  MemoryPool::Share& memory() const { return *memory_; }
  CommitNotifier& notifier() const { return notifier_; }
  Freshness& freshness() const { return freshness_; }
  LogTail& log_tail() const { return *log_tail_; }
  WatchRegistry& watchers() const { return *watchers_; }
  Topology& topology() const { return topology_; }
  HandleRegistry& handles() { return handles_; }
  LogHolds& log_holds() { return log_holds_; }
  PerThreadCounters<Counter>& counters() { return counters_; }

  Index index() const { return notifier_.index(); }
  bool ready() const { return notifier_.ready(); }
  Position position() const;
  // IndexWait does the same without a thread.
  absl::Status WaitFor(Index index, Deadline deadline) const;
  // What a wait for `index` that ended now would return. It does not take the notifier's lock.
  absl::Status CheckReached(Index index) const;
  // Whether a read with these options has a max_age, its own or the node's.
  bool LimitsAge(const ReadOptions& options) const {
    return options.max_age != absl::InfiniteDuration() || has_default_max_age_;
  }

  NodeStats Stats();
  // This node and all that follow it.
  std::vector<TreeNode> Tree() const;

 private:
  Core(CoreOptions options, std::unique_ptr<HotTable> hot_table,
       std::unique_ptr<MemoryPool::Share> memory);

  const std::unique_ptr<MemoryPool::Share> memory_;
  // Each part guards its own state, so even a const core hands it out.
  mutable ReadCache cache_;
  const bool has_default_max_age_ = options().max_age != absl::InfiniteDuration();
  PerThreadCounters<Counter> counters_;
  mutable CommitNotifier notifier_;
  mutable Freshness freshness_{*this};
  mutable Topology topology_{*this};
  const std::unique_ptr<LogTail> log_tail_;
  const std::unique_ptr<WatchRegistry> watchers_;
  mutable LocalDb db_{*this, cache_, notifier_, freshness_, topology_, *log_tail_, *watchers_};
  HandleRegistry handles_{runtime()};
  LogHolds log_holds_{runtime()};

  Mutex close_mu_;
  std::unique_ptr<RoleParts> parts_;
  std::vector<Component*> components_;  // Those of `parts_`.
};

}  // namespace qs::internal
