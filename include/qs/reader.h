// Reading: the interface that Store, Replica, Proxy and Client share.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/history.h"
#include "qs/scan.h"
#include "qs/stats.h"
#include "qs/types.h"
#include "qs/watch.h"

namespace qs {

// Every read returns what the root held at one index, and within a generation that index never
// falls. Thread-safe.
//
// Errors:
//   Unavailable        never caught up, older than `max_age`, or no replica could be reached
//   DeadlineExceeded   the timeout passed
//   OutOfRange         the index is in the future, or too old for the history that is kept
//   ResourceExhausted  too many misses are waiting, or too many GetAsync callbacks are blocked
//   DataLoss           a file or a reply is damaged
//   FailedPrecondition the server has no such database, the role cannot answer, or the process was
//                      forked after it had used qs
//   Cancelled          the reader is closed, or the process is exiting
class Reader {
 public:
  virtual ~Reader() = default;

  virtual Result Get(std::string_view key, const ReadOptions& options = {}) = 0;

  // Get's answer if memory alone can give it; std::nullopt if Get would use disk or network.
  virtual std::optional<Result> TryGet(std::string_view key, const ReadOptions& options = {}) = 0;

  // Never blocks. Calls `done` exactly once, also if the reader closes first: at once if the
  // answer is in memory, otherwise on one of the library's threads. `done` must not throw, nor
  // close or destroy this reader. It may block, which holds one of at most 1,024 threads.
  virtual void GetAsync(std::string_view key, const ReadOptions& options,
                        std::function<void(Result)> done) = 0;

  // Get without the decoding.
  virtual StoredResult GetStored(std::string_view key, const ReadOptions& options = {}) = 0;

  // Fails as a whole if any key cannot be read.
  virtual absl::StatusOr<Entries> MultiGet(const std::vector<std::string>& keys,
                                           const ReadOptions& options = {}) = 0;

  // Get into the caller's buffer. Returns the index of the value, or std::nullopt if the key is
  // absent; then, and after an error, the contents of `value` are unspecified. Once `value` has
  // grown, an answer from memory allocates nothing. `key` may point into `value`.
  virtual absl::StatusOr<std::optional<Index>> GetInto(std::string_view key, std::string& value,
                                                       const ReadOptions& options = {});

  // MultiGet into the caller's buffers, which it reuses as GetInto does. It is the fastest way to
  // read several keys, since their cache misses overlap. After an error `out` is unspecified. No
  // key may point into `out`.
  virtual absl::Status MultiGetInto(std::span<const std::string_view> keys, Entries& out,
                                    const ReadOptions& options = {});

  // The first of `keys` that exists, all judged at one index, with its value in `value` as from
  // GetInto. A proxy fetches that value only. No key may point into `value`.
  virtual absl::StatusOr<std::optional<Match>> GetFirst(std::span<const std::string_view> keys,
                                                        std::string& value,
                                                        const ReadOptions& options = {});

  // When the root will delete the key: the infinite future if it has no time to live, and
  // std::nullopt if it is absent. A proxy fetches nothing for this.
  absl::StatusOr<std::optional<absl::Time>> GetExpiry(std::string_view key,
                                                      const ReadOptions& options = {});

  // Scanners, snapshots and watchers may outlive their reader, and then return Cancelled.
  virtual absl::StatusOr<std::unique_ptr<Scanner>> Scan(const ScanOptions& options = {}) = 0;
  virtual absl::StatusOr<std::unique_ptr<Snapshot>> GetSnapshot(
      const ReadOptions& options = {}) = 0;
  virtual absl::StatusOr<std::unique_ptr<Watcher>> Watch(const WatchOptions& options = {}) = 0;

  // A lower bound: every write up to here is readable. Never blocks.
  virtual Index index() const = 0;

  // Blocks until the node is ready and every write through `index` is readable. On a timeout the
  // DeadlineExceeded error says what is holding the node up.
  virtual absl::Status WaitFor(Index index, absl::Duration timeout) = 0;

  // Blocks until the node has caught up for the first time in its directory's life.
  absl::Status WaitUntilReady(absl::Duration timeout) { return WaitFor(0, timeout); }

  // Never fails on a node in this process.
  virtual absl::StatusOr<NodeStats> Stats() = 0;

  // The next three need history, which a proxy does not keep: it returns FailedPrecondition.

  // What Get returned when the root was at `index`.
  virtual Result GetAt(std::string_view key, Index index) = 0;
  // The newest `limit` versions of a key; 0 for all that are kept.
  virtual absl::StatusOr<KeyHistory> History(std::string_view key, size_t limit = 0) = 0;
  // Calls `visit` in key order for each key whose value at `to` is not its value at `from`.
  virtual absl::Status Diff(Index from, Index to, const std::function<void(Difference)>& visit) = 0;

  // Who wrote what and when, as far back as the node's log reaches.
  virtual absl::StatusOr<WriteList> ListWrites(const WriteQuery& /*query*/) {
    return absl::UnimplementedError("this reader cannot list writes");
  }
  // The index of the last write at or before `time`. OutOfRange if the log no longer tells.
  absl::StatusOr<Index> IndexAt(absl::Time time);

  // Reads all the data and checks each value against its checksum. Without `at` it digests the
  // current index, which is the only one that a proxy can.
  virtual absl::StatusOr<Digest> GetDigest(std::optional<Index> at = std::nullopt) = 0;

  // Ends waits and background work; later calls return Cancelled. The destructor does the same.
  // When it returns, every GetAsync callback has run and a node's directory is free.
  virtual void Close() = 0;
};

}  // namespace qs
