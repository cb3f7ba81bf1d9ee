// What nodes ask of each other.
#include <algorithm>
#include <memory>
#include <optional>

#include "lib/db/fetch_results.h"
#include "lib/db/root_writer.h"
#include "lib/db/succession.h"
#include "lib/proxy/fetch_call.h"
#include "lib/replication/log_sender.h"
#include "lib/rpc/client/generation_calls.h"
#include "lib/rpc/server/memory_reads.h"
#include "lib/rpc/server/methods.h"
#include "lib/storage/verify.h"

namespace qs::internal {
namespace {

absl::StatusOr<v1::Generation> Describe(const Core& core) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core.db().Current());
  v1::Generation description = GenerationOf(*database->lineage());
  description.set_leads(core.CheckLeads().ok());
  description.set_deposed_by(core.deposed_by());
  return description;
}

absl::Status PromoteRunning(Core& core, uint64_t min_generation) {
  QS_RETURN_IF_ERROR(CheckPromotable(core));
  if (core.CheckLeads().ok() && min_generation <= core.position().generation) {
    return absl::OkStatus();
  }
  {
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core.db().Current());
    QS_RETURN_IF_ERROR(CheckComplete(database));
  }
  return core.parts().Promote(min_generation);
}

// A request with a generation but no database deposes nobody, and only asks whether the caller may
// write here. Readers ask that routinely, so a "no" is not counted as a refused call.
absl::Status AnswerWriteAccessCheck(const Call& call, uint64_t database, uint64_t generation) {
  if (database != 0 || generation == 0 || call.Permits(Right::kWrite)) return absl::OkStatus();
  return absl::PermissionDeniedError("the caller may not write here");
}

Coroutine FetchValues(Call& call, const v1::FetchRequest& request) {
  QS_CO_RETURN_IF_ERROR(call.Enter(Limit::kFetches));
  call.MeterReads(call.server().fetch_memory, ReadLimiter::Replies::kOne);
  v1::FetchReply reply;
  FetchResults relayed(call.Waker());
  bool answered = false;
  const auto finish = [&] {
    answered = true;
    for (const FetchResult& result : relayed.Take()) AddRelayedValue(result, reply);
    call.Put(reply);
    v1::FetchReply().Swap(&reply);
    return absl::OkStatus();
  };
  const auto look_up = [&]() -> absl::Status {
    QS_RETURN_IF_ERROR(call.source().Fetch(request, reply, &relayed));
    return relayed.complete() ? finish() : absl::OkStatus();
  };
  QS_CO_RETURN_IF_ERROR(co_await call.Work(look_up));
  if (answered) co_return absl::OkStatus();
  while (!relayed.complete()) {
    if (call.Left()) co_return CallerLeft();
    QS_CO_RETURN_IF_ERROR(co_await call.Sleep());
  }
  co_return co_await call.Work(finish);
}

Coroutine AnswerFetch(Call& call, v1::FetchRequest& request) {
  QS_CO_RETURN_IF_ERROR(call.Admit(Right::kRead));
  QS_CO_RETURN_IF_ERROR(AnswerWriteAccessCheck(call, request.database(), request.generation()));
  Core& core = *call.core();
  if (request.generation() != 0 && request.generation() > core.position().generation &&
      call.Permits(Right::kWrite)) {
    const auto note = [&] {
      return NoteGeneration(core, request.database(), request.generation(), call.peer());
    };
    QS_CO_RETURN_IF_ERROR(co_await call.Work(note));
  }
  std::optional<v1::FetchReply> reply;
  if (request.versions().empty()) {
    QS_CO_RETURN_IF_ERROR(call.source().Fetch(request, reply.emplace()));
  } else {
    reply = FetchFromMemory(core, request);
  }
  if (!reply) co_return co_await FetchValues(call, request);
  call.Put(*reply);
  co_return absl::OkStatus();
}

}  // namespace

Coroutine ServeFollow(Call& call) {
  using Polled = LogSender::Polled;
  v1::FollowRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  QS_CO_RETURN_IF_ERROR(call.Enter(Limit::kFollowers));
  call.EndIfStalled();  // A stalled follower must not keep a snapshot slot.
  LogSender sender(call.source(), request, call.Waker());
  Polled polled = Polled::kNothing;
  const auto poll = [&](bool may_block) -> absl::Status {
    v1::Frame frame;
    QS_ASSIGN_OR_RETURN(polled, sender.Poll(frame, may_block));
    if (polled == Polled::kFrame) call.Put(frame);
    return absl::OkStatus();
  };
  const auto poll_disk = [&] { return poll(/*may_block=*/true); };
  while (true) {
    QS_CO_RETURN_IF_ERROR(co_await call.Yield());
    QS_CO_RETURN_IF_ERROR(call.CheckWelcome());
    QS_CO_RETURN_IF_ERROR(poll(/*may_block=*/false));
    if (polled == Polled::kNeedsDisk) QS_CO_RETURN_IF_ERROR(co_await call.Work(poll_disk));
    if (polled == Polled::kFrame) QS_CO_RETURN_IF_ERROR(co_await call.Send());
    if (polled == Polled::kNothing) QS_CO_RETURN_IF_ERROR(co_await call.Sleep());
  }
}

Coroutine ServeFetch(Call& call) {
  v1::FetchRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  co_return co_await AnswerFetch(call, request);
}

Coroutine ServeFetchStream(Call& call) { return AnswerEach(call, AnswerFetch); }

Coroutine ServeExchangeGeneration(Call& call) {
  // Either right is enough to ask, but only a writer of every key may tell.
  const bool writer = call.server().authorizer.CheckWriter(call.credentials()).ok();
  QS_CO_RETURN_IF_ERROR(writer ? call.AdmitWriter().status() : call.Admit(Right::kRead));
  v1::Generation request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  const bool tells = request.database() != 0;
  if (tells) QS_CO_RETURN_IF_ERROR(call.Admit(Right::kWrite));
  QS_CO_RETURN_IF_ERROR(AnswerWriteAccessCheck(call, request.database(), request.number()));
  Core& core = *call.core();
  const auto exchange = [&]() -> absl::Status {
    if (tells) {
      QS_RETURN_IF_ERROR(NoteGeneration(core, request.database(), request.number(), call.peer()));
    }
    // The teller stops once it is answered, so the other roots on etcd must know by then.
    if (RootWriter* const root = core.parts().writer(); tells && root != nullptr) {
      QS_RETURN_IF_ERROR(Annotate(root->RecordDeposal(), "cannot depose the other roots"));
    }
    QS_ASSIGN_OR_RETURN(v1::Generation reply, Describe(core));
    if (tells && request.database() == reply.database() && request.number() > reply.number()) {
      reply.set_deposed_by(std::max(reply.deposed_by(), core.parts().ForwardGeneration(request)));
    }
    call.Put(reply);
    return absl::OkStatus();
  };
  if (!tells) co_return exchange();
  co_return co_await call.Work(exchange);
}

Coroutine ServePromote(Call& call) {
  QS_CO_RETURN_IF_ERROR(call.Admit(Right::kWrite));  // Which a token with prefixes does not pass.
  v1::PromoteRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  const auto promote = [&]() -> absl::Status {
    QS_RETURN_IF_ERROR(PromoteRunning(*call.core(), request.min_generation()));
    QS_ASSIGN_OR_RETURN(const v1::Generation reply, Describe(*call.core()));
    call.Put(reply);
    return absl::OkStatus();
  };
  co_return co_await call.Work(promote);
}

}  // namespace qs::internal
