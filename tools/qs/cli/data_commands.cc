// The commands that read and write keys, apart from import.
#include <unistd.h>

#include <functional>
#include <vector>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "cli/commands.h"
#include "formats/csv.h"
#include "formats/json.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

Outcome PrintIndex(const absl::StatusOr<Index>& index) {
  RETURN_IF_ERROR(index.status());
  RETURN_IF_ERROR(Print(fmt::format("{}\n", *index)));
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
    ASSIGN_OR_RETURN(const std::optional<Item> item, scanner.Next());
    if (!item) return absl::OkStatus();
    RETURN_IF_ERROR(visit(*item));
  }
}

// One line of watch or history. `value` is null for a delete, and if only keys are wanted.
std::string ChangeLine(Index index, std::string_view event, std::string_view key,
                       const std::string* value, bool json) {
  if (!json) {
    return fmt::format("{}\t{}\t{}{}\n", index, event, Escape(key),
                       value != nullptr ? "\t" + Escape(*value) : "");
  }
  JsonObject line = JsonObject().Number("index", index).Text("event", event).Bytes("key", key);
  if (value != nullptr) line.Bytes("value", *value);
  return line.ToLine();
}

std::string CursorText(const Cursor& cursor) {
  return fmt::format("{}:{}:{}", cursor.generation, cursor.index, cursor.epoch);
}

absl::StatusOr<Cursor> ParseCursor(const std::string& text, const Position& now) {
  if (text == "now") return Cursor{.generation = now.generation, .index = now.index};
  std::vector<uint64_t> numbers;
  for (const std::string& part : std::vector<std::string>(absl::StrSplit(text, ':'))) {
    ASSIGN_OR_RETURN(numbers.emplace_back(), ParseCount(part));
  }
  if (numbers.size() == 1) return Cursor{.generation = now.generation, .index = numbers[0]};
  if (numbers.size() != 3) return Invalid("{} is not an index, a cursor or now", Quote(text));
  return Cursor{.generation = numbers[0], .index = numbers[1], .epoch = numbers[2]};
}

absl::Status PrintEvent(const WatchEvent& event, const WatchArgs& args) {
  using enum WatchEvent::Kind;
  if (event.kind == kReset) {
    return Print(args.json ? JsonObject().Text("event", "reset").ToLine() : "-\treset\n");
  }
  if (event.kind == kSynced) {
    const Index index = event.cursor.index;
    return Print(args.json ? JsonObject().Number("index", index).Text("event", "synced").ToLine()
                           : fmt::format("{}\tsynced\n", index));
  }
  for (const auto& [key, entry] : event.changes) {
    RETURN_IF_ERROR(
        Print(ChangeLine(entry ? entry->index : event.cursor.index, entry ? "put" : "del", key,
                         entry && !args.keys_only ? &entry->value : nullptr, args.json)));
  }
  return absl::OkStatus();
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
    ASSIGN_OR_RETURN(const auto input, Input::Open("-"));
    ASSIGN_OR_RETURN(value, input->ReadAll(kMaxValueBytes));
  }
  Batch batch;
  RETURN_IF_ERROR(FinishBatch(batch.Put(args.key, value), args));
  if (args.if_index.value_or(0) > 0) RETURN_IF_ERROR(CheckExists(target));
  ASSIGN_OR_RETURN(const Database database, OpenToWrite(target));
  return PrintIndex(database.writer->Write(batch));
}

Outcome RunDel(const Target& target, const WriteArgs& args) {
  Batch batch;
  RETURN_IF_ERROR(FinishBatch(batch.Delete(args.key), args));
  RETURN_IF_ERROR(CheckExists(target));
  ASSIGN_OR_RETURN(const Database database, OpenToWrite(target));
  // The read only chooses the exit code, so a token that may not read can still delete.
  const StoredResult before = database.reader->GetStored(args.key, target.read_options());
  RETURN_IF_ERROR(PrintIndex(database.writer->Write(batch)).status());
  return before.ok() && !*before ? NoteAbsent(args.key) : Exit::kSuccess;
}

Outcome RunGet(const Target& target, const GetArgs& args) {
  ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  Reader& reader = *database.reader;
  if (args.wait_for) RETURN_IF_ERROR(reader.WaitFor(*args.wait_for, target.timeout));
  const ReadOptions options = {.timeout = target.timeout, .max_age = args.max_age};
  ASSIGN_OR_RETURN(const std::optional<Entry> entry,
                   args.at ? reader.GetAt(args.key, *args.at) : reader.Get(args.key, options));
  if (!entry) return NoteAbsent(args.key);
  RETURN_IF_ERROR(Print(entry->value));
  // Keeps the prompt off the value's last line.
  if (isatty(STDOUT_FILENO) && !entry->value.ends_with('\n')) RETURN_IF_ERROR(Print("\n"));
  return Exit::kSuccess;
}

Outcome RunScan(const Target& target, const ScanArgs& args) {
  ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  ScanOptions options = args.range;
  options.read = target.read_options();
  ASSIGN_OR_RETURN(const auto scanner, database.reader->Scan(options));
  RETURN_IF_ERROR(ForEach(*scanner, [&](const Item& item) {
    if (!args.json) {
      return Print(Escape(item.key) + (options.keys_only ? "" : "\t" + Escape(item.entry.value)) +
                   "\n");
    }
    return Print(ItemJson(item, options.keys_only).ToLine());
  }));
  return Exit::kSuccess;
}

Outcome RunExport(const Target& target, const ExportArgs& args) {
  ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  ASSIGN_OR_RETURN(const NodeStats stats, database.reader->Stats());
  ASSIGN_OR_RETURN(const auto scanner,
                   database.reader->Scan({.prefix = args.prefix, .read = target.read_options()}));
  const bool json = args.format == "jsonl";
  const char delimiter = args.format == "tsv" ? '\t' : ',';
  if (!json) RETURN_IF_ERROR(Print(fmt::format("key{}value\n", delimiter)));

  std::optional<Progress> progress;
  if (!isatty(STDOUT_FILENO)) progress.emplace("exporting", args.prefix.empty() ? stats.keys : 0);
  uint64_t count = 0;
  const absl::Status status = ForEach(*scanner, [&](const Item& item) {
    ASSIGN_OR_RETURN(
        const std::string line,
        json ? JsonObject().Bytes("key", item.key).Bytes("value", item.entry.value).ToLine()
             : TableRow(item.key, item.entry.value, delimiter));
    ++count;
    if (progress) progress->Advance(count);
    return Print(line);
  });
  RETURN_IF_ERROR(Within("the export is incomplete", status));
  RETURN_IF_ERROR(Flush());
  Note(fmt::format("exported {} at index {}", Counted(count, "key"), scanner->index()));
  return Exit::kSuccess;
}

Outcome RunWatch(const Target& target, const WatchArgs& args) {
  ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  // This also reports a wrong address, for which a watcher would wait for ever.
  ASSIGN_OR_RETURN(const NodeStats stats, database.reader->Stats());
  // Nobody else can write to a directory that this process has open, so its log has an end.
  const bool ends = database.node != nullptr;
  if (ends && !stats.position.ready) {
    return absl::FailedPreconditionError(
        fmt::format("{} is not ready: it has never caught up with its upstream", target.dir));
  }
  WatchOptions options = {.prefix = args.prefix, .keys_only = args.keys_only};
  if (!args.after.empty()) {
    const absl::StatusOr<Cursor> after = ParseCursor(args.after, stats.position);
    RETURN_IF_ERROR(Within("--after", after.status()));
    options.after = *after;
  }
  ASSIGN_OR_RETURN(const auto watcher, database.reader->Watch(options));

  CatchInterrupts();
  absl::Status status;
  absl::Time progressed = absl::Now();
  while (status.ok() && CheckInterrupt().ok()) {
    const std::optional<Cursor> before = watcher->cursor();
    const absl::StatusOr<WatchEvent> event = watcher->Next(absl::Milliseconds(250));
    const std::optional<Cursor> reached = watcher->cursor();
    if (event.ok()) {
      RETURN_IF_ERROR(PrintEvent(*event, args));
      RETURN_IF_ERROR(Flush());
    }
    if (event.ok() || reached != before) progressed = absl::Now();
    if (!absl::IsDeadlineExceeded(event.status())) {
      status = event.status();
    } else if (ends && reached && reached->index >= stats.position.index) {
      break;
    } else if (ends && absl::Now() - progressed > target.timeout) {
      status = Within(fmt::format("cannot reach index {}", stats.position.index), event.status());
    }
  }
  if (const std::optional<Cursor> cursor = watcher->cursor()) {
    Note("resume with --after " + CursorText(*cursor));
  }
  RETURN_IF_ERROR(status);
  return Exit::kSuccess;
}

Outcome RunHistory(const Target& target, const HistoryArgs& args) {
  ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  ASSIGN_OR_RETURN(const KeyHistory history, database.reader->History(args.key, args.limit));
  for (const auto& [index, value] : history.versions) {
    RETURN_IF_ERROR(Print(
        ChangeLine(index, value ? "put" : "del", args.key, value ? &*value : nullptr, args.json)));
  }
  if (history.horizon > 0) {
    Note(fmt::format("versions replaced at or before index {} have expired", history.horizon));
  }
  return history.versions.empty() ? NoteAbsent(args.key) : Exit::kSuccess;
}

Outcome RunDiff(const Target& target, const SpanArgs& args) {
  ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  ASSIGN_OR_RETURN(const NodeStats stats, database.reader->Stats());
  Exit exit = Exit::kSuccess;
  absl::Status printed;
  RETURN_IF_ERROR(database.reader->Diff(
      args.first, args.last.value_or(stats.position.index), [&](const Difference& difference) {
        exit = Exit::kAbsentOrDifferent;
        printed.Update(Print(DifferenceLines(difference, args.json)));
      }));
  RETURN_IF_ERROR(printed);
  return exit;
}

Outcome RunRevert(const Target& target, const SpanArgs& args) {
  // Opened to read, since there is nothing to revert in a new database, and so that no history
  // expires first.
  ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  if (database.writer == nullptr) {
    return Invalid("{} is a {}'s directory; revert on the root", target.dir,
                   RoleName(database.node->position().role));
  }
  return PrintIndex(database.writer->Revert(args.first, args.last.value_or(args.first)));
}

}  // namespace qs::program
