// The input is a file to import. Every reader gets it, and so do the parsers of times.
#include <sys/mman.h>
#include <unistd.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "cli/moment.h"
#include "formats/format.h"
#include "formats/json.h"
#include "tests/fuzz/fuzzer.h"
#include "util/text.h"

namespace qs::internal {
namespace {

using program::Format;
using Records = std::vector<std::tuple<std::string, std::string, absl::Time>>;

// None if the file is refused.
std::optional<Records> Read(std::string_view bytes, std::optional<Format> format) {
  static const int file = memfd_create("import", 0);
  Require(ftruncate(file, 0) == 0 &&
              pwrite(file, bytes.data(), bytes.size(), 0) == static_cast<ssize_t>(bytes.size()),
          "the input can be saved");
  const auto input = program::Input::Open("/proc/self/fd/" + std::to_string(file)).value();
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

}  // namespace

void Fuzz(std::string_view input) {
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

  const absl::StatusOr<program::Moment> moment = program::ParseMoment(input);
  Require((moment.ok() && moment->index() == 0) == program::ParseCount(input).ok(),
          "a number, and nothing else, is an index");
}

}  // namespace qs::internal
