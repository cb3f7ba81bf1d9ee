// Calls about the server and its nodes, rather than their data.
#include <optional>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "lib/rpc/messages.h"
#include "lib/rpc/server/methods.h"
#include "lib/rpc/server/reflection.h"

namespace qs::internal {
namespace {

using HealthReply = standard::HealthCheckResponse;

// The server as a whole, which has the empty name, is the only service whose health is known.
HealthReply::Status HealthOf(Call& call, const standard::HealthCheckRequest& request) {
  if (!request.service().empty()) return HealthReply::SERVICE_UNKNOWN;
  const bool serving = call.server().health.serving() && !call.server().shutting_down;
  return serving ? HealthReply::SERVING : HealthReply::NOT_SERVING;
}

void PutHealth(Call& call, HealthReply::Status status) {
  HealthReply reply;
  reply.set_status(status);
  call.Put(reply);
}

// Fails, and reports the refusal, unless the caller may read some database.
absl::Status AdmitToAnyDatabase(Call& call) {
  if (!call.server().authorizer.Readable(call.credentials()).empty()) return absl::OkStatus();
  QS_RETURN_IF_ERROR(call.Admit(Right::kRead));
  return absl::UnavailableError("the caller's rights have just changed");
}

Coroutine AnswerReflection(Call& call, standard::ReflectionRequest& request) {
  QS_CO_RETURN_IF_ERROR(AdmitToAnyDatabase(call));
  call.Put(Reflect(request));
  co_return absl::OkStatus();
}

}  // namespace

Coroutine ServeStats(Call& call) {
  v1::StatsRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  const auto report = [&] {
    v1::StatsReply reply;
    ToMessage(call.core()->Stats(), reply);
    call.Put(reply);
    return absl::OkStatus();
  };
  co_return co_await call.Work(report);
}

Coroutine ServeListDatabases(Call& call) {
  QS_CO_RETURN_IF_ERROR(AdmitToAnyDatabase(call));
  v1::ListDatabasesRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  v1::ListDatabasesReply reply;
  for (const std::string& name : call.server().authorizer.Readable(call.credentials())) {
    reply.add_names(name);
  }
  call.Put(reply);
  co_return absl::OkStatus();
}

Coroutine ServeHealthCheck(Call& call) {
  QS_CO_RETURN_IF_ERROR(call.Enter(Limit::kHealthChecks));
  standard::HealthCheckRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.ReadFromAnyone(request));
  const HealthReply::Status health = HealthOf(call, request);
  if (health == HealthReply::SERVICE_UNKNOWN) co_return absl::NotFoundError("service name unknown");
  PutHealth(call, health);
  co_return absl::OkStatus();
}

Coroutine ServeHealthWatch(Call& call) {
  QS_CO_RETURN_IF_ERROR(call.Enter(Limit::kHealthWatchers));
  standard::HealthCheckRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.ReadFromAnyone(request));
  call.server().health.Subscribe(&call, call.Waker());
  const absl::Cleanup unsubscribe = [&] { call.server().health.Unsubscribe(&call); };
  std::optional<HealthReply::Status> told;
  while (!call.Left()) {
    const bool last = call.server().shutting_down;
    const HealthReply::Status health = HealthOf(call, request);
    if (std::exchange(told, health) != health) PutHealth(call, health);
    QS_CO_RETURN_IF_ERROR(co_await call.Send());
    if (last) co_return absl::UnavailableError("the server is shutting down");
    QS_CO_RETURN_IF_ERROR(co_await call.Sleep());
  }
  co_return CallerLeft();
}

Coroutine ServeReflection(Call& call) {
  QS_CO_RETURN_IF_ERROR(AdmitToAnyDatabase(call));
  co_return co_await AnswerEach(call, AnswerReflection);
}

}  // namespace qs::internal
