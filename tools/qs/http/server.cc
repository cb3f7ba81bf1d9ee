// The only file that includes Beast, which compiles slowly.
#include "http/server.h"

#include <unistd.h>

#include <array>
#include <boost/asio/basic_stream_socket.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/status.hpp>
#include <optional>
#include <thread>
#include <unordered_set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "http/tls.h"
#include "util/log.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using ErrorCode = boost::system::error_code;
using Protocol = asio::generic::stream_protocol;
using Executor = asio::io_context::executor_type;
using Socket = asio::basic_stream_socket<Protocol, Executor>;

// Room for two of the longest keys, fully percent-encoded.
constexpr size_t kMaxHeadBytes = size_t{32} << 10;
// Up to this size, the limit on connections bounds the memory of bodies.
constexpr size_t kSmallBodyBytes = size_t{32} << 10;
constexpr size_t kReadBytes = 1024;
constexpr absl::Duration kIdleTimeout = absl::Seconds(75);
constexpr absl::Duration kLingerTimeout = absl::Seconds(1);
// A client that takes its response more slowly than this is cut off.
constexpr int64_t kSlowestBytesPerSecond = int64_t{64} << 10;

class Connection;

// What the connections of one server share. Only its thread touches this.
struct Shared {
  HttpServerOptions options;
  std::unique_ptr<Listener> listener;
  HttpHandler handler;
  size_t unsent_bytes = 0;  // Of large bodies. Before `io`, whose handlers own connections.
  asio::io_context io{1};
  std::unordered_set<std::shared_ptr<Connection>> connections;
  bool draining = false;
  absl::Time warned = absl::InfinitePast();
};

// An overload must not flood the log as well.
void Warn(Shared& shared, std::string_view message) {
  if (absl::Now() - shared.warned < absl::Seconds(10)) return;
  shared.warned = absl::Now();
  Log(LogLevel::kWarning, fmt::format("{}: {}", shared.listener->address(), message));
}

std::string ResponseHead(const HttpResponse& response, bool keep_alive) {
  const auto reason = http::obsolete_reason(http::int_to_status(response.status));
  // The last two keep a browser from treating any response as a page.
  std::string head = fmt::format(
      "HTTP/1.1 {} {}\r\nDate: {}\r\nConnection: {}\r\nX-Content-Type-Options: nosniff\r\n"
      "Content-Security-Policy: default-src 'none'; sandbox\r\n",
      response.status, std::string(reason), HttpDate(absl::Now()),
      keep_alive ? "keep-alive" : "close");
  if (response.status != 304) {
    head += fmt::format("Content-Type: {}\r\nContent-Length: {}\r\n", response.content_type,
                        response.body.size());
  }
  for (const auto& [name, value] : response.headers) head += fmt::format("{}: {}\r\n", name, value);
  return head + "\r\n";
}

// Reads a request, waits for its response, writes it, and starts again.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  // Takes over `tls`, which is null for plain text.
  Connection(Shared& shared, Socket socket, std::string peer, SSL* tls)
      : shared_(shared), peer_(std::move(peer)), socket_(std::move(socket)), timer_(shared.io) {
    if (tls != nullptr) tls_.emplace(socket_, tls);
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { DropBody(); }

  void Start() {
    CloseAfter(shared_.options.request_timeout);
    if (!tls_) return Parse();
    tls_->async_handshake(asio::ssl::stream_base::server,
                          [self = shared_from_this()](ErrorCode error) {
                            error ? self->FailHandshake(error) : self->Parse();
                          });
  }

  bool idle() const { return idle_; }

  void Close() {
    ErrorCode ignored;
    socket_.close(ignored);
    timer_.cancel();
    shared_.connections.erase(shared_from_this());
    if (shared_.draining && shared_.connections.empty()) shared_.io.stop();
  }

 private:
  using Step = void (Connection::*)(size_t bytes);

  void FailHandshake(ErrorCode error) {
    // Any other error is a caller that left, as a load balancer's check does.
    if (error.category() == asio::error::get_ssl_category()) {
      shared_.listener->ReportRefusedCredentials(
          peer_, HandshakeFailure(tls_->native_handle(), error.value()));
    }
    Close();
  }

  // A completion handler that goes on with `step`, or closes on an error.
  auto Then(Step step) {
    return [self = shared_from_this(), step](ErrorCode error, size_t bytes) {
      error || !self->socket_.is_open() ? self->Close() : ((*self).*step)(bytes);
    };
  }

  void CloseAfter(absl::Duration timeout) {
    timer_.expires_after(absl::ToChronoMilliseconds(timeout));
    timer_.async_wait([self = shared_from_this()](ErrorCode error) {
      // The timer may have been moved after it fired and before this ran.
      if (!error && self->timer_.expiry() <= asio::steady_timer::clock_type::now()) self->Close();
    });
  }

  void OnRead(size_t bytes) {
    input_.commit(bytes);
    if (std::exchange(idle_, false)) CloseAfter(shared_.options.request_timeout);
    Parse();
  }

  void Parse() {
    if (!parser_) {
      parser_.emplace();
      parser_->header_limit(kMaxHeadBytes);
      head_only_ = keep_alive_ = false;
    }
    ErrorCode error = http::error::need_more;
    if (input_.size() > 0) input_.consume(parser_->put(input_.data(), error));
    if (error == http::error::need_more) {
      const asio::mutable_buffer space = input_.prepare(kReadBytes);
      if (tls_) return tls_->async_read_some(space, Then(&Connection::OnRead));
      return socket_.async_read_some(space, Then(&Connection::OnRead));
    }
    if (error == http::error::header_limit) {
      return Send(TextResponse(431, "the request is larger than " + ExactSize(kMaxHeadBytes)));
    }
    if (error && error != http::error::body_limit) {
      return Send(TextResponse(400, "malformed request: " + error.message()));
    }
    Dispatch();
  }

  void Dispatch() {
    const auto& message = parser_->get();
    head_only_ = message.method() == http::verb::head;
    if (!head_only_ && message.method() != http::verb::get) {
      return Send(TextResponse(405, "this API only reads").Set("Allow", "GET, HEAD"));
    }
    if (!parser_->is_done()) return Send(TextResponse(413, "a request may not have a body"));
    keep_alive_ = message.keep_alive();

    HttpRequest request;
    if (const absl::Status status = request.SetTarget(std::string(message.target()));
        !status.ok()) {
      return Send(ErrorResponse(status));
    }
    for (const auto& field : message) {
      std::string& value = request.headers[absl::AsciiStrToLower(std::string(field.name_string()))];
      value.append(value.empty() ? "" : ",").append(field.value());
    }
    if (tls_) request.peer_names = PeerNames(tls_->native_handle());
    timer_.expires_at(asio::steady_timer::time_point::max());  // The route has its own deadline.
    // Weak, so that a connection is only ever destroyed on this thread.
    shared_.handler(std::move(request),
                    [weak = weak_from_this(), &io = shared_.io](HttpResponse response) {
                      asio::post(io, [weak, response = std::move(response)]() mutable {
                        if (const auto self = weak.lock()) self->Send(std::move(response));
                      });
                    });
  }

  // Counts a body until DropBody, if there is room for it.
  bool Reserve(size_t bytes) {
    if (bytes <= kSmallBodyBytes) return true;
    size_t& unsent = shared_.unsent_bytes;
    if (unsent > 0 && unsent + bytes > shared_.options.max_unsent_bytes) return false;
    reserved_bytes_ = bytes;
    unsent += bytes;
    return true;
  }

  void DropBody() {
    shared_.unsent_bytes -= std::exchange(reserved_bytes_, 0);
    std::string().swap(body_);
  }

  void Send(HttpResponse response) {
    if (response.status == 401 || response.status == 403) {
      shared_.listener->ReportRefusedCredentials(peer_, response.status == 401
                                                            ? "it has no valid token"
                                                            : "it lacks the right that it needs");
    }
    if (!head_only_ && !Reserve(response.body.size())) {
      const std::string cause = fmt::format("refusing large responses beyond {} unsent",
                                            ExactSize(shared_.options.max_unsent_bytes));
      Warn(shared_, cause);
      response = ErrorResponse(absl::ResourceExhaustedError(cause));
    }
    parser_.reset();
    keep_alive_ = keep_alive_ && !shared_.draining;
    head_ = ResponseHead(response, keep_alive_);
    if (!head_only_) body_ = std::move(response.body);
    // A body that was emptied or replaced may still own the memory of a large one.
    if (reserved_bytes_ == 0 && body_.capacity() > 2 * kSmallBodyBytes) body_.shrink_to_fit();
    CloseAfter(2 * shared_.options.request_timeout +
               absl::Seconds(static_cast<int64_t>(body_.size()) / kSlowestBytesPerSecond));
    const std::array<asio::const_buffer, 2> parts = {asio::buffer(head_), asio::buffer(body_)};
    if (tls_) return asio::async_write(*tls_, parts, Then(&Connection::OnSent));
    asio::async_write(socket_, parts, Then(&Connection::OnSent));
  }

  void OnSent(size_t) {
    DropBody();
    if (!keep_alive_ || shared_.draining) {
      // Closing with input unread would reset the connection, and lose the response.
      ErrorCode ignored;
      socket_.shutdown(Socket::shutdown_send, ignored);
      CloseAfter(kLingerTimeout);
      return Discard(0);
    }
    idle_ = input_.size() == 0;
    CloseAfter(idle_ ? kIdleTimeout : shared_.options.request_timeout);
    Parse();
  }

  void Discard(size_t) {
    socket_.async_read_some(input_.prepare(16 * kReadBytes), Then(&Connection::Discard));
  }

  Shared& shared_;
  const std::string peer_;
  Socket socket_;
  std::optional<asio::ssl::stream<Socket&>> tls_;
  asio::steady_timer timer_;
  bool idle_ = false;  // Between requests.
  boost::beast::flat_buffer input_;
  std::optional<http::request_parser<http::empty_body>> parser_;
  bool head_only_ = false;
  bool keep_alive_ = false;
  std::string head_;
  std::string body_;
  size_t reserved_bytes_ = 0;
};

class AsioServer final : public HttpServer {
 public:
  AsioServer(const HttpServerOptions& options, HttpHandler handler,
             std::unique_ptr<Listener> listener, std::unique_ptr<TlsContext> tls)
      : tls_(std::move(tls)), cutoff_(shared_.io) {
    shared_.options = options;
    shared_.listener = std::move(listener);
    shared_.handler = std::move(handler);
    thread_ = std::thread([this] {
      const auto even_when_idle = asio::make_work_guard(shared_.io);
      shared_.io.run();
    });
  }

  ~AsioServer() override { FinishShutdown(absl::InfinitePast()); }

  absl::Status Listen() {
    return shared_.listener->Start([this](int descriptor, const std::string& peer) {
      Socket socket(shared_.io);
      ErrorCode error;
      socket.assign(Protocol(AF_UNSPEC, 0), descriptor, error);
      if (error) return static_cast<void>(close(descriptor));
      asio::post(shared_.io, [this, socket = std::move(socket), peer]() mutable {
        Admit(std::move(socket), peer);
      });
    });
  }

  const std::string& address() const override { return shared_.listener->address(); }
  Listener& listener() override { return *shared_.listener; }

  void BeginShutdown() override {
    shared_.listener->Stop();
    asio::post(shared_.io, [this] {
      if (std::exchange(shared_.draining, true)) return;
      // A copy, since closing changes the set.
      for (const auto& connection : std::unordered_set(shared_.connections)) {
        if (connection->idle()) connection->Close();
      }
      if (shared_.connections.empty()) shared_.io.stop();
    });
  }

  void FinishShutdown(absl::Time deadline) override {
    if (!thread_.joinable()) return;
    BeginShutdown();
    asio::post(shared_.io, [this, deadline] {
      cutoff_.expires_after(
          absl::ToChronoMilliseconds(std::max(deadline - absl::Now(), absl::ZeroDuration())));
      cutoff_.async_wait([this](ErrorCode) { shared_.io.stop(); });
    });
    thread_.join();
    while (!shared_.connections.empty()) std::shared_ptr(*shared_.connections.begin())->Close();
  }

 private:
  void Admit(Socket socket, const std::string& peer) {
    SSL* const tls = tls_ ? tls_->NewConnection() : nullptr;
    if (tls_ && tls == nullptr) return Warn(shared_, "cannot start TLS on a connection");
    const auto connection = std::make_shared<Connection>(shared_, std::move(socket), peer, tls);
    shared_.connections.insert(connection);
    connection->Start();
  }

  Shared shared_;
  std::unique_ptr<TlsContext> tls_;
  asio::steady_timer cutoff_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const HttpServerOptions& options,
                                                              HttpHandler handler) {
  std::unique_ptr<TlsContext> tls;
  if (!options.tls.cert_file.empty()) {
    QS_ASSIGN_OR_RETURN(tls, TlsContext::Open(options.tls));
  }
  QS_ASSIGN_OR_RETURN(auto listener, Listener::Open({.listen = options.listen,
                                                     .tls = tls != nullptr,
                                                     .max_connections = options.max_connections,
                                                     .for_probes = options.for_probes,
                                                     .log = Log}));
  try {
    auto server = std::make_unique<AsioServer>(options, std::move(handler), std::move(listener),
                                               std::move(tls));
    QS_RETURN_IF_ERROR(server->Listen());
    return server;
  } catch (const std::runtime_error& error) {  // There is no descriptor or thread for Asio.
    return absl::ResourceExhaustedError(
        fmt::format("cannot serve {}: {}", options.listen, error.what()));
  }
}

}  // namespace qs::program
