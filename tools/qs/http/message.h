// HTTP requests and responses as routes see them, and the parts of the protocol that routes share.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace qs::program {

// A GET or a HEAD.
struct HttpRequest {
  // These two are empty for a name that the request lacks.
  std::string_view Header(const std::string& lowercase_name) const;
  std::string_view Parameter(const std::string& name) const;

  // Fills in `path` and `query`.
  absl::Status SetTarget(std::string_view target);
  // Refuses any other parameter, since a misspelt one would give a wrong answer silently.
  absl::Status AllowParameters(std::initializer_list<std::string_view> names) const;

  // Whether a header that is a list, such as Accept-Encoding, has `item` with a weight above 0.
  bool Lists(const std::string& lowercase_name, std::string_view item) const;

  std::string path;  // Decoded.
  std::map<std::string, std::string> query;
  std::map<std::string, std::string> headers;  // Repeats are joined with commas.
  std::vector<std::string> peer_names;         // From a verified client certificate.
};

struct ByteRange {
  uint64_t begin = 0;
  uint64_t end = 0;  // Not included.
};

struct HttpResponse {
  // `value` must be a valid header value: never a user's text.
  HttpResponse& Set(std::string name, std::string value);
  // Says nothing if the age is unknown.
  HttpResponse& SetAge(absl::Duration age);
  // Makes this the answer for `range` of `size` bytes: a 206, or a 416 if the range is empty.
  HttpResponse& SetRange(ByteRange range, uint64_t size);

  int status = 200;
  std::string content_type = "text/plain; charset=utf-8";
  std::vector<std::pair<std::string, std::string>> headers = {};
  std::string body = {};
};

HttpResponse TextResponse(int status, std::string_view line);
HttpResponse JsonResponse(std::string json);
HttpResponse BinaryResponse(std::string bytes);
// Never a 404, which is kept for keys that are absent.
HttpResponse ErrorResponse(const absl::Status& status);

std::string HttpDate(absl::Time time);

// None for a header to ignore: a malformed one, or one with several ranges.
std::optional<ByteRange> ParseRange(std::string_view header, uint64_t size);

// Narrows a 200 with the whole body to what If-Match, If-None-Match, If-Range and Range ask for.
void ApplyConditionsAndRange(const HttpRequest& request, const std::string& etag,
                             HttpResponse& response);

// Call it once, from any thread.
using HttpResponder = std::function<void(HttpResponse)>;
// Runs on the server's only thread, so it must not block.
using HttpHandler = std::function<void(HttpRequest, HttpResponder)>;

}  // namespace qs::program
