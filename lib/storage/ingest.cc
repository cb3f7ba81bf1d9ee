#include "lib/storage/ingest.h"

#include <rocksdb/db.h>
#include <rocksdb/file_system.h>
#include <rocksdb/sst_file_reader.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "lib/storage/engine.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// What has been read of the table that this thread is ingesting.
struct Ingest {
  const std::string& path;
  std::vector<std::pair<uint64_t, std::string>> reads = {};  // Each at its offset.
};
thread_local Ingest* current_ingest = nullptr;

// Reads each range of a file from the disk only once.
class RememberedFile final : public rocksdb::FSRandomAccessFileOwnerWrapper {
 public:
  RememberedFile(std::unique_ptr<FSRandomAccessFile> file, Ingest& ingest)
      : FSRandomAccessFileOwnerWrapper(std::move(file)), ingest_(ingest) {}

  rocksdb::IOStatus Read(uint64_t offset, size_t size, const rocksdb::IOOptions& io,
                         rocksdb::Slice* result, char* scratch,
                         rocksdb::IODebugContext* debug) const override {
    for (const auto& [start, bytes] : ingest_.reads) {
      if (offset < start || offset + size > start + bytes.size()) continue;
      *result = {scratch, bytes.copy(scratch, size, offset - start)};
      return rocksdb::IOStatus::OK();
    }
    rocksdb::IOStatus status = target()->Read(offset, size, io, result, scratch, debug);
    if (status.ok()) ingest_.reads.emplace_back(offset, result->ToString());
    return status;
  }

 private:
  Ingest& ingest_;
};

absl::Status ReadBothEnds(const rocksdb::Options& options, const std::string& path) {
  rocksdb::SstFileReader reader(options);
  QS_RETURN_IF_ERROR(ToStatus(reader.Open(path)));
  rocksdb::ReadOptions read;
  read.fill_cache = false;
  const std::unique_ptr<rocksdb::Iterator> it(reader.NewIterator(read));
  it->SeekToFirst();
  if (it->Valid()) it->SeekToLast();
  QS_RETURN_IF_ERROR(ToStatus(it->status()));
  return it->Valid() ? absl::OkStatus() : absl::DataLossError("a new table has lost its keys");
}

}  // namespace

absl::Status IngestTable(rocksdb::DB& db, rocksdb::ColumnFamilyHandle& column,
                         const std::string& path) {
  Ingest ingest{path};
  current_ingest = &ingest;
  const absl::Cleanup end = [] { current_ingest = nullptr; };
  QS_RETURN_IF_ERROR(ReadBothEnds(db.GetOptions(&column), path));
  rocksdb::IngestExternalFileOptions options;
  options.move_files = true;
  options.write_global_seqno = false;
  return ToStatus(db.IngestExternalFile(&column, {path}, options));
}

void RememberReadsIfIngesting(const std::string& path,
                              std::unique_ptr<rocksdb::FSRandomAccessFile>& file) {
  if (current_ingest == nullptr || path != current_ingest->path) return;
  file = std::make_unique<RememberedFile>(std::move(file), *current_ingest);
}

}  // namespace qs::internal
