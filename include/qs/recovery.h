// Operators' tools: backup, restore, promote and verify. See also Node::Backup and Writer::Revert.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/client.h"
#include "qs/reader.h"

namespace qs {

// The role of the node that owns `dir`, without opening it. NotFound if `dir` is missing or empty.
absl::StatusOr<Role> DirectoryRole(const std::string& dir);

// As Node::Backup, from a remote root or replica, and without its history. Fails if no data
// arrives for `source.timeout`.
absl::Status Backup(const ClientOptions& source, const std::string& dir);

// Turns the directory of a closed replica or root, or a backup, into the root of a new generation,
// and returns that generation. Followers that are ahead of it resync, losing the writes it lacks.
//
// The generation is one more than the directory's, and at least `min_generation`. Set that when
// the directory predates an earlier promote: followers refuse a generation that is not above
// theirs.
absl::StatusOr<uint64_t> Promote(const std::string& dir, uint64_t min_generation = 0);

// Copies a backup into `dir`, which must be missing or empty, checks the copy and promotes it.
// The backup is not changed.
absl::StatusOr<uint64_t> Restore(const std::string& backup, const std::string& dir,
                                 uint64_t min_generation = 0);

struct Comparison {
  Digest a;
  Digest b;  // At the same index.

  bool equal() const { return a == b; }
};

// Digests two nodes at one index, waiting up to `timeout` for the one behind. Two proxies can be
// compared only when writes pause, since neither has history.
absl::StatusOr<Comparison> Verify(Reader& a, Reader& b, absl::Duration timeout = absl::Seconds(30));

}  // namespace qs
