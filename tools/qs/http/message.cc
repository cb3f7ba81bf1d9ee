#include "http/message.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

// What comes before and after the first `separator`.
std::pair<std::string_view, std::string_view> Cut(std::string_view text, char separator) {
  const size_t at = text.find(separator);
  if (at == std::string_view::npos) return {text, {}};
  return {text.substr(0, at), text.substr(at + 1)};
}

absl::Status PercentDecode(std::string_view text, std::string& bytes) {
  bytes.clear();
  for (size_t percent = 0; (percent = text.find('%')) != std::string_view::npos;) {
    const std::string_view hex = text.substr(percent + 1, 2);
    if (hex.size() < 2 || !absl::ascii_isxdigit(hex[0]) || !absl::ascii_isxdigit(hex[1])) {
      return Invalid("the URL has a % that two hex digits do not follow; write it as %25");
    }
    bytes.append(text.substr(0, percent)).append(absl::HexStringToBytes(Absl(hex)));
    text.remove_prefix(percent + 3);
  }
  bytes += text;
  return absl::OkStatus();
}

// A request that was meant for a proxy has "http://HOST" before its path.
std::string_view WithoutOrigin(std::string_view target) {
  for (const std::string_view scheme : {"http://", "https://"}) {
    if (!EqualsIgnoreCase(target.substr(0, scheme.size()), scheme)) continue;
    return target.substr(std::min(target.find_first_of("/?", scheme.size()), target.size()));
  }
  return target;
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

size_t HttpHeaders::Position(std::string_view name) const {
  size_t position = 0;
  while (position < count_ && (fields_[position].first.size() != name.size() ||
                               !EqualsIgnoreCase(fields_[position].first, name))) {
    ++position;
  }
  return position;
}

void HttpHeaders::Add(std::string_view name, std::string_view value) {
  if (const size_t position = Position(name); position < count_) {
    std::string& values = fields_[position].second;
    values.append(values.empty() ? "" : ",").append(value);
    return;
  }
  if (count_ == fields_.size()) fields_.emplace_back();
  fields_[count_].first = name;
  fields_[count_++].second = value;
}

std::string_view HttpHeaders::Find(std::string_view name) const {
  const size_t position = Position(name);
  return position < count_ ? fields_[position].second : std::string_view();
}

std::string_view HttpRequest::Parameter(std::string_view name) const {
  const auto found = query.find(name);
  return found == query.end() ? std::string_view() : found->second;
}

absl::Status HttpRequest::SetTarget(std::string_view target) {
  const auto [encoded_path, parameters] = Cut(WithoutOrigin(target), '?');
  QS_RETURN_IF_ERROR(PercentDecode(encoded_path, path));
  query.clear();
  for (std::string_view rest = parameters; !rest.empty(); rest = Cut(rest, '&').second) {
    std::string pair(Cut(rest, '&').first);
    if (pair.empty()) continue;
    std::replace(pair.begin(), pair.end(), '+', ' ');
    std::string name;
    std::string value;
    QS_RETURN_IF_ERROR(PercentDecode(Cut(pair, '=').first, name));
    QS_RETURN_IF_ERROR(PercentDecode(Cut(pair, '=').second, value));
    if (!query.emplace(name, std::move(value)).second) {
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

bool HttpRequest::Lists(std::string_view name, std::string_view item) const {
  for (std::string_view rest = Header(name); !rest.empty(); rest = Cut(rest, ',').second) {
    const auto [listed, parameter] = Cut(Cut(rest, ',').first, ';');
    if (!EqualsIgnoreCase(Trim(listed), item)) continue;
    double weight = 1;
    return !absl::SimpleAtod(Absl(Cut(parameter, '=').second), &weight) || weight > 0;
  }
  return false;
}

void HttpResponse::Reset() {
  constexpr size_t kMostKeptBytes = size_t{64} << 10;
  status = 200;
  headers.clear();
  body.clear();
  if (body.capacity() > kMostKeptBytes) body.shrink_to_fit();
  parts = nullptr;
}

HttpResponse& HttpResponse::Set(std::string_view name, std::string_view value) {
  absl::StrAppend(&headers, Absl(name), ": ", Absl(value), "\r\n");
  return *this;
}

HttpResponse& HttpResponse::Set(std::string_view name, uint64_t number) {
  absl::StrAppend(&headers, Absl(name), ": ", number, "\r\n");
  return *this;
}

HttpResponse& HttpResponse::SetAge(absl::Duration age) {
  if (age == absl::InfiniteDuration()) return *this;
  return Set("Qs-Age-Ms", absl::ToInt64Milliseconds(std::max(age, absl::ZeroDuration())));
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
  return {.content_type = std::string(kBinaryType), .body = std::move(bytes)};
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

bool PassesIfMatch(const HttpRequest& request, std::string_view etag) {
  return !request.headers.Has("if-match") || request.Lists("if-match", etag) ||
         request.Lists("if-match", "*");
}

bool PassesIfNoneMatch(const HttpRequest& request, std::string_view etag) {
  return !request.headers.Has("if-none-match") ||
         !(request.Lists("if-none-match", etag) || request.Lists("if-none-match", "*") ||
           request.Lists("if-none-match", absl::StrCat("W/", Absl(etag))));
}

void ApplyConditionsAndRange(const HttpRequest& request, std::string_view etag,
                             HttpResponse& response) {
  response.Set("ETag", etag).Set("Accept-Ranges", "bytes");
  if (!PassesIfMatch(request, etag)) {
    // Anew, since headers such as Content-Encoding do not describe this body.
    response = TextResponse(412, "the value does not have an ETag that If-Match lists");
    response.Set("ETag", etag);
    return;
  }
  if (!PassesIfNoneMatch(request, etag)) {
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
