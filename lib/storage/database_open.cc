// Opening a database: refusing one that has lost writes, and dropping the damaged columns that it
// can do without. Both are decided before RocksDB may change or delete a file.
#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <utility>
#include <vector>

#include "lib/storage/database.h"
#include "lib/storage/expiry_index.h"
#include "lib/storage/files.h"
#include "lib/storage/log_entry.h"
#include "lib/storage/reached_hint.h"
#include "lib/storage/verify.h"
#include "lib/util/descriptor.h"
#include "lib/util/files.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

uint64_t RecordedBytes(const std::string& name, const SyncedState& synced) {
  const auto prefix = synced.files.find(name);
  return prefix == synced.files.end() ? 0 : prefix->second.bytes;
}

// Whether the file is a write-ahead log, with bytes that are not known to have been synced.
bool HasUnrecordedBytes(const std::string& dir, const std::string& name,
                        const SyncedState& synced) {
  std::error_code unknown;
  return name.ends_with(".log") &&
         std::filesystem::file_size(std::filesystem::path(dir) / name, unknown) >
             RecordedBytes(name, synced);
}

// Whether a write-ahead log has bytes, none of which are known to have been synced.
absl::StatusOr<bool> HasUncheckedLog(const std::string& dir, const SyncedState& synced) {
  QS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListNames(dir));
  return std::ranges::any_of(names, [&](const std::string& name) {
    return RecordedBytes(name, synced) == 0 && HasUnrecordedBytes(dir, name, synced);
  });
}

// A crash or a failed sync can leave a write in the log that a power cut would still take back.
// Opening to write moves it into a table. Call this before opening to read.
absl::Status SyncUnrecordedWrites(const std::string& dir, const SyncedState& synced) {
  QS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListNames(dir));
  absl::Status status;
  for (const std::string& name : names) {
    if (!HasUnrecordedBytes(dir, name, synced)) continue;
    const std::string path = std::filesystem::path(dir) / name;
    status.Update(SyncPath(path));
    // Linux keeps the pages of a failed sync in its cache, and no later sync writes them. Once they
    // are dropped, the log reads as it is on disk.
    const Descriptor log(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    const int error = log.is_open() ? posix_fadvise(log.get(), 0, 0, POSIX_FADV_DONTNEED) : errno;
    if (error != 0) status.Update(StorageError(ErrnoError("reread", path, error)));
  }
  status.Update(SyncPath(dir));
  return status;
}

absl::Status ReadOnlyError() {
  return absl::FailedPreconditionError("this node was opened only to read");
}

// The newest entries that can still be read, newest first, so that followers and watchers which are
// only a little behind do not have to start over.
std::vector<std::string> ReadLogTail(const Engine& engine, Index last, Index trimmed) {
  constexpr size_t kMaxBytes = size_t{32} << 20;
  std::vector<std::string> tail;
  size_t bytes = 0;
  Engine::Iterator it = engine.NewIterator(Column::kLog, nullptr, /*bulk=*/true);
  it.SeekAtOrBefore(LogKey(last));
  for (Index index = last; index > trimmed && it.valid() && TrailingIndex(it.key()) == index &&
                           (bytes += it.value().size()) <= kMaxBytes;
       --index, it.Previous()) {
    tail.emplace_back(it.value());
  }
  return tail;
}

// The format that the expiry index and the last log entry need. What cannot be read shows nothing.
uint32_t EvidentFormat(const Database& database) {
  Engine::Iterator expiries =
      database.engine().NewIterator(Column::kMeta, nullptr, /*bulk=*/true, Expiry::kEnd);
  expiries.Seek(Expiry::kBegin);
  if (expiries.valid()) return kNewestFormat;
  Engine::Iterator log = database.engine().NewIterator(Column::kLog, nullptr, /*bulk=*/true);
  log.Seek(LogKey(database.index()));
  if (!log.valid()) return kFirstFormat;
  return LogEntry::Decode(log.value()).value_or(LogEntry()).format();
}

}  // namespace

std::shared_ptr<Database> Database::New(std::shared_ptr<Directory> directory, uint64_t number,
                                        const EngineOptions& options) {
  const bool temporary = number == 0;
  if (temporary) number = directory->NewDataNumber();
  std::shared_ptr<Database> db(new Database(std::move(directory), number, *options.layout));
  db->remove_when_closed_ = temporary;
  return db;
}

absl::Status Database::OpenEngine(OpenMode mode, const SyncedState& synced,
                                  const EngineOptions& options) {
  engine_.reset();
  QS_ASSIGN_OR_RETURN(
      engine_, Engine::Open(directory_->DataPath(number_), mode, synced, options,
                            [this](Column column, std::string_view key, std::string_view value) {
                              return ShouldDrop(column, key, value);
                            }));
  return absl::OkStatus();
}

absl::Status Database::Load(OpenMode mode, const SyncedState& synced,
                            const EngineOptions& options) {
  QS_RETURN_IF_ERROR(OpenEngine(mode, synced, options));
  QS_ASSIGN_OR_RETURN(const std::optional<Head> head, ReadMeta<Head>(Head::kKey));
  if (!head) return absl::DataLossError("the database has lost its head record");
  QS_ASSIGN_OR_RETURN(const std::optional<Lineage> lineage, ReadMeta<Lineage>(kLineageKey));
  QS_ASSIGN_OR_RETURN(const std::optional<Watermarks> watermarks,
                      ReadMeta<Watermarks>(Watermarks::kKey));
  index_ = head->index;
  expired_ = watermarks.value_or(Watermarks()).expired;
  log_trimmed_ = watermarks.value_or(Watermarks()).log_trimmed;
  MeasureValues();
  {
    MutexLock lock(mu_);
    head_ = *head;
    lineage_ = std::make_shared<Lineage>(lineage.value_or(Lineage()));
  }
  if (reached_position().Below(synced.reached_position)) {
    return absl::DataLossError(fmt::format(
        "the data has gone back to index {} of generation {}, from index {} of generation {}",
        head->index, reached_position().generation, synced.reached_position.index,
        synced.reached_position.generation));
  }
  RecordReachedPosition();
  return absl::OkStatus();
}

absl::Status Database::LoadToRead(const SyncedState& synced, const EngineOptions& options) {
  absl::Status status = Load({Access::kRead}, synced, options);
  if (!absl::IsDataLoss(status) || synced.files.empty()) return status;
  QS_RETURN_IF_ERROR(Load({Access::kRead, /*lenient=*/true}, synced, options));
  return engine_->OpenTables(Column::kData);
}

absl::StatusOr<std::shared_ptr<Database>> Database::Open(
    const std::shared_ptr<Directory>& directory, const EngineOptions& options, Scrutiny scrutiny) {
  QS_RETURN_IF_ERROR(WithRemedy(directory->damage(), options.remedy));
  absl::StatusOr<std::shared_ptr<Database>> db = OpenCurrent(directory, options, scrutiny);
  QS_RETURN_IF_ERROR(WithRemedy(db.status(), options.remedy));
  // A crash may have left a marker that a power cut would still take back, along with all that is
  // shown or written from now on. The data that the older marker names must stay until then, too.
  const absl::Status durable = SyncPath(directory->path());
  if (directory->read_only()) return db;  // Its file system may refuse any sync.
  if (!durable.ok() && directory->HasReplacedData()) return durable;
  (*db)->engine().health().StopWrites(durable);
  if (durable.ok()) directory->RemoveLeftovers();
  directory->AddMarkerChecksum();
  // Somebody may have put back an older marker. If it cannot be mended now, the next opening tries
  // again, and followers must be told the true format meanwhile.
  if (Database& opened = **db; opened.format() == kFirstFormat) {
    const uint32_t format = EvidentFormat(opened);
    if (!opened.RaiseFormat(format).ok()) opened.format_ = format;
  }
  return db;
}

absl::StatusOr<std::shared_ptr<Database>> Database::OpenCurrent(
    const std::shared_ptr<Directory>& directory, const EngineOptions& options, Scrutiny scrutiny) {
  const std::shared_ptr<Database> db = New(directory, directory->marker().data, options);
  QS_ASSIGN_OR_RETURN(SyncedState synced, directory->Synced(db->number_));
  QS_RETURN_IF_ERROR(directory->CheckSynced(db->number_, synced));

  // Without a sync record to check the files against, only counting the keys shows lost writes.
  const bool count = synced.files.empty() || scrutiny == Scrutiny::kAllData;
  // An unchecked log may start with the records of a deleted one. Opening to read shows that the
  // data has then gone back. Opening to write would first flush those records over newer values.
  const std::string path = directory->DataPath(db->number_);
  QS_ASSIGN_OR_RETURN(const bool unchecked, HasUncheckedLog(path, synced));
  // A file system that cannot be written may refuse any sync, and must still be readable.
  if (directory->read_only()) SyncUnrecordedWrites(path, synced).IgnoreError();
  if (count || unchecked || directory->read_only()) {
    QS_RETURN_IF_ERROR(db->LoadToRead(synced, options));
  }
  if (count) QS_RETURN_IF_ERROR(CheckComplete(db));
  if (directory->read_only()) {
    db->engine_->health().StopWrites(ReadOnlyError());
    return db;
  }

  absl::Status status = db->Load({Access::kWrite}, synced, options);
  if (status.ok()) {
    // A process that writes once and exits would never get to this in the background.
    db->engine_->MergeSmallTables().IgnoreError();
    return db;
  }
  db->engine_.reset();
  const bool checked = !synced.files.empty();
  QS_ASSIGN_OR_RETURN(synced, directory->Synced(db->number_));
  if (absl::IsDataLoss(status)) {
    if (!checked) return status;
    const std::shared_ptr<Database> repaired = New(directory, 0, options);
    absl::Status outcome = directory->LinkData(db->number_, repaired->number_);
    if (outcome.ok()) outcome = repaired->LoadWithoutDamage(synced, options, nullptr);
    if (outcome.ok()) outcome = repaired->MakeCurrent(db.get());
    if (outcome.ok()) return repaired;
    if (absl::IsDataLoss(outcome)) return status;
    status = outcome;
  }
  // A disk that takes no writes can still be read, until Reopen succeeds.
  const absl::Status durable = SyncUnrecordedWrites(path, synced);
  if (!db->LoadToRead(synced, options).ok()) return status;
  if (synced.reached_position.Below(db->reached_position())) QS_RETURN_IF_ERROR(durable);
  db->engine_->health().StopWrites(status);
  return db;
}

absl::StatusOr<std::shared_ptr<Database>> Database::Create(std::shared_ptr<Directory> directory,
                                                           const EngineOptions& options) {
  std::shared_ptr<Database> db = New(std::move(directory), 0, options);
  QS_RETURN_IF_ERROR(db->OpenEngine({Access::kCreate}, {}, options));
  return db;
}

absl::StatusOr<std::shared_ptr<Database>> Database::StandIn(std::shared_ptr<Directory> directory,
                                                            const EngineOptions& options,
                                                            const absl::Status& damage) {
  QS_ASSIGN_OR_RETURN(Directory::Newest newest, directory->FindNewestData());
  // The damaged file may be the sync record, in which case the data has got further than it says.
  if (newest.number != 0) {
    const std::shared_ptr<Database> data = New(directory, newest.number, options);
    if (data->Load({Access::kRead}, {}, options).ok() &&
        newest.reached_position.Below(data->reached_position())) {
      newest.reached_position = data->reached_position();
    }
  }
  SaveReachedHint(*directory, newest);
  directory->RemoveLeftovers(/*kept=*/newest.number);
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> db, Create(std::move(directory), options));
  db->stands_in_for_ = newest;
  db->engine_->health().NoteIncomplete(damage).IgnoreError();
  return db;
}

uint64_t Database::RoomToReopen() const {
  // Opening moves the write-ahead log into tables, and some room must be left for writing.
  constexpr uint64_t kSpareBytes = uint64_t{2} << 20;
  return kSpareBytes + std::min(engine_->WriteAheadBytes(), kMaxWriteAheadBytes);
}

absl::Status Database::MakeRoomToReopen() {
  const uint64_t needed = RoomToReopen();
  const std::array expendable = {layout_.side_column(), Column::kLog};
  uint64_t expendable_bytes = 0;
  for (const Column column : expendable) expendable_bytes += engine_->TruncatableBytes(column);

  // A compaction needs free space, so the only way to make room is to truncate a whole column. That
  // is done only if it would free enough.
  for (const Column column : expendable) {
    QS_ASSIGN_OR_RETURN(const uint64_t free_bytes, directory_->FreeBytes());
    if (free_bytes >= needed) return absl::OkStatus();
    if (free_bytes + expendable_bytes < needed || engine_->CheckWritable().ok()) break;
    QS_RETURN_IF_ERROR(engine_->Freeze());
    const uint64_t bytes = std::min(engine_->TruncatableBytes(column), expendable_bytes);
    if (bytes == 0) continue;
    if (column == Column::kHistory) expired_ = index();
    if (column == Column::kLog) log_trimmed_ = index();
    engine_->health()
        .Note(column, absl::DataLossError("it was given up because the disk was full"))
        .IgnoreError();
    engine_->Truncate(column);
    expendable_bytes -= bytes;
  }
  QS_ASSIGN_OR_RETURN(const uint64_t free_bytes, directory_->FreeBytes());
  if (free_bytes >= needed) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      fmt::format("the disk is full: opening the files again takes {} free bytes", needed));
}

absl::StatusOr<std::shared_ptr<Database>> Database::Reopen(const EngineOptions& options) {
  QS_RETURN_IF_ERROR(MakeRoomToReopen());
  QS_RETURN_IF_ERROR(engine_->Freeze());
  const std::shared_ptr<Database> db = New(directory_, 0, options);
  QS_RETURN_IF_ERROR(directory_->LinkData(number_, db->number_));
  // Read after the linking. A file leaves the sync record before it is deleted, so every file that
  // the record still names has been linked.
  const SyncRecord* const record = engine_->sync_record();
  QS_ASSIGN_OR_RETURN(const SyncedState synced,
                      record != nullptr ? record->state() : directory_->Synced(number_));
  absl::Status status = directory_->CheckSynced(db->number_, synced);
  if (status.ok()) status = db->LoadWithoutDamage(synced, options, this);
  if (status.ok()) return db;
  return absl::IsDataLoss(status) ? engine_->health().Note(Column::kData, status) : status;
}

absl::Status Database::LoadWithoutDamage(const SyncedState& synced, const EngineOptions& options,
                                         const Database* old) {
  QS_RETURN_IF_ERROR(OpenEngine({Access::kWrite, /*lenient=*/true}, synced, options));
  QS_RETURN_IF_ERROR(engine_->OpenTables(Column::kData));

  // Prefers the record on disk to the old instance's, since a write that was reported as failed may
  // have reached the disk.
  const auto read = [&]<typename T>(std::string_view key,
                                    std::optional<T> remembered) -> absl::StatusOr<T> {
    const absl::StatusOr<std::optional<T>> stored = ReadMeta<T>(key);
    if (absl::IsDataLoss(stored.status()) && remembered) return *remembered;
    QS_RETURN_IF_ERROR(stored.status());
    return stored->value_or(T());
  };
  QS_ASSIGN_OR_RETURN(const Head head,
                      read(Head::kKey, old ? std::optional(old->head()) : std::nullopt));
  QS_ASSIGN_OR_RETURN(const Lineage lineage,
                      read(kLineageKey, old ? std::optional(*old->lineage()) : std::nullopt));
  QS_ASSIGN_OR_RETURN(Watermarks watermarks,
                      read(Watermarks::kKey, std::optional(Watermarks{head.index, head.index})));
  if (old != nullptr) watermarks = watermarks.AtLeast(old->watermarks());

  std::vector<std::string> log_tail;
  bool commit_times_lost = false;
  for (const Column column : layout_.columns()) {
    if (column == Column::kData) continue;
    absl::Status damage = old != nullptr ? old->engine_->health().damage(column) : absl::OkStatus();
    damage.Update(engine_->health().damage(column));
    if (damage.ok()) damage = engine_->OpenTables(column);
    if (!absl::IsDataLoss(damage)) {
      QS_RETURN_IF_ERROR(damage);
      continue;
    }
    if (column == Column::kLog) {
      log_tail = ReadLogTail(*engine_, head.index, watermarks.log_trimmed);
      watermarks.log_trimmed = head.index - log_tail.size();
    }
    if (column == Column::kHistory) watermarks.expired = head.index;
    commit_times_lost |= column == Column::kMeta;
    QS_RETURN_IF_ERROR(engine_->Drop(column));
    dropped_.push_back(fmt::format("dropped the {}: {}", Describe(column), Message(damage)));
  }

  // The expiry index lay among the commit times. A marker of format 1 does not prove that it was
  // empty, since an older marker may have been put back.
  if (commit_times_lost && !layout_.separated()) {
    QS_RETURN_IF_ERROR(BuildExpiryIndex(*this));
  }

  Engine::WriteSet writes(*engine_);
  writes.Put(Column::kMeta, Head::kKey, head.Encode());
  writes.Put(Column::kMeta, kLineageKey, lineage.Encode());
  writes.Put(Column::kMeta, Watermarks::kKey, watermarks.Encode());
  for (size_t i = 0; i < log_tail.size(); ++i) {
    writes.Put(Column::kLog, LogKey(head.index - i), log_tail[i]);
  }
  if (commit_times_lost) {
    // The commit times are lost, so all retained writes are dated now, and expire together.
    const CommitTime commit{
        head.index, std::min(watermarks.expired, watermarks.log_trimmed), options.runtime->Wall(),
        head.logged_bytes - std::min(head.logged_bytes, engine_->TableBytes(Column::kLog))};
    writes.Put(Column::kMeta, CommitTime::Key(commit.index), commit.Encode());
  }
  QS_RETURN_IF_ERROR(engine_->Write(writes, /*sync=*/true));
  engine_.reset();
  QS_ASSIGN_OR_RETURN(const SyncedState now, directory_->Synced(number_));
  return Load({Access::kWrite}, now, options);
}

absl::StatusOr<std::shared_ptr<Database>> Database::OpenUnchecked(
    std::shared_ptr<Directory> directory, uint64_t number, const EngineOptions& options) {
  std::shared_ptr<Database> db = New(std::move(directory), number, options);
  QS_RETURN_IF_ERROR(db->OpenEngine({Access::kRead, /*lenient=*/true}, {}, options));
  return db;
}

absl::Status Database::MakeCurrentAsRoot() {
  QS_RETURN_IF_ERROR(directory_->Commit({.role = Role::kRoot, .data = number_, .format = format_}));
  remove_when_closed_ = false;
  return absl::OkStatus();
}

absl::Status Database::MakeCurrent(Database* replaced) {
  Marker marker = directory_->marker();
  const uint64_t previous = std::exchange(marker.data, number_);
  marker.format = format_;
  absl::Status status = directory_->Commit(marker);
  if (status.ok()) remove_when_closed_ = false;
  if (replaced == nullptr) return status;
  // After a failure a restart may find either, so the old data must not get ahead of this.
  if (replaced->engine_ != nullptr) replaced->engine_->health().StopWrites(status);
  QS_RETURN_IF_ERROR(status);
  replaced->remove_when_closed_ = true;
  if (const std::optional<Directory::Newest>& damaged = replaced->stands_in_for_) {
    for (const uint64_t number : {previous, damaged->number}) directory_->RemoveData(number);
  } else {
    directory_->Retire(previous);
  }
  return status;
}

}  // namespace qs::internal
