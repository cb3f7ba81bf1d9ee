// The heart of a node of any role: its database, the filter and hot table in front of it, and the
// order in which a commit or a resync changes the three.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/base/mutex.h"
#include "lib/base/per_thread.h"
#include "lib/node/children.h"
#include "lib/node/leases.h"
#include "lib/node/log_holds.h"
#include "lib/node/value_source.h"
#include "lib/read/hot_table.h"
#include "lib/read/key_filter.h"
#include "lib/storage/database.h"
#include "qs/node.h"

namespace qs::internal {

class Transaction;

enum class Counter : uint8_t {
  kAbsentByFilter,
  kAbsentByDisk,
  kHotHits,
  kDiskHits,
  kMisses,
  kDecodes,
  kEntriesEncoded,
};

enum class Effort : uint8_t {
  kPaced,       // What is due, spaced out so as not to keep the disk busy.
  kDue,         // All that is due.
  kEverything,  // Whether or not it is worth the work.
};

// Something that works on a core in the background, and lives as long as it.
class Component {
 public:
  virtual ~Component() = default;
  // Called once every component has been added.
  virtual void Start() {}
  // Does its periodic work on the caller's thread.
  virtual absl::Status Work(Effort /*effort*/) { return absl::OkStatus(); }
  virtual void Report(NodeStats& /*stats*/) {}
  virtual void Describe(TreeNode& /*self*/) const {}
  // A server has begun to serve the node.
  virtual void Served(const std::string& /*address*/, const std::string& /*database*/) {}
  // Waits for its work to end. The core already refuses new calls.
  virtual void Stop() {}
};

struct CoreOptions {
  std::string dir;
  Role role = Role::kRoot;
  NodeOptions node = {};
  EngineOptions engine = {};
  Clock* clock = &Clock::System();
  bool on_etcd = false;     // One of several roots.
  bool can_resync = false;  // It has somewhere to copy from, so it opens although it is damaged.
};

// Thread-safe once started.
class Core {
 public:
  static absl::StatusOr<std::shared_ptr<Core>> Open(CoreOptions options);

  // Setting up. Components stop in the reverse of this order.
  template <typename T>
  T& Add(std::unique_ptr<T> component) {
    T& added = *component;
    components_.push_back(std::move(component));
    return added;
  }
  void set_value_source(ValueSource* source) { value_source_ = source; }
  void Start();
  void Close();

  template <typename T>
  T* Find() const {
    for (const std::unique_ptr<Component>& component : components_) {
      if (auto* found = dynamic_cast<T*>(component.get())) return found;
    }
    return nullptr;
  }
  absl::Status Work(Effort effort);
  NodeStats Stats();
  // This node and all that follow it.
  std::vector<TreeNode> Tree() const;
  void Served(const std::string& address, const std::string& database);

  Role role() const { return role_; }
  // No other node can have a write that this one lacks. A root on etcd can lag like a follower.
  bool sole_root() const { return role() == Role::kRoot && !options_.on_etcd; }
  const NodeOptions& options() const { return options_.node; }
  const Clock& clock() const { return *options_.clock; }
  // Random for each opening.
  uint64_t id() const { return id_; }
  bool closed() const { return closed_; }
  void Log(LogLevel level, std::string line) const;

  KeyFilter& filter() { return filter_; }
  HotTable& hot_table() { return *hot_table_; }
  ValueSource* value_source() const { return value_source_; }  // Null unless a proxy.
  Leases& leases() { return leases_; }
  LogHolds& log_holds() { return log_holds_; }
  void Count(Counter counter) { counters_.Increment(counter); }
  PerThreadCounters<Counter>& counters() { return counters_; }

  // Hold the result only for the length of one call. Cancelled once closed.
  absl::StatusOr<std::shared_ptr<Database>> database() const;
  // The same, and Unavailable until the node is ready, or DataLoss if no answer can be trusted.
  absl::StatusOr<std::shared_ptr<Database>> ReadableDatabase() const;

  // Runs `build`, then commits what it appended.
  absl::Status Commit(absl::FunctionRef<absl::Status(Transaction&)> build);
  // Runs `action` on the current database while no commit or resync can happen.
  absl::Status BetweenCommits(absl::FunctionRef<absl::Status(Database&)> action);
  // Returns once the commit in progress, if there is one, has ended.
  void AwaitCommit() { MutexLock lock(commit_mu_); }
  // Durably, for good: the node has caught up, and serves reads.
  absl::Status MarkReady();
  // Odd while readers may see a change, and different after each.
  uint64_t commit_sequence() const { return commit_sequence_; }

  // Bars the directory from being opened as a sole root, and returns its name among the roots.
  absl::StatusOr<uint64_t> BindToEtcd();

  // The later generation that has replaced this root; 0 if none has, or the node has reached it.
  uint64_t deposed_by() const { return deposed_by_; }
  // FailedPrecondition, with the ways out, unless this is a root that has not been deposed.
  absl::Status CheckLeads() const;
  // Deposes a root of an earlier generation of that database; `teller` is for the log. No commit
  // of a sole root follows, even if the disk fails to record it.
  absl::Status NoteGeneration(uint64_t database, uint64_t generation, std::string_view teller);
  // Refuses a proxy, a root on etcd, and a node that is damaged or has never caught up.
  absl::Status CheckPromotable() const;
  // Makes this node the sole root of a new generation. Nothing may be following meanwhile.
  absl::Status Promote(uint64_t min_generation);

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

  Index index() const { return index_.load(std::memory_order_acquire); }
  bool ready() const { return ready_; }
  Position position() const;

  // The Uptime at which this node last had every acknowledged write; minus infinity if unknown.
  absl::Duration fresh_at() const;
  void AdvanceFreshness(absl::Duration uptime);
  absl::Duration age() const {
    return sole_root() && deposed_by() == 0 ? absl::ZeroDuration() : AgeSince(fresh_at());
  }
  // Whether a read with these options has a max_age, its own or the node's.
  bool LimitsAge(const ReadOptions& options) const {
    return options.max_age != absl::InfiniteDuration() || has_default_max_age_;
  }
  absl::Status CheckAge(const ReadOptions& options) const {
    if (!LimitsAge(options)) return absl::OkStatus();
    const bool own = options.max_age != absl::InfiniteDuration();
    return CheckMaxAge(own ? options : ReadOptions{.max_age = options_.node.max_age}, age());
  }
  absl::Duration AgeSince(absl::Duration fresh_at) const;
  absl::Status CheckMaxAge(const ReadOptions& options, absl::Duration age) const;

  // How this node hangs in the replication tree.
  struct Attachment {
    std::string upstream = {};
    std::string error = {};
    std::vector<uint64_t> ancestors = {};           // Node ids, the root's first.
    absl::StatusCode code = absl::StatusCode::kOk;  // Of the last failure.
  };
  Attachment attachment() const;
  void SetAttachment(Attachment attachment);
  // The ancestors, then this node.
  std::vector<uint64_t> path() const;
  // Asks every feed to send a heartbeat now.
  void Pulse();
  uint64_t pulses() const { return pulses_; }
  Children& children() { return children_; }

  // Waits until `condition` holds, and returns whether it does. Closing ends the wait. The
  // condition is checked after each commit, resync, Pulse and Wake, and may only read atomics.
  bool Await(absl::FunctionRef<bool()> condition, Deadline deadline) const;
  void Wake() const;
  // Changes with each commit, resync and new lineage.
  uint64_t changes() const { return changes_; }
  absl::Status WaitFor(Index index, Deadline deadline) const;

 private:
  Core(CoreOptions options, std::unique_ptr<HotTable> hot_table, std::shared_ptr<void> memory);

  absl::Status OpenDatabase();
  void SwitchTo(const std::shared_ptr<Database>& database, Database& old, KeyFilter::Draft filter)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_mu_);
  void NoteOpened(const Database& database);
  // Announces the database's head and lineage.
  void Publish(const Database& database) ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_mu_);
  // Around the switch from a deposed root's data to that of a later generation.
  absl::Status SetAsideBefore(const Database& next, Database& old)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_mu_);
  void NoteRejoined(uint64_t generation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(commit_mu_);
  std::string UpstreamTrouble() const;

  // What every read touches comes first, and is rarely written.
  KeyFilter filter_;
  const std::unique_ptr<HotTable> hot_table_;
  ValueSource* value_source_ = nullptr;
  const CoreOptions options_;
  const bool has_default_max_age_ = options_.node.max_age != absl::InfiniteDuration();
  std::atomic<Role> role_ = options_.role;
  std::atomic<uint64_t> deposed_by_ = 0;
  std::atomic<bool> ready_ = false;
  std::atomic<bool> closed_ = false;
  PerThreadCounters<Counter> counters_;
  StripedPointer<Database> database_;

  const uint64_t id_;
  std::shared_ptr<void> hot_table_memory_;
  std::atomic<Index> index_ = 0;
  std::atomic<uint64_t> commit_sequence_ = 0;
  std::atomic<uint64_t> changes_ = 0;
  std::atomic<uint64_t> pulses_ = 0;
  std::atomic<uint64_t> snapshots_loaded_ = 0;
  std::atomic<uint64_t> repairs_ = 0;

  std::atomic<int64_t> fresh_at_micros_ = INT64_MIN;

  Mutex close_mu_;
  Mutex commit_mu_;
  std::shared_ptr<Directory> directory_ ABSL_GUARDED_BY(commit_mu_);
  // The serials of the last databases about which ReportDamage has done either.
  uint64_t reported_damaged_ ABSL_GUARDED_BY(commit_mu_) = 0;
  uint64_t distrusted_ ABSL_GUARDED_BY(commit_mu_) = 0;
  std::atomic<bool> directory_held_ = false;

  mutable Mutex mu_;  // Taken inside commit_mu_; never held across I/O.
  mutable CondVar changed_;
  uint64_t generation_ ABSL_GUARDED_BY(mu_) = 0;
  Attachment attachment_ ABSL_GUARDED_BY(mu_);
  uint64_t commits_ ABSL_GUARDED_BY(mu_) = 0;

  Children children_;
  Leases leases_;
  LogHolds log_holds_;
  std::vector<std::unique_ptr<Component>> components_;
};

}  // namespace qs::internal
