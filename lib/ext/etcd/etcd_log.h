// What the roots keep in etcd. docs/formats.md lists the keys.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/db/shared_log.h"
#include "lib/storage/lineage.h"
#include "lib/util/deadline.h"
#include "qs/store.h"

namespace qs::internal {

class EtcdClient;

// Thread-safe, except for AwaitRound. After Unavailable a change may have been made, or be made
// yet.
class EtcdLog {
 public:
  // What follows "PREFIX:" in a key, in order. Numbers follow those that end in a slash.
  static constexpr auto kKinds =
      std::to_array<std::string_view>({"behind", "deposed", "founder/", "head", "lineage", "log/",
                                       "receipt/", "root/", "trimmed", "turn/"});

  // A place between two rounds.
  struct Point {
    Index index = 0;
    uint64_t hash = 0;
    uint64_t bytes = 0;  // The size of all the rounds before it, trimmed ones included.

    // The clock by which request ids expire. Unlike the index, it also advances with a round that
    // only refuses writes.
    uint64_t logical_time() const { return index + bytes; }
    bool operator==(const Point&) const = default;
  };
  // A root in the writer queue, where it waits after it has lost a round to another.
  struct QueuedWriter {
    uint64_t id = 0;
    int64_t renewed = 0;  // The revision at which it last showed that it is alive.

    bool operator==(const QueuedWriter&) const = default;
  };
  struct Root {
    uint64_t name = 0;
    Point held;
    std::string address;  // Empty if it is not served.
    std::string database;

    bool operator==(const Root&) const = default;
  };
  // An index, or a refusal.
  using WriteOutcomes = std::map<RequestId, absl::StatusOr<Index>>;

  // The outcome of one linearizable read.
  struct State {
    std::optional<Lineage> lineage;  // None until a root has founded the log.
    Point head;
    int64_t head_revision = 0;
    Point trimmed;
    uint64_t oldest_request = 0;  // Request ids with a lower `after` may have lost their outcomes.
    int64_t trimmed_revision = 0;
    std::vector<QueuedWriter> writer_queue;  // The first is the next to write.
    std::vector<Root> roots;                 // The one that holds most comes first.
    WriteOutcomes outcomes;                  // Only of the request ids asked for.
    bool behind = false;      // A root has found that the log lacks entries that it once had.
    uint64_t deposed_by = 0;  // A later generation that some root has been told of.
  };

  static absl::StatusOr<std::unique_ptr<EtcdLog>> Open(const EtcdOptions& options);
  ~EtcdLog();
  EtcdClient& client() const { return *etcd_; }

  // With `writer`, first joins the writer queue under that id.
  absl::StatusOr<State> Read(const std::vector<RequestId>& request_ids = {}, uint64_t writer = 0);
  // Some entries that follow `after`, which must be below the head, up to the end of a round.
  // OutOfRange if they have been trimmed.
  absl::StatusOr<std::string> ReadLog(const State& state, Index after);
  // False at the deadline. May miss a round, or report one too many.
  bool AwaitRound(Deadline deadline);

  // Notes that a root with this data is about to found the log. Found removes every such note.
  absl::Status Announce(const Lineage& lineage, const Point& head);
  absl::StatusOr<bool> IsAnnounced(const Lineage& lineage, const Point& head);
  // Starts the log at `head`, unless it has been started.
  absl::Status CreateLog(const Lineage& lineage, const Point& head);
  // Commits a round that ends at `index` and `hash`, and leaves the queue. False, and never
  // committed, if another root has written or begun to write since `state`.
  absl::StatusOr<bool> Append(const State& state, std::string_view entries, Index index,
                              uint64_t hash, const WriteOutcomes& recorded, uint64_t writer);

  absl::Status RenewQueueEntry(uint64_t id);
  absl::Status LeaveQueue(uint64_t id);
  absl::Status Report(const State& state, const Root& root);
  // Takes back what a root has reported.
  absl::Status Withdraw(uint64_t name);
  // Drops the log up to `point`, the roots that are behind it, and old outcomes. Returns the
  // revision of that change, or 0, having done nothing, if another root has trimmed since `state`.
  absl::StatusOr<int64_t> Trim(const State& state, const Point& point, uint64_t oldest_request);
  // Sets State::behind for good, unless the head has been written since `state`.
  absl::Status MarkBehind(const State& state);
  // Sets State::deposed_by, after which every Append fails.
  absl::Status MarkDeposed(const State& state, uint64_t generation);

 private:
  EtcdLog(std::unique_ptr<EtcdClient> etcd, const EtcdOptions& options);

  // As ReadLog, if a round ends at `after`.
  absl::StatusOr<std::string> ReadRounds(const State& state, Index after);

  // Numbers are written so that they sort.
  template <typename... Numbers>
  std::string Key(std::string_view kind, Numbers... numbers) const;

  const std::unique_ptr<EtcdClient> etcd_;
  const std::string prefix_;
};

}  // namespace qs::internal
