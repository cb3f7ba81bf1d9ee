// One data directory: records, history, log and meta in one RocksDB.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/base/mutex.h"
#include "lib/storage/directory.h"
#include "lib/storage/engine.h"
#include "lib/storage/lineage.h"
#include "lib/storage/meta.h"
#include "lib/storage/record.h"

namespace qs::internal {

class Database;

// The database at one index.
struct View {
  std::shared_ptr<Database> database;
  Engine::Snapshot snapshot;
  Head head;  // Read through `snapshot`, so it is exact.

  static absl::StatusOr<View> Of(std::shared_ptr<Database> database);
};

// Reads are safe from any thread. Calls of Write and SetLineage, and of SetBounds, must not
// overlap. Its index never falls, and its lineage changes only beyond that index; a resync makes a
// new one.
class Database {
 public:
  // Decides, during a compaction, whether a proxy lets go of a value.
  using Evictor = std::function<bool(std::string_view key, const ValueId&)>;

  // Opens the directory's current data.
  static absl::StatusOr<std::shared_ptr<Database>> Open(std::shared_ptr<Directory> directory,
                                                        const EngineOptions& options);
  // Makes empty data that is removed again unless MakeCurrent succeeds.
  static absl::StatusOr<std::shared_ptr<Database>> Create(std::shared_ptr<Directory> directory,
                                                          const EngineOptions& options);
  ~Database();

  // After a full disk has stopped this one's writes: the same data, writable, in a new data
  // directory. It is removed again unless MakeCurrent succeeds, and may hold the write that failed.
  absl::StatusOr<std::shared_ptr<Database>> Reopen(const EngineOptions& options);

  // Points the directory at this data. The data that it replaces is removed when closed.
  absl::Status MakeCurrent(Database* replaced);
  // It may be, although MakeCurrent failed, if only the last sync did.
  bool IsCurrent() const { return directory_->marker().data == number_; }

  Engine& engine() const { return *engine_; }
  const Directory& directory() const { return *directory_; }
  std::string HintPath(std::string_view name) const;
  bool proxy() const { return proxy_; }
  // Unique in the process.
  uint64_t serial() const { return serial_; }

  // Both may lag a commit that readers can already see.
  Index index() const { return index_.load(std::memory_order_acquire); }
  Head head() const;
  std::shared_ptr<const Lineage> lineage() const;
  Bounds bounds() const { return {horizon_.load(), log_trimmed_.load()}; }

  // Commits `writes` with the new head, durably.
  absl::Status Write(Engine::WriteSet& writes, const Head& head);
  // For what may be lost in a power cut. Safe from any thread.
  absl::Status WriteUnsynced(const Engine::WriteSet& writes);
  absl::Status SetLineage(Lineage lineage);
  absl::Status SetBounds(const Bounds& bounds);

  // The key's record, current or in `view`. On a proxy it has the value if that is held.
  StoredResult Find(std::string_view key, const View* view = nullptr) const;
  // The record in one column.
  StoredResult Read(Column column, std::string_view key,
                    const Engine::Snapshot& snapshot = nullptr) const;
  // If `entry` lacks its value and the proxy holds that very version, now or in `view`, adds it.
  absl::Status AttachValue(std::string_view key, StoredEntry& entry, const View* view) const;
  // The record as of `index`, from history if need be. Not for a proxy.
  StoredResult FindAt(std::string_view key, Index index) const;
  // OutOfRange if `index` has not been reached.
  absl::Status CheckReached(Index index) const;
  // OutOfRange if versions that were current at `index` may have expired. Ask after reading them.
  absl::Status CheckHistoryKept(Index index) const;

  // Calls `visit` with the entries `first` to `last` until it returns false. OutOfRange if one has
  // been trimmed.
  absl::Status ReadLog(Index first, Index last,
                       absl::FunctionRef<absl::StatusOr<bool>(std::string_view)> visit) const;
  // Walks the marks beyond `after` while `pass` accepts them, and returns the index reached.
  absl::StatusOr<Index> WalkMarks(Index after, absl::FunctionRef<bool(const Mark&)> pass) const;

  template <typename T>
  absl::StatusOr<std::optional<T>> ReadMeta(std::string_view key,
                                            const Engine::Snapshot& snapshot = nullptr) const {
    absl::StatusOr<std::optional<T>> record = std::optional<T>();
    const absl::Status status =
        engine_->Get(Column::kMeta, key, snapshot, [&](std::string_view encoded) {
          record = T::Decode(encoded);
          return record.status();
        });
    if (!status.ok()) return status;
    return record;
  }

  // Bytes written since the last Flush.
  uint64_t unflushed_bytes() const { return unflushed_bytes_; }
  absl::Status Flush();

  // The disk that a proxy's values take: their tables, as of the last Flush or Evict, and all that
  // was stored since.
  uint64_t value_bytes() const { return value_table_bytes_ + unflushed_value_bytes_; }
  uint64_t unflushed_value_bytes() const { return unflushed_value_bytes_; }

  // Compacts all values through `evictor`. One call at a time.
  absl::Status Evict(Evictor evictor);
  void MeasureValues() { value_table_bytes_ = engine_->TableBytes(Column::kValues); }

 private:
  Database(std::shared_ptr<Directory> directory, uint64_t number, bool proxy);

  absl::Status OpenEngine(bool create, const EngineOptions& options);
  static absl::StatusOr<std::shared_ptr<Database>> Load(std::shared_ptr<Database> db,
                                                        const EngineOptions& options);
  void CountUnflushed(const Engine::WriteSet& writes);
  absl::Status PutMeta(std::string_view key, std::string_view value);
  bool ShouldDrop(Column column, std::string_view key, std::string_view value);

  const std::shared_ptr<Directory> directory_;
  const uint64_t number_;
  const bool proxy_;
  const uint64_t serial_;
  std::atomic<bool> remove_when_closed_ = false;

  std::atomic<Index> index_ = 0;
  std::atomic<Index> horizon_ = 0;
  std::atomic<Index> log_trimmed_ = 0;
  mutable Mutex mu_;
  Head head_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<const Lineage> lineage_ ABSL_GUARDED_BY(mu_) = std::make_shared<Lineage>();

  Mutex flush_mu_;
  std::atomic<uint64_t> unflushed_bytes_ = 0;
  std::atomic<uint64_t> unflushed_value_bytes_ = 0;
  std::atomic<uint64_t> value_table_bytes_ = 0;
  Mutex evictor_mu_;
  Evictor evictor_ ABSL_GUARDED_BY(evictor_mu_);

  std::unique_ptr<Engine> engine_;
};

}  // namespace qs::internal
