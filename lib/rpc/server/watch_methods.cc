// Calls that wait for commits.
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "lib/db/shared_view.h"
#include "lib/db/watch.h"
#include "lib/rpc/messages.h"
#include "lib/rpc/server/methods.h"
#include "lib/rpc/watch_heartbeat.h"

namespace qs::internal {
namespace {

WatchOptions OptionsOf(const v1::WatchRequest& request) {
  WatchOptions options{.prefix = request.prefix(), .keys_only = request.keys_only()};
  if (request.has_after()) options.after = FromMessage(request.after());
  if (request.has_max_age_micros()) options.max_age = absl::Microseconds(request.max_age_micros());
  return options;
}

class ServedWatch {
 public:
  ServedWatch(Call& call, const v1::WatchRequest& request)
      : call_(call), core_(*call.core()), request_(request), options_(OptionsOf(request)) {
    if (request.has_max_age_micros()) heartbeat_at_ = Deadline::Now();
  }

  Coroutine Run() {
    // Writes outside the prefix wake no watcher, but its caller should still learn that its cursor
    // has moved, before the log that it points into expires.
    const Sweeper::Chore progress(call_.sweeper(), [this, wake = call_.Waker()] {
      if (core_.notifier().changes() != changes_seen_) wake();
    });
    const auto look = [this] { return Look(); };
    while (true) {
      const absl::Status welcome = call_.CheckWelcome();
      if (!welcome.ok()) co_return co_await End(welcome);
      changes_seen_ = core_.notifier().changes();
      QS_CO_RETURN_IF_ERROR(co_await call_.Work(look));
      QS_CO_RETURN_IF_ERROR(co_await call_.Yield());
      QS_CO_RETURN_IF_ERROR(co_await call_.Send());
      QS_CO_RETURN_IF_ERROR(co_await call_.Sleep(heartbeat_at_));
    }
  }

 private:
  // Puts the next event, if there is anything to say, and asks to be woken for the one after.
  absl::Status Look() {
    if (events_ == nullptr) events_ = OpenWatch(call_.core(), options_);
    v1::WatchEvent message;
    if (heartbeat_at_) message.set_age_micros(absl::ToInt64Microseconds(core_.freshness().age()));
    absl::StatusOr<StoredEvent> event = events_->Next(Deadline::Now());
    if (event.ok()) {
      message.set_kind(ToMessage(event->kind));
      QS_RETURN_IF_ERROR(Put(std::move(message), std::move(event->changes)));
    } else if (!absl::IsDeadlineExceeded(event.status())) {
      return event.status();
    } else if (events_->cursor() != told_ || (heartbeat_at_ && heartbeat_at_->passed())) {
      QS_RETURN_IF_ERROR(Put(std::move(message), {}));
    }
    events_->OnReady(call_.Waker());
    return absl::OkStatus();
  }

  absl::Status Put(v1::WatchEvent message, std::vector<StoredItem> changes) {
    if (events_ != nullptr) told_ = events_->cursor();
    if (told_) ToMessage(*told_, *message.mutable_cursor());
    QS_ASSIGN_OR_RETURN(grpc::ByteBuffer bytes,
                        Serialize(std::move(message), std::move(changes), request_.accept_zstd()));
    call_.Put(bytes);
    if (heartbeat_at_) heartbeat_at_ = Deadline::After(WatchHeartbeatPeriod(options_.max_age));
    return absl::OkStatus();
  }

  // Tells the caller where to resume.
  Coroutine End(const absl::Status& why) {
    QS_CO_RETURN_IF_ERROR(Put({}, {}));
    QS_CO_RETURN_IF_ERROR(co_await call_.Send());
    co_return why;
  }

  Call& call_;
  Core& core_;
  const v1::WatchRequest& request_;
  const WatchOptions options_;
  std::unique_ptr<EventSource> events_;
  std::optional<Cursor> told_ = options_.after;
  uint64_t changes_seen_ = 0;
  // Only with a max_age, whose caller must be able to tell a quiet server from a lost one.
  std::optional<Deadline> heartbeat_at_;
};

bool HasReached(const Core& core, Index index) { return core.ready() && core.index() >= index; }

// Returns OK at the deadline too.
Coroutine AwaitIndex(Call& call, Index index, Deadline deadline, bool reader) {
  Core& core = *call.core();
  const CommitNotifier::IndexSubscription subscription(core.notifier(), index, call.Waker());
  while (!HasReached(core, index) && !deadline.passed() && !core.closed()) {
    if (reader) QS_CO_RETURN_IF_ERROR(call.CheckWelcome());
    QS_CO_RETURN_IF_ERROR(co_await call.Sleep(deadline));
  }
  co_return absl::OkStatus();
}

Reached PositionOf(const Core& core) {
  const CommitNotifier::Announced at = core.notifier().position();
  return {at.generation, at.index, at.generation_id};
}

}  // namespace

Coroutine ServeWatch(Call& call) {
  v1::WatchRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  QS_CO_RETURN_IF_ERROR(call.Enter(Limit::kWatchers));
  call.MeterReads(call.server().read_memory, ReadLimiter::Replies::kStream);
  ServedWatch watch(call, request);
  co_return co_await watch.Run();
}

Coroutine ServeWaitFor(Call& call) {
  v1::WaitForRequest request;
  QS_CO_RETURN_IF_ERROR(co_await call.Read(request));
  Core& core = *call.core();
  const Deadline deadline = Deadline::After(absl::Microseconds(request.timeout_micros()));
  if (!HasReached(core, request.index()) && !deadline.passed()) {
    QS_CO_RETURN_IF_ERROR(call.Enter(Limit::kWaits));
    QS_CO_RETURN_IF_ERROR(co_await AwaitIndex(call, request.index(), deadline, /*reader=*/true));
  }
  QS_CO_RETURN_IF_ERROR(core.CheckReached(request.index()));
  v1::IndexReply reply;
  reply.set_index(core.index());
  call.Put(reply);
  co_return absl::OkStatus();
}

Coroutine AwaitReached(Call& call, Reached wanted, Reached& here) {
  here = PositionOf(*call.core());
  if (here.Below(wanted)) {
    const Deadline deadline = Deadline::After(absl::Milliseconds(200));
    QS_CO_RETURN_IF_ERROR(co_await AwaitIndex(call, wanted.index, deadline, /*reader=*/false));
    here = PositionOf(*call.core());
  }
  if (here.ClashesWith(wanted)) co_return absl::UnavailableError(DescribeClash(here.generation));
  if (!here.Below(wanted)) co_return absl::OkStatus();
  co_return absl::UnavailableError(fmt::format(
      "this node is at index {} of generation {}, behind the {} of generation {} that the client "
      "has seen",
      here.index, here.generation, wanted.index, wanted.generation));
}

std::string EncodeShown(Core& core, Reached here) {
  // A read can see a commit that has not been announced yet, which the node's index() lacks.
  const absl::StatusOr<ReadPoint> point = CurrentPoint(core);
  here.index = point.ok() ? point->index : core.index();
  return here.Encode();
}

}  // namespace qs::internal
