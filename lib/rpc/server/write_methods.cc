// Calls that write. They hand their batch to the root's group commit, and wait without a thread.
#include <atomic>
#include <memory>
#include <utility>

#include "lib/db/batch.h"
#include "lib/db/root_writer.h"
#include "lib/rpc/messages.h"
#include "lib/rpc/server/methods.h"

namespace qs::internal {
namespace {

// Compressing and sorting more than this would hold up the event loop.
constexpr size_t kMostBytesToPrepareHere = size_t{16} << 10;

RequestId RequestIdOf(const v1::Ticket& ticket) { return {ticket.nonce(), ticket.after()}; }

Coroutine RunHereIfSmall(Call& call, size_t bytes, absl::FunctionRef<absl::Status()> work) {
  if (bytes <= kMostBytesToPrepareHere) co_return work();
  co_return co_await call.Work(work);
}

// The outcome of one write, which may come after its call has ended.
class Outcome {
 public:
  explicit Outcome(Call& call) : call_(call) {}
  Outcome(const Outcome&) = delete;
  Outcome& operator=(const Outcome&) = delete;
  ~Outcome() { state_->awaited = false; }

  RootWriter::Awaited Awaited() const {
    return [state = state_] { return state->awaited.load(); };
  }

  RootWriter::Done Receiver() const {
    return [state = state_, wake = call_.Waker()](absl::StatusOr<Index> index) {
      state->index = std::move(index);
      state->known = true;
      wake();
    };
  }

  // Waits for it, and puts the reply.
  Coroutine Answer() {
    while (!state_->known) {
      if (call_.Left()) co_return CallerLeft();
      QS_CO_RETURN_IF_ERROR(co_await call_.Sleep());
    }
    QS_CO_RETURN_IF_ERROR(state_->index.status());
    v1::IndexReply reply;
    reply.set_index(*state_->index);
    call_.Put(reply);
    co_return absl::OkStatus();
  }

 private:
  struct State {
    absl::StatusOr<Index> index;
    std::atomic<bool> known = false;
    std::atomic<bool> awaited = true;
  };

  Call& call_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

// `request` is the batch's first message.
Coroutine CommitBatch(Call& call, RootWriter& root, v1::WriteRequest& request) {
  PreparedBatch batch = root.NewBatch();
  RequestId ticket;
  bool more = true;
  const auto add = [&] {
    if (request.has_ticket()) ticket = RequestIdOf(request.ticket());
    more = request.more();
    absl::Status added = FromMessage(request, batch);
    v1::WriteRequest().Swap(&request);  // Clearing it would keep its memory.
    return added;
  };
  while (true) {
    QS_CO_RETURN_IF_ERROR(co_await RunHereIfSmall(call, call.request_bytes(), add));
    if (!more) break;
    bool arrived = false;
    QS_CO_RETURN_IF_ERROR(co_await call.TryRead(request, arrived, /*idle=*/false));
    if (!arrived) {
      co_return absl::InvalidArgumentError("the batch was cut short; nothing was written");
    }
  }

  Outcome outcome(call);
  bool queued = false;
  const auto submit = [&]() -> absl::Status {
    // The caller may have taken its time, and lost the right meanwhile.
    QS_ASSIGN_OR_RETURN(const Grant grant, call.AdmitWriter());
    QS_RETURN_IF_ERROR(batch.Authorize(grant));
    queued = root.WriteAsync(std::move(batch), ticket, outcome.Receiver(), outcome.Awaited());
    return absl::OkStatus();
  };
  QS_CO_RETURN_IF_ERROR(co_await RunHereIfSmall(call, batch.size_bytes(), submit));
  if (!queued) co_return call.RefuseWrite();
  co_return co_await outcome.Answer();
}

}  // namespace

Coroutine ServeCommit(Call& call) {
  QS_CO_ASSIGN_OR_RETURN(RootWriter* const root, RootWriter::Of(*call.core()));
  v1::WriteRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  if (request.more()) {
    co_return absl::InvalidArgumentError(
        "Commit takes a batch in one message; send a larger one to CommitStream");
  }
  co_return co_await CommitBatch(call, *root, request);
}

Coroutine ServeCommitStream(Call& call) {
  QS_CO_ASSIGN_OR_RETURN(RootWriter* const root, RootWriter::Of(*call.core()));
  v1::WriteRequest request;
  bool arrived = false;
  QS_CO_RETURN_IF_ERROR(co_await call.TryRead(request, arrived, /*idle=*/false));
  while (arrived) {
    QS_CO_RETURN_IF_ERROR(co_await CommitBatch(call, *root, request));
    QS_CO_RETURN_IF_ERROR(co_await call.NextRequest(request, arrived));
  }
  co_return absl::OkStatus();
}

Coroutine ServeRevert(Call& call) {
  QS_CO_ASSIGN_OR_RETURN(RootWriter* const root, RootWriter::Of(*call.core()));
  v1::RevertRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  QS_CO_ASSIGN_OR_RETURN(const Grant grant, call.AdmitWriter());
  // The queue of reverts is bounded only by their number.
  QS_CO_RETURN_IF_ERROR(ValidateNote("message", request.message()));
  Outcome outcome(call);
  const bool queued = root->RevertAsync(
      request.first(), request.last(), RequestIdOf(request.ticket()),
      {.message = request.message(), .author = grant.name, .allowed_prefixes = grant.prefixes},
      outcome.Receiver(), outcome.Awaited());
  if (!queued) co_return call.RefuseWrite();
  co_return co_await outcome.Answer();
}

Coroutine ServeGetTicket(Call& call) {
  QS_CO_ASSIGN_OR_RETURN(RootWriter* const root, RootWriter::Of(*call.core()));
  v1::TicketRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  const auto issue = [&]() -> absl::Status {
    QS_ASSIGN_OR_RETURN(const RequestId ticket, root->NewRequestId());
    v1::Ticket reply;
    reply.set_nonce(ticket.nonce);
    reply.set_after(ticket.after);
    call.Put(reply);
    return absl::OkStatus();
  };
  if (call.core()->sole_root()) co_return issue();
  co_return co_await call.Work(issue);
}

}  // namespace qs::internal
