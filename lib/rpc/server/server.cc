#include "qs/server.h"

#include <grpcpp/ext/health_check_service_server_builder_option.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "lib/db/core.h"
#include "lib/db/node_access.h"
#include "lib/rpc/client/connection.h"
#include "lib/rpc/server/deposed.h"
#include "lib/rpc/server/dispatcher.h"
#include "lib/rpc/server/listener.h"
#include "lib/rpc/server/methods.h"
#include "lib/rpc/server/throttled_log.h"
#include "lib/rpc/tls.h"
#include "lib/util/address.h"
#include "lib/util/logging.h"
#include "lib/util/process.h"
#include "lib/util/tasks.h"

namespace qs {
namespace internal {
namespace {

constexpr int kKeepaliveTimeoutMilliseconds = 20'000;

void Tune(grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(2 * kMaxValueBytes);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeoutMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10'000);
  // Later versions of gRPC refuse calls when a thousand arrive together, as after a restart.
  builder.AddChannelArgument("grpc.server.max_pending_requests", 1 << 20);
  builder.AddChannelArgument("grpc.server.max_pending_requests_hard_limit", 1 << 20);
  // The host may have switched gRPC's own health service on for all the servers of the process.
  builder.SetOption(std::make_unique<grpc::HealthCheckServiceServerBuilderOption>(nullptr));
}

// gRPC's own listener has no limit on connections, and in some versions stops for good at the first
// shortage of descriptors. So it is handed connections, through the function that this returns.
#if __has_include(<grpcpp/passive_listener.h>)
// In these versions, the external acceptor below aborts the process if the caller has already left.
std::function<void(int)> AddAcceptor(grpc::ServerBuilder& builder,
                                     const std::shared_ptr<grpc::ServerCredentials>& credentials) {
  std::unique_ptr<grpc::experimental::PassiveListener> passive;
  builder.experimental().AddPassiveListener(credentials, passive);
  return [passive = std::shared_ptr(std::move(passive))](int socket) {
    // After any other failure, gRPC has closed it.
    if (absl::IsUnimplemented(passive->AcceptConnectedFd(socket))) close(socket);
  };
}
#else
std::function<void(int)> AddAcceptor(grpc::ServerBuilder& builder,
                                     const std::shared_ptr<grpc::ServerCredentials>& credentials) {
  const std::shared_ptr acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
  return [acceptor](int socket) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
    connection.fd = socket;
    acceptor->HandleNewConnection(&connection);
  };
}
#endif

// By gRPC's custom, either wildcard stands for both kinds of address, or for IPv4 if that is all.
absl::StatusOr<std::unique_ptr<Listener>> ListenForGrpc(const ServerOptions& options,
                                                        const Address& address) {
  ListenerOptions listener = {.listen = options.listen,
                              .tls = !options.security.tls.cert_file.empty(),
                              .log = options.log,
                              .socket = options.socket};
  if (address.host != "0.0.0.0" && address.host != "[::]") return OpenGrpcListener(listener);
  listener.listen = fmt::format("[::]:{}", address.port);
  if (auto both = OpenGrpcListener(listener); both.ok()) return both;
  listener.listen = fmt::format("0.0.0.0:{}", address.port);
  return OpenGrpcListener(listener);
}

class GrpcServer final : public Server {
 public:
  explicit GrpcServer(const ServerOptions& options)
      : log_(options.log),
        warnings_(options.log),
        limiter_(options.max_snapshots, options.snapshot_bytes_per_second),
        health_watch_(Runtime::System(), absl::Milliseconds(200), [this] { WatchHealth(); }),
        token_watch_(Runtime::System(), absl::Seconds(2), [this] { WatchTokenFile(); }) {}
  ~GrpcServer() override { GrpcServer::Shutdown(absl::Seconds(1)); }

  absl::Status Start(const ServerOptions& options, const std::map<std::string, Node*>& nodes) {
    CallAuthorizer::Databases databases;
    for (const auto& [name, node] : nodes) {
      QS_RETURN_IF_ERROR(ValidateDatabaseName(name));
      if (node == nullptr) return absl::InvalidArgumentError("no node for database " + name);
      cores_[name] = NodeAccess::CoreOf(*node);
      databases[name] = std::make_unique<ReplicationSource>(cores_[name], limiter_);
    }
    QS_ASSIGN_OR_RETURN(auto policy, AccessPolicy::Open(options.listen, options.security));
    QS_ASSIGN_OR_RETURN(Address address, Address::Parse(options.listen));
    QS_ASSIGN_OR_RETURN(listener_, ListenForGrpc(options, address));
    QS_ASSIGN_OR_RETURN(const Address bound, Address::Parse(listener_->address()));
    address.port = bound.port;
    address_ = address.ToString();
    const bool by_certificate = !options.security.tls.client_ca_file.empty();
    parts_.emplace(options, CallAuthorizer(*listener_, std::move(policy), by_certificate,
                                           std::move(databases)));
    QS_RETURN_IF_ERROR(Serve(options.security.tls));
    for (const auto& [name, core] : cores_)
      core->parts().OnServed(address_, name, options.security);
    Log(log_, LogLevel::kInfo, "serving gRPC on " + address_);
    health_watch_.Request();
    if (log_ && !options.security.token_file.empty()) {
      std::error_code ignored;
      token_file_ = std::filesystem::absolute(options.security.token_file, ignored);
      WatchTokenFile();
      token_watch_.Request();
    }
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  void SetServing(bool serving) override {
    serving_ = serving;
    PublishHealth().IgnoreError();
  }

  absl::Status Health() override {
    for (const auto& [name, core] : cores_) {
      QS_RETURN_IF_ERROR(Annotate(CheckNotDeposed(*core), "the database " + name));
      if (!core->position().damaged) continue;
      return absl::UnavailableError(
          fmt::format("the database {} is damaged; its log and its status say how", name));
    }
    if (const absl::Status room = parts_->limits.Check(Limit::kReads); !room.ok()) {
      return absl::UnavailableError(fmt::format("{}: {}", address_, Message(room)));
    }
    return listener_->Health();
  }

  ListenerStats Stats() override { return listener_->Stats(); }

  std::vector<MethodStats> CallStats() override {
    std::vector<MethodStats> stats;
    for (const Method& method : Methods()) stats.emplace_back().method = method.path.substr(1);
    for (const auto& dispatcher : dispatchers_) dispatcher->AddTo(stats);
    return stats;
  }

  void Shutdown(absl::Duration grace) override {
    health_watch_.Stop();
    token_watch_.Stop();
    MutexLock lock(mu_);
    if (server_ != nullptr) {
      listener_->Stop();
      parts_->shutting_down = true;
      for (const auto& dispatcher : dispatchers_) dispatcher->NoteShutdown();
      server_->Shutdown(ToGrpc(Deadline::After(grace)));
      for (const auto& dispatcher : dispatchers_) dispatcher->Stop();
      for (WorkerPool& pool : parts_->pools) pool.Stop();
      server_.reset();
    }
    guard_.Close();
  }

 private:
  absl::Status Serve(const TlsOptions& tls) {
    const Logger log = guard_.Wrap(
        [this](LogLevel level, std::string_view line) { Log(log_, level, std::string(line)); });
    const RefusalReporter report =
        guard_.Wrap(std::bind_front(&Listener::ReportRefusedCredentials, listener_.get()));
    QS_ASSIGN_OR_RETURN(const auto credentials, ServerCredentials(tls, log, report));
    MutexLock lock(mu_);
    grpc::ServerBuilder builder;
    Tune(builder);
    builder.RegisterAsyncGenericService(&service_);
    const std::function<void(int)> enter = AddAcceptor(builder, credentials);
    // Each further loop makes gRPC pass its sockets between threads, which costs every call.
    const unsigned loops = std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U);
    for (unsigned i = 0; i < loops; ++i) {
      dispatchers_.push_back(
          std::make_unique<Dispatcher>(*parts_, service_, builder.AddCompletionQueue()));
      QS_RETURN_IF_ERROR(dispatchers_.back()->StartThread());
    }
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return absl::InternalError("gRPC cannot start a server");
    for (const auto& dispatcher : dispatchers_) dispatcher->BeginAccepting();
    return listener_->Start([enter](int socket, const std::string&) {
      // Keepalive alone does not notice a dead peer while a write to it is blocked.
      setsockopt(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &kKeepaliveTimeoutMilliseconds,
                 sizeof(kKeepaliveTimeoutMilliseconds));
      enter(socket);
    });
  }

  absl::Status PublishHealth() {
    MutexLock lock(mu_);
    if (server_ == nullptr) return absl::OkStatus();
    absl::Status health = Health();
    parts_->health.Set(serving_ && health.ok());
    return health;
  }

  // The health service has no place for a cause, so the log gives it.
  void WatchHealth() {
    const absl::Status health = PublishHealth();
    if (health == logged_health_) return;
    if (health.ok()) {
      Log(log_, LogLevel::kInfo, address_ + " is healthy again");
    } else if (!warnings_.Warn(Message(health), "not healthy: " + Message(health))) {
      return;
    }
    logged_health_ = health;
  }

  void WatchTokenFile() {
    std::vector<std::string> warnings = TokenFileWarnings(token_file_);
    for (const std::string& warning : warnings) {
      if (std::ranges::count(token_warnings_, warning) == 0) Log(log_, LogLevel::kWarning, warning);
    }
    token_warnings_ = std::move(warnings);
  }

  const Logger log_;
  ThrottledLog warnings_;
  SnapshotLimiter limiter_;
  std::map<std::string, std::shared_ptr<Core>> cores_;
  std::unique_ptr<Listener> listener_;
  std::optional<ServerParts> parts_;
  grpc::AsyncGenericService service_;
  std::vector<std::unique_ptr<Dispatcher>> dispatchers_;
  std::string address_;
  std::string token_file_;
  CallbackGuard guard_;
  std::atomic<bool> serving_ = true;
  Mutex mu_;
  std::unique_ptr<grpc::Server> server_ ABSL_GUARDED_BY(mu_);
  // Only health_watch_ uses logged_health_, and only token_watch_ uses token_warnings_.
  absl::Status logged_health_;
  PeriodicTask health_watch_;
  std::vector<std::string> token_warnings_;
  PeriodicTask token_watch_;
};

// A forked child shares the server's sockets with its parent, and must leave them alone.
class ForkSafeServer final : public Server {
 public:
  explicit ForkSafeServer(std::unique_ptr<Server> server) : server_(std::move(server)) {}
  ~ForkSafeServer() override { LeakIfAbandoned(server_); }

  const std::string& address() const override { return server_->address(); }

  void SetServing(bool serving) override {
    if (!Abandoned()) server_->SetServing(serving);
  }

  absl::Status Health() override {
    QS_RETURN_IF_ERROR(CheckProcess());
    return server_->Health();
  }

  ListenerStats Stats() override { return Abandoned() ? ListenerStats() : server_->Stats(); }

  std::vector<MethodStats> CallStats() override {
    return Abandoned() ? std::vector<MethodStats>() : server_->CallStats();
  }

  void Shutdown(absl::Duration grace) override {
    if (!Abandoned()) server_->Shutdown(grace);
  }

 private:
  std::unique_ptr<Server> server_;
};

}  // namespace
}  // namespace internal

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options, Node& node) {
  return Start(options, {{std::string(kDefaultDatabase), &node}});
}

absl::StatusOr<std::unique_ptr<Server>> Server::Start(
    const ServerOptions& options, const std::map<std::string, Node*>& databases) {
  QS_RETURN_IF_ERROR(internal::EnterProcess());
  QS_RETURN_IF_ERROR(internal::StartGrpc());
  QS_RETURN_IF_ERROR(internal::Require(
      {{options.max_snapshots > 0 && options.snapshot_bytes_per_second > 0,
        "max_snapshots and snapshot_bytes_per_second must be positive"},
       {std::min({options.max_calls, options.max_followers, options.max_watchers, options.max_waits,
                  options.max_open_snapshots}) > 0,
        "max_calls, max_followers, max_watchers, max_waits and max_open_snapshots must be "
        "positive"}}));
  auto server = std::make_unique<internal::GrpcServer>(options);
  QS_RETURN_IF_ERROR(server->Start(options, databases));
  return std::make_unique<internal::ForkSafeServer>(std::move(server));
}

}  // namespace qs
