// What people give the program: files to import, settings, and the values of flags.
#include <algorithm>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "cli/delete_guard.h"
#include "cli/moment.h"
#include "cli/watch.h"
#include "formats/csv.h"
#include "formats/format.h"
#include "formats/json.h"
#include "formats/json_lines.h"
#include "serve/resolve.h"
#include "serve/setting_sources.h"
#include "serve/settings.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/support/files.h"
#include "util/generation.h"
#include "util/text.h"

namespace qs::internal {
namespace {

using program::Format;
using Records = std::vector<std::tuple<std::string, std::string, absl::Time>>;

// None if the file is refused.
std::optional<Records> Read(std::string_view bytes, std::optional<Format> format) {
  const auto input = program::Input::Open(FileWith(bytes)).value();
  Records records;
  const program::RecordVisitor visit = [&](const program::Record& record) {
    Require(record.line >= 1 && record.line <= bytes.size(), "a record has a line of the file");
    records.emplace_back(record.key, record.value, record.expires);
    return absl::OkStatus();
  };
  const absl::StatusOr<program::ChosenFormat> chosen = program::ChooseFormat(*input, format, {});
  const absl::Status status =
      chosen.ok() ? program::ReadRecords(*input, *chosen, {}, {}, visit, [](const std::string&) {})
                  : chosen.status();
  Require(status.ok() || absl::IsInvalidArgument(status), "a bad file is InvalidArgument");
  return status.ok() ? std::optional(records) : std::nullopt;
}

std::string AsWindowsSavesIt(std::string_view text) {
  std::string saved = "\xef\xbb\xbf";
  for (const char c : text) saved += c == '\n' ? "\r\n" : std::string(1, c);
  return saved;
}

// The input is a file to import, and every reader gets it.
void FuzzImport(std::string_view input) {
  Require(Read(input, std::nullopt) == Read(input, Format::kJsonLines),
          "a file with no telling name is JSON Lines");
  const bool clean = input.find('\r') == std::string_view::npos && !input.starts_with('\xef');
  for (int number = 0; number <= static_cast<int>(Format::kEtcd); ++number) {
    const auto format = static_cast<Format>(number);
    const std::optional<Records> records = Read(input, format);
    // In a table's quotes, a line end is data.
    if (!records || !clean || program::IsTable(format)) continue;
    Require(Read(AsWindowsSavesIt(input), format) == records, "Windows changes no record");
  }

  const Item item = {std::string(input), {std::string(input)}};
  const absl::StatusOr<program::Record> again =
      program::ParseJsonRecord(program::JsonLine(item, absl::InfiniteFuture()), {});
  Require(again.ok() && again->key == input && again->value == input,
          "any bytes survive an export");
}

Seeds ImportSeeds() {
  return {
      R"({"key":"a","value_base64":"MQ==","qs_expires":"2030-01-31T09:30:00Z"})",
      "title\nkey;value\n'qs:=a;\"1\n\"\"2\"\n",
      "# a\nb.test ; c\n",
      "0.0.0.0 a b # c\nfe80::1%lo0 d\n",
      "export A=1 # b\nC=\"d\\n\ne\"\nF='g'\n",
      R"({"a":{"b":[1.10,-0,null,{}]},"c":true})",
      "a: &a {b: [1, ~]}\nc:\n  <<: [*a]\n  d: !!binary MQ==\ne: |\n  f\n",
      R"([{"key":"a","flags":1,"value":"MQ=="}])",
      R"({"header":{"cluster_id":1},"kvs":[{"key":"YQ==","lease":1}],"count":1})",
  };
}

// The input is tried as each kind of value that a flag or a URL's parameter takes.
void FuzzValue(std::string_view input) {
  using namespace program;
  const absl::StatusOr<Moment> moment = ParseMoment(input);
  Require((moment.ok() && moment->index() == 0) == ParseCount(input).ok(),
          "a number, and nothing else, is an index");
  if (const absl::StatusOr<uint64_t> size = ParseSize(input); size.ok()) {
    Require(ParseSize(ExactSize(*size)) == size, "a size survives printing");
  }
  if (const absl::StatusOr<absl::Duration> duration = ParseDuration(input); duration.ok()) {
    Require(*duration >= absl::ZeroDuration() &&
                ParseDuration(absl::FormatDuration(*duration)) == duration,
            "a duration is not negative, and survives printing");
  }
  // An offset can take a time out of the years 0 to 9999, which are all that RFC 3339 can spell.
  if (const absl::StatusOr<absl::Time> time = ParseTimestamp(input);
      time.ok() && !input.starts_with("0000") && !input.starts_with("9999")) {
    Require(ParseTimestamp(Timestamp(*time)).value_or(absl::InfinitePast()) ==
                absl::FromUnixMicros(absl::ToUnixMicros(*time)),
            "a time survives printing, to the microsecond");
  }
  const double share = ParseShare(input).value_or(0);
  Require(share >= 0 && share <= 1, "a share is from 0 to 1");
  if (const absl::StatusOr<Generation> generation = Generation::Parse(input); generation.ok()) {
    const Generation again = Generation::Parse(generation->ToString()).value();
    Require(again.number == generation->number && again.id == generation->id,
            "a generation survives printing");
  }
  if (const absl::StatusOr<DeleteGuard> guard = DeleteGuard::Parse(input); guard.ok()) {
    Require(guard->Check(0, 100, "here").ok(), "deleting nothing is always allowed");
  }
  const Position now = {.generation = 2, .index = 9};
  if (const absl::StatusOr<Cursor> cursor = ParseWatchCursor(std::string(input), now);
      cursor.ok() && cursor->epoch != 0) {
    Require(ParseWatchCursor(CursorText(*cursor), now) == cursor, "a cursor survives printing");
  }
  Require(ParseDelimiter(input).value_or(',') != '"', "a quote is no delimiter");

  for (const std::string& shown : {OneLine(input), Escape(input), Quote(input)}) {
    Require(IsText(shown) && std::ranges::none_of(shown, [](char c) { return c >= 0 && c < ' '; }),
            "any bytes can be shown as one line of text");
  }
}

Seeds ValueSeeds() {
  return {"2030-01-31 09:30:00.5+01:00",
          "2030-01-31",
          "1d2h ago",
          "1d 2h3.5ms",
          "1.5 GiB",
          "20kB",
          "5%",
          "0.05",
          "12",
          "2-7",
          "tab",
          "2:9:77",
          "2-7:9",
          "caf\xc3\xa9\t\\\xff"};
}

// Resolving looks into the directories that the settings name, so they must be the fuzzer's own.
bool NamesDirectory(const program::Layer& layer) {
  return layer.contains(program::FindSetting("dir"));
}

// The input is a file for --config. What `qs serve --check` prints must be an equal file.
void FuzzSettings(std::string_view input) {
  using namespace program;
  const std::string path = FileWith(input);
  const absl::StatusOr<ConfigFile> file = ReadConfigFile(path);
  if (!file.ok()) return Require(absl::IsInvalidArgument(file.status()), "it is InvalidArgument");
  if (std::ranges::any_of(file->databases,
                          [](const auto& d) { return NamesDirectory(d.second); })) {
    return;
  }
  thread_local const test::TempDir dir;
  const absl::StatusOr<ResolvedSettings> resolved =
      ResolveSettings({{FindSetting("dir"), {{dir.path()}, "--dir"}}}, path);
  if (!resolved.ok()) return;
  const absl::StatusOr<ResolvedSettings> again = ResolveSettings({}, FileWith(resolved->yaml));
  Require(again.ok() && again->databases.size() == resolved->databases.size(),
          "the printed settings can be read");
  for (const Setting& setting : SettingTable()) {
    if (setting.of_process() && setting.name != "db") {
      Require(setting.ToYaml(again->process) == setting.ToYaml(resolved->process),
              "the process's settings survive printing");
    }
    for (const auto& [name, settings] : resolved->databases) {
      Require(!setting.AppliesTo(settings.role) || setting.of_process() ||
                  setting.ToYaml(again->databases.at(name)) == setting.ToYaml(settings),
              "a database's settings survive printing");
    }
  }
}

Seeds SettingsSeeds() {
  const std::string least = "listen: unix:qs.sock\nrole: root\n";
  Seeds seeds = {
      least + "memory: 1GiB\nhttp_listen: 8080\ninsecure: on\nshutdown-drain: 2s\n",
      least + "databases:\n  a:\n  b/c:\n    role: proxy\n    upstream: [unix:a, \"[::1]:1\"]\n",
      least + "db: [a, b=root]\n---\naccess-log: log\naccess-log-sample: 5%\n",
      "role: cache\nlisten: unix:qs.sock\narchive: s3://bucket/prefix\n",
  };
  for (const program::Setting& setting : program::SettingTable()) {
    seeds.push_back(least + std::string(setting.name) + ": " + setting.Default() + "\n");
  }
  return seeds;
}

const Fuzzers kFuzzers = {
    {"import", FuzzImport, ImportSeeds},
    {"value", FuzzValue, ValueSeeds},
    // The name of its temporary directory is random, and passes through the parsers.
    {"settings", FuzzSettings, SettingsSeeds, /*repeatable=*/false},
};

}  // namespace
}  // namespace qs::internal
