// The import command, with and without --sync.
#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "cli/commands.h"
#include "formats/csv.h"
#include "formats/json.h"
#include "qs/store.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

// Large enough to hide the cost of a sync, small enough that followers and memory keep up.
constexpr size_t kBatchBytes = size_t{4} << 20;
constexpr size_t kBatchOperations = 20'000;

// Cuts a stream of changes into batches.
class BatchWriter {
 public:
  explicit BatchWriter(Writer& writer) : writer_(writer) {}

  // Deletes the key if `value` is null. `line` is 0 if the change has none.
  absl::Status Add(std::string_view key, const std::string* value, uint64_t line = 0) {
    value != nullptr ? batch_.Put(key, *value) : batch_.Delete(key);
    pending_line_ = line;
    const bool full = batch_.size_bytes() - condition_bytes_ >= kBatchBytes ||
                      batch_.operations().size() >= kBatchOperations;
    return full ? Commit() : absl::OkStatus();
  }

  // Makes the next change depend on this key's index, which is 0 for an absent key.
  void Require(std::string_view key, Index index) {
    batch_.RequireIndex(key, index);
    condition_bytes_ += key.size();
  }

  absl::Status Commit() {
    if (batch_.operations().empty()) return absl::OkStatus();
    const absl::StatusOr<Index> index = writer_.Write(batch_);
    if (!index.ok()) {
      const absl::Status& error = index.status();
      in_doubt_ = !absl::IsFailedPrecondition(error) && !absl::IsInvalidArgument(error) &&
                  !absl::IsPermissionDenied(error) && !absl::IsUnauthenticated(error) &&
                  !absl::IsNotFound(error) && !absl::IsAborted(error);
      return error;
    }
    if (committed_ == 0) first_index_ = *index;
    last_index_ = *index;
    committed_ += batch_.operations().size();
    committed_line_ = pending_line_;
    batch_ = {};
    condition_bytes_ = 0;
    return absl::OkStatus();
  }

  // "3 records at index 7".
  std::string Committed(std::string_view noun) const {
    const std::string count = Counted(committed_, noun);
    if (committed_ == 0) return count;
    if (first_index_ == last_index_) return fmt::format("{} at index {}", count, last_index_);
    return fmt::format("{} at indexes {} to {}", count, first_index_, last_index_);
  }

  // Adds to an error how much was written before it.
  absl::Status Explain(const absl::Status& error, std::string_view noun) const {
    if (error.ok()) return error;
    std::string text = fmt::format("{}; committed {}", Message(error), Committed(noun));
    if (committed_line_ > 0) text += fmt::format(", through the one on line {}", committed_line_);
    if (in_doubt_) text += fmt::format(", and perhaps the next {}", batch_.operations().size());
    return {error.code(), text};
  }

 private:
  Writer& writer_;
  Batch batch_;
  size_t condition_bytes_ = 0;  // They do not count towards a full batch.
  uint64_t pending_line_ = 0;
  uint64_t committed_line_ = 0;
  uint64_t committed_ = 0;
  Index first_index_ = 0;
  Index last_index_ = 0;
  bool in_doubt_ = false;  // A write failed in a way that may have committed it.
};

absl::Status NothingWritten(const absl::Status& error) {
  if (error.ok()) return error;
  return {error.code(), Message(error) + "; nothing was written"};
}

absl::Status CheckRecord(const Record& record, const ImportArgs& args) {
  if (record.key.empty()) return Invalid("the key is empty");
  if (record.key.size() > kMaxKeyBytes) {
    return Invalid("the key has {} bytes; the limit is {}", record.key.size(), kMaxKeyBytes);
  }
  if (record.value.size() > kMaxValueBytes) {
    return Invalid("the value has {} bytes; the limit is {}", record.value.size(), kMaxValueBytes);
  }
  if (args.sync_prefix && !record.key.starts_with(*args.sync_prefix)) {
    return Invalid("the key {} is outside the prefix {}", Quote(record.key),
                   Quote(*args.sync_prefix));
  }
  return absl::OkStatus();
}

// The file, read once or twice.
class Source {
 public:
  Source(Input& input, const ImportArgs& args) : input_(input), args_(args) {}

  // Visits each record, once it is known to be writable.
  absl::Status Read(std::string_view label, const RecordVisitor& visit) {
    const bool again = std::exchange(started_, true);
    if (again) QS_RETURN_IF_ERROR(input_.Rewind());
    Progress progress(label, input_.size_bytes());
    const RecordVisitor checked = [&](const Record& record) {
      if (const absl::Status status = CheckRecord(record, args_); !status.ok()) {
        return input_.ErrorAt(record.line, Message(status));
      }
      progress.Advance(input_.bytes_read());
      return visit(record);
    };
    const std::string format = ChooseFormat(args_.format, args_.file);
    if (format == "jsonl") return ReadJsonLines(input_, args_.columns, checked);
    const TableLayout layout = {.delimiter = args_.delimiter,
                                .tsv = format == "tsv",
                                .header = !args_.no_header,
                                .quotes = !args_.no_quotes,
                                .strip_apostrophes = args_.strip_apostrophes,
                                .require_line_end = args_.sync_prefix.has_value()};
    return ReadTable(input_, layout, args_.columns, checked, [again](const std::string& note) {
      if (!again) Note(note);
    });
  }

  absl::Status CopyTo(BatchWriter& writer, std::string_view label) {
    QS_RETURN_IF_ERROR(Read(label, [&](const Record& record) {
      return writer.Add(record.key, &record.value, record.line);
    }));
    return writer.Commit();
  }

  bool can_read_twice() const { return input_.size_bytes().has_value(); }

 private:
  Input& input_;
  const ImportArgs& args_;
  bool started_ = false;
};

Outcome Load(const Target& target, const ImportArgs& args, Source& source) {
  if (source.can_read_twice() || args.dry_run) {
    uint64_t count = 0;
    QS_RETURN_IF_ERROR(NothingWritten(source.Read("checking", [&count](const Record&) {
      ++count;
      return absl::OkStatus();
    })));
    if (args.dry_run) {
      Note("would import " + Counted(count, "record"));
      return Exit::kSuccess;
    }
  }
  QS_ASSIGN_OR_RETURN(const Database database, OpenToWrite(target));
  BatchWriter writer(*database.writer);
  QS_RETURN_IF_ERROR(writer.Explain(source.CopyTo(writer, "importing"), "record"));
  Note("imported " + writer.Committed("record"));
  return Exit::kSuccess;
}

// Either side is null where it lacks the key.
using PairVisitor = std::function<absl::Status(const Item* held, const Item* wanted)>;

// Walks the keys of both sides in order. `current` is null for a database that does not exist.
absl::Status Merge(Snapshot* current, Reader& file, const ScanOptions& options,
                   const PairVisitor& visit) {
  std::unique_ptr<Scanner> held_scan;
  std::optional<Item> held;
  if (current != nullptr) {
    QS_ASSIGN_OR_RETURN(held_scan, current->Scan(options));
    QS_ASSIGN_OR_RETURN(held, held_scan->Next());
  }
  QS_ASSIGN_OR_RETURN(const auto wanted_scan, file.Scan(options));
  QS_ASSIGN_OR_RETURN(std::optional<Item> wanted, wanted_scan->Next());
  while (held || wanted) {
    QS_RETURN_IF_ERROR(CheckInterrupt());
    const int order = !held ? 1 : !wanted ? -1 : held->key.compare(wanted->key);
    QS_RETURN_IF_ERROR(visit(order <= 0 ? &*held : nullptr, order >= 0 ? &*wanted : nullptr));
    if (order <= 0) {
      QS_ASSIGN_OR_RETURN(held, held_scan->Next());
    }
    if (order >= 0) {
      QS_ASSIGN_OR_RETURN(wanted, wanted_scan->Next());
    }
  }
  return absl::OkStatus();
}

bool Differ(const Item* held, const Item* wanted) {
  return held == nullptr || wanted == nullptr || held->entry.value != wanted->entry.value;
}

struct Tally {
  uint64_t added = 0;
  uint64_t changed = 0;
  uint64_t deleted = 0;
  uint64_t unchanged = 0;

  uint64_t held() const { return changed + deleted + unchanged; }
  std::string ToString() const {
    return fmt::format("{} added, {} changed, {} deleted, {} unchanged", added, changed, deleted,
                       unchanged);
  }
};

// How many of the `held` keys one sync may delete. A file that was cut short looks like a wish to
// delete the rest.
absl::StatusOr<uint64_t> DeleteLimit(const std::string& max_delete, uint64_t held) {
  if (max_delete.empty()) return std::max(held / 10, std::min<uint64_t>(10, held / 2));
  if (!max_delete.ends_with('%')) return ParseCount(max_delete);
  QS_ASSIGN_OR_RETURN(const double share, ParseShare(max_delete));
  return static_cast<uint64_t>(share * static_cast<double>(held));
}

// `file` holds the file's records.
Outcome SyncFrom(Reader& file, const Target& target, const ImportArgs& args) {
  const absl::StatusOr<Database> database = args.dry_run ? OpenToRead(target) : OpenToWrite(target);
  std::unique_ptr<Snapshot> current;
  if (!args.dry_run || !absl::IsNotFound(database.status())) {
    QS_RETURN_IF_ERROR(database.status());
    QS_ASSIGN_OR_RETURN(current, database->reader->GetSnapshot(target.read_options()));
  }
  const ScanOptions range = {.prefix = *args.sync_prefix, .read = target.read_options()};

  Tally tally;
  Progress progress("comparing", std::nullopt);
  QS_RETURN_IF_ERROR(
      NothingWritten(Merge(current.get(), file, range, [&](const Item* held, const Item* wanted) {
        if (!args.dry_run) progress.Advance(0);
        if (!Differ(held, wanted)) {
          ++tally.unchanged;
          return absl::OkStatus();
        }
        const char mark = held == nullptr ? '+' : wanted == nullptr ? '-' : '~';
        ++(mark == '+' ? tally.added : mark == '-' ? tally.deleted : tally.changed);
        if (!args.dry_run) return absl::OkStatus();
        return Print(fmt::format("{}\t{}\n", mark, Escape((held != nullptr ? held : wanted)->key)));
      })));
  if (args.dry_run) Note("dry run: " + tally.ToString());
  QS_ASSIGN_OR_RETURN(const uint64_t limit, DeleteLimit(args.max_delete, tally.held()));
  if (tally.deleted > limit) {
    return NothingWritten(Invalid(
        "this would delete {} of the {} under {}, and the limit is {}; if the file is complete, "
        "add --max-delete {}",
        tally.deleted, Counted(tally.held(), "key"), Quote(range.prefix), limit, tally.deleted));
  }
  if (args.dry_run) return Exit::kSuccess;

  BatchWriter writer(*database->writer);
  if (tally.added + tally.changed + tally.deleted > 0) {
    Progress writing("writing", tally.held() + tally.added);
    uint64_t done = 0;
    absl::Status status =
        Merge(current.get(), file, range, [&](const Item* held, const Item* wanted) {
          writing.Advance(++done);
          if (!Differ(held, wanted)) return absl::OkStatus();
          const std::string& key = (held != nullptr ? held : wanted)->key;
          writer.Require(key, held != nullptr ? held->entry.index : 0);
          return writer.Add(key, wanted != nullptr ? &wanted->entry.value : nullptr);
        });
    if (status.ok()) status = writer.Commit();
    if (absl::IsAborted(status)) {
      status = Within("another writer changed a key during the sync, so run it again", status);
    }
    QS_RETURN_IF_ERROR(writer.Explain(status, "change"));
  }
  Note(fmt::format("{}; wrote {}", tally.ToString(), writer.Committed("change")));
  return Exit::kSuccess;
}

// The file may be larger than memory and in any order, so a scratch database sorts it.
Outcome Sync(const Target& target, const ImportArgs& args, Source& source) {
  QS_RETURN_IF_ERROR(Within("--max-delete", DeleteLimit(args.max_delete, 0).status()));
  std::error_code error;
  std::string scratch = std::filesystem::temp_directory_path(error) / "qs-sync-XXXXXX";
  if (error) return Invalid("TMPDIR: {}", error.message());
  if (mkdtemp(scratch.data()) == nullptr) return SystemError("cannot create " + scratch);
  const absl::Cleanup remove = [&] { std::filesystem::remove_all(scratch, error); };

  QS_ASSIGN_OR_RETURN(const auto file,
                      Store::Open({.dir = scratch,
                                   .retention = {.log_bytes = kBatchBytes},
                                   .compression = {.min_bytes = kMaxValueBytes + 1},
                                   .node = CommandNodeOptions()}));
  BatchWriter writer(*file);
  QS_RETURN_IF_ERROR(NothingWritten(source.CopyTo(writer, "reading")));
  return SyncFrom(*file, target, args);
}

}  // namespace

Outcome RunImport(const Target& target, const ImportArgs& args) {
#ifdef M_MMAP_THRESHOLD
  // Otherwise each thread's heap keeps the copies of large values that it has freed.
  mallopt(M_MMAP_THRESHOLD, 2 << 20);  // NOLINT(concurrency-mt-unsafe): no other thread exists yet.
#endif
  if (ChooseFormat(args.format, args.file) == "jsonl" &&
      (args.no_header || args.delimiter || args.no_quotes || args.strip_apostrophes)) {
    return Invalid(
        "--no-header, --delimiter, --no-quotes and --strip-apostrophes are for tables; add "
        "--format csv or tsv");
  }
  QS_ASSIGN_OR_RETURN(const auto input, Input::Open(args.file));
  Source source(*input, args);
  CatchInterrupts();
  return args.sync_prefix ? Sync(target, args, source) : Load(target, args, source);
}

}  // namespace qs::program
