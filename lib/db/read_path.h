// Point reads: key filter, hot table, disk and, on a proxy, fetch.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/db/core.h"
#include "lib/db/stored.h"

namespace qs::internal {

// Whatever it decodes for must keep the core alive.
inline Decoder DecoderFor(Core& core) {
  return Decoder([&core] { core.counters().Increment(Counter::kDecodes); });
}

// Unavailable if `age` is above the max_age of the read.
absl::Status CheckMaxAge(const Core& core, const ReadOptions& options, absl::Duration age);
// The same for the node's present age, and with the node's max_age if the read has none.
inline absl::Status CheckAge(const Core& core, const ReadOptions& options) {
  if (!core.LimitsAge(options)) return absl::OkStatus();
  const bool own = options.max_age != absl::InfiniteDuration();
  return CheckMaxAge(core, own ? options : ReadOptions{.max_age = core.options().max_age},
                     core.freshness().age());
}

// The steps of one read. `hash` is Hash(key).
inline bool IsFilteredOut(Core& core, uint64_t hash) {
  if (!core.cache().Excludes(hash)) return false;
  core.counters().Increment(Counter::kAbsentByFilter);
  return true;
}
bool FindHot(Core& core, std::string_view key, uint64_t hash, const ReadOptions& options,
             StoredEntry& entry);
StoredResult ReadCold(Core& core, std::string_view key, uint64_t hash, const ReadOptions& options);
// Calls `done` once, on a callback thread, or at once if the node cannot serve.
void ReadColdAsync(Core& core, std::string_view key, uint64_t hash, const ReadOptions& options,
                   std::function<void(Result)> done);

// None if that takes disk or network.
std::optional<StoredResult> ReadFromMemory(Core& core, std::string_view key, uint64_t hash,
                                           const ReadOptions& options);
StoredResult Read(Core& core, std::string_view key, const ReadOptions& options);

// The items' keys are the ones asked for.
absl::StatusOr<StoredItems> ReadMany(Core& core, const std::vector<std::string>& keys,
                                     const ReadOptions& options);
absl::StatusOr<StoredItems> ReadManyAt(Core& core, const View& view,
                                       const std::vector<std::string>& keys,
                                       const ReadOptions& options, AnswerSize size = {});

struct StoredFirst {
  std::optional<size_t> position;  // None if every key is absent.
  StoredEntry entry;
  Index index = 0;  // At which all the keys were judged.
};
absl::StatusOr<StoredFirst> ReadFirst(Core& core, const std::vector<std::string>& keys,
                                      const ReadOptions& options);

}  // namespace qs::internal
