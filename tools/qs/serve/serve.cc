#include "serve/serve.h"

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <list>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "http/session.h"
#include "net/server.h"
#include "net/tls.h"
#include "qs/qs.h"
#include "resp/service.h"
#include "resp/session.h"
#include "serve/access_log.h"
#include "serve/admin_routes.h"
#include "serve/cache_routes.h"
#include "serve/credentials.h"
#include "serve/data_routes.h"
#include "serve/directory_wait.h"
#include "serve/nodes.h"
#include "util/io.h"
#include "util/log.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

void RaiseFileLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Notified by the first SIGTERM or SIGINT. The second ends the process.
absl::Notification& WatchSignals() {
  (void)std::signal(SIGPIPE, SIG_IGN);
  (void)std::signal(SIGXFSZ, SIG_IGN);  // A write past a limit on file sizes then only fails.
  (void)std::signal(SIGHUP, SIG_IGN);   // Habit sends it to reload, which happens unasked.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // Later threads inherit this.
  static auto* const stop = new absl::Notification;
  std::thread([signals] {
    int received = 0;
    sigwait(&signals, &received);
    stop->Notify();
    sigwait(&signals, &received);
    Log(LogLevel::kWarning, "second signal: exiting at once");
    std::_Exit(kErrorExit);
  }).detach();
  return *stop;
}

absl::StatusOr<std::unique_ptr<NetServer>> StartListener(std::string_view protocol,
                                                         const NetServerOptions& options,
                                                         SessionFactory new_session) {
  QS_ASSIGN_OR_RETURN(auto server, NetServer::Start(options, std::move(new_session)));
  Log(LogLevel::kInfo, fmt::format("{} listening on {}", protocol, server->listener().address()));
  return server;
}

// Null if there is to be none.
absl::StatusOr<std::unique_ptr<NetServer>> StartAdmin(const Settings& settings,
                                                      AdminRoutes& admin) {
  if (settings.admin_listen.empty()) return nullptr;
  QS_ASSIGN_OR_RETURN(auto server,
                      StartListener("admin",
                                    {.listen = settings.admin_listen,
                                     .socket = kAdminListener.SocketIn(settings),
                                     .max_connections = 128,
                                     .for_probes = true},
                                    HttpSessions({std::bind_front(&AdminRoutes::Handle, &admin)})));
  admin.AddListener("admin", server->listener(), /*for_probes=*/true);
  return server;
}

NetServerOptions HttpOptions(const Settings& settings, const ListenerSettings& listener) {
  return {.listen = settings.*listener.address,
          .socket = listener.SocketIn(settings),
          .tls = ListenerSecurity(settings).tls,
          .request_timeout = settings.http_request_timeout,
          .max_connections = settings.http_max_connections,
          .buffer_limit_bytes = settings.http_unsent_limit_bytes};
}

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

// Returns by when requests must have finished.
absl::Time AwaitDrain(const Settings& settings) {
  Log(LogLevel::kInfo, fmt::format("draining for {}; a second signal exits at once",
                                   absl::FormatDuration(settings.shutdown_drain)));
  absl::SleepFor(settings.shutdown_drain);
  return absl::Now() + settings.shutdown_grace;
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
    // Only once: the listeners log what comes and goes later, at a limited rate.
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

// Serves an archive's cache until `stop`. It speaks HTTP on both of the listeners.
absl::Status ServeCache(const ResolvedSettings& resolved, const absl::Notification& stop) {
  const Settings& settings = resolved.databases.begin()->second;
  AdminRoutes admin(resolved);
  std::unique_ptr<NetServer> admin_server;
  std::vector<std::unique_ptr<NetServer>> servers;
  std::unique_ptr<ArchiveCache> cache;
  std::list<CacheRoutes> routes;
  // The listeners stop before what they call is destroyed.
  const absl::Cleanup stop_listening = [&] {
    if (admin_server) admin_server->FinishShutdown(absl::Now());
    admin.Stop();
    for (const auto& server : servers) server->FinishShutdown(absl::Now());
  };

  QS_ASSIGN_OR_RETURN(admin_server, StartAdmin(settings, admin));
  std::vector<std::string> names;
  names.reserve(resolved.databases.size());
  for (const auto& [name, database] : resolved.databases) names.push_back(name);
  QS_ASSIGN_OR_RETURN(
      cache, ArchiveCache::Open({settings.dir, settings.archive, names, settings.cache_limit_bytes,
                                 settings.archive_poll, Log}));
  for (const ListenerSettings& listener : {kMainListener, kHttpListener}) {
    const std::string& listen = settings.*listener.address;
    if (listen.empty()) continue;
    QS_ASSIGN_OR_RETURN(auto access, AccessPolicy::Open(listen, ListenerSecurity(settings)));
    routes.emplace_back(*cache, settings.archive, std::move(access),
                        std::bind_front(&AdminRoutes::Observe, &admin));
    QS_ASSIGN_OR_RETURN(
        auto server,
        StartListener("HTTP", HttpOptions(settings, listener),
                      HttpSessions({std::bind_front(&CacheRoutes::Handle, &routes.back())})));
    admin.AddListener(servers.empty() ? "cache" : "http", server->listener());
    servers.push_back(std::move(server));
  }
  admin.SetServing(*cache);
  Log(LogLevel::kInfo, fmt::format("caching {} in {}", settings.archive, settings.dir));

  stop.WaitForNotification();
  admin.SetDraining();
  const absl::Time deadline = AwaitDrain(settings);
  for (const auto& server : servers) server->BeginShutdown();
  cache->ReleaseLongPolls();
  for (const auto& server : servers) server->FinishShutdown(deadline);
  return absl::OkStatus();
}

}  // namespace

Outcome RunServe(const ServeArgs& args) {
  // With glibc's eight heaps a core, what one thread's cache evictions free is of no use to the
  // next, and the process grows far beyond its budget.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has started.
  mallopt(M_ARENA_MAX, static_cast<int>(std::max(1U, std::thread::hardware_concurrency() / 2)));
  if (args.list_settings) {
    QS_RETURN_IF_ERROR(Print(SettingsReference()));
    return Exit::kSuccess;
  }
  QS_ASSIGN_OR_RETURN(const ResolvedSettings resolved,
                      ResolveSettings(args.flags, args.config_file));
  SetLogLevel(resolved.process.log_level);
  for (const std::string& warning : resolved.warnings) Log(LogLevel::kWarning, warning);
  for (const auto& [name, settings] : resolved.databases) {
    const absl::Status exists = Within("database " + name, CheckRootExists(name, settings));
    // Settings are often checked away from the data.
    if (!args.check) QS_RETURN_IF_ERROR(exists);
    if (!exists.ok()) Log(LogLevel::kWarning, Message(exists));
  }
  if (args.check) {
    QS_RETURN_IF_ERROR(Check(resolved));
    QS_RETURN_IF_ERROR(CertificateExpiries(resolved).Check());
    LogTokenWarnings(resolved, "");
    QS_RETURN_IF_ERROR(Print(resolved.yaml));
    return Exit::kSuccess;
  }

  const absl::Notification& stop = WatchSignals();
  RaiseFileLimit();
  QS_RETURN_IF_ERROR(Check(resolved));
  // It starts all the same: not every listener needs each certificate, and a renewal needs no
  // restart.
  if (const absl::Status valid = CertificateExpiries(resolved).Check(); !valid.ok()) {
    Log(LogLevel::kError, Message(valid));
  }
  // The gRPC server watches its own file.
  LogTokenWarnings(resolved, resolved.is_cache ? "" : resolved.process.token_file);
  QS_RETURN_IF_ERROR(AwaitDirectories(resolved, stop));
  if (resolved.is_cache) {
    QS_RETURN_IF_ERROR(ServeCache(resolved, stop));
  } else if (!stop.HasBeenNotified()) {
    Process process(resolved);
    QS_RETURN_IF_ERROR(process.Start());
    do {
      process.Tick();
    } while (!stop.WaitForNotificationWithTimeout(absl::Milliseconds(100)));
    process.Drain();
  }
  Log(LogLevel::kInfo, "stopped");
  return Exit::kSuccess;
}

}  // namespace qs::program
