// Checks of what a database holds against what it should. Each notes the damage that it finds in
// the engine's Health, and returns DataLoss.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "lib/storage/database.h"

namespace qs::internal {

// Checks the number of keys that a full scan of `view` found.
absl::Status CheckKeyCount(const View& view, uint64_t keys);

// Checks that all keys can be read, and that neither their count nor the log shows a lost write.
absl::Status CheckComplete(const std::shared_ptr<Database>& database);

// Checks every file as it is on the disk now, the log's hash chain, and the values in history.
absl::Status VerifyFilesLogAndHistory(const View& view, absl::FunctionRef<bool()> abandoned);

// Visits every record of a column, after checking its value if it has one.
absl::Status VisitRecords(const View& view, Column column, absl::FunctionRef<bool()> abandoned,
                          absl::FunctionRef<absl::Status(std::string_view, const Record&)> visit);

}  // namespace qs::internal
