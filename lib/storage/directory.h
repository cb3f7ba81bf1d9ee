// A node's directory, as docs/formats.md lays it out: a marker, data directories and hints.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/storage/marker.h"
#include "lib/storage/sync_record.h"
#include "lib/util/files.h"
#include "lib/util/mutex.h"

namespace rocksdb {
class Env;
}

namespace qs::internal {

// Holds the directory's lock. NewDataNumber and Commit must not be called concurrently.
class Directory {
 public:
  struct Space {
    uint64_t capacity_bytes = 0;
    uint64_t free_bytes = 0;
  };

  struct Newest {
    uint64_t number = 0;
    ReachedPosition reached_position;
  };

  // NotFound if the directory is missing or empty.
  static absl::StatusOr<Marker> ReadMarker(const std::string& path);

  // Locks a directory of this role, or claims an empty one. A null `env` is the real file system.
  // It opens a damaged directory too; see damage().
  static absl::StatusOr<std::unique_ptr<Directory>> Open(const std::string& path, Role role,
                                                         rocksdb::Env* env,
                                                         absl::Duration lock_timeout = {});
  // As Open, but refuses a directory that holds data.
  static absl::StatusOr<std::unique_ptr<Directory>> Create(const std::string& path, Role role);
  // Locks a directory, of any role unless one is given, and writes nothing to it.
  static absl::StatusOr<std::unique_ptr<Directory>> Inspect(const std::string& path,
                                                            std::optional<Role> role = {},
                                                            absl::Duration lock_timeout = {});
  // 0 for a name that is not a data directory's, such as an operator's data.1.copy.
  static uint64_t DataNumberOf(std::string_view name);

  const std::string& path() const { return path_; }
  const Marker& marker() const { return marker_; }
  bool read_only() const { return read_only_; }
  // DataLoss if, when it was opened, the marker was damaged or named the wrong data.
  const absl::Status& damage() const { return damage_; }
  std::string DataPath(uint64_t number) const;
  uint64_t NewDataNumber() { return ++last_number_; }

  // Replaces the marker atomically and durably. Its format never falls. After a failure, marker()
  // still names the same data, but the disk may name the new, which stays until a Commit succeeds.
  absl::Status Commit(Marker marker);
  // Whether that is so now. Committing marker() again ends it.
  bool marker_in_doubt() const;
  // Rewrites a marker that has no checksum line, if the disk allows.
  void AddMarkerChecksum();

  absl::StatusOr<SyncedState> Synced(uint64_t number) const;
  absl::Status CheckSynced(uint64_t number, const SyncedState& synced) const {
    return synced.Check(env_, DataPath(number));
  }
  // The data directory that got furthest, whatever the marker says.
  absl::StatusOr<Newest> FindNewestData() const;
  // Whether data that an earlier marker may have named has not been retired yet.
  bool HasReplacedData() const;

  // What cannot be removed now is left to RetryRemovals.
  void RemoveData(uint64_t number) const;
  void RetryRemovals() const;
  // Removes what crashes have left behind. No data but the current and `kept` may be open.
  void RemoveLeftovers(uint64_t kept = 0) const;
  // Keeps replaced data, which may be open for a while yet, from ever being opened again.
  void Retire(uint64_t number) const;
  // Hard-links the files of `from`, but not its sync record, into the new data directory `to`.
  absl::Status LinkData(uint64_t from, uint64_t to) const;
  // Removes the current data, the hints and the marker, as far as it can.
  void Abandon();
  // Copies the current data of `source`, durably, into data directory `number`.
  absl::Status CopyData(const Directory& source, uint64_t number) const;

  // Hints are files that only speed up a restart, so a missing or damaged one reads as none.
  absl::Status SaveHint(const std::string& file, std::string_view contents) const;
  void RemoveHint(const std::string& file) const;
  std::optional<std::string> LoadHint(const std::string& file) const;
  // For hints too large to hold in memory. Saves pieces of up to 1 MiB until `next` gives an empty
  // one.
  absl::Status SaveHintInPieces(const std::string& file,
                                absl::FunctionRef<std::string()> next) const;
  // Returns whether the file was whole and `visit` accepted each of its pieces.
  bool LoadHintInPieces(const std::string& file,
                        absl::FunctionRef<bool(std::string_view)> visit) const;

  uint64_t UsedBytes() const;
  absl::StatusOr<Space> space() const;
  // The free space as RocksDB sees it, which includes the blocks reserved for a privileged process.
  absl::StatusOr<uint64_t> FreeBytes() const;

 private:
  Directory(std::string path, File lock, rocksdb::Env* env);

  static absl::StatusOr<std::unique_ptr<Directory>> Lock(const std::string& path, rocksdb::Env* env,
                                                         absl::Duration timeout);

  absl::Status Adopt(const Marker& marker, Role role);
  absl::StatusOr<std::vector<uint64_t>> DataNumbers() const;  // Ascending.
  bool HoldsWrites(uint64_t number) const;
  bool InDoubt(uint64_t number) const;
  bool TryRemoveData(uint64_t number) const;

  const std::string path_;
  const File lock_;
  rocksdb::Env& env_;
  Marker marker_;
  uint64_t last_number_ = 0;
  bool read_only_ = false;
  absl::Status damage_;
  mutable Mutex mu_;
  mutable std::vector<uint64_t> unremoved_ ABSL_GUARDED_BY(mu_);
  // Other data than the current that the marker on disk may name, since a Commit failed.
  std::vector<uint64_t> in_doubt_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
