// Blocking HTTP requests, by libcurl.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/util/retry_policy.h"

namespace qs::internal {

struct HttpOptions {
  std::string ca_file = {};
  std::string cert_file = {};
  std::string key_file = {};
  std::string unix_socket = {};
  std::string connect_to = {};  // "host:port", if not that of the URL.
  bool use_proxy = false;       // The one that the environment names.
  absl::Duration stall_timeout = absl::Seconds(10);
};

struct HttpCall {
  const char* method = "GET";
  std::string url = {};
  std::vector<std::string> headers = {};
  std::optional<std::string_view> body = {};
  uint64_t max_reply_bytes = uint64_t{16} << 20;
  // With a region, it is signed for S3.
  std::string region = {};
  std::string access_key = {};
  std::string secret_key = {};
};

struct HttpReply {
  // Empty if there is none.
  std::string Header(const std::string& lowercase_name) const;
  // Lower and upper bounds on the time since Last-Modified, by the server's own clock. Its dates
  // are cut to whole seconds, so the truth is within a second of their difference.
  absl::Duration UnchangedFor() const;
  absl::Duration UnchangedAtMost() const {
    return UnchangedFor() + absl::Seconds(Header("date") == Header("last-modified") ? 1 : 2);
  }
  // Another try may succeed.
  bool transient() const { return status >= 500 || status == 429 || status == 408; }

  int status = 0;
  std::map<std::string, std::string> headers;
  std::string body;
};

// Thread-safe. It keeps connections open, and follows no redirect.
class HttpClient {
 public:
  explicit HttpClient(HttpOptions options) : options_(std::move(options)) {}
  ~HttpClient();

  // Tries again after a broken connection, throttling or a server's error. The last reply is
  // returned whatever its status.
  absl::StatusOr<HttpReply> Send(const HttpCall& call, const RetryPolicy& retry);

 private:
  absl::StatusOr<HttpReply> SendOnce(const HttpCall& call, const RetryPolicy& retry);

  const HttpOptions options_;
  Mutex mu_;
  std::vector<void*> idle_ ABSL_GUARDED_BY(mu_);  // Multi handles, each with its connection.
};

// For a part of a URL's path or query.
std::string UrlEscape(std::string_view text);

}  // namespace qs::internal
