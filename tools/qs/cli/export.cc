// The export command, to a file or to a directory.
#include <unistd.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "cli/commands.h"
#include "cli/mirror.h"
#include "cli/outage_reporter.h"
#include "cli/steps.h"
#include "formats/csv.h"
#include "formats/json.h"
#include "util/io.h"
#include "util/shell.h"
#include "util/status.h"
#include "util/text.h"
#include "util/whole_file.h"

namespace qs::program {
namespace {

absl::StatusOr<std::string> ExportLine(const Item& item, absl::Time expires, Format format) {
  if (format == Format::kJsonLines) return JsonLine(item, expires);
  if (expires != absl::InfiniteFuture()) {
    return Invalid(
        "CSV and TSV cannot hold the time to live of {}; use --format jsonl, or add --drop-ttl",
        Quote(item.key));
  }
  return TableRow(item.key, item.entry.value, format == Format::kTsv ? '\t' : ',');
}

// A key outlasts its time to live while no root runs, or on a follower that is cut off. An export
// that drops the time must leave it out, or the copy would never expire.
bool HasExpired(const Scanner& scanner) {
  return scanner.expires() != absl::InfiniteFuture() && scanner.expires() <= absl::Now();
}

void NoteExported(uint64_t count, uint64_t expired, Index index) {
  Note(fmt::format("exported {} at index {}{}", Counted(count, "key"), index,
                   expired == 0 ? "" : "; left out " + Counted(expired, "expired key")));
}

absl::Status ExportToFile(Scanner& scanner, uint64_t expected_keys, const ExportArgs& args) {
  std::unique_ptr<WholeFile> file;
  if (args.output != "-") {
    CatchInterrupts();
    QS_ASSIGN_OR_RETURN(file, WholeFile::Create(args.output));
  }
  const auto write = [&file](std::string_view data) {
    return file ? file->Write(data) : Print(data);
  };
  const Format format = args.format.value_or(TableOrJsonLines(args.output));
  if (IsTable(format))
    QS_RETURN_IF_ERROR(write(format == Format::kTsv ? "key\tvalue\n" : "key,value\n"));

  std::optional<Progress> progress;
  if (file || !isatty(STDOUT_FILENO)) progress.emplace("exporting", expected_keys);
  uint64_t count = 0;
  uint64_t expired = 0;
  const absl::Status status = ForEach(scanner, [&](const Item& item) {
    if (args.drop_ttl && HasExpired(scanner)) {
      ++expired;
      return absl::OkStatus();
    }
    const absl::Time expires = args.drop_ttl ? absl::InfiniteFuture() : scanner.expires();
    QS_ASSIGN_OR_RETURN(const std::string line, ExportLine(item, expires, format));
    ++count;
    if (progress) progress->Advance(count);
    return write(line);
  });
  QS_RETURN_IF_ERROR(
      Within(file ? args.output + " was not written" : "the export is incomplete", status));
  QS_RETURN_IF_ERROR(file ? file->Commit() : Flush());
  NoteExported(count, expired, scanner.index());
  return absl::OkStatus();
}

// The command learns only the index. Keys and values reach it through the files alone.
absl::Status RunHook(const ExportArgs& args, Index index) {
  if (args.exec.empty()) return absl::OkStatus();
  return Within("--exec", RunInShell(args.exec, fmt::format("QS_EXPORT_INDEX={}", index)));
}

absl::Status ExportToDirectory(Scanner& scanner, uint64_t expected_keys, const ExportArgs& args) {
  CatchInterrupts();
  QS_ASSIGN_OR_RETURN(const auto mirror, Mirror::Open(args.to_dir, args.prefix));
  Progress progress("exporting", expected_keys);
  uint64_t count = 0;
  uint64_t expiring = 0;
  uint64_t expired = 0;
  const absl::Status status = ForEach(scanner, [&](const Item& item) {
    if (HasExpired(scanner)) {
      ++expired;
      return absl::OkStatus();
    }
    progress.Advance(++count);
    expiring += scanner.expires() != absl::InfiniteFuture() ? 1 : 0;
    return mirror->Set(item.key, &item.entry.value);
  });
  QS_RETURN_IF_ERROR(
      Within(args.to_dir + " was not updated", status.ok() ? mirror->Publish().status() : status));
  NoteExported(count, expired, scanner.index());
  if (expiring > 0 && !args.drop_ttl) {
    Note(fmt::format(
        "files have no time to live, so {} will outlast it; --watch removes them in time",
        Counted(expiring, "key")));
  }
  return RunHook(args, scanner.index());
}

// Keeps a directory up to date until it is interrupted.
class MirrorLoop {
 public:
  MirrorLoop(Mirror& mirror, const ExportArgs& args) : mirror_(mirror), args_(args) {}

  absl::Status Run(Watcher& watcher, OutageReporter& outages) {
    // Writes that come close together are published as one, but none waits long for that.
    constexpr absl::Duration kQuiet = absl::Milliseconds(10);
    constexpr absl::Duration kLongestDelay = absl::Milliseconds(500);
    while (CheckInterrupt().ok()) {
      const absl::StatusOr<WatchEvent> event =
          watcher.Next(unpublished_ ? kQuiet : absl::Milliseconds(250));
      if (event.ok()) {
        outages.OnProgress();
        QS_RETURN_IF_ERROR(Apply(*event));
      } else if (!absl::IsDeadlineExceeded(event.status())) {
        return event.status();
      } else if (!unpublished_) {
        outages.OnSilence();
        if (!obstacle_.ok()) QS_RETURN_IF_ERROR(Publish());
      }
      if (unpublished_ && (!event.ok() || absl::Now() - unpublished_since_ >= kLongestDelay)) {
        QS_RETURN_IF_ERROR(Publish());
      }
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Apply(const WatchEvent& event) {
    using enum WatchEvent::Kind;
    if (event.kind == kReset) {
      unpublished_ = false;
      obstacle_ = absl::OkStatus();
      return mirror_.Clear();
    }
    for (const auto& [key, entry] : event.changes) {
      QS_RETURN_IF_ERROR(mirror_.Set(key, entry ? &entry->value : nullptr));
    }
    if (event.kind == kContents) return absl::OkStatus();
    index_ = event.cursor.index;
    if (!std::exchange(unpublished_, true)) unpublished_since_ = absl::Now();
    return absl::OkStatus();
  }

  // A bad key, a file in the way or a failed command does not end the watch, since each may pass.
  absl::Status Publish() {
    const bool retry = !std::exchange(unpublished_, false);
    const absl::StatusOr<bool> changed = mirror_.Publish();
    if (retry && changed.status() == obstacle_) return absl::OkStatus();
    obstacle_ = absl::IsAlreadyExists(changed.status()) ? changed.status() : absl::OkStatus();
    if (absl::IsInvalidArgument(changed.status()) || !obstacle_.ok()) {
      Note(fmt::format("qs: {} was not updated to index {}: {}", args_.to_dir, index_,
                       Message(changed.status())));
      return absl::OkStatus();
    }
    QS_RETURN_IF_ERROR(changed.status());
    Note(fmt::format("{} is at index {}", args_.to_dir, index_));
    if (!*changed) return absl::OkStatus();
    if (const absl::Status ran = RunHook(args_, index_); !ran.ok()) Note("qs: " + Message(ran));
    return absl::OkStatus();
  }

  Mirror& mirror_;
  const ExportArgs& args_;
  Index index_ = 0;
  bool unpublished_ = false;  // The mirror's next set is whole at `index_`, and newer than DIR.
  absl::Time unpublished_since_;
  // The file that was in the way of the last publication. No event tells when it is gone.
  absl::Status obstacle_;
};

absl::Status WatchIntoDirectory(Reader& reader, const Target& target, const ExportArgs& args) {
  CatchInterrupts();
  QS_ASSIGN_OR_RETURN(const auto watcher, reader.Watch({.prefix = args.prefix}));
  QS_ASSIGN_OR_RETURN(const auto mirror, Mirror::Open(args.to_dir, args.prefix));
  OutageReporter outages(reader, target);
  return MirrorLoop(*mirror, args).Run(*watcher, outages);
}

}  // namespace

Outcome RunExport(const Target& target, const ExportArgs& args) {
  if (args.watch && target.server.empty()) {
    return Invalid(
        "--watch needs --server, since nobody can write to a directory that is open here");
  }
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  // This also reports a wrong address, for which a watcher would wait for ever.
  QS_ASSIGN_OR_RETURN(const NodeStats stats, database.reader->Stats());
  if (args.watch) {
    QS_RETURN_IF_ERROR(WatchIntoDirectory(*database.reader, target, args));
    return Exit::kSuccess;
  }
  QS_ASSIGN_OR_RETURN(const auto scanner, database.reader->Scan({.prefix = args.prefix,
                                                                 .read = target.read_options()}));
  const auto run = args.to_dir.empty() ? ExportToFile : ExportToDirectory;
  QS_RETURN_IF_ERROR(run(*scanner, args.prefix.empty() ? stats.keys : 0, args));
  return Exit::kSuccess;
}

}  // namespace qs::program
