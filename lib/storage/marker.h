// The file QS, which says what a directory is and which of its data directories is current.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "qs/types.h"

namespace qs::internal {

struct Marker {
  static constexpr const char* kFileName = "QS";
  static constexpr uint64_t kFormatVersion = 1;
  // Written only while `deposed_by` is set. An older qs would ignore that field and let the root
  // write, so it must refuse the directory.
  static constexpr uint64_t kDeposedFormatVersion = 2;

  Role role = Role::kRoot;
  uint64_t data = 0;  // 0 until the first data directory is complete.
  uint64_t etcd = 0;  // Once a root is on etcd, its name among the roots there.
  // The later generation that has replaced this root, until the data here has reached it.
  uint64_t deposed_by = 0;

  // DataLoss for a text that qs did not write, and FailedPrecondition for a newer format.
  static absl::StatusOr<Marker> Decode(std::string_view text);
  std::string Encode() const;
};

}  // namespace qs::internal
