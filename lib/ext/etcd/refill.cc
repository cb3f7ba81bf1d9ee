#include "lib/ext/etcd/refill.h"

#include "lib/replication/frame_applier.h"
#include "lib/rpc/client/grpc_link.h"
#include "lib/storage/transaction.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kPollPeriod = absl::Milliseconds(200);
constexpr absl::Duration kPeerSilence = absl::Seconds(3);

// Commits as many of the entries as one transaction takes, to a database that nobody reads yet.
absl::Status CommitSome(Database& database, ByteReader& entries, absl::Time now) {
  Transaction transaction(database, {[](uint64_t /*hash*/) { return true; }, nullptr});
  while (!entries.empty() && !transaction.full()) {
    const std::string_view encoded = entries.Bytes();
    QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
    if (!Follows(encoded, transaction.head().hash)) {
      return absl::DataLossError(fmt::format("etcd holds a damaged entry {}", entry.index));
    }
    QS_RETURN_IF_ERROR(transaction.Append(entry, encoded));
  }
  return transaction.Commit(now);
}

// Follows `peer` until it has caught up. OutOfRange if that takes a snapshot and none is asked for.
absl::Status CopyFromRoot(Core& core, const EtcdLog::Root& peer, const Security& security,
                          bool snapshot) {
  QS_ASSIGN_OR_RETURN(const std::unique_ptr<Link> link,
                      GrpcDialer(security, peer.database)(peer.address));
  v1::FollowRequest request;
  request.set_after(core.index());
  request.set_snapshot(snapshot);
  link->Connect(Deadline::After(kPollPeriod));
  FrameApplier applier(core, snapshot);
  const std::unique_ptr<FrameStream> stream = link->Follow(request);
  v1::Frame frame;
  for (Deadline silent_at = Deadline::After(kPeerSilence); !silent_at.passed();) {
    if (core.closed()) return ClosedError();
    QS_ASSIGN_OR_RETURN(const bool arrived, stream->Read(frame, Deadline::After(kPollPeriod)));
    if (!arrived) continue;
    QS_RETURN_IF_ERROR(applier.Accept(frame));
    if (frame.has_end()) {
      core.Log(LogLevel::kInfo,
               fmt::format("loaded a snapshot at index {} from {}", core.index(), peer.address));
    }
    if (applier.caught_up()) return absl::OkStatus();
    silent_at = Deadline::After(kPeerSilence);
  }
  return absl::UnavailableError("it has fallen silent");
}

// Replaces the node's data with the outcome of the log, which etcd must hold from its first entry.
absl::Status ReplayWholeLog(Core& core, EtcdLog& etcd_log, const EtcdLog::State& state) {
  QS_RETURN_IF_ERROR(core.db().CheckNotBehind(*state.lineage, state.head.index));
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core.db().NewDatabase());
  QS_RETURN_IF_ERROR(database->SetLineage(*state.lineage));
  Engine::WriteSet nothing(database->engine());
  QS_RETURN_IF_ERROR(database->Write(nothing, {.ready = true}));
  while (database->index() < state.head.index) {
    QS_ASSIGN_OR_RETURN(const std::string entries, etcd_log.ReadLog(state, database->index()));
    for (ByteReader reader(entries); !reader.empty();) {
      QS_RETURN_IF_ERROR(CommitSome(*database, reader, core.runtime().Wall()));
    }
  }
  QS_RETURN_IF_ERROR(core.db().Replace(database, /*filter=*/nullptr));
  core.Log(LogLevel::kInfo,
           fmt::format("rebuilt the data from etcd's log, up to index {}", state.head.index));
  return absl::OkStatus();
}

}  // namespace

absl::Status Refill(Core& core, EtcdLog& etcd_log, const EtcdLog::State& state,
                    const EtcdLog::Root& self, const Security& security, const absl::Status& reason,
                    bool snapshot) {
  const bool damaged = !core.db().damage().ok();
  std::string failures;
  bool lasting = false;
  const auto note = [&](const std::string& source, const absl::Status& status) {
    failures += fmt::format("; {}: {}", source, Message(status));
    lasting |= !absl::IsUnavailable(status);
  };
  std::vector<EtcdLog::Root> peers;
  for (const EtcdLog::Root& root : state.roots) {
    // A root that lost its marker had another name before.
    const bool own =
        root.name == self.name ||
        (!root.address.empty() && root.address == self.address && root.database == self.database);
    // The log must not be trimmed on the strength of a damaged copy.
    if (own && damaged) QS_RETURN_IF_ERROR(etcd_log.Withdraw(root.name));
    if (root.name == self.name || root.address.empty()) continue;
    if (snapshot || root.held.index > core.index()) peers.push_back(root);
  }
  // While only one root runs, nothing is trimmed, so it needs no other.
  if (damaged && state.trimmed.index == 0) {
    absl::Status status = ReplayWholeLog(core, etcd_log, state);
    if (status.ok()) return status;
    note("etcd", status);
  }

  for (const EtcdLog::Root& peer : peers) {
    core.topology().set_upstream({.error = Message(reason) + "; copying from " + peer.address});
    absl::Status status = CopyFromRoot(core, peer, security, snapshot);
    if (absl::IsOutOfRange(status)) {
      status = CopyFromRoot(core, peer, security, /*snapshot=*/true);
    }
    if (status.ok()) return status;
    note(peer.address, status);
  }
  return {lasting ? absl::StatusCode::kFailedPrecondition : absl::StatusCode::kUnavailable,
          fmt::format("{}, and no other root serves a copy{}", Message(reason), failures)};
}

}  // namespace qs::internal
