// A copy of a database in object storage, which outlives every node. See docs/archive.md.
//
// An archive's URL is "s3://BUCKET/PREFIX" or "file:///DIR". It holds any number of databases, by
// name. S3's credentials, region and endpoint come from AWS's environment variables and shared
// profile files, and credentials are renewed before they expire.
//
// Archives need the CMake target qs::qs. Of the functions here, qs::core has only IsArchiveUrl.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/types.h"

namespace qs {

// How a root or replica publishes. Several may publish one database to one archive. A failing
// archive delays no write; it is logged, and shows in NodeStats. So does damage to the archive,
// until a new snapshot has mended it.
struct ArchiveOptions {
  std::string url = {};       // Empty for no archive.
  std::string database = {};  // Defaults to a replica's own `database`, or to kDefaultDatabase.
  // Between two rounds of publishing.
  absl::Duration interval = absl::Seconds(1);
  // Every index that was the newest within this time can be restored. At least a second.
  absl::Duration retention = absl::Hours(24);
  // The longest that Close spends on publishing what is left.
  absl::Duration close_timeout = absl::Seconds(20);
};

// Whether an upstream's address is meant as an archive's URL.
bool IsArchiveUrl(std::string_view address);

// Checks the URL, the environment and the profile, without using the network.
absl::Status ValidateArchiveUrl(const std::string& url);

// The names of the databases in an archive, in order. It lists every object under the URL.
absl::StatusOr<std::vector<std::string>> ListArchivedDatabases(const std::string& url);

struct ArchiveRestoreOptions {
  std::string url = {};
  std::string dir = {};  // Missing or empty.
  std::string database = std::string(kDefaultDatabase);
  std::optional<Index> index = {};  // Defaults to the newest.
  uint64_t min_generation = 0;      // As for Promote.
};

// Makes `dir` a root, of a generation above the archive's, and returns that generation. OutOfRange
// if the archive does not hold the index. Without one, FailedPrecondition if the archive has a
// newer object than its CURRENT leads to. A failure leaves `dir` empty.
absl::StatusOr<uint64_t> RestoreFromArchive(const ArchiveRestoreOptions& options);

}  // namespace qs
