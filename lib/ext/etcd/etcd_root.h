// Keeps one of several roots in step with the log in etcd, and adds its writes to that log.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <thread>

#include "lib/db/core.h"
#include "lib/db/shared_log.h"
#include "lib/ext/etcd/etcd_log.h"
#include "lib/ext/etcd/etcd_space.h"

namespace qs::internal {

// A root that has the whole log decides a round of writes against its own data, and commits it if
// the log has not moved. The others apply the sealed entries as followers do. Safety rests on that
// one comparison; the writer queue only keeps a slow round from losing to quick ones for ever.
class EtcdRoot final : public SharedLog {
 public:
  EtcdRoot(Core& core, std::unique_ptr<EtcdLog> etcd_log, EtcdOptions options);

  void Start() override;
  void Advertise(const std::string& address, const std::string& database) override;
  void Report(NodeStats& stats) override;
  void Stop() override;

  absl::Status RecordDeposal() override;
  absl::StatusOr<RequestId> NewRequestId() override;
  absl::StatusOr<Index> Recall(RequestId request_id) override;
  std::vector<absl::StatusOr<Index>> Commit(std::vector<RequestId> request_ids,
                                            Append append) override;

 private:
  using State = EtcdLog::State;
  struct Round;
  enum class CatchUpResult : uint8_t { kCaughtUp, kNeedsCopy };

  static constexpr absl::Duration kRetryPause = absl::Milliseconds(50);

  // On the writer's thread, in etcd_commit.cc. Attempt returns OK, too, when it lost to another
  // root or must wait.
  absl::Status Attempt(Round& round, Append append);
  absl::Status WaitInQueue(Round& round, const EtcdLog::QueuedWriter& ahead);
  absl::Status Propose(Round& round, const State& state, Append append);

  // On this component's thread.
  void Run();
  absl::Status Sync();
  absl::Status CreateLog(const Database& database);
  absl::Status NoLog(const std::string& more) const;
  absl::Status Maintain(const State& state);
  EtcdLog::Root Self(const EtcdLog::Point& held) const;

  // On either. A copy from another root is needed if etcd no longer holds the next entry.
  absl::StatusOr<CatchUpResult> CatchUp(const State& state);
  absl::Status CheckInStep() const;
  // The time since etcd last answered this component's thread.
  absl::Duration Silence() const;
  // How many bytes of the log etcd may hold before writes are refused.
  uint64_t LogLimit() const;
  // The cause to report when etcd lacks the entry that this root needs next.
  std::string TrimmedAway() const;
  // Returns early if the node closes.
  void Pause(absl::Duration pause) const;

  Core& core_;
  const std::unique_ptr<EtcdLog> etcd_log_;
  const EtcdOptions options_;
  EtcdSpace space_;

  Mutex catch_up_mu_;
  // The node has etcd's lineage and is not copying from a peer. Cleared under catch_up_mu_.
  std::atomic<bool> in_step_ = false;
  std::atomic<int> queue_renewals_ = 0;  // How often Maintain may still renew the queue entry.
  std::atomic<Index> head_index_ = 0;
  std::atomic<uint64_t> head_time_ = 0;

  // After a round has waited for space in vain, those behind it do not each wait again. Only Commit
  // uses it.
  Deadline out_of_space_until_ = Deadline::Now();

  mutable Mutex mu_;
  Deadline heard_at_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
  std::string address_ ABSL_GUARDED_BY(mu_);
  std::string database_ ABSL_GUARDED_BY(mu_);

  // Used only by the thread.
  uint64_t name_ = 0;
  bool may_create_log_ = false;
  Deadline maintain_at_ = Deadline::Now();
  Deadline trim_at_ = Deadline::Now();
  // The head's logical time at recent moments of uptime, which tells how old a request id is.
  std::deque<std::pair<absl::Duration, uint64_t>> past_times_;
  uint64_t expired_ = 0;  // The outcomes of older request ids may be trimmed.
  std::thread thread_;
};

}  // namespace qs::internal
