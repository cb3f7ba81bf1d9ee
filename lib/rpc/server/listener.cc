#include "lib/rpc/server/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <climits>
#include <set>
#include <thread>
#include <vector>

#include <optional>
#include "absl/time/clock.h"
#include "lib/rpc/server/connection_limit.h"
#include "lib/rpc/server/throttled_log.h"
#include "lib/rpc/server/unix_socket.h"
#include "lib/util/address.h"
#include "lib/util/descriptor.h"
#include "lib/util/thread.h"

namespace qs::internal {
namespace {

constexpr int kRetryMilliseconds = 20;

void SetOption(const Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof(value));
}

in_port_t& PortOf(sockaddr* address) {
  return address->sa_family == AF_INET ? reinterpret_cast<sockaddr_in*>(address)->sin_port
                                       : reinterpret_cast<sockaddr_in6*>(address)->sin6_port;
}

// A socket for each address that the host stands for, and that this machine has. Fills in the port.
absl::StatusOr<std::vector<Descriptor>> ListenOnTcp(Address& address, bool tls) {
  const std::string& host = address.host;
  const std::string bare = host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(bare.c_str(), nullptr, &hints, &found); error != 0) {
    return absl::FailedPreconditionError(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owned(found, freeaddrinfo);
  const bool any_port = address.port == 0;
  std::set<std::string> tried;  // A hosts file may list an address twice.
  std::vector<Descriptor> sockets;
  absl::Status failure;
  for (addrinfo* at = found; at != nullptr; at = at->ai_next) {
    if (!tried.emplace(reinterpret_cast<const char*>(at->ai_addr), at->ai_addrlen).second) continue;
    Descriptor bound(socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (bound.is_open()) {
      SetOption(bound, SOL_SOCKET, SO_REUSEADDR, 1);
      SetOption(bound, IPPROTO_TCP, TCP_NODELAY, 1);  // Connections inherit it.
      if (at->ai_family == AF_INET6) SetOption(bound, IPPROTO_IPV6, IPV6_V6ONLY, 0);
      // The kernel then holds a connection back until its first bytes, which show if it is TLS.
      if (tls) SetOption(bound, IPPROTO_TCP, TCP_DEFER_ACCEPT, 1);
    }
    PortOf(at->ai_addr) = htons(address.port);
    if (bound.is_open() && bind(bound.get(), at->ai_addr, at->ai_addrlen) == 0 &&
        listen(bound.get(), INT_MAX) == 0 &&
        getsockname(bound.get(), at->ai_addr, &at->ai_addrlen) == 0) {
      address.port = ntohs(PortOf(at->ai_addr));
      sockets.push_back(std::move(bound));
      continue;
    }
    // Fails outright, or two servers could each hold one of the addresses of a host name.
    if (errno == EADDRINUSE && !any_port) return absl::FailedPreconditionError(LastError());
    failure = absl::FailedPreconditionError(LastError());
  }
  if (sockets.empty()) return failure;
  return sockets;
}

std::string PeerName(const sockaddr_storage& peer, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  if (peer.ss_family == AF_UNIX ||
      getnameinfo(reinterpret_cast<const sockaddr*>(&peer), size, host.data(), host.size(), nullptr,
                  0, NI_NUMERICHOST) != 0) {
    return "a local caller";
  }
  return host.data();
}

// Peeks at the first byte. Returns false also if none has arrived yet.
bool SentPlainText(const Descriptor& connection, int wait_milliseconds) {
  constexpr unsigned char kTlsHandshake = 22;
  pollfd readable = {connection.get(), POLLIN, 0};
  unsigned char first = 0;
  return poll(&readable, 1, wait_milliseconds) == 1 &&
         recv(connection.get(), &first, 1, MSG_PEEK) == 1 && first != kTlsHandshake;
}

class SocketListener final : public Listener {
 public:
  SocketListener(const ListenerOptions& options, ConnectionLimit::Use use)
      : tls_(options.tls), limit_(options.max_connections, use), log_(options.log) {}
  ~SocketListener() override { SocketListener::Stop(); }

  absl::Status Bind(Address address, const SocketAccess& access) {
    MutexLock lock(mu_);
    if (address.is_unix()) {
      QS_ASSIGN_OR_RETURN(Descriptor socket, unix_file_.emplace().Listen(address.path, access));
      sockets_.push_back(std::move(socket));
    } else {
      QS_ASSIGN_OR_RETURN(sockets_, ListenOnTcp(address, tls_));
    }
    address_ = address.ToString();
    KeepSpare();
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  absl::Status Start(Handler handler) override {
    MutexLock lock(mu_);
    if (stopped_ || thread_.joinable() || !handler) {
      return absl::FailedPreconditionError("a listener starts once, and needs a handler");
    }
    std::vector<pollfd> sockets;
    sockets.reserve(sockets_.size());
    for (const Descriptor& socket : sockets_) sockets.push_back({socket.get(), POLLIN, 0});
    handler_ = std::move(handler);
    QS_ASSIGN_OR_RETURN(thread_, StartThread("qs-listener", [this, sockets] { Run(sockets); }));
    return absl::OkStatus();
  }

  void Stop() override {
    MutexLock lock(mu_);
    stopped_ = true;
    unix_file_.reset();
    for (const Descriptor& socket : sockets_) shutdown(socket.get(), SHUT_RDWR);  // It ends a poll.
    if (thread_.joinable()) thread_.join();
    sockets_.clear();
    handler_ = nullptr;
    spare_ = Descriptor();
  }

  absl::Status Health() override {
    return Annotate(stopped_ ? absl::UnavailableError("it has stopped") : limit_.Check(),
                    address_ + " is refusing connections");
  }

  ListenerStats Stats() override {
    return {limit_.Count(), refused_connections_, refused_credentials_};
  }

  void ReportRefusedCredentials(std::string_view caller, std::string_view cause) override {
    ++refused_credentials_;
    log_.Warn(cause, fmt::format("{} refused {}: {}", address_, caller, cause));
  }

 private:
  void Run(std::vector<pollfd> sockets) {
    while (!stopped_) {
      const int timeout = KeepSpare() ? -1 : kRetryMilliseconds;
      bool working = poll(sockets.data(), sockets.size(), timeout) >= 0;
      for (const pollfd& socket : sockets) {
        if (working && socket.revents != 0 && !stopped_) working = Accept(socket.fd);
      }
      if (!working) absl::SleepFor(absl::Milliseconds(kRetryMilliseconds));
    }
  }

  bool KeepSpare() {
    if (!spare_.is_open()) spare_ = Descriptor(eventfd(0, EFD_CLOEXEC));
    return spare_.is_open();
  }

  // Returns false if trying again at once would be in vain.
  bool Accept(int socket) {
    sockaddr_storage peer{};
    socklen_t size = sizeof(peer);
    Descriptor connection(
        accept4(socket, reinterpret_cast<sockaddr*>(&peer), &size, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (connection.is_open()) {
      Admit(std::move(connection), PeerName(peer, size), peer.ss_family == AF_UNIX);
      return true;
    }
    if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED || stopped_) return true;
    if ((errno == EMFILE || errno == ENFILE) && spare_.is_open()) {
      spare_ = Descriptor();
      return Accept(socket);
    }
    const std::string cause = LastError();
    log_.Warn(cause, fmt::format("{} cannot accept connections: {}", address_, cause));
    return false;
  }

  void Admit(Descriptor connection, const std::string& peer, bool is_unix) {
    if (const absl::Status room = limit_.Admit(connection.get()); !room.ok()) {
      ++refused_connections_;
      log_.Warn(Message(room), address_ + " is refusing connections: " + Message(room));
      return;
    }
    // A unix socket has no TCP_DEFER_ACCEPT, so this waits briefly for the first byte. That is safe
    // because only the socket's owner can connect.
    if (tls_ && SentPlainText(connection, is_unix ? kRetryMilliseconds : 0)) {
      return ReportRefusedCredentials(peer, "it sent plain text, and this address speaks TLS");
    }
    handler_(connection.Release(), peer);
  }

  const bool tls_;
  ConnectionLimit limit_;
  ThrottledLog log_;
  std::string address_;
  std::atomic<bool> stopped_ = false;
  std::atomic<uint64_t> refused_connections_ = 0;
  std::atomic<uint64_t> refused_credentials_ = 0;
  Mutex mu_;
  std::optional<UnixSocketFile> unix_file_ ABSL_GUARDED_BY(mu_);
  std::vector<Descriptor> sockets_ ABSL_GUARDED_BY(mu_);
  std::thread thread_ ABSL_GUARDED_BY(mu_);
  // While the thread runs, it alone uses these two.
  Handler handler_;
  // A descriptor in reserve, closed when the process has no other. Then a health probe can still be
  // answered, and other callers are refused at once and can turn to another server.
  Descriptor spare_;
};

absl::StatusOr<std::unique_ptr<Listener>> OpenFor(ConnectionLimit::Use use,
                                                  const ListenerOptions& options) {
  QS_ASSIGN_OR_RETURN(const Address address, Address::Parse(options.listen));
  auto listener = std::make_unique<SocketListener>(options, use);
  QS_RETURN_IF_ERROR(
      Annotate(listener->Bind(address, options.socket), "cannot listen on " + options.listen));
  return listener;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> OpenListener(const ListenerOptions& options) {
  using Use = ConnectionLimit::Use;
  return OpenFor(options.for_probes ? Use::kProbes : Use::kOtherProtocol, options);
}

absl::StatusOr<std::unique_ptr<Listener>> OpenGrpcListener(const ListenerOptions& options) {
  return OpenFor(ConnectionLimit::Use::kGrpc, options);
}

}  // namespace qs::internal
