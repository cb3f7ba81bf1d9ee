#include "lib/rpc/server/methods.h"

#include <optional>

namespace qs::internal {
namespace {

using Gate = Method::Gate;

constexpr Method kMethods[] = {
    {"/qs.v1.Data/Get", Gate::kRead, Lane::kReads, ServeGet},
    {"/qs.v1.Data/GetStream", Gate::kRead, Lane::kReads, ServeGetStream},
    {"/qs.v1.Data/MultiGet", Gate::kRead, Lane::kReads, ServeMultiGet},
    {"/qs.v1.Data/GetFirst", Gate::kRead, Lane::kReads, ServeGetFirst},
    {"/qs.v1.Data/Scan", Gate::kRead, Lane::kReads, ServeScan},
    {"/qs.v1.Data/OpenScanner", Gate::kRead, Lane::kReads, ServeOpenScanner},
    {"/qs.v1.Data/OpenSnapshot", Gate::kRead, Lane::kReads, ServeOpenSnapshot},
    {"/qs.v1.Data/Watch", Gate::kRead, Lane::kWatches, ServeWatch},
    {"/qs.v1.Data/WaitFor", Gate::kRead, Lane::kReads, ServeWaitFor},
    {"/qs.v1.Data/Stats", Gate::kStatus, Lane::kStatus, ServeStats},
    {"/qs.v1.Data/History", Gate::kRead, Lane::kReads, ServeHistory},
    {"/qs.v1.Data/Diff", Gate::kRead, Lane::kBulk, ServeDiff},
    {"/qs.v1.Data/ListWrites", Gate::kRead, Lane::kBulk, ServeListWrites},
    {"/qs.v1.Data/Digest", Gate::kRead, Lane::kBulk, ServeDigest},
    {"/qs.v1.Data/ListDatabases", Gate::kNone, Lane::kStatus, ServeListDatabases},
    {"/qs.v1.Data/Write", Gate::kWrite, Lane::kWrites, ServeCommitStream},
    {"/qs.v1.Data/CommitStream", Gate::kWrite, Lane::kWrites, ServeCommitStream},
    {"/qs.v1.Data/Commit", Gate::kWrite, Lane::kWrites, ServeCommit},
    {"/qs.v1.Data/Revert", Gate::kWrite, Lane::kWrites, ServeRevert},
    {"/qs.v1.Data/GetTicket", Gate::kWrite, Lane::kWrites, ServeGetTicket},
    {"/qs.v1.Replication/Follow", Gate::kRead, Lane::kReplication, ServeFollow},
    {"/qs.v1.Replication/Fetch", Gate::kStatus, Lane::kReplication, ServeFetch},
    {"/qs.v1.Replication/FetchStream", Gate::kStatus, Lane::kReplication, ServeFetchStream},
    {"/qs.v1.Replication/ExchangeGeneration", Gate::kNone, Lane::kWrites, ServeExchangeGeneration},
    {"/qs.v1.Replication/Promote", Gate::kNone, Lane::kWrites, ServePromote},
    {"/grpc.health.v1.Health/Check", Gate::kNone, Lane::kStatus, ServeHealthCheck},
    {"/grpc.health.v1.Health/Watch", Gate::kNone, Lane::kStatus, ServeHealthWatch},
    {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Gate::kNone, Lane::kBulk,
     ServeReflection},
    {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Gate::kNone, Lane::kBulk,
     ServeReflection},
};

absl::Status Pass(Call& call, Gate gate) {
  if (gate == Gate::kWrite) return call.AdmitWriter().status();
  return gate == Gate::kRead ? call.AdmitReader() : call.Admit(Right::kRead);
}

}  // namespace

std::span<const Method> Methods() { return kMethods; }

Coroutine Serve(Call& call, const Method& method) {
  if (method.gate == Gate::kNone) co_return co_await method.run(call);
  QS_CO_RETURN_IF_ERROR(Pass(call, method.gate));
  const std::optional<Reached> wanted = Reached::Find(call.context().client_metadata());
  if (!wanted) co_return co_await method.run(call);

  Reached here;
  QS_CO_RETURN_IF_ERROR(co_await AwaitReached(call, *wanted, here));
  absl::Status status = co_await method.run(call);
  Core& core = *call.core();
  if (core.ready()) call.context().AddTrailingMetadata(Reached::kKey, EncodeShown(core, here));
  co_return status;
}

}  // namespace qs::internal
