// The settings of qs serve, and the one table that defines their flags, environment variables,
// YAML keys and reference page.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "qs/archive_cache.h"
#include "qs/proxy.h"
#include "qs/server.h"
#include "qs/store.h"

namespace qs::program {

// The initial values are the defaults. Each database gets a copy of its own.
struct Settings {
  // Of the process.
  std::vector<std::string> db;
  std::string listen;
  std::string listen_mode;
  std::string listen_group;
  std::string http_listen;
  std::string http_listen_mode;
  std::string http_listen_group;
  std::string resp_listen;
  std::string resp_listen_mode;
  std::string resp_listen_group;
  std::string attach_listen;
  std::string attach_listen_mode;
  std::string attach_listen_group;
  std::string admin_listen;
  std::string admin_listen_mode;
  std::string admin_listen_group;
  absl::Duration lock_timeout = NodeOptions().lock_timeout;
  std::string token_file;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_ca;
  std::string tls_server_name;
  std::string tls_client_ca;
  std::vector<std::string> tls_writers;
  bool insecure = false;
  uint64_t memory_bytes = uint64_t{512} << 20;
  uint64_t max_calls = ServerOptions().max_calls;
  uint64_t max_followers = ServerOptions().max_followers;
  uint64_t max_watchers = ServerOptions().max_watchers;
  uint64_t max_waits = ServerOptions().max_waits;
  uint64_t max_open_snapshots = ServerOptions().max_open_snapshots;
  uint64_t max_snapshots = ServerOptions().max_snapshots;
  uint64_t snapshot_bytes_per_second = ServerOptions().snapshot_bytes_per_second;
  uint64_t http_max_connections = 16384;
  uint64_t http_unsent_limit_bytes = uint64_t{128} << 20;
  absl::Duration http_request_timeout = absl::Seconds(5);
  absl::Duration http_read_timeout = ReadOptions().timeout;
  absl::Duration http_cursor_timeout = absl::Seconds(60);
  std::string http_writes = "auto";
  std::vector<std::string> resp_dbs;
  uint64_t resp_max_connections = 16384;
  uint64_t resp_unsent_limit_bytes = uint64_t{128} << 20;
  absl::Duration resp_request_timeout = absl::Seconds(5);
  absl::Duration resp_read_timeout = ReadOptions().timeout;
  absl::Duration shutdown_drain = absl::Seconds(5);
  absl::Duration shutdown_grace = absl::Seconds(30);
  std::string log_level = "info";
  std::string name;
  std::string dns_server;
  std::string consul_url = ConsulOptions().url;
  std::string consul_token_file;
  std::string consul_ca;
  std::string register_as;
  std::string advertise;
  std::string advertise_wan;
  absl::Duration discovery_refresh = DiscoveryOptions().refresh;
  uint64_t max_sites = DiscoveryOptions().max_sites;

  // Of a database.
  std::string role = "root";
  std::string dir;
  std::vector<std::string> upstreams;
  std::string upstream_token_file;
  std::vector<std::string> replicas;
  std::vector<std::string> relays;
  bool prefetch = false;
  uint64_t max_children = FollowOptions().max_children;
  absl::Duration silence_timeout = FollowOptions().silence_timeout;
  absl::Duration stale_after = FollowOptions().stale_after;
  absl::Duration max_age = NodeOptions().max_age;
  // The two retentions are infinite until they are set, which leaves them to the role's default.
  absl::Duration history_retention = absl::InfiniteDuration();
  uint64_t history_limit_bytes = RetentionOptions().history_bytes;
  absl::Duration log_retention = absl::InfiniteDuration();
  uint64_t log_limit_bytes = RetentionOptions().log_bytes;
  uint64_t compression_level = CompressionOptions().level;
  uint64_t compression_min_bytes = CompressionOptions().min_bytes;
  uint64_t cache_soft_limit_bytes = CacheOptions().soft_limit_bytes;
  uint64_t cache_hard_limit_bytes = CacheOptions().hard_limit_bytes;
  absl::Duration cache_window = CacheOptions().window;
  std::vector<std::string> cache_pins;
  uint64_t compaction_bytes_per_second = CacheOptions().compaction_bytes_per_second;
  uint64_t fetch_limit_bytes = FetchOptions().max_bytes_in_flight;
  absl::Duration fetch_timeout = FetchOptions().timeout;
  std::vector<std::string> etcd;
  std::string etcd_prefix = "/qs";
  std::string etcd_ca;
  std::string etcd_cert;
  std::string etcd_key;
  std::string etcd_server_name;

  absl::Duration etcd_timeout = EtcdOptions().timeout;
  uint64_t etcd_log_limit_bytes = EtcdOptions().max_log_bytes;
  bool etcd_keep_history = false;
  std::string archive;
  absl::Duration archive_interval = ArchiveOptions().interval;
  absl::Duration archive_retention = ArchiveOptions().retention;
  std::vector<std::string> archive_caches;
  absl::Duration archive_poll = ArchiveCacheOptions().poll_interval;
  uint64_t cache_limit_bytes = ArchiveCacheOptions().limit_bytes;
  std::string access_log;
  double access_log_sample = 1.0;
  uint64_t access_log_limit_bytes = uint64_t{1} << 30;
};

// The settings that each listener has.
struct ListenerSettings {
  std::string_view name;  // Of the address. The other two add "-mode" and "-group".
  std::string Settings::*address;
  std::string Settings::*mode;
  std::string Settings::*group;

  // The settings must have been checked.
  SocketAccess SocketIn(const Settings& settings) const;
};

inline constexpr ListenerSettings kMainListener = {"listen", &Settings::listen,
                                                   &Settings::listen_mode, &Settings::listen_group};
inline constexpr ListenerSettings kHttpListener = {"http-listen", &Settings::http_listen,
                                                   &Settings::http_listen_mode,
                                                   &Settings::http_listen_group};
inline constexpr ListenerSettings kRespListener = {"resp-listen", &Settings::resp_listen,
                                                   &Settings::resp_listen_mode,
                                                   &Settings::resp_listen_group};
inline constexpr ListenerSettings kAttachListener = {"attach-listen", &Settings::attach_listen,
                                                     &Settings::attach_listen_mode,
                                                     &Settings::attach_listen_group};
inline constexpr ListenerSettings kAdminListener = {"admin-listen", &Settings::admin_listen,
                                                    &Settings::admin_listen_mode,
                                                    &Settings::admin_listen_group};

struct Setting {
  // The member that a setting fills, and how its text is read.
  struct Text {
    std::string Settings::*member;
    std::string_view placeholder;  // With a '|', these are the only values.
  };
  struct Listen {
    std::string Settings::*member;
  };
  struct Mode {
    std::string Settings::*member;  // In octal.
  };
  struct List {
    std::vector<std::string> Settings::*member;
    std::string_view placeholder;
  };
  struct Switch {
    bool Settings::*member;
  };
  struct Count {
    uint64_t Settings::*member;
    uint64_t max = std::numeric_limits<int>::max();  // The least is 1.
  };
  struct Size {
    uint64_t Settings::*member;
    uint64_t min = 0;
  };
  struct Time {
    absl::Duration Settings::*member;
    bool may_be_zero = true;
  };
  struct Share {
    double Settings::*member;
  };

  std::string_view name;
  std::variant<Text, Listen, Mode, List, Switch, Count, Size, Time, Share> field;
  // The roles whose databases have it. Empty for a setting of the whole process.
  std::string_view roles;
  std::string_view help;

  bool of_process() const { return roles.empty(); }
  bool AppliesTo(std::string_view role) const { return roles.find(role) != std::string_view::npos; }
  bool is_list() const { return std::holds_alternative<List>(field); }
  bool is_switch() const { return std::holds_alternative<Switch>(field); }

  std::string EnvironmentName() const;
  std::string_view Placeholder() const;
  // Empty if there is none.
  std::string Default() const;

  // Replaces its value. Only a list takes other than one.
  absl::Status Assign(const std::vector<std::string>& values, Settings& settings) const;
  // Its value as YAML. Empty if it has none.
  std::string ToYaml(const Settings& settings) const;
};

std::span<const Setting> SettingTable();
// Null for an unknown name.
const Setting* FindSetting(std::string_view name);

// The table as Markdown.
std::string SettingsReference();

}  // namespace qs::program
