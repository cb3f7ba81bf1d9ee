#include "lib/db/core.h"

#include <sys/utsname.h>

#include <utility>

#include "lib/db/log_tail.h"
#include "lib/db/watch_registry.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr const char* kFollowerRemedy =
    "the node copies the data again by itself, once it is running and reaches an upstream";

// Gives the node a pool of its own if it shares none.
absl::StatusOr<std::unique_ptr<MemoryPool::Share>> ShareMemory(CoreOptions& options) {
  constexpr size_t kBudgetBytes = size_t{512} << 20;
  constexpr size_t kBesideFixedTableBytes = size_t{448} << 20;
  const std::optional<size_t> fixed = options.node.hot_table_bytes;
  if (options.engine.memory != nullptr) return options.engine.memory->NewShare(fixed);
  options.engine.memory =
      std::make_shared<MemoryPool>(fixed ? kBesideFixedTableBytes : kBudgetBytes);
  if (fixed) return options.engine.memory->NewShareOnTop(*fixed);
  return options.engine.memory->NewShare(std::nullopt);
}

}  // namespace

Core::Core(CoreOptions options, std::unique_ptr<HotTable> hot_table,
           std::unique_ptr<MemoryPool::Share> memory)
    : NodeContext(std::move(options)),
      memory_(std::move(memory)),
      cache_(std::move(hot_table)),
      log_tail_(std::make_unique<LogTail>(notifier_)),
      watchers_(std::make_unique<WatchRegistry>(notifier_, freshness_)) {}

Core::~Core() = default;

absl::StatusOr<std::shared_ptr<Core>> Core::Open(CoreOptions options) {
  QS_ASSIGN_OR_RETURN(std::unique_ptr<MemoryPool::Share> memory, ShareMemory(options));
  options.engine.runtime = options.runtime;
  options.engine.layout = &Layout::Of(options.role);
  options.engine.remedy =
      options.role == Role::kRoot && !options.on_etcd ? kRootRemedy : kFollowerRemedy;
  if (utsname host{}; options.node.name.empty() && uname(&host) == 0)
    options.node.name = host.nodename;
  if (options.node.attachable) memory->KeepsMemory();
  const auto budget = [share = memory.get()](size_t used) { return share->Report(used); };
  QS_ASSIGN_OR_RETURN(std::unique_ptr<HotTable> hot_table,
                      HotTable::Create(memory->capacity(), budget, options.node.attachable));
  std::shared_ptr<Core> core(new Core(std::move(options), std::move(hot_table), std::move(memory)));
  if (const absl::Status status = core->db_.Open(); !status.ok()) {
    core->Close();
    return status;
  }
  return core;
}

void Core::Start(std::unique_ptr<RoleParts> parts) {
  parts_ = std::move(parts);
  components_ = parts_->components();
  std::erase(components_, nullptr);
  for (Component* component : components_) component->Start();
}

void Core::Close() {
  MutexLock closing(close_mu_);
  if (!MarkClosed()) return;
  notifier_.Close();
  if (const auto database = db_.Current(); database.ok()) (*database)->engine().Interrupt();
  for (auto it = components_.rbegin(); it != components_.rend(); ++it) (*it)->Stop();
  db_.Close();
  handles_.RevokeAll();
  memory_->Leave();
  db_.AwaitReleased();
}

absl::Status Core::Work(MaintenanceMode mode) {
  cache_.DropSharedView();  // It would keep evicted values through a compaction.
  for (Component* component : components_) {
    if (closed()) return ClosedError();
    QS_RETURN_IF_ERROR(component->Work(mode));
  }
  return absl::OkStatus();
}

Position Core::position() const {
  const bool damaged = !db_.damage().ok();
  for (CommitNotifier::Announced before = notifier_.position();;) {
    // The age is read before the index, which is then at least as new as the age says. That holds
    // only within a generation.
    const absl::Duration age = freshness_.age();
    const CommitNotifier::Announced at = notifier_.position();
    if (std::exchange(before, at).generation != at.generation) continue;
    return {role(), at.ready && !closed(), at.generation, at.index, age, damaged, at.generation_id};
  }
}

absl::Status Core::WaitFor(Index index, Deadline deadline) const {
  // A resync to a new generation may take the index back just after it was reached.
  while (!(ready() && this->index() >= index) && !closed() && !deadline.passed()) {
    Mutex mu;
    CondVar woken;
    bool notified = false;
    const CommitNotifier::IndexSubscription subscription(notifier_, index, [&] {
      {
        MutexLock lock(mu);
        notified = true;
      }
      woken.NotifyOne();
    });
    MutexLock lock(mu);
    while (!notified && woken.Wait(mu, deadline)) {
    }
  }
  return CheckReached(index);
}

absl::Status Core::CheckReached(Index index) const {
  if (closed()) return ClosedError();
  if (ready() && this->index() >= index) return absl::OkStatus();
  return absl::DeadlineExceededError(
      ready() ? fmt::format("waited for index {}, but this {} is at {}{}", index, RoleName(role()),
                            this->index(), topology_.ErrorSuffix())
              : Message(db_.Readable().status()));
}

std::vector<TreeNode> Core::Tree() const {
  std::vector<TreeNode> tree = {
      {id(), 0, options().name, role(), index(), 0, freshness_.age(), {}}};
  parts_->Describe(tree[0]);
  topology_.children().AppendTo(tree);
  return tree;
}

NodeStats Core::Stats() {
  NodeStats stats;
  stats.position = position();
  const UpstreamStatus upstream = topology_.upstream();
  stats.upstream = upstream.address;
  stats.upstream_error = upstream.error;
  stats.deposed_by = deposed_by();
  stats.absent_by_filter = counters_.Sum(Counter::kAbsentByFilter);
  stats.absent_by_disk = counters_.Sum(Counter::kAbsentByDisk);
  stats.hot_hits = counters_.Sum(Counter::kHotHits);
  stats.disk_hits = counters_.Sum(Counter::kDiskHits);
  stats.misses = counters_.Sum(Counter::kMisses);
  stats.reads_refused = counters_.Sum(Counter::kReadsRefused);
  stats.reads_failed = counters_.Sum(Counter::kReadsFailed);
  stats.decodes = counters_.Sum(Counter::kDecodes);
  stats.entries_encoded = counters_.Sum(Counter::kEntriesEncoded);
  stats.children = topology_.children().count();
  stats.tree = Tree();
  if (const KeyFilter::Draft filter = cache_.filter().contents().filter)
    stats.filter_bits = filter->bits();
  stats.memory_keys = cache_.table().size();
  stats.memory_bytes = cache_.table().used_bytes();
  db_.Report(stats);
  for (Component* component : components_) component->Report(stats);
  return stats;
}

}  // namespace qs::internal
