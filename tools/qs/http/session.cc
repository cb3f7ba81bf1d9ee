// The only file that includes Beast, which compiles slowly.
#include "http/session.h"

#include <algorithm>
#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/status.hpp>
#include <ctime>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "net/connection.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

namespace http = boost::beast::http;
using BeastView = boost::beast::string_view;
using ErrorCode = boost::beast::error_code;

// Room for two of the longest keys, fully percent-encoded.
constexpr size_t kMaxHeadBytes = size_t{32} << 10;
constexpr size_t kMaxHeaders = 100;

std::string_view View(BeastView text) { return {text.data(), text.size()}; }

// Parses one request into buffers that the caller can reuse.
class RequestParser final : public http::basic_parser<true> {
 public:
  explicit RequestParser(HttpRequest& request) : request_(&request) {
    header_limit(kMaxHeadBytes);
    body_limit(std::numeric_limits<uint64_t>::max());  // The session has its own.
  }

  // The body will go into `request`.
  void Redirect(HttpRequest& request) { request_ = &request; }
  size_t Parse(std::string_view input, ErrorCode& error) {
    return put(boost::asio::const_buffer(input.data(), input.size()), error);
  }

  const absl::Status& target_status() const { return target_status_; }
  bool is_http_1_0() const { return version_ == 10; }

 private:
  void on_request_impl(http::verb, BeastView method, BeastView target, int version,
                       ErrorCode&) override {
    version_ = version;
    request_->method = View(method);
    request_->headers.Clear();
    target_status_ = request_->SetTarget(View(target));
  }
  void on_field_impl(http::field, BeastView name, BeastView value, ErrorCode& error) override {
    if (in_body_) return;  // Trailers must not change what has been authorised.
    if (++fields_ > kMaxHeaders) {
      error = http::error::header_limit;
    } else {
      request_->headers.Add(View(name), View(value));
    }
  }
  void on_header_impl(ErrorCode&) override { in_body_ = true; }
  size_t on_body_impl(BeastView bytes, ErrorCode&) override {
    request_->body += View(bytes);
    return bytes.size();
  }
  size_t on_chunk_body_impl(uint64_t, BeastView bytes, ErrorCode& error) override {
    return on_body_impl(bytes, error);
  }
  void on_response_impl(int, BeastView, int, ErrorCode&) override {}
  void on_body_init_impl(const boost::optional<uint64_t>&, ErrorCode&) override {}
  void on_chunk_header_impl(uint64_t, BeastView, ErrorCode&) override {}
  void on_finish_impl(ErrorCode&) override {}

  HttpRequest* request_;
  absl::Status target_status_;
  int version_ = 11;
  size_t fields_ = 0;
  bool in_body_ = false;
};

// What the sessions of one listener share, so that a request allocates nothing.
struct Shared {
  std::string_view Date() {
    if (const time_t now = time(nullptr); std::exchange(date_time, now) != now) {
      date = HttpDate(absl::FromTimeT(now));
    }
    return date;
  }

  HttpHandlers handlers;
  HttpRequest request = {};
  HttpResponse response = {};
  time_t date_time = 0;
  std::string date = {};
};

class HttpSession final : public Session {
 public:
  HttpSession(Connection& connection, Shared& shared)
      : connection_(connection), shared_(shared), body_claim_(connection.budget()) {}

  size_t Serve(std::string_view input) override {
    size_t used = 0;
    while (used < input.size() && connection_.ready() && parts_ == nullptr) {
      const std::string_view rest = input.substr(used);
      const size_t step = upload_ != nullptr ? ReadBody(rest) : ReadHead(rest);
      if (step == 0) break;
      used += step;
    }
    if (parts_ != nullptr && connection_.ready()) AskForPart();
    return used;
  }

  std::optional<std::chrono::seconds> IdleTimeout() const override {
    if (!has_answered_ || upload_ != nullptr) return std::nullopt;
    return kUsualIdleTimeout;
  }

 private:
  // Returns 0 if it needs more, or has refused the request. The parser sees a head only once it is
  // whole, because the request that it fills is shared with other connections.
  size_t ReadHead(std::string_view input) {
    input = input.substr(0, kMaxHeadBytes);
    if (input.size() < kMaxHeadBytes && input.find("\r\n\r\n") == std::string_view::npos &&
        input.find("\n\n") == std::string_view::npos) {
      return 0;
    }
    HttpRequest& request = shared_.request;
    head_only_ = false;
    ErrorCode error;
    const size_t used = parser_.emplace(request).Parse(input, error);
    if (error == http::error::header_limit ||
        (error == http::error::need_more && input.size() == kMaxHeadBytes)) {
      return Refuse(TextResponse(431, fmt::format("the request is larger than {}, or has over {} "
                                                  "headers",
                                                  ExactSize(kMaxHeadBytes), kMaxHeaders)));
    }
    if (error) return Refuse(TextResponse(400, "malformed request: " + error.message()));

    head_only_ = request.method == "HEAD";
    keep_alive_ = parser_->keep_alive();
    request.peer_names = connection_.peer_names();
    if (!request.is_read()) return BeginWrite(request) ? used : 0;
    if (!parser_->is_done()) return Refuse(TextResponse(413, "a read may not have a body"));
    HttpResponse& response = shared_.response;
    response.Reset();
    if (!parser_->target_status().ok()) {
      Send(response = ErrorResponse(parser_->target_status()));
    } else if (shared_.handlers.try_answer && shared_.handlers.try_answer(request, response)) {
      Send(response);
    } else {
      Dispatch(request);
    }
    return used;
  }

  // Returns false if it has refused the request.
  bool BeginWrite(const HttpRequest& request) {
    HttpResponse refusal;
    if (!shared_.handlers.admit_write) {
      refusal = TextResponse(405, "this API only reads").Set("Allow", "GET, HEAD");
    } else if (!parser_->target_status().ok()) {
      refusal = ErrorResponse(parser_->target_status());
    } else if (request.headers.Has("transfer-encoding") &&
               !(parser_->chunked() &&
                 EqualsIgnoreCase(request.Header("transfer-encoding"), "chunked"))) {
      refusal = TextResponse(400, "the only Transfer-Encoding is chunked");
    } else if (shared_.handlers.admit_write(request, refusal)) {
      if (parser_->is_done()) {
        Dispatch(request);
        return true;
      }
      // All of it now, so that an upload of a known size is never refused halfway.
      if (ClaimBody(parser_->content_length().value_or(0), refusal)) {
        upload_ = std::make_unique<HttpRequest>(request);
        parser_->Redirect(*upload_);
        if (request.Lists("expect", "100-continue") && !parser_->is_http_1_0()) {
          connection_.output() += "HTTP/1.1 100 Continue\r\n\r\n";
        }
        return true;
      }
    }
    Refuse(std::move(refusal));
    return false;
  }

  bool ClaimBody(uint64_t bytes, HttpResponse& refusal) {
    if (bytes > kMaxRequestBodyBytes) {
      refusal = TextResponse(413, "the body is larger than " + ExactSize(kMaxRequestBodyBytes));
      return false;
    }
    if (bytes <= body_claim_.bytes() || body_claim_.Resize(bytes)) return true;
    refusal = ErrorResponse(
        absl::ResourceExhaustedError("the server's buffers for large bodies are full"));
    return false;
  }

  size_t ReadBody(std::string_view input) {
    const size_t before = upload_->body.size();
    ErrorCode error;
    const size_t used = parser_->Parse(input, error);
    if (error && (error != http::error::need_more || input.size() - used >= kMaxHeadBytes)) {
      return Refuse(TextResponse(400, "malformed body: " + error.message()));
    }
    if (HttpResponse refusal; !ClaimBody(upload_->body.size(), refusal)) {
      return Refuse(std::move(refusal));
    }
    connection_.ExtendDeadline(upload_->body.size() - before);
    if (parser_->is_done()) Dispatch(std::move(*std::exchange(upload_, nullptr)));
    return used;
  }

  void Dispatch(HttpRequest request) {
    shared_.handlers.handle(
        std::move(request), [this, resume = connection_.Suspend()](HttpResponse response) {
          resume([this, response = std::move(response)]() mutable { Send(response); });
        });
  }

  // For a request whose end has not been found, so that nothing can follow it. Returns 0.
  size_t Refuse(HttpResponse response) {
    keep_alive_ = false;
    upload_.reset();
    Send(response);
    return 0;
  }

  void Send(HttpResponse& response) {
    has_answered_ = true;
    body_claim_.Release();
    if (response.status == 401 || response.status == 403) {
      connection_.ReportRefusedCredentials(
          response.status == 401 ? "it has no valid token" : "it lacks the right that it needs");
    }
    if (const absl::Status room = connection_.ReserveReply(head_only_ ? 0 : response.body.size());
        !room.ok()) {
      response = ErrorResponse(room);
    }
    const bool streams = response.parts != nullptr;
    keep_alive_ = keep_alive_ && !connection_.draining() && !streams;
    WriteHead(response);
    if (!head_only_) connection_.Write(std::move(response.body));
    if (streams && !head_only_) {
      parts_ = std::move(response.parts);
    } else if (!keep_alive_) {
      connection_.CloseAfterOutput();
    }
  }

  void WriteHead(const HttpResponse& response) {
    std::string& out = connection_.output();
    const std::string_view reason = View(obsolete_reason(http::int_to_status(response.status)));
    // The last two keep a browser from treating any response as a page.
    absl::StrAppend(&out, "HTTP/1.1 ", response.status, " ", Absl(reason),
                    "\r\nDate: ", Absl(shared_.Date()),
                    "\r\nConnection: ", keep_alive_ ? "keep-alive" : "close",
                    "\r\nX-Content-Type-Options: nosniff\r\n"
                    "Content-Security-Policy: default-src 'none'; sandbox\r\n");
    if (response.parts != nullptr) {
      absl::StrAppend(&out, "Content-Type: ", response.content_type, "\r\n",
                      parser_->is_http_1_0() ? "" : "Transfer-Encoding: chunked\r\n");
    } else if (response.status != 304) {
      absl::StrAppend(&out, "Content-Type: ", response.content_type,
                      "\r\nContent-Length: ", response.body.size(), "\r\n");
    }
    out.append(response.headers).append("\r\n");
  }

  void AskForPart() {
    parts_->Next([this, resume = connection_.Suspend()](std::string part, bool last) {
      resume([this, part = std::move(part), last]() mutable { SendPart(std::move(part), last); });
    });
  }

  void SendPart(std::string part, bool last) {
    // Without its last chunk, the client can tell that the body was cut off.
    if (!connection_.ReserveReply(part.size()).ok()) return connection_.CloseAfterOutput();
    if (!parser_->is_http_1_0()) {
      if (!part.empty()) {
        absl::StrAppend(&connection_.output(), absl::Hex(part.size()), "\r\n");
        part += "\r\n";
      }
      if (last) part += "0\r\n\r\n";
    }
    connection_.Write(std::move(part));
    if (last) connection_.CloseAfterOutput();
  }

  Connection& connection_;
  Shared& shared_;
  std::optional<RequestParser> parser_;
  std::unique_ptr<HttpRequest> upload_;  // A request whose body is arriving.
  BufferBudget::Claim body_claim_;       // For that body, until the request is answered.
  std::shared_ptr<BodyParts> parts_;     // Of a response that is being streamed.
  bool head_only_ = false;
  bool keep_alive_ = false;
  bool has_answered_ = false;
};

}  // namespace

SessionFactory HttpSessions(HttpHandlers handlers) {
  return [shared = std::make_shared<Shared>(Shared{std::move(handlers)})](Connection& connection) {
    return std::make_unique<HttpSession>(connection, *shared);
  };
}

}  // namespace qs::program
