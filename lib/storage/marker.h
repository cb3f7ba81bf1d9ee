// The file QS, which says what a directory is and which of its data directories is current.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "lib/storage/format.h"
#include "qs/types.h"

namespace qs::internal {

struct Marker {
  static constexpr const char* kFileName = "QS";

  Role role = Role::kRoot;
  uint64_t data = 0;  // 0 until the first data directory is complete.
  uint64_t etcd = 0;  // Once a root is on etcd, its name among the roots there.
  // The later generation that has replaced this root, until the data here has reached it.
  uint64_t deposed_by = 0;
  // The newest that any data here has needed.
  uint32_t format = kFirstFormat;

  // DataLoss for a text that qs did not write, and FailedPrecondition for a newer format.
  static absl::StatusOr<Marker> Decode(std::string_view text);
  std::string Encode() const;
};

}  // namespace qs::internal
