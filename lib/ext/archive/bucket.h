// The objects of one database in an archive: a flat folder in S3 or in a directory.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/util/retry_policy.h"

namespace qs::internal {

// Thread-safe.
class Bucket {
 public:
  struct Range {
    uint64_t offset = 0;
    uint64_t length = 0;  // Not 0. Cut at the object's end.
  };
  struct Object {
    std::string bytes;
    uint64_t size = 0;  // Of the whole object.
    std::string etag;
    // Bounds on the time since it was written, by the bucket's own clock, which may be coarse.
    absl::Duration unchanged_for;  // At least.
    absl::Duration unchanged_at_most;
    std::string version = {};  // Empty unless the bucket keeps what is replaced.
  };
  struct Listed {
    std::string name;
    absl::Time modified;  // By the bucket's own clock.
    uint64_t size = 0;
  };
  struct Names {
    std::string prefix = {};
    std::string after = {};  // Only those that sort after this.
    bool nested = false;     // Also those in the folders below, as FOLDER/NAME.
  };

  // Does not use the network.
  static absl::StatusOr<std::shared_ptr<Bucket>> Open(const std::string& url,
                                                      const std::string& database);
  virtual ~Bucket() = default;

  // NotFound only if the object is missing. Without a range, for small objects only.
  virtual absl::StatusOr<Object> Get(const std::string& name, std::optional<Range> range,
                                     const RetryPolicy& retry) = 0;
  // Atomic and durable. With `replaces` it is a compare-and-swap: Aborted unless that is the
  // object's ETag, or is empty and there is no such object.
  virtual absl::Status Put(const std::string& name, std::string_view bytes,
                           const std::optional<std::string>& replaces,
                           const RetryPolicy& retry) = 0;
  virtual absl::Status Delete(const std::string& name, const RetryPolicy& retry) = 0;
  // Deletes an old version of an object for good, in a bucket that keeps versions.
  virtual absl::Status DeleteVersion(const std::string& /*name*/, const Object& /*replaced*/,
                                     const RetryPolicy& /*retry*/) {
    return absl::UnimplementedError("this bucket keeps no versions");
  }
  virtual absl::StatusOr<std::vector<Listed>> List(const Names& names,
                                                   const RetryPolicy& retry) = 0;
};

// The two kinds. `folder` ends with a slash.
absl::StatusOr<std::shared_ptr<Bucket>> OpenS3Bucket(const std::string& bucket, std::string folder);
std::shared_ptr<Bucket> OpenFileBucket(std::string folder);

}  // namespace qs::internal
