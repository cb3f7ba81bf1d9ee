// Operators' tools: backup, restore, promote, repair and verify.
// See also Node::Backup and Writer::Revert.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/client.h"
#include "qs/node.h"
#include "qs/reader.h"

namespace qs {

// The role of the node that owns `dir`, without opening it. NotFound if `dir` is missing or empty.
absl::StatusOr<Role> DirectoryRole(const std::string& dir);

// The retention with which the closed root or replica in `dir` was last opened for writing; if that
// is unknown, one that keeps everything. A tool that opens another program's directory passes it
// on.
absl::StatusOr<RetentionOptions> DirectoryRetention(const std::string& dir);

// As Node::Backup, from a remote root or replica, and without its history. Fails if no data
// arrives for `source.timeout`.
absl::Status Backup(const ClientOptions& source, const std::string& dir);

// Turns the directory of a closed replica or root, or a backup, into the root of a new generation,
// and returns that generation. Followers that are ahead of it resync, losing the writes it lacks.
// It reads all the data first, and refuses a damaged copy with DataLoss.
//
// The generation is one more than the directory's, or than the one that deposed it, and at least
// `min_generation`, which may be up to 2^32 higher. If the directory predates another promote, the
// two may get the same number. Followers, clients and archives then refuse to mix them, until one
// is promoted again.
absl::StatusOr<uint64_t> Promote(const std::string& dir, uint64_t min_generation = 0);

// The same for a running replica, or a root that is not on etcd, which serves reads throughout. It
// takes one address and the right to write, and waits while the node reads all its data. The node
// then takes writes through its Server, and its directory opens only as a Store. A root that takes
// writes keeps its generation, unless `min_generation` is higher.
absl::StatusOr<uint64_t> Promote(const ClientOptions& server, uint64_t min_generation = 0);

// Copies a backup into `dir`, which must be missing or empty, checks the copy and promotes it.
// The backup is not changed.
absl::StatusOr<uint64_t> Restore(const std::string& backup, const std::string& dir,
                                 uint64_t min_generation = 0);

struct RepairOptions {
  uint64_t min_generation = 0;  // As for Promote.
  // A replica or a root on etcd mends itself, so its data is refused unless no other copy is left.
  bool last_copy = false;
};

struct RepairReport {
  // From `begin` up to but without `end`. An empty one is unbounded.
  struct KeyRange {
    std::string begin;
    std::string end;
  };
  struct IndexRange {
    Index first = 0;
    Index last = 0;
  };

  std::vector<std::string> dropped;  // A line for each of log and history, if it was damaged.
  // How the data was damaged. If it is empty, the data was whole and the rest is not set.
  std::string cause;
  uint64_t generation = 0;
  Index index = 0;
  uint64_t keys = 0;                      // That were saved.
  std::optional<uint64_t> expected_keys;  // That the database had, if that is still known.
  std::vector<IndexRange> lost_writes;    // These may be missing, wholly or in part.
  // Keys in these may be missing, have an older value, or be back after a delete.
  std::vector<KeyRange> doubtful_keys;
  std::string set_aside;  // The folder that now holds the damaged files.
};

// The last resort for a closed root whose data is damaged: saves what can still be read
// as the root of a new generation, without history or log. Every follower resyncs from it, and so
// loses what it lacks; where there is a healthy replica, promote that instead. It needs room for a
// second copy of the data.
absl::StatusOr<RepairReport> Repair(const std::string& dir, const RepairOptions& options = {});

struct Comparison {
  Digest a;
  Digest b;  // At the same index.

  bool equal() const { return a == b; }
};

// Digests two nodes at one index, waiting up to `timeout` for the one behind. Two proxies can be
// compared only when writes pause, since neither has history.
absl::StatusOr<Comparison> Verify(Reader& a, Reader& b, absl::Duration timeout = absl::Seconds(30));

}  // namespace qs
