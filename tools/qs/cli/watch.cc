// The watch command.
#include "cli/watch.h"

#include <vector>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "cli/commands.h"
#include "cli/outage_reporter.h"
#include "formats/change_line.h"
#include "formats/json.h"
#include "util/generation.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {

std::string CursorText(const Cursor& cursor) {
  return fmt::format("{}:{}:{}", cursor.generation, cursor.index, cursor.epoch);
}

absl::StatusOr<Cursor> ParseWatchCursor(const std::string& text, const Position& now) {
  if (text == "now") return Cursor{.generation = now.generation, .index = now.index};
  // GENERATION_ID:INDEX resumes only in the node's present generation. For any other this returns
  // an empty cursor, which no history contains, so the watch starts with a reset.
  if (const size_t colon = text.find(':'); colon != std::string::npos && text.find('-') < colon) {
    QS_ASSIGN_OR_RETURN(const Generation generation, Generation::Parse(text.substr(0, colon)));
    QS_ASSIGN_OR_RETURN(const Index index, ParseCount(text.substr(colon + 1)));
    return generation.id != 0 && generation.Matches(now) ? Cursor{now.generation, index} : Cursor();
  }
  std::vector<uint64_t> numbers;
  for (const std::string& part : std::vector<std::string>(absl::StrSplit(text, ':'))) {
    QS_ASSIGN_OR_RETURN(numbers.emplace_back(), ParseCount(part));
  }
  if (numbers.size() > 3) return Invalid("{} is not an index, a cursor or now", Quote(text));
  // After a restore or a promotion the same index can name another write, and a bare index does not
  // say which one is meant. So it is read as an index of generation 1. The watch then starts with a
  // reset unless the node's history up to that index is still that of generation 1.
  if (numbers.size() == 1) return Cursor{.generation = 1, .index = numbers[0]};
  numbers.resize(3);
  // Two restores of one source get the same generation, and only the epoch tells them apart.
  if (numbers[0] > 1 && numbers[2] == 0) {
    Note(
        "qs: resetting, since two restores can share a generation; pass the cursor that watch "
        "prints");
    return Cursor();
  }
  return Cursor{.generation = numbers[0], .index = numbers[1], .epoch = numbers[2]};
}

namespace {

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
    QS_RETURN_IF_ERROR(
        Print(ChangeLine(entry ? entry->index : event.cursor.index, entry ? "put" : "del", key,
                         entry && !args.keys_only ? &entry->value : nullptr, args.json)));
  }
  return absl::OkStatus();
}

}  // namespace

Outcome RunWatch(const Target& target, const WatchArgs& args) {
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  // This also reports a wrong address, for which a watcher would wait for ever.
  QS_ASSIGN_OR_RETURN(const NodeStats stats, database.reader->Stats());
  // Nobody else can write to a directory that this process has open, so its log has an end.
  const bool ends = database.node != nullptr;
  if (ends && !stats.position.ready) {
    return absl::FailedPreconditionError(
        fmt::format("{} is not ready: it has never caught up with its upstream", target.dir));
  }
  WatchOptions options = {
      .prefix = args.prefix, .keys_only = args.keys_only, .max_age = args.max_age};
  if (!args.after.empty()) {
    const absl::StatusOr<Cursor> after = ParseWatchCursor(args.after, stats.position);
    QS_RETURN_IF_ERROR(Within("--after", after.status()));
    options.after = *after;
  }
  QS_ASSIGN_OR_RETURN(const auto watcher, database.reader->Watch(options));

  CatchInterrupts();
  OutageReporter outages(*database.reader, target);
  absl::Status status;
  absl::Time progressed = absl::Now();
  while (status.ok() && CheckInterrupt().ok()) {
    const std::optional<Cursor> before = watcher->cursor();
    const absl::StatusOr<WatchEvent> event = watcher->Next(absl::Milliseconds(250));
    const std::optional<Cursor> reached = watcher->cursor();
    if (event.ok() || reached != before) {
      progressed = absl::Now();
      outages.OnProgress();
    }
    if (event.ok()) {
      QS_RETURN_IF_ERROR(PrintEvent(*event, args));
      QS_RETURN_IF_ERROR(Flush());
    } else if (!absl::IsDeadlineExceeded(event.status())) {
      status = event.status();
    } else if (!ends) {
      outages.OnSilence();
      if (outages.outage() > args.max_age) {
        status = absl::UnavailableError("the server has not answered for longer than --max-age");
      }
    } else if (reached && reached->index >= stats.position.index) {
      break;
    } else if (absl::Now() - progressed > target.timeout) {
      status = Within(fmt::format("cannot reach index {}", stats.position.index), event.status());
    }
  }
  if (const std::optional<Cursor> cursor = watcher->cursor()) {
    Note("resume with --after " + CursorText(*cursor));
  }
  QS_RETURN_IF_ERROR(status);
  return Exit::kSuccess;
}

}  // namespace qs::program
