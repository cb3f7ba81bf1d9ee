#include "lib/ext/archive/aws_profile.h"

#include <unistd.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lib/util/files.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// As in AWS's own readers, a comment that follows text must follow a space too.
absl::string_view WithoutComment(absl::string_view line) {
  for (size_t i = 0; i < line.size(); ++i) {
    if ((line[i] == '#' || line[i] == ';') && (i == 0 || absl::ascii_isblank(line[i - 1]))) {
      return line.substr(0, i);
    }
  }
  return line;
}

absl::string_view Unquoted(absl::string_view text) {
  const bool quoted = text.size() >= 2 && (text[0] == '"' || text[0] == '\'') &&
                      text.find(text[0], 1) == text.size() - 1;
  return quoted ? text.substr(1, text.size() - 2) : text;
}

// What is between the brackets, with single spaces and no quotes.
std::string NormalHeader(absl::string_view inside) {
  return absl::StrJoin(absl::StrSplit(inside, absl::ByAnyChar(" \t\"'"), absl::SkipEmpty()), " ");
}

absl::StatusOr<AwsSettings> ReadFileSection(const std::string& path, const std::string& header) {
  constexpr uint64_t kMaxBytes = uint64_t{16} << 20;
  // A service often has a HOME that it may not enter.
  if (access(path.c_str(), F_OK) != 0) return AwsSettings();
  QS_ASSIGN_OR_RETURN(const std::string text, ReadFilePrefix(path, kMaxBytes));
  absl::StatusOr<AwsSettings> settings = ReadAwsSection(text, header);
  QS_RETURN_IF_ERROR(Annotate(settings.status(), Quote(path)));
  return settings;
}

}  // namespace

absl::StatusOr<AwsSettings> ReadAwsSection(std::string_view text, const std::string& header) {
  if (text.find('\0') != std::string_view::npos) {
    return absl::InvalidArgumentError("it is UTF-16 or no text at all; save it as UTF-8");
  }
  const std::string lines = absl::StrReplaceAll(absl::StripPrefix(AbslView(text), "\xEF\xBB\xBF"),
                                                {{"\r\n", "\n"}, {"\r", "\n"}});
  AwsSettings settings;
  bool wanted = false;
  std::string outer;  // The last setting that was not nested, if it has no value.
  size_t outer_indent = 0;
  int number = 0;
  for (const absl::string_view raw : absl::StrSplit(lines, '\n')) {
    ++number;
    const absl::string_view line = absl::StripAsciiWhitespace(WithoutComment(raw));
    if (line.empty()) continue;
    if (line[0] == '[') {
      const size_t end = line.find(']');
      if (end == absl::string_view::npos) {
        return absl::InvalidArgumentError(fmt::format("line {} lacks its closing bracket", number));
      }
      wanted = NormalHeader(line.substr(1, end - 1)) == NormalHeader(header);
      outer.clear();
      continue;
    }
    if (!wanted) continue;
    const size_t sign = line.find_first_of("=:");
    if (sign == 0 || sign == absl::string_view::npos) {
      return absl::InvalidArgumentError(fmt::format("line {} is not NAME = VALUE", number));
    }
    std::string name = absl::AsciiStrToLower(absl::StripAsciiWhitespace(line.substr(0, sign)));
    absl::string_view value = absl::StripAsciiWhitespace(line.substr(sign + 1));
    // A command's quotes are for the shell.
    if (name != "credential_process") value = Unquoted(value);
    const size_t indent = raw.find_first_not_of(" \t");
    if (!outer.empty() && indent > outer_indent) {
      name = fmt::format("{}.{}", outer, name);
    } else {
      outer = value.empty() ? name : "";
      outer_indent = indent;
    }
    settings[name] = std::string(value);
  }
  return settings;
}

absl::StatusOr<AwsSettings> AwsProfile::Load() const {
  // std::map::merge keeps existing entries, so the sources come in order of precedence.
  QS_ASSIGN_OR_RETURN(AwsSettings settings, ReadFileSection(credentials_file, name));
  const auto merge = [&](const std::string& header) -> absl::Status {
    QS_ASSIGN_OR_RETURN(AwsSettings more, ReadFileSection(config_file, header));
    settings.merge(more);
    return absl::OkStatus();
  };
  QS_RETURN_IF_ERROR(merge("profile " + name));
  if (name == "default") QS_RETURN_IF_ERROR(merge(name));
  if (settings.contains("services")) QS_RETURN_IF_ERROR(merge("services " + settings["services"]));
  return settings;
}

}  // namespace qs::internal
