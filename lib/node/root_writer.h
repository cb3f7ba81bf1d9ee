// The root's writes: encoding, conditions, numbering, and sharing a sync.
#pragma once

#include <atomic>
#include <deque>

#include "lib/node/core.h"
#include "qs/batch.h"
#include "qs/store.h"

namespace qs::internal {

// Thread-safe. The first of the waiting writers commits for all of them.
class RootWriter final : public Component, public Writer {
 public:
  RootWriter(Core& core, CompressionOptions compression) : core_(core), compression_(compression) {}

  // FailedPrecondition unless `core` is a root's.
  static absl::StatusOr<RootWriter*> Of(const Core& core);

  absl::StatusOr<Index> Write(const Batch& batch) override;
  absl::StatusOr<Index> Revert(Index first, Index last) override;
  void Report(NodeStats& stats) override;

 private:
  struct Request;

  void Prepare(Request& request);
  void CommitGroup(const std::vector<Request*>& group);
  absl::Status Append(Transaction& transaction, Request& request);

  Core& core_;
  const CompressionOptions compression_;
  uint64_t epoch_ = 0;  // Drawn at the first write. Used only inside a commit.

  Mutex mu_;
  std::deque<Request*> queue_ ABSL_GUARDED_BY(mu_);

  std::atomic<uint64_t> encodes_ = 0;
  std::atomic<uint64_t> encode_input_bytes_ = 0;
  std::atomic<uint64_t> encode_output_bytes_ = 0;
};

}  // namespace qs::internal
