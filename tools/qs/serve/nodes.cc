#include "serve/nodes.h"

#include <sys/utsname.h>

#include <utility>

#include "absl/strings/str_join.h"
#include "cli/target.h"
#include "net/tls.h"
#include "qs/qs.h"
#include "serve/access_log.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

Security UpstreamSecurity(const Settings& settings) {
  Security security = {.token_file = settings.upstream_token_file, .insecure = settings.insecure};
  if (security.token_file.empty()) security.token_file = settings.token_file;
  if (!settings.tls_ca.empty()) {
    security.tls = {.cert_file = settings.tls_cert,
                    .key_file = settings.tls_key,
                    .ca_file = settings.tls_ca,
                    .server_name = settings.tls_server_name};
  }
  return security;
}

EtcdOptions EtcdOf(const std::string& name, const Settings& settings) {
  return {.endpoints = SplitAddresses(absl::StrJoin(settings.etcd, ",")),
          .prefix = settings.etcd_prefix + "/" + name,
          .tls = {.cert_file = settings.etcd_cert,
                  .key_file = settings.etcd_key,
                  .ca_file = settings.etcd_ca,
                  .server_name = settings.etcd_server_name},
          .insecure = settings.insecure,
          .advertise = settings.advertise,
          .peer_security = UpstreamSecurity(settings),
          .timeout = settings.etcd_timeout,
          .max_log_bytes = settings.etcd_log_limit_bytes,
          .compact = !settings.etcd_keep_history,
          .discovery = Discovery(settings)};
}

absl::Status CheckEtcd(const EtcdOptions& etcd) {
  if (etcd.endpoints.empty()) return Invalid("etcd names no address");
  if (etcd.tls.ca_file.empty() && !etcd.insecure) {
    return Invalid("etcd needs etcd-ca, for TLS, or insecure, for plain text");
  }
  for (const std::string& endpoint : etcd.endpoints) {
    if (endpoint.starts_with("http://") || endpoint.starts_with("https://")) continue;
    const ClientOptions options = {
        .address = endpoint, .security = {.tls = etcd.tls}, .discovery = etcd.discovery};
    QS_RETURN_IF_ERROR(Within("etcd", Client::Connect(options).status()));
  }
  return absl::OkStatus();
}

absl::Status CheckDatabase(const std::string& name, const Settings& settings) {
  if (FindSetting("archive")->AppliesTo(settings.role) && !settings.archive.empty()) {
    QS_RETURN_IF_ERROR(Within("archive", ValidateArchiveUrl(settings.archive)));
  }
  if (settings.role == "cache") return absl::OkStatus();
  if (!settings.access_log.empty()) {
    QS_RETURN_IF_ERROR(Within("access-log", AccessLog::Check(settings.access_log, settings.dir)));
  }
  const absl::StatusOr<Role> held = DirectoryRole(settings.dir);
  if (!absl::IsNotFound(held.status())) QS_RETURN_IF_ERROR(Within("dir", held.status()));
  // Whether a root has been replaced, and so may rejoin, shows only when it is opened.
  const bool rejoining = held.ok() && *held == Role::kRoot && settings.role == "replica" &&
                         !settings.upstreams.empty();
  if (held.ok() && RoleName(*held) != settings.role && !rejoining) {
    return Invalid("role is {}, but dir {} is a {}'s{}", settings.role, settings.dir,
                   RoleName(*held),
                   *held == Role::kReplica && settings.role == "root" ? "; see qs promote" : "");
  }
  if (settings.role == "root" && !settings.etcd.empty()) {
    QS_RETURN_IF_ERROR(CheckEtcd(EtcdOf(name, settings)));
  }

  for (const auto& [setting, addresses] : {std::pair("upstream", &settings.upstreams),
                                           {"replica", &settings.replicas},
                                           {"relay", &settings.relays},
                                           {"archive-cache", &settings.archive_caches}}) {
    if (!FindSetting(setting)->AppliesTo(settings.role)) continue;
    for (const std::string& address : *addresses) {
      if (addresses == &settings.upstreams && IsArchiveUrl(address)) {
        QS_RETURN_IF_ERROR(Within(setting, ValidateArchiveUrl(address)));
        continue;
      }

      const ClientOptions options = {.address = address,
                                     .security = UpstreamSecurity(settings),
                                     .database = name,
                                     .discovery = Discovery(settings)};
      QS_RETURN_IF_ERROR(Within(setting, Client::Connect(options).status()));
    }
  }
  return absl::OkStatus();
}

}  // namespace

Security ListenerSecurity(const Settings& settings) {
  return {.token_file = settings.token_file,
          .tls = {.cert_file = settings.tls_cert,
                  .key_file = settings.tls_key,
                  .client_ca_file = settings.tls_client_ca,
                  .writers = settings.tls_writers},
          .insecure = settings.insecure};
}

DiscoveryOptions Discovery(const Settings& settings) {
  return {.refresh = settings.discovery_refresh,
          .dns_server = settings.dns_server,
          .consul = {.url = settings.consul_url,
                     .token_file = settings.consul_token_file,
                     .ca_file = settings.consul_ca},
          .max_sites = static_cast<int>(settings.max_sites)};
}

std::string NodeName(const Settings& settings) {
  if (!settings.name.empty()) return settings.name;
  if (!settings.advertise.empty()) return settings.advertise;
  utsname host = {};
  uname(&host);
  return host.nodename + settings.listen.substr(settings.listen.rfind(':'));
}

absl::Status Check(const ResolvedSettings& resolved) {
  const Settings& settings = resolved.process;
  const Security security = ListenerSecurity(settings);
  if (!settings.tls_cert.empty()) QS_RETURN_IF_ERROR(TlsContext::Open(security.tls).status());
  for (const ListenerSettings& listener : {kMainListener, kHttpListener, kRespListener}) {
    const std::string& address = settings.*listener.address;
    if (address.empty()) continue;
    QS_RETURN_IF_ERROR(Within(listener.name, AccessPolicy::Open(address, security).status()));
  }
  for (const auto& [name, database] : resolved.databases) {
    QS_RETURN_IF_ERROR(Within("database " + name, CheckDatabase(name, database)));
  }
  return absl::OkStatus();
}

absl::Status CheckRootExists(const std::string& name, const Settings& settings) {
  if (settings.role != "root" || !settings.etcd.empty() ||
      !absl::IsNotFound(DirectoryRole(settings.dir).status())) {
    return absl::OkStatus();
  }
  return absl::NotFoundError(
      fmt::format("{} is missing or empty, and a root serves only a database that exists; check "
                  "that its volume is mounted, or create a new one with: qs init {}",
                  settings.dir, FlagsForDatabase(settings.dir, name)));
}

absl::StatusOr<std::unique_ptr<Node>> OpenNode(const std::string& name, const Settings& settings,
                                               NodeOptions node) {
  node.max_age = settings.max_age;
  RetentionOptions retention =
      settings.role == "root" ? StoreOptions().retention : ReplicaOptions().retention;
  constexpr absl::Duration kUnset = absl::InfiniteDuration();
  if (settings.history_retention != kUnset) retention.history = settings.history_retention;
  if (settings.log_retention != kUnset) retention.log_age = settings.log_retention;
  retention.log_bytes = settings.log_limit_bytes;
  retention.history_bytes = settings.history_limit_bytes;
  const FollowOptions follow = {.silence_timeout = settings.silence_timeout,
                                .stale_after = settings.stale_after,
                                .max_children = static_cast<int>(settings.max_children)};
  const ArchiveOptions archive = {.url = settings.archive,
                                  .database = name,
                                  .interval = settings.archive_interval,
                                  .retention = settings.archive_retention};
  if (settings.role == "root") {
    return Store::Open({.dir = settings.dir,
                        .retention = retention,
                        .compression = {.level = static_cast<int>(settings.compression_level),
                                        .min_bytes = settings.compression_min_bytes},
                        .node = node,
                        .etcd = EtcdOf(name, settings),
                        .archive = archive,
                        .create_if_missing = false,
                        .peer_security = UpstreamSecurity(settings)});
  }
  if (settings.role == "replica") {
    return Replica::Open({.dir = settings.dir,
                          .upstreams = settings.upstreams,
                          .security = UpstreamSecurity(settings),
                          .database = name,
                          .retention = retention,
                          .follow = follow,
                          .node = node,
                          .discovery = Discovery(settings),
                          .archive = archive,
                          .archive_caches = settings.archive_caches});
  }
  return Proxy::Open(
      {.dir = settings.dir,
       .upstreams = settings.upstreams,
       .security = UpstreamSecurity(settings),
       .replicas = settings.replicas,
       .cache = {.soft_limit_bytes = settings.cache_soft_limit_bytes,
                 .hard_limit_bytes = settings.cache_hard_limit_bytes,
                 .window = settings.cache_window,
                 .pinned_prefixes = settings.cache_pins,
                 .compaction_bytes_per_second = settings.compaction_bytes_per_second},
       .database = name,
       .fetch = {.max_bytes_in_flight = settings.fetch_limit_bytes,
                 .timeout = settings.fetch_timeout},
       .follow = follow,
       .node = node,
       .discovery = Discovery(settings),
       .relays = settings.relays,
       .prefetch = settings.prefetch,
       .archive_caches = settings.archive_caches});
}

}  // namespace qs::program
