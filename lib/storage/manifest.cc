#include "lib/storage/manifest.h"

#include <rocksdb/env.h>
#include <rocksdb/file_system.h>
#include <rocksdb/sst_file_reader.h>
#include <rocksdb/table_properties.h>

#include <algorithm>
#include <bit>
#include <charconv>

#include "lib/storage/files.h"
#include "lib/storage/layout.h"
#include "lib/storage/table_properties.h"
#include "lib/storage/tables.h"
#include "lib/util/coding.h"

namespace qs::internal {
namespace {

// The fields of a MANIFEST's record, which every RocksDB since version 3 reads.
enum Tag : uint8_t {
  kLogNumber = 2,
  kNextFileNumber = 3,
  kLastSequence = 4,
  kNewFile = 100,
  kColumnFamily = 200,
  kColumnFamilyAdd = 201,
};
constexpr uint64_t kBeyondAll = uint64_t{1} << 50;  // Sequence numbers and file numbers.

uint32_t MaskedCrc32c(std::string_view bytes) {
  uint32_t crc = UINT32_MAX;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82f63b78U);
  }
  return std::rotr(~crc, 15) + 0xa282ead8U;
}

// RocksDB's log format: blocks of 32 KiB, in which each record has a CRC, a length and a type.
constexpr size_t kBlockBytes = 32 << 10;
constexpr size_t kHeaderBytes = 7;

// Our records are short, so each gets a block of its own, padded with zeros, if it does not fit the
// current.
void AppendRecord(std::string& file, const std::string& record) {
  const size_t room = kBlockBytes - file.size() % kBlockBytes;
  if (room < kHeaderBytes + record.size()) file.append(room, '\0');
  const std::string typed = '\1' + record;
  const uint64_t header = MaskedCrc32c(typed) | uint64_t{record.size()} << 32;
  for (int byte = 0; byte < 6; ++byte) file.push_back(static_cast<char>(header >> (8 * byte)));
  file += typed;
}

// The id of a column family: the highest in its tables, since dropping and recreating changes it.
uint32_t IdOf(const std::string& column, uint32_t at_first, std::span<const TableFile> tables) {
  uint32_t id = at_first;
  for (const TableFile& table : tables) {
    if (table.column == column) id = std::max(id, table.column_id);
  }
  return id;
}

}  // namespace

absl::StatusOr<std::vector<TableFile>> SurveyTables(const std::string& dir) {
  QS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListNames(dir));
  const std::unique_ptr<rocksdb::Env> env =
      rocksdb::NewCompositeEnv(WithVerifiedProperties(rocksdb::FileSystem::Default()));
  rocksdb::Options options;
  options.env = env.get();
  std::vector<TableFile> tables;
  for (const std::string& name : names) {
    if (!name.ends_with(".sst")) continue;
    const std::string path = fmt::format("{}/{}", dir, name);
    TableFile& table = tables.emplace_back(TableFile{name});
    std::from_chars(name.data(), name.data() + name.size(), table.number);
    QS_RETURN_IF_ERROR(ToStatus(env->GetFileSize(path, &table.bytes)));
    rocksdb::SstFileReader reader(options);
    absl::Status status = ReadStatus(reader.Open(path));
    if (status.ok()) {
      const auto properties = reader.GetTableProperties();
      table.column = properties->column_family_name;
      table.column_id = properties->column_family_id;
      table.ingested =
          properties->user_collected_properties.contains("rocksdb.external_sst_file.version");
      status = ReadStatus(reader.VerifyChecksum());
    }
    table.intact = status.ok();
    if (!absl::IsDataLoss(status) && !IsDiskFault(status)) QS_RETURN_IF_ERROR(status);
  }
  std::ranges::sort(tables, {}, &TableFile::number);
  return tables;
}

size_t IntactBytes(std::string_view manifest) {
  for (size_t intact = 0;;) {
    const size_t room = kBlockBytes - intact % kBlockBytes;
    const size_t start = intact + (room < kHeaderBytes ? room : 0);
    if (start + kHeaderBytes > manifest.size()) return intact;
    uint64_t header = 0;
    for (size_t byte = 0; byte < 6; ++byte) {
      header |= uint64_t{static_cast<uint8_t>(manifest[start + byte])} << (8 * byte);
    }
    const size_t length = header >> 32;
    const std::string_view typed = manifest.substr(start + kHeaderBytes - 1, 1 + length);
    if (typed.size() <= length || MaskedCrc32c(typed) != static_cast<uint32_t>(header)) {
      return intact;
    }
    intact = start + kHeaderBytes + length;
  }
}

absl::Status ReplaceManifest(const std::string& dir, std::span<const TableFile> tables) {
  std::string file;
  uint32_t position = 0;
  for (const Column column : Layout::Full().columns()) {
    const std::string name = kColumnNames[static_cast<size_t>(column)];
    const uint32_t id = IdOf(name, position++, tables);
    std::string record = Varints(
        {kColumnFamily, id, kLogNumber, 0, kNextFileNumber, kBeyondAll, kLastSequence, kBeyondAll});
    if (id != 0) {
      PutVarint(record, kColumnFamilyAdd);
      PutBytes(record, name);
    }
    AppendRecord(file, record);

    for (const TableFile& table : tables) {
      if (table.column != name || table.column_id != id) continue;
      record = Varints({kColumnFamily, id, kNewFile, /*level=*/0, table.number, table.bytes});
      // Iterators look at neither the bounds of a table in level 0, nor its sequence numbers,
      // except that an ingested table's records take theirs from here.
      PutBytes(record, std::string(8, '\0'));
      PutBytes(record, std::string(kMaxKeyBytes + 16, '\xff') + std::string(8, '\0'));
      const uint64_t sequence = table.ingested ? 0 : table.number;
      record += Varints({sequence, sequence});
      AppendRecord(file, record);
    }
  }
  // The old files may be shared with the damaged directory, so they are unlinked, not overwritten.
  constexpr const char* kName = "MANIFEST-000000";
  rocksdb::Env* const env = rocksdb::Env::Default();
  for (const char* name : {kName, "CURRENT"})
    env->DeleteFile(dir + "/" + name).PermitUncheckedError();
  QS_RETURN_IF_ERROR(ToStatus(rocksdb::WriteStringToFile(env, file, dir + "/" + kName)));
  return ToStatus(rocksdb::WriteStringToFile(env, std::string(kName) + "\n", dir + "/CURRENT"));
}

}  // namespace qs::internal
