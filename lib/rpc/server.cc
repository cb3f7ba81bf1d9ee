#include "lib/rpc/server.h"

#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <utility>

#include "lib/base/address.h"
#include "lib/base/logging.h"
#include "lib/node/node_access.h"
#include "lib/rpc/connection.h"
#include "lib/rpc/services.h"
#include "lib/rpc/tls.h"
#include "lib/rpc/unix_socket.h"

namespace qs::internal {
namespace {

void Tune(grpc::ServerBuilder& builder, int max_calls) {
  constexpr int kMostIdleThreads = 32;  // With fewer, a burst of calls starts and ends threads.
  builder.SetMaxReceiveMessageSize(2 * kMaxValueBytes);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // Two servers would share the port.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10'000);
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kMostIdleThreads);
  grpc::ResourceQuota quota;
  builder.SetResourceQuota(quota.SetMaxThreads(max_calls + 1));  // One more to take the next.
}

class GrpcServer final : public Server {
 public:
  explicit GrpcServer(const ServerOptions& options)
      : limiter_(options.max_snapshots, options.snapshot_bytes_per_second) {}
  ~GrpcServer() override { GrpcServer::Shutdown(absl::Seconds(1)); }

  absl::Status Start(const ServerOptions& options, const std::map<std::string, Node*>& nodes) {
    std::map<std::string, std::unique_ptr<Publisher>, std::less<>> databases;
    for (const auto& [name, node] : nodes) {
      QS_RETURN_IF_ERROR(ValidateDatabaseName(name));
      if (node == nullptr) return absl::InvalidArgumentError("no node for database " + name);
      databases[name] = std::make_unique<Publisher>(NodeAccess::CoreOf(*node), limiter_);
    }
    QS_ASSIGN_OR_RETURN(auto policy, AccessPolicy::Open(options.listen, options.security));
    reception_.emplace(std::move(policy), !options.security.tls.client_ca_file.empty(),
                       std::move(databases));
    PrepareGrpc();
    data_ = NewDataService(*reception_);
    replication_ = NewReplicationService(*reception_);
    QS_RETURN_IF_ERROR(Listen(options));
    for (const auto& [name, node] : nodes) NodeAccess::CoreOf(*node)->Served(address_, name);
    Log(options.log, LogLevel::kInfo, "serving gRPC on " + address_);
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  void SetServing(bool serving) override {
    MutexLock lock(mu_);
    if (server_ != nullptr) server_->GetHealthCheckService()->SetServingStatus(serving);
  }

  void Shutdown(absl::Duration grace) override {
    MutexLock lock(mu_);
    if (server_ == nullptr) return;
    reception_->BeginShutdown();
    server_->GetHealthCheckService()->Shutdown();
    server_->Shutdown(ToGrpc(Deadline::After(grace)));
    server_.reset();
    socket_.reset();
  }

 private:
  absl::Status Listen(const ServerOptions& options) {
    QS_ASSIGN_OR_RETURN(Address address, Address::Parse(options.listen));
    QS_ASSIGN_OR_RETURN(const auto credentials, ServerCredentials(options.security.tls));
    MutexLock lock(mu_);
    if (address.is_unix()) {
      QS_ASSIGN_OR_RETURN(socket_, UnixSocket::Prepare(address.path));
    }
    grpc::ServerBuilder builder;
    Tune(builder, options.max_calls);
    builder.RegisterService(data_.get());
    builder.RegisterService(replication_.get());
    builder.AddListeningPort(socket_ ? "unix:" + socket_->bind_path() : address.ToString(),
                             credentials, &address.port);
    {
      // The switch is one for the whole process, and the host's own servers must not inherit it.
      static Mutex health_switch;
      MutexLock switching(health_switch);
      const bool was_enabled = grpc::DefaultHealthCheckServiceEnabled();
      grpc::EnableDefaultHealthCheckService(true);
      server_ = builder.BuildAndStart();
      grpc::EnableDefaultHealthCheckService(was_enabled);
    }
    if (server_ == nullptr) {
      return absl::FailedPreconditionError(fmt::format(
          "cannot listen on {}: the address is in use, is not this machine's, or is not permitted",
          options.listen));
    }
    address_ = address.ToString();
    return socket_ ? socket_->Publish() : absl::OkStatus();
  }

  SnapshotLimiter limiter_;
  std::optional<Reception> reception_;
  std::unique_ptr<grpc::Service> data_;
  std::unique_ptr<grpc::Service> replication_;
  std::string address_;
  Mutex mu_;
  std::unique_ptr<UnixSocket> socket_ ABSL_GUARDED_BY(mu_);
  std::unique_ptr<grpc::Server> server_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> StartServer(const ServerOptions& options,
                                                    const std::map<std::string, Node*>& databases) {
  if (options.max_snapshots < 1 || options.snapshot_bytes_per_second < 1 || options.max_calls < 1 ||
      options.max_calls == INT_MAX) {
    return absl::InvalidArgumentError(
        "max_snapshots, snapshot_bytes_per_second and max_calls must be positive and finite");
  }
  auto server = std::make_unique<GrpcServer>(options);
  QS_RETURN_IF_ERROR(server->Start(options, databases));
  return server;
}

}  // namespace qs::internal
