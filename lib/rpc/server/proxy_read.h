// A proxy's read in two steps, between which no thread waits for the replica.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/db/fetch_results.h"
#include "lib/db/shared_view.h"
#include "lib/rpc/server/memory_reads.h"

namespace qs::internal {

// Both steps may wait for the disk. Not thread-safe.
class ProxyRead {
 public:
  // `arrived` is as for FetchResults.
  ProxyRead(Core& core, const ReadOptions& options, Task arrived)
      : core_(core), options_(options), fetched_(std::move(arrived)) {}

  // Each of these looks on disk, and starts to fetch the values that are not there. The second
  // reads all the keys at one index.
  absl::Status Start(const std::string& key);
  absl::Status Start(std::span<const std::string* const> keys, Wanted wanted);

  bool fetching() const { return !fetched_.complete(); }
  // DeadlineExceeded if it is still fetching.
  absl::StatusOr<StoredItems> Finish();

 private:
  struct Missing {
    size_t position;
    ValueId id;
  };

  // Adds the key to the answer, and returns whether it exists.
  absl::StatusOr<bool> Find(const std::string& key, const View* view);
  void StartFetch();

  Core& core_;
  const ReadOptions options_;
  std::shared_ptr<Database> database_;  // Held to the end, so that closing the node waits.
  std::optional<HotTable::Ticket> ticket_;
  StoredItems answer_;
  AnswerSize size_;
  std::vector<Missing> missing_;
  FetchResults fetched_;
};

}  // namespace qs::internal
