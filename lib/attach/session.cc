#include "lib/attach/session.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>

#include "lib/attach/clock.h"
#include "lib/attach/errors.h"
#include "lib/memory/mapping.h"

namespace qs::internal::attach {
namespace {

// A region starts with the read samples, and the tables follow at this offset.
constexpr size_t kTablesOffset = kHugePageBytes;
constexpr size_t kMostBytes = size_t{1} << 46;

// 0 unless the file can never shrink, which would make a read of its mapping crash.
size_t SealedSize(int file) {
  const int seals = fcntl(file, F_GET_SEALS);
  struct stat status {};
  return seals >= 0 && (seals & F_SEAL_SHRINK) != 0 && fstat(file, &status) == 0 ? status.st_size
                                                                                 : 0;
}

bool FitsIn(size_t bytes, size_t offset, const hot::Geometry& geometry) {
  const size_t sizes = offset | geometry.first_shard | geometry.shard_bytes | geometry.ring_bytes |
                       geometry.index_bytes;
  return sizes < kMostBytes && sizes % kLineBytes == 0 && std::has_single_bit(geometry.shards) &&
         geometry.shards <= hot::kMostShards &&
         geometry.first_shard >= geometry.shards * sizeof(uint64_t) && geometry.index_bytes > 0 &&
         geometry.ring_bytes + 2 * geometry.index_bytes < geometry.shard_bytes &&
         offset + geometry.first_shard + geometry.shards * geometry.shard_bytes <= bytes;
}

// Lets go of a node's memory.
void Blank(const Region& region) {
  if (region.start == nullptr) return;
  MapZeros(region.start, kTablesOffset, PROT_READ | PROT_WRITE);
  MapZeros(region.start + kTablesOffset, region.bytes - kTablesOffset, PROT_READ);
}

}  // namespace

int64_t Session::AgeAt(int64_t time, int64_t fresh_at) const {
  if (fresh_at < -kCenturies || fresh_at > kCenturies) return kNoLimit;
  return std::max<int64_t>(time - (fresh_at + clock_shift), 0);
}

int Session::Map(const Welcome& welcome) {
  if (previous != nullptr) region = previous->region;
  Blank(region);
  const auto [tables_file, samples_file] = welcome.files;
  if (welcome.greeting.layout != kSharedLayout || samples_file < 0) return QS_OK;
  const size_t bytes = SealedSize(tables_file);
  if (bytes == 0 || bytes % kHugePageBytes != 0 || SealedSize(samples_file) < sizeof(ReadSamples)) {
    return Fail(QS_DAMAGED, "the node's memory is not sealed, or has the wrong size");
  }
  if (region.bytes < kTablesOffset + bytes) {
    char* const start = MapAlignedZeros(kTablesOffset + bytes, PROT_READ);
    if (start == nullptr) return QS_OK;  // As under a limit on address space.
    region = {start, kTablesOffset + bytes};
  }
  char* const tables = region.start + kTablesOffset;
  if (!MapFileOver(region.start, sizeof(ReadSamples), PROT_READ | PROT_WRITE, samples_file) ||
      !MapFileOver(tables, bytes, PROT_READ, tables_file)) {
    Blank(region);
    return QS_OK;
  }

  const auto* const shared = reinterpret_cast<const SharedHeader*>(tables);
  // These are copied, so that what is used is what was checked.
  const size_t offset = shared->table_offset;
  const hot::Geometry geometry = shared->geometry;
  if (!FitsIn(bytes, offset, geometry)) {
    Blank(region);
    return Fail(QS_DAMAGED, "the node's memory is damaged: its hot table does not fit in it");
  }
  static_assert(offsetof(SharedHeader, filter) == 0);
  header = shared;
  filter = FilterLookup<Bounds::kChecked>(shared->filter, bytes);
  table = {tables + offset, geometry};
  samples = reinterpret_cast<ReadSamples*>(region.start);
  return QS_OK;
}

void Session::Unmap() const {
  if (region.start == nullptr) return;
  if (previous == nullptr || previous->region.start != region.start) {
    munmap(region.start, region.bytes);
  }
}

}  // namespace qs::internal::attach
