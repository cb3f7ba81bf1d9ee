// The loop uses epoll itself, level-triggered, so that a request costs one read and one write. Asio
// adds a read that finds nothing to each. Deadlines are plain fields that a sweep checks a few
// times a second, so no request touches a timer.
#include "net/server.h"

#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <span>
#include <system_error>
#include <thread>
#include <unordered_map>
#include <utility>

#include "absl/time/clock.h"
#include "net/connection.h"
#include "net/tls.h"
#include "util/log.h"
#include "util/status.h"

namespace qs::program {
namespace {

using Clock = LoopState::Clock;

constexpr std::chrono::milliseconds kSweepInterval{200};
constexpr std::chrono::milliseconds kIdleSweepInterval{1000};

class EpollServer final : public NetServer {
 public:
  EpollServer(const NetServerOptions& options, SessionFactory new_session,
              std::unique_ptr<Listener> listener, std::unique_ptr<TlsContext> tls)
      : new_session_(std::move(new_session)),
        on_tick_(options.on_tick),
        listener_(std::move(listener)),
        tls_(std::move(tls)),
        loop_{.listener = *listener_,
              .request_timeout = absl::ToChronoNanoseconds(options.request_timeout),
              .buffer_limit_bytes = options.buffer_limit_bytes} {}

  ~EpollServer() override {
    FinishShutdown(absl::InfinitePast());
    close(loop_.epoll);
  }

  absl::Status Start() {
    loop_.epoll = epoll_create1(EPOLL_CLOEXEC);
    const int mailbox = loop_.mailbox->descriptor();
    epoll_event event = {.events = EPOLLIN, .data = {.ptr = nullptr}};
    if (loop_.epoll < 0 || mailbox < 0 ||
        epoll_ctl(loop_.epoll, EPOLL_CTL_ADD, mailbox, &event) != 0) {
      return absl::ResourceExhaustedError("the process has no file descriptor to spare");
    }
    try {
      thread_ = std::thread([this] { Run(); });
    } catch (const std::system_error& error) {
      return absl::ResourceExhaustedError(error.what());
    }
    // The listener stops before the loop does, so every socket that is posted gets an owner.
    return listener_->Start([this](int socket, const std::string& peer) {
      loop_.mailbox->Post([this, socket, peer] { Admit(socket, peer); });
    });
  }

  Listener& listener() override { return *listener_; }

  void BeginShutdown() override {
    listener_->Stop();
    loop_.mailbox->Post([this] {
      loop_.draining = true;
      for (const auto& [connection, owned] : connections_) connection->CloseIfIdle();
    });
  }

  void FinishShutdown(absl::Time deadline) override {
    if (!thread_.joinable()) return;
    BeginShutdown();
    const auto grace =
        absl::ToChronoNanoseconds(std::max(deadline - absl::Now(), absl::ZeroDuration()));
    loop_.mailbox->Post([this, grace] { cutoff_ = loop_.now + grace; });
    thread_.join();
    loop_.mailbox->Close();
    connections_.clear();
  }

 private:
  void Run() {
    std::array<epoll_event, 256> events;
    while (!(loop_.draining && connections_.empty()) && loop_.now < cutoff_) {
      const auto wait =
          std::chrono::ceil<std::chrono::milliseconds>(std::min(next_sweep_, cutoff_) - loop_.now);
      const int count = epoll_wait(loop_.epoll, events.data(), events.size(),
                                   static_cast<int>(std::max<int64_t>(wait.count(), 0)));
      loop_.now = Clock::now();
      bool has_mail = false;
      for (const epoll_event& event : std::span(events.data(), std::max(count, 0))) {
        auto* const connection = static_cast<Connection*>(event.data.ptr);
        if (connection != nullptr) connection->OnEvent();
        has_mail |= connection == nullptr;
      }
      if (has_mail) {
        for (const Mailbox::Task& task : loop_.mailbox->Take()) task();
      }
      if (loop_.now >= next_sweep_) Sweep();
      for (Connection* const connection : loop_.ended) connections_.erase(connection);
      loop_.ended.clear();
    }
  }

  void Sweep() {
    for (const auto& [connection, owned] : connections_) connection->CheckDeadline();
    if (on_tick_) on_tick_();
    next_sweep_ = loop_.now + (connections_.empty() ? kIdleSweepInterval : kSweepInterval);
  }

  void Admit(int socket, const std::string& peer) {
    SSL* const tls = tls_ ? tls_->NewConnection() : nullptr;
    if (tls_ && tls == nullptr) {
      close(socket);
      return loop_.Warn("cannot start TLS on a connection");
    }
    auto connection = std::make_unique<Connection>(loop_, socket, tls, peer, new_session_);
    Connection* const key = connection.get();
    connections_.emplace(key, std::move(connection));
    next_sweep_ = std::min(next_sweep_, loop_.now + kSweepInterval);
  }

  const SessionFactory new_session_;
  const std::function<void()> on_tick_;
  const std::unique_ptr<Listener> listener_;
  const std::unique_ptr<TlsContext> tls_;
  LoopState loop_;
  std::unordered_map<Connection*, std::unique_ptr<Connection>> connections_;
  Clock::time_point next_sweep_ = {};
  Clock::time_point cutoff_ = Clock::time_point::max();
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<NetServer>> NetServer::Start(const NetServerOptions& options,
                                                            SessionFactory new_session) {
  std::unique_ptr<TlsContext> tls;
  if (!options.tls.cert_file.empty()) {
    QS_ASSIGN_OR_RETURN(tls, TlsContext::Open(options.tls));
  }
  QS_ASSIGN_OR_RETURN(auto listener, Listener::Open({.listen = options.listen,
                                                     .tls = tls != nullptr,
                                                     .max_connections = options.max_connections,
                                                     .for_probes = options.for_probes,
                                                     .log = Log,
                                                     .socket = options.socket}));
  auto server = std::make_unique<EpollServer>(options, std::move(new_session), std::move(listener),
                                              std::move(tls));
  QS_RETURN_IF_ERROR(Within("cannot serve " + options.listen, server->Start()));
  return server;
}

}  // namespace qs::program
