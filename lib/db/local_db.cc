#include "lib/db/local_db.h"

#include <thread>
#include <utility>

#include "lib/db/log_tail.h"
#include "lib/db/succession.h"
#include "lib/db/value_source.h"
#include "lib/db/watch_registry.h"
#include "lib/storage/transaction.h"
#include "lib/util/status.h"
#include "lib/util/test_point.h"

namespace qs::internal {
namespace {

absl::StatusOr<std::unique_ptr<Directory>> OpenDirectory(const CoreOptions& options) {
  if (options.node.read_only) {
    auto directory = Directory::Inspect(options.dir, options.role, options.node.lock_timeout);
    QS_RETURN_IF_ERROR(WithRemedy(directory.status(), options.engine.remedy));
    return directory;
  }
  return Directory::Open(options.dir, options.role, options.engine.env, options.node.lock_timeout);
}

void AnnounceToAttached(ReadCache& cache, const Database& database) {
  const Head head = database.head();
  const std::shared_ptr<const Lineage> lineage = database.lineage();
  cache.Announce({lineage->database, lineage->generation(), lineage->generation_id(), head.index,
                  head.ready ? 1U : 0U},
                 head.keys);
}

}  // namespace

LocalDb::LocalDb(NodeContext& node, ReadCache& cache, CommitNotifier& notifier,
                 Freshness& freshness, const Topology& topology, LogTail& tail,
                 WatchRegistry& watchers)
    : node_(node),
      cache_(cache),
      notifier_(notifier),
      freshness_(freshness),
      topology_(topology),
      tail_(tail),
      watchers_(watchers),
      on_ready_(notifier, CommitNotifier::kReady, [&cache] { cache.MarkReady(); }) {}

absl::Status LocalDb::Open() {
  QS_ASSIGN_OR_RETURN(std::unique_ptr<Directory> directory, OpenDirectory(node_.core_options()));
  MutexLock lock(commit_mu_);
  {
    MutexLock held(release_mu_);
    directory_held_ = true;
  }
  directory_.reset(directory.release(), [this](Directory* released) {
    delete released;
    MutexLock lock(release_mu_);
    directory_held_ = false;
    released_.NotifyAll();
  });

  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> db, OpenOrCreate());
  ReportDropped(*db);
  repairs_ += db->dropped().size();
  node_.set_deposed_by(directory_->marker().deposed_by);
  if (const auto saved =
          db->ReadMeta<SavedFreshness>(SavedFreshness::kKey).value_or(std::nullopt)) {
    const absl::Duration now = node_.runtime().Uptime();
    freshness_.Advance(now - saved->AgeAt(node_.runtime().Wall(), now));
  }
  database_.Store(db);
  Announce(*directory_, *db);
  Publish(*db);
  if (node_.role() == Role::kRoot && node_.deposed_by() != 0) {
    node_.Log(LogLevel::kError, Message(node_.CheckLeads()));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Database>> LocalDb::OpenOrCreate() {
  const CoreOptions& options = node_.core_options();
  if (directory_->marker().etcd != 0 && !options.on_etcd) {
    return absl::FailedPreconditionError(
        fmt::format("{} belongs to a root on etcd; give etcd's endpoints, or promote it to have "
                    "it stand alone",
                    Quote(options.dir)));
  }
  if (directory_->marker().data != 0 || !directory_->damage().ok()) {
    absl::StatusOr<std::shared_ptr<Database>> opened = Database::Open(directory_, options.engine);
    if (!absl::IsDataLoss(opened.status()) || !options.can_resync) return opened;
    QS_TEST_POINT("a follower opens without its damaged data");
    return Database::StandIn(directory_, options.engine, opened.status());
  }
  if (directory_->read_only()) {
    return absl::NotFoundError(fmt::format("no database at {}", Quote(options.dir)));
  }
  directory_->RemoveLeftovers();
  if (options.on_etcd) {
    QS_RETURN_IF_ERROR(directory_->Commit({node_.role(), 0, node_.runtime().RandomId()}));
  }
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> db, Database::Create(directory_, options.engine));
  if (node_.sole_root()) QS_RETURN_IF_ERROR(db->SetLineage({node_.runtime().RandomId(), {}}));
  Engine::WriteSet nothing(db->engine());
  QS_RETURN_IF_ERROR(db->Write(nothing, {.ready = node_.sole_root()}));
  QS_RETURN_IF_ERROR(db->MakeCurrent(nullptr));
  return db;
}

void LocalDb::ReportDropped(const Database& database) {
  for (const std::string& line : database.dropped()) node_.Log(LogLevel::kError, line);
}

void LocalDb::Close() {
  MutexLock lock(commit_mu_);
  cache_.Close();
  database_.Store(nullptr);
  directory_.reset();
}

void LocalDb::AwaitReleased() {
  // Calls in progress still hold a database, and each database holds the directory.
  MutexLock lock(release_mu_);
  while (directory_held_) released_.Wait(release_mu_);
}

absl::StatusOr<std::shared_ptr<Database>> LocalDb::Current() const {
  if (std::shared_ptr<Database> db = database_.Load()) return db;
  return ClosedError();
}

absl::StatusOr<std::shared_ptr<Database>> LocalDb::Readable() const {
  if (node_.closed()) return ClosedError();
  // Read before the database, so that one that was replaced meanwhile is not taken for ready.
  const bool was_ready = notifier_.ready();
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> db, Current());
  if (const Health& health = db->engine().health(); health.incomplete()) {
    return health.damage(Column::kData);
  }
  QS_TEST_POINT("a read has its database");
  if (was_ready) return db;
  return absl::UnavailableError(fmt::format("this {} has not caught up yet{}",
                                            RoleName(node_.role()), topology_.ErrorSuffix()));
}

void LocalDb::Announce(Directory& directory, const Database& database) {
  const Head head = database.head();
  const uint64_t generation = database.lineage()->generation();
  NoteRejoined(node_, directory, generation);
  AnnounceToAttached(cache_, database);
  notifier_.Announce({head.ready, generation, head.index, database.lineage()->generation_id()});
}

void LocalDb::NoteEntry(const LogEntry& entry, std::string_view encoded) {
  const std::shared_ptr<const LogTail::Entry> kept = tail_.Append(encoded);
  watchers_.Match(entry.index, [&] {
    if (kept != nullptr) return kept->decoded.mutations;
    // The root has only encoded its mutations.
    if (entry.mutations.empty()) return LogEntry::Decode(encoded).value_or(entry).mutations;
    return entry.mutations;
  });
}

void LocalDb::Publish(const Database& database) {
  tail_.Publish(database);
  watchers_.Publish(database);
}

absl::Status LocalDb::Commit(absl::FunctionRef<absl::Status(Transaction&)> build) {
  MutexLock lock(commit_mu_);
  if (node_.closed()) return ClosedError();
  if (node_.sole_root()) QS_RETURN_IF_ERROR(node_.CheckLeads());
  const std::shared_ptr<Database> db = database_.Load();
  Transaction transaction(
      *db,
      {[this](uint64_t hash) { return !cache_.Excludes(hash); },
       [this](std::string_view key, uint64_t bytes, uint64_t used_bytes) {
         return node_.value_source()->Admit(key, bytes, used_bytes);
       },
       [this](uint64_t hash, bool stored) { return cache_.WantsNewValue(hash, stored); },
       [this](const LogEntry& entry, std::string_view encoded) { NoteEntry(entry, encoded); }});
  absl::Status status = build(transaction);
  if (status.ok()) {
    // A follower's entries are durable on the root already, so its children's syncs can overlap its
    // own. A root's exist nowhere else, and their indexes are issued again if the sync fails.
    if (node_.role() != Role::kRoot) tail_.PassOn();
    QS_TEST_POINT("an entry has been passed on");
    status = cache_.Commit(transaction, node_.runtime().Wall(), [&, &directory = *directory_] {
      if (db->index() != notifier_.index()) ++commits_;
      Announce(directory, *db);
    });
  }
  Publish(*db);
  return status;
}

absl::Status LocalDb::MarkReady() {
  if (notifier_.ready()) return absl::OkStatus();
  return Commit([](Transaction& transaction) {
    transaction.MarkReady();
    return absl::OkStatus();
  });
}

absl::Status LocalDb::BetweenCommits(absl::FunctionRef<absl::Status(Database&)> action) {
  MutexLock lock(commit_mu_);
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> db, Current());
  return action(*db);
}

absl::Status LocalDb::ChangeLineage(absl::FunctionRef<absl::Status(Database&)> action) {
  MutexLock lock(commit_mu_);
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> db, Current());
  const std::shared_ptr<const Lineage> before = db->lineage();
  absl::Status status = action(*db);
  // An action that failed may have got far enough to change it.
  if (db->lineage() == before) return status;
  Announce(*directory_, *db);
  Publish(*db);
  return status;
}

absl::Status LocalDb::ChangeMarker(
    absl::FunctionRef<absl::Status(Directory&, const Database&)> action) {
  MutexLock lock(commit_mu_);
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> db, Current());
  return action(*directory_, *db);
}

absl::StatusOr<std::shared_ptr<Database>> LocalDb::NewDatabase() {
  MutexLock lock(commit_mu_);
  if (node_.closed()) return ClosedError();
  return Database::Create(directory_, node_.core_options().engine);
}

absl::Status LocalDb::CheckNotBehind(const Lineage& lineage, Index index) const {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> db, Current());
  const ReachedPosition ours = db->reached_position();
  const uint64_t generation = lineage.generation();
  // The stand-in for unreadable data still knows its database, generation and epoch, so the
  // snapshot is checked against those.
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

absl::Status LocalDb::Replace(const std::shared_ptr<Database>& database, KeyFilter::Draft filter) {
  std::shared_ptr<Database> old;  // Closed outside the lock.
  MutexLock lock(commit_mu_);
  if (node_.closed()) return ClosedError();
  // This is checked again, because a Reopen during the copy may have recovered a failed commit.
  QS_RETURN_IF_ERROR(CheckNotBehind(*database->lineage(), database->index()));
  old = database_.Load();
  // A switch that fails is tried again, and must not save the same writes each time.
  if (const std::array writes = {old->lineage()->generation_id(), old->index(),
                                 database->lineage()->generation_id()};
      writes != set_aside_) {
    QS_ASSIGN_OR_RETURN(const bool saved, SetAsideBefore(node_, *database, *old));
    if (saved) set_aside_ = writes;
  }
  QS_TEST_POINT("a snapshot is about to become current");
  QS_RETURN_IF_ERROR(database->MakeCurrent(old.get()));
  SwitchTo(database, *old, std::move(filter),
           {.snapshots_loaded = 1, .repairs = old->engine().health().data_damaged() ? 1U : 0U});
  return absl::OkStatus();
}

absl::Status LocalDb::Reopen(Database& old) {
  MutexLock lock(commit_mu_);
  if (node_.closed() || &old != database_.Load().get()) return absl::OkStatus();
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> reopened,
                      old.Reopen(node_.core_options().engine));
  QS_TEST_POINT("a node reopens its files after a fault");
  QS_RETURN_IF_ERROR(reopened->MakeCurrent(&old));
  ReportDropped(*reopened);
  // The filter may lack the keys of a write that failed, so it is built anew.
  SwitchTo(reopened, old, nullptr, {.repairs = reopened->dropped().size()});
  node_.Log(LogLevel::kInfo, "the files are open again; writing resumes");
  return absl::OkStatus();
}

absl::Status LocalDb::damage() const {
  const std::shared_ptr<Database> db = database_.Load();
  if (db == nullptr || !db->engine().health().data_damaged()) return absl::OkStatus();
  return db->engine().health().damage(Column::kData);
}

void LocalDb::ReportDamage() {
  MutexLock lock(commit_mu_);
  const std::shared_ptr<Database> db = database_.Load();
  if (db == nullptr || !db->engine().health().data_damaged()) return;
  if (db->engine().health().incomplete() &&
      std::exchange(distrusted_, db->serial()) != db->serial()) {
    cache_.Distrust();
  }
  if (std::exchange(reported_damaged_, db->serial()) != db->serial()) {
    node_.Log(LogLevel::kError, Message(damage()));
  }
}

void LocalDb::SwitchTo(const std::shared_ptr<Database>& database, Database& old,
                       KeyFilter::Draft filter, SwitchCounts counts) {
  const auto swap = [&] {
    if (database->lineage()->generation() != old.lineage()->generation()) {
      freshness_.Reset();
      notifier_.LowerIndexTo(database->index());
    }
    database_.Store(database);
    AnnounceToAttached(cache_, *database);  // Before memory can show them any of the new data.
  };
  cache_.Switch(std::move(filter), database->head(), swap, [&, &directory = *directory_] {
    snapshots_loaded_ += counts.snapshots_loaded;
    repairs_ += counts.repairs;
    Announce(directory, *database);
  });
  Publish(*database);
  old.engine().Interrupt();
}

void LocalDb::Report(NodeStats& stats) const {
  stats.commits = commits_;
  // These two rise as a switch is announced. They are not read during one, so they always agree
  // with the data that reads see.
  for (;; std::this_thread::yield()) {
    const uint64_t era = cache_.era();
    stats.snapshots_loaded = snapshots_loaded_;
    stats.repairs = repairs_;
    if (cache_.StillIs(era)) break;
  }
  stats.damage = Message(damage());
  stats.position.damaged = !stats.damage.empty();
  const std::shared_ptr<Database> db = database_.Load();
  if (db == nullptr) return;
  const uint64_t id = db->lineage()->database;
  if (id != 0) stats.database_id = fmt::format("{:016x}", id);
  if (!node_.options().read_only) stats.storage_error = Message(db->engine().CheckWritable());
  stats.keys = db->head().keys;
  stats.disk_bytes = db->directory().UsedBytes();
  stats.log_bytes = db->engine().TableBytes(Column::kLog);
  stats.history_bytes = db->engine().TableBytes(Column::kHistory);
  stats.value_bytes = db->value_bytes();
  stats.log_first_index = db->watermarks().log_trimmed + 1;
  stats.history_horizon = db->history_start();
  if (db->layout().separated()) stats.window_first_index = db->window_start() + 1;
}

}  // namespace qs::internal
