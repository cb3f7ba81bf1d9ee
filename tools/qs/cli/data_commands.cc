// The commands that read and write keys, one at a time or by prefix.
#include <unistd.h>

#include <utility>
#include <vector>

#include "cli/commands.h"
#include "cli/steps.h"
#include "formats/json.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

// Checked before a database is opened, so that a refused write creates none.
absl::Status FinishBatch(Batch& batch, const WriteArgs& args) {
  if (args.if_index) batch.RequireIndex(args.key, *args.if_index);
  return batch.Validate();
}

std::string ItemLine(const Item& item, bool key_only, bool json) {
  if (json) return ItemJson(item, key_only).ToLine();
  return Escape(item.key) + (key_only ? "" : "\t" + Escape(item.entry.value)) + "\n";
}

// Counts the keys under the prefix as of one index, and makes `batch` depend on that count. A dry
// run also lists them.
absl::StatusOr<uint64_t> CountPrefix(Reader& reader, const Target& target, const WriteArgs& args,
                                     Batch& batch) {
  QS_ASSIGN_OR_RETURN(
      const auto scanner,
      reader.Scan({.prefix = args.key, .keys_only = true, .read = target.read_options()}));
  uint64_t count = 0;
  QS_RETURN_IF_ERROR(ForEach(*scanner, [&](const Item& item) {
    ++count;
    return args.dry_run ? Print(fmt::format("-\t{}\n", Escape(item.key))) : absl::OkStatus();
  }));
  // With no limit the count decides nothing, and a busy prefix would never be unchanged.
  if (!args.max_delete.allows_all()) batch.RequireUnchanged(args.key, scanner->index());
  return count;
}

Outcome DeletePrefix(const Target& target, const WriteArgs& args) {
  QS_RETURN_IF_ERROR(CheckExists(target));
  QS_ASSIGN_OR_RETURN(const Database database,
                      args.dry_run ? OpenToRead(target) : OpenToWrite(target));
  Batch batch = target.NewBatch(database);
  QS_ASSIGN_OR_RETURN(const uint64_t count, CountPrefix(*database.reader, target, args, batch));
  if (count == 0) {
    Note(fmt::format("qs: no key starts with {}", Quote(args.key)));
    return Exit::kAbsentOrDifferent;
  }
  QS_ASSIGN_OR_RETURN(const NodeStats stats, database.reader->Stats());
  QS_RETURN_IF_ERROR(args.max_delete.Check(count, stats.keys, "in the database"));
  if (!args.dry_run) {
    const absl::Status status = PrintIndex(database.writer->Write(batch.DeletePrefix(args.key)));
    if (absl::IsAborted(status))
      return Within("another writer changed the prefix, so run it again", status);
    QS_RETURN_IF_ERROR(status);
  }
  Note(fmt::format("{} {}", args.dry_run ? "would delete" : "deleted", Counted(count, "key")));
  return Exit::kSuccess;
}

}  // namespace

Outcome RunPut(const Target& target, const WriteArgs& args) {
  std::string value = args.value;
  if (value == "-") {
    QS_ASSIGN_OR_RETURN(const auto input, Input::Open("-"));
    QS_ASSIGN_OR_RETURN(value, input->ReadAll(kMaxValueBytes));
  }
  if (args.ttl == absl::ZeroDuration()) return Invalid("--ttl must be more than zero");
  Batch batch = Batch().SetMessage(target.message);
  QS_RETURN_IF_ERROR(FinishBatch(batch.Put(args.key, value, args.ttl), args));
  if (args.if_index.value_or(0) > 0) QS_RETURN_IF_ERROR(CheckExists(target));
  QS_ASSIGN_OR_RETURN(const Database database, OpenToWrite(target));
  const bool expires = args.ttl != absl::InfiniteDuration();
  batch.SetAuthor(target.Author(database, expires));
  QS_RETURN_IF_ERROR(PrintIndex(database.writer->Write(batch)));
  if (expires && target.server.empty()) {
    Note(
        "the key is deleted on time only while a root is running; otherwise the next write does "
        "it");
  }
  return Exit::kSuccess;
}

Outcome RunDel(const Target& target, const WriteArgs& args) {
  if (args.prefix) return DeletePrefix(target, args);
  Batch batch = Batch().SetMessage(target.message);
  QS_RETURN_IF_ERROR(FinishBatch(batch.Delete(args.key), args));
  QS_RETURN_IF_ERROR(CheckExists(target));
  QS_ASSIGN_OR_RETURN(const Database database, OpenToWrite(target));
  batch.SetAuthor(target.Author(database));
  // The read only chooses the exit code, so a token that may not read can still delete.
  const StoredResult before = database.reader->GetStored(args.key, target.read_options());
  QS_RETURN_IF_ERROR(PrintIndex(database.writer->Write(batch)));
  return before.ok() && !*before ? NoteAbsent(args.key) : Exit::kSuccess;
}

Outcome RunGet(const Target& target, const GetArgs& args) {
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  Reader& reader = *database.reader;
  if (args.wait_for) QS_RETURN_IF_ERROR(reader.WaitFor(*args.wait_for, target.timeout));
  const ReadOptions options = {.timeout = target.timeout, .max_age = args.max_age};
  std::optional<Index> at;
  if (args.at) {
    QS_ASSIGN_OR_RETURN(at, LastIndexUpTo(reader, *args.at));
  }
  QS_ASSIGN_OR_RETURN(const std::optional<Entry> entry,
                      at ? reader.GetAt(args.key, *at) : reader.Get(args.key, options));
  if (!entry) return NoteAbsent(args.key);
  QS_RETURN_IF_ERROR(Print(entry->value));
  // Keeps the prompt off the value's last line.
  if (isatty(STDOUT_FILENO) && !entry->value.ends_with('\n')) QS_RETURN_IF_ERROR(Print("\n"));
  return Exit::kSuccess;
}

Outcome RunFirst(const Target& target, const FirstArgs& args) {
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  const std::vector<std::string_view> keys(args.keys.begin(), args.keys.end());
  const ReadOptions options = {.timeout = target.timeout, .max_age = args.max_age};
  std::string value;
  QS_ASSIGN_OR_RETURN(const std::optional<Match> match,
                      database.reader->GetFirst(keys, value, options));
  if (!match) {
    Note("qs: every key is absent");
    return Exit::kAbsentOrDifferent;
  }
  const Item item = {args.keys[match->position], {std::move(value), match->index}};
  QS_RETURN_IF_ERROR(Print(ItemLine(item, /*key_only=*/false, args.json)));
  return Exit::kSuccess;
}

Outcome RunScan(const Target& target, const ScanArgs& args) {
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  ScanOptions options = args.range;
  options.read = target.read_options();
  QS_ASSIGN_OR_RETURN(const auto scanner, database.reader->Scan(options));
  QS_RETURN_IF_ERROR(ForEach(*scanner, [&](const Item& item) {
    return Print(ItemLine(item, options.keys_only, args.json));
  }));
  return Exit::kSuccess;
}

}  // namespace qs::program
