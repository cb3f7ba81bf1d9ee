// The commands about past writes: history, log, diff and revert.
#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/str_join.h"
#include "cli/commands.h"
#include "cli/steps.h"
#include "formats/change_line.h"
#include "formats/json.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

std::string AttributionColumns(const WriteRecord& write) {
  return fmt::format("{}\t{}\t{}", Timestamp(write.time), Escape(write.author),
                     Escape(write.message));
}

JsonObject& AddAttribution(JsonObject& object, const WriteRecord& write) {
  return object.Text("time", Timestamp(write.time))
      .Bytes("author", write.author)
      .Bytes("message", write.message);
}

// `write` is null if the log no longer has it.
std::string VersionLine(std::string_view key, const Version& version, const WriteRecord* write,
                        bool json) {
  const auto& [index, value] = version;
  const std::string_view event = value ? "put" : "del";
  if (json) {
    JsonObject object = ChangeJson(index, event, key, value ? &*value : nullptr);
    return (write != nullptr ? AddAttribution(object, *write) : object).ToLine();
  }
  return fmt::format("{}\t{}\t{}\t{}\t{}\n", index, event, Escape(key), value ? Escape(*value) : "",
                     write != nullptr ? AttributionColumns(*write) : "\t\t");
}

std::string WriteLine(const WriteRecord& write, bool json) {
  if (json) {
    std::vector<std::string> keys;
    keys.reserve(write.keys.size());
    for (const std::string& key : write.keys)
      keys.push_back(JsonObject().Bytes("key", key).ToString());
    JsonObject object = JsonObject().Number("index", write.index);
    return AddAttribution(object, write)
        .Number("puts", write.puts)
        .Number("deletes", write.deletes)
        .Raw("keys", fmt::format("[{}]", absl::StrJoin(keys, ",")))
        .ToLine();
  }
  std::string line = fmt::format("{}\t{}\t+{} -{}", write.index, AttributionColumns(write),
                                 write.puts, write.deletes);
  for (const std::string& key : write.keys) line += "\t" + Escape(key);
  return line + "\n";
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

// Sets whichever bound `moment` is of.
void SetBound(const std::optional<Moment>& moment, Index& index, absl::Time& time) {
  if (!moment) return;
  if (std::holds_alternative<Index>(*moment)) {
    index = std::get<Index>(*moment);
  } else {
    time = std::get<absl::Time>(*moment);
  }
}

// The current index if there is no `moment`.
absl::StatusOr<Index> LastIndexOrCurrent(Reader& reader, const std::optional<Moment>& moment) {
  if (moment) return LastIndexUpTo(reader, *moment);
  QS_ASSIGN_OR_RETURN(const NodeStats stats, reader.Stats());
  return stats.position.index;
}

}  // namespace

Outcome RunHistory(const Target& target, const HistoryArgs& args) {
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  QS_ASSIGN_OR_RETURN(const KeyHistory history, database.reader->History(args.key, args.limit));
  Index first_listed = 0;
  for (const Version& version : history.versions) {
    // One query for all the versions would read every write between them.
    absl::StatusOr<WriteList> list = WriteList{.writes = {}, .first_index = first_listed};
    if (version.index >= first_listed) {
      list = database.reader->ListWrites(
          {.first = version.index, .last = version.index, .max_keys = 0});
    }
    if (absl::IsUnimplemented(list.status()))
      list = WriteList{.writes = {}, .first_index = UINT64_MAX};
    QS_RETURN_IF_ERROR(list.status());
    first_listed = list->first_index;
    const WriteRecord* write = list->writes.empty() ? nullptr : &list->writes.front();
    QS_RETURN_IF_ERROR(Print(VersionLine(args.key, version, write, args.json)));
  }
  if (history.horizon > 0) {
    Note(fmt::format("versions replaced at or before index {} have expired", history.horizon));
  }
  return history.versions.empty() ? NoteAbsent(args.key) : Exit::kSuccess;
}

Outcome RunLog(const Target& target, const LogArgs& args) {
  constexpr uint64_t kPageWrites = 1000;
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  WriteQuery query = {.prefix = args.prefix, .author = args.author, .max_keys = args.max_keys};
  SetBound(args.since, query.first, query.since);
  SetBound(args.until, query.last, query.until);
  for (uint64_t left = args.limit == 0 ? UINT64_MAX : args.limit;;) {
    query.limit = std::min(left, kPageWrites);
    QS_ASSIGN_OR_RETURN(const WriteList page, database.reader->ListWrites(query));
    for (const WriteRecord& write : page.writes) {
      QS_RETURN_IF_ERROR(Print(WriteLine(write, args.json)));
    }
    const Index oldest = std::max({query.first, page.first_index, Index{1}});
    if (page.writes.size() < query.limit || page.writes.back().index <= oldest) {
      if (page.first_index > std::max<Index>(query.first, 1)) {
        Note(fmt::format("this node's log starts at index {}", page.first_index));
      }
      return Exit::kSuccess;
    }
    query.last = page.writes.back().index - 1;
    left -= query.limit;
    if (left == 0) {
      Note(fmt::format("there may be more: go on with --until {}, or list all with --limit 0",
                       query.last));
      return Exit::kSuccess;
    }
  }
}

Outcome RunDiff(const Target& target, const SpanArgs& args) {
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  QS_ASSIGN_OR_RETURN(const Index from, LastIndexUpTo(*database.reader, args.first));
  QS_ASSIGN_OR_RETURN(const Index to, LastIndexOrCurrent(*database.reader, args.last));
  Exit exit = Exit::kSuccess;
  absl::Status printed;
  QS_RETURN_IF_ERROR(database.reader->Diff(from, to, [&](const Difference& difference) {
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
  const auto is_time = [](const Moment& moment) {
    return std::holds_alternative<absl::Time>(moment);
  };
  const bool by_time = is_time(args.first) || (args.last && is_time(*args.last));
  QS_ASSIGN_OR_RETURN(const Index first, FirstIndexFrom(*database.reader, args.first));
  Index last = first;
  if (args.last || by_time) {
    QS_ASSIGN_OR_RETURN(last, LastIndexOrCurrent(*database.reader, args.last));
  }
  if (by_time && first > last) return Invalid("nothing was written in that time");
  const RevertOptions options = {.message = target.message, .author = target.Author(database)};
  QS_RETURN_IF_ERROR(PrintIndex(database.writer->RevertWith(first, last, options)));
  if (by_time) Note(fmt::format("undid the writes {} to {}", first, last));
  return Exit::kSuccess;
}

}  // namespace qs::program
