#include "lib/ext/http/http_client.h"

#include <curl/curl.h>

#include <array>
#include <memory>

#include <algorithm>
#include "absl/strings/ascii.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

using CurlList = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;

CurlList ToCurlList(const std::vector<std::string>& lines) {
  curl_slist* list = nullptr;
  for (const std::string& line : lines) list = curl_slist_append(list, line.c_str());
  return {list, curl_slist_free_all};
}

struct Download {
  uint64_t max_bytes = 0;
  HttpReply reply = {};
};

size_t OnBody(char* data, size_t /*one*/, size_t size, void* context) {
  constexpr uint64_t kRoomForAnError = 64 << 10;
  auto& [max_bytes, reply] = *static_cast<Download*>(context);
  if (reply.body.size() + size > max_bytes + kRoomForAnError) return 0;
  reply.body.append(data, size);
  return size;
}

size_t OnHeader(char* data, size_t /*one*/, size_t size, void* context) {
  constexpr size_t kMaxHeaders = 256;
  auto& headers = static_cast<Download*>(context)->reply.headers;
  const absl::string_view line(data, size);
  if (const size_t colon = line.find(':'); colon != absl::string_view::npos) {
    headers[absl::AsciiStrToLower(line.substr(0, colon))] =
        std::string(absl::StripAsciiWhitespace(line.substr(colon + 1)));
  }
  return headers.size() > kMaxHeaders ? 0 : size;
}

void Configure(CURL* easy, const HttpOptions& options, const HttpCall& call) {
  const auto set_if_given = [easy](CURLoption option, const std::string& text) {
    if (!text.empty()) curl_easy_setopt(easy, option, text.c_str());
  };
  set_if_given(CURLOPT_CAINFO, options.ca_file);
  set_if_given(CURLOPT_SSLCERT, options.cert_file);
  set_if_given(CURLOPT_SSLKEY, options.key_file);
  set_if_given(CURLOPT_UNIX_SOCKET_PATH, options.unix_socket);
  set_if_given(CURLOPT_USERNAME, call.access_key);
  set_if_given(CURLOPT_PASSWORD, call.secret_key);
  if (!call.region.empty()) set_if_given(CURLOPT_AWS_SIGV4, "aws:amz:" + call.region + ":s3");
  // The authorities that were named are the only ones.
  if (!options.ca_file.empty()) curl_easy_setopt(easy, CURLOPT_CAPATH, nullptr);
  if (!options.use_proxy) curl_easy_setopt(easy, CURLOPT_PROXY, "");
  const long stall_seconds = absl::ToInt64Seconds(options.stall_timeout);
  curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT, stall_seconds);
  curl_easy_setopt(easy, CURLOPT_LOW_SPEED_TIME, stall_seconds);
  curl_easy_setopt(easy, CURLOPT_LOW_SPEED_LIMIT, 1024L);
  curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, OnBody);
  curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, OnHeader);
}

// Uses the multi interface, because a blocking transfer could not be cancelled promptly.
absl::StatusOr<CURLcode> Transfer(CURLM* multi, const RetryPolicy& retry) {
  constexpr int kPollMillis = 25;
  for (int running = 0; curl_multi_perform(multi, &running) == CURLM_OK;) {
    if (const CURLMsg* done = curl_multi_info_read(multi, &running)) return done->data.result;
    if (retry.cancellation.reached()) return absl::CancelledError("the request was given up");
    if (retry.deadline.passed()) return absl::UnavailableError("no answer in time");
    curl_multi_poll(multi, nullptr, 0, kPollMillis, nullptr);
  }
  return absl::InternalError("libcurl failed");
}

}  // namespace

std::string HttpReply::Header(const std::string& lowercase_name) const {
  const auto found = headers.find(lowercase_name);
  return found == headers.end() ? "" : found->second;
}

absl::Duration HttpReply::UnchangedFor() const {
  const time_t now = curl_getdate(Header("date").c_str(), nullptr);
  const time_t modified = curl_getdate(Header("last-modified").c_str(), nullptr);
  return absl::Seconds(modified < 0 ? 0 : std::max<time_t>(now - modified - 1, 0));
}

HttpClient::~HttpClient() {
  for (void* multi : idle_) curl_multi_cleanup(multi);
}

absl::StatusOr<HttpReply> HttpClient::Send(const HttpCall& call, const RetryPolicy& retry) {
  for (Retries retries(retry);;) {
    absl::StatusOr<HttpReply> reply = SendOnce(call, retry);
    const bool transient = reply.ok() ? reply->transient() : absl::IsUnavailable(reply.status());
    if (!transient || !retries.Pause()) return reply;
  }
}

absl::StatusOr<HttpReply> HttpClient::SendOnce(const HttpCall& call, const RetryPolicy& retry) {
  [[maybe_unused]] static const CURLcode initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
  Download download{call.max_reply_bytes};
  std::array<char, CURL_ERROR_SIZE> error = {};
  const CurlList headers = ToCurlList(call.headers);
  const CurlList route = ToCurlList({"::" + options_.connect_to});
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> owner(curl_easy_init(),
                                                                  curl_easy_cleanup);
  CURL* const easy = owner.get();
  if (easy == nullptr) return absl::UnavailableError("libcurl did not start");
  Configure(easy, options_, call);
  curl_easy_setopt(easy, CURLOPT_URL, call.url.c_str());
  curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, call.method);
  curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(easy, CURLOPT_WRITEDATA, &download);
  curl_easy_setopt(easy, CURLOPT_HEADERDATA, &download);
  curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, error.data());
  if (!options_.connect_to.empty()) curl_easy_setopt(easy, CURLOPT_CONNECT_TO, route.get());
  if (call.body) {
    curl_easy_setopt(easy, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(call.body->size()));
    curl_easy_setopt(easy, CURLOPT_POSTFIELDS, call.body->empty() ? "" : call.body->data());
  }

  CURLM* multi = nullptr;
  {
    MutexLock lock(mu_);
    if (!idle_.empty()) {
      multi = idle_.back();
      idle_.pop_back();
    }
  }
  if (multi == nullptr) multi = curl_multi_init();
  if (multi == nullptr) return absl::UnavailableError("libcurl lacks memory or descriptors");
  curl_multi_add_handle(multi, easy);
  const absl::StatusOr<CURLcode> result = Transfer(multi, retry);
  curl_multi_remove_handle(multi, easy);
  {
    MutexLock lock(mu_);
    idle_.push_back(multi);
  }

  QS_RETURN_IF_ERROR(result.status());
  if (*result == CURLE_WRITE_ERROR) return absl::DataLossError("the reply is too long");
  if (*result != CURLE_OK) {
    // The details of these two differ each time, and would fill the log with one failure.
    const bool plain =
        error[0] == 0 || *result == CURLE_COULDNT_CONNECT || *result == CURLE_OPERATION_TIMEDOUT;
    return absl::UnavailableError(plain ? curl_easy_strerror(*result) : error.data());
  }
  long status = 0;
  curl_easy_getinfo(easy, CURLINFO_RESPONSE_CODE, &status);
  download.reply.status = static_cast<int>(status);
  return std::move(download.reply);
}

std::string UrlEscape(std::string_view text) {
  if (text.empty()) return "";
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  return escaped ? escaped.get() : "";
}

}  // namespace qs::internal
