#include "lib/rpc/client/remote_watch.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "lib/replication/age_field.h"
#include "lib/rpc/client/async_stream.h"
#include "lib/rpc/encoding.h"
#include "lib/rpc/messages.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kRetryPause = absl::Milliseconds(50);
constexpr absl::Duration kLongestSearch = absl::Seconds(4);  // For a server that answers.
constexpr absl::Duration kFirstAnswerTime = absl::Seconds(5);

// What a watcher shares with the callbacks of its calls: the next message, or the error that has
// ended the call. It reads at most one message ahead. Thread-safe.
class Inbox : public std::enable_shared_from_this<Inbox> {
 public:
  struct Delivery {
    absl::StatusOr<grpc::ByteBuffer> message;
    std::shared_ptr<RemoteNode> node;  // Null if no server was found.
    Deadline arrived_at;
  };

  explicit Inbox(std::shared_ptr<Failover> servers) : servers_(std::move(servers)) {}

  // Starts a call after `pause`. The last one, if any, must have delivered its error.
  void Subscribe(const v1::WatchRequest& request, absl::Duration pause) {
    MutexLock lock(mu_);
    request_ = Encode(request);
    call_ = nullptr;
    node_ = nullptr;
    Runtime::System().RunAt(Deadline::After(pause), [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->FindServer();
    });
  }

  // None if there is nothing by the deadline, or it is cancelled.
  std::optional<Delivery> Take(Deadline deadline) {
    MutexLock lock(mu_);
    ReadNext();
    while (!delivery_ && !cancelled_ && delivered_.Wait(mu_, deadline)) {
    }
    return std::exchange(delivery_, std::nullopt);
  }

  // `ready` runs when there is something to take, and at `at_latest`.
  void OnReady(Task ready, std::optional<Deadline> at_latest) {
    MutexLock lock(mu_);
    ready_ = std::move(ready);
    if (delivery_ || cancelled_) return Notify();
    ReadNext();
    if (!at_latest) return;
    Runtime::System().CancelTimer(timer_);
    timer_ = Runtime::System().RunAt(*at_latest, [weak = weak_from_this()] {
      const auto self = weak.lock();
      if (self == nullptr) return;
      MutexLock timer_lock(self->mu_);
      self->Notify();
    });
  }

  void Cancel(bool notify) {
    MutexLock lock(mu_);
    cancelled_ = true;
    if (call_ != nullptr) call_->Cancel();
    if (!notify) ready_ = nullptr;
    Notify();
  }
  bool cancelled() const { return cancelled_; }

 private:
  void FindServer() {
    if (cancelled_) return;
    servers_->FindForStream(Deadline::After(kLongestSearch),
                            std::bind_front(&Inbox::OnServer, shared_from_this()));
  }

  void OnServer(absl::StatusOr<std::shared_ptr<RemoteNode>> node) {
    if (!node.ok()) return OnRead(node.status());
    MutexLock lock(mu_);
    if (cancelled_) return;
    node_ = *std::move(node);
    call_ = std::make_shared<AsyncStream>(node_->connection(), "/qs.v1.Data/Watch");
    call_->Write(request_, /*last=*/true);
    ReadNext();
  }

  // The next message is asked for only when it is wanted, not when the last one arrived: asking
  // sends the server a message, which would have delayed the use of that last one.
  void ReadNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (call_ == nullptr || delivery_ || std::exchange(reading_, true)) return;
    call_->Read(std::bind_front(&Inbox::OnRead, shared_from_this()));
  }

  void OnRead(absl::StatusOr<grpc::ByteBuffer> message) {
    MutexLock lock(mu_);
    reading_ = false;
    if (!message.ok()) call_ = nullptr;
    delivery_ = Delivery{std::move(message), node_, Deadline::Now()};
    Notify();
  }

  void Notify() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    delivered_.NotifyAll();
    Runtime::System().CancelTimer(timer_);
    if (ready_) std::exchange(ready_, nullptr)();
  }

  const std::shared_ptr<Failover> servers_;
  std::atomic<bool> cancelled_ = false;
  Mutex mu_;
  CondVar delivered_;
  grpc::ByteBuffer request_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<RemoteNode> node_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<AsyncStream> call_ ABSL_GUARDED_BY(mu_);
  bool reading_ ABSL_GUARDED_BY(mu_) = false;
  std::optional<Delivery> delivery_ ABSL_GUARDED_BY(mu_);
  Task ready_ ABSL_GUARDED_BY(mu_);
  TimerId timer_ ABSL_GUARDED_BY(mu_);
};

class RemoteWatch final : public EventSource {
 public:
  RemoteWatch(std::shared_ptr<Failover> servers, WatchOptions options)
      : servers_(std::move(servers)), options_(std::move(options)), cursor_(options_.after) {}
  ~RemoteWatch() override { inbox_->Cancel(/*notify=*/false); }

  absl::StatusOr<StoredEvent> Next(Deadline deadline) override {
    while (true) {
      QS_RETURN_IF_ERROR(CheckOpen());
      // A new call starts the contents over, perhaps at another index.
      if (!subscribed_ && std::exchange(within_contents_, false)) {
        return StoredEvent{WatchEvent::Kind::kReset};
      }
      Subscribe();
      std::optional<Inbox::Delivery> delivery = inbox_->Take(WaitUntil(deadline));
      QS_RETURN_IF_ERROR(CheckOpen());
      if (!delivery) return Silence();
      QS_ASSIGN_OR_RETURN(std::optional<StoredEvent> event, Accept(*delivery));
      if (event) return *std::move(event);
    }
  }

  std::optional<Cursor> cursor() const override { return cursor_; }
  void Cancel() override { inbox_->Cancel(/*notify=*/true); }

  void OnReady(std::function<void()> ready) override {
    if (!CheckOpen().ok() || (!subscribed_ && within_contents_)) return ready();
    Subscribe();
    inbox_->OnReady(std::move(ready), stale_at_);
  }

 private:
  bool limits_age() const { return options_.max_age != absl::InfiniteDuration(); }

  absl::Status CheckOpen() const {
    QS_RETURN_IF_ERROR(failure_);
    if (inbox_->cancelled()) return absl::CancelledError("the watch was cancelled");
    return servers_->closed() ? ClosedError() : absl::OkStatus();
  }

  void Subscribe() {
    if (std::exchange(subscribed_, true)) return;
    v1::WatchRequest request;
    request.set_prefix(options_.prefix);
    request.set_keys_only(options_.keys_only);
    request.set_accept_zstd(true);
    if (cursor_) ToMessage(*cursor_, *request.mutable_after());
    if (limits_age()) request.set_max_age_micros(absl::ToInt64Microseconds(options_.max_age));
    inbox_->Subscribe(request, cut_off_.ok() ? absl::ZeroDuration() : kRetryPause);
    if (limits_age() && !stale_at_) stale_at_ = Deadline::After(kFirstAnswerTime);
  }

  // Once the view is stale, a call still waits a moment for word that it no longer is.
  Deadline WaitUntil(Deadline deadline) const {
    if (!stale_at_) return deadline;
    return std::min(deadline, std::max(*stale_at_, Deadline::After(2 * kRetryPause)));
  }

  absl::Status Silence() const {
    if (stale_at_ && stale_at_->passed()) {
      return absl::UnavailableError(
          fmt::format("the view may be older than the max_age of {}: {}",
                      absl::FormatDuration(options_.max_age),
                      cut_off_.ok() ? "the server is silent" : Message(cut_off_)));
    }
    if (cut_off_.ok()) return absl::DeadlineExceededError("no change within the timeout");
    return absl::DeadlineExceededError("the watch is cut off: " + Message(cut_off_));
  }

  // None if the delivery has nothing for the caller.
  absl::StatusOr<std::optional<StoredEvent>> Accept(Inbox::Delivery& delivery) {
    if (!delivery.message.ok()) {
      QS_RETURN_IF_ERROR(NoteEnd(delivery.message.status(), delivery.node.get()));
      return std::nullopt;
    }
    v1::WatchEvent event;
    if (!Parse(*delivery.message, event)) {
      return Fail(absl::DataLossError("the server sent a malformed event"));
    }
    const std::optional<WatchEvent::Kind> kind = FromMessage(event.kind());
    if (limits_age() && event.has_age_micros()) {
      age_known_ = true;
      stale_at_ = Deadline::After(options_.max_age - AgeOf(event) - delivery.arrived_at.elapsed());
    } else if (limits_age() && kind) {
      return Fail(absl::UnimplementedError(
          fmt::format("the server at {} is too old for a watch with a max_age; upgrade it",
                      delivery.node->address())));
    }
    cut_off_ = absl::OkStatus();
    failed_.clear();
    cursor_ = event.has_cursor() ? std::optional(FromMessage(event.cursor())) : std::nullopt;
    if (!kind) return std::nullopt;
    within_contents_ = kind == WatchEvent::Kind::kContents;
    if (cursor_) delivery.node->NoteIndex(cursor_->index);
    return StoredEvent{*kind, FromMessage(*event.mutable_changes()), cursor_.value_or(Cursor())};
  }

  // Going on would skip an event, so every later Next fails too.
  absl::Status Fail(absl::Status why) {
    inbox_->Cancel(/*notify=*/true);
    return failure_ = std::move(why);
  }

  // Returns the error if it is for the caller, and OK if the watch should quietly try again.
  absl::Status NoteEnd(const absl::Status& status, RemoteNode* node) {
    subscribed_ = false;
    cut_off_ = status;
    if (node != nullptr) node->NoteStreamStatus(status);
    // Each server gets one chance.
    if (node != nullptr && node->one_of_several() && IsServerFault(status) &&
        failed_.insert(node->address()).second) {
      return absl::OkStatus();
    }
    failed_.clear();
    if (!absl::IsUnavailable(status) && !(node == nullptr && absl::IsDeadlineExceeded(status))) {
      return status;
    }
    if (limits_age() && !age_known_) stale_at_ = Deadline::Now();
    return stale_at_ && stale_at_->passed() ? Silence() : absl::OkStatus();
  }

  const std::shared_ptr<Failover> servers_;
  const WatchOptions options_;
  const std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>(servers_);
  std::optional<Cursor> cursor_;
  bool subscribed_ = false;
  bool within_contents_ = false;
  absl::Status cut_off_;  // Why the last call ended, until another has delivered something.
  absl::Status failure_;
  absl::flat_hash_set<std::string> failed_;  // The servers that have failed since then.
  std::optional<Deadline> stale_at_;         // Only with a max_age.
  bool age_known_ = false;  // Until a server has told it, `stale_at_` is when one must have.
};

}  // namespace

std::unique_ptr<EventSource> OpenRemoteWatch(std::shared_ptr<Failover> servers,
                                             const WatchOptions& options) {
  return std::make_unique<RemoteWatch>(std::move(servers), options);
}

}  // namespace qs::internal
