// What a root's writer needs of a log that it shares with other roots.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/db/component.h"
#include "qs/types.h"

namespace qs::internal {

class Transaction;

// An idempotency key: it names one write, however often and to whichever roots it is sent.
struct RequestId {
  uint64_t nonce = 0;  // 0 for no request id.
  Index after = 0;     // The log's logical time when it was issued, by which it expires.

  auto operator<=>(const RequestId&) const = default;
};

class SharedLog : public Component {
 public:
  static constexpr size_t kMaxWrites = 100;  // In one Commit.

  // Adds write number `i` to the transaction, and appends its log entry, with a length prefix, to
  // `entries`. It may refuse the write, and is called again if another root gets in first.
  using Append = absl::FunctionRef<absl::StatusOr<Index>(size_t i, Transaction&, uint64_t epoch,
                                                         std::string& entries)>;

  // Tells the other roots where they can copy this one from.
  virtual void Advertise(const std::string& address, const std::string& database) = 0;

  // If this root has been deposed, records that where the other roots will see it. Thread-safe.
  virtual absl::Status RecordDeposal() = 0;

  // Unavailable if a write is unlikely to succeed now. Thread-safe.
  virtual absl::StatusOr<RequestId> NewRequestId() = 0;
  // The outcome that the request id has had, or NotFound. Thread-safe.
  virtual absl::StatusOr<Index> Recall(RequestId request_id) = 0;
  // Returns the outcome of each write; for a request id that was decided before, the one it had
  // then. One call at a time.
  virtual std::vector<absl::StatusOr<Index>> Commit(std::vector<RequestId> request_ids,
                                                    Append append) = 0;
};

}  // namespace qs::internal
