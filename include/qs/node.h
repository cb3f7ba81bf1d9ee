// What Store, Replica and Proxy have in common: a directory, and reads inside this process.
#pragma once

#include <cstddef>
#include <cstdint>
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
#include "qs/reader.h"

namespace qs {
namespace internal {
class Core;
class MemoryPool;
struct NodeAccess;
}  // namespace internal

// Memory for hot tables, RocksDB's block cache and its write buffers. Copies share one budget.
// RocksDB keeps a quarter of a budget of up to 512 MiB, and of a larger one 128 MiB or a sixteenth,
// whichever is more. It also has whatever the hot tables are not using.
// The key filter, about 2.5 bytes a key, and a proxy's recency tracker come on top.
class MemoryBudget {
 public:
  explicit MemoryBudget(size_t bytes);

 private:
  friend struct internal::NodeAccess;
  std::shared_ptr<internal::MemoryPool> pool_;
};

struct NodeOptions {
  // Memory for values; 0 for none. A node whose values fit holds them all, and otherwise those that
  // are read most. By default the table grows into all of the budget that RocksDB does not need.
  std::optional<size_t> hot_table_bytes = {};
  // Without one, the node has 512 MiB to itself, or 448 MiB beside a `hot_table_bytes` that is set.
  std::optional<MemoryBudget> memory = {};
  // Without one, the library is silent.
  Logger log = {};
  // Called, on the reading thread, with the key of each Get that finds a value. Only the share
  // `access_sample` of the keys is reported, but every read of those, which keeps hit ratios true.
  std::function<void(std::string_view key)> on_access = {};
  double access_sample = 1.0;
  // How the node appears in NodeStats::tree. The default is the host's name.
  std::string name = {};
  // The ReadOptions::max_age of reads that set none.
  absl::Duration max_age = absl::InfiniteDuration();
  // Opens a directory that exists only to read it: no file changes, nothing expires, nothing is
  // followed, no value is loaded ahead, and writes fail. It works on a read-only mount.
  bool read_only = false;
  // How long Open waits for another process to let go of the directory, as during a restart.
  absl::Duration lock_timeout = absl::ZeroDuration();
  // Keeps the key filter and hot table in memory that an AttachServer can share with other
  // processes.
  bool attachable = false;
};

// How far back a root or replica can answer.
struct RetentionOptions {
  // How long a version stays readable after it was overwritten or deleted.
  absl::Duration history = absl::Hours(2);
  // A follower that falls behind the log copies a snapshot, and a watcher is reset.
  absl::Duration log_age = absl::Hours(2);
  uint64_t log_bytes = uint64_t{1} << 30;
  // Up to this much more is kept for followers and watchers that are still making progress, and for
  // restoring a large node's key filter after a crash, which needs the last five minutes or so.
  uint64_t log_hold_bytes = uint64_t{1} << 30;
  // The oldest history expires early while there is more than this. History and log also give way
  // when the disk is nearly full.
  uint64_t history_bytes = uint64_t{8} << 30;
};

// How a replica or proxy judges its parent.
struct FollowOptions {
  // Leave a parent that sends nothing for this long. Heartbeats come four times a second.
  absl::Duration silence_timeout = absl::Seconds(3);
  // Try the next upstream, if there is one, when the parent's own view is older than this.
  absl::Duration stale_after = absl::Seconds(3);
  // Among discovered upstreams, a replica avoids a parent that feeds this many replicas already.
  int max_children = 8;
};

// A database in this process. All nodes of a process share the library's background threads.
class Node : public Reader {
 public:
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node() override;

  Result Get(std::string_view key, const ReadOptions& options = {}) final;
  std::optional<Result> TryGet(std::string_view key, const ReadOptions& options = {}) final;
  void GetAsync(std::string_view key, const ReadOptions& options,
                std::function<void(Result)> done) final;
  StoredResult GetStored(std::string_view key, const ReadOptions& options = {}) final;
  absl::StatusOr<Entries> MultiGet(const std::vector<std::string>& keys,
                                   const ReadOptions& options = {}) final;
  absl::StatusOr<std::optional<Index>> GetInto(std::string_view key, std::string& value,
                                               const ReadOptions& options = {}) final;
  absl::Status MultiGetInto(std::span<const std::string_view> keys, Entries& out,
                            const ReadOptions& options = {}) final;
  absl::StatusOr<std::optional<Match>> GetFirst(std::span<const std::string_view> keys,
                                                std::string& value,
                                                const ReadOptions& options = {}) final;
  absl::StatusOr<std::unique_ptr<Scanner>> Scan(const ScanOptions& options = {}) final;
  absl::StatusOr<std::unique_ptr<Snapshot>> GetSnapshot(const ReadOptions& options = {}) final;
  absl::StatusOr<std::unique_ptr<Watcher>> Watch(const WatchOptions& options = {}) final;
  Index index() const final;
  absl::Status WaitFor(Index index, absl::Duration timeout) final;
  absl::StatusOr<NodeStats> Stats() final;
  Result GetAt(std::string_view key, Index index) final;
  absl::StatusOr<KeyHistory> History(std::string_view key, size_t limit = 0) final;
  absl::Status Diff(Index from, Index to, const std::function<void(Difference)>& visit) final;
  absl::StatusOr<WriteList> ListWrites(const WriteQuery& query) final;
  absl::StatusOr<Digest> GetDigest(std::optional<Index> at = std::nullopt) final;
  void Close() final;

  Position position() const;

  // Copies a root or replica, with its history, into `dir` while it goes on working. `dir` must be
  // missing or empty. The copy is a replica's directory; Restore or Promote makes it a root.
  absl::Status Backup(const std::string& dir);

  // Does now what the node otherwise does by itself over time: expires, evicts, compacts every
  // file, rebuilds the key filter and loads the hot table. Blocks until that is done.
  absl::Status Compact();

 protected:
  explicit Node(std::shared_ptr<internal::Core> core);

 private:
  friend struct internal::NodeAccess;
  std::shared_ptr<internal::Core> core_;
};

}  // namespace qs
