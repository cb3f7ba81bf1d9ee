#include "qs/recovery.h"

#include <algorithm>
#include <utility>

#include "lib/api/exit.h"
#include "lib/api/open.h"
#include "lib/db/core.h"
#include "lib/db/node_access.h"
#include "lib/db/retention.h"
#include "lib/replication/last_parent.h"
#include "lib/rpc/client/failover.h"
#include "lib/rpc/client/generation_calls.h"
#include "lib/storage/generations.h"
#include "lib/storage/memory_pool.h"
#include "lib/storage/rocksdb_globals.h"
#include "lib/storage/salvage.h"
#include "lib/storage/verify.h"
#include "lib/util/process.h"
#include "lib/util/status.h"
#include "qs/replica.h"

namespace qs {
namespace {

using internal::Database;
using internal::Deadline;
using internal::Directory;
using internal::Marker;
using internal::Quote;

constexpr RetentionOptions kKeepEverything = {absl::InfiniteDuration(), absl::InfiniteDuration(),
                                              UINT64_MAX, UINT64_MAX, UINT64_MAX};

internal::EngineOptions ToolOptions(const char* remedy) {
  return {.memory = std::make_shared<internal::MemoryPool>(size_t{64} << 20), .remedy = remedy};
}

absl::Status NotFull(const std::string& dir) {
  return absl::FailedPreconditionError(
      fmt::format("{} belongs to a proxy, which lacks most values; use a replica", Quote(dir)));
}

absl::Status ProxyBackupError() {
  return absl::FailedPreconditionError("a proxy lacks most values; back up a replica or the root");
}

absl::Status NeverCaughtUp(const std::string& dir) {
  return absl::FailedPreconditionError(
      fmt::format("{} is incomplete: its node never caught up", Quote(dir)));
}

// Opens a closed root's or replica's data, after reading all of it.
absl::StatusOr<std::shared_ptr<Database>> OpenChecked(const std::string& dir, const char* remedy) {
  QS_RETURN_IF_ERROR(internal::StartRocksDbThreads());
  const absl::StatusOr<Marker> marker = Directory::ReadMarker(dir);
  QS_RETURN_IF_ERROR(internal::WithRemedy(marker.status(), remedy));
  if (marker->role == Role::kProxy) return NotFull(dir);
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Directory> directory,
                      Directory::Open(dir, marker->role, nullptr));
  if (directory->marker().data == 0 && directory->damage().ok()) return NeverCaughtUp(dir);
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database,
                      Database::Open(directory, ToolOptions(remedy), Database::Scrutiny::kAllData));
  if (!database->head().ready) return NeverCaughtUp(dir);
  return database;
}

// Fails with DataLoss if the data itself is damaged.
absl::StatusOr<RepairReport> DropDamagedColumns(const std::string& dir) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, OpenChecked(dir, ""));
  RepairReport report;
  report.dropped = database->dropped();
  QS_ASSIGN_OR_RETURN(const internal::View view, internal::View::Of(database));
  const absl::Status found = internal::VerifyFilesLogAndHistory(view, [] { return false; });
  if (found.ok()) return report;
  QS_RETURN_IF_ERROR(database->engine().health().damage(internal::Column::kData));
  if (!absl::IsDataLoss(found)) return found;
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> mended, database->Reopen(ToolOptions("")));
  QS_RETURN_IF_ERROR(mended->MakeCurrent(database.get()));
  report.dropped.insert(report.dropped.end(), mended->dropped().begin(), mended->dropped().end());
  return report;
}

bool HasUpstreams(const std::string& dir) {
  const Marker marker = Directory::ReadMarker(dir).value_or(Marker());
  return marker.role != Role::kRoot || marker.etcd != 0;
}

absl::StatusOr<uint64_t> PromoteChecked(const std::string& dir, uint64_t min_generation,
                                        const char* remedy) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, OpenChecked(dir, remedy));
  const Directory& directory = database->directory();
  const std::optional<RetentionOptions> retention = internal::RecallRetention(directory);
  if (retention && directory.marker().role == Role::kReplica) {
    internal::RememberRetention(directory, internal::RetentionOncePromoted(*retention));
  }
  QS_RETURN_IF_ERROR(internal::StartGeneration(*database, min_generation));
  return database->lineage()->generation();
}

// Fills a new replica's directory with `copy`, which is given the number of the data to write and
// returns the format of what it wrote. A copy of a deposed root keeps `deposed_by`, so that a
// promote goes above that generation.
absl::Status CreateReplicaDirectory(
    const std::string& dir, uint64_t deposed_by,
    absl::FunctionRef<absl::StatusOr<uint32_t>(Directory&, uint64_t)> copy) {
  QS_ASSIGN_OR_RETURN(const auto directory, Directory::Create(dir, Role::kReplica));
  const uint64_t number = directory->NewDataNumber();
  const absl::StatusOr<uint32_t> format = copy(*directory, number);
  if (!format.ok()) {
    directory->RemoveData(number);
    directory->Abandon();
    return format.status();
  }
  return directory->Commit(
      {.role = Role::kReplica, .data = number, .deposed_by = deposed_by, .format = *format});
}

// Gives up a copy that turned out to be bad, so that its directory can be used again.
void Discard(const std::string& dir) {
  const auto directory = Directory::Open(dir, Role::kReplica, nullptr);
  if (directory.ok()) (*directory)->Abandon();
}

absl::StatusOr<std::unique_ptr<Replica>> OpenQuietly(ReplicaOptions options) {
  options.retention = kKeepEverything;
  options.node.hot_table_bytes = 0;
  return Replica::Open(options);
}

// Waits for a new replica while data keeps arriving, and only for faults that may pass.
absl::Status AwaitCopy(Replica& replica, absl::Duration timeout) {
  constexpr absl::Duration kSlice = absl::Milliseconds(100);
  const internal::Core& core = *internal::NodeAccess::CoreOf(replica);
  Deadline deadline = Deadline::After(timeout);
  for (uint64_t most_bytes = 0;;) {
    absl::Status status = replica.WaitUntilReady(std::min(kSlice, deadline.remaining()));
    if (status.ok()) return status;
    const internal::UpstreamStatus upstream = core.topology().upstream();
    absl::Status failure(upstream.code, upstream.error);
    if (!failure.ok() && !absl::IsUnavailable(failure) && !absl::IsResourceExhausted(failure)) {
      return failure;
    }
    if (!deadline.passed()) continue;
    // A copy that starts over has not made progress.
    const uint64_t bytes = failure.ok() ? replica.Stats()->replicated_bytes : 0;
    if (bytes <= std::exchange(most_bytes, bytes)) return status;
    deadline = Deadline::After(timeout);
  }
}

// A follower starts with its first upstream, so that must be one that a client would read from.
absl::StatusOr<std::vector<std::string>> UpstreamsFor(const ClientOptions& source) {
  std::vector<std::string> upstreams = source.addresses;
  if (!source.address.empty()) upstreams.insert(upstreams.begin(), source.address);
  if (upstreams.size() < 2) return upstreams;
  QS_ASSIGN_OR_RETURN(const auto servers, internal::Failover::Open(source));
  const absl::StatusOr<std::string> best = servers->OpenStream(
      source.timeout,
      [](const auto& node) { return absl::StatusOr<std::string>(node->address()); });
  servers->Close();
  if (best.ok())
    std::rotate(upstreams.begin(), std::ranges::find(upstreams, *best), upstreams.end());
  return upstreams;
}

}  // namespace

absl::Status Node::Backup(const std::string& dir) {
  QS_RETURN_IF_ERROR(internal::CheckProcess());
  if (core_->role() == Role::kProxy) return ProxyBackupError();
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_->db().Readable());
  const auto copy = [&](Directory& directory, uint64_t number) -> absl::StatusOr<uint32_t> {
    // The files of a node that only reads do not change, and RocksDB will not copy them.
    QS_RETURN_IF_ERROR(database->engine().sync_record() == nullptr
                           ? directory.CopyData(database->directory(), number)
                           : database->engine().Checkpoint(directory.DataPath(number)));
    return database->format();
  };
  QS_RETURN_IF_ERROR(CreateReplicaDirectory(dir, core_->deposed_by(), copy));
  // The copy has the node's own tables, with any damage in them, so it is read in full.
  const absl::Status checked = OpenChecked(dir, "back up another node").status();
  if (!checked.ok()) Discard(dir);
  return checked;
}

absl::StatusOr<Role> DirectoryRole(const std::string& dir) {
  const absl::StatusOr<Marker> marker = Directory::ReadMarker(dir);
  if (marker.ok()) return marker->role;
  return internal::WithRemedy(
      marker.status(), fmt::format("a follower mends itself when it is started; for a root, {}",
                                   internal::kRootRemedy));
}

absl::StatusOr<RetentionOptions> DirectoryRetention(const std::string& dir) {
  QS_RETURN_IF_ERROR(DirectoryRole(dir).status());
  QS_ASSIGN_OR_RETURN(const std::unique_ptr<Directory> directory, Directory::Inspect(dir));
  return internal::RecallRetention(*directory).value_or(kKeepEverything);
}

absl::Status Backup(const ClientOptions& source, const std::string& dir) {
  // A source that cannot be reached, or refuses, is reported at once and leaves nothing behind.
  QS_ASSIGN_OR_RETURN(const std::unique_ptr<Client> client, Client::Connect(source));
  QS_ASSIGN_OR_RETURN(const NodeStats stats, client->Stats());
  if (stats.position.role == Role::kProxy) return ProxyBackupError();
  QS_ASSIGN_OR_RETURN(const std::vector<std::string> upstreams, UpstreamsFor(source));
  QS_ASSIGN_OR_RETURN(const auto use, internal::BeginStorageUse());
  QS_RETURN_IF_ERROR(Directory::Create(dir, Role::kReplica).status());
  QS_ASSIGN_OR_RETURN(auto replica, OpenQuietly({.dir = dir,
                                                 .upstreams = upstreams,
                                                 .security = source.security,
                                                 .database = source.database,
                                                 .discovery = source.discovery}));
  absl::Status status = AwaitCopy(*replica, source.timeout);
  replica.reset();
  if (!status.ok()) {
    Discard(dir);
    return status;
  }
  // A root that is made from the copy, say for a test, must not go and depose the source.
  QS_ASSIGN_OR_RETURN(const auto directory, Directory::Open(dir, Role::kReplica, nullptr));
  internal::ForgetParent(*directory);
  return status;
}

absl::StatusOr<uint64_t> Promote(const ClientOptions& server, uint64_t min_generation) {
  QS_ASSIGN_OR_RETURN(const auto servers, internal::Failover::Open(server));
  QS_ASSIGN_OR_RETURN(const auto nodes, servers->Candidates(Deadline::After(server.timeout)));
  if (nodes.size() != 1) {
    return absl::InvalidArgumentError(
        fmt::format("a promote takes the address of one node, not of {}", nodes.size()));
  }
  return internal::CallPromote(nodes.front()->connection(), min_generation, server.timeout);
}

absl::StatusOr<uint64_t> Promote(const std::string& dir, uint64_t min_generation) {
  QS_ASSIGN_OR_RETURN(const auto use, internal::BeginStorageUse());
  return PromoteChecked(dir, min_generation,
                        HasUpstreams(dir)
                            ? "promote a healthy node; this one mends itself once it follows that"
                            : internal::kRootRemedy);
}

absl::StatusOr<RepairReport> Repair(const std::string& dir, const RepairOptions& options) {
  QS_ASSIGN_OR_RETURN(const auto use, internal::BeginStorageUse());
  absl::StatusOr<RepairReport> mended = DropDamagedColumns(dir);
  const absl::Status damage = mended.status();
  if (!absl::IsDataLoss(damage) && !internal::IsDiskFault(damage)) return mended;
  if (HasUpstreams(dir) && !options.last_copy) {
    return absl::FailedPreconditionError(fmt::format(
        "{} is damaged, but mends itself when its node is started; repairing would make it a new "
        "root, which is right only if it is the last copy (--last-copy)",
        Quote(dir)));
  }
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Directory> directory,
                      Directory::Open(dir, DirectoryRole(dir).value_or(Role::kRoot), nullptr));
  const uint64_t min_generation =
      std::max(options.min_generation, directory->marker().deposed_by + 1);
  QS_ASSIGN_OR_RETURN(RepairReport report,
                      internal::Salvage(directory, ToolOptions(""), min_generation));
  report.cause = internal::Message(damage);
  return report;
}

absl::StatusOr<uint64_t> Restore(const std::string& backup, const std::string& dir,
                                 uint64_t min_generation) {
  QS_ASSIGN_OR_RETURN(const auto use, internal::BeginStorageUse());
  {
    QS_ASSIGN_OR_RETURN(const std::unique_ptr<Directory> source, Directory::Inspect(backup));
    if (source->marker().role == Role::kProxy) return NotFull(backup);
    if (source->marker().data == 0) return NeverCaughtUp(backup);
    const auto copy = [&](Directory& to, uint64_t number) -> absl::StatusOr<uint32_t> {
      QS_RETURN_IF_ERROR(to.CopyData(*source, number));
      return source->marker().format;
    };
    QS_RETURN_IF_ERROR(CreateReplicaDirectory(dir, source->marker().deposed_by, copy));
  }
  absl::StatusOr<uint64_t> generation = PromoteChecked(dir, min_generation, "use another backup");
  if (generation.ok()) return generation;
  Discard(dir);
  return internal::Annotate(generation.status(), "cannot restore " + Quote(backup));
}

absl::Status internal::FillNewReplica(const std::string& dir,
                                      absl::FunctionRef<absl::Status(Core&)> fill) {
  QS_RETURN_IF_ERROR(Directory::Create(dir, Role::kReplica).status());
  absl::Status filled = [&]() -> absl::Status {
    QS_ASSIGN_OR_RETURN(const std::unique_ptr<Replica> copy, OpenQuietly({dir}));
    return fill(*NodeAccess::CoreOf(*copy));
  }();
  if (!filled.ok()) Discard(dir);
  return filled;
}

}  // namespace qs
