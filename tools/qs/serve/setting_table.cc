// Every setting of qs serve, with its help.
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_replace.h"
#include "fmt/core.h"
#include "serve/settings.h"
#include "util/text.h"

namespace qs::program {
namespace {

using Text = Setting::Text;
using Listen = Setting::Listen;
using Mode = Setting::Mode;
using List = Setting::List;
using Switch = Setting::Switch;
using Count = Setting::Count;
using Size = Setting::Size;
using Time = Setting::Time;
using Share = Setting::Share;

// Who has a setting: the whole process, or the databases with one of these roles.
constexpr std::string_view kProcess;
constexpr std::string_view kAnyRole = "root, replica, proxy, cache";
constexpr std::string_view kNodes = "root, replica, proxy";
constexpr std::string_view kFollowers = "replica, proxy";
constexpr std::string_view kFullCopies = "root, replica";
constexpr std::string_view kModeHelp =
    "The mode of that unix socket. Without it 0600, or 0660 with a group.";
constexpr std::string_view kGroupHelp = "The group of that unix socket.";

std::vector<Setting> MakeTable() {
  using S = Settings;
  return {
      {"role", Text{&S::role, "root|replica|proxy|cache"}, kAnyRole, "What the node is."},
      {"dir", Text{&S::dir, "DIR"}, kAnyRole,
       "Where the data is kept. Required. A root's must hold a database, unless it is on etcd."},
      {"upstream", List{&S::upstreams, "ADDR"}, kFollowers,
       "A root, replica or archive to follow; several are tried in order. Required."},
      {"replica", List{&S::replicas, "ADDR"}, "proxy",
       "A replica to fetch values from. Without any, the upstreams."},
      {"relay", List{&S::relays, "ADDR"}, "proxy", "A proxy of this site to ask before a replica."},
      {"prefetch", Switch{&S::prefetch}, "proxy",
       "Also store what the relays' other proxies miss."},
      {"db", List{&S::db, "NAME[=ROLE]"}, kProcess,
       "A database to serve. Without any, one named default."},

      {"listen", Listen{&S::listen}, kProcess,
       "Where to serve gRPC or, on a cache, HTTP. Required."},
      {"listen-mode", Mode{&S::listen_mode}, kProcess, kModeHelp},
      {"listen-group", Text{&S::listen_group, "GROUP"}, kProcess, kGroupHelp},
      {"http-listen", Listen{&S::http_listen}, kProcess, "Where to serve the HTTP API."},
      {"http-listen-mode", Mode{&S::http_listen_mode}, kProcess, kModeHelp},
      {"http-listen-group", Text{&S::http_listen_group, "GROUP"}, kProcess, kGroupHelp},
      {"resp-listen", Listen{&S::resp_listen}, kProcess, "Where to serve the Redis protocol."},
      {"resp-listen-mode", Mode{&S::resp_listen_mode}, kProcess, kModeHelp},
      {"resp-listen-group", Text{&S::resp_listen_group, "GROUP"}, kProcess, kGroupHelp},
      {"attach-listen", Listen{&S::attach_listen}, kProcess,
       "A unix socket through which other processes read this one's memory, without tokens."},
      {"attach-listen-mode", Mode{&S::attach_listen_mode}, kProcess, kModeHelp},
      {"attach-listen-group", Text{&S::attach_listen_group, "GROUP"}, kProcess, kGroupHelp},
      {"admin-listen", Listen{&S::admin_listen}, kProcess,
       "Where to serve /healthz, /readyz and /metrics, without authentication."},
      {"admin-listen-mode", Mode{&S::admin_listen_mode}, kProcess, kModeHelp},
      {"admin-listen-group", Text{&S::admin_listen_group, "GROUP"}, kProcess, kGroupHelp},
      {"lock-timeout", Time{&S::lock_timeout}, kProcess,
       "How long to wait, before binding any address, for another process to leave the "
       "directories."},

      {"name", Text{&S::name, "NAME"}, kProcess,
       "How qs topology shows this process. Without it, the host and the listen port."},
      {"register", Text{&S::register_as, "SERVICE"}, kProcess,
       "Register with Consul under this name: passing while ready, and gone when draining."},
      {"advertise", Text{&S::advertise, "ADDR"}, kProcess,
       "Where others reach this process, if not at the listen address. For Consul and etcd."},
      {"advertise-wan", Text{&S::advertise_wan, "ADDR"}, kProcess,
       "Where other Consul datacenters reach this process, if not at that same address."},
      {"consul", Text{&S::consul_url, "URL"}, kProcess,
       "The Consul agent, for consul:// addresses and for register."},
      {"consul-token-file", Text{&S::consul_token_file, "FILE"}, kProcess, "An ACL token for it."},
      {"consul-ca", Text{&S::consul_ca, "FILE"}, kProcess,
       "The authorities that sign its certificate, if not the system's."},
      {"dns-server", Text{&S::dns_server, "IP:PORT"}, kProcess,
       "Where to look up names, if not as the system does."},
      {"discovery-refresh", Time{&S::discovery_refresh, false}, kProcess,
       "How often names are looked up again."},
      {"max-sites", Count{&S::max_sites}, kProcess,
       "How many of Consul's datacenters to look in, nearest first."},
      {"max-children", Count{&S::max_children}, "replica",
       "Avoid a discovered parent that feeds this many replicas."},

      {"token-file", Text{&S::token_file, "FILE"}, kProcess,
       "The tokens that clients may use. The first is sent to upstreams."},
      {"upstream-token-file", Text{&S::upstream_token_file, "FILE"}, kAnyRole,
       "Send upstreams, replicas and other roots the first token of this file instead."},
      {"tls-cert", Text{&S::tls_cert, "FILE"}, kProcess,
       "This node's certificate. Turns TLS on for gRPC and HTTP."},
      {"tls-key", Text{&S::tls_key, "FILE"}, kProcess, "The certificate's private key."},
      {"tls-ca", Text{&S::tls_ca, "FILE"}, kProcess,
       "The authorities that sign upstreams' certificates. Turns TLS on towards them."},
      {"tls-server-name", Text{&S::tls_server_name, "NAME"}, kProcess,
       "The name in upstreams' certificates, if not their host."},
      {"tls-client-ca", Text{&S::tls_client_ca, "FILE"}, kProcess,
       "Require client certificates that these authorities signed."},
      {"tls-writer", List{&S::tls_writers, "NAME"}, kProcess,
       "A name in a client certificate that may write."},
      {"insecure", Switch{&S::insecure}, kProcess,
       "Allow TCP without authentication, and plain text off loopback."},

      {"memory", Size{&S::memory_bytes, uint64_t{16} << 20}, kProcess,
       "For the values, caches and write buffers of all databases together."},
      {"cache-soft-limit", Size{&S::cache_soft_limit_bytes}, "proxy",
       "Disk for values, above which cold ones are evicted. Half the hard limit if only that is "
       "set."},
      {"cache-hard-limit", Size{&S::cache_hard_limit_bytes}, "proxy",
       "Disk for values, at which no more are stored. Twice the soft limit if only that is set."},
      {"cache-window", Time{&S::cache_window}, "proxy",
       "How long a new value is safe from eviction."},
      {"cache-pin", List{&S::cache_pins, "PREFIX"}, "proxy",
       "Fetch the values under this prefix ahead of reads, and evict them last."},
      {"compaction-rate", Size{&S::compaction_bytes_per_second, 1}, "proxy",
       "The most that compactions write in a second."},
      {"fetch-limit", Size{&S::fetch_limit_bytes, 1}, "proxy", "The most being fetched at once."},
      {"fetch-timeout", Time{&S::fetch_timeout, false}, "proxy",
       "How long a fetch goes on, retries included."},
      {"silence-timeout", Time{&S::silence_timeout, false}, kFollowers,
       "Leave an upstream that sends nothing for this long."},
      {"stale-after", Time{&S::stale_after, false}, kFollowers,
       "Try the next upstream when this one's view is older than this."},
      {"max-age", Time{&S::max_age, false}, kNodes,
       "Fail a read when the node's view of the root may be older, unless the read sets a limit."},
      {"history-retention", Time{&S::history_retention}, kFullCopies,
       "How long an overwritten or deleted value stays readable. By default 168h on a root and 2h "
       "on a replica."},
      {"history-limit", Size{&S::history_limit_bytes}, kFullCopies,
       "The most history to keep. Above it, the oldest expires early."},
      {"log-retention", Time{&S::log_retention}, kFullCopies,
       "How long the replication log is kept. A follower further behind copies a snapshot. By "
       "default 168h on a root and 2h on a replica."},
      {"log-limit", Size{&S::log_limit_bytes}, kFullCopies, "The most replication log to keep."},
      {"compression-level", Count{&S::compression_level, 19}, "root", "Of zstd, from 1 to 19."},
      {"compression-min-size", Size{&S::compression_min_bytes}, "root",
       "Compress values of at least this size one by one."},
      {"etcd", List{&S::etcd, "ADDR"}, "root",
       "Members of the etcd through which several roots share one log, or a name for them. Commas "
       "separate several."},
      {"etcd-prefix", Text{&S::etcd_prefix, "PREFIX"}, "root",
       "Starts the keys in etcd, followed by the database's name."},
      {"etcd-ca", Text{&S::etcd_ca, "FILE"}, "root",
       "The authorities that sign etcd's certificates. Required with etcd, unless insecure."},
      {"etcd-cert", Text{&S::etcd_cert, "FILE"}, "root",
       "The client certificate to present to etcd."},
      {"etcd-key", Text{&S::etcd_key, "FILE"}, "root", "That certificate's private key."},
      {"etcd-server-name", Text{&S::etcd_server_name, "NAME"}, "root",
       "The name in etcd's certificates, if not each member's host."},

      {"etcd-timeout", Time{&S::etcd_timeout, false}, "root",
       "Fail a write when etcd has had no quorum for this long."},
      {"etcd-log-limit", Size{&S::etcd_log_limit_bytes, 1}, "root",
       "Hold up writes while etcd has more of the log than this."},
      {"etcd-keep-history", Switch{&S::etcd_keep_history}, "root",
       "Never compact etcd, even if qs has it to itself."},

      {"access-log", Text{&S::access_log, "FILE"}, kNodes,
       "Append the key of each read that finds a value, for qs working-set."},
      {"access-log-sample", Share{&S::access_log_sample}, kNodes,
       "Log only this share of the keys, but every read of those."},
      {"access-log-limit", Size{&S::access_log_limit_bytes}, kNodes,
       "Add nothing to an access log of this size."},

      {"archive", Text{&S::archive, "URL"}, "root, replica, cache",
       "The archive to publish to, or for a cache to read: s3://BUCKET/PREFIX or file:///DIR."},
      {"archive-interval", Time{&S::archive_interval, false}, kFullCopies,
       "How often new writes are published."},
      {"archive-retention", Time{&S::archive_retention, false}, kFullCopies,
       "How far back the archive can be restored."},
      {"archive-cache", List{&S::archive_caches, "ADDR"}, kFollowers,
       "A cache through which to read an upstream that is an archive."},
      {"archive-poll", Time{&S::archive_poll, false}, "cache",
       "How often the archive is checked for new writes."},
      {"cache-limit", Size{&S::cache_limit_bytes}, "cache", "Disk for the archive's objects."},

      {"max-calls", Count{&S::max_calls}, kProcess,
       "gRPC reads at once that memory could not answer."},
      {"max-followers", Count{&S::max_followers}, kProcess, "Replicas and proxies fed at once."},
      {"max-watchers", Count{&S::max_watchers}, kProcess, "gRPC watchers at once."},
      {"max-waits", Count{&S::max_waits}, kProcess, "gRPC calls at once that wait for an index."},
      {"max-open-snapshots", Count{&S::max_open_snapshots}, kProcess,
       "Snapshots and scanners that gRPC clients hold at once."},
      {"max-snapshots", Count{&S::max_snapshots}, kProcess, "Snapshots being sent at once."},
      {"snapshot-rate", Size{&S::snapshot_bytes_per_second, 1}, kProcess,
       "The most that snapshots send in a second."},
      {"http-max-connections", Count{&S::http_max_connections}, kProcess,
       "HTTP connections at once, long polls and watches included."},
      {"http-unsent-limit", Size{&S::http_unsent_limit_bytes}, kProcess,
       "Memory for large HTTP bodies in transit, either way. More get a 503."},
      {"http-request-timeout", Time{&S::http_request_timeout, false}, kProcess,
       "Cut off an HTTP request that takes longer to arrive."},
      {"http-read-timeout", Time{&S::http_read_timeout, false}, kProcess,
       "How long an HTTP read waits for a fetch."},
      {"http-cursor-timeout", Time{&S::http_cursor_timeout, false}, kProcess,
       "How long an HTTP scan may pause between two pages."},
      {"http-writes", Text{&S::http_writes, "auto|on|off"}, kProcess,
       "Whether HTTP takes writes. With auto, only from callers that could write over gRPC."},
      {"resp-db", List{&S::resp_dbs, "NAME"}, kProcess,
       "The databases that Redis clients select as 0, 1 and so on."},
      {"resp-max-connections", Count{&S::resp_max_connections}, kProcess,
       "Redis connections at once."},
      {"resp-unsent-limit", Size{&S::resp_unsent_limit_bytes}, kProcess,
       "Memory for large Redis commands and replies in transit. More get an error."},
      {"resp-request-timeout", Time{&S::resp_request_timeout, false}, kProcess,
       "Cut off a Redis command that takes longer to arrive."},
      {"resp-read-timeout", Time{&S::resp_read_timeout, false}, kProcess,
       "How long a Redis command waits for a fetch."},
      {"shutdown-drain", Time{&S::shutdown_drain}, kProcess,
       "After a signal, how long to go on serving while not ready."},
      {"shutdown-grace", Time{&S::shutdown_grace}, kProcess,
       "After the drain, how long requests have to finish."},
      {"log-level", Text{&S::log_level, "debug|info|warning|error"}, kProcess,
       "The least that is logged to standard error."},
  };
}

}  // namespace

std::span<const Setting> SettingTable() {
  static const std::vector<Setting> kTable = MakeTable();
  return kTable;
}

const Setting* FindSetting(std::string_view name) {
  for (const Setting& setting : SettingTable()) {
    if (setting.name == name) return &setting;
  }
  return nullptr;
}

std::string SettingsReference() {
  std::string table = "| setting | value | default | for | meaning |\n|---|---|---|---|---|\n";
  for (const Setting& setting : SettingTable()) {
    const std::string value = setting.is_switch()
                                  ? "true, false"
                                  : absl::StrReplaceAll(Absl(setting.Placeholder()), {{"|", ", "}});
    table += fmt::format("| `{}` | {}{} | {} | {} | {} |\n", setting.name, value,
                         setting.is_list() ? ", a list" : "", setting.Default(),
                         setting.of_process()        ? "the process"
                         : setting.roles == kAnyRole ? "any role"
                                                     : setting.roles,
                         setting.help);
  }
  return table;
}

}  // namespace qs::program
