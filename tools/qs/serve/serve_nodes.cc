#include "serve/serve_nodes.h"

#include <algorithm>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "http/session.h"
#include "net/server.h"
#include "qs/qs.h"
#include "resp/service.h"
#include "resp/session.h"
#include "serve/access_log.h"
#include "serve/admin_routes.h"
#include "serve/data_routes.h"
#include "serve/listeners.h"
#include "serve/nodes.h"
#include "util/log.h"
#include "util/status.h"

namespace qs::program {
namespace {

ServerOptions GrpcOptions(const Settings& settings) {
  return {.listen = settings.listen,
          .security = ListenerSecurity(settings),
          .max_snapshots = static_cast<int>(settings.max_snapshots),
          .snapshot_bytes_per_second = settings.snapshot_bytes_per_second,
          .max_calls = static_cast<int>(settings.max_calls),
          .log = Log,
          .max_followers = static_cast<int>(settings.max_followers),
          .max_watchers = static_cast<int>(settings.max_watchers),
          .max_waits = static_cast<int>(settings.max_waits),
          .max_open_snapshots = static_cast<int>(settings.max_open_snapshots),
          .socket = kMainListener.SocketIn(settings)};
}

// The databases and their listeners.
class Process {
 public:
  explicit Process(const ResolvedSettings& resolved)
      : resolved_(resolved), settings_(resolved.process), admin_(resolved) {}
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  // Every address is given up before any directory, so that a successor that has waited for the
  // directories can bind them all. Attached readers are served for as long as possible.
  ~Process() {
    registration_.reset();
    if (admin_server_) admin_server_->FinishShutdown(absl::Now());
    admin_.Stop();
    for (const auto& server : front_ends_) server->FinishShutdown(absl::Now());
    server_.reset();
    attach_server_.reset();
    for (const auto& node : owned_nodes_) node->Close();
    data_.reset();
    resp_.reset();
    FlushAccessLogs();
  }

  absl::Status Start() {
    // First, so that liveness probes pass while large databases open.
    QS_ASSIGN_OR_RETURN(admin_server_, StartAdmin(settings_, admin_));
    QS_RETURN_IF_ERROR(OpenDatabases());
    // Next, since attached readers may be waiting for this process to take over.
    if (!settings_.attach_listen.empty()) QS_RETURN_IF_ERROR(StartAttach());
    if (!settings_.http_listen.empty()) QS_RETURN_IF_ERROR(StartHttp());
    if (!settings_.resp_listen.empty()) QS_RETURN_IF_ERROR(StartResp());
    QS_ASSIGN_OR_RETURN(server_, Server::Start(GrpcOptions(settings_), nodes_));
    admin_.AddListener("grpc", *server_);
    admin_.SetServing(nodes_, data_.get());
    server_->SetServing(admin_.Readiness().ok());
    if (!settings_.register_as.empty()) {
      QS_ASSIGN_OR_RETURN(
          registration_, ConsulRegistration::Start(
                             Discovery(settings_).consul, settings_.register_as,
                             settings_.advertise.empty() ? server_->address() : settings_.advertise,
                             [this] { return admin_.Readiness().ok(); }, settings_.advertise_wan));
    }
    Log(LogLevel::kInfo, "gRPC listening on " + server_->address());
    return absl::OkStatus();
  }

  // Call it a few times a second.
  void Tick() {
    const bool ready = admin_.Readiness().ok();
    server_->SetServing(ready);
    // This is logged only once. The listeners log later changes, at a limited rate.
    if (ready && !std::exchange(has_been_ready_, true)) Log(LogLevel::kInfo, "ready");
    if (registration_) {
      const absl::Status status = registration_->status();
      if (std::exchange(last_registration_, status) != status) {
        Log(status.ok() ? LogLevel::kInfo : LogLevel::kWarning,
            status.ok() ? "registered with Consul" : Message(status));
      }
    }
    FlushAccessLogs();
  }

  void Drain() {
    admin_.SetDraining();
    server_->SetServing(false);
    registration_.reset();
    const absl::Time deadline = AwaitDrain(settings_);
    for (const auto& server : front_ends_) server->BeginShutdown();
    if (data_) data_->ReleaseWaiters();
    server_->Shutdown(settings_.shutdown_grace);
    for (const auto& server : front_ends_) server->FinishShutdown(deadline);
  }

 private:
  struct WatchedLog {
    WatchedLog(const std::string& path, uint64_t limit_bytes) : log(path, limit_bytes) {}

    AccessLog log;
    absl::Status last_flush;
  };

  absl::Status OpenDatabases() {
    const MemoryBudget budget(settings_.memory_bytes);
    for (const auto& [name, settings] : resolved_.databases) {
      NodeOptions options = {.memory = budget,
                             .log =
                                 [prefix = name + ": "](LogLevel level, std::string_view line) {
                                   Log(level, prefix + std::string(line));
                                 },
                             .name = NodeName(settings_),
                             // Long enough for a command that took the directory just now.
                             .lock_timeout = std::min(settings_.lock_timeout, absl::Seconds(1)),
                             .attachable = !settings_.attach_listen.empty()};
      AccessLog* access_log = nullptr;
      if (!settings.access_log.empty()) {
        access_log =
            &access_logs_.emplace_back(settings.access_log, settings.access_log_limit_bytes).log;
        options.on_access = std::bind_front(&AccessLog::Add, access_log);
        options.access_sample = settings.access_log_sample;
      }
      absl::StatusOr<std::unique_ptr<Node>> node = OpenNode(name, settings, options);
      QS_RETURN_IF_ERROR(Within("database " + name, node.status()));
      nodes_[name] = owned_nodes_.emplace_back(*std::move(node)).get();
      Log(LogLevel::kInfo, fmt::format("{}: {} in {}, at index {}", name, settings.role,
                                       settings.dir, nodes_[name]->index()));
      // After the node, which may create the log's directory. A full log only earns a warning.
      if (access_log != nullptr) {
        const absl::Status writable = access_log->Flush();
        if (!absl::IsResourceExhausted(writable)) QS_RETURN_IF_ERROR(writable);
      }
    }
    return absl::OkStatus();
  }

  absl::Status StartAttach() {
    QS_ASSIGN_OR_RETURN(attach_server_,
                        AttachServer::Start({.listen = settings_.attach_listen,
                                             .socket = kAttachListener.SocketIn(settings_),
                                             .log = Log},
                                            nodes_));
    admin_.AddListener("attach", *attach_server_);
    Log(LogLevel::kInfo, "attach listening on " + attach_server_->address());
    return absl::OkStatus();
  }

  absl::Status StartHttp() {
    const Security security = ListenerSecurity(settings_);
    QS_ASSIGN_OR_RETURN(auto access, AccessPolicy::Open(settings_.http_listen, security));
    data_ = std::make_unique<DataRoutes>(nodes_, std::move(access), settings_,
                                         std::bind_front(&AdminRoutes::Observe, &admin_));
    NetServerOptions options = HttpOptions(settings_, kHttpListener);
    options.on_tick = std::bind_front(&DataRoutes::Tick, data_.get());
    return AddFrontEnd("http", StartListener("HTTP", options, HttpSessions(data_->handlers())));
  }

  absl::Status StartResp() {
    const Security security = ListenerSecurity(settings_);
    QS_ASSIGN_OR_RETURN(auto access, AccessPolicy::Open(settings_.resp_listen, security));
    resp_ = std::make_unique<RespService>(nodes_, settings_.resp_dbs, std::move(access),
                                          settings_.resp_read_timeout);
    const NetServerOptions options = {.listen = settings_.resp_listen,
                                      .socket = kRespListener.SocketIn(settings_),
                                      .tls = security.tls,
                                      .request_timeout = settings_.resp_request_timeout,
                                      .max_connections = settings_.resp_max_connections,
                                      .buffer_limit_bytes = settings_.resp_unsent_limit_bytes};
    return AddFrontEnd("resp", StartListener("RESP", options, RespSessions(*resp_)));
  }

  // `name` labels its metrics.
  absl::Status AddFrontEnd(std::string name, absl::StatusOr<std::unique_ptr<NetServer>> server) {
    QS_RETURN_IF_ERROR(server.status());
    admin_.AddListener(std::move(name), front_ends_.emplace_back(*std::move(server))->listener());
    return absl::OkStatus();
  }

  void FlushAccessLogs() {
    for (auto& [log, last_flush] : access_logs_) {
      const absl::Status status = log.Flush();
      if (std::exchange(last_flush, status) != status && !status.ok()) {
        Log(LogLevel::kWarning, Message(status));
      }
    }
  }

  const ResolvedSettings& resolved_;
  const Settings& settings_;
  std::list<WatchedLog> access_logs_;
  std::vector<std::unique_ptr<Node>> owned_nodes_;
  Nodes nodes_;
  AdminRoutes admin_;
  std::unique_ptr<DataRoutes> data_;
  std::unique_ptr<RespService> resp_;
  std::unique_ptr<NetServer> admin_server_;
  std::vector<std::unique_ptr<NetServer>> front_ends_;
  std::unique_ptr<Server> server_;
  std::unique_ptr<AttachServer> attach_server_;
  std::unique_ptr<ConsulRegistration> registration_;
  absl::Status last_registration_;
  bool has_been_ready_ = false;
};

}  // namespace

absl::Status ServeNodes(const ResolvedSettings& resolved, const absl::Notification& stop) {
  Process process(resolved);
  QS_RETURN_IF_ERROR(process.Start());
  do {
    process.Tick();
  } while (!stop.WaitForNotificationWithTimeout(absl::Milliseconds(100)));
  process.Drain();
  return absl::OkStatus();
}

}  // namespace qs::program
