#include "lib/rpc/server/call.h"

#include <grpc/grpc.h>

#include <chrono>
#include <coroutine>
#include <future>
#include <utility>

#include "lib/rpc/encoding.h"
#include "lib/rpc/server/connection_limit.h"
#include "lib/rpc/server/deposed.h"
#include "lib/rpc/server/stalled_call.h"
#include "lib/util/blocking_call.h"

namespace qs::internal {
namespace {

// Awaits one call of its tag, and gives the tag's argument. Tags run on the loop's thread, so none
// can run between the start of an operation and the co_await that follows it.
class Operation {
 public:
  Operation() = default;
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;

  EventLoop::Tag* tag() { return &tag_; }

  struct Awaiter : std::suspend_always {
    void await_suspend(std::coroutine_handle<> waiting) const { operation->waiting_ = waiting; }
    bool await_resume() const { return operation->ok_; }
    Operation* operation;
  };
  Awaiter operator co_await() { return {{}, this}; }

 private:
  std::coroutine_handle<> waiting_;
  bool ok_ = false;
  EventLoop::Tag tag_ = [this](bool ok) {
    ok_ = ok;
    waiting_.resume();
  };
};

// Runs `task` on the loop at `deadline`, unless this has been destroyed by then.
class ScopedTimer {
 public:
  ScopedTimer(EventLoop& loop, Deadline deadline, Task task)
      : loop_(loop), id_(loop.RunAt(deadline, std::move(task))) {}
  ScopedTimer(const ScopedTimer&) = delete;
  ScopedTimer& operator=(const ScopedTimer&) = delete;
  ~ScopedTimer() { loop_.CancelTimer(id_); }

 private:
  EventLoop& loop_;
  const TimerId id_;
};

// Resumes the coroutine that awaits `tag`. It calls a copy, because the tag lies in that
// coroutine's frame and may be destroyed during the call.
void Complete(const EventLoop::Tag* tag) {
  const EventLoop::Tag resume = *tag;
  resume(true);
}

absl::Status NoRequest() { return absl::InvalidArgumentError("the call has no valid request"); }

// As TryCancel does, but the caller gets Unavailable with this cause.
void CancelBecause(grpc::GenericServerContext& context, const char* cause) {
  grpc_call_cancel_with_status(context.c_call(), GRPC_STATUS_UNAVAILABLE, cause, nullptr);
}

grpc::Status ToGrpc(const absl::Status& status) {
  constexpr size_t kMaxMessageBytes = 2000;  // It travels in metadata, which is limited.
  if (absl::IsCancelled(status)) return {grpc::UNAVAILABLE, "the node is closing"};
  return {static_cast<grpc::StatusCode>(status.code()),
          Message(status).substr(0, kMaxMessageBytes)};
}

}  // namespace

void Call::Accept(grpc::AsyncGenericService& service, EventLoop::Tag arrived) {
  on_arrival_ = std::move(arrived);
  on_done_ = [this](bool /*ok*/) {
    left_ = context_.IsCancelled();
    Wake();
    EndPart();
  };
  context_.AsyncNotifyWhenDone(&on_done_);
  service.RequestCall(&context_, &stream_, loop_->queue(), loop_->queue(), &on_arrival_);
}

void Call::Start(Coroutine method, Lane lane, MethodCounters& counters, Task ended) {
  lane_ = lane;
  counters_ = &counters;
  ended_ = std::move(ended);
  credentials_ = server_.authorizer.CredentialsOf(context_);
  Spawn(Run(std::move(method)), [this](const absl::Status& /*status*/) { EndPart(); });
}

Coroutine Call::Run(Coroutine method) {
  BeginRequest();
  absl::Status status = co_await std::move(method);
  // One reply can go out together with the status, but gRPC then does not say when it has left. So
  // a reply that is charged to the memory limit is sent first, and stays charged until it has gone.
  if (status.ok() && (unsent_.size() > 1 || (memory_ && memory_->holding()))) {
    status = co_await Send();
  }
  const grpc::Status answer = ToGrpc(status);
  EndRequest(absl::IsCancelled(status) && left_
                 ? status.code()
                 : static_cast<absl::StatusCode>(answer.error_code()));
  swept_.reset();
  Operation finish;
  if (status.ok() && !unsent_.empty()) {
    stream_.WriteAndFinish(unsent_.front(), grpc::WriteOptions(), answer, finish.tag());
  } else {
    stream_.Finish(answer, finish.tag());
  }
  DropReplies();
  co_await finish;
  co_return absl::OkStatus();
}

void Call::EndPart() {
  if (--parts_running_ == 0) std::exchange(ended_, nullptr)();
}

void Call::NoteShutdown() {
  if (idle_) context_.TryCancel();
  Waker()();
}

const std::string& Call::peer() {
  if (peer_.empty()) peer_ = context_.peer();
  return peer_;
}

absl::Status Call::Admitted(const absl::Status& allowed) {
  if (!allowed.ok()) {
    server_.authorizer.ReportRefusal(peer(), allowed);
    return allowed;
  }
  if (source_ != nullptr) return absl::OkStatus();
  QS_ASSIGN_OR_RETURN(source_, server_.authorizer.Find(credentials_.database));
  return absl::OkStatus();
}

absl::Status Call::Admit(Right right) {
  return Admitted(server_.authorizer.Check(credentials_, right));
}

absl::StatusOr<Grant> Call::AdmitWriter() {
  absl::StatusOr<Grant> grant = server_.authorizer.CheckWriter(credentials_);
  QS_RETURN_IF_ERROR(Admitted(grant.status()));
  return grant;
}

absl::Status Call::AdmitReader() {
  QS_RETURN_IF_ERROR(Admit(Right::kRead));
  return CheckNotDeposed(*core());
}

absl::Status Call::CheckWelcome() {
  if (server_.shutting_down) return absl::UnavailableError("the server is shutting down");
  if (left_) return CallerLeft();
  QS_RETURN_IF_ERROR(AdmitReader());
  return core()->closed() ? ClosedError() : absl::OkStatus();
}

bool Call::MayGoOnReading() const {
  return Permits(Right::kRead) && !core()->closed() && CheckNotDeposed(*core()).ok();
}

absl::Status Call::Enter(Limit limit) {
  absl::Status entered = server_.limits.Enter(limit);
  if (entered.ok()) {
    place_ = limit;
  } else {
    counters_->NoteOverLimit();
  }
  return entered;
}

absl::Status Call::RefuseWrite() {
  counters_->NoteOverLimit();
  return server_.limits.RefuseWrite();
}

void Call::BeginRequest() {
  request_began_ = Deadline::Now();
  counters_->Begin();
}

void Call::EndRequest(absl::StatusCode code) {
  if (place_) server_.limits.Leave(*place_);
  place_.reset();
  if (request_began_) counters_->End(code, Deadline::Now().time() - request_began_->time());
  request_began_.reset();
}

// A call whose request never comes would be kept for as long as its connection lasts, so the wait
// is bounded. A caller that has set a deadline gets until then instead, which lets it send a large
// request over a slow link. Standing streams may be idle on purpose, and use TryRead.
Coroutine Call::Read(Message& request) {
  constexpr absl::Duration kLongestWait = absl::Seconds(10);
  std::optional<ScopedTimer> timer;
  if (context_.deadline() == std::chrono::system_clock::time_point::max()) {
    timer.emplace(*loop_, Deadline::After(kLongestWait), [this] {
      if (request_bytes_ != 0) return;  // It has arrived, and a worker is parsing it.
      CancelBecause(context_,
                    "the server ended the call: its request did not arrive within 10 s; a call "
                    "that needs longer must set a deadline");
    });
  }
  bool arrived = false;
  QS_CO_RETURN_IF_ERROR(co_await TryRead(request, arrived, /*idle=*/false));
  co_return arrived ? absl::OkStatus() : NoRequest();
}

Coroutine Call::ReadFromAnyone(Message& request) {
  constexpr size_t kMostBytes = 1024;
  constexpr absl::Duration kLongestWait = absl::Seconds(5);
  most_request_bytes_ = kMostBytes;
  const ScopedTimer timer(*loop_, Deadline::After(kLongestWait), [this] { context_.TryCancel(); });
  co_return co_await Read(request);
}

Coroutine Call::TryRead(Message& request, bool& arrived, bool idle) {
  constexpr size_t kMostBytesToParseHere = size_t{64} << 10;
  arrived = false;
  if (idle && server_.shutting_down) co_return absl::OkStatus();
  grpc::ByteBuffer bytes;
  Operation read;
  stream_.Read(&bytes, read.tag());
  idle_ = idle;
  arrived = co_await read;
  idle_ = false;
  if (!arrived) co_return absl::OkStatus();
  if (!request_began_) BeginRequest();
  request_bytes_ = bytes.Length();
  if (request_bytes_ > most_request_bytes_) {
    co_return absl::InvalidArgumentError(fmt::format("the request has {} bytes; the limit is {}",
                                                     request_bytes_, most_request_bytes_));
  }
  const auto parse = [&] { return Parse(bytes, request) ? absl::OkStatus() : NoRequest(); };
  if (request_bytes_ <= kMostBytesToParseHere) co_return parse();
  co_return co_await Work(parse);
}

Coroutine Call::NextRequest(Message& request, bool& arrived) {
  QS_CO_RETURN_IF_ERROR(co_await Send());
  EndRequest(absl::StatusCode::kOk);
  co_return co_await TryRead(request, arrived, /*idle=*/true);
}

void Call::Put(const Message& reply) {
  const size_t bytes = reply.ByteSizeLong();
  Charge(bytes);
  unsent_.push_back(Encode(reply, bytes));
}

void Call::Put(const grpc::ByteBuffer& reply) {
  Charge(reply.Length());
  unsent_.push_back(reply);
}

void Call::Charge(size_t bytes) {
  unsent_bytes_ += bytes;
  if (working_ && memory_) memory_->Cover(unsent_bytes_);
}

void Call::DropReplies() {
  unsent_.clear();
  unsent_bytes_ = 0;
  if (memory_) memory_->Release();
}

Coroutine Call::Send() {
  constexpr absl::Duration kLongestStall = absl::Seconds(30);
  if (memory_) memory_->BeginSending();
  bool sent = !left_;  // The caller may have given up while the read waited for its turn.
  for (size_t i = 0; sent && i < unsent_.size(); ++i) {
    std::optional<ScopedTimer> timer;
    if (end_if_stalled_)
      timer.emplace(*loop_, Deadline::After(kLongestStall), [this] { context_.TryCancel(); });
    Operation write;
    stream_.Write(unsent_[i], write.tag());
    unsent_[i].Clear();
    sent = co_await write;
  }
  const size_t bytes = unsent_bytes_;
  DropReplies();
  if (abandoned_) {
    core()->Log(LogLevel::kWarning,
                fmt::format("ended a call of {}, which was not taking a reply of {} bytes while "
                            "other reads waited for the memory",
                            peer(), bytes));
  }
  if (!sent) left_ = true;
  co_return sent ? absl::OkStatus() : CallerLeft();
}

absl::Status Call::SendAndWait() {
  const auto sent = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> status = sent->get_future();
  loop_->Post([this, sent] {
    Spawn(Send(), [sent](absl::Status outcome) { sent->set_value(std::move(outcome)); });
  });
  const ScopedBlockingCall blocking;
  return status.get();
}

Coroutine Call::Work(absl::FunctionRef<absl::Status()> work, Keep keep) {
  absl::Status status;
  Operation worked;
  Task task = [this, work, keep, &status, tag = worked.tag()] {
    working_ = true;
    {
      std::optional<ReadLimiter::Claim> claim;
      if (memory_) claim.emplace(*memory_);
      status = left_ ? CallerLeft() : work();
    }
    if (!status.ok() || (unsent_.empty() && keep == Keep::kReplies)) DropReplies();
    working_ = false;
    loop_->Post([tag] { Complete(tag); });
  };
  // Every thread of the call's own pool may be waiting for the memory that it holds.
  const Lane lane = memory_ && memory_->holding() ? Lane::kFinishing : lane_;
  QS_CO_RETURN_IF_ERROR(server_.pool(lane).Submit(peer(), std::move(task)));
  co_await worked;
  co_return status;
}

void Call::MeterReads(ReadLimiter& limiter, ReadLimiter::Replies replies) {
  ReadLimiter::Caller* const caller = this;
  if (!memory_) memory_.emplace(limiter, caller, replies);
}

Coroutine Call::Sleep(std::optional<Deadline> deadline) {
  if (!swept_ && source_ != nullptr) swept_.emplace(sweeper_, *this);
  if (!woken_) {
    std::optional<ScopedTimer> timer;
    if (deadline) timer.emplace(*loop_, *deadline, [this] { Wake(); });
    Operation sleep;
    sleeper_ = sleep.tag();
    co_await sleep;
  }
  woken_ = false;
  co_return absl::OkStatus();
}

Coroutine Call::Yield() {
  Operation turn;
  loop_->Defer([tag = turn.tag()] { Complete(tag); });
  co_await turn;
  co_return absl::OkStatus();
}

Task Call::Waker() {
  return [loop = loop_, weak = weak_from_this()] {
    loop->Post([weak] {
      if (const std::shared_ptr<Call> call = weak.lock()) call->Wake();
    });
  };
}

void Call::Wake() {
  woken_ = true;
  if (sleeper_ != nullptr) Complete(std::exchange(sleeper_, nullptr));
}

// gRPC shows nothing of a write in progress, so this counts for the whole connection.
uint64_t Call::BytesTaken() { return ConnectionLimit::BytesTakenBy(peer_); }

void Call::Abandon() {
  abandoned_ = true;
  CancelBecause(context_, kStalledCall);
}

}  // namespace qs::internal
