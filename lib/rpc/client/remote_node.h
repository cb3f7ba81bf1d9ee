// One of a Client's servers, which it shares with its scanners, snapshots and watchers.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "lib/db/stored.h"
#include "lib/rpc/client/connection.h"
#include "lib/rpc/client/write_streams.h"
#include "lib/rpc/reached.h"
#include "qs/v1/data.grpc.pb.h"

namespace qs::internal {

// The server was at one of its limits, and the call has had no effect.
bool IsServerFull(const absl::Status& status);
// The read failed for a reason that lies with this server, so another may answer it.
bool IsServerFault(const absl::Status& status);

// The newest position that a Client has seen on any of its servers. Thread-safe.
class Progress {
 public:
  Reached get() const {
    MutexLock lock(mu_);
    return reached_;
  }
  void Note(Reached reached) {
    MutexLock lock(mu_);
    if (reached.generation == reached_.generation && reached_.generation_id != 0) {
      reached.generation_id = reached_.generation_id;
    }
    if (!reached.Below(reached_)) reached_ = reached;
  }

 private:
  mutable Mutex mu_;
  Reached reached_ ABSL_GUARDED_BY(mu_);
};

// Thread-safe.
class RemoteNode : public std::enable_shared_from_this<RemoteNode> {
 public:
  using Stub = v1::Data::Stub;

  // Whether a call may be answered by a server that is behind the client.
  enum Floor : uint8_t { kNoGoingBack, kAnyIndex };

  RemoteNode(std::string address, std::shared_ptr<Connection> connection,
             std::shared_ptr<Progress> progress, bool one_of_several)
      : address_(std::move(address)),
        connection_(std::move(connection)),
        stub_(connection_->channel()),
        writes_(connection_),
        progress_(std::move(progress)),
        one_of_several_(one_of_several) {}

  const std::string& address() const { return address_; }
  const std::shared_ptr<Connection>& connection() const { return connection_; }
  Stub& stub() { return stub_; }
  WriteStreams& writes() { return writes_; }
  bool one_of_several() const { return one_of_several_; }
  // As of its last reply; 0 if unknown.
  uint64_t generation() const { return generation_; }
  // Whether it has failed in the midst of a stream since the last call of this.
  bool TakeStreamFault() { return stream_fault_.exchange(false); }
  void NoteStreamStatus(const absl::Status& status) {
    if (IsServerFault(status)) stream_fault_ = true;
  }

  void NoteIndex(Index index) { progress_->Note({generation_, index}); }
  // Around a call with one reply: the first tells the server how far the client has seen, and the
  // second notes how far the server has now shown it.
  void SendProgress(grpc::ClientContext& context, Floor floor) const;
  void NoteProgress(const grpc::ClientContext& context);

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                          Reply*),
                             const Request& request, absl::Duration timeout,
                             Floor floor = kNoGoingBack) {
    const Deadline deadline = Deadline::After(timeout);
    connection_->Connect(deadline);
    CallContext context(connection_, deadline);
    Reply reply;
    SendProgress(*context.get(), floor);
    QS_RETURN_IF_ERROR(context.Translate((stub_.*method)(context.get(), request, &reply)));
    NoteProgress(*context.get());
    return reply;
  }

  // The same without blocking. `done` is as for CallAsync.
  template <typename Reply, typename Method, typename Request>
  void StartCall(Method method, const Request& request, absl::Duration timeout,
                 std::function<void(absl::StatusOr<Reply>)> done) {
    const auto started = std::make_shared<const grpc::ClientContext*>();
    CallAsync<Reply>(
        connection_, Deadline::After(timeout),
        [&](auto* context, auto* queue) {
          *started = context;
          SendProgress(*context, kNoGoingBack);
          return (stub_.*method)(context, request, queue);
        },
        [self = shared_from_this(), started, done = std::move(done)](absl::StatusOr<Reply> reply) {
          if (reply.ok()) self->NoteProgress(**started);
          done(std::move(reply));
        });
  }

  template <typename Request, typename Reply>
  std::unique_ptr<ReplyStream<Reply>> Stream(std::unique_ptr<grpc::ClientAsyncReader<Reply>> (
                                                 Stub::*method)(grpc::ClientContext*,
                                                                const Request&,
                                                                grpc::CompletionQueue*, void*),
                                             const Request& request, Deadline deadline) {
    connection_->Connect(deadline);
    return std::make_unique<ReplyStream<Reply>>(
        connection_, [&](auto* context, auto* queue, void* tag) {
          return (stub_.*method)(context, request, queue, tag);
        });
  }

  // The next reply, or none at the end of the stream.
  template <typename Reply>
  absl::StatusOr<std::optional<Reply>> Receive(ReplyStream<Reply>& stream, Deadline deadline) {
    using Outcome = typename ReplyStream<Reply>::Outcome;
    if (connection_->closed()) return ClosedError();
    Reply reply;
    const absl::StatusOr<Outcome> read = stream.Read(reply, deadline);
    NoteStreamStatus(read.status());
    QS_ASSIGN_OR_RETURN(const Outcome outcome, read);
    if (outcome == Outcome::kTimeout) return absl::DeadlineExceededError("no reply in time");
    if (outcome == Outcome::kEnd) return std::nullopt;
    return reply;
  }

  // Waits a moment before another try at an unreachable server. False if there is no time for one.
  static bool PauseBeforeRetry(Deadline deadline);

  // On a standing stream, unless the server is too old for one. It sets the request's `reached`.
  absl::StatusOr<v1::GetReply> Get(v1::GetRequest& request, absl::Duration timeout);
  // `snapshot` is the server's name for one, or 0 for the current data.
  absl::StatusOr<StoredItems> MultiGet(const std::vector<std::string>& keys,
                                       const ReadOptions& options, uint64_t snapshot);
  absl::StatusOr<std::unique_ptr<ItemSource>> Scan(const ScanOptions& options, uint64_t snapshot);
  absl::StatusOr<std::unique_ptr<SnapshotSource>> OpenSnapshot(const ReadOptions& options);

 private:
  using GetStream = BlockingStream<v1::GetRequest, v1::GetReply>;

  void NoteShown(const std::optional<Reached>& shown);

  const std::string address_;
  const std::shared_ptr<Connection> connection_;
  Stub stub_;
  WriteStreams writes_;
  StreamPool<GetStream> get_streams_{absl::Seconds(5)};
  MissingMethod get_stream_method_;
  const std::shared_ptr<Progress> progress_;
  const bool one_of_several_;
  std::atomic<bool> stream_fault_ = false;
  std::atomic<uint64_t> generation_ = 0;  // Stays 0 unless the client has several servers.
};

}  // namespace qs::internal
