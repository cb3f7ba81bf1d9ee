// A node's database on disk, and the only ways to change it: a commit, a resync and a reopening.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/db/commit_notifier.h"
#include "lib/db/freshness.h"
#include "lib/db/node_context.h"
#include "lib/db/read_cache.h"
#include "lib/db/topology.h"
#include "lib/storage/database.h"
#include "lib/util/per_thread.h"

namespace qs::internal {

class LogTail;
class Transaction;
class WatchRegistry;
struct LogEntry;

// Changes come one at a time, under the commit lock. Reads never take that lock. Thread-safe.
class LocalDb {
 public:
  LocalDb(NodeContext& node, ReadCache& cache, CommitNotifier& notifier, Freshness& freshness,
          const Topology& topology, LogTail& tail, WatchRegistry& watchers);

  // Opens or creates the directory.
  absl::Status Open();
  // Refuses all later calls. Those in progress keep the files open until AwaitReleased returns.
  void Close();
  void AwaitReleased();

  // Hold the result only for the length of one call. Cancelled once closed.
  absl::StatusOr<std::shared_ptr<Database>> Current() const;
  // The same, and Unavailable until the node is ready, or DataLoss if no answer can be trusted.
  absl::StatusOr<std::shared_ptr<Database>> Readable() const;

  // Runs `build`, then commits what it appended. A replica lets its followers have those entries
  // before it syncs them, so `build` must fail unless they are the root's.
  absl::Status Commit(absl::FunctionRef<absl::Status(Transaction&)> build);
  // Records durably, and for good, that the node has caught up and serves reads.
  absl::Status MarkReady();
  // Runs `action` on the current database while no commit or resync can happen.
  absl::Status BetweenCommits(absl::FunctionRef<absl::Status(Database&)> action);
  // The same, for an action that may change the lineage, which is then announced.
  absl::Status ChangeLineage(absl::FunctionRef<absl::Status(Database&)> action);
  // The same, for an action that changes the directory's marker.
  absl::Status ChangeMarker(absl::FunctionRef<absl::Status(Directory&, const Database&)> action);
  // Returns once the commit in progress, if there is one, has ended.
  void AwaitCommit() { MutexLock lock(commit_mu_); }

  // A resync: fill a new database and a filter of its keys, then switch to both in one step.
  absl::StatusOr<std::shared_ptr<Database>> NewDatabase();
  // Fails if a snapshot at that place would take this node back, or to another database.
  absl::Status CheckNotBehind(const Lineage& lineage, Index index) const;
  absl::Status Replace(const std::shared_ptr<Database>& database, KeyFilter::Draft filter);
  // Switches from `old`, if that is still current, to the outcome of its Reopen.
  absl::Status Reopen(Database& old);

  // DataLoss while the data is damaged, which only a resync ends.
  absl::Status damage() const;
  // Logs the damage once, and takes memory out of use if its answers are in doubt too.
  void ReportDamage();

  void Report(NodeStats& stats) const;

 private:
  // What a switch of database adds to the statistics.
  struct SwitchCounts {
    uint64_t snapshots_loaded = 0;
    uint64_t repairs = 0;
  };

  absl::StatusOr<std::shared_ptr<Database>> OpenOrCreate()
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_mu_);
  void ReportDropped(const Database& database);
  void SwitchTo(const std::shared_ptr<Database>& database, Database& old, KeyFilter::Draft filter,
                SwitchCounts counts) ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_mu_);
  // Announces the database's head and lineage. It needs the commit lock.
  void Announce(Directory& directory, const Database& database);
  // Gives an entry of the commit that is being built to the tail and the watchers.
  void NoteEntry(const LogEntry& entry, std::string_view encoded);
  // Wakes followers and watchers. It follows Announce, once reads no longer see a commit under way.
  void Publish(const Database& database);

  StripedPointer<Database> database_;
  NodeContext& node_;
  ReadCache& cache_;
  CommitNotifier& notifier_;
  Freshness& freshness_;
  const Topology& topology_;
  LogTail& tail_;
  WatchRegistry& watchers_;
  // So that whoever sees the node become ready also gets answers from memory.
  const CommitNotifier::Subscription on_ready_;

  std::atomic<uint64_t> commits_ = 0;
  std::atomic<uint64_t> snapshots_loaded_ = 0;
  std::atomic<uint64_t> repairs_ = 0;

  Mutex commit_mu_;
  std::shared_ptr<Directory> directory_ ABSL_GUARDED_BY(commit_mu_);
  // The serial of the last database whose damage was logged, and of the last that was distrusted.
  uint64_t reported_damaged_ ABSL_GUARDED_BY(commit_mu_) = 0;
  uint64_t distrusted_ ABSL_GUARDED_BY(commit_mu_) = 0;
  // What was last set aside: the generation and index of the data, and the next generation.
  std::array<uint64_t, 3> set_aside_ ABSL_GUARDED_BY(commit_mu_) = {};

  Mutex release_mu_;
  CondVar released_;
  bool directory_held_ ABSL_GUARDED_BY(release_mu_) = false;
};

}  // namespace qs::internal
