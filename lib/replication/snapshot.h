// Copying a whole database to a follower, in bounded memory at both ends.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "lib/db/core.h"
#include "lib/storage/log_entry.h"

namespace qs::v1 {
class FollowRequest;
class SnapshotBegin;
}  // namespace qs::v1

namespace qs::internal {

// The layout of the follower that sent `request`. On the wire, a proxy is one that names a window.
const Layout& FollowerLayout(const v1::FollowRequest& request);

class SnapshotReader {
 public:
  // Fills `begin`.
  static absl::StatusOr<std::unique_ptr<SnapshotReader>> Open(View view, absl::Time now,
                                                              const v1::FollowRequest& request,
                                                              v1::SnapshotBegin& begin);

  // About `bytes` of records; empty after the last. Valid until the next call.
  absl::StatusOr<std::string_view> Next(size_t bytes);
  uint64_t digest() const { return digest_; }

 private:
  explicit SnapshotReader(View view);

  const View view_;
  Engine::Iterator it_;
  // Reused, since faulting in a new buffer for each chunk takes a quarter of the CPU.
  std::string records_;
  // A proxy gets only the values in its sliding window, and only as many as it has room for.
  Index values_after_ = 0;
  uint64_t value_bytes_left_ = UINT64_MAX;
  uint64_t keys_ = 0;
  uint64_t digest_ = 0;
};

// Builds a new database beside the one being served. Dropping it unfinished removes its files.
class SnapshotLoader {
 public:
  static absl::StatusOr<std::unique_ptr<SnapshotLoader>> Start(Core& core, const Lineage& lineage,
                                                               const v1::SnapshotBegin& begin);

  absl::Status Add(std::string_view records);
  // Checks count and digest, then switches the node to the new database.
  absl::Status Finish(uint64_t digest);

 private:
  SnapshotLoader(Core& core, std::shared_ptr<Database> old, std::shared_ptr<Database> database);

  Core& core_;
  const std::shared_ptr<Database> old_;
  const std::shared_ptr<Database> database_;
  const std::unique_ptr<SnapshotSink> sink_;
  Engine::WriteSet commit_times_;
  KeyFilter::Draft filter_;
  Head head_;
  Watermarks watermarks_;
  std::string last_key_;
  uint64_t keys_ = 0;
  uint64_t digest_ = 0;
};

}  // namespace qs::internal
