// The root's writes: encoding, conditions, numbering, and sharing a sync.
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

// Thread-safe. Writers gather in a group while the one before it commits, and the first of them
// commits for all.
class RootWriter final : public Component, public Writer {
 public:
  // `shared` is null on a sole root.
  RootWriter(Core& core, CompressionOptions compression, SharedLog* shared = nullptr)
      : core_(core), compression_(compression), shared_(shared) {}

  // FailedPrecondition unless `core` is a root's.
  static absl::StatusOr<RootWriter*> Of(const Core& core);

  absl::StatusOr<Index> Write(const Batch& batch) override { return Write(batch, {}); }
  absl::StatusOr<Index> Revert(Index first, Index last) override { return Revert(first, last, {}); }

  // A sole root remembers no tickets, and gives out empty ones.
  absl::StatusOr<Ticket> NewTicket() { return shared_ ? shared_->NewTicket() : Ticket(); }
  absl::StatusOr<Index> Write(const Batch& batch, Ticket ticket);
  absl::StatusOr<Index> Revert(Index first, Index last, Ticket ticket);

  // For a batch that arrives in parts, and so need never be held as a Batch.
  PreparedBatch NewBatch() const { return PreparedBatch(compression_); }
  absl::StatusOr<Index> Write(PreparedBatch batch, Ticket ticket);

  void Report(NodeStats& stats) override;

 private:
  struct Request;
  struct Group;

  // Returns once the request has its result.
  void Submit(Request& request);
  void CommitGroup(const std::vector<Request*>& group);
  void CommitShared(const std::vector<Request*>& group);
  // Unless it is refused, also adds the sealed entry to `entries`, if given.
  absl::Status Append(Transaction& transaction, Request& request, uint64_t epoch,
                      std::string* entries);

  Core& core_;
  const CompressionOptions compression_;
  SharedLog* const shared_;
  uint64_t epoch_ = 0;  // Drawn at the first write. Used only inside a commit.

  Mutex mu_;
  Group* gathering_ ABSL_GUARDED_BY(mu_) = nullptr;
  // Of the newest group. A future wakes all its waiters at once, and they need no lock to leave.
  std::shared_future<void> committed_ ABSL_GUARDED_BY(mu_);

  std::atomic<uint64_t> encodes_ = 0;
  std::atomic<uint64_t> encode_input_bytes_ = 0;
  std::atomic<uint64_t> encode_output_bytes_ = 0;
};

}  // namespace qs::internal
