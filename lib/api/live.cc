#include "qs/live.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <optional>
#include <vector>

#include "lib/api/live.h"
#include "lib/api/live_version.h"
#include "lib/db/core.h"
#include "lib/db/node_access.h"
#include "lib/util/backoff.h"
#include "lib/util/per_thread.h"
#include "lib/util/process.h"
#include "lib/util/shared_threads.h"
#include "lib/util/status.h"
#include "lib/util/tasks.h"

namespace qs::internal {
namespace {

// A watcher says nothing when its cursor moves past writes outside its prefix, so whoever waits for
// an index has it look this often.
constexpr absl::Duration kPollPeriod = absl::Milliseconds(10);

// A parser that has been busy for this long without catching up gets the waiting writes as one.
constexpr absl::Duration kParseBudget = absl::Milliseconds(250);

}  // namespace

// Takes events from the watcher, calls the parser and publishes its objects. Thread-safe.
//
// The order of locks is `update_mu_`, then the watcher's or a version's, then `mu_`.
class LiveKeeper {
 public:
  LiveKeeper(LiveOptions options, LiveCore::Parser parse, std::shared_ptr<const Core> node)
      : options_(std::move(options)), node_(std::move(node)), parse_(std::move(parse)) {}

  const std::atomic<LiveVersion*>& current() const { return current_; }
  const Core* node() const { return node_.get(); }

  absl::Status Start(Reader& reader) {
    MutexLock lock(update_mu_);
    QS_ASSIGN_OR_RETURN(watcher_,
                        reader.Watch({.prefix = options_.prefix, .max_age = options_.max_age}));
    QS_RETURN_IF_ERROR(watcher_->OnReady([this] { RequestUpdate(); }));
    RequestUpdate();
    return absl::OkStatus();
  }

  void Stop() {
    guard_.Close();
    MutexLock lock(update_mu_);
    watcher_.reset();
    Runtime::System().CancelTimer(retry_);
    if (LiveVersion* last = current_.exchange(nullptr)) retired_.push_back(last);
    for (LiveVersion* version : std::exchange(retired_, {})) version->Abandon();
  }

  absl::Status status() const {
    MutexLock lock(mu_);
    return StatusLocked();
  }

  absl::Status WaitFor(Index index, Deadline deadline) {
    // An update that is running does the same when it ends.
    if (update_mu_.TryLock()) {
      NoteCursor();
      update_mu_.Unlock();
    }
    MutexLock lock(mu_);
    for (bool ask = true; !seen_ || *seen_ < index;) {
      if (ask && watch_error_.ok()) RequestUpdateLocked();
      if (absl::IsCancelled(watch_error_)) return watch_error_;
      if (deadline.passed()) {
        const absl::Status cause = StatusLocked();
        return absl::DeadlineExceededError(fmt::format("waited for index {} under the prefix {}{}",
                                                       index, Quote(options_.prefix),
                                                       cause.ok() ? "" : ": " + Message(cause)));
      }
      ask = !progressed_.Wait(mu_, std::min(deadline, Deadline::After(kPollPeriod)));
    }
    return parse_error_;
  }

  absl::Status Settle() {
    const Deadline deadline = Deadline::After(absl::Minutes(2));
    const Index index = node_->index();
    MutexLock lock(update_mu_);
    if (watcher_ == nullptr || !node_->ready()) return absl::OkStatus();
    for (absl::Duration wait; Update(wait).ok() && !HasReached(index); wait = kPollPeriod) {
      if (deadline.passed()) {
        return absl::DeadlineExceededError(
            fmt::format("the Live of {} did not settle", Quote(options_.prefix)));
      }
    }
    return absl::OkStatus();
  }

 private:
  absl::Status StatusLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    QS_RETURN_IF_ERROR(watch_error_);
    QS_RETURN_IF_ERROR(parse_error_);
    return seen_ ? absl::OkStatus() : absl::UnavailableError("the contents have yet to arrive");
  }

  void RequestUpdate() {
    MutexLock lock(mu_);
    RequestUpdateLocked();
  }

  void RequestUpdateLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    requested_ = true;
    if (std::exchange(posted_, true)) return;
    Runtime::System().RunSoon(Pool::kCallbacks, guard_.Wrap([this] { RunUpdate(); }));
  }

  void RunUpdate() {
    {
      MutexLock lock(mu_);
      requested_ = false;
    }
    // The update runs the host's parser and destructors, which may block.
    RunHostCallback([this] {
      MutexLock lock(update_mu_);
      Update(absl::ZeroDuration()).IgnoreError();
    });
    MutexLock lock(mu_);
    posted_ = false;
    if (requested_) RequestUpdateLocked();
  }

  bool HasReached(Index index) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(update_mu_) {
    const std::optional<Cursor> cursor = watcher_->cursor();
    return cursor && cursor->index >= index;
  }

  // Between updates, the parser has had every write up to the watcher's cursor.
  void NoteCursor() ABSL_EXCLUSIVE_LOCKS_REQUIRED(update_mu_) {
    const std::optional<Cursor> cursor = watcher_->cursor();
    MutexLock lock(mu_);
    if (cursor) seen_ = cursor->index;
  }

  // Takes the events that are waiting, and arranges the next update. Returns the watch's error.
  absl::Status Update(absl::Duration wait) ABSL_EXCLUSIVE_LOCKS_REQUIRED(update_mu_) {
    const Index node_index = node_ != nullptr ? node_->index() : 0;
    absl::Status status = TakeEvents(wait);
    ParseIfChanged();
    DestroyUnused();

    // A proxy's watcher also times out while it tries a failed fetch again, which is no recovery.
    const bool fetching = absl::IsDeadlineExceeded(status) && !HasReached(node_index);
    if (absl::IsDeadlineExceeded(status)) status = absl::OkStatus();
    Runtime::System().CancelTimer(retry_);
    if (status.ok()) status = watcher_->OnReady([this] { RequestUpdate(); });
    if (status.ok() && !fetching) backoff_.Reset();
    // A watcher that keeps failing is always ready, so a timer takes the place of OnReady.
    if (!status.ok() && !absl::IsCancelled(status)) {
      retry_ = Runtime::System().RunAt(Deadline::After(backoff_.Next()),
                                       guard_.Wrap([this] { RequestUpdate(); }));
    }

    const std::optional<Cursor> cursor = watcher_->cursor();
    MutexLock lock(mu_);
    if (!status.ok() || !fetching) watch_error_ = status;
    if (cursor) seen_ = cursor->index;
    progressed_.NotifyAll();
    return status;
  }

  // Returns the status of the last call of Next, which is OK if it gave up its turn early.
  absl::Status TakeEvents(absl::Duration wait) ABSL_EXCLUSIVE_LOCKS_REQUIRED(update_mu_) {
    const Deadline start = Deadline::Now();
    absl::Duration parsing;
    // Under a steady stream of writes, the parser gets about half of the time.
    while (start.elapsed() < 2 * std::max(parsing, kParseBudget)) {
      QS_ASSIGN_OR_RETURN(WatchEvent event, watcher_->Next(std::exchange(wait, {})));
      Apply(std::move(event));
      if (parsing >= kParseBudget) continue;
      const Deadline parse_start = Deadline::Now();
      ParseIfChanged();
      parsing += parse_start.elapsed();
    }
    return absl::OkStatus();
  }

  void Apply(WatchEvent event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(update_mu_) {
    using Kind = WatchEvent::Kind;
    if (event.kind == Kind::kReset) {
      ParseIfChanged();
      contents_.clear();
      // A new generation may have discarded the writes that were seen, and reuse their indexes.
      MutexLock lock(mu_);
      if (seen_) seen_ = 0;
    }
    for (Change& change : event.changes) {
      if (change.entry) {
        contents_.insert_or_assign(std::move(change.key), std::move(change.entry->value));
      } else {
        contents_.erase(change.key);
      }
    }
    // The other two kinds leave the contents incomplete.
    if (event.kind == Kind::kSynced || event.kind == Kind::kBatch) unparsed_ = event.cursor.index;
  }

  void ParseIfChanged() ABSL_EXCLUSIVE_LOCKS_REQUIRED(update_mu_) {
    if (!unparsed_) return;
    const Index index = *std::exchange(unparsed_, std::nullopt);
    absl::StatusOr<std::shared_ptr<const void>> parsed = Parse();
    const absl::Status status = parsed.status();
    if (status.ok()) {
      Publish(LiveVersion::New(*std::move(parsed), index));
    } else if (options_.on_error) {
      options_.on_error(index, status);
    }
    MutexLock lock(mu_);
    watch_error_ = absl::OkStatus();
    parse_error_ =
        Annotate(status, fmt::format("cannot parse {} at index {}", Quote(options_.prefix), index));
    seen_ = index;
    progressed_.NotifyAll();
  }

  absl::StatusOr<std::shared_ptr<const void>> Parse() const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(update_mu_) {
    try {
      return parse_(contents_);
    } catch (const std::exception& error) {
      return absl::UnknownError(fmt::format("the parser threw: {}", error.what()));
    } catch (...) {
      return absl::UnknownError("the parser threw");
    }
  }

  void Publish(LiveVersion& version) ABSL_EXCLUSIVE_LOCKS_REQUIRED(update_mu_) {
    LiveVersion* const old = current_.exchange(&version);
    if (old == nullptr) return;
    // A large object takes long to destroy, so that is kept off the threads that read.
    old->Retire([this] { RequestUpdate(); });
    retired_.push_back(old);
    DestroyUnused();
  }

  void DestroyUnused() ABSL_EXCLUSIVE_LOCKS_REQUIRED(update_mu_) {
    std::erase_if(retired_, [](LiveVersion* version) { return version->DestroyIfUnused(); });
  }

  // Readers share its cache lines with nothing that changes.
  alignas(128) std::atomic<LiveVersion*> current_ = nullptr;
  const LiveOptions options_;
  const std::shared_ptr<const Core> node_;  // Null unless the reader is a node.
  const LiveCore::Parser parse_;
  CallbackGuard guard_;

  alignas(128) Mutex update_mu_;
  std::unique_ptr<Watcher> watcher_ ABSL_GUARDED_BY(update_mu_);
  LiveContents contents_ ABSL_GUARDED_BY(update_mu_);
  // The index of the contents, if they are whole and the parser has yet to see them.
  std::optional<Index> unparsed_ ABSL_GUARDED_BY(update_mu_);
  std::vector<LiveVersion*> retired_ ABSL_GUARDED_BY(update_mu_);  // Replaced, but still read.
  Backoff backoff_ ABSL_GUARDED_BY(update_mu_){absl::Milliseconds(20), absl::Seconds(1)};
  TimerId retry_ ABSL_GUARDED_BY(update_mu_);

  mutable Mutex mu_;
  CondVar progressed_;
  bool requested_ ABSL_GUARDED_BY(mu_) = false;     // An update must start after now.
  bool posted_ ABSL_GUARDED_BY(mu_) = false;        // One is in the pool, waiting or running.
  std::optional<Index> seen_ ABSL_GUARDED_BY(mu_);  // The parser has had every write up to here.
  absl::Status watch_error_ ABSL_GUARDED_BY(mu_);
  absl::Status parse_error_ ABSL_GUARDED_BY(mu_);
};

namespace {

struct OpenKeepers {
  static OpenKeepers& Instance() {
    static auto* const keepers = new OpenKeepers;
    return *keepers;
  }

  Mutex mu;
  std::vector<std::shared_ptr<LiveKeeper>> all ABSL_GUARDED_BY(mu);
};

}  // namespace

absl::Status SettleLives(const Core& core) {
  std::vector<std::shared_ptr<LiveKeeper>> keepers;
  {
    OpenKeepers& open = OpenKeepers::Instance();
    MutexLock lock(open.mu);
    keepers = open.all;
  }
  for (const std::shared_ptr<LiveKeeper>& keeper : keepers) {
    if (keeper->node() == &core) QS_RETURN_IF_ERROR(keeper->Settle());
  }
  return absl::OkStatus();
}

LiveRef::LiveRef(const LiveRef& other) : held_(other.held_) {
  // The copy joins the original's count, so that the counts never all seem to be zero to someone
  // who reads them one after another.
  if (held_.version != nullptr) held_.version->Acquire(held_.stripe);
}

Index LiveRef::index() const { return held_.version != nullptr ? held_.version->index() : 0; }

void LiveRef::Release() { held_.version->Release(held_.stripe); }

LiveCore::~LiveCore() {
  LeakIfAbandoned(keeper_);
  if (keeper_ == nullptr) return;
  keeper_->Stop();
  OpenKeepers& open = OpenKeepers::Instance();
  MutexLock lock(open.mu);
  std::erase(open.all, keeper_);
}

absl::Status LiveCore::Start(Reader& reader, LiveOptions options, Parser parse) {
  QS_RETURN_IF_ERROR(EnterProcess());
  const auto* const node = dynamic_cast<const Node*>(&reader);
  keeper_ = std::make_shared<LiveKeeper>(std::move(options), std::move(parse),
                                         node != nullptr ? NodeAccess::CoreOf(*node) : nullptr);
  QS_RETURN_IF_ERROR(keeper_->Start(reader));
  OpenKeepers& open = OpenKeepers::Instance();
  MutexLock lock(open.mu);
  open.all.push_back(keeper_);
  return absl::OkStatus();
}

LiveRef LiveCore::Get() const {
  const std::atomic<LiveVersion*>& current = keeper_->current();
  const uint32_t stripe = static_cast<uint32_t>(ThreadSlot()) % LiveVersion::kStripes;
  LiveRef ref;
  while (LiveVersion* const version = current.load()) {
    version->Acquire(stripe);
    if (current.load() == version) [[likely]] {
      ref.held_ = {version, version->object(), stripe};
      break;
    }
    version->Release(stripe);
  }
  return ref;
}

absl::Status LiveCore::status() const {
  QS_RETURN_IF_ERROR(CheckProcess());
  return keeper_->status();
}

absl::Status LiveCore::WaitFor(Index index, absl::Duration timeout) const {
  QS_RETURN_IF_ERROR(CheckProcess());
  return keeper_->WaitFor(index, Deadline::After(timeout));
}

}  // namespace qs::internal
