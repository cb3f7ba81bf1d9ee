#include "formats/lines.h"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "qs/types.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// Visits each line without its line end.
absl::Status ForEachLine(Input& input, absl::FunctionRef<absl::Status(std::string_view)> visit) {
  while (true) {
    QS_ASSIGN_OR_RETURN(const std::string_view line, input.ReadLine(kMaxLineBytes));
    if (line.empty()) return absl::OkStatus();
    QS_RETURN_IF_ERROR(visit(WithoutByteOrderMark(WithoutLineEnd(line))));
  }
}

// Cuts off a comment: one of `marks` after a space, and all that follows it.
std::string_view WithoutTrailingComment(std::string_view text, std::string_view marks) {
  for (size_t at = text.find_first_of(marks, 1); at != kNowhere;
       at = text.find_first_of(marks, at + 1)) {
    if (absl::ascii_isblank(text[at - 1])) return text.substr(0, at);
  }
  return text;
}

// A key with such a character looks right and matches nothing. Text that was copied from a web page
// or a document often has one.
absl::Status CheckVisible(const Input& input, std::string_view key) {
  constexpr std::pair<std::string_view, std::string_view> kInvisible[] = {
      {"\xc2\xa0", "a no-break space"},
      {"\xe2\x80\x8b", "a zero-width space"},
      {"\xef\xbb\xbf", "a byte-order mark"}};
  for (const auto& [bytes, name] : kInvisible) {
    if (key.find(bytes) == kNowhere) continue;
    return input.ErrorAt(input.line(), fmt::format("{} has {}; remove it", Quote(key), name));
  }
  if (std::ranges::none_of(key, absl::ascii_iscntrl)) return absl::OkStatus();
  return input.ErrorAt(input.line(),
                       fmt::format("{} has a control character; remove it", Quote(key)));
}

std::vector<std::string> HostsWords(std::string_view line) {
  return absl::StrSplit(Absl(line.substr(0, line.find('#'))), absl::ByAnyChar(" \t"),
                        absl::SkipEmpty());
}

bool IsAddress(const std::string& word) {
  in6_addr address = {};
  // An IPv6 address may name an interface, as in fe80::1%lo0.
  return inet_pton(AF_INET, word.c_str(), &address) == 1 ||
         inet_pton(AF_INET6, word.substr(0, word.find('%')).c_str(), &address) == 1;
}

struct Assignment {
  std::string_view name;
  std::string_view rest;  // All that follows the equals sign.
};

std::optional<Assignment> SplitAssignment(std::string_view line) {
  constexpr std::string_view kExport = "export";
  const size_t equals = line.find('=');
  if (equals == kNowhere) return std::nullopt;
  std::string_view name = Trim(line.substr(0, equals));
  if (name.starts_with(kExport) && name.find_first_of(" \t") == kExport.size()) {
    name = Trim(name.substr(kExport.size()));
  }
  if (name.empty() || name.find_first_of(" \t\"',;") != kNowhere) return std::nullopt;
  return Assignment{name, line.substr(equals + 1)};
}

// Adds `text` to `value` up to the closing `quote`, and returns what follows that. None if the
// quote is still open.
std::optional<std::string_view> TakeQuoted(std::string_view text, char quote, std::string& value) {
  constexpr std::string_view kEscapes = "nrt\"\\$`";
  constexpr std::string_view kMeanings = "\n\r\t\"\\$`";
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == quote) return text.substr(i + 1);
    const bool may_escape = quote == '"' && text[i] == '\\' && i + 1 < text.size();
    const size_t escape = may_escape ? kEscapes.find(text[i + 1]) : kNowhere;
    value += escape == kNowhere ? text[i] : kMeanings[escape];
    if (escape != kNowhere) ++i;
  }
  return std::nullopt;
}

// `rest` follows the equals sign. A quoted value may go on in further lines of `input`.
absl::StatusOr<std::string> ReadEnvValue(Input& input, std::string_view rest) {
  const size_t start = rest.find_first_not_of(" \t");
  if (start == kNowhere || (rest[start] != '"' && rest[start] != '\'')) {
    return std::string(Trim(WithoutTrailingComment(rest, "#")));
  }
  const char quote = rest[start];
  const uint64_t first_line = input.line();
  std::string value;
  std::optional<std::string_view> after = TakeQuoted(rest.substr(start + 1), quote, value);
  while (!after) {
    QS_ASSIGN_OR_RETURN(const std::string_view line, input.ReadLine(kMaxLineBytes));
    if (line.empty() || value.size() > kMaxValueBytes) {
      return input.ErrorAt(first_line, "a quote is never closed");
    }
    value += '\n';
    after = TakeQuoted(WithoutLineEnd(line), quote, value);
  }
  if (!Trim(*after).empty() && !Trim(*after).starts_with('#')) {
    return input.ErrorAt(
        first_line,
        fmt::format("text follows the closing quote{}",
                    input.line() > first_line ? fmt::format(" on line {}", input.line()) : ""));
  }
  return value;
}

}  // namespace

absl::Status ReadList(Input& input, const RecordVisitor& visit) {
  return ForEachLine(input, [&](std::string_view line) {
    const std::string_view key = Trim(WithoutTrailingComment(line, "#;"));
    if (key.empty() || key.starts_with('#') || key.starts_with(';')) return absl::OkStatus();
    // Otherwise any text would pass for a list, such as the error page of a failed download.
    if (key.find_first_of(" \t") != kNowhere) {
      return input.ErrorAt(
          input.line(),
          fmt::format("{} has a space, but a list has one word a line; {}", Quote(key),
                      IsHostsLine(key) ? "for a hosts file, add --format hosts"
                                       : "keys with spaces need CSV or JSON Lines"));
    }
    QS_RETURN_IF_ERROR(CheckVisible(input, key));
    return visit({.key = std::string(key), .line = input.line()});
  });
}

bool IsHostsLine(std::string_view line) {
  const std::vector<std::string> words = HostsWords(line);
  return words.size() > 1 && IsAddress(words[0]) && !words[1].starts_with(';');
}

absl::Status ReadHosts(Input& input, const RecordVisitor& visit) {
  return ForEachLine(input, [&](std::string_view line) {
    const std::vector<std::string> words = HostsWords(line);
    if (words.empty()) return absl::OkStatus();
    for (const std::string& word : words) QS_RETURN_IF_ERROR(CheckVisible(input, word));
    if (words.size() == 1 || !IsAddress(words[0])) {
      return input.ErrorAt(
          input.line(),
          fmt::format("expected an IP address and names but found {}{}", Quote(Trim(line)),
                      words.size() == 1 ? "; for one key a line, add --format list" : ""));
    }
    for (size_t i = 1; i < words.size(); ++i) {
      QS_RETURN_IF_ERROR(visit({.key = words[i], .value = words[0], .line = input.line()}));
    }
    return absl::OkStatus();
  });
}

bool IsEnvLine(std::string_view line) { return SplitAssignment(line).has_value(); }

absl::Status ReadEnv(Input& input, const RecordVisitor& visit) {
  return ForEachLine(input, [&](std::string_view line) {
    if (Trim(line).empty() || Trim(line).starts_with('#')) return absl::OkStatus();
    const std::optional<Assignment> assignment = SplitAssignment(line);
    if (!assignment) {
      // The line is not quoted here, since these files hold secrets.
      return input.ErrorAt(input.line(), "expected NAME=VALUE, with no space or quote in the name");
    }
    QS_RETURN_IF_ERROR(CheckVisible(input, assignment->name));
    Record record = {.key = std::string(assignment->name), .line = input.line()};
    QS_ASSIGN_OR_RETURN(record.value, ReadEnvValue(input, assignment->rest));
    return visit(std::move(record));
  });
}

}  // namespace qs::program
