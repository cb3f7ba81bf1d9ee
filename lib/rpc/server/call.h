// One gRPC call, as the coroutine that serves it sees it.
#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/generic/async_generic_service.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lib/rpc/server/coroutine.h"
#include "lib/rpc/server/event_loop.h"
#include "lib/rpc/server/method_counters.h"
#include "lib/rpc/server/server_parts.h"
#include "lib/rpc/server/sweeper.h"

namespace qs::internal {

inline absl::Status CallerLeft() { return absl::CancelledError("the caller has left"); }

// A method runs on the call's event loop, and so must not block, except in what it gives to Work.
// It awaits one thing at a time, and so the call needs no lock. When the method returns OK, the
// replies that it has put and not sent go with the status.
class Call final : public std::enable_shared_from_this<Call>, private ReadLimiter::Caller {
 public:
  using Message = google::protobuf::MessageLite;

  Call(ServerParts& server, std::shared_ptr<EventLoop> loop, Sweeper& sweeper)
      : server_(server), loop_(std::move(loop)), sweeper_(sweeper) {}

  // For the dispatcher.

  // Asks gRPC for the next call. `arrived` is told whether one has come.
  void Accept(grpc::AsyncGenericService& service, EventLoop::Tag arrived);
  // Runs `method` with its blocking work in `lane`. Calls `ended` once the call may be destroyed.
  void Start(Coroutine method, Lane lane, MethodCounters& counters, Task ended);
  // Wakes the method, and cancels the call if it is idle.
  void NoteShutdown();

  // Who is calling, and what they may do.

  ServerParts& server() const { return server_; }
  Sweeper& sweeper() const { return sweeper_; }
  grpc::GenericServerContext& context() { return context_; }
  const Credentials& credentials() const { return credentials_; }
  const std::string& peer();
  // Whether the call has been cancelled or is past its deadline. Thread-safe.
  bool Left() override { return left_; }

  // These two report a refusal. Once one has passed, the call has its database.
  absl::Status Admit(Right right);
  absl::StatusOr<Grant> AdmitWriter();
  // Admit for reading, which a deposed root refuses too.
  absl::Status AdmitReader();
  bool Permits(Right right) const { return server_.authorizer.Check(credentials_, right).ok(); }
  ReplicationSource& source() const { return *source_; }
  const std::shared_ptr<Core>& core() const { return source_->core(); }

  // For calls without an end of their own: fails once the caller has left, AdmitReader would fail,
  // the node has closed or the server is shutting down. Sleep returns in each of these cases.
  absl::Status CheckWelcome();
  // The part of that which no event announces.
  bool MayGoOnReading() const;

  // Takes a place under `limit`, until the request ends.
  absl::Status Enter(Limit limit);
  // Counts and logs a write that its root had no room for, and returns the error for its caller.
  absl::Status RefuseWrite();

  // Requests.

  // Fails if the caller sends no valid message.
  Coroutine Read(Message& request);
  // The same for a caller without credentials, whose request must be small and come promptly.
  Coroutine ReadFromAnyone(Message& request);
  // Leaves `arrived` false if the caller has no more to send. A shutdown cancels an `idle` call,
  // where it would give any other the time to finish.
  Coroutine TryRead(Message& request, bool& arrived, bool idle);
  // The same on a standing stream, where each request counts as a call. It sends the replies to the
  // last request first.
  Coroutine NextRequest(Message& request, bool& arrived);
  // The encoded size of the last message that was read.
  size_t request_bytes() const { return request_bytes_; }

  // Replies.

  // Encodes a reply and queues it. Only Work may put a large one.
  void Put(const Message& reply);
  void Put(const grpc::ByteBuffer& reply);
  size_t unsent_bytes() const { return unsent_bytes_; }
  // Returns once the queued replies have left.
  Coroutine Send();
  // The same from within Work, whose thread it blocks.
  absl::Status SendAndWait();
  // For streams that hold something which others may be waiting for. A caller that takes no message
  // for half a minute loses its call.
  void EndIfStalled() { end_if_stalled_ = true; }

  // Waiting.

  // What is still in memory after Work, and so stays charged.
  enum class Keep : uint8_t { kReplies, kWhatWasRead };
  // Runs `work` on a thread of the call's pool, unless the caller has left by then.
  Coroutine Work(absl::FunctionRef<absl::Status()> work, Keep keep = Keep::kReplies);
  // From now on, `limiter` is charged for what Work reads, until the replies that it put have left.
  void MeterReads(ReadLimiter& limiter, ReadLimiter::Replies replies);
  // Whether the limiter ended the call because its caller stalled.
  bool abandoned() const { return abandoned_; }

  // Returns at the deadline, or once a waker has run since the last return. It may return
  // needlessly.
  Coroutine Sleep(std::optional<Deadline> deadline = std::nullopt);
  // Lets other calls go first. For work that one commit gives to thousands of calls at once.
  Coroutine Yield();
  // Any thread may run the result at any time, even after the server has gone. It does not block.
  Task Waker();

 private:
  Coroutine Run(Coroutine method);
  void EndPart();
  void Wake();
  absl::Status Admitted(const absl::Status& allowed);
  void BeginRequest();
  void EndRequest(absl::StatusCode code);
  void Charge(size_t bytes);
  void DropReplies();

  uint64_t BytesTaken() override;
  void Abandon() override;

  ServerParts& server_;
  const std::shared_ptr<EventLoop> loop_;
  Sweeper& sweeper_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  EventLoop::Tag on_arrival_;
  EventLoop::Tag on_done_;
  Task ended_;
  int parts_running_ = 2;  // The method, and gRPC's side of the call.
  std::atomic<bool> left_ = false;

  Lane lane_ = Lane::kReads;
  Credentials credentials_;
  std::string peer_;
  ReplicationSource* source_ = nullptr;

  MethodCounters* counters_ = nullptr;
  std::optional<Deadline> request_began_;  // None between the requests of a standing stream.
  std::optional<Limit> place_;
  size_t request_bytes_ = 0;
  size_t most_request_bytes_ = SIZE_MAX;
  bool idle_ = false;

  std::vector<grpc::ByteBuffer> unsent_;
  size_t unsent_bytes_ = 0;
  bool end_if_stalled_ = false;
  bool working_ = false;
  std::optional<ReadLimiter::Share> memory_;
  std::atomic<bool> abandoned_ = false;

  std::optional<Sweeper::Member> swept_;
  EventLoop::Tag* sleeper_ = nullptr;
  bool woken_ = false;
};

}  // namespace qs::internal
