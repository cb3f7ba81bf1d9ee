// One data directory: records, history, log and meta in one RocksDB.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/storage/directory.h"
#include "lib/storage/engine.h"
#include "lib/storage/lineage.h"
#include "lib/storage/meta.h"
#include "lib/storage/record.h"
#include "lib/util/mutex.h"

namespace qs::internal {

class Database;

inline constexpr const char* kRootRemedy =
    "to get the data back, promote a healthy replica or restore a backup or archive; failing "
    "those, `qs repair` saves what is left here";

// A consistent snapshot of the database at one index.
struct View {
  std::shared_ptr<Database> database;
  Engine::Snapshot snapshot;
  Head head;  // Read through `snapshot`, so it is exact.

  static absl::StatusOr<View> Of(std::shared_ptr<Database> database);

  // The oldest format that a receiver of these records must know. It takes one seek at most.
  absl::StatusOr<uint32_t> SnapshotFormat() const;
};

// Reads are safe from any thread. Calls of Write and SetLineage must not
// overlap. Its index never falls, and its lineage changes only beyond that index; a resync makes a
// new one.
class Database {
 public:
  // Decides, during a compaction, whether a proxy lets go of a value.
  using Evictor = std::function<bool(std::string_view key, const ValueId&)>;

  enum class Scrutiny : uint8_t { kSyncedFiles, kAllData };

  // Opens the directory's current data. DataLoss, with no file changed, if it has lost a write.
  // Where the disk takes no writes it opens to read, and CheckWritable says why. Unless it was told
  // only to read, it refuses if a power cut could then take back what it would show.
  static absl::StatusOr<std::shared_ptr<Database>> Open(const std::shared_ptr<Directory>& directory,
                                                        const EngineOptions& options,
                                                        Scrutiny scrutiny = Scrutiny::kSyncedFiles);
  // An empty placeholder for data that cannot be opened, so that the node can run until a resync
  // replaces both. It counts as damaged.
  static absl::StatusOr<std::shared_ptr<Database>> StandIn(std::shared_ptr<Directory> directory,
                                                           const EngineOptions& options,
                                                           const absl::Status& damage);
  // Opens damaged data unchecked, so that its engine can be asked for whatever is left.
  static absl::StatusOr<std::shared_ptr<Database>> OpenUnchecked(
      std::shared_ptr<Directory> directory, uint64_t number, const EngineOptions& options);
  // Makes empty data that is removed again unless MakeCurrent succeeds.
  static absl::StatusOr<std::shared_ptr<Database>> Create(std::shared_ptr<Directory> directory,
                                                          const EngineOptions& options);
  ~Database();

  // Recovers from failed writes and damaged side columns. Stops this instance's writes, hard-links
  // its files into a new data directory, and opens that without the damaged columns. The result is
  // removed again unless MakeCurrent succeeds, and may hold a write that was reported as failed.
  // History and log are dropped if the disk has no room otherwise.
  absl::StatusOr<std::shared_ptr<Database>> Reopen(const EngineOptions& options);
  // The free bytes that Reopen needs.
  uint64_t RoomToReopen() const;

  // A line for each column that opening had to drop.
  const std::vector<std::string>& dropped() const { return dropped_; }
  bool is_stand_in() const { return stands_in_for_.has_value(); }

  // Points the directory at this data. The data that it replaces is removed when closed. After a
  // failure this data must not be shown, and `replaced` takes no more writes.
  absl::Status MakeCurrent(Database* replaced);
  // The same, and makes the directory that of a root which stands alone.
  absl::Status MakeCurrentAsRoot();

  Engine& engine() const { return *engine_; }
  const Directory& directory() const { return *directory_; }
  std::string HintPath(std::string_view name) const;
  const Layout& layout() const { return layout_; }
  // Unique in the process.
  uint64_t serial() const { return serial_; }

  // The newest format that its data or log has needed. It rises before such data can be read, so
  // while it is the first, no entry or snapshot needs to be asked for its own.
  uint32_t format() const { return format_; }
  // Call it before writing data of `format`. It is recorded in the marker at once if this data is
  // current, which takes the commit lock, and otherwise by MakeCurrent.
  absl::Status RaiseFormat(uint32_t format);

  // Both may lag a commit that readers can already see.
  Index index() const { return index_.load(std::memory_order_acquire); }
  Head head() const;
  std::shared_ptr<const Lineage> lineage() const;
  // How far this node has come, counting data that it has lost.
  ReachedPosition reached_position() const;
  Watermarks watermarks() const { return {expired_.load(), log_trimmed_.load()}; }
  // In the full layout, every version that was current at this index or later is kept.
  Index history_start() const { return layout_.separated() ? 0 : expired_.load(); }
  // In the separated layout, the values that were written after this index are in the window.
  Index window_start() const { return layout_.separated() ? expired_.load() : 0; }

  // Commits `writes` with the new head, durably.
  absl::Status Write(Engine::WriteSet& writes, const Head& head);
  // For what may be lost in a power cut. Safe from any thread.
  absl::Status WriteUnsynced(const Engine::WriteSet& writes);
  absl::Status SetLineage(Lineage lineage);
  // Raises the watermarks durably; neither ever falls. Safe from any thread.
  absl::Status RaiseWatermarks(const Watermarks& least);

  // What the key has now, or in `view`. Only a proxy gives a reference.
  absl::StatusOr<Lookup> Find(std::string_view key, const View* view = nullptr) const {
    return layout_.Find(*this, key, view);
  }
  // The same for a record that came from an iterator or the log. If it has no value, the proxy may
  // hold that very version, now or in `view`.
  absl::StatusOr<Lookup> Resolve(std::string_view key, const Record& record,
                                 const View* view) const {
    return record.bytes ? Lookup::Of(record) : layout_.Resolve(*this, key, record.id, view);
  }
  // The record in one column, as it is there.
  absl::StatusOr<Lookup> Read(Column column, std::string_view key,
                              const Engine::Snapshot& snapshot = nullptr) const;
  // The MVCC read: the value as of `index`, from history if need be. Not for a proxy. If there is a
  // value, `expires_micros` is set to its record's.
  StoredResult FindAt(std::string_view key, Index index, int64_t* expires_micros = nullptr) const;
  // The value of a record from the history column.
  StoredResult HistoricalValue(std::string_view key, const Record& record) const;
  // OutOfRange if `index` has not been reached.
  absl::Status CheckReached(Index index) const;
  // OutOfRange if versions that were current at `index` may have expired. Ask after reading them.
  absl::Status CheckHistoryKept(Index index) const;

  // Calls `visit` with the entries `first` to `last` until it returns false. OutOfRange if one has
  // been trimmed or is damaged.
  absl::Status ReadLog(Index first, Index last,
                       absl::FunctionRef<absl::StatusOr<bool>(std::string_view)> visit) const;
  // The time in a log entry, or none if that is gone or damaged.
  std::optional<int64_t> EntryMicros(Index index) const;
  // DataLoss unless an iterator over the log stands at entry `index`.
  absl::Status CheckLogEntry(const Engine::Iterator& it, Index index) const;
  // Walks the commit times beyond `after` while `pass` accepts them, and returns the index reached.
  absl::StatusOr<Index> WalkCommitTimes(Index after,
                                        absl::FunctionRef<bool(const CommitTime&)> pass) const;
  // The first commit time beyond `after`.
  absl::StatusOr<std::optional<CommitTime>> CommitTimeAfter(Index after) const;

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

  // The earliest time that commits have added to the expiry index since the last TakeNewExpiry, or
  // Expiry::kNever. It spares the index's reader from looking again where it has found nothing.
  int64_t new_expiry() const { return new_expiry_; }
  int64_t TakeNewExpiry() { return new_expiry_.exchange(Expiry::kNever); }
  void NoteNewExpiry(int64_t unix_micros);

  // The size of the records that were overwritten or deleted since opening.
  uint64_t replaced_bytes() const { return replaced_bytes_; }
  void CountReplaced(uint64_t bytes) { replaced_bytes_ += bytes; }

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
  Database(std::shared_ptr<Directory> directory, uint64_t number, const Layout& layout);

  // With `number` 0, new data that is removed again unless MakeCurrent succeeds.
  static std::shared_ptr<Database> New(std::shared_ptr<Directory> directory, uint64_t number,
                                       const EngineOptions& options);
  static absl::StatusOr<std::shared_ptr<Database>> OpenCurrent(
      const std::shared_ptr<Directory>& directory, const EngineOptions& options, Scrutiny scrutiny);
  absl::Status OpenEngine(OpenMode mode, const SyncedState& synced, const EngineOptions& options);
  absl::Status Load(OpenMode mode, const SyncedState& synced, const EngineOptions& options);
  absl::Status LoadToRead(const SyncedState& synced, const EngineOptions& options);
  // Opens the data and drops its damaged columns. `old`, if not null, has the same files open, and
  // supplies the meta records that can no longer be read.
  absl::Status LoadWithoutDamage(const SyncedState& synced, const EngineOptions& options,
                                 const Database* old);
  absl::Status MakeRoomToReopen();
  void RecordReachedPosition();
  void CountUnflushed(const Engine::WriteSet& writes);
  absl::Status PutMeta(std::string_view key, std::string_view value);
  bool ShouldDrop(Column column, std::string_view key, std::string_view value);

  const std::shared_ptr<Directory> directory_;
  const uint64_t number_;
  const Layout& layout_;
  const uint64_t serial_;
  std::atomic<bool> remove_when_closed_ = false;
  std::optional<Directory::Newest> stands_in_for_;
  std::vector<std::string> dropped_;
  std::atomic<uint32_t> format_;
  std::atomic<int64_t> new_expiry_ = Expiry::kNever;

  std::atomic<Index> index_ = 0;
  std::atomic<Index> expired_ = 0;
  std::atomic<Index> log_trimmed_ = 0;
  mutable Mutex mu_;
  Head head_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<const Lineage> lineage_ ABSL_GUARDED_BY(mu_) = std::make_shared<Lineage>();

  Mutex watermarks_mu_;
  std::atomic<uint64_t> replaced_bytes_ = 0;
  Mutex flush_mu_;
  std::atomic<uint64_t> unflushed_bytes_ = 0;
  std::atomic<uint64_t> unflushed_value_bytes_ = 0;
  std::atomic<uint64_t> value_table_bytes_ = 0;
  Mutex evictor_mu_;
  Evictor evictor_ ABSL_GUARDED_BY(evictor_mu_);

  std::unique_ptr<Engine> engine_;
};

}  // namespace qs::internal
