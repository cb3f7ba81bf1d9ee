// Holds a node's answers against the history and the contract.
//
// Each node has a floor: the least point that explains all its completed reads. A read must be
// explained by a point no lower than the floor was when the read began. Taking the least such point
// never accuses a correct node.
#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "qs/scan.h"
#include "qs/stats.h"
#include "tests/campaign/history.h"

namespace qs::campaign {

// Lives as long as a node's directory, so it spans restarts. Thread-safe.
class Floor {
 public:
  Floor(History& history, Role role) : history_(history), root_(role == Role::kRoot) {}

  // A root's includes every acknowledged write, and all that any node has shown.
  Point Get() const;
  void Raise(Point point);

 private:
  History& history_;
  const bool root_;
  mutable std::mutex mu_;
  Point point_;
};

// The next four return the least point that explains the answers, or say why none does.

// For an answer that names no index.
absl::StatusOr<Point> ExplainGet(const History& history, Point floor, const Answer& answer);
// For answers that name no index, but must all be of the same one.
absl::StatusOr<Point> ExplainTogether(const History& history, Point floor,
                                      std::span<const Answer> answers);
// For answers as of `index`, which the node gave as its current one.
absl::StatusOr<Point> ExplainCurrent(const History& history, Point floor, Index index,
                                     std::span<const Answer> answers, bool keys_only = false);
// For answers as of `index`, which may be below the floor.
absl::StatusOr<Point> ExplainPast(const History& history, Point floor, Index index,
                                  std::span<const Answer> answers, bool keys_only = false);

// The point that a node's age promises, if the node has reached it. It was asked at `start`.
absl::StatusOr<Point> ExplainAge(const History& history, absl::Duration start,
                                 const Position& position);

// How a scan went through its prefix.
struct Walk {
  bool reverse = false;
  std::optional<std::string> sought = {};  // The key of the Seek that came before the items.
};

// What a scan's items claim, the absence of the keys between them included. One that is `complete`
// also claims that none follows. Fails if the items are out of order or outside the prefix.
absl::StatusOr<std::vector<Answer>> ClaimsOfScan(std::string_view prefix, std::vector<Item> items,
                                                 bool complete, const Walk& walk = {});

// Fails for errors that no injected fault accounts for, such as DataLoss.
absl::Status CheckError(const absl::Status& error);

// Follows one watch, across nodes and restarts. Not thread-safe.
class WatchChecker {
 public:
  WatchChecker(const History& history, WatchOptions options)
      : history_(history), options_(std::move(options)) {}

  // The options for a new watcher that goes on where the last one stopped.
  const WatchOptions& Resume();
  // Forgets the cursor, as a new consumer would have none.
  void StartOver();

  absl::Status Accept(const WatchEvent& event);
  // The watcher's own cursor may have moved past writes that changed nothing under the prefix.
  absl::Status AcceptCursor(const std::optional<Cursor>& cursor);

  const std::optional<Cursor>& cursor() const { return options_.after; }

 private:
  absl::Status CheckNothingSkipped(uint64_t generation, Index last) const;

  const History& history_;
  WatchOptions options_;
  std::vector<Item> contents_;
};

}  // namespace qs::campaign
