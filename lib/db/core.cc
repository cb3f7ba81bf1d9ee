#include "lib/db/core.h"

#include <sys/utsname.h>

#include <utility>

#include "lib/storage/memory_pool.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr const char* kFollowerRemedy =
    "the node copies the data again by itself, once it is running and reaches an upstream";

}  // namespace

Core::Core(CoreOptions options, std::unique_ptr<HotTable> hot_table, std::shared_ptr<void> memory)
    : NodeContext(std::move(options)),
      cache_(std::move(hot_table)),
      hot_table_memory_(std::move(memory)) {}

absl::StatusOr<std::shared_ptr<Core>> Core::Open(CoreOptions options) {
  constexpr size_t kPrivateCacheBytes = size_t{448} << 20;
  std::shared_ptr<void> memory;
  if (options.engine.memory == nullptr) {
    options.engine.memory = std::make_shared<MemoryPool>(kPrivateCacheBytes);
  } else {
    QS_ASSIGN_OR_RETURN(memory, options.engine.memory->Reserve(options.node.hot_table_bytes));
  }
  options.engine.layout = &Layout::Of(options.role);
  options.engine.remedy =
      options.role == Role::kRoot && !options.on_etcd ? kRootRemedy : kFollowerRemedy;
  if (utsname host{}; options.node.name.empty() && uname(&host) == 0)
    options.node.name = host.nodename;
  QS_ASSIGN_OR_RETURN(std::unique_ptr<HotTable> hot_table,
                      HotTable::Create(options.node.hot_table_bytes));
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
  hot_table_memory_.reset();
  db_.AwaitReleased();
}

absl::Status Core::Work(MaintenanceMode mode) {
  for (Component* component : components_) {
    if (closed()) return ClosedError();
    QS_RETURN_IF_ERROR(component->Work(mode));
  }
  return absl::OkStatus();
}

Position Core::position() const {
  const bool damaged = !db_.damage().ok();
  // The age is read first, because the index is then at least as new as the age says.
  const absl::Duration age = freshness_.age();
  const CommitNotifier::Announced at = notifier_.position();
  return {role(), at.ready && !closed(), at.generation, at.index, age, damaged};
}

absl::Status Core::WaitFor(Index index, Deadline deadline) const {
  const bool reached = Waiter(notifier_, CommitNotifier::kChange)
                           .Await([&] { return ready() && this->index() >= index; }, deadline);
  if (closed()) return ClosedError();
  if (reached) return absl::OkStatus();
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
  stats.decodes = counters_.Sum(Counter::kDecodes);
  stats.entries_encoded = counters_.Sum(Counter::kEntriesEncoded);
  stats.children = topology_.children().count();
  stats.tree = Tree();
  if (const KeyFilter::Draft filter = cache_.filter().contents().filter)
    stats.filter_bits = filter->bits();
  db_.Report(stats);
  for (Component* component : components_) component->Report(stats);
  return stats;
}

}  // namespace qs::internal
