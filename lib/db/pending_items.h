// The answers of a read, while a proxy fetches the values that it lacks.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lib/db/core.h"
#include "lib/db/stored.h"

namespace qs::internal {

// Not thread-safe.
class PendingItems {
 public:
  void Reserve(size_t count) { items_.reserve(count); }
  void Add(std::string key, Lookup found);
  size_t size() const { return items_.size(); }
  bool empty() const { return items_.empty(); }

  // Fetches the missing values, and then hands over all the items. It may be called again after an
  // error: after a timeout it waits for the same fetches, and otherwise it starts new ones.
  absl::StatusOr<std::vector<StoredItem>> Complete(Core& core, const Database& database,
                                                   const FetchContext& fetch_context,
                                                   Deadline deadline);

 private:
  struct Missing {
    size_t position;
    ValueId id;
  };
  struct Fetches;

  std::vector<StoredItem> items_;
  std::vector<Missing> missing_;
  std::shared_ptr<Fetches> fetches_;  // Of `missing_`, once they have begun.
};

// Turns the outcome of fetching version `id` into an entry, and counts it in the statistics.
absl::StatusOr<StoredEntry> ReceiveFetched(Core& core, const ValueId& id,
                                           const FetchResult& result);
absl::Status FetchTimeoutError(std::string_view key);
// Cancelled if the remote caller of this thread's read has left.
absl::Status CheckStillWanted();

}  // namespace qs::internal
