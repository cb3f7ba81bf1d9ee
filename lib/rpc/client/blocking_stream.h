// A standing stream on which the caller's own thread sends a request and receives its reply.
#pragma once

#include <grpcpp/support/sync_stream.h>

#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "lib/rpc/client/connection.h"
#include "lib/util/runtime.h"

namespace qs::internal {

// Only Cancel is thread-safe.
template <typename Request, typename Reply>
class BlockingStream : public std::enable_shared_from_this<BlockingStream<Request, Reply>> {
 public:
  using Call = grpc::ClientReaderWriter<Request, Reply>;

  BlockingStream(std::shared_ptr<Connection> connection,
                 absl::FunctionRef<std::unique_ptr<Call>(grpc::ClientContext*)> start)
      : context_(std::move(connection)) {
    context_.get()->set_initial_metadata_corked(true);  // Saves a packet before the first message.
    call_ = start(context_.get());
  }
  ~BlockingStream() { Cancel(); }

  // `send` writes the request. If a write fails, the result says why. Any error ends the stream.
  absl::StatusOr<Reply> Exchange(absl::FunctionRef<void(Call&)> send, Deadline deadline) {
    const TimerId timer = Runtime::System().RunAt(deadline, [weak = this->weak_from_this()] {
      if (const auto slow = weak.lock()) slow->Cancel();
    });
    send(*call_);
    Reply reply;
    const bool answered = call_->Read(&reply);
    const grpc::Status status = answered ? grpc::Status::OK : call_->Finish();
    Runtime::System().CancelTimer(timer);
    over_ = !answered || deadline.passed();  // In the second case, the timer may yet cancel it.
    if (answered) return reply;
    if (status.error_code() == grpc::CANCELLED && deadline.passed()) {
      return absl::DeadlineExceededError("no reply in time");
    }
    QS_RETURN_IF_ERROR(context_.Translate(status));
    return absl::UnavailableError("the server ended the call without an answer");
  }

  // After an error: whether the server gave it in answer to the request.
  bool refused() const { return context_.refused(); }
  bool usable() const { return !over_ && context_.HasCurrentToken(); }
  void Cancel() { context_.get()->TryCancel(); }

 private:
  CallContext context_;
  std::unique_ptr<Call> call_;
  bool over_ = false;
};

}  // namespace qs::internal
