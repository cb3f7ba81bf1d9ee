// Reads that an event loop can make itself, because memory has the answer and it is small. Where
// one of these gives nothing it has counted nothing, and the read belongs on a worker thread.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "lib/db/core.h"
#include "lib/db/stored.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

// Which of a request's keys are wanted.
enum class Wanted : uint8_t { kAll, kUpToFirstFound };

std::optional<StoredResult> ReadFromMemory(Core& core, std::string_view key,
                                           const ReadOptions& options);
std::optional<StoredItems> ReadFromMemory(Core& core, std::span<const std::string* const> keys,
                                          Wanted wanted, const ReadOptions& options);
// A value fetch, as a replica answers it.
std::optional<v1::FetchReply> FetchFromMemory(Core& core, const v1::FetchRequest& request);

}  // namespace qs::internal
