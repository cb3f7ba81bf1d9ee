// Questions about the past. Each has the contract of its namesake in <qs/reader.h>.
#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "lib/db/core.h"
#include "lib/db/prepared_batch.h"
#include "lib/db/stored.h"
#include "qs/batch.h"
#include "qs/history.h"

namespace qs::internal {

StoredResult ReadAt(Core& core, std::string_view key, Index index);
Result ReadDecodedAt(Core& core, std::string_view key, Index index);
absl::StatusOr<KeyHistory> ReadHistory(const Core& core, std::string_view key, size_t limit);
// Stops at the first error that `visit` returns.
absl::Status Diff(const Core& core, Index from, Index to,
                  const std::function<absl::Status(Difference)>& visit);
// Fills `batch` so that it undoes `first` to `last`, on condition that its keys have not changed
// since.
absl::Status PlanRevert(const Core& core, Index first, Index last, const RevertOptions& options,
                        PreparedBatch& batch);
// Gives up with Cancelled once `abandoned` says so.
absl::StatusOr<Digest> ComputeDigest(const Core& core, std::optional<Index> at,
                                     const std::function<bool()>& abandoned = nullptr);

}  // namespace qs::internal
