// The commands about a database as a whole: init, status and verify.
#include <vector>

#include "absl/strings/str_join.h"
#include "cli/commands.h"
#include "formats/json.h"
#include "qs/recovery.h"
#include "util/generation.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

std::string StatusJson(const Target& target, const NodeStats& stats) {
  std::vector<std::string> replicas;
  uint64_t healthy = 0;
  for (const ReplicaHealth& replica : stats.replicas) {
    replicas.push_back(replica.address);
    healthy += replica.healthy ? 1 : 0;
  }
  JsonObject object = PositionJson(stats.position);
  object.Text("db", target.db)
      .Text("database_id", stats.database_id)
      .Text("upstream", stats.upstream)
      .Text("upstream_error", stats.upstream_error)
      .Text("storage_error", stats.storage_error)
      .Text("damage", stats.damage)
      .Text("replicas", absl::StrJoin(replicas, ","))
      .Number("replicas_healthy", healthy);
  for (const StatField& field : StatFields()) {
    const bool unknown = field.member == &NodeStats::lag_entries && stats.lag_unknown();
    object.Raw(field.name, unknown ? "null" : std::to_string(stats.*field.member));
  }
  return object.ToLine();
}

std::string StatusText(const Target& target, const NodeStats& stats) {
  std::string text;
  const auto add = [&text](std::string_view name, const auto& value) {
    text += fmt::format("{:<15}{}\n", name, OneLine(fmt::format("{}", value)));
  };
  const Position& position = stats.position;
  add("database", fmt::format("{} ({})", target.db, stats.database_id));
  add("role", RoleName(position.role));
  add("ready", position.ready ? "yes" : "no");
  add("index", position.index);
  add("generation", position.generation);
  add("generation id", Generation::Of(position).ToString());
  if (stats.deposed_by != 0) {
    add("deposed", fmt::format("by generation {}; it takes no writes", stats.deposed_by));
  }
  add("keys", stats.keys);
  add("disk", fmt::format("{} (log {}, history {})", RoundedSize(stats.disk_bytes),
                          RoundedSize(stats.log_bytes), RoundedSize(stats.history_bytes)));
  if (position.role != Role::kRoot || position.age != absl::ZeroDuration()) {  // Or on etcd.

    add("age", RoundedDuration(position.age));
    add("lag", stats.lag_unknown() ? "unknown" : Counted(stats.lag_entries, "write"));
    add("upstream", stats.upstream.empty() ? "none" : stats.upstream);
  }
  if (position.role == Role::kProxy) {
    add("cached values", RoundedSize(stats.value_bytes));
    add("reads", fmt::format("{} from memory, {} from disk, {} fetched", stats.hot_hits,
                             stats.disk_hits, stats.misses));
  } else {
    add("followers", stats.children);
  }
  if (stats.archive_index + stats.archive_lag_entries + stats.archive_failing > 0) {
    add("archive", fmt::format("at index {}{}", stats.archive_index,
                               stats.archive_failing != 0 ? ", failing: see the log" : ""));
  }
  for (const ReplicaHealth& replica : stats.replicas) {
    add(replica.relay ? "relay" : "replica",
        fmt::format("{} at index {}, {}", replica.address, replica.index,
                    replica.healthy ? RoundedDuration(replica.latency)
                                    : "set aside: " + replica.last_error));
  }
  if (!stats.upstream_error.empty()) add("upstream error", stats.upstream_error);
  if (!stats.damage.empty()) add("damage", stats.damage);
  if (!stats.storage_error.empty() && stats.storage_error != stats.damage)
    add("storage error", stats.storage_error);
  return text;
}

Outcome VerifyOne(const Target& target, const VerifyArgs& args, bool one_of_several) {
  const auto print = [&](const Target& node, const Digest& digest) {
    return Print(fmt::format("{:016x}  index {}  {}  {}{}\n", digest.hash, digest.index,
                             Counted(digest.keys, "key"), Escape(node.dir + node.server),
                             one_of_several ? "  " + target.db : ""));
  };
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  if (args.against_server.empty() && args.against_dir.empty()) {
    QS_ASSIGN_OR_RETURN(const Digest digest, database.reader->GetDigest());
    QS_RETURN_IF_ERROR(print(target, digest));
    return Exit::kSuccess;
  }
  Target other = target;
  other.server = args.against_server;
  other.dir = args.against_dir;
  // A backup of one database is its own directory, whatever name that is served under.
  if (!one_of_several && !other.dir.empty() && !HasNamedDatabases(other.dir)) {
    other.db = kDefaultDatabase;
  }
  QS_ASSIGN_OR_RETURN(const Database second, OpenToRead(other));
  QS_ASSIGN_OR_RETURN(const Comparison comparison,
                      Verify(*database.reader, *second.reader, target.timeout));
  QS_RETURN_IF_ERROR(print(target, comparison.a));
  QS_RETURN_IF_ERROR(print(other, comparison.b));
  Note(fmt::format("the two {}{}", comparison.equal() ? "agree" : "differ",
                   one_of_several ? " on " + target.db : ""));
  return comparison.equal() ? Exit::kSuccess : Exit::kAbsentOrDifferent;
}

}  // namespace

Outcome RunInit(const Target& target) {
  QS_ASSIGN_OR_RETURN(const std::string dir, DatabaseDir(target.dir, target.db));
  if (DirectoryRole(dir).ok()) {
    return absl::AlreadyExistsError(fmt::format("{} already holds a database", dir));
  }
  QS_RETURN_IF_ERROR(OpenToWrite(target).status());
  Note("created an empty database in " + dir);
  return Exit::kSuccess;
}

Outcome RunStatus(const Target& target, const StatusArgs& args) {
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(target));
  QS_ASSIGN_OR_RETURN(const NodeStats stats, database.reader->Stats());
  QS_RETURN_IF_ERROR(Print(args.json ? StatusJson(target, stats) : StatusText(target, stats)));
  return Exit::kSuccess;
}

Outcome RunVerify(const Target& target, const VerifyArgs& args) {
  const absl::StatusOr<std::vector<std::string>> names = DatabasesOf(target);
  if (absl::IsUnimplemented(names.status())) {
    Note("the server is too old to list its databases, so only default is checked");
    return VerifyOne(target, args, /*one_of_several=*/false);
  }
  QS_RETURN_IF_ERROR(names.status());
  Target one = target;
  one.db = names->front();
  if (names->size() == 1) return VerifyOne(one, args, /*one_of_several=*/false);
  Exit exit = Exit::kSuccess;
  for (const std::string& name : *names) {
    one.db = name;
    const Outcome outcome = VerifyOne(one, args, /*one_of_several=*/true);
    QS_RETURN_IF_ERROR(Within("the database " + name, outcome.status()));
    if (*outcome != Exit::kSuccess) exit = *outcome;
  }
  return exit;
}

}  // namespace qs::program
