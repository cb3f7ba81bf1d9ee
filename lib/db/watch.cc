#include "lib/db/watch.h"

#include <algorithm>
#include <utility>

#include "lib/db/log_tail.h"
#include "lib/db/pending_items.h"
#include "lib/db/read_path.h"
#include "lib/db/scan.h"
#include "lib/db/watch_registry.h"
#include "lib/storage/log_entry.h"
#include "lib/util/read_limiter.h"
#include "lib/util/status.h"
#include "lib/util/tasks.h"

namespace qs::internal {
namespace {

using Kind = WatchEvent::Kind;
// What one step of a watch gives: an event, or none if there is nothing to say yet.
using Step = absl::StatusOr<std::optional<StoredEvent>>;

// Limits the memory of embedded watchers, which no server limits. Each reads whole log entries,
// whatever its prefix.
ReadLimiter& EmbeddedLimiter() {
  static auto* const limiter = new ReadLimiter;
  return *limiter;
}

class LocalWatch final : public EventSource {
 public:
  LocalWatch(std::shared_ptr<Core> core, WatchOptions options)
      : core_(std::move(core)),
        options_(std::move(options)),
        cursor_(options_.after),
        hold_(core_->log_holds().NewHold()),
        tail_subscription_(core_->log_tail()),
        registration_(core_->watchers(), options_.prefix, options_.max_age, *hold_) {
    if (cursor_) hold_->Renew(cursor_->index);
  }

  ~LocalWatch() override {
    if (fetch_timer_) Runtime::System().CancelTimer(*fetch_timer_);
    fetch_timer_guard_.Close();
  }

  absl::StatusOr<StoredEvent> Next(Deadline deadline) override {
    // A wait for a fetch does not notice Cancel, so it is made in slices.
    constexpr absl::Duration kFetchSlice = absl::Milliseconds(50);
    cursor_ = cursor();
    left_to_registry_ = false;
    while (true) {
      const uint64_t publications = core_->watchers().publications();
      nothing_at_.reset();
      QS_RETURN_IF_ERROR(CheckUsable());
      const bool ready = core_->ready();
      bool moved = false;
      Step step = ready ? TakeStep(std::min(deadline, Deadline::After(kFetchSlice)), moved)
                        : Step(std::nullopt);
      if (absl::IsDeadlineExceeded(step.status()) && !deadline.passed()) continue;
      if (!absl::IsDeadlineExceeded(step.status())) {
        fetching_since_.reset();
      } else if (!fetching_since_) {
        fetching_since_ = Deadline::Now();
      }
      QS_RETURN_IF_ERROR(step.status());
      if (step->has_value()) return **std::move(step);
      if (!moved) nothing_at_ = publications;
      if (deadline.passed()) {
        QS_RETURN_IF_ERROR(core_->CheckReached(0));
        return absl::DeadlineExceededError("no change within the timeout");
      }
      if (!moved) registration_.Await(nothing_at_, deadline);
    }
  }

  std::optional<Cursor> cursor() const override {
    const std::optional<Cursor> place = left_to_registry_ ? registration_.place() : std::nullopt;
    return place ? place : cursor_;
  }

  void Cancel() override { registration_.Cancel(); }

  void OnReady(std::function<void()> ready) override {
    left_to_registry_ = true;
    if (!fetching_since_) return registration_.OnReady(nothing_at_, std::move(ready));
    // Nothing tells a watcher that a fetch has ended, so it looks again, less and less often.
    constexpr absl::Duration kShortestPause = absl::Microseconds(200);
    constexpr absl::Duration kLongestPause = absl::Milliseconds(50);
    registration_.OnWake(std::move(ready));
    if (fetch_timer_) Runtime::System().CancelTimer(*fetch_timer_);
    fetch_timer_ = Runtime::System().RunAt(
        Deadline::After(std::clamp(fetching_since_->elapsed() / 2, kShortestPause, kLongestPause)),
        fetch_timer_guard_.Wrap([this] { registration_.Wake(); }));
  }

 private:
  absl::Status CheckUsable() const {
    if (core_->closed()) return ClosedError();
    if (registration_.cancelled()) return absl::CancelledError("the watcher was cancelled");
    if (options_.max_age == absl::InfiniteDuration() || !core_->ready()) return absl::OkStatus();
    return CheckAge(*core_, {.max_age = options_.max_age});
  }

  // Sets `moved` if it has read entries outside the prefix, and there may be more.
  Step TakeStep(Deadline deadline, bool& moved) {
    const uint64_t changes = core_->notifier().changes();
    Step step = cursor_ ? NextBatch(deadline, moved) : NextContents(deadline);
    // OutOfRange means that the log was trimmed, the snapshot expired, or a value that a proxy
    // needs has left its replicas' history. The watch starts over, unless it was sending contents
    // and nothing has been committed since: those would fail again in the same way.
    if (absl::IsOutOfRange(step.status()) && (cursor_ || changes > contents_changes_)) {
      return Reset();
    }
    return step;
  }

  StoredEvent Reset() {
    cursor_.reset();
    contents_.reset();
    batch_ = PendingItems();
    registration_.Forget();
    return {Kind::kReset};
  }

  void MoveTo(uint64_t database_serial, const Cursor& cursor) {
    cursor_ = cursor;
    registration_.MoveTo(database_serial, cursor);
  }

  Step NextContents(Deadline deadline) {
    if (contents_ == nullptr) {
      contents_changes_ = core_->notifier().changes();
      hold_->Renew(core_->index());
      QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database, core_->db().Readable());
      QS_ASSIGN_OR_RETURN(View view, View::Of(std::move(database)));
      pending_database_ = view.database->serial();
      pending_cursor_ = view.database->lineage()->CursorAt(view.head.index);
      contents_ = ScanView(core_, std::move(view),
                           {.prefix = options_.prefix, .keys_only = options_.keys_only});
    }
    hold_->Renew(pending_cursor_.index);
    QS_ASSIGN_OR_RETURN(std::vector<StoredItem> page, contents_->NextPage(deadline));
    if (!page.empty()) return StoredEvent{Kind::kContents, std::move(page)};
    contents_.reset();
    MoveTo(pending_database_, pending_cursor_);
    return StoredEvent{Kind::kSynced, {}, pending_cursor_};
  }

  Step NextBatch(Deadline deadline, bool& moved) {
    // The registry moves a sleeping watcher's place past writes outside its prefix. That place is
    // read before the database's index, so that it cannot be ahead of that index.
    if (const std::optional<Cursor> place = registration_.place()) cursor_ = place;
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_->db().Readable());
    const Index last = database->index();
    const std::shared_ptr<const Lineage> lineage = database->lineage();
    // The contents may have come from a snapshot that included a commit which index() does not show
    // yet. The cursor is then only a moment ahead, so the watcher waits.
    if (cursor_->index > last && database->CheckReached(cursor_->index).ok()) return std::nullopt;
    if (cursor_->index > last || cursor_->generation > lineage->generation()) {
      // The cursor is ahead of this node. A follower may still catch up with it, unless a later
      // generation has discarded that part of history.
      const bool reachable = !core_->sole_root() && (cursor_->generation >= lineage->generation() ||
                                                     lineage->Contains(*cursor_));
      return reachable ? Step(std::nullopt) : Reset();
    }
    if (!lineage->Contains(*cursor_)) return Reset();
    MoveTo(database->serial(), lineage->CursorAt(cursor_->index));
    // Now that the registry has been told this place, it may know of later entries to skip.
    if (const Cursor place = *registration_.place(); place.index <= last) cursor_ = place;

    if (pending_database_ != database->serial()) batch_ = PendingItems();
    if (batch_.empty() && cursor_->index < last) {
      const absl::Status status = FindBatch(*database, *lineage, last);
      MoveTo(database->serial(), *cursor_);
      QS_RETURN_IF_ERROR(status);
      moved = cursor_->index < last;
    }
    if (batch_.empty()) return std::nullopt;
    QS_ASSIGN_OR_RETURN(std::vector<StoredItem> changes,
                        batch_.Complete(*core_, *database, {.store = false}, deadline));
    MoveTo(database->serial(), pending_cursor_);
    return StoredEvent{Kind::kBatch, std::move(changes), pending_cursor_};
  }

  // Moves the cursor up to the next entry that touches the prefix, and makes that the batch. It may
  // stop short of both that entry and `last`.
  absl::Status FindBatch(const Database& database, const Lineage& lineage, Index last) {
    constexpr size_t kBytesPerStep = size_t{4} << 20;  // Between looks at the deadline.
    size_t bytes = 0;
    std::optional<ReadLimiter::Claim> claim;
    if (ReadMeter::Current() == nullptr) claim.emplace(EmbeddedLimiter());
    const auto visit = [&](const LogEntry& entry, size_t size) -> absl::StatusOr<bool> {
      QS_ASSIGN_OR_RETURN(PendingItems changes, Select(database, entry));
      if (changes.empty()) {
        cursor_ = lineage.CursorAt(entry.index);
        return (bytes += size) < kBytesPerStep && entry.index < last;
      }
      pending_cursor_ = lineage.CursorAt(entry.index);
      pending_database_ = database.serial();
      batch_ = std::move(changes);
      return false;
    };
    const auto visit_encoded = [&](std::string_view encoded) -> absl::StatusOr<bool> {
      QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
      return visit(entry, encoded.size());
    };
    absl::StatusOr<bool> more = true;
    while (more.value_or(false)) {
      const auto kept = core_->log_tail().Find(database, cursor_->index + 1);
      if (kept == nullptr) break;
      more = visit(kept->decoded, kept->encoded.size());
    }
    absl::Status status = more.value_or(false)
                              ? database.ReadLog(cursor_->index + 1, last, visit_encoded)
                              : more.status();
    if (batch_.empty()) ReadMeter::Current()->Release();  // The watcher may wait a while now.
    return status;
  }

  absl::StatusOr<PendingItems> Select(const Database& database, const LogEntry& entry) const {
    size_t count = 0;
    size_t bytes = 0;
    for (const Mutation& mutation : entry.mutations) {
      if (!mutation.key.starts_with(options_.prefix)) {
        if (mutation.key > options_.prefix) break;
        continue;
      }
      ++count;
      bytes += sizeof(StoredItem) + mutation.key.size();
    }
    ReadMeter::ChargeAnswer(bytes);
    PendingItems changes;
    changes.Reserve(count);
    for (const auto& [key, record] : entry.mutations) {
      if (changes.size() == count) break;
      if (!key.starts_with(options_.prefix)) continue;
      Lookup found;
      if (record && options_.keys_only) {
        found = Lookup(StoredEntry{.bytes = {}, .index = entry.index});
      } else if (record) {
        QS_ASSIGN_OR_RETURN(found, database.Resolve(key, *record, nullptr));
      }
      changes.Add(std::string(key), std::move(found));
    }
    return changes;
  }

  const std::shared_ptr<Core> core_;
  const WatchOptions options_;
  std::optional<Cursor> cursor_;  // None while the contents are being sent.
  const std::shared_ptr<LogHolds::Hold> hold_;
  const LogTail::Subscription tail_subscription_;
  WatchRegistry::Registration registration_;
  // The registry's publications() before the last step, if that found nothing to do.
  std::optional<uint64_t> nothing_at_;
  // OnReady was called since the last Next, so the cursor moves without one.
  bool left_to_registry_ = false;

  // The contents or the batch that is under way, and the cursor after it.
  std::unique_ptr<ItemSource> contents_;
  uint64_t contents_changes_ = 0;  // CommitNotifier::changes() when the contents began.
  PendingItems batch_;
  Cursor pending_cursor_;
  uint64_t pending_database_ = 0;  // The serial of the database that they are from.

  std::optional<Deadline> fetching_since_;  // When a Next first timed out on the current fetch.
  std::optional<TimerId> fetch_timer_;
  CallbackGuard fetch_timer_guard_;
};

}  // namespace

std::unique_ptr<EventSource> OpenWatch(std::shared_ptr<Core> core, const WatchOptions& options) {
  return std::make_unique<LocalWatch>(std::move(core), options);
}

}  // namespace qs::internal
