// Makes an attached client's reads, and holds its answers against the history.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "tests/campaign/attached_client.h"
#include "tests/campaign/checker.h"

namespace qs::campaign {

// The floor here belongs to a reader, not to a directory: it holds when the node is wiped or
// promoted, and ends only with the reader's process. Thread-safe if the client is.
class AttachedChecker {
 public:
  static constexpr const char* kStopped = "attached read, stopped in mid-copy";
  static constexpr const char* kKilled = "attached read, killed in mid-copy";

  struct Outcome {
    std::string call;
    absl::Status error = {};
    absl::Status verdict = {};
    size_t keys = 0;
  };

  AttachedChecker(const History& history, std::unique_ptr<AttachedClient> client, size_t nodes)
      : history_(history), client_(std::move(client)), floors_(nodes) {}

  // Makes one read, of a random kind.
  Outcome Read(size_t node, Dice& dice);
  Point floor(size_t node) const;
  bool takes_signals() const { return client_->takes_signals(); }

 private:
  const History& history_;
  const std::unique_ptr<AttachedClient> client_;
  mutable std::mutex mu_;
  std::vector<Point> floors_;
};

}  // namespace qs::campaign
