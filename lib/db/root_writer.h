// The root's write path: checking conditions, assigning indexes, and group commit.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "lib/db/core.h"
#include "lib/db/prepared_batch.h"
#include "lib/db/shared_log.h"
#include "qs/batch.h"
#include "qs/store.h"

namespace qs::internal {

// Thread-safe. Writes join a group while the previous group commits, and one thread commits a group
// with one sync. That is the first of its writers that waits. If none does, it is the thread
// qs-writer, which the first asynchronous write starts.
class RootWriter final : public Component, public Writer {
 public:
  // Called once with the outcome, on any thread and perhaps before the call that took it returns.
  // It holds up other writes, so it must not block, and must not close the node.
  using Done = std::function<void(absl::StatusOr<Index>)>;

  // Asked when the write's turn comes. If nobody wants the outcome any more, the write is
  // cancelled. It must not block.
  using Awaited = std::function<bool()>;

  // The bounds on asynchronous writes that have not ended. A batch of any size is taken while the
  // others have fewer bytes than this.
  static constexpr size_t kMaxQueuedWrites = 16384;
  static constexpr size_t kMaxQueuedBytes = size_t{512} << 20;
  static constexpr size_t kMaxQueuedReverts = 256;

  // `shared` is null on a sole root.
  RootWriter(Core& core, CompressionOptions compression, SharedLog* shared = nullptr);
  ~RootWriter() override;

  // FailedPrecondition unless `core` is a root's.
  static absl::StatusOr<RootWriter*> Of(const Core& core);

  absl::StatusOr<Index> Write(const Batch& batch) override { return Write(batch, {}); }
  absl::StatusOr<Index> Revert(Index first, Index last) override { return Revert(first, last, {}); }

  absl::Status RecordDeposal() { return shared_ ? shared_->RecordDeposal() : absl::OkStatus(); }

  // A sole root remembers no request ids, and gives out empty ones. It does not block.
  absl::StatusOr<RequestId> NewRequestId() {
    return shared_ ? shared_->NewRequestId() : RequestId();
  }
  absl::StatusOr<Index> Write(const Batch& batch, RequestId request_id);
  absl::StatusOr<Index> Revert(Index first, Index last, RequestId request_id,
                               const RevertOptions& options = {});

  // For a batch that arrives in parts, and so need never be held as a Batch.
  PreparedBatch NewBatch() const { return PreparedBatch(compression_); }
  absl::StatusOr<Index> Write(PreparedBatch batch, RequestId request_id);

  // Sorts the batch on the caller's thread, and waits for nothing. Batches commit in the order in
  // which these calls were made. Returns false, and never calls `done`, if the queue is full.
  [[nodiscard]] bool WriteAsync(PreparedBatch batch, RequestId request_id, Done done,
                                Awaited awaited = nullptr);
  // The same for reverts, which are planned one at a time, in the background.
  [[nodiscard]] bool RevertAsync(Index first, Index last, RequestId request_id,
                                 RevertOptions options, Done done, Awaited awaited = nullptr);

  // Deleted by batches that are limited to expired keys.
  uint64_t keys_expired() const { return keys_expired_; }
  void Report(NodeStats& stats) override;
  // Returns once qs-writer and the reverts have ended. What they still had to write is cancelled.
  void Stop() override;

 private:
  struct Request;
  struct Group;
  using Requests = std::vector<Request*>;

  // Does all that needs no lock, or refuses the write.
  absl::Status Prepare(PreparedBatch& batch, RequestId request_id);
  // Adds a request to the last group, or to a new one.
  Request& Enqueue(PreparedBatch batch, RequestId request_id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Whoever has the turn calls this. It commits the first group, and passes the turn on.
  void CommitNext();
  // Gives the turn to the first group's leader, or to qs-writer.
  void PassTurn() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void RunWriterThread();
  void RunReverts();

  void CommitGroup(const Requests& group);
  void CommitShared(const Requests& group);
  // Adds the request to the transaction, or sets its result to a refusal. If it is accepted and
  // `entries` is not null, its sealed log entry is appended there too.
  absl::Status Append(Transaction& transaction, Request& request, uint64_t epoch,
                      std::string* entries);

  Core& core_;
  const CompressionOptions compression_;
  SharedLog* const shared_;
  uint64_t epoch_ = 0;  // Chosen at random by the first write. Used only inside a commit.

  Mutex mu_;
  CondVar wake_;                                                    // For qs-writer, and for Stop.
  std::deque<std::shared_ptr<Group>> groups_ ABSL_GUARDED_BY(mu_);  // That have yet to commit.
  size_t queued_writes_ ABSL_GUARDED_BY(mu_) = 0;
  size_t queued_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  bool turn_taken_ ABSL_GUARDED_BY(mu_) = false;
  bool thread_has_turn_ ABSL_GUARDED_BY(mu_) = false;
  bool stopped_ ABSL_GUARDED_BY(mu_) = false;
  std::thread thread_ ABSL_GUARDED_BY(mu_);
  std::deque<Task> reverts_ ABSL_GUARDED_BY(mu_);  // The first is running.

  std::atomic<uint64_t> keys_expired_ = 0;
  std::atomic<uint64_t> encodes_ = 0;
  std::atomic<uint64_t> encode_input_bytes_ = 0;
  std::atomic<uint64_t> encode_output_bytes_ = 0;
};

}  // namespace qs::internal
