// The file SYNCED of a data directory: a lower bound, kept outside RocksDB, on what is durable.
//
// RocksDB takes a damaged length in its write-ahead log or MANIFEST for the end of the file, and a
// missing log for an empty one, and then opens at an earlier state without a word. So after each
// sync of such a file, qs writes down its length and hash, and checks them before the next open.
// The record needs no sync of its own: one that a power cut has left behind is still a lower bound.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "lib/util/mutex.h"
#include "qs/types.h"

namespace rocksdb {
class Env;
class RandomRWFile;
}  // namespace rocksdb

namespace qs::internal {

// The furthest point in a database's history that a node has reached, and so may have served.
struct ReachedPosition {
  uint64_t database = 0;
  uint64_t generation = 0;
  Index index = 0;
  uint64_t epoch = 0;  // At `index`.

  bool Below(const ReachedPosition& other) const {
    return std::pair(generation, index) < std::pair(other.generation, other.index);
  }
  bool operator==(const ReachedPosition&) const = default;
};

struct SyncedState {
  struct Prefix {
    uint64_t bytes = 0;
    uint64_t hash = 0;
  };

  ReachedPosition reached_position;
  // By name. Empty if the record is missing, damaged or older than the MANIFEST.
  std::map<std::string, Prefix> files;

  // Fails only if the disk does.
  static absl::StatusOr<SyncedState> Load(rocksdb::Env& env, const std::string& dir);
  // DataLoss unless every file still starts with what was synced.
  absl::Status Check(rocksdb::Env& env, const std::string& dir) const;
};

// Keeps the record of an open data directory. Thread-safe.
class SyncRecord {
 public:
  static constexpr const char* kFileName = "SYNCED";

  // Creates the file if need be, and starts it with `state`.
  static absl::StatusOr<std::unique_ptr<SyncRecord>> Open(rocksdb::Env& env, const std::string& dir,
                                                          SyncedState state);
  ~SyncRecord();

  // Whether `path` is in this record's directory.
  bool Covers(const std::string& path) const;
  absl::Status NoteSynced(const std::string& name, SyncedState::Prefix prefix);
  // Call it before the file is deleted or overwritten. Unlike the other updates, it is synced.
  absl::Status Forget(const std::string& name);
  absl::Status SetReachedPosition(const ReachedPosition& reached_position);
  // Called periodically, to bound how far a power cut can set the record back.
  absl::Status SyncIfChanged();
  // Writes and syncs it as it is, which shows whether the disk works.
  absl::Status Rewrite();

  SyncedState state() const;

 private:
  SyncRecord(std::string dir, std::unique_ptr<rocksdb::RandomRWFile> file, SyncedState state);

  absl::Status Write() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::string dir_;
  const std::unique_ptr<rocksdb::RandomRWFile> file_;
  mutable Mutex mu_;
  SyncedState state_ ABSL_GUARDED_BY(mu_);
  bool changed_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace qs::internal
