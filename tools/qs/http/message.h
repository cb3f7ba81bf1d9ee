// HTTP requests and responses as routes see them, and the parts of the protocol that routes share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace qs::program {

inline constexpr std::string_view kTextType = "text/plain; charset=utf-8";
inline constexpr std::string_view kBinaryType = "application/octet-stream";

// A request's headers. Names are in any case, and repeats are joined with commas.
class HttpHeaders {
 public:
  // Keeps the buffers for the next request.
  void Clear() { count_ = 0; }
  void Add(std::string_view name, std::string_view value);
  bool Has(std::string_view name) const { return Position(name) < count_; }
  // Empty if there is none.
  std::string_view Find(std::string_view name) const;

 private:
  size_t Position(std::string_view name) const;

  std::vector<std::pair<std::string, std::string>> fields_;
  size_t count_ = 0;  // Of `fields_` that are in use.
};

struct HttpRequest {
  bool is_read() const { return method == "GET" || method == "HEAD"; }

  // These two are empty for a name that the request lacks.
  std::string_view Header(std::string_view name) const { return headers.Find(name); }
  std::string_view Parameter(std::string_view name) const;

  // Fills in `path` and `query`.
  absl::Status SetTarget(std::string_view target);
  // Refuses any other parameter, since a misspelt one would give a wrong answer silently.
  absl::Status AllowParameters(std::initializer_list<std::string_view> names) const;

  // Whether a header that is a list, such as Accept-Encoding, has `item` with a weight above 0.
  bool Lists(std::string_view name, std::string_view item) const;

  std::string method;
  std::string path;  // Decoded.
  std::map<std::string, std::string, std::less<>> query;
  HttpHeaders headers;
  std::string body;
  std::vector<std::string> peer_names;  // From a verified client certificate.
};

struct ByteRange {
  uint64_t begin = 0;
  uint64_t end = 0;  // Not included.
};

// A body that is sent as it comes into being.
class BodyParts {
 public:
  // Call it once, from any thread.
  using Give = std::function<void(std::string part, bool last)>;

  virtual ~BodyParts() = default;
  // Called on the server's thread, once the client has taken the part before.
  virtual void Next(Give give) = 0;
};

struct HttpResponse {
  // Makes this an empty 200, and keeps small buffers.
  void Reset();
  // `value` must be a valid header value: never a user's text.
  HttpResponse& Set(std::string_view name, std::string_view value);
  HttpResponse& Set(std::string_view name, uint64_t number);
  // Says nothing if the age is unknown.
  HttpResponse& SetAge(absl::Duration age);
  // Makes this the answer for `range` of `size` bytes: a 206, or a 416 if the range is empty.
  HttpResponse& SetRange(ByteRange range, uint64_t size);

  int status = 200;
  std::string content_type = std::string(kTextType);
  std::string headers = {};  // As they are sent.
  std::string body = {};
  std::shared_ptr<BodyParts> parts = {};  // In place of `body`.
};

HttpResponse TextResponse(int status, std::string_view line);
HttpResponse JsonResponse(std::string json);
HttpResponse BinaryResponse(std::string bytes);
// Never a 404, which is kept for keys that are absent.
HttpResponse ErrorResponse(const absl::Status& status);

std::string HttpDate(absl::Time time);

// None for a header to ignore: a malformed one, or one with several ranges.
std::optional<ByteRange> ParseRange(std::string_view header, uint64_t size);

// Whether a request's If-Match, or its If-None-Match, holds for a value with the tag `etag`.
bool PassesIfMatch(const HttpRequest& request, std::string_view etag);
bool PassesIfNoneMatch(const HttpRequest& request, std::string_view etag);

// Narrows a 200 with the whole body to what If-Match, If-None-Match, If-Range and Range ask for.
void ApplyConditionsAndRange(const HttpRequest& request, std::string_view etag,
                             HttpResponse& response);

// Call it once, from any thread.
using HttpResponder = std::function<void(HttpResponse)>;
// Runs on the server's only thread, so it must not block.
using HttpHandler = std::function<void(HttpRequest, HttpResponder)>;

}  // namespace qs::program
