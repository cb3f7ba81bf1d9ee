// The commands that read and write keys, apart from import and watch.
#include <unistd.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "cli/commands.h"
#include "formats/change_line.h"
#include "formats/csv.h"
#include "formats/json.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"
#include "util/whole_file.h"

namespace qs::program {
namespace {

Outcome PrintIndex(const absl::StatusOr<Index>& index) {
  QS_RETURN_IF_ERROR(index.status());
  QS_RETURN_IF_ERROR(Print(fmt::format("{}\n", *index)));
  return Exit::kSuccess;
}

Exit NoteAbsent(std::string_view key) {
  Note(fmt::format("qs: the key {} is absent", Quote(key)));
  return Exit::kAbsentOrDifferent;
}

// Checked before a database is opened, so that a refused write creates none.
absl::Status FinishBatch(Batch& batch, const WriteArgs& args) {
  if (args.if_index) batch.RequireIndex(args.key, *args.if_index);
  return batch.Validate();
}

absl::Status ForEach(Scanner& scanner, const std::function<absl::Status(const Item&)>& visit) {
  while (true) {
    QS_ASSIGN_OR_RETURN(const std::optional<Item> item, scanner.Next());
    if (!item) return absl::OkStatus();
    QS_RETURN_IF_ERROR(visit(*item));
  }
}

std::string ItemLine(const Item& item, bool key_only, bool json) {
  if (json) return ItemJson(item, key_only).ToLine();
  return Escape(item.key) + (key_only ? "" : "\t" + Escape(item.entry.value)) + "\n";
}

std::string DifferenceLines(const Difference& difference, bool json) {
  const auto& [key, before, after] = difference;
  if (json) {
    JsonObject line = JsonObject().Bytes("key", key);
    if (before) line.Bytes("before", before->value);
    if (after) line.Bytes("after", after->value);
    return line.ToLine();
  }
  std::string lines;
  if (before) lines += fmt::format("-\t{}\t{}\n", Escape(key), Escape(before->value));
  if (after) lines += fmt::format("+\t{}\t{}\n", Escape(key), Escape(after->value));
  return lines;
}

}  // namespace

Outcome RunPut(const Target& target, const WriteArgs& args) {
  std::string value = args.value;
  if (value == "-") {
    QS_ASSIGN_OR_RETURN(const auto input, Input::Open("-"));
    QS_ASSIGN_OR_RETURN(value, input->ReadAll(kMaxValueBytes));
  }
  Batch batch;
  QS_RETURN_IF_ERROR(FinishBatch(batch.Put(args.key, value), args));
  if (args.if_index.value_or(0) > 0) QS_RETURN_IF_ERROR(CheckExists(target));
  QS_ASSIGN_OR_RETURN(const Database database, OpenToWrite(target));
  return PrintIndex(database.writer->Write(batch));
}

Outcome RunDel(const Target& target, const WriteArgs& args) {
  Batch batch;
  QS_RETURN_IF_ERROR(FinishBatch(batch.Delete(args.key), args));
  QS_RETURN_IF_ERROR(CheckExists(target));
  QS_ASSIGN_OR_RETURN(const Database database, OpenToWrite(target));
  // The read only chooses the exit code, so a token that may not read can still delete.
  const StoredResult before = database.reader->GetStored(args.key, target.read_options());
  QS_RETURN_IF_ERROR(PrintIndex(database.writer->Write(batch)).status());
  return before.ok() && !*before ? NoteAbsent(args.key) : Exit::kSuccess;
}

Outcome RunGet(const Target& target, const GetArgs& args) {
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  Reader& reader = *database.reader;
  if (args.wait_for) QS_RETURN_IF_ERROR(reader.WaitFor(*args.wait_for, target.timeout));
  const ReadOptions options = {.timeout = target.timeout, .max_age = args.max_age};
  QS_ASSIGN_OR_RETURN(const std::optional<Entry> entry,
                      args.at ? reader.GetAt(args.key, *args.at) : reader.Get(args.key, options));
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

Outcome RunExport(const Target& target, const ExportArgs& args) {
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  QS_ASSIGN_OR_RETURN(const NodeStats stats, database.reader->Stats());
  QS_ASSIGN_OR_RETURN(const auto scanner, database.reader->Scan({.prefix = args.prefix,
                                                                 .read = target.read_options()}));
  std::unique_ptr<WholeFile> file;
  if (args.output != "-") {
    CatchInterrupts();
    QS_ASSIGN_OR_RETURN(file, WholeFile::Create(args.output));
  }
  const auto write = [&file](std::string_view data) {
    return file ? file->Write(data) : Print(data);
  };
  const std::string format = ChooseFormat(args.format, args.output);
  const bool json = format == "jsonl";
  const char delimiter = format == "tsv" ? '\t' : ',';
  if (!json) QS_RETURN_IF_ERROR(write(fmt::format("key{}value\n", delimiter)));

  std::optional<Progress> progress;
  if (file || !isatty(STDOUT_FILENO)) {
    progress.emplace("exporting", args.prefix.empty() ? stats.keys : 0);
  }
  uint64_t count = 0;
  const absl::Status status = ForEach(*scanner, [&](const Item& item) {
    QS_RETURN_IF_ERROR(CheckInterrupt());
    QS_ASSIGN_OR_RETURN(
        const std::string line,
        json ? JsonObject().Bytes("key", item.key).Bytes("value", item.entry.value).ToLine()
             : TableRow(item.key, item.entry.value, delimiter));
    ++count;
    if (progress) progress->Advance(count);
    return write(line);
  });
  QS_RETURN_IF_ERROR(
      Within(file ? args.output + " was not written" : "the export is incomplete", status));
  QS_RETURN_IF_ERROR(file ? file->Commit() : Flush());
  Note(fmt::format("exported {} at index {}", Counted(count, "key"), scanner->index()));
  return Exit::kSuccess;
}

Outcome RunHistory(const Target& target, const HistoryArgs& args) {
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  QS_ASSIGN_OR_RETURN(const KeyHistory history, database.reader->History(args.key, args.limit));
  for (const auto& [index, value] : history.versions) {
    QS_RETURN_IF_ERROR(Print(
        ChangeLine(index, value ? "put" : "del", args.key, value ? &*value : nullptr, args.json)));
  }
  if (history.horizon > 0) {
    Note(fmt::format("versions replaced at or before index {} have expired", history.horizon));
  }
  return history.versions.empty() ? NoteAbsent(args.key) : Exit::kSuccess;
}

Outcome RunDiff(const Target& target, const SpanArgs& args) {
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  QS_ASSIGN_OR_RETURN(const NodeStats stats, database.reader->Stats());
  Exit exit = Exit::kSuccess;
  absl::Status printed;
  QS_RETURN_IF_ERROR(database.reader->Diff(
      args.first, args.last.value_or(stats.position.index), [&](const Difference& difference) {
        exit = Exit::kAbsentOrDifferent;
        printed.Update(Print(DifferenceLines(difference, args.json)));
      }));
  QS_RETURN_IF_ERROR(printed);
  return exit;
}

Outcome RunRevert(const Target& target, const SpanArgs& args) {
  // OpenToWrite would create a missing database, and could expire the history that this needs.
  QS_ASSIGN_OR_RETURN(const Database database, OpenExisting(target));
  if (database.writer == nullptr) {
    return Invalid("{} is a {}'s directory; revert on the root", target.dir,
                   RoleName(database.node->position().role));
  }
  return PrintIndex(database.writer->Revert(args.first, args.last.value_or(args.first)));
}

}  // namespace qs::program
