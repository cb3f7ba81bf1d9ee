// The little of RocksDB that qs uses, behind a header that does not include it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace rocksdb {
class ColumnFamilyHandle;
class DB;
class Env;
class Iterator;
class Snapshot;
class SstFileWriter;
class Status;
class WriteBatch;
}  // namespace rocksdb

namespace qs::internal {

class MemoryPool;
class CompactionThrottle;
class SpaceWatch;

// A proxy has kValues and no kHistory; the other roles the reverse.
enum class Column : uint8_t { kData, kHistory, kLog, kMeta, kValues };
inline constexpr size_t kColumns = 5;

// Bounds the replay after a crash.
inline constexpr uint64_t kMaxWriteAheadBytes = uint64_t{128} << 20;

struct EngineOptions {
  bool proxy = false;
  rocksdb::Env* env = nullptr;  // Null for the real file system.
  std::shared_ptr<MemoryPool> memory = {};
  // A proxy's values lie in files of about this size, and are compacted a few files at a time.
  uint64_t value_file_bytes = uint64_t{32} << 20;
  uint64_t compaction_bytes_per_second = 0;  // 0 for no limit.
};

absl::Status ToStatus(const rocksdb::Status& status);

// Thread-safe. It must outlive its snapshots, iterators, write sets and table writers.
class Engine {
 public:
  // Compactions ask this of every key outside kData.
  using ShouldDrop = std::function<bool(Column, std::string_view key, std::string_view value)>;
  using Snapshot = std::shared_ptr<const rocksdb::Snapshot>;

  class Iterator {
   public:
    explicit Iterator(rocksdb::Iterator* iterator);
    Iterator(Iterator&&) noexcept;
    ~Iterator();

    void Seek(std::string_view key);
    void SeekAtOrBefore(std::string_view key);
    void Next();
    void Previous();
    // When false, status() tells the end from a fault.
    bool valid() const;
    absl::Status status() const;
    std::string_view key() const;
    std::string_view value() const;

   private:
    std::unique_ptr<rocksdb::Iterator> iterator_;
  };

  class WriteSet {
   public:
    explicit WriteSet(const Engine& engine);
    ~WriteSet();

    void Put(Column column, std::string_view key, std::string_view value);
    void Delete(Column column, std::string_view key);
    bool empty() const;
    uint64_t size_bytes() const;
    // Of what was put in kValues.
    uint64_t value_bytes() const { return value_bytes_; }

   private:
    friend class Engine;
    const Engine& engine_;
    std::unique_ptr<rocksdb::WriteBatch> batch_;
    uint64_t value_bytes_ = 0;
    absl::Status status_;
  };

  // Fills an empty column with ascending keys, bypassing the log and the write buffers.
  class TableWriter {
   public:
    TableWriter(Engine& engine, Column column);
    ~TableWriter();

    absl::Status Add(std::string_view key, std::string_view value);
    // Makes the keys added so far durable and readable.
    absl::Status Finish();

   private:
    Engine& engine_;
    const Column column_;
    const std::string path_;
    std::unique_ptr<rocksdb::SstFileWriter> writer_;
  };

  static absl::StatusOr<std::unique_ptr<Engine>> Open(const std::string& path, bool create,
                                                      const EngineOptions& options,
                                                      const ShouldDrop& should_drop);
  ~Engine();

  // Calls `found` if the key exists, and returns its status.
  absl::Status Get(Column column, std::string_view key, const Snapshot& snapshot,
                   absl::FunctionRef<absl::Status(std::string_view)> found) const;
  Snapshot NewSnapshot() const;
  // A `bulk` iterator leaves the block cache as it is.
  Iterator NewIterator(Column column, const Snapshot& snapshot, bool bulk) const;

  absl::Status Write(const WriteSet& writes, bool sync);

  // Moves the write buffers into tables, which frees the write-ahead log.
  absl::Status Flush();
  // Rewrites every table that has keys up to `last`, or all of them if that is empty.
  absl::Status Compact(Column column, std::string_view last = {});
  // Cancels Compact, now and from now on.
  void Interrupt();

  uint64_t TableBytes(Column column) const;
  // Makes a copy at `path`, sharing table files where the file system allows.
  absl::Status Checkpoint(const std::string& path);

  // Fails, for good, once a full disk has stopped writes. Reads go on.
  absl::Status CheckWritable() const;
  // Only after that: ends all background work and shares the files with the new directory `path`,
  // where they open as after a crash.
  absl::Status HandOver(const std::string& path);

 private:
  Engine();

  rocksdb::ColumnFamilyHandle* handle(Column column) const {
    return handles_[static_cast<size_t>(column)];
  }

  std::shared_ptr<CompactionThrottle> throttle_;
  std::unique_ptr<SpaceWatch> space_;
  std::unique_ptr<rocksdb::DB> db_;
  std::array<rocksdb::ColumnFamilyHandle*, kColumns> handles_{};
};

}  // namespace qs::internal
