#include "lib/storage/table_properties.h"

#include <rocksdb/file_system.h>

#include <optional>
#include <string>
#include <string_view>

#include "lib/util/coding.h"
#include "lib/util/hash.h"

namespace qs::internal {
namespace {

using rocksdb::IOStatus;

// This is version 5 of RocksDB's table format with XXH3, the only one that qs has ever written.
constexpr size_t kFooterBytes = 53;
constexpr char kXxh3 = 4;
constexpr std::string_view kVersionAndMagic("\x05\0\0\0\xf7\xcf\xf4\x85\xb7\x41\xe2\x88", 12);
constexpr std::string_view kPropertiesKey = "rocksdb.properties";
constexpr size_t kTrailerBytes = 5;  // A block's kind of compression, and its checksum.

struct Extent {
  uint64_t offset;
  uint64_t bytes;
};

// The block that `handle` starts with, and its trailer, if they end by `end`.
std::optional<Extent> BlockAt(std::string_view handle, uint64_t end) {
  ByteReader reader(handle);
  const uint64_t offset = reader.Varint();
  const uint64_t bytes = reader.Varint();
  if (!reader.ok() || bytes > end || offset > end || bytes + kTrailerBytes > end - offset) {
    return std::nullopt;
  }
  return Extent{offset, bytes + kTrailerBytes};
}

IOStatus Read(const rocksdb::FSRandomAccessFile& table, Extent extent, std::string& out) {
  out.resize(extent.bytes);
  rocksdb::Slice result;
  IOStatus status = table.Read(extent.offset, extent.bytes, {}, &result, out.data(), nullptr);
  if (status.ok()) out.assign(result.data(), result.size());  // It may lie elsewhere, or be short.
  return status;
}

// Properties are never compressed, so the trailer has a zero and then a little-endian checksum.
bool MatchesTrailer(std::string_view block) {
  if (block.size() < kTrailerBytes) return false;
  const uint32_t checksum = Checksum(block.substr(0, block.size() - kTrailerBytes));
  std::string trailer(1, '\0');
  for (int shift = 0; shift < 32; shift += 8) trailer += static_cast<char>(checksum >> shift);
  return block.ends_with(trailer);
}

IOStatus VerifyProperties(rocksdb::FileSystem& files, const std::string& path,
                          const rocksdb::FSRandomAccessFile& table) {
  uint64_t size = 0;
  IOStatus status = files.GetFileSize(path, {}, &size, nullptr);
  if (!status.ok() || size < kFooterBytes) return status;  // RocksDB refuses a shorter one.

  std::string footer;
  status = Read(table, {size - kFooterBytes, kFooterBytes}, footer);
  if (!status.ok()) return status;
  // RocksDB goes by the size in the MANIFEST, and would find the footer of a file that has grown.
  if (!footer.starts_with(kXxh3) || !footer.ends_with(kVersionAndMagic)) {
    return IOStatus::Corruption("there is no table's footer at the end of " + path);
  }
  const std::optional<Extent> meta_index = BlockAt(std::string_view(footer).substr(1), size);
  // The footer has no checksum, and RocksDB would allocate whatever size it gives.
  if (!meta_index) return IOStatus::Corruption("the footer points beyond the end of " + path);

  // This index shares no prefixes between its keys, and each is followed by its block's handle.
  std::string names;
  status = Read(table, *meta_index, names);
  const size_t key = names.find(kPropertiesKey);
  if (!status.ok() || key == std::string::npos) return status;
  const std::optional<Extent> properties =
      BlockAt(std::string_view(names).substr(key + kPropertiesKey.size()), meta_index->offset);
  if (!properties) return status;

  std::string block;
  status = Read(table, *properties, block);
  if (!status.ok() || MatchesTrailer(block)) return status;
  return IOStatus::Corruption("block checksum mismatch in the properties of " + path);
}

class VerifiedProperties final : public rocksdb::FileSystemWrapper {
 public:
  using FileSystemWrapper::FileSystemWrapper;
  const char* Name() const override { return "qs-properties"; }

  IOStatus NewRandomAccessFile(const std::string& path, const rocksdb::FileOptions& options,
                               std::unique_ptr<rocksdb::FSRandomAccessFile>* file,
                               rocksdb::IODebugContext* debug) override {
    const IOStatus status = target()->NewRandomAccessFile(path, options, file, debug);
    const bool table = path.ends_with(".sst") || path.ends_with(".load");
    return status.ok() && table ? VerifyProperties(*target(), path, **file) : status;
  }
};

}  // namespace

std::shared_ptr<rocksdb::FileSystem> WithVerifiedProperties(
    const std::shared_ptr<rocksdb::FileSystem>& real) {
  return std::make_shared<VerifiedProperties>(real);
}

}  // namespace qs::internal
