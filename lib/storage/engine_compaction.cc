// Compactions that RocksDB never starts itself, because it goes only by the sizes of levels: of
// ranges that are full of tombstones, and of runs of tiny tables.
#include <algorithm>
#include <utility>

#include "lib/storage/tables.h"
#include "lib/util/coding.h"

namespace qs::internal {
namespace {

constexpr const char* kSamplesProperty = "qs.tombstones";
constexpr uint64_t kTombstonesPerSample = 256;

class TombstoneSampler final : public rocksdb::TablePropertiesCollector {
 public:
  rocksdb::Status AddUserKey(const rocksdb::Slice& key, const rocksdb::Slice& /*value*/,
                             rocksdb::EntryType type, rocksdb::SequenceNumber /*sequence*/,
                             uint64_t /*file_size*/) override {
    if (type == rocksdb::kEntryDelete && ++tombstones_ % kTombstonesPerSample == 0) {
      PutBytes(samples_, {key.data(), key.size()});
    }
    return {};
  }
  rocksdb::Status Finish(rocksdb::UserCollectedProperties* properties) override {
    if (!samples_.empty()) (*properties)[kSamplesProperty] = samples_;
    return {};
  }
  rocksdb::UserCollectedProperties GetReadableProperties() const override { return {}; }
  const char* Name() const override { return "qs"; }

 private:
  uint64_t tombstones_ = 0;
  std::string samples_;
};

class TombstoneSamplerFactory final : public rocksdb::TablePropertiesCollectorFactory {
 public:
  rocksdb::TablePropertiesCollector* CreateTablePropertiesCollector(Context /*context*/) override {
    return new TombstoneSampler;
  }
  const char* Name() const override { return "qs"; }
};

struct Table {
  std::string first;
  std::string last;
  uint64_t entries = 0;
  uint64_t tombstones = 0;  // Only those that no open snapshot keeps a compaction from dropping.
  std::vector<std::string_view> samples = {};

  uint64_t TombstonesWithin(const Table& range) const {
    if (range.first <= first && last <= range.last) return tombstones;
    return kTombstonesPerSample * (std::ranges::upper_bound(samples, range.last) -
                                   std::ranges::lower_bound(samples, range.first));
  }
};

// Rewriting this many entries costs about as much as one delete did.
constexpr uint64_t kEntriesPerTombstone = 32;

bool WorthCompacting(const Table& range, const std::vector<Table>& tables) {
  uint64_t entries = 0;
  uint64_t tombstones = 0;
  for (const Table& table : tables) {
    if (table.last < range.first || range.last < table.first) continue;
    entries += table.entries;
    tombstones += table.TombstonesWithin(range);
  }
  return tombstones > 0 && tombstones * kEntriesPerTombstone >= entries;
}

// The names of each run of neighbouring tables that is worth merging.
std::vector<std::vector<std::string>> SmallRuns(const rocksdb::LevelMetaData& level,
                                                uint64_t target_bytes) {
  constexpr size_t kShortestRun = 16;
  const uint64_t small_bytes = std::min(target_bytes / 4, uint64_t{4} << 20);
  std::vector<std::vector<std::string>> runs(1);
  uint64_t run_bytes = 0;
  for (const rocksdb::SstFileMetaData& table : level.files) {
    const bool joins = table.size < small_bytes && !table.being_compacted;
    if (joins) runs.back().push_back(table.relative_filename);
    if (!joins ||
        ((run_bytes += table.size) >= target_bytes && runs.back().size() >= kShortestRun)) {
      runs.emplace_back();
      run_bytes = 0;
    }
  }
  std::erase_if(runs, [](const auto& run) { return run.size() < kShortestRun; });
  return runs;
}

}  // namespace

std::shared_ptr<rocksdb::TablePropertiesCollectorFactory> NewTombstoneSampler() {
  return std::make_shared<TombstoneSamplerFactory>();
}

absl::Status Engine::MergeSmallTables() {
  rocksdb::CompactionOptions options;
  options.compression = rocksdb::kDisableCompressionOption;  // Means the column's own.
  for (size_t column = 0; column < kColumns; ++column) {
    rocksdb::ColumnFamilyHandle* const family = handles_[column];
    for (const rocksdb::LevelMetaData& level : LevelsOf(*db_, family)) {
      if (level.level == 0 || level.files.empty()) continue;
      for (const auto& run : SmallRuns(level, db_->GetOptions(family).target_file_size_base)) {
        QS_RETURN_IF_ERROR(Change([&] {
          const rocksdb::Status status = db_->CompactFiles(options, family, run, level.level);
          // Another compaction has taken one of the tables meanwhile.
          if (status.IsAborted() || status.IsInvalidArgument()) return absl::OkStatus();
          return health_.Note(static_cast<Column>(column), ToStatus(status));
        }));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status Engine::CompactDeletedRanges(Column column) {
  if (handle(column) == nullptr) return absl::OkStatus();
  rocksdb::TablePropertiesCollection properties;
  QS_RETURN_IF_ERROR(ToStatus(db_->GetPropertiesOfAllTables(handle(column), &properties)));
  const uint64_t oldest_snapshot = OldestSnapshot();
  std::vector<Table> tables;
  for (const rocksdb::SstFileMetaData& file : TablesOf(*db_, handle(column))) {
    const auto found = properties.find(PathOf(file));
    if (found == properties.end()) continue;  // It has only just been made.
    const rocksdb::TableProperties& known = *found->second;
    Table& table = tables.emplace_back(Table{file.smallestkey, file.largestkey, known.num_entries});
    if (oldest_snapshot != 0 && file.largest_seqno > oldest_snapshot) continue;
    table.tombstones = known.num_deletions;
    const auto samples = known.user_collected_properties.find(kSamplesProperty);
    if (samples == known.user_collected_properties.end()) continue;
    for (ByteReader reader(samples->second); !reader.empty();) {
      table.samples.push_back(reader.Bytes());
    }
  }
  if (std::ranges::count(tables, 0, &Table::tombstones) == std::ssize(tables)) {
    return absl::OkStatus();
  }

  // Ranges that overlap are compacted as one, so that no table is rewritten twice.
  std::ranges::sort(tables, {}, &Table::first);
  std::vector<std::pair<std::string, std::string>> ranges;
  for (const Table& table : tables) {
    if (!WorthCompacting(table, tables)) continue;
    if (ranges.empty() || ranges.back().second < table.first) ranges.emplace_back(table.first, "");
    ranges.back().second = std::max(ranges.back().second, table.last);
  }
  for (const auto& range : ranges) {
    const rocksdb::Slice first = range.first;
    const rocksdb::Slice last = range.second;
    QS_RETURN_IF_ERROR(CompactRange(column, &first, &last));
  }
  return absl::OkStatus();
}

uint64_t Engine::OldestSnapshot() const {
  return Property(Column::kData, rocksdb::DB::Properties::kOldestSnapshotSequence);
}

}  // namespace qs::internal
