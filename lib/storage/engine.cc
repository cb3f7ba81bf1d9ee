#include "lib/storage/engine.h"

#include <rocksdb/compaction_filter.h>
#include <rocksdb/convenience.h>
#include <rocksdb/db.h>
#include <rocksdb/env.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/utilities/checkpoint.h>
#include <rocksdb/write_batch.h>

#include <utility>
#include <vector>

#include "lib/storage/data_files.h"
#include "lib/storage/ingest.h"
#include "lib/storage/iterator_pool.h"
#include "lib/storage/opened_db.h"
#include "lib/storage/tables.h"
#include "lib/storage/tuning.h"
#include "lib/util/status.h"
#include "lib/util/thread.h"

namespace qs::internal {
namespace {

rocksdb::Slice ToSlice(std::string_view bytes) { return {bytes.data(), bytes.size()}; }
std::string_view ToView(const rocksdb::Slice& slice) { return {slice.data(), slice.size()}; }

class DropFilter final : public rocksdb::CompactionFilter {
 public:
  DropFilter(Column column, Engine::ShouldDrop should_drop)
      : column_(column), should_drop_(std::move(should_drop)) {}

  bool Filter(int /*level*/, const rocksdb::Slice& key, const rocksdb::Slice& value,
              std::string* /*new_value*/, bool* /*changed*/) const override {
    return should_drop_(column_, ToView(key), ToView(value));
  }
  const char* Name() const override { return "qs"; }

 private:
  const Column column_;
  const Engine::ShouldDrop should_drop_;
};

class DropFilterFactory final : public rocksdb::CompactionFilterFactory {
 public:
  DropFilterFactory(Column column, Engine::ShouldDrop should_drop)
      : column_(column), should_drop_(std::move(should_drop)) {}

  std::unique_ptr<rocksdb::CompactionFilter> CreateCompactionFilter(
      const rocksdb::CompactionFilter::Context& /*context*/) override {
    return std::make_unique<DropFilter>(column_, should_drop_);
  }
  const char* Name() const override { return "qs"; }

 private:
  const Column column_;
  const Engine::ShouldDrop should_drop_;
};

rocksdb::ReadOptions ReadAt(const Engine::Snapshot& snapshot) {
  rocksdb::ReadOptions options;
  options.snapshot = snapshot.get();
  // Without this, before RocksDB 8.7, a scan over a damaged table can end early with status OK.
  // qs never deletes a range.
  options.ignore_range_deletions = true;
  return options;
}

// RocksDB opens although it could not save a copy of its options, and leaves the part that it
// wrote. Telling it to fail instead trips an assertion in 7.8. If the same fault keeps the file
// from being found, opening fails and is tried again.
absl::Status RemovePartialOptionsFiles(rocksdb::Env& env, const std::string& path) {
  std::vector<std::string> names;
  QS_RETURN_IF_ERROR(ToStatus(env.GetChildren(path, &names)));
  for (const std::string& name : names) {
    if (!name.starts_with("OPTIONS-") || !name.ends_with(".dbtmp")) continue;
    env.DeleteFile(fmt::format("{}/{}", path, name)).PermitUncheckedError();
  }
  return absl::OkStatus();
}

}  // namespace

// RocksDB keeps the address of the slice, and allows it to change before a seek.
struct Engine::Iterator::Bound {
  std::string key;
  rocksdb::Slice slice;
};

Engine::Iterator::Iterator(const Engine& engine, Column column, const Snapshot& snapshot, bool bulk,
                           Bounded bounded)
    : health_(engine.health_), column_(column) {
  rocksdb::ReadOptions options = ReadAt(snapshot);
  options.fill_cache = !bulk;
  if (bounded != Bounded::kNowhere) bound_ = std::make_unique<Bound>();
  if (bounded == Bounded::kBelow) options.iterate_lower_bound = &bound_->slice;
  if (bounded == Bounded::kAbove) options.iterate_upper_bound = &bound_->slice;
  iterator_.reset(engine.db_->NewIterator(options, engine.handle(column)));
}

Engine::Iterator::Iterator(Iterator&&) noexcept = default;
Engine::Iterator::~Iterator() = default;
void Engine::Iterator::SetBound(std::string_view key) {
  if (bound_ != nullptr) bound_->slice = bound_->key.assign(key);
}
void Engine::Iterator::Seek(std::string_view key) { iterator_->Seek(ToSlice(key)); }
void Engine::Iterator::SeekToLast() { iterator_->SeekToLast(); }
void Engine::Iterator::SeekAtOrBefore(std::string_view key) {
  iterator_->SeekForPrev(ToSlice(key));
}
void Engine::Iterator::Next() { iterator_->Next(); }
void Engine::Iterator::Previous() { iterator_->Prev(); }
bool Engine::Iterator::valid() const { return iterator_->Valid(); }
absl::Status Engine::Iterator::status() const {
  if (health_.incomplete()) return health_.damage(Column::kData);
  return health_.Note(column_, ReadStatus(iterator_->status()));
}
std::string_view Engine::Iterator::key() const { return ToView(iterator_->key()); }
std::string_view Engine::Iterator::value() const { return ToView(iterator_->value()); }
bool Engine::Iterator::Read(std::string_view& key, std::string_view& value) const {
  // A RocksDB iterator that is valid has no error, so its status need not be fetched.
  if (!valid() || health_.incomplete()) return false;
  key = this->key();
  value = this->value();
  return true;
}

Engine::WriteSet::WriteSet(const Engine& engine)
    : engine_(engine), batch_(std::make_unique<rocksdb::WriteBatch>()) {}
Engine::WriteSet::~WriteSet() = default;

void Engine::WriteSet::Put(Column column, std::string_view key, std::string_view value) {
  if (column == Column::kValues) value_bytes_ += key.size() + value.size();
  status_.Update(ToStatus(batch_->Put(engine_.handle(column), ToSlice(key), ToSlice(value))));
}

void Engine::WriteSet::Delete(Column column, std::string_view key) {
  status_.Update(ToStatus(batch_->Delete(engine_.handle(column), ToSlice(key))));
}

void Engine::WriteSet::Reserve(size_t bytes) {
  // RocksDB has no call that grows an existing batch, so this reaches into its buffer.
  auto& data = const_cast<std::string&>(batch_->Data());
  if (data.size() + bytes > data.capacity()) data.reserve(data.size() + bytes);
}

void Engine::WriteSet::SetSavePoint() { batch_->SetSavePoint(); }
void Engine::WriteSet::RollBackToSavePoint() {
  status_.Update(ToStatus(batch_->RollbackToSavePoint()));
}

bool Engine::WriteSet::empty() const { return batch_->Count() == 0; }
uint64_t Engine::WriteSet::size_bytes() const { return batch_->GetDataSize(); }

Engine::TableWriter::TableWriter(Engine& engine, Column column)
    : engine_(engine),
      column_(column),
      path_(fmt::format("{}/{}.load", engine.db_->GetName(), engine.handle(column)->GetName())) {}
Engine::TableWriter::~TableWriter() = default;

absl::Status Engine::TableWriter::Add(std::string_view key, std::string_view value) {
  constexpr uint64_t kFileBytes = uint64_t{64} << 20;
  if (writer_ == nullptr) {
    rocksdb::ColumnFamilyHandle* family = engine_.handle(column_);
    auto writer = std::make_unique<rocksdb::SstFileWriter>(
        rocksdb::EnvOptions(engine_.db_->GetDBOptions()), engine_.db_->GetOptions(family), family,
        /*invalidate_page_cache=*/false);
    QS_RETURN_IF_ERROR(ToStatus(writer->Open(path_)));
    writer_ = std::move(writer);
  }
  QS_RETURN_IF_ERROR(ToStatus(writer_->Put(ToSlice(key), ToSlice(value))));
  return writer_->FileSize() >= kFileBytes ? Finish() : absl::OkStatus();
}

absl::Status Engine::TableWriter::Finish() {
  if (writer_ == nullptr) return absl::OkStatus();
  QS_RETURN_IF_ERROR(ToStatus(std::exchange(writer_, nullptr)->Finish()));
  return IngestTable(*engine_.db_, *engine_.handle(column_), path_);
}

Engine::Engine(const std::string& remedy)
    : health_(remedy), iterators_(std::make_unique<IteratorPool>(*this)) {}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Open(const std::string& path, OpenMode mode,
                                                     const SyncedState& synced,
                                                     const EngineOptions& options,
                                                     const ShouldDrop& should_drop) {
  std::unique_ptr<Engine> engine(new Engine(options.remedy));
  rocksdb::DBOptions db_options = TuneDatabase(options);
  const bool create = mode.access == Access::kCreate;
  if (create) QS_RETURN_IF_ERROR(ToStatus(db_options.env->CreateDirIfMissing(path)));
  if (mode.access != Access::kRead) {
    QS_ASSIGN_OR_RETURN(engine->sync_record_, SyncRecord::Open(*db_options.env, path, synced));
  }
  db_options.paranoid_checks = !mode.lenient;
  engine->real_env_ = db_options.env;
  engine->env_ = Supervise(db_options, engine->health_, engine->sync_record(), synced);
  db_options.create_if_missing = create;
  db_options.create_missing_column_families = create;
  // The synced part of the log has been checked, so a bad record beyond it is a torn write, and
  // recovery may stop there. If nothing says what was synced, a bad record may be lost data; then
  // only a final record that is cut short counts as a torn write.
  db_options.wal_recovery_mode = synced.files.empty()
                                     ? rocksdb::WALRecoveryMode::kTolerateCorruptedTailRecords
                                     : rocksdb::WALRecoveryMode::kPointInTimeRecovery;
  if (options.compaction_bytes_per_second > 0) {
    engine->throttle_ = std::make_shared<CompactionThrottle>(
        static_cast<int64_t>(std::min<uint64_t>(options.compaction_bytes_per_second, INT64_MAX)));
    db_options.rate_limiter = engine->throttle_;
  }

  const std::array columns = options.layout->columns();
  std::vector<rocksdb::ColumnFamilyDescriptor> families;
  for (const Column column : columns) {
    families.emplace_back(kColumnNames[static_cast<size_t>(column)], TuneColumn(column, options));
    families.back().options.disable_auto_compactions = mode.lenient;
    if (column == Column::kData) continue;
    families.back().options.compaction_filter_factory =
        std::make_shared<DropFilterFactory>(column, should_drop);
  }

  std::vector<rocksdb::ColumnFamilyHandle*> handles;
  OpenedDb db = nullptr;
  rocksdb::Status status;
  try {
    status = mode.access == Access::kRead
                 ? rocksdb::DB::OpenForReadOnly(db_options, path, families, &handles, &db)
                 : rocksdb::DB::Open(db_options, path, families, &handles, &db);
  } catch (const std::system_error& error) {
    return ThreadError(error);
  }
  engine->db_ = std::unique_ptr<rocksdb::DB>(std::exchange(db, nullptr));
  QS_RETURN_IF_ERROR(ReadStatus(status));
  for (size_t i = 0; i < columns.size(); ++i) {
    engine->handles_[static_cast<size_t>(columns[i])] = handles[i];
  }
  QS_RETURN_IF_ERROR(engine->CheckWritable());  // It may have skipped a write-ahead log.
  if (mode.access != Access::kRead) {
    QS_RETURN_IF_ERROR(RemovePartialOptionsFiles(*db_options.env, path));
  }
  return engine;
}

Engine::~Engine() {
  iterators_.reset();
  if (db_ == nullptr) return;
  Interrupt();
  // A job that has just failed must make its mark first. Waiting is otherwise avoided, since it
  // also waits for jobs that are queued behind those of other databases.
  if (health_.BeginClosing()) rocksdb::CancelAllBackgroundWork(db_.get(), /*wait=*/true);
  for (rocksdb::ColumnFamilyHandle* family : handles_) {
    if (family != nullptr) db_->DestroyColumnFamilyHandle(family).PermitUncheckedError();
  }
}

absl::Status Engine::Get(Column column, std::string_view key, const Snapshot& snapshot,
                         absl::FunctionRef<absl::Status(std::string_view)> found) const {
  if (health_.incomplete()) return health_.damage(Column::kData);
  rocksdb::PinnableSlice value;
  const rocksdb::Status status = db_->Get(ReadAt(snapshot), handle(column), ToSlice(key), &value);
  if (status.IsNotFound()) return absl::OkStatus();
  return health_.Note(column, status.ok() ? found(ToView(value)) : ReadStatus(status));
}

Engine::Snapshot Engine::NewSnapshot() const {
  return {db_->GetSnapshot(),
          [this](const rocksdb::Snapshot* snapshot) { db_->ReleaseSnapshot(snapshot); }};
}

Engine::Iterator Engine::NewIterator(Column column, const Snapshot& snapshot, bool bulk,
                                     std::string_view end) const {
  using enum Iterator::Bounded;
  Iterator it(*this, column, snapshot, bulk, end.empty() ? kNowhere : kAbove);
  it.SetBound(end);
  return it;
}

absl::Status Engine::Change(absl::FunctionRef<absl::Status()> change) {
  const std::shared_lock lock(changing_);
  QS_RETURN_IF_ERROR(CheckWritable());
  return change();
}

absl::Status Engine::Write(const WriteSet& writes, bool sync) {
  QS_RETURN_IF_ERROR(writes.status_);
  return Change([&] {
    rocksdb::WriteOptions options;
    options.sync = sync;
    absl::Status status = ToStatus(db_->Write(options, writes.batch_.get()));
    health_.StopWrites(status);  // The log may now end in a part of this write.
    return status;
  });
}

absl::Status Engine::Flush() {
  std::vector families(handles_.begin(), handles_.end());
  std::erase(families, nullptr);
  rocksdb::FlushOptions options;
  options.allow_write_stall = true;  // Otherwise it may wait for a throttled compaction.
  return Change([&] { return ToStatus(db_->Flush(options, families)); });
}

absl::Status Engine::Compact(Column column, std::string_view last) {
  const rocksdb::Slice end = ToSlice(last);
  return CompactRange(column, nullptr, last.empty() ? nullptr : &end);
}

absl::Status Engine::CompactRange(Column column, const rocksdb::Slice* first,
                                  const rocksdb::Slice* last) {
  if (handle(column) == nullptr) return absl::OkStatus();
  rocksdb::CompactRangeOptions options;
  options.exclusive_manual_compaction = false;
  options.allow_write_stall = true;
  options.bottommost_level_compaction = rocksdb::BottommostLevelCompaction::kForceOptimized;
  absl::Status status =
      Change([&] { return ToStatus(db_->CompactRange(options, handle(column), first, last)); });
  // Otherwise the replaced tables would stay on disk for up to a second more.
  if (column == Column::kData) iterators_->ExpireAll();
  return status;
}

void Engine::Interrupt() {
  if (throttle_ != nullptr) throttle_->Lift();
  db_->DisableManualCompaction();
}

uint64_t Engine::Property(Column column, const std::string& name) const {
  uint64_t value = 0;
  if (handle(column) != nullptr) db_->GetIntProperty(handle(column), name, &value);
  return value;
}

std::vector<Engine::TableSpan> Engine::Tables(Column column) const {
  std::vector<TableSpan> spans;
  for (const rocksdb::SstFileMetaData& table : TablesOf(*db_, handle(column))) {
    spans.push_back({table.file_number, table.size, table.smallestkey, table.largestkey});
  }
  return spans;
}

uint64_t Engine::TableBytes(Column column) const {
  return Property(column, rocksdb::DB::Properties::kLiveSstFilesSize);
}

uint64_t Engine::TablesVersion(Column column) const {
  return Property(column, rocksdb::DB::Properties::kCurrentSuperVersionNumber);
}

absl::Status Engine::Checkpoint(const std::string& path) {
  rocksdb::Checkpoint* created = nullptr;
  QS_RETURN_IF_ERROR(ToStatus(rocksdb::Checkpoint::Create(db_.get(), &created)));
  const std::unique_ptr<rocksdb::Checkpoint> checkpoint(created);
  return Change([&] { return ToStatus(checkpoint->CreateCheckpoint(path)); });
}

}  // namespace qs::internal
