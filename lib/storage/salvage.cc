#include "lib/storage/salvage.h"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <utility>

#include "lib/storage/expiry_index.h"
#include "lib/storage/generation_step.h"
#include "lib/storage/log_entry.h"
#include "lib/storage/manifest.h"
#include "lib/util/hash.h"
#include "lib/util/runtime.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

using KeyRange = RepairReport::KeyRange;
using Visit = absl::FunctionRef<absl::Status(std::string_view key, std::string_view value)>;

// The least key after `bad` at which reading can go on, or none. A seek fails for as long as its
// target lies in a damaged block, so the end of that block is found by bisection, byte by byte.
std::optional<std::string> PastDamage(const Engine& engine, Column column, const std::string& bad) {
  const std::string highest(16, '\xff');
  const auto readable = [&](const std::string& target) {
    if (target <= bad) return false;
    // An iterator that has failed cannot be relied on to fail again.
    Engine::Iterator it = engine.NewIterator(column, nullptr, /*bulk=*/true);
    it.Seek(target);
    return it.status().ok();
  };
  std::string key = bad;
  while (!readable(key + highest)) {
    if (key.empty()) return std::nullopt;
    key.pop_back();
  }
  while (!readable(key)) {
    if (key.size() > kMaxKeyBytes + highest.size()) return key + highest;
    key.push_back('\0');
    int low = 0;
    for (int high = UINT8_MAX; low < high;) {
      const int middle = (low + high) / 2;
      key.back() = static_cast<char>(middle);
      if (readable(key + highest)) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    key.back() = static_cast<char>(low);
  }
  return key;
}

// Visits all that can be read of a range of the column, and returns the parts that could not.
absl::StatusOr<std::vector<KeyRange>> VisitReadable(const Engine& engine, Column column,
                                                    const KeyRange& range, Visit visit) {
  std::vector<KeyRange> gaps;
  for (std::optional<std::string> from = range.begin; from;) {
    Engine::Iterator it = engine.NewIterator(column, nullptr, /*bulk=*/true, range.end);
    for (it.Seek(*from); it.valid(); it.Next()) {
      QS_RETURN_IF_ERROR(visit(it.key(), it.value()));
      from->assign(it.key()).push_back('\0');
    }
    const absl::Status status = it.status();
    if (status.ok()) break;
    if (!absl::IsDataLoss(status) && !IsDiskFault(status)) return status;
    const std::string bad = *from;
    from = PastDamage(engine, column, bad);
    gaps.push_back({bad, from.value_or(range.end)});
  }
  return gaps;
}

template <typename T>
std::optional<T> FindMeta(const Engine& engine, std::string_view key) {
  Engine::Iterator it = engine.NewIterator(Column::kMeta, nullptr, /*bulk=*/true);
  it.Seek(key);
  if (!it.valid() || it.key() != key) return std::nullopt;
  absl::StatusOr<T> record = T::Decode(it.value());
  return record.ok() ? std::optional(*std::move(record)) : std::nullopt;
}

class Salvager {
 public:
  Salvager(std::shared_ptr<Directory> directory, EngineOptions options)
      : directory_(std::move(directory)), options_(std::move(options)) {}
  ~Salvager() { directory_->RemoveData(scratch_); }

  absl::StatusOr<RepairReport> Run(uint64_t min_generation) {
    QS_ASSIGN_OR_RETURN(const Directory::Newest damaged, directory_->FindNewestData());
    if (damaged.number == 0) {
      return absl::DataLossError(fmt::format("{} has no data left", Quote(directory_->path())));
    }
    reached_ = damaged.reached_position;
    scratch_ = directory_->NewDataNumber();
    QS_RETURN_IF_ERROR(directory_->LinkData(damaged.number, scratch_));
    QS_ASSIGN_OR_RETURN(tables_, SurveyTables(directory_->DataPath(scratch_)));
    QS_ASSIGN_OR_RETURN(const SyncedState synced, directory_->Synced(damaged.number));
    NoteLostTables(synced);

    QS_ASSIGN_OR_RETURN(saved_, Database::Create(directory_, options_));
    writes_.emplace(saved_->engine());
    QS_RETURN_IF_ERROR(CopyData());
    QS_RETURN_IF_ERROR(CopyLog(/*writes_whole=*/IsAsSynced(synced, ".log")));
    QS_RETURN_IF_ERROR(Finish(min_generation));

    const std::string aside = fmt::format("{}/damaged.{}", directory_->path(), damaged.number);
    std::error_code error;
    std::filesystem::rename(directory_->DataPath(damaged.number), aside, error);
    if (!error) report_.set_aside = aside;
    return report_;
  }

 private:
  bool IsAsSynced(SyncedState synced, std::string_view kind) const {
    if (synced.files.empty()) return false;
    std::erase_if(synced.files,
                  [&](const auto& file) { return file.first.find(kind) == std::string::npos; });
    return directory_->CheckSynced(scratch_, synced).ok();
  }

  // Marks the key ranges of missing or unreadable tables as doubtful. Only an intact MANIFEST knows
  // those ranges; without one, an unreadable table puts all keys in doubt.
  void NoteLostTables(const SyncedState& synced) {
    const auto source = Database::OpenUnchecked(directory_, scratch_, options_);
    if (!source.ok() || !(synced.files.empty() || IsAsSynced(synced, "MANIFEST"))) {
      if (std::ranges::count(tables_, "", &TableFile::column) > 0) doubtful_.push_back({});
      return;
    }
    for (const Engine::TableSpan& span : (*source)->engine().Tables(Column::kData)) {
      const auto table = std::ranges::find(tables_, span.number, &TableFile::number);
      if (table != tables_.end() && !table->column.empty() && table->bytes == span.bytes) continue;
      doubtful_.push_back({span.first, span.last + '\0'});
      if (table != tables_.end()) tables_.erase(table);  // It may be another table's copy.
    }
  }

  absl::StatusOr<std::shared_ptr<Database>> Open(bool intact_only) const {
    std::vector<TableFile> tables = tables_;
    if (intact_only) std::erase_if(tables, [](const TableFile& table) { return !table.intact; });
    QS_RETURN_IF_ERROR(ReplaceManifest(directory_->DataPath(scratch_), tables));
    return Database::OpenUnchecked(directory_, scratch_, options_);
  }

  absl::Status Save(std::string_view key, const std::optional<Record>& record) {
    if (record && !record->bytes) {
      return absl::FailedPreconditionError(
          fmt::format("{} belongs to a proxy, which mends itself", Quote(directory_->path())));
    }
    if (record) {
      reached_.index = std::max(reached_.index, record->id.index);
      writes_->Put(Column::kData, key, record->Encode());
    } else {
      writes_->Delete(Column::kData, key);
    }
    return writes_->size_bytes() < (1 << 20) ? absl::OkStatus() : Flush();
  }

  absl::Status Flush() {
    QS_RETURN_IF_ERROR(saved_->WriteUnsynced(*writes_));
    writes_.emplace(saved_->engine());
    return absl::OkStatus();
  }

  // Copies every readable record. For ranges that a damaged table hides, a second pass over only
  // the intact tables saves the older values that those may have.
  absl::Status CopyData() {
    const auto save = [this](std::string_view key, std::string_view value) {
      const absl::StatusOr<Record> record = Record::Decode(value);
      if (record.ok() && (!record->bytes || record->id.Matches(*record->bytes))) {
        return Save(key, *record);
      }
      doubtful_.push_back({std::string(key), std::string(key) + '\0'});
      return absl::OkStatus();
    };
    QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> source, Open(/*intact_only=*/false));
    QS_ASSIGN_OR_RETURN(const auto gaps, VisitReadable(source->engine(), Column::kData, {}, save));
    if (gaps.empty()) return absl::OkStatus();
    QS_ASSIGN_OR_RETURN(source, Open(/*intact_only=*/true));
    for (const KeyRange& gap : gaps) {
      doubtful_.push_back(gap);
      QS_RETURN_IF_ERROR(VisitReadable(source->engine(), Column::kData, gap, save).status());
    }
    return absl::OkStatus();
  }

  // Gaps in the log show which writes a damaged write-ahead log has lost. Replaying the entries
  // after the last gap restores the doubtful keys that they changed.
  absl::Status CopyLog(bool writes_whole) {
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> source, Open(/*intact_only=*/false));
    const Engine& engine = source->engine();
    if (const auto lineage = FindMeta<Lineage>(engine, kLineageKey); lineage && lineage->database) {
      reached_.database = lineage->database;
      reached_.generation = std::max(reached_.generation, lineage->generation());
    }
    if (const std::optional<Head> head = FindMeta<Head>(engine, Head::kKey)) {
      if (head->index >= reached_.index) report_.expected_keys = head->keys;
      reached_.index = std::max(reached_.index, head->index);
    }

    Index next =
        FindMeta<Watermarks>(engine, Watermarks::kKey).value_or(Watermarks()).log_trimmed + 1;
    Index unbroken_from = next;
    const auto reach = [&](Index index) {
      if (index > next && !writes_whole) report_.lost_writes.push_back({next, index - 1});
      if (index > next) unbroken_from = index;
      next = index + 1;
    };
    const auto note = [&](std::string_view key, std::string_view /*entry*/) {
      reach(TrailingIndex(key));
      return absl::OkStatus();
    };
    QS_RETURN_IF_ERROR(VisitReadable(engine, Column::kLog, {LogKey(next), ""}, note).status());
    reached_.index = std::max(reached_.index, next - 1);
    reach(reached_.index + 1);
    if (doubtful_.empty()) return absl::OkStatus();

    const auto replay = [this](std::string_view /*key*/, std::string_view encoded) -> absl::Status {
      QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
      for (const Mutation& mutation : entry.mutations) {
        QS_RETURN_IF_ERROR(Save(mutation.key, mutation.record));
      }
      return absl::OkStatus();
    };
    if (unbroken_from == 1) doubtful_.clear();
    return VisitReadable(engine, Column::kLog, {LogKey(unbroken_from), ""}, replay).status();
  }

  absl::Status Finish(uint64_t min_generation) {
    QS_RETURN_IF_ERROR(Flush());
    {
      Engine::Iterator it = saved_->engine().NewIterator(Column::kData, nullptr, /*bulk=*/true);
      for (it.Seek(""); it.valid(); it.Next()) ++report_.keys;
      QS_RETURN_IF_ERROR(it.status());
    }
    QS_RETURN_IF_ERROR(BuildExpiryIndex(*saved_));
    QS_RETURN_IF_ERROR(CheckGenerationStep(reached_.generation, min_generation));
    report_.doubtful_keys = doubtful_;
    report_.index = reached_.index;
    report_.generation = std::max({reached_.generation + 1, min_generation, uint64_t{2}});

    // The new epoch starts at the first write, so that every follower has diverged and resyncs.
    const uint64_t database =
        reached_.database != 0 ? reached_.database : options_.runtime->RandomId();
    QS_RETURN_IF_ERROR(
        saved_->SetLineage({database, {{options_.runtime->RandomId(), 1, report_.generation}}}));
    QS_RETURN_IF_ERROR(saved_->RaiseWatermarks({report_.index, report_.index}));
    QS_RETURN_IF_ERROR(saved_->Write(
        *writes_, {report_.index, options_.runtime->RandomId(), report_.keys, 0, true}));
    QS_RETURN_IF_ERROR(saved_->Flush());
    return saved_->MakeCurrentAsRoot();
  }

  const std::shared_ptr<Directory> directory_;
  const EngineOptions options_;
  // A data directory with hard links to the damaged files, and its own MANIFESTs.
  uint64_t scratch_ = 0;
  std::vector<TableFile> tables_;
  ReachedPosition reached_;  // The furthest position that any surviving file shows.
  std::vector<KeyRange> doubtful_;
  std::shared_ptr<Database> saved_;
  std::optional<Engine::WriteSet> writes_;
  RepairReport report_;
};

}  // namespace

absl::StatusOr<RepairReport> Salvage(const std::shared_ptr<Directory>& directory,
                                     const EngineOptions& options, uint64_t min_generation) {
  return Salvager(directory, options).Run(min_generation);
}

}  // namespace qs::internal
