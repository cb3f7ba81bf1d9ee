#include "lib/rpc/client/fetch_streams.h"

#include <functional>
#include <utility>

#include "lib/rpc/client/async_stream.h"
#include "lib/rpc/encoding.h"

namespace qs::internal {

// It has a read waiting even while it is idle. Starting a read sends the peer a message, which thus
// delays no request.
class FetchStreams::Stream : public std::enable_shared_from_this<Stream> {
 public:
  explicit Stream(const std::shared_ptr<Connection>& connection)
      : call_(std::make_shared<AsyncStream>(connection, "/qs.v1.Replication/FetchStream")) {}

  // False, without calling `receiver`, if the stream has ended while it was idle.
  bool Ask(const grpc::ByteBuffer& request, AsyncStream::Receiver receiver) {
    bool first = false;
    {
      MutexLock lock(mu_);
      if (over_) return false;
      receiver_ = std::move(receiver);
      first = !std::exchange(begun_, true);
    }
    call_->Write(request);
    if (first) Read();
    return true;
  }

  bool refused() const { return call_->context().refused(); }
  bool usable() const { return call_->context().HasCurrentToken(); }
  void Cancel() { call_->Cancel(); }

 private:
  void Read() { call_->Read(std::bind_front(&Stream::OnRead, shared_from_this())); }

  void OnRead(absl::StatusOr<grpc::ByteBuffer> message) {
    const bool open = message.ok();
    AsyncStream::Receiver receiver;
    {
      MutexLock lock(mu_);
      receiver.swap(receiver_);
      over_ |= !open || !receiver;
    }
    if (receiver) {
      receiver(std::move(message));
    } else {
      Cancel();  // The peer has sent a reply that was not asked for, or has ended the call.
    }
    if (open) Read();
  }

  const std::shared_ptr<AsyncStream> call_;
  Mutex mu_;
  AsyncStream::Receiver receiver_ ABSL_GUARDED_BY(mu_);
  bool begun_ ABSL_GUARDED_BY(mu_) = false;
  bool over_ ABSL_GUARDED_BY(mu_) = false;
};

// One fetch, which may take several tries.
class FetchStreams::Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  Exchange(std::shared_ptr<FetchStreams> owner, const v1::FetchRequest& request, Deadline deadline,
           Link::OnReply done)
      : owner_(std::move(owner)),
        request_(Encode(request)),
        deadline_(deadline),
        done_(std::move(done)) {}

  void Start() {
    MutexLock lock(mu_);
    timer_ = Runtime::System().RunAt(deadline_, [weak = weak_from_this()] {
      if (const auto slow = weak.lock()) slow->Cancel();
    });
    if (owner_->streams_.missing()) return AskAlone();
    while (const std::shared_ptr<Stream> idle = owner_->idle_.Take()) {
      if (AskOn(idle, /*reused=*/true)) return;
    }
    AskOnNewStream();
  }

  // The try in progress then fails.
  void Cancel() {
    MutexLock lock(mu_);
    cancelled_ = true;
    if (cancel_try_) cancel_try_();
  }

 private:
  bool AskOn(const std::shared_ptr<Stream>& stream, bool reused)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    cancel_try_ = [stream] { stream->Cancel(); };
    return stream->Ask(request_,
                       std::bind_front(&Exchange::OnStreamed, shared_from_this(), stream, reused));
  }

  void AskOnNewStream() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    AskOn(std::make_shared<Stream>(owner_->connection_), /*reused=*/false);
  }

  void AskAlone() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    v1::FetchRequest request;
    Parse(request_, request);
    cancel_try_ = CallAsync<v1::FetchReply>(
        owner_->connection_, deadline_,
        [&](auto* context, auto* queue) {
          return owner_->stub_.AsyncFetch(context, request, queue);
        },
        std::bind_front(&Exchange::Finish, shared_from_this()));
  }

  void OnStreamed(const std::shared_ptr<Stream>& stream, bool reused,
                  absl::StatusOr<grpc::ByteBuffer> message) {
    {
      MutexLock lock(mu_);
      cancel_try_ = nullptr;
      if (!cancelled_ && message.ok()) owner_->idle_.PutBack(stream);
      if (!cancelled_ && absl::IsUnimplemented(message.status())) {
        owner_->streams_.Note();
        return AskAlone();
      }
      // The server may have ended the stream just before the request was sent.
      if (!cancelled_ && reused && absl::IsUnavailable(message.status()) && !stream->refused()) {
        return AskOnNewStream();
      }
    }
    if (!message.ok()) return Finish(message.status());
    absl::StatusOr<v1::FetchReply> reply = v1::FetchReply();
    if (!Parse(*message, *reply)) reply = absl::DataLossError("the peer sent a malformed reply");
    Finish(std::move(reply));
  }

  void Finish(absl::StatusOr<v1::FetchReply> reply) {
    {
      MutexLock lock(mu_);
      Runtime::System().CancelTimer(timer_);
      if (cancelled_ && absl::IsUnavailable(reply.status()) && deadline_.passed()) {
        reply = absl::DeadlineExceededError("no reply in time");
      }
    }
    std::exchange(done_, nullptr)(std::move(reply));
  }

  const std::shared_ptr<FetchStreams> owner_;
  grpc::ByteBuffer request_;
  const Deadline deadline_;
  Link::OnReply done_;
  Mutex mu_;
  TimerId timer_ ABSL_GUARDED_BY(mu_);
  Link::Cancel cancel_try_ ABSL_GUARDED_BY(mu_);
  bool cancelled_ ABSL_GUARDED_BY(mu_) = false;
};

FetchStreams::FetchStreams(std::shared_ptr<Connection> connection)
    : connection_(std::move(connection)),
      stub_(connection_->channel()),
      idle_(absl::Seconds(5)) {}  // Longer than the time between two probes.

FetchStreams::~FetchStreams() = default;

Link::Cancel FetchStreams::Fetch(const v1::FetchRequest& request, Deadline deadline,
                                 Link::OnReply done) {
  const auto exchange =
      std::make_shared<Exchange>(shared_from_this(), request, deadline, std::move(done));
  exchange->Start();
  return [weak = std::weak_ptr(exchange)] {
    if (const auto pending = weak.lock()) pending->Cancel();
  };
}

}  // namespace qs::internal
