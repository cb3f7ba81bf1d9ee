// The calling side of gRPC: one channel, its credentials, and calls that can be cancelled.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/async_unary_call.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "lib/rpc/server/token_file.h"
#include "lib/rpc/standing_stream.h"
#include "lib/util/mutex.h"
#include "lib/util/status.h"
#include "qs/security.h"

namespace qs::internal {

// Call before using gRPC. It changes two settings of the whole process, so that gRPC neither
// prints nor aborts in it. Fails if there are too few threads for gRPC, and may then be tried
// again.
absl::Status StartGrpc();

gpr_timespec ToGrpc(Deadline deadline);
// Waits for the operations that have been started on the queue. No more may follow.
void ShutDownAndDrain(grpc::CompletionQueue& queue);

// Thread-safe.
class Connection {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::string& address,
                                                          const Security& security,
                                                          const std::string& database);

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

  // After a failure gRPC waits before it tries again, and fails calls meanwhile. This has it try
  // now, unless it just has, and returns whether it did.
  bool HurryReconnect();
  // Waits for a connection, or for an attempt to fail.
  void Connect(Deadline deadline);

  // Cancels every call, in progress or to come.
  void Close();
  bool closed() const { return closed_; }

 private:
  friend class CallContext;

  std::optional<std::string> token() const { return tokens_ ? tokens_->first() : std::nullopt; }

  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<TokenFile> tokens_;
  std::string database_;
  std::atomic<bool> closed_ = false;
  Mutex mu_;
  std::set<grpc::ClientContext*> calls_ ABSL_GUARDED_BY(mu_);
  Deadline hurry_at_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
};

// One call's credentials and deadline. Closing the connection cancels the call.
class CallContext {
 public:
  explicit CallContext(std::shared_ptr<Connection> connection,
                       std::optional<Deadline> deadline = std::nullopt);
  ~CallContext();

  grpc::ClientContext* get() { return &context_; }
  absl::Status Translate(const grpc::Status& status) const;
  // False once the token file names another than the one with which the call began.
  bool HasCurrentToken() const { return token_ == connection_->token(); }
  // For a standing stream that has ended: whether its status answers the last request.
  bool refused() const { return context_.GetServerTrailingMetadata().count(kRefusedKey) > 0; }

 private:
  const std::shared_ptr<Connection> connection_;
  const std::optional<std::string> token_;
  grpc::ClientContext context_;
};

// The queue on which asynchronous calls complete. One thread serves it for the whole process; its
// tags are heap-allocated Completions, which it runs and deletes.
using Completion = std::function<void(bool ok)>;
grpc::CompletionQueue& SharedQueue();

// Starts a unary call with `start(context, queue)`. Calls `done`, which must not block, on the
// shared queue's thread. Returns a function that cancels the call.
template <typename Reply, typename Start>
std::function<void()> CallAsync(std::shared_ptr<Connection> connection, Deadline deadline,
                                Start start, std::function<void(absl::StatusOr<Reply>)> done) {
  struct State {
    State(std::shared_ptr<Connection> connection, Deadline deadline)
        : context(std::move(connection), deadline) {}
    CallContext context;
    std::unique_ptr<grpc::ClientAsyncResponseReader<Reply>> reader;
    Reply reply;
    grpc::Status status;
  };
  connection->HurryReconnect();
  const auto state = std::make_shared<State>(std::move(connection), deadline);
  state->reader = start(state->context.get(), &SharedQueue());
  state->reader->Finish(&state->reply, &state->status,
                        new Completion([state, done = std::move(done)](bool /*ok*/) {
                          if (state->status.ok()) return done(std::move(state->reply));
                          done(state->context.Translate(state->status));
                        }));
  return [weak = std::weak_ptr(state)] {
    if (const auto pending = weak.lock()) pending->context.get()->TryCancel();
  };
}

// A stream of replies that can be read with a deadline. Destroying it cancels the call.
template <typename Reply, typename Reader = grpc::ClientAsyncReader<Reply>>
class ReplyStream {
 public:
  enum class Outcome : uint8_t { kReply, kTimeout, kEnd };

  // Starts the call with `start(context, queue, tag)`.
  template <typename Start>
  ReplyStream(std::shared_ptr<Connection> connection, Start start)
      : context_(std::move(connection)), reader_(start(context_.get(), &queue_, this)) {}

  ~ReplyStream() {
    context_.get()->TryCancel();
    while (step_ != Step::kOver) Read(buffer_, Deadline::Never()).IgnoreError();
    ShutDownAndDrain(queue_);
  }

  absl::StatusOr<Outcome> Read(Reply& reply, Deadline deadline) {
    while (step_ != Step::kOver) {
      // The next reply is asked for only here, not when the last one arrived: asking sends the peer
      // a message, which would have delayed the use of that last reply.
      if (step_ == Step::kIdle) {
        step_ = Step::kReading;
        reader_->Read(&buffer_, this);
      }
      void* tag = nullptr;
      bool ok = false;
      if (queue_.AsyncNext(&tag, &ok, ToGrpc(deadline)) != grpc::CompletionQueue::GOT_EVENT) {
        return Outcome::kTimeout;
      }
      if (step_ == Step::kFinishing) {
        step_ = Step::kOver;
      } else if (!ok) {
        step_ = Step::kFinishing;
        reader_->Finish(&status_, this);
      } else if (std::exchange(step_, Step::kIdle) == Step::kReading) {
        reply.Swap(&buffer_);
        return Outcome::kReply;
      }
    }
    QS_RETURN_IF_ERROR(context_.Translate(status_));
    return Outcome::kEnd;
  }

 private:
  // The one operation that is outstanding, if any.
  enum class Step : uint8_t { kStarting, kIdle, kReading, kFinishing, kOver };

  grpc::CompletionQueue queue_;
  CallContext context_;
  const std::unique_ptr<Reader> reader_;
  Step step_ = Step::kStarting;
  Reply buffer_;
  grpc::Status status_;
};

}  // namespace qs::internal
