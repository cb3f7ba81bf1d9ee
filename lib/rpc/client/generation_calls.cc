#include "lib/rpc/client/generation_calls.h"

#include <utility>

#include "qs/v1/replication.grpc.pb.h"

namespace qs::internal {

v1::Generation GenerationOf(const Lineage& lineage) {
  v1::Generation generation;
  generation.set_database(lineage.database);
  generation.set_number(lineage.generation());
  generation.set_id(lineage.generation_id());
  return generation;
}

void ExchangeGeneration(const std::shared_ptr<Connection>& connection, const v1::Generation& known,
                        Deadline deadline,
                        std::function<void(absl::StatusOr<v1::Generation>)> done) {
  v1::Replication::Stub stub(connection->channel());
  CallAsync(
      connection, deadline,
      [&](auto* context, auto* queue) {
        return stub.AsyncExchangeGeneration(context, known, queue);
      },
      std::move(done));
}

absl::StatusOr<v1::Generation> ExchangeGeneration(const std::shared_ptr<Connection>& connection,
                                                  const v1::Generation& known, Deadline deadline) {
  connection->Connect(deadline);
  CallContext context(connection, deadline);
  v1::Replication::Stub stub(connection->channel());
  v1::Generation reply;
  QS_RETURN_IF_ERROR(context.Translate(stub.ExchangeGeneration(context.get(), known, &reply)));
  return reply;
}

absl::StatusOr<uint64_t> CallPromote(const std::shared_ptr<Connection>& connection,
                                     uint64_t min_generation, absl::Duration timeout) {
  const absl::Status reached =
      ExchangeGeneration(connection, {}, Deadline::After(timeout)).status();
  if (absl::IsUnimplemented(reached)) {
    return absl::UnimplementedError(
        "this server is too old to be promoted while it runs; stop it and promote its directory");
  }
  QS_RETURN_IF_ERROR(reached);
  v1::PromoteRequest request;
  request.set_min_generation(min_generation);
  CallContext context(connection);
  v1::Replication::Stub stub(connection->channel());
  v1::Generation reply;
  QS_RETURN_IF_ERROR(context.Translate(stub.Promote(context.get(), request, &reply)));
  return reply.number();
}

}  // namespace qs::internal
