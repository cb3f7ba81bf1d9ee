// A proxy's miss asks for a key as it was at the index of the write that the proxy knows of, so the
// answer is right however far ahead the replica is. A replica finds it in its MVCC history.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "lib/replication/link.h"

namespace qs::internal {

class Database;
class FetchResults;

// Fails once what a fetch has asked for so far is more than one reply may hold.
absl::Status CheckFetchSize(uint64_t bytes);

// Adds a value to the reply for each version in the request: an empty one if this node cannot give
// that version. The reply's index must be set already.
absl::Status LookUpVersions(const Database& database, const v1::FetchRequest& request,
                            v1::FetchReply& reply);

// Answers in place of LookUpVersions on a proxy, which has no history.
class FetchServer {
 public:
  virtual ~FetchServer() = default;
  // With `later`, it does not wait for values that it has to fetch. They then go there, and the
  // caller adds them to the reply.
  virtual absl::Status Serve(const Database& database, const v1::FetchRequest& request,
                             v1::FetchReply& reply, FetchResults* later) = 0;
};

}  // namespace qs::internal
