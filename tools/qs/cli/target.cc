#include "cli/target.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <set>
#include <system_error>
#include <type_traits>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "qs/proxy.h"
#include "qs/recovery.h"
#include "qs/replica.h"
#include "qs/store.h"
#include "util/folder.h"
#include "util/status.h"

namespace qs::program {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMarkerFile = "QS";

template <typename T>
absl::StatusOr<Database> AsDatabase(absl::StatusOr<std::unique_ptr<T>> opened) {
  QS_RETURN_IF_ERROR(opened.status());
  Database database;
  if constexpr (std::is_base_of_v<Writer, T>) database.writer = opened->get();
  if constexpr (std::is_base_of_v<Node, T>) database.node = opened->get();
  database.reader = *std::move(opened);
  return database;
}

bool HoldsOnlyNamedDatabases(const std::string& dir) {
  return std::ranges::all_of(NamesIn(dir).value_or(std::vector<std::string>()),
                             [](const std::string& name) { return name == kNamedFolder; });
}

absl::StatusOr<Database> OpenAnyRole(const Target& target, bool read_only) {
  if (!target.server.empty()) return AsDatabase(Client::Connect(target.client_options()));
  QS_ASSIGN_OR_RETURN(const std::string dir, DatabaseDir(target.dir, target.db));
  QS_ASSIGN_OR_RETURN(const Role role, DirectoryRole(dir));
  NodeOptions node = CommandNodeOptions();
  node.read_only = read_only;
  // The directory's owner may keep more than the defaults do, and a look at it must drop nothing.
  constexpr uint64_t kNoLimit = uint64_t{1} << 60;
  if (role == Role::kProxy) {
    const CacheOptions cache = {
        .soft_limit_bytes = kNoLimit, .hard_limit_bytes = kNoLimit, .min_free_disk_bytes = 0};
    return AsDatabase(Proxy::Open({.dir = dir, .cache = cache, .node = node}));
  }
  const RetentionOptions retention = {.history = absl::InfiniteDuration(),
                                      .log_age = absl::InfiniteDuration(),
                                      .log_bytes = kNoLimit,
                                      .history_bytes = kNoLimit};
  if (role == Role::kReplica) {
    return AsDatabase(Replica::Open({.dir = dir, .retention = retention, .node = node}));
  }
  absl::StatusOr<Database> root =
      AsDatabase(Store::Open({.dir = dir, .retention = retention, .node = node}));
  if (!absl::IsFailedPrecondition(root.status())) return root;
  // A root on etcd opens without etcd only as a replica, which cannot write.
  absl::StatusOr<Database> copy =
      AsDatabase(Replica::Open({.dir = dir, .retention = retention, .node = node}));
  return copy.ok() ? std::move(copy) : std::move(root);
}

// The name under which the user logged in, which sudo does not change. A process with no login,
// such as a service, has the name of its account.
std::string LoginName() {
  std::array<char, 4096> buffer = {};
  if (getlogin_r(buffer.data(), buffer.size()) == 0 && buffer[0] != '\0') return buffer.data();
  passwd account = {};
  passwd* found = nullptr;
  getpwuid_r(getuid(), &account, buffer.data(), buffer.size(), &found);
  return found != nullptr ? found->pw_name : fmt::format("uid {}", getuid());
}

bool HasDataOfFirstFormat(const Target& target, const Database& database) {
  std::ifstream marker(fs::path(DatabaseDir(target.dir, target.db).value_or("")) / kMarkerFile);
  std::string line;
  if (!std::getline(marker, line) || line != "format 1") return false;
  const absl::StatusOr<NodeStats> stats = database.reader->Stats();
  return !stats.ok() || stats->position.index > 0;
}

}  // namespace

std::string Target::Author(const Database& database, bool expires) const {
  if (!server.empty()) return "";
  const bool needs_newer_format = expires || !message.empty();
  return needs_newer_format || !HasDataOfFirstFormat(*this, database) ? LoginName() : "";
}

Batch Target::NewBatch(const Database& database) const {
  return Batch().SetAuthor(Author(database)).SetMessage(message);
}

// No name has a '+', so "a" and "a/b" get directories side by side.
std::string FolderOf(std::string name) {
  std::ranges::replace(name, '/', '+');
  return name;
}

absl::StatusOr<std::string> DatabaseDir(const std::string& dir, const std::string& name,
                                        bool with_others) {
  QS_RETURN_IF_ERROR(ValidateDatabaseName(name));
  const fs::path named = fs::path(dir) / kNamedFolder;
  std::error_code ignored;
  if (name == kDefaultDatabase && !fs::exists(named / name, ignored)) {
    // Once named databases have claimed `dir`, the library would refuse it as not empty.
    const bool shared = with_others || HasNamedDatabases(dir);
    if (!shared || !HoldsOnlyNamedDatabases(dir)) return dir;
  }
  return (named / FolderOf(name)).string();
}

bool HasNamedDatabases(const std::string& dir) {
  std::error_code ignored;
  return fs::exists(fs::path(dir) / kNamedFolder, ignored);
}

absl::StatusOr<std::vector<std::string>> DatabasesIn(const std::string& dir) {
  std::set<std::string> names;
  QS_ASSIGN_OR_RETURN(const std::vector<std::string> top, NamesIn(dir));
  // Other files, such as an access log, may lie beside the named databases.
  for (const std::string& name : top) {
    if (name == kMarkerFile || name.starts_with("data.")) names.emplace(kDefaultDatabase);
  }
  const fs::path named = fs::path(dir) / kNamedFolder;
  QS_ASSIGN_OR_RETURN(std::vector<std::string> folders, NamesIn(named));
  for (std::string& folder : folders) {
    std::error_code ignored;
    if (fs::is_regular_file(named / folder, ignored)) continue;
    std::ranges::replace(folder, '+', '/');
    names.insert(folder);
  }
  return std::vector(names.begin(), names.end());
}

std::string FlagsForDatabase(const std::string& own_dir, const std::string& name) {
  const std::string below = fmt::format("/{}/{}", kNamedFolder, FolderOf(name));
  if (own_dir == below || !own_dir.ends_with(below)) return "--dir " + own_dir;
  return fmt::format("--dir {} --db {}", own_dir.substr(0, own_dir.size() - below.size()), name);
}

NodeOptions CommandNodeOptions() {
  static const MemoryBudget kBudget(size_t{128} << 20);
  return {.hot_table_bytes = 0, .memory = kBudget};
}

std::vector<std::string> SplitAddresses(const std::string& list) {
  std::vector<std::string> addresses;
  for (const absl::string_view item : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    addresses.emplace_back(absl::StripAsciiWhitespace(item));
  }
  return addresses;
}

absl::StatusOr<std::vector<std::string>> DatabasesOf(const Target& target) {
  if (target.db_given) return std::vector{target.db};
  if (!target.server.empty()) return ListDatabases(target.client_options());
  QS_ASSIGN_OR_RETURN(std::vector<std::string> names, DatabasesIn(target.dir));
  // Asking for the default one gives the error that fits the directory.
  if (names.empty()) names.emplace_back(kDefaultDatabase);
  return names;
}

absl::StatusOr<Database> OpenToRead(const Target& target) {
  return OpenAnyRole(target, /*read_only=*/true);
}

absl::StatusOr<Database> OpenExisting(const Target& target) {
  return OpenAnyRole(target, /*read_only=*/false);
}

absl::Status CheckExists(const Target& target) {
  if (!target.server.empty()) return absl::OkStatus();
  QS_ASSIGN_OR_RETURN(const std::string dir, DatabaseDir(target.dir, target.db));
  return DirectoryRole(dir).status();
}

absl::StatusOr<Database> OpenToWrite(const Target& target) {
  if (!target.server.empty()) return AsDatabase(Client::Connect(target.client_options()));
  QS_ASSIGN_OR_RETURN(const std::string dir, DatabaseDir(target.dir, target.db));
  absl::StatusOr<RetentionOptions> retention = DirectoryRetention(dir);
  if (absl::IsNotFound(retention.status())) retention = StoreOptions().retention;
  QS_RETURN_IF_ERROR(retention.status());
  return AsDatabase(
      Store::Open({.dir = dir, .retention = *retention, .node = CommandNodeOptions()}));
}

}  // namespace qs::program
