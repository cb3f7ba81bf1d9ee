// Parsing and printing the value of each kind of setting. The settings are in setting_table.cc.
#include "serve/settings.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "formats/json.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

using Text = Setting::Text;
using Listen = Setting::Listen;
using Mode = Setting::Mode;
using List = Setting::List;
using Switch = Setting::Switch;
using Count = Setting::Count;
using Size = Setting::Size;
using Time = Setting::Time;
using Share = Setting::Share;

// Each kind of field has a Parse, a Show and a PlaceholderOf.

absl::StatusOr<std::string> Parse(const Text& field, const std::string& text) {
  if (field.placeholder.find('|') == std::string_view::npos) return text;
  const std::vector<std::string> choices = absl::StrSplit(Absl(field.placeholder), '|');
  for (const std::string& choice : choices) {
    if (EqualsIgnoreCase(text, choice)) return choice;
  }
  return Invalid("{} is not one of {}", Quote(text), absl::StrJoin(choices, ", "));
}

// An address that names no interface is on loopback.
absl::StatusOr<std::string> Parse(const Listen&, const std::string& text) {
  if (text.empty() || (text.starts_with("unix:") && text != "unix:")) return text;
  const size_t colon = text.rfind(':');
  const bool has_colon = colon != std::string::npos;
  const std::string host = has_colon ? text.substr(0, colon) : "";
  const absl::StatusOr<uint64_t> port = ParseCount(has_colon ? text.substr(colon + 1) : text);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (!port.ok() || *port > 65535 ||
      (!bracketed && host.find_first_of(":/ []") != std::string::npos)) {
    return Invalid("{} is not HOST:PORT, PORT or unix:PATH", Quote(text));
  }
  return fmt::format("{}:{}", host.empty() ? "127.0.0.1" : host, *port);
}

absl::StatusOr<std::string> Parse(const Mode&, const std::string& text) {
  const bool three_digits = text.size() == 3 || (text.size() == 4 && text[0] == '0');
  if (text.empty()) return text;
  if (three_digits && text.find_first_not_of("01234567") == std::string::npos) {
    return "0" + text.substr(text.size() - 3);
  }
  return Invalid("{} is not a mode in octal, such as 0660", Quote(text));
}

absl::StatusOr<bool> Parse(const Switch&, const std::string& text) {
  bool value = EqualsIgnoreCase(text, "on");
  if (value || EqualsIgnoreCase(text, "off") || absl::SimpleAtob(text, &value)) return value;
  return Invalid("{} is not true or false", Quote(text));
}

absl::StatusOr<uint64_t> Parse(const Count& field, const std::string& text) {
  const absl::StatusOr<uint64_t> count = ParseCount(text);
  if (count.ok() && *count >= 1 && *count <= field.max) return *count;
  return Invalid("{} is not a whole number from 1 to {}", Quote(text), field.max);
}

absl::StatusOr<uint64_t> Parse(const Size& field, const std::string& text) {
  QS_ASSIGN_OR_RETURN(const uint64_t bytes, ParseSize(text));
  if (bytes < field.min) return Invalid("{} is less than {}", Quote(text), ExactSize(field.min));
  return bytes;
}

absl::StatusOr<absl::Duration> Parse(const Time& field, const std::string& text) {
  QS_ASSIGN_OR_RETURN(const absl::Duration time, ParseDuration(text));
  if (time == absl::ZeroDuration() && !field.may_be_zero) return Invalid("it may not be zero");
  return time;
}

absl::StatusOr<double> Parse(const Share&, const std::string& text) { return ParseShare(text); }

template <typename Field>
absl::Status AssignField(const Field& field, const std::vector<std::string>& values, Settings& to) {
  if (values.size() != 1) return Invalid("expected one value but found {}", values.size());
  QS_ASSIGN_OR_RETURN(to.*field.member, Parse(field, values[0]));
  return absl::OkStatus();
}

absl::Status AssignField(const List& field, const std::vector<std::string>& values, Settings& to) {
  for (const std::string& value : values) {
    if (std::count(values.begin(), values.end(), value) > 1) {
      return Invalid("{} is listed twice", Quote(value));
    }
  }
  to.*field.member = values;
  return absl::OkStatus();
}

// JSON's quoted strings are YAML's too.
std::string ShowText(const std::string& text) {
  const bool plain = std::all_of(text.begin(), text.end(), absl::ascii_islower) && text != "null" &&
                     text != "on" && text != "off";
  return plain ? text : JsonString(text);
}

std::string Show(const Text&, const std::string& text) { return ShowText(text); }
std::string Show(const Listen&, const std::string& address) { return ShowText(address); }
std::string Show(const Mode&, const std::string& mode) { return ShowText(mode); }
std::string Show(const Switch&, bool value) { return value ? "true" : "false"; }
std::string Show(const Count&, uint64_t count) { return std::to_string(count); }
std::string Show(const Size&, uint64_t bytes) { return ExactSize(bytes); }
std::string Show(const Time&, absl::Duration time) {
  return time == absl::InfiniteDuration() ? "" : absl::FormatDuration(time);
}
std::string Show(const Share&, double share) { return fmt::format("{}", share); }
std::string Show(const List&, const std::vector<std::string>& items) {
  const auto quote = [](std::string* out, const std::string& item) { *out += JsonString(item); };
  return items.empty() ? "" : "[" + absl::StrJoin(items, ", ", quote) + "]";
}

std::string_view PlaceholderOf(const Text& field) { return field.placeholder; }
std::string_view PlaceholderOf(const List& field) { return field.placeholder; }
std::string_view PlaceholderOf(const Listen&) { return "ADDR"; }
std::string_view PlaceholderOf(const Mode&) { return "MODE"; }
std::string_view PlaceholderOf(const Switch&) { return ""; }
std::string_view PlaceholderOf(const Count&) { return "COUNT"; }
std::string_view PlaceholderOf(const Size&) { return "SIZE"; }
std::string_view PlaceholderOf(const Time&) { return "TIME"; }
std::string_view PlaceholderOf(const Share&) { return "SHARE"; }

}  // namespace

SocketAccess ListenerSettings::SocketIn(const Settings& settings) const {
  SocketAccess access = {.group = settings.*group};
  if (!(settings.*mode).empty()) {
    access.mode = std::stoul(settings.*mode, nullptr, 8);
  } else if (!access.group.empty()) {
    access.mode = 0660;
  }
  return access;
}

std::string Setting::EnvironmentName() const {
  return "QS_" + absl::AsciiStrToUpper(absl::StrReplaceAll(Absl(name), {{"-", "_"}}));
}

std::string_view Setting::Placeholder() const {
  return std::visit([](const auto& kind) { return PlaceholderOf(kind); }, field);
}

std::string Setting::Default() const { return ToYaml(Settings()); }

absl::Status Setting::Assign(const std::vector<std::string>& values, Settings& settings) const {
  return std::visit([&](const auto& kind) { return AssignField(kind, values, settings); }, field);
}

std::string Setting::ToYaml(const Settings& settings) const {
  return std::visit([&](const auto& kind) { return Show(kind, settings.*kind.member); }, field);
}

}  // namespace qs::program
