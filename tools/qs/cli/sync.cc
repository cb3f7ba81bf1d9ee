#include "cli/sync.h"

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "cli/edit_writer.h"
#include "qs/store.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

// A write carries a time to live, which the root adds to its own clock. So an expiry that was
// imported differs a little from the file's.
constexpr absl::Duration kExpiryTolerance = absl::Seconds(5);

// One side of the comparison, at its current key.
struct Side {
  std::unique_ptr<Scanner> scanner;
  std::optional<Item> item;

  absl::Status Advance() {
    QS_ASSIGN_OR_RETURN(item, scanner->Next());
    return absl::OkStatus();
  }
};

bool Agree(const Side& held, const Side& wanted) {
  const absl::Time a = held.scanner->expires();
  const absl::Time b = wanted.scanner->expires();
  return held.item->entry.value == wanted.item->entry.value &&
         (a == b || absl::AbsDuration(a - b) <= kExpiryTolerance);
}

// Is called for each key of either side, with none if the key needs no edit.
using EditVisitor = std::function<absl::Status(std::optional<Edit>)>;

// Walks both sides in key order. `current` is null for a database that does not exist.
absl::Status Compare(Snapshot* current, Snapshot& file, const ScanOptions& range,
                     const EditVisitor& visit) {
  Side held;
  Side wanted;
  for (auto [side, snapshot] : {std::pair(&held, current), {&wanted, &file}}) {
    if (snapshot == nullptr) continue;
    QS_ASSIGN_OR_RETURN(side->scanner, snapshot->Scan(range));
    QS_RETURN_IF_ERROR(side->Advance());
  }
  while (held.item || wanted.item) {
    QS_RETURN_IF_ERROR(CheckInterrupt());
    const int order = !held.item ? 1 : !wanted.item ? -1 : held.item->key.compare(wanted.item->key);
    const Index seen = order <= 0 ? held.item->entry.index : 0;
    std::optional<Edit> edit;
    if (order < 0) {
      edit = {.key = std::move(held.item->key), .value = std::nullopt, .seen_index = seen};
    } else if (order > 0 || !Agree(held, wanted)) {
      edit = {.key = std::move(wanted.item->key),
              .value = std::move(wanted.item->entry.value),
              .expires = wanted.scanner->expires(),
              .seen_index = seen};
    }
    QS_RETURN_IF_ERROR(visit(std::move(edit)));
    if (order <= 0) QS_RETURN_IF_ERROR(held.Advance());
    if (order >= 0) QS_RETURN_IF_ERROR(wanted.Advance());
  }
  return absl::OkStatus();
}

struct Tally {
  uint64_t added = 0;
  uint64_t changed = 0;
  uint64_t deleted = 0;
  uint64_t unchanged = 0;
  uint64_t bytes = 0;  // Of the edits.

  uint64_t held() const { return changed + deleted + unchanged; }
  std::string ToString() const {
    return fmt::format("{} added, {} changed, {} deleted, {} unchanged", added, changed, deleted,
                       unchanged);
  }
};

// A dry run also lists the keys.
absl::StatusOr<Tally> Count(Snapshot* current, Snapshot& file, const ScanOptions& range,
                            bool dry_run) {
  Tally tally;
  Progress progress("comparing", std::nullopt);
  QS_RETURN_IF_ERROR(
      NothingWritten(Compare(current, file, range, [&](const std::optional<Edit>& edit) {
        if (!dry_run) progress.Advance(0);
        if (!edit) {
          ++tally.unchanged;
          return absl::OkStatus();
        }
        const char mark = !edit->value ? '-' : edit->seen_index == Index{0} ? '+' : '~';
        ++(mark == '+' ? tally.added : mark == '-' ? tally.deleted : tally.changed);
        tally.bytes += edit->size_bytes();
        return dry_run ? Print(fmt::format("{}\t{}\n", mark, Escape(edit->key))) : absl::OkStatus();
      })));
  return tally;
}

absl::Status CheckLimits(const Tally& tally, const ImportArgs& args) {
  QS_RETURN_IF_ERROR(
      args.max_delete.Check(tally.deleted, tally.held(), "under " + Quote(*args.sync_prefix)));
  if (args.allow_parts || tally.bytes <= kMaxBatchBytes) return absl::OkStatus();
  return Invalid(
      "the difference has {}, and one write holds {}; --allow-parts allows several, between which "
      "readers see a mixture",
      RoundedSize(tally.bytes), ExactSize(kMaxBatchBytes));
}

// `file` holds the file's records.
Outcome SyncFrom(Snapshot& file, const Target& target, const ImportArgs& args,
                 const std::string& remarks) {
  const absl::StatusOr<Database> database = args.dry_run ? OpenToRead(target) : OpenToWrite(target);
  std::unique_ptr<Snapshot> current;
  if (!args.dry_run || !absl::IsNotFound(database.status())) {
    QS_RETURN_IF_ERROR(database.status());
    QS_ASSIGN_OR_RETURN(current, database->reader->GetSnapshot(target.read_options()));
  }
  const ScanOptions range = {.prefix = *args.sync_prefix, .read = target.read_options()};
  QS_ASSIGN_OR_RETURN(const Tally tally, Count(current.get(), file, range, args.dry_run));
  if (args.dry_run) Note("dry run: " + tally.ToString() + remarks);
  QS_RETURN_IF_ERROR(NothingWritten(CheckLimits(tally, args)));
  if (args.dry_run) return Exit::kSuccess;

  EditWriter writer(*database->writer, target.NewBatch(*database),
                    args.allow_parts ? PartsFor(tally.bytes) : Parts::kNever,
                    Batch::PrefixCondition{range.prefix, current->index()});
  if (tally.added + tally.changed + tally.deleted > 0) {
    Progress progress("writing", tally.held() + tally.added);
    uint64_t done = 0;
    absl::Status status = Compare(current.get(), file, range, [&](std::optional<Edit> edit) {
      progress.Advance(++done);
      return edit ? writer.Add(*std::move(edit)) : absl::OkStatus();
    });
    if (status.ok()) status = writer.Finish();
    if (absl::IsAborted(status)) {
      status = Within("another writer changed a key during the sync, so run it again", status);
    }
    QS_RETURN_IF_ERROR(writer.Explain(status, "change"));
  }
  Note(fmt::format("{}; wrote {}{}", tally.ToString(), writer.Committed("change"), remarks));
  return Exit::kSuccess;
}

}  // namespace

// The file may be larger than memory and in any order, so a scratch database sorts it.
Outcome Sync(const Target& target, const ImportArgs& args, ImportSource& source) {
  std::error_code error;
  std::string scratch = std::filesystem::temp_directory_path(error) / "qs-sync-XXXXXX";
  if (error) return Invalid("TMPDIR: {}", error.message());
  if (mkdtemp(scratch.data()) == nullptr) return SystemError("cannot create " + scratch);
  const absl::Cleanup remove = [&] { std::filesystem::remove_all(scratch, error); };

  QS_ASSIGN_OR_RETURN(const auto sorted,
                      Store::Open({.dir = scratch,
                                   .retention = {.log_bytes = kPartBytes},
                                   .compression = {.min_bytes = kMaxValueBytes + 1},
                                   .node = CommandNodeOptions()}));
  EditWriter writer(*sorted, Batch(), Parts::kAlways);
  QS_RETURN_IF_ERROR(NothingWritten(source.CopyTo(writer, "reading")));
  // Keys expire in the scratch database too, and both comparisons must see the same ones.
  QS_ASSIGN_OR_RETURN(const auto file, sorted->GetSnapshot());
  return SyncFrom(*file, target, args, source.remarks());
}

}  // namespace qs::program
