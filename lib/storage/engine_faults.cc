// Finding damage in the engine's files, and getting rid of it.
#include <rocksdb/convenience.h>
#include <rocksdb/env.h>

#include <algorithm>
#include <filesystem>
#include <mutex>

#include "lib/storage/tables.h"

namespace qs::internal {
namespace {

bool IsShared(const rocksdb::SstFileMetaData& table) {
  std::error_code ignored;
  return std::filesystem::hard_link_count(PathOf(table), ignored) != 1;
}

}  // namespace

absl::Status Engine::VerifyTables(Column column, absl::FunctionRef<bool()> abandoned) const {
  if (handle(column) == nullptr) return absl::OkStatus();
  const rocksdb::Options options = db_->GetOptions(handle(column));
  for (const rocksdb::SstFileMetaData& table : TablesOf(*db_, handle(column))) {
    if (abandoned()) return ClosedError();
    const rocksdb::Status status = rocksdb::VerifySstFileChecksum(options, {}, PathOf(table));
    // A compaction may have replaced the table meanwhile.
    if (status.ok() || std::ranges::count(TablesOf(*db_, handle(column)), table.file_number,
                                          &rocksdb::SstFileMetaData::file_number) == 0) {
      continue;
    }
    return health_.Note(column, ReadStatus(status));
  }
  return absl::OkStatus();
}

absl::Status Engine::VerifySynced() {
  if (sync_record_ == nullptr) return absl::OkStatus();  // They were checked before the open.
  absl::Status saved;
  for (const auto& [name, prefix] : sync_record_->state().files) {
    absl::Status status = SyncedState{{}, {{name, prefix}}}.Check(*real_env_, db_->GetName());
    if (status.ok() || !sync_record_->state().files.contains(name)) continue;
    if (!absl::IsDataLoss(status)) return status;
    if (name.ends_with(".log") && Flush().ok() && sync_record_->Forget(name).ok()) {
      saved = absl::DataLossError(Message(status) + "; its writes have been saved from memory");
      continue;
    }
    // The next start will refuse these files, so any write acknowledged from now on would be lost.
    status = health_.Note(Column::kData, status);
    health_.StopWrites(status);
    return status;
  }
  return saved;
}

absl::Status Engine::OpenTables(Column column) const {
  Iterator it = NewIterator(column, nullptr, /*bulk=*/true);
  for (const rocksdb::SstFileMetaData& table : TablesOf(*db_, handle(column))) {
    // An open goes by the size in the MANIFEST, so it would not notice a longer file.
    uint64_t size = 0;
    QS_RETURN_IF_ERROR(ToStatus(env_->GetFileSize(PathOf(table), &size)));
    if (size != table.size) {
      return absl::DataLossError(fmt::format("a file is damaged: {} has {} bytes instead of {}",
                                             PathOf(table), size, table.size));
    }
    it.Seek(table.smallestkey);
    QS_RETURN_IF_ERROR(it.status());
  }
  return absl::OkStatus();
}

absl::Status Engine::Drop(Column column) {
  rocksdb::ColumnFamilyHandle*& family = handles_[static_cast<size_t>(column)];
  const rocksdb::ColumnFamilyOptions options(db_->GetOptions(family));
  const std::string name = family->GetName();
  QS_RETURN_IF_ERROR(ToStatus(db_->DropColumnFamily(family)));
  QS_RETURN_IF_ERROR(ToStatus(db_->DestroyColumnFamilyHandle(std::exchange(family, nullptr))));
  return ToStatus(db_->CreateColumnFamily(options, name, &family));
}

absl::Status Engine::Freeze() {
  // If the reopening fails, the first cause is what writers and operators are told.
  if (const auto compaction = health_.last_failed_compaction())
    health_.StopWrites(compaction->cause);
  health_.StopWrites(absl::UnavailableError("the node is reopening its files"));
  Interrupt();
  const std::unique_lock lock(changing_);
  if (std::exchange(frozen_, true) || sync_record_ == nullptr) return absl::OkStatus();
  QS_RETURN_IF_ERROR(ToStatus(db_->PauseBackgroundWork()));
  return ToStatus(db_->DisableFileDeletions());
}

// Truncates, because deleting a table frees no space while RocksDB has it open.
void Engine::Truncate(Column column) {
  for (const rocksdb::SstFileMetaData& table : TablesOf(*db_, handle(column))) {
    std::error_code ignored;
    if (!IsShared(table)) std::filesystem::resize_file(PathOf(table), 0, ignored);
  }
}

uint64_t Engine::TruncatableBytes(Column column) const {
  uint64_t bytes = 0;
  for (const rocksdb::SstFileMetaData& table : TablesOf(*db_, handle(column))) {
    if (!IsShared(table)) bytes += table.size;
  }
  return bytes;
}

uint64_t Engine::WriteAheadBytes() const {
  std::vector<rocksdb::Env::FileAttributes> files;
  if (!env_->GetChildrenFileAttributes(db_->GetName(), &files).ok()) return kMaxWriteAheadBytes;
  uint64_t bytes = 0;
  for (const auto& file : files) bytes += file.name.ends_with(".log") ? file.size_bytes : 0;
  return bytes;
}

}  // namespace qs::internal
