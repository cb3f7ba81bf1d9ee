// The root's write path: checking conditions, assigning indexes, and group commit.
#pragma once

#include <atomic>
#include <future>
#include <vector>

#include "lib/db/core.h"
#include "lib/db/prepared_batch.h"
#include "lib/db/shared_log.h"
#include "qs/batch.h"
#include "qs/store.h"

namespace qs::internal {

// Thread-safe. Writers join a group while the previous group commits. The first to join is the
// leader, and commits for all with one sync.
class RootWriter final : public Component, public Writer {
 public:
  // `shared` is null on a sole root.
  RootWriter(Core& core, CompressionOptions compression, SharedLog* shared = nullptr)
      : core_(core), compression_(compression), shared_(shared) {}

  // FailedPrecondition unless `core` is a root's.
  static absl::StatusOr<RootWriter*> Of(const Core& core);

  absl::StatusOr<Index> Write(const Batch& batch) override { return Write(batch, {}); }
  absl::StatusOr<Index> Revert(Index first, Index last) override { return Revert(first, last, {}); }

  absl::Status RecordDeposal() { return shared_ ? shared_->RecordDeposal() : absl::OkStatus(); }

  // A sole root remembers no request ids, and gives out empty ones.
  absl::StatusOr<RequestId> NewRequestId() {
    return shared_ ? shared_->NewRequestId() : RequestId();
  }
  absl::StatusOr<Index> Write(const Batch& batch, RequestId request_id);
  absl::StatusOr<Index> Revert(Index first, Index last, RequestId request_id);

  // For a batch that arrives in parts, and so need never be held as a Batch.
  PreparedBatch NewBatch() const { return PreparedBatch(compression_); }
  absl::StatusOr<Index> Write(PreparedBatch batch, RequestId request_id);

  void Report(NodeStats& stats) override;

 private:
  struct Request;
  struct Group;

  // Returns once the request has its result.
  void Submit(Request& request);
  void CommitGroup(const std::vector<Request*>& group);
  void CommitShared(const std::vector<Request*>& group);
  // Adds the request to the transaction, or sets its result to a refusal. If it is accepted and
  // `entries` is not null, its sealed log entry is appended there too.
  absl::Status Append(Transaction& transaction, Request& request, uint64_t epoch,
                      std::string* entries);

  Core& core_;
  const CompressionOptions compression_;
  SharedLog* const shared_;
  uint64_t epoch_ = 0;  // Chosen at random by the first write. Used only inside a commit.

  Mutex mu_;
  Group* open_group_ ABSL_GUARDED_BY(mu_) = nullptr;
  // Ready once the newest group has committed. Unlike a condition variable, a future lets all its
  // waiters leave without taking a lock.
  std::shared_future<void> committed_ ABSL_GUARDED_BY(mu_);

  std::atomic<uint64_t> encodes_ = 0;
  std::atomic<uint64_t> encode_input_bytes_ = 0;
  std::atomic<uint64_t> encode_output_bytes_ = 0;
};

}  // namespace qs::internal
