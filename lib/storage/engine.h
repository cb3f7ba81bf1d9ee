// The parts of RocksDB that qs uses, behind a header that does not include RocksDB's own.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/storage/health.h"
#include "lib/storage/layout.h"
#include "lib/storage/sync_record.h"
#include "lib/util/runtime.h"

namespace rocksdb {
class ColumnFamilyHandle;
class DB;
class Env;
class Iterator;
class Slice;
class Snapshot;
class SstFileWriter;
class Status;
class WriteBatch;
}  // namespace rocksdb

namespace qs::internal {

class IteratorPool;
class MemoryPool;
class CompactionThrottle;

// Bounds the replay after a crash.
inline constexpr uint64_t kMaxWriteAheadBytes = uint64_t{128} << 20;

struct EngineOptions {
  const Layout* layout = &Layout::Full();
  rocksdb::Env* env = nullptr;  // Null for the real file system.
  std::shared_ptr<MemoryPool> memory = {};
  // A proxy's values lie in files of about this size, and are compacted a few files at a time.
  uint64_t value_file_bytes = uint64_t{32} << 20;
  uint64_t compaction_bytes_per_second = 0;  // 0 for no limit.
  std::string remedy = {};                   // What to do about damaged data.
  Runtime* runtime = &Runtime::System();
};

enum class Access : uint8_t { kCreate, kWrite, kRead };

struct OpenMode {
  Access access = Access::kWrite;
  // Opens past damaged tables, whose reads then fail, and compacts nothing. It also skips damaged
  // records of the write-ahead log, so those must have been checked.
  bool lenient = false;
};

absl::Status ToStatus(const rocksdb::Status& status);

// The first key beyond all that start with `prefix`; empty if there is none.
inline std::string PrefixEnd(std::string prefix) {
  prefix.erase(prefix.find_last_not_of('\xff') + 1);
  if (!prefix.empty()) ++prefix.back();
  return prefix;
}

// Thread-safe. It must outlive its snapshots, iterators, write sets and table writers.
class Engine {
 public:
  // Compactions ask this of every key outside kData.
  using ShouldDrop = std::function<bool(Column, std::string_view key, std::string_view value)>;
  using Snapshot = std::shared_ptr<const rocksdb::Snapshot>;

  class Iterator {
   public:
    // The side on which SetBound limits the iterator. Without a bound, a step walks every deleted
    // key on its way to the next that exists.
    enum class Bounded : uint8_t { kNowhere, kBelow, kAbove };

    // A `bulk` iterator leaves the block cache as it is.
    Iterator(const Engine& engine, Column column, const Snapshot& snapshot, bool bulk,
             Bounded bounded);
    Iterator(Iterator&&) noexcept;
    ~Iterator();

    // A bound below is the least key to show, and one above is the first not to show. Seek next.
    void SetBound(std::string_view key);
    void Seek(std::string_view key);
    void SeekToLast();
    void SeekAtOrBefore(std::string_view key);
    void Next();
    void Previous();
    // When false, status() tells the end from a fault.
    bool valid() const;
    absl::Status status() const;
    std::string_view key() const;
    std::string_view value() const;
    // The four calls above in one. When false, status() tells the end from a fault.
    bool Read(std::string_view& key, std::string_view& value) const;

   private:
    struct Bound;

    Health& health_;
    const Column column_;
    std::unique_ptr<Bound> bound_;
    std::unique_ptr<rocksdb::Iterator> iterator_;
  };

  class WriteSet {
   public:
    explicit WriteSet(const Engine& engine);
    ~WriteSet();

    void Put(Column column, std::string_view key, std::string_view value);
    void Delete(Column column, std::string_view key);
    // Makes room for this many more bytes.
    void Reserve(size_t bytes);
    // Rolling back undoes all since the latest save point, which must not include a put in kValues.
    void SetSavePoint();
    void RollBackToSavePoint();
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

  // `synced` says how much of each file was durable, and must have been checked against the files.
  static absl::StatusOr<std::unique_ptr<Engine>> Open(const std::string& path, OpenMode mode,
                                                      const SyncedState& synced,
                                                      const EngineOptions& options,
                                                      const ShouldDrop& should_drop);
  ~Engine();

  // Calls `found` if the key exists, and returns its status.
  absl::Status Get(Column column, std::string_view key, const Snapshot& snapshot,
                   absl::FunctionRef<absl::Status(std::string_view)> found) const;
  Snapshot NewSnapshot() const;
  // It stops before `end`, unless that is empty.
  Iterator NewIterator(Column column, const Snapshot& snapshot, bool bulk,
                       std::string_view end = {}) const;
  IteratorPool& iterators() const { return *iterators_; }

  absl::Status Write(const WriteSet& writes, bool sync);

  // Moves the write buffers into tables, which frees the write-ahead log.
  absl::Status Flush();
  // Rewrites every table that has keys up to `last`, or all of them if that is empty.
  absl::Status Compact(Column column, std::string_view last = {});
  // Merges each long run of small tables, which RocksDB leaves apart if their keys do not overlap.
  absl::Status MergeSmallTables();
  // Compacts the ranges in which deleted keys are a large enough share to pay for it.
  absl::Status CompactDeletedRanges(Column column);
  // Changes whenever the column's tables do.
  uint64_t TablesVersion(Column column) const;
  // The sequence number of the oldest open snapshot, or 0 if there is none. Keys that were deleted
  // after it stay on disk.
  uint64_t OldestSnapshot() const;
  // Cancels compactions, now and from now on.
  void Interrupt();

  struct TableSpan {
    uint64_t number;
    uint64_t bytes;
    std::string first;
    std::string last;
  };
  std::vector<TableSpan> Tables(Column column) const;
  uint64_t TableBytes(Column column) const;
  // Makes a copy at `path`, sharing table files where the file system allows.
  absl::Status Checkpoint(const std::string& path);

  Health& health() const { return health_; }
  // Fails, for good, once a fault has stopped writes. Reads go on.
  absl::Status CheckWritable() const { return health_.writable(); }

  // Null if the engine only reads.
  SyncRecord* sync_record() const { return sync_record_.get(); }
  // Reads the column's tables afresh from the disk, and checks them.
  absl::Status VerifyTables(Column column, absl::FunctionRef<bool()> abandoned) const;
  // The same for the write-ahead log and the MANIFEST. If the log is damaged, its writes are saved
  // by flushing the write buffers; where that cannot be done, writes stop.
  absl::Status VerifySynced();
  // Checks only that the column's tables can be opened.
  absl::Status OpenTables(Column column) const;
  // Replaces the column with an empty one. Nothing else may be using the engine.
  absl::Status Drop(Column column);

  // Stops writes and all background work for good. Reads go on.
  absl::Status Freeze();
  // Empties the column's tables, which works on a full disk. Reading them then fails. Call Freeze
  // first.
  void Truncate(Column column);
  // What Truncate would free. It spares tables that are hard-linked into a backup.
  uint64_t TruncatableBytes(Column column) const;
  // The size of the write-ahead log, which bounds what opening the files again has to write.
  uint64_t WriteAheadBytes() const;

 private:
  explicit Engine(const std::string& remedy);

  rocksdb::ColumnFamilyHandle* handle(Column column) const {
    return handles_[static_cast<size_t>(column)];
  }
  // Runs `change` unless writes have stopped.
  absl::Status Change(absl::FunctionRef<absl::Status()> change);
  absl::Status CompactRange(Column column, const rocksdb::Slice* first, const rocksdb::Slice* last);
  uint64_t Property(Column column, const std::string& name) const;

  mutable Health health_;
  std::shared_mutex changing_;  // Shared by changes, so that Freeze can wait for them.
  bool frozen_ = false;
  std::shared_ptr<CompactionThrottle> throttle_;
  std::unique_ptr<SyncRecord> sync_record_;
  rocksdb::Env* real_env_ = nullptr;
  std::unique_ptr<rocksdb::Env> env_;  // Wraps `real_env_` to record syncs and faults.
  std::unique_ptr<rocksdb::DB> db_;
  std::array<rocksdb::ColumnFamilyHandle*, kColumns> handles_{};
  std::unique_ptr<IteratorPool> iterators_;
};

}  // namespace qs::internal
