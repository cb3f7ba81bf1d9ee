// A node's directory, as docs/formats.md lays it out: a marker, data directories and hints.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "qs/types.h"

namespace rocksdb {
class Env;
}

namespace qs::internal {

// Holds the directory's lock. NewDataNumber and Commit must not be called concurrently.
class Directory {
 public:
  static constexpr uint64_t kFormatVersion = 1;

  struct Marker {
    Role role = Role::kRoot;
    uint64_t data = 0;  // 0 until the first data directory is complete.
    uint64_t etcd = 0;  // Once a root is on etcd, its name among the roots there.
  };
  struct Space {
    uint64_t capacity_bytes = 0;
    uint64_t free_bytes = 0;
  };

  // NotFound if the directory is missing or empty.
  static absl::StatusOr<Marker> ReadMarker(const std::string& path);

  // Locks a directory of this role, or claims an empty one, and removes what an interrupted resync
  // left behind. A null `env` is the real file system.
  static absl::StatusOr<std::unique_ptr<Directory>> Open(const std::string& path, Role role,
                                                         rocksdb::Env* env);
  // As Open, but refuses a directory that holds data.
  static absl::StatusOr<std::unique_ptr<Directory>> Create(const std::string& path, Role role);
  // Locks a directory of any role and writes nothing to it.
  static absl::StatusOr<std::unique_ptr<Directory>> Inspect(const std::string& path);

  ~Directory();

  const std::string& path() const { return path_; }
  const Marker& marker() const { return marker_; }
  std::string DataPath(uint64_t number) const;
  uint64_t NewDataNumber() { return ++last_number_; }

  // Replaces the marker atomically and durably.
  absl::Status Commit(const Marker& marker);
  void RemoveData(uint64_t number) const;
  // Removes the current data and the marker, as far as it can.
  void Abandon();
  // Copies the current data of `source`, durably, into data directory `number`.
  absl::Status CopyData(const Directory& source, uint64_t number) const;

  // For files that only speed up a restart, so a missing or damaged one reads as none.
  absl::Status SaveHint(const std::string& file, std::string_view contents) const;
  std::optional<std::string> LoadHint(const std::string& file) const;
  // The same without holding it all. Saves pieces of up to 1 MiB until `next` gives an empty one.
  absl::Status SaveHintInPieces(const std::string& file,
                                absl::FunctionRef<std::string()> next) const;
  // Returns whether the file was whole and `visit` accepted each of its pieces.
  bool LoadHintInPieces(const std::string& file,
                        absl::FunctionRef<bool(std::string_view)> visit) const;

  uint64_t UsedBytes() const;
  absl::StatusOr<Space> space() const;
  // As RocksDB sees it, which counts the blocks reserved for a privileged process.
  absl::StatusOr<uint64_t> FreeBytes() const;

 private:
  Directory(std::string path, int lock, rocksdb::Env* env);

  static absl::StatusOr<std::unique_ptr<Directory>> Lock(const std::string& path,
                                                         rocksdb::Env* env);

  const std::string path_;
  const int lock_;
  rocksdb::Env& env_;
  Marker marker_;
  uint64_t last_number_ = 0;
};

}  // namespace qs::internal
