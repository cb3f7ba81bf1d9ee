// Loads values from a node's disk into its hot table, and saves which of them are hot.
#pragma once

#include <atomic>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/db/core.h"

namespace qs::internal {

// One pass. Each of its steps ends early, and without an error, once the table has no room.
// Loading is a read like any other: it takes a ticket first, so no commit can be undone by it.
class TableLoader {
 public:
  explicit TableLoader(Core& core);

  // Every value on the disk whose key starts with `prefix`. A proxy fetches none.
  absl::Status LoadPrefix(const std::string& prefix, Demand demand);
  // The keys of the last SaveHotKeys.
  absl::Status LoadHotKeys();

 private:
  struct Page;

  // Returns where the next page starts; empty after the last.
  absl::StatusOr<std::string> ReadPage(const std::string& first, const std::string& end,
                                       Page& page);
  // Only the items whose hashes leave `part` when divided by `parts`.
  absl::Status OfferPart(const Page& page, size_t part, size_t parts, Demand demand);
  absl::Status LoadKey(const Database& database, HotTable::Ticket ticket, std::string_view key,
                       Demand demand, std::vector<std::string>& outdated);
  // For keys that a commit may have changed while they were being read.
  absl::Status LoadBetweenCommits(std::span<const std::string> keys, Demand demand);
  absl::Status Offer(std::string_view key, uint64_t hash, const ValueId& id, std::string_view bytes,
                     HotTable::Ticket ticket, Demand demand, std::vector<std::string>& outdated);

  Core& core_;
  const Column column_;
  std::atomic<bool> full_ = false;
};

// Writes the keys that are being read to a hint file, the most read first.
absl::Status SaveHotKeys(Core& core);
// For a table that holds everything, and so has no use for the file.
void RemoveHotKeys(Core& core);

}  // namespace qs::internal
