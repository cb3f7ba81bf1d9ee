#include "lib/rpc/client/remote_watch.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "lib/replication/age_field.h"
#include "lib/rpc/client/async_stream.h"
#include "lib/rpc/encoding.h"
#include "lib/rpc/messages.h"
#include "lib/rpc/watch_heartbeat.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kRetryPause = absl::Milliseconds(50);
constexpr absl::Duration kLongestSearch = absl::Seconds(4);  // For a server that answers.
constexpr absl::Duration kFirstAnswerTime = absl::Seconds(5);
// A server that is going to refuse a call does so well within this time.
constexpr absl::Duration kRefusalTime = absl::Seconds(2);

// Whether the message has no event, only a cursor and an age. A large one is not worth parsing.
bool IsProgress(grpc::ByteBuffer message) {
  constexpr size_t kMostBytes = 128;
  v1::WatchEvent event;
  return message.Length() <= kMostBytes && Parse(message, event) &&
         event.kind() == v1::WatchEvent::PROGRESS;
}

// What a watcher shares with the callbacks of its calls. It reads ahead as far as the next event,
// or the error that ends the call, and keeps only the last progress message before that.
// Thread-safe.
class Inbox : public std::enable_shared_from_this<Inbox> {
 public:
  struct Delivery {
    absl::StatusOr<grpc::ByteBuffer> message;
    std::shared_ptr<RemoteNode> node;  // Null if no server was found.
    Deadline arrived_at;
    absl::Duration delay;  // The longest that it can have waited to be read.
  };

  Inbox(std::shared_ptr<Failover> servers, absl::Duration max_age)
      : servers_(std::move(servers)), max_age_(max_age) {}

  // Starts a call after `pause`. The last one, if any, must have delivered its error or been ended.
  void Subscribe(const v1::WatchRequest& request, absl::Duration pause) {
    MutexLock lock(mu_);
    request_ = Encode(request);
    node_ = nullptr;
    Runtime::System().RunAt(Deadline::After(pause), [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->FindServer();
    });
  }

  // Drops the call, with whatever it has yet to deliver.
  void EndCall() {
    MutexLock lock(mu_);
    EndCallLocked();
  }

  // Does that if there is nothing to take, and the call's next messages may be too old to show that
  // the view is within its max_age. Returns whether it did.
  bool EndCallIfDelayed() {
    MutexLock lock(mu_);
    if (call_ == nullptr || HasDelivery() || delay_ <= max_age_ / 4) return false;
    EndCallLocked();
    return true;
  }

  // None if there is nothing by the deadline, or it is cancelled.
  std::optional<Delivery> Take(Deadline deadline) {
    MutexLock lock(mu_);
    ReadNext();
    while (!HasDelivery() && !cancelled_ && delivered_.Wait(mu_, deadline)) {
    }
    std::optional<Delivery> taken = std::exchange(progress_ ? progress_ : delivery_, std::nullopt);
    // Heartbeats must be read when they come, however long the caller stays away.
    if (max_age_ != absl::InfiniteDuration()) ReadNext();
    return taken;
  }

  // `ready` runs when there is something to take, and at `at_latest`.
  void OnReady(Task ready, std::optional<Deadline> at_latest) {
    MutexLock lock(mu_);
    ready_ = std::move(ready);
    if (HasDelivery() || cancelled_) return Notify();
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
    MutexLock lock(mu_);
    if (!node.ok()) return Deliver(node.status());
    if (cancelled_) return;
    node_ = *std::move(node);
    call_ = std::make_shared<AsyncStream>(node_->connection(), "/qs.v1.Data/Watch");
    call_->Write(request_, /*last=*/true);
    delay_ = absl::ZeroDuration();
    paused_at_.reset();
    ReadNext();
  }

  bool HasDelivery() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return progress_ || delivery_; }

  void EndCallLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (call_ != nullptr) std::exchange(call_, nullptr)->Cancel();
    ++calls_ended_;
    reading_since_.reset();
    progress_.reset();
    delivery_.reset();
  }

  // The message after an event is asked for only when it is wanted, not when the event arrived:
  // asking sends the server a message, which would have delayed the use of that event.
  void ReadNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (call_ == nullptr || delivery_ || reading_since_) return;
    reading_since_ = Deadline::Now();
    if (paused_at_) delay_ += std::exchange(paused_at_, std::nullopt)->elapsed();
    call_->Read(std::bind_front(&Inbox::OnRead, shared_from_this(), calls_ended_));
  }

  void OnRead(uint64_t calls_ended, absl::StatusOr<grpc::ByteBuffer> message) {
    const bool progress = message.ok() && IsProgress(*message);
    MutexLock lock(mu_);
    if (calls_ended != calls_ended_) return;
    const absl::Duration waited = std::exchange(reading_since_, std::nullopt)->elapsed();
    if (!progress) return Deliver(std::move(message));
    // A small message that had to be waited for shows that no older ones are left.
    if (waited >= WatchHeartbeatPeriod(max_age_) / 2) delay_ = absl::ZeroDuration();
    progress_ = Delivery{std::move(message), node_, Deadline::Now(), delay_};
    ReadNext();
    Notify();
  }

  void Deliver(absl::StatusOr<grpc::ByteBuffer> message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (!message.ok()) call_ = nullptr;
    paused_at_ = Deadline::Now();
    delivery_ = Delivery{std::move(message), node_, *paused_at_, delay_};
    Notify();
  }

  void Notify() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    delivered_.NotifyAll();
    Runtime::System().CancelTimer(timer_);
    if (ready_) std::exchange(ready_, nullptr)();
  }

  const std::shared_ptr<Failover> servers_;
  const absl::Duration max_age_;
  std::atomic<bool> cancelled_ = false;
  Mutex mu_;
  CondVar delivered_;
  grpc::ByteBuffer request_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<RemoteNode> node_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<AsyncStream> call_ ABSL_GUARDED_BY(mu_);
  uint64_t calls_ended_ ABSL_GUARDED_BY(mu_) = 0;  // By EndCall, whose reads may still complete.
  std::optional<Deadline> reading_since_ ABSL_GUARDED_BY(mu_);
  std::optional<Deadline> paused_at_ ABSL_GUARDED_BY(mu_);
  // A message does not say when it was sent. It can have waited for as long as reading has been
  // paused, in all, since the call last had no message waiting.
  absl::Duration delay_ ABSL_GUARDED_BY(mu_);
  std::optional<Delivery> progress_ ABSL_GUARDED_BY(mu_);  // It came before `delivery_`.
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
    // Without a cursor, a new call would start the contents over.
    if (limits_age() && cursor_ && inbox_->EndCallIfDelayed()) {
      subscribed_ = false;
      renewed_by_ = Deadline::After(std::min(options_.max_age, kFirstAnswerTime));
    }
    if (std::exchange(subscribed_, true)) return;
    subscribed_at_ = Deadline::Now();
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
    return std::min(deadline,
                    std::max({*stale_at_, renewed_by_, Deadline::After(2 * kRetryPause)}));
  }

  absl::Status Silence() const {
    // A server that accepts a watch may have nothing to send, so a call that lasts ends a refusal.
    if (refused_ && subscribed_at_.elapsed() < kRefusalTime) return cut_off_;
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
      const absl::Duration age = AgeOf(event) + delivery.delay + delivery.arrived_at.elapsed();
      stale_at_ = Deadline::After(options_.max_age - age);
    } else if (limits_age() && kind) {
      inbox_->EndCall();
      const absl::Status too_old = absl::UnimplementedError(
          fmt::format("the server at {} is too old for a watch with a max_age; upgrade it",
                      delivery.node->address()));
      QS_RETURN_IF_ERROR(NoteEnd(too_old, delivery.node.get()));
      return std::nullopt;
    }
    cut_off_ = absl::OkStatus();
    refused_ = false;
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
    // Another server may be newer.
    const absl::Status fault = absl::IsUnimplemented(status) ? absl::UnavailableError("") : status;
    if (node != nullptr) node->NoteStreamStatus(fault);
    // Each server gets one chance.
    if (node != nullptr && node->one_of_several() && IsServerFault(fault) &&
        failed_.insert(node->address()).second) {
      return absl::OkStatus();
    }
    failed_.clear();
    refused_ =
        !absl::IsUnavailable(status) && !(node == nullptr && absl::IsDeadlineExceeded(status));
    if (refused_) return status;
    if (limits_age() && !age_known_) stale_at_ = Deadline::Now();
    return stale_at_ && stale_at_->passed() ? Silence() : absl::OkStatus();
  }

  const std::shared_ptr<Failover> servers_;
  const WatchOptions options_;
  const std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>(servers_, options_.max_age);
  std::optional<Cursor> cursor_;
  bool subscribed_ = false;
  Deadline subscribed_at_ = Deadline::Now();
  Deadline renewed_by_ = Deadline::Now();  // When a call that replaces a delayed one should answer.
  bool within_contents_ = false;
  absl::Status cut_off_;  // Why the last call ended, until another has delivered something.
  bool refused_ = false;  // The caller has been given an error since then, which Next repeats.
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
