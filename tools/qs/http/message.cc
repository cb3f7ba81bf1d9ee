#include "http/message.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

std::vector<std::string> Split(std::string_view text, char separator) {
  return absl::StrSplit(Absl(text), separator, absl::SkipEmpty());
}

// What comes before and after the first `separator`.
std::pair<std::string_view, std::string_view> Cut(std::string_view text, char separator) {
  const size_t at = text.find(separator);
  if (at == std::string_view::npos) return {text, {}};
  return {text.substr(0, at), text.substr(at + 1)};
}

absl::StatusOr<std::string> PercentDecode(std::string_view text) {
  std::string bytes;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '%') {
      bytes += text[i];
      continue;
    }
    const std::string_view hex = text.substr(i + 1, 2);
    if (hex.size() < 2 || !absl::ascii_isxdigit(hex[0]) || !absl::ascii_isxdigit(hex[1])) {
      return Invalid("the URL has a % that two hex digits do not follow; write it as %25");
    }
    bytes += absl::HexStringToBytes(Absl(hex));
    i += 2;
  }
  return bytes;
}

// A request that was meant for a proxy has "http://HOST" before its path.
std::string_view WithoutOrigin(std::string_view target) {
  for (const std::string_view scheme : {"http://", "https://"}) {
    if (!EqualsIgnoreCase(target.substr(0, scheme.size()), scheme)) continue;
    return target.substr(std::min(target.find_first_of("/?", scheme.size()), target.size()));
  }
  return target;
}

std::string_view Find(const std::map<std::string, std::string>& map, const std::string& name) {
  const auto found = map.find(name);
  return found == map.end() ? std::string_view() : found->second;
}

}  // namespace

std::optional<ByteRange> ParseRange(std::string_view header, uint64_t size) {
  const auto [unit, range] = Cut(header, '=');
  if (!EqualsIgnoreCase(unit, "bytes") || range.find('-') == std::string_view::npos) return {};
  const auto [from, to] = Cut(range, '-');
  const absl::StatusOr<uint64_t> first = ParseCount(from);
  const absl::StatusOr<uint64_t> last = ParseCount(to);
  if (from.empty() && last.ok()) return ByteRange{size - std::min(*last, size), size};
  if (first.ok() && to.empty()) return ByteRange{*first, size};
  if (!first.ok() || !last.ok() || *last < *first) return {};
  return ByteRange{*first, *last < size ? *last + 1 : size};
}

std::string_view HttpRequest::Header(const std::string& lowercase_name) const {
  return Find(headers, lowercase_name);
}

std::string_view HttpRequest::Parameter(const std::string& name) const { return Find(query, name); }

absl::Status HttpRequest::SetTarget(std::string_view target) {
  const auto [encoded_path, parameters] = Cut(WithoutOrigin(target), '?');
  QS_ASSIGN_OR_RETURN(path, PercentDecode(encoded_path));
  for (const std::string& pair : Split(absl::StrReplaceAll(Absl(parameters), {{"+", " "}}), '&')) {
    QS_ASSIGN_OR_RETURN(const std::string name, PercentDecode(Cut(pair, '=').first));
    QS_ASSIGN_OR_RETURN(const std::string value, PercentDecode(Cut(pair, '=').second));
    if (!query.emplace(name, value).second) {
      return Invalid("the parameter {} is given twice", Quote(name));
    }
  }
  return absl::OkStatus();
}

absl::Status HttpRequest::AllowParameters(std::initializer_list<std::string_view> names) const {
  for (const auto& [name, value] : query) {
    if (std::find(names.begin(), names.end(), name) == names.end()) {
      return Invalid("unknown parameter {}", Quote(name));
    }
  }
  return absl::OkStatus();
}

bool HttpRequest::Lists(const std::string& lowercase_name, std::string_view item) const {
  for (const std::string& element : Split(Header(lowercase_name), ',')) {
    const auto [name, parameter] = Cut(element, ';');
    if (!EqualsIgnoreCase(Trim(name), item)) continue;
    double weight = 1;
    return !absl::SimpleAtod(Absl(Cut(parameter, '=').second), &weight) || weight > 0;
  }
  return false;
}

HttpResponse& HttpResponse::Set(std::string name, std::string value) {
  headers.emplace_back(std::move(name), std::move(value));
  return *this;
}

HttpResponse& HttpResponse::SetAge(absl::Duration age) {
  if (age == absl::InfiniteDuration()) return *this;
  return Set("Qs-Age-Ms", std::to_string(absl::ToInt64Milliseconds(age)));
}

HttpResponse& HttpResponse::SetRange(ByteRange range, uint64_t size) {
  const bool empty = range.begin >= range.end;
  status = empty ? 416 : 206;
  return Set("Content-Range",
             empty ? fmt::format("bytes */{}", size)
                   : fmt::format("bytes {}-{}/{}", range.begin, range.end - 1, size));
}

HttpResponse TextResponse(int status, std::string_view line) {
  return {.status = status, .body = OneLine(line) + "\n"};
}

HttpResponse JsonResponse(std::string json) {
  return {.content_type = "application/json", .body = std::move(json)};
}

HttpResponse BinaryResponse(std::string bytes) {
  return {.content_type = "application/octet-stream", .body = std::move(bytes)};
}

HttpResponse ErrorResponse(const absl::Status& status) {
  using enum absl::StatusCode;
  switch (status.code()) {
    case kInvalidArgument:
      return TextResponse(400, Message(status));
    case kUnauthenticated:
      return TextResponse(401, Message(status)).Set("WWW-Authenticate", "Bearer realm=\"qs\"");
    case kPermissionDenied:
      return TextResponse(403, Message(status));
    default:
      return TextResponse(503, Message(status)).Set("Retry-After", "1");
  }
}

std::string HttpDate(absl::Time time) {
  return absl::FormatTime("%a, %d %b %Y %H:%M:%S GMT", time, absl::UTCTimeZone());
}

void ApplyConditionsAndRange(const HttpRequest& request, const std::string& etag,
                             HttpResponse& response) {
  response.Set("ETag", etag).Set("Accept-Ranges", "bytes");
  if (request.headers.contains("if-match") && !request.Lists("if-match", etag) &&
      !request.Lists("if-match", "*")) {
    // Anew, since headers such as Content-Encoding do not describe this body.
    response = TextResponse(412, "the value does not have an ETag that If-Match lists");
    response.Set("ETag", etag);
    return;
  }
  if (request.Lists("if-none-match", etag) || request.Lists("if-none-match", "W/" + etag) ||
      request.Lists("if-none-match", "*")) {
    response.status = 304;
    response.body = {};
    return;
  }
  const uint64_t size = response.body.size();
  const std::optional<ByteRange> range = ParseRange(request.Header("range"), size);
  const std::string_view if_range = request.Header("if-range");
  if (!range || (!if_range.empty() && if_range != etag)) return;
  response.SetRange(*range, size).body =
      range->begin < range->end ? response.body.substr(range->begin, range->end - range->begin)
                                : "";
}

}  // namespace qs::program
