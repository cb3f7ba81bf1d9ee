#include "lib/node/core.h"

#include <sys/utsname.h>

#include <algorithm>

#include "lib/base/logging.h"
#include "lib/base/process.h"
#include "lib/base/status.h"
#include "lib/storage/memory_pool.h"
#include "lib/storage/transaction.h"

namespace qs::internal {
namespace {

constexpr const char* kFollowerRemedy =
    "the node copies the data again by itself, once it is running and reaches an upstream";

absl::StatusOr<std::unique_ptr<Directory>> OpenDirectory(const CoreOptions& options) {
  if (options.node.read_only) {
    auto directory = Directory::Inspect(options.dir, options.role);
    QS_RETURN_IF_ERROR(WithRemedy(directory.status(), options.engine.remedy));
    return directory;
  }
  return Directory::Open(options.dir, options.role, options.engine.env);
}

}  // namespace

Core::Core(CoreOptions options, std::unique_ptr<HotTable> hot_table, std::shared_ptr<void> memory)
    : hot_table_(std::move(hot_table)),
      options_(std::move(options)),
      id_(RandomId()),
      hot_table_memory_(std::move(memory)),
      children_(*options_.clock),
      log_holds_(*options_.clock) {}

absl::StatusOr<std::shared_ptr<Core>> Core::Open(CoreOptions options) {
  constexpr size_t kPrivateCacheBytes = size_t{448} << 20;
  std::shared_ptr<void> memory;
  if (options.engine.memory == nullptr) {
    options.engine.memory = std::make_shared<MemoryPool>(kPrivateCacheBytes);
  } else {
    QS_ASSIGN_OR_RETURN(memory, options.engine.memory->Reserve(options.node.hot_table_bytes));
  }
  options.engine.proxy = options.role == Role::kProxy;
  options.engine.remedy =
      options.role == Role::kRoot && !options.on_etcd ? kRootRemedy : kFollowerRemedy;
  if (utsname host{}; options.node.name.empty() && uname(&host) == 0)
    options.node.name = host.nodename;
  QS_ASSIGN_OR_RETURN(std::unique_ptr<HotTable> hot_table,
                      HotTable::Create(options.node.hot_table_bytes));
  std::shared_ptr<Core> core(new Core(std::move(options), std::move(hot_table), std::move(memory)));
  if (const absl::Status status = core->OpenDatabase(); !status.ok()) {
    core->Close();
    return status;
  }
  return core;
}

absl::Status Core::OpenDatabase() {
  QS_ASSIGN_OR_RETURN(std::unique_ptr<Directory> directory, OpenDirectory(options_));
  MutexLock lock(commit_mu_);
  directory_held_ = true;
  directory_.reset(directory.release(), [this](Directory* released) {
    delete released;
    MutexLock lock(mu_);
    directory_held_ = false;
    changed_.NotifyAll();
  });

  if (directory_->marker().etcd != 0 && !options_.on_etcd) {
    return absl::FailedPreconditionError(
        fmt::format("{} belongs to a root on etcd; give etcd's endpoints, or promote it to have "
                    "it stand alone",
                    Quote(options_.dir)));
  }
  std::shared_ptr<Database> db;
  if (directory_->marker().data != 0 || !directory_->damage().ok()) {
    absl::StatusOr<std::shared_ptr<Database>> opened = Database::Open(directory_, options_.engine);
    if (absl::IsDataLoss(opened.status()) && options_.can_resync) {
      opened = Database::StandIn(directory_, options_.engine, opened.status());
    }
    QS_ASSIGN_OR_RETURN(db, std::move(opened));
  } else if (directory_->read_only()) {
    return absl::NotFoundError(fmt::format("no database at {}", Quote(options_.dir)));
  } else {
    directory_->RemoveLeftovers();
    if (options_.on_etcd) QS_RETURN_IF_ERROR(directory_->Commit({role(), 0, RandomId()}));
    QS_ASSIGN_OR_RETURN(db, Database::Create(directory_, options_.engine));
    if (sole_root()) QS_RETURN_IF_ERROR(db->SetLineage({RandomId(), {}}));
    Engine::WriteSet nothing(db->engine());
    QS_RETURN_IF_ERROR(db->Write(nothing, {.ready = sole_root()}));
    QS_RETURN_IF_ERROR(db->MakeCurrent(nullptr));
  }
  NoteOpened(*db);
  deposed_by_ = directory_->marker().deposed_by;
  const auto freshness = db->ReadMeta<Freshness>(Freshness::kKey).value_or(std::nullopt);
  if (freshness) {
    const absl::Duration now = clock().Uptime();
    AdvanceFreshness(now - freshness->AgeAt(clock().Wall(), now));
  }
  database_.Store(db);
  Publish(*db);
  if (role() == Role::kRoot && deposed_by() != 0) Log(LogLevel::kError, Message(CheckLeads()));
  return absl::OkStatus();
}

void Core::NoteOpened(const Database& database) {
  for (const std::string& line : database.dropped()) Log(LogLevel::kError, line);
  repairs_ += database.dropped().size();
}

void Core::Start() {
  for (const std::unique_ptr<Component>& component : components_) component->Start();
}

void Core::Close() {
  MutexLock closing(close_mu_);
  if (closed_.exchange(true)) return;
  Wake();
  if (const std::shared_ptr<Database> db = database_.Load()) db->engine().Interrupt();
  for (auto it = components_.rbegin(); it != components_.rend(); ++it) (*it)->Stop();
  {
    MutexLock lock(commit_mu_);
    filter_.Install(nullptr, 0);
    hot_table_->InvalidateAll();  // This commit never ends, so nothing is inserted again.
    database_.Store(nullptr);
    directory_.reset();
  }
  leases_.RevokeAll();
  hot_table_memory_.reset();
  // Calls in progress still hold a database, and each database holds the directory.
  MutexLock lock(mu_);
  while (directory_held_) changed_.Wait(mu_);
}

absl::Status Core::Work(Effort effort) {
  for (const std::unique_ptr<Component>& component : components_) {
    if (closed()) return ClosedError();
    QS_RETURN_IF_ERROR(component->Work(effort));
  }
  return absl::OkStatus();
}

void Core::Served(const std::string& address, const std::string& database) {
  for (const std::unique_ptr<Component>& component : components_) {
    component->Served(address, database);
  }
}

void Core::Log(LogLevel level, std::string line) const {
  // By then the host may have destroyed what its logger writes to.
  if (!Exiting()) internal::Log(options().log, level, std::move(line));
}

absl::StatusOr<std::shared_ptr<Database>> Core::database() const {
  if (std::shared_ptr<Database> db = database_.Load()) return db;
  return ClosedError();
}

absl::StatusOr<std::shared_ptr<Database>> Core::ReadableDatabase() const {
  if (closed()) return ClosedError();
  const bool was_ready = ready();  // Before the database, which then is no older.
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> db, database());
  if (const Health& health = db->engine().health(); health.incomplete()) {
    return health.damage(Column::kData);
  }
  if (was_ready) return db;
  return absl::UnavailableError(
      fmt::format("this {} has not caught up yet{}", RoleName(role()), UpstreamTrouble()));
}

std::string Core::UpstreamTrouble() const {
  const std::string error =
      role() == Role::kRoot && deposed_by() != 0 ? Message(CheckLeads()) : attachment().error;
  return error.empty() ? "" : " (" + error + ")";
}

void Core::Publish(const Database& database) {
  const Head head = database.head();
  const uint64_t generation = database.lineage()->generation();
  NoteRejoined(generation);
  {
    MutexLock lock(mu_);
    generation_ = generation;
    index_.store(head.index, std::memory_order_release);
    if (head.ready && !ready_.exchange(true)) filter_.Serve(true);
    ++changes_;
  }
  changed_.NotifyAll();
}

absl::Status Core::Commit(absl::FunctionRef<absl::Status(Transaction&)> build) {
  MutexLock lock(commit_mu_);
  if (closed()) return ClosedError();
  if (sole_root()) QS_RETURN_IF_ERROR(CheckLeads());
  const std::shared_ptr<Database> db = database_.Load();
  Transaction transaction(*db, {[this](uint64_t hash) { return !filter_.Excludes(hash); },
                                [this](std::string_view key, uint64_t bytes, uint64_t used_bytes) {
                                  return value_source_->Admit(key, bytes, used_bytes);
                                }});
  QS_RETURN_IF_ERROR(build(transaction));

  // Memory must stop contradicting the new data before any reader can see that data on disk.
  ++commit_sequence_;
  filter_.Add(transaction.hashes());
  hot_table_->Invalidate(transaction.hashes());
  absl::Status status = transaction.Commit(clock().Wall());
  hot_table_->EndCommit();
  {
    MutexLock stats_lock(mu_);
    commits_ += db->index() != index() ? 1 : 0;
  }
  Publish(*db);
  ++commit_sequence_;
  return status;
}

absl::Status Core::MarkReady() {
  if (ready()) return absl::OkStatus();
  return Commit([](Transaction& transaction) {
    transaction.MarkReady();
    return absl::OkStatus();
  });
}

absl::Status Core::BetweenCommits(absl::FunctionRef<absl::Status(Database&)> action) {
  MutexLock lock(commit_mu_);
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> db, database());
  return action(*db);
}

absl::StatusOr<uint64_t> Core::BindToEtcd() {
  MutexLock lock(commit_mu_);
  if (closed()) return ClosedError();
  Marker marker = directory_->marker();
  if (marker.etcd == 0) marker.etcd = RandomId();
  QS_RETURN_IF_ERROR(directory_->Commit(marker));
  return marker.etcd;
}

absl::StatusOr<std::shared_ptr<Database>> Core::NewDatabase() {
  MutexLock lock(commit_mu_);
  if (closed()) return ClosedError();
  return Database::Create(directory_, options_.engine);
}

absl::Status Core::CheckNotBehind(const Lineage& lineage, Index index) const {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> db, database());
  const Watermark ours = db->watermark();
  const uint64_t generation = lineage.generation();
  // A node that has lost its lineage still knows this much of it.
  if (db->is_stand_in() && ours.database != 0 &&
      (lineage.database != ours.database || generation < ours.generation ||
       (generation == ours.generation && index >= ours.index &&
        lineage.EpochAt(ours.index) != ours.epoch))) {
    return absl::FailedPreconditionError(
        "the upstream holds another database or history than the one that this node has lost; "
        "empty the node's directory to have it follow that");
  }
  if (generation > ours.generation || index >= ours.index) return absl::OkStatus();
  return absl::UnavailableError(fmt::format(
      "the upstream's snapshot is at index {}, behind this node's {}", index, ours.index));
}

absl::Status Core::Replace(const std::shared_ptr<Database>& database, KeyFilter::Draft filter) {
  std::shared_ptr<Database> old;  // Closed outside the lock.
  MutexLock lock(commit_mu_);
  if (closed()) return ClosedError();
  // During the copy, reopening may have brought a failed commit to light.
  QS_RETURN_IF_ERROR(CheckNotBehind(*database->lineage(), database->index()));
  old = database_.Load();
  QS_RETURN_IF_ERROR(SetAsideBefore(*database, *old));
  absl::Status status = database->MakeCurrent(old.get());
  if (!database->IsCurrent()) return status;
  ++snapshots_loaded_;  // Before any reader can see the snapshot.
  if (old->engine().health().data_damaged()) ++repairs_;
  SwitchTo(database, *old, std::move(filter));
  return status;
}

absl::Status Core::Reopen(Database& old) {
  MutexLock lock(commit_mu_);
  if (closed() || &old != database_.Load().get()) return absl::OkStatus();
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> reopened, old.Reopen(options_.engine));
  absl::Status status = reopened->MakeCurrent(&old);
  if (!reopened->IsCurrent()) return status;
  NoteOpened(*reopened);
  // The filter may lack the keys of a write that failed, so it is built anew.
  SwitchTo(reopened, old, nullptr);
  Log(LogLevel::kInfo, "the files are open again; writing resumes");
  return status;
}

absl::Status Core::damage() const {
  const std::shared_ptr<Database> db = database_.Load();
  if (db == nullptr || !db->engine().health().data_damaged()) return absl::OkStatus();
  return db->engine().health().damage(Column::kData);
}

void Core::ReportDamage() {
  MutexLock lock(commit_mu_);
  const std::shared_ptr<Database> db = database_.Load();
  if (db == nullptr || !db->engine().health().data_damaged()) return;
  if (db->engine().health().incomplete() &&
      std::exchange(distrusted_, db->serial()) != db->serial()) {
    filter_.Serve(false);
    hot_table_->InvalidateAll();
    hot_table_->EndCommit();
  }
  if (std::exchange(reported_damaged_, db->serial()) != db->serial()) {
    Log(LogLevel::kError, Message(damage()));
  }
}

void Core::SwitchTo(const std::shared_ptr<Database>& database, Database& old,
                    KeyFilter::Draft filter) {
  // While neither filter nor hot table answers, switching the database switches every read.
  ++commit_sequence_;
  filter_.Install(nullptr, 0);
  filter_.Serve(ready());
  hot_table_->InvalidateAll();
  if (database->lineage()->generation() != old.lineage()->generation()) {
    fresh_at_micros_ = INT64_MIN;
    index_ = std::min(index(), database->index());
  }
  database_.Store(database);
  hot_table_->EndCommit();
  filter_.Install(std::move(filter), database->head().keys);
  Publish(*database);
  ++commit_sequence_;
  old.engine().Interrupt();
}

Position Core::position() const {
  const bool damaged = !damage().ok();
  MutexLock lock(mu_);
  return {role(), ready() && !closed(), generation_, index(), age(), damaged};
}

absl::Duration Core::fresh_at() const {
  if (deposed_by() != 0) return -absl::InfiniteDuration();
  if (sole_root()) return clock().Uptime();
  const int64_t micros = fresh_at_micros_;
  return micros == INT64_MIN ? -absl::InfiniteDuration() : absl::Microseconds(micros);
}

absl::Duration Core::AgeSince(absl::Duration fresh_at) const {
  return std::max(clock().Uptime() - fresh_at, absl::ZeroDuration());
}

void Core::AdvanceFreshness(absl::Duration uptime) {
  const int64_t micros = absl::ToInt64Microseconds(uptime);  // Saturates.
  if (micros > fresh_at_micros_) fresh_at_micros_ = micros;
}

absl::Status Core::CheckMaxAge(const ReadOptions& options, absl::Duration age) const {
  if (age <= options.max_age) return absl::OkStatus();
  QS_RETURN_IF_ERROR(ReadableDatabase().status());
  return absl::UnavailableError(fmt::format(
      "the view is stale: its age is {}, above the max_age of {}{}", absl::FormatDuration(age),
      absl::FormatDuration(options.max_age), UpstreamTrouble()));
}

Core::Attachment Core::attachment() const {
  MutexLock lock(mu_);
  return attachment_;
}

void Core::SetAttachment(Attachment attachment) {
  MutexLock lock(mu_);
  attachment_ = std::move(attachment);
}

std::vector<uint64_t> Core::path() const {
  std::vector<uint64_t> path = attachment().ancestors;
  path.push_back(id_);
  return path;
}

std::vector<TreeNode> Core::Tree() const {
  std::vector<TreeNode> tree = {{id_, 0, options().name, role(), index(), 0, age(), {}}};
  for (const std::unique_ptr<Component>& component : components_) component->Describe(tree[0]);
  children_.AppendTo(tree);
  return tree;
}

void Core::Pulse() {
  ++pulses_;
  Wake();
}

void Core::Wake() const {
  MutexLock lock(mu_);
  changed_.NotifyAll();
}

bool Core::Await(absl::FunctionRef<bool()> condition, Deadline deadline) const {
  MutexLock lock(mu_);
  while (!condition() && !closed() && changed_.Wait(mu_, deadline)) {
  }
  return condition();
}

absl::Status Core::WaitFor(Index index, Deadline deadline) const {
  const bool reached = Await([&] { return ready() && this->index() >= index; }, deadline);
  if (closed()) return ClosedError();
  if (reached) return absl::OkStatus();
  return absl::DeadlineExceededError(
      ready() ? fmt::format("waited for index {}, but this {} is at {}{}", index, RoleName(role()),
                            this->index(), UpstreamTrouble())
              : Message(ReadableDatabase().status()));
}

NodeStats Core::Stats() {
  NodeStats stats;
  stats.position = position();
  {
    MutexLock lock(mu_);
    stats.upstream = attachment_.upstream;
    stats.upstream_error = attachment_.error;
    stats.commits = commits_;
  }
  stats.snapshots_loaded = snapshots_loaded_;
  stats.repairs = repairs_;
  stats.deposed_by = deposed_by();
  stats.damage = Message(damage());
  stats.position.damaged = !stats.damage.empty();
  stats.absent_by_filter = counters_.Sum(Counter::kAbsentByFilter);
  stats.absent_by_disk = counters_.Sum(Counter::kAbsentByDisk);
  stats.hot_hits = counters_.Sum(Counter::kHotHits);
  stats.disk_hits = counters_.Sum(Counter::kDiskHits);
  stats.misses = counters_.Sum(Counter::kMisses);
  stats.decodes = counters_.Sum(Counter::kDecodes);
  stats.entries_encoded = counters_.Sum(Counter::kEntriesEncoded);
  stats.children = children_.count();
  stats.tree = Tree();
  if (const KeyFilter::Draft filter = filter_.contents().filter) stats.filter_bits = filter->bits();
  if (const std::shared_ptr<Database> db = database_.Load()) {
    const uint64_t id = db->lineage()->database;
    if (id != 0) stats.database_id = fmt::format("{:016x}", id);
    if (!options().read_only) stats.storage_error = Message(db->engine().CheckWritable());
    stats.keys = db->head().keys;
    stats.disk_bytes = db->directory().UsedBytes();
    stats.log_bytes = db->engine().TableBytes(Column::kLog);
    stats.history_bytes = db->engine().TableBytes(Column::kHistory);
    stats.value_bytes = db->value_bytes();
    const Bounds bounds = db->bounds();
    stats.log_first_index = bounds.log_trimmed + 1;
    if (db->proxy()) {
      stats.window_first_index = bounds.horizon + 1;
    } else {
      stats.history_horizon = bounds.horizon;
    }
  }
  for (const std::unique_ptr<Component>& component : components_) component->Report(stats);
  return stats;
}

}  // namespace qs::internal
