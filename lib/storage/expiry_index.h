// Building the expiry index for data that arrives by other ways than commits.
#pragma once

#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "lib/storage/database.h"

namespace qs::internal {

// The author and message of the writes with which a root deletes expired keys.
inline constexpr std::string_view kExpiryAuthor = "qs";
inline constexpr std::string_view kExpiryMessage = "the time to live has passed";

// It writes without a sync, so the caller's next synced write makes the index durable. Not
// thread-safe.
class ExpiryIndexWriter {
 public:
  explicit ExpiryIndexWriter(Database& database) : database_(database) {}

  // Does nothing for a record that never expires.
  absl::Status Add(std::string_view key, const Record& record);
  absl::Status Flush();

 private:
  Database& database_;
  std::optional<Engine::WriteSet> writes_;
};

// Fills an empty index by reading all the data. No commit may run meanwhile.
absl::Status BuildExpiryIndex(Database& database);

}  // namespace qs::internal
