#include "serve/resolve.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "cli/target.h"
#include "formats/json.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

// Earlier layers win.
Layer Overlay(std::initializer_list<const Layer*> layers) {
  Layer merged;
  for (const Layer* layer : layers) merged.insert(layer->begin(), layer->end());
  return merged;
}

absl::StatusOr<Settings> Apply(const Layer& layer) {
  Settings settings;
  for (const auto& [setting, given] : layer) {
    QS_RETURN_IF_ERROR(Within(given.origin, setting->Assign(given.values, settings)));
  }
  return settings;
}

absl::Status Missing(std::string_view name) {
  return Invalid("{0} is required: give --{0}, {1}, or {0} in the --config file", name,
                 FindSetting(name)->EnvironmentName());
}

absl::Status CheckListeners(const Settings& settings) {
  std::map<std::string, std::string_view> taken;
  for (const ListenerSettings& listener :
       {kMainListener, kHttpListener, kRespListener, kAttachListener, kAdminListener}) {
    const std::string& address = settings.*listener.address;
    const bool has_mode = !(settings.*listener.mode).empty();
    if (!address.starts_with("unix:") && (has_mode || !(settings.*listener.group).empty())) {
      return Invalid("{0}-{1} needs {0} to be unix:PATH", listener.name,
                     has_mode ? "mode" : "group");
    }
    if (address.empty() || address.ends_with(":0")) continue;
    if (const auto [first, added] = taken.emplace(address, listener.name); !added) {
      return Invalid("{} and {} are both {}", first->second, listener.name, address);
    }
  }
  if (!settings.attach_listen.empty() && !settings.attach_listen.starts_with("unix:")) {
    return Invalid("attach-listen must be unix:PATH");
  }
  return absl::OkStatus();
}

// What can be judged only once the databases are known.
absl::Status CheckFrontEnds(const ResolvedSettings& resolved) {
  const Settings& settings = resolved.process;
  for (const ListenerSettings& listener : {kRespListener, kAttachListener}) {
    if (resolved.is_cache && !(settings.*listener.address).empty()) {
      return Invalid("{} contradicts the role: a cache holds no keys", listener.name);
    }
  }
  if (resolved.is_cache && settings.lock_timeout > absl::ZeroDuration()) {
    return Invalid("lock-timeout contradicts the role: a cache does not wait for its directory");
  }
  for (const std::string& name : settings.resp_dbs) {
    if (!resolved.databases.contains(name)) {
      return Invalid("resp-db: this process has no database {}", Quote(name));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckProcess(const Settings& settings) {
  if (settings.listen.empty()) return Missing("listen");
  const struct {
    std::string_view name;
    bool set;
    std::string_view needs;
    const std::string& needed;
  } dependencies[] = {
      {"tls-cert", !settings.tls_cert.empty(), "tls-key", settings.tls_key},
      {"tls-key", !settings.tls_key.empty(), "tls-cert", settings.tls_cert},
      {"tls-client-ca", !settings.tls_client_ca.empty(), "tls-cert", settings.tls_cert},
      {"tls-writer", !settings.tls_writers.empty(), "tls-client-ca", settings.tls_client_ca},
      {"resp-db", !settings.resp_dbs.empty(), "resp-listen", settings.resp_listen},
      {"tls-server-name", !settings.tls_server_name.empty(), "tls-ca", settings.tls_ca},
  };
  for (const auto& [name, set, needs, needed] : dependencies) {
    if (set && needed.empty()) return Invalid("{} needs {}", name, needs);
  }
  if (!settings.tls_writers.empty() && !settings.token_file.empty()) {
    return Invalid("tls-writer contradicts token-file, which alone says who may write");
  }
  return CheckListeners(settings);
}

// Fills in what follows from other settings, and checks the rest.
absl::Status CompleteDatabase(const Layer& layer, Settings& settings) {
  if (settings.dir.empty()) return Missing("dir");
  if (FindSetting("upstream")->AppliesTo(settings.role) && settings.upstreams.empty()) {
    return Missing("upstream");
  }
  for (const auto& [setting, given] : layer) {
    if (setting->name.starts_with("etcd-") && settings.role == "root" && settings.etcd.empty()) {
      return Invalid("{} needs etcd", setting->name);
    }
  }
  if (settings.role == "cache" && settings.archive.empty()) return Missing("archive");
  if (settings.archive_retention < absl::Seconds(1)) {
    return Invalid("archive-retention must be at least 1s");
  }
  if (!settings.archive_caches.empty() && std::ranges::none_of(settings.upstreams, IsArchiveUrl)) {
    return Invalid("archive-cache needs an upstream that is an archive's URL");
  }
  const bool has_soft = layer.contains(FindSetting("cache-soft-limit"));
  const bool has_hard = layer.contains(FindSetting("cache-hard-limit"));
  uint64_t& soft = settings.cache_soft_limit_bytes;
  uint64_t& hard = settings.cache_hard_limit_bytes;
  if (has_soft && !has_hard) hard = soft * 2;
  if (has_hard && !has_soft) soft = hard / 2;
  if (soft > hard) {
    return Invalid("cache-soft-limit ({}) is above cache-hard-limit ({})", ExactSize(soft),
                   ExactSize(hard));
  }
  if (settings.access_log_sample == 0) return Invalid("access-log-sample may not be zero");
  return absl::OkStatus();
}

std::string YamlLine(const Setting& setting, const Settings& settings, const Layer& layer) {
  const std::string value = setting.ToYaml(settings);
  if (value.empty()) return "";
  const auto given = layer.find(&setting);
  return fmt::format("{}{}: {}{}\n", setting.of_process() ? "" : "    ", setting.name, value,
                     given == layer.end() ? "" : "  # " + OneLine(given->second.origin));
}

class Resolver {
 public:
  Resolver(Layer overrides, ConfigFile file)
      : overrides_(std::move(overrides)), file_(std::move(file)) {}

  absl::StatusOr<ResolvedSettings> Resolve() {
    const Layer common = Overlay({&overrides_, &file_.top});
    QS_ASSIGN_OR_RETURN(resolved_.process, Apply(common));
    QS_RETURN_IF_ERROR(CheckProcess(resolved_.process));
    for (const Setting& setting : SettingTable()) {
      if (setting.of_process() && setting.name != "db") {
        resolved_.yaml += YamlLine(setting, resolved_.process, common);
      }
    }
    resolved_.yaml += "databases:\n";

    std::vector<std::string> databases = resolved_.process.db;
    for (const std::string& database : databases) {
      if (file_.databases.empty() || file_.databases.contains(database) ||
          database.find('=') != std::string::npos) {
        continue;
      }
      return Invalid("db: the file lists no database {}; to serve a new one, write {}=ROLE",
                     Quote(database), OneLine(database));
    }
    if (databases.empty()) {
      for (const auto& [name, section] : file_.databases) databases.push_back(name);
    }
    if (databases.empty()) databases.emplace_back(kDefaultDatabase);
    for (const std::string& database : databases) {
      QS_RETURN_IF_ERROR(AddDatabase(database, /*with_others=*/databases.size() > 1));
    }

    for (const auto& [setting, given] : common) {
      if (setting->of_process() || used_.contains(setting)) continue;
      if (TunesAccessLog(*setting) && !resolved_.is_cache) return NeedsAccessLog(given);
      return WrongRole(*setting, given);
    }
    QS_RETURN_IF_ERROR(CheckFrontEnds(resolved_));
    return resolved_;
  }

 private:
  static absl::Status WrongRole(const Setting& setting, const Given& given) {
    return Invalid("{} contradicts the role: it is only for a {}", given.origin,
                   absl::StrReplaceAll(Absl(setting.roles), {{", ", " or "}}));
  }

  static bool TunesAccessLog(const Setting& setting) {
    return setting.name.starts_with("access-log-");
  }

  static absl::Status NeedsAccessLog(const Given& given) {
    return Invalid("{} needs access-log", given.origin);
  }

  // `database` is NAME or NAME=ROLE.
  absl::Status AddDatabase(const std::string& database, bool with_others) {
    const size_t equals = database.find('=');
    const std::string name = database.substr(0, equals);
    QS_RETURN_IF_ERROR(Within("db", ValidateDatabaseName(name)));
    if (resolved_.databases.contains(name)) return Invalid("db: {} is listed twice", name);
    Layer own_role;
    if (equals != std::string::npos) {
      own_role[FindSetting("role")] = {{database.substr(equals + 1)}, "db " + database};
    }
    const Layer& section = file_.databases[name];
    const Layer layer = Overlay({&own_role, &overrides_, &section, &file_.top});
    QS_ASSIGN_OR_RETURN(Settings settings, Apply(layer));
    for (const auto& [setting, given] : section) {
      if (!setting->AppliesTo(settings.role)) return WrongRole(*setting, given);
      if (TunesAccessLog(*setting) && settings.access_log.empty()) return NeedsAccessLog(given);
    }
    const Setting* dir = FindSetting("dir");
    if (overrides_.contains(dir) && section.contains(dir)) {
      // Obeying it would start an empty database beside the real one.
      return Invalid("{} contradicts the own directory of the database {} ({}); keep one",
                     overrides_.at(dir).origin, name, section.at(dir).origin);
    }
    QS_RETURN_IF_ERROR(Within("database " + name, CompleteDatabase(layer, settings)));
    resolved_.is_cache |= settings.role == "cache";
    if (resolved_.is_cache) {
      QS_RETURN_IF_ERROR(CheckSameCache(name, settings));
    } else {
      if (!section.contains(dir)) {
        QS_ASSIGN_OR_RETURN(settings.dir, DatabaseDir(settings.dir, name, with_others));
      }
      QS_RETURN_IF_ERROR(Claim("dir", settings.dir, name));
    }
    QS_RETURN_IF_ERROR(Claim("access-log", settings.access_log, name));

    resolved_.yaml += fmt::format("  {}:\n", JsonString(name));
    for (const Setting& setting : SettingTable()) {
      if (!setting.AppliesTo(settings.role)) continue;
      if (TunesAccessLog(setting) && settings.access_log.empty()) continue;
      used_.insert(&setting);
      if (setting.name.starts_with("etcd-") && settings.etcd.empty()) continue;
      resolved_.yaml += YamlLine(setting, settings, layer);
    }
    resolved_.databases[name] = std::move(settings);
    return absl::OkStatus();
  }

  absl::Status CheckSameCache(const std::string& name, const Settings& settings) const {
    if (resolved_.databases.empty()) return absl::OkStatus();
    const auto& [other_name, other] = *resolved_.databases.begin();
    for (const Setting& setting : SettingTable()) {
      if (setting.AppliesTo("cache") && setting.ToYaml(settings) != setting.ToYaml(other)) {
        return Invalid("{}: the databases {} and {} differ, but a cache is the whole process",
                       setting.name, other_name, name);
      }
    }
    return absl::OkStatus();
  }

  absl::Status Claim(std::string_view setting, const std::string& path, const std::string& name) {
    if (path.empty()) return absl::OkStatus();
    const auto [owner, added] =
        owners_.emplace((std::filesystem::absolute(path) / "").lexically_normal(), name);
    if (added) return absl::OkStatus();
    return Invalid("{}: the databases {} and {} cannot share {}", setting, owner->second, name,
                   path);
  }

  const Layer overrides_;  // From flags and their variables.
  ConfigFile file_;
  ResolvedSettings resolved_;
  std::set<const Setting*> used_;
  std::map<std::filesystem::path, std::string> owners_;
};

}  // namespace

absl::StatusOr<ResolvedSettings> ResolveSettings(const Layer& overrides,
                                                 const std::string& config_file) {
  QS_ASSIGN_OR_RETURN(std::vector<std::string> warnings, CheckEnvironment());
  ConfigFile file;
  if (!config_file.empty()) {
    QS_ASSIGN_OR_RETURN(file, ReadConfigFile(config_file));
  }
  QS_ASSIGN_OR_RETURN(ResolvedSettings resolved, Resolver(overrides, std::move(file)).Resolve());
  resolved.warnings = std::move(warnings);
  return resolved;
}

}  // namespace qs::program
