#include "lib/ext/etcd/refill.h"

#include "lib/replication/stream_pump.h"
#include "lib/rpc/client/grpc_link.h"
#include "lib/storage/transaction.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"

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

// Follows `peer` until this node has caught up with it, with a snapshot if the log will not do.
absl::Status CopyFromRoot(Core& core, const EtcdLog::Root& peer, const Security& security,
                          bool snapshot) {
  for (bool retried = false;; retried = true) {
    QS_ASSIGN_OR_RETURN(const std::unique_ptr<Link> link,
                        GrpcDialer(security, peer.database)(peer.address));
    v1::FollowRequest request;
    request.set_after(core.index());
    request.set_snapshot(snapshot || retried);
    link->Connect(Deadline::After(kPollPeriod));
    StreamPump pump(core, *link, request, {peer.address, kPeerSilence, kPollPeriod});
    absl::Status status = pump.RunUntil([&] { return pump.applier().caught_up(); });
    if (retried || pump.resync() == Resync::kNotNeeded) return status;
  }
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

absl::Status CopyFromPeer(Core& core, EtcdLog& etcd_log, const EtcdLog::State& state,
                          const EtcdLog::Root& self, const Security& security,
                          const absl::Status& reason, bool snapshot) {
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
    // etcd's log is trimmed up to what the roots say they hold, so a damaged one takes that back.
    if (own && damaged) QS_RETURN_IF_ERROR(etcd_log.Withdraw(root.name));
    if (root.name == self.name || root.address.empty()) continue;
    if (snapshot || root.held.index > core.index()) peers.push_back(root);
  }
  // etcd's log is not trimmed while only one root runs, so that root can rebuild from it alone.
  if (damaged && state.trimmed.index == 0) {
    absl::Status status = ReplayWholeLog(core, etcd_log, state);
    if (status.ok()) return status;
    note("etcd", status);
  }

  for (const EtcdLog::Root& peer : peers) {
    core.topology().set_upstream({.error = Message(reason) + "; copying from " + peer.address});
    absl::Status status = CopyFromRoot(core, peer, security, snapshot);
    if (status.ok()) return status;
    note(peer.address, status);
  }
  return {lasting ? absl::StatusCode::kFailedPrecondition : absl::StatusCode::kUnavailable,
          fmt::format("{}, and no other root serves a copy{}", Message(reason), failures)};
}

}  // namespace qs::internal
