#include "lib/db/watch.h"

#include <utility>

#include "lib/db/pending_items.h"
#include "lib/db/scan.h"
#include "lib/storage/log_entry.h"
#include "lib/util/read_limiter.h"
#include "lib/util/status.h"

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
        hold_(core_->log_holds().NewHold()) {
    if (cursor_) hold_->Renew(cursor_->index);
  }

  absl::StatusOr<StoredEvent> Next(Deadline deadline) override {
    QS_RETURN_IF_ERROR(core_->WaitFor(0, deadline));
    while (true) {
      const uint64_t changes = core_->notifier().changes();
      const std::optional<Cursor> before = cursor_;
      Step step = cursor_ ? NextBatch(deadline) : NextContents(deadline);
      // OutOfRange means that the log was trimmed, the snapshot expired, or a value that a proxy
      // needs has left its replicas' history. The watch starts over, unless it was sending contents
      // and nothing has been committed since: those would fail again in the same way.
      if (absl::IsOutOfRange(step.status()) && (cursor_ || changes != contents_changes_))
        return Reset();
      QS_RETURN_IF_ERROR(step.status());
      if (step->has_value()) return **std::move(step);
      if (cursor_ == before) {
        Waiter(core_->notifier(), CommitNotifier::kChange)
            .Await([&] { return core_->notifier().changes() != changes; }, deadline);
      }
      if (core_->closed()) return ClosedError();
      if (deadline.passed()) return absl::DeadlineExceededError("no change within the timeout");
    }
  }

  std::optional<Cursor> cursor() const override { return cursor_; }

 private:
  StoredEvent Reset() {
    cursor_.reset();
    contents_.reset();
    batch_ = PendingItems();
    return {Kind::kReset};
  }

  Step NextContents(Deadline deadline) {
    if (contents_ == nullptr) {
      contents_changes_ = core_->notifier().changes();
      hold_->Renew(core_->index());
      QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database, core_->db().Readable());
      QS_ASSIGN_OR_RETURN(View view, View::Of(std::move(database)));
      pending_cursor_ = view.database->lineage()->CursorAt(view.head.index);
      contents_ = ScanView(core_, std::move(view),
                           {.prefix = options_.prefix, .keys_only = options_.keys_only});
    }
    hold_->Renew(pending_cursor_.index);
    QS_ASSIGN_OR_RETURN(std::vector<StoredItem> page, contents_->NextPage(deadline));
    if (!page.empty()) return StoredEvent{Kind::kContents, std::move(page)};
    contents_.reset();
    cursor_ = pending_cursor_;
    return StoredEvent{Kind::kSynced, {}, pending_cursor_};
  }

  Step NextBatch(Deadline deadline) {
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_->db().Readable());
    const Index last = database->index();
    const std::shared_ptr<const Lineage> lineage = database->lineage();
    // The snapshot may have included a commit that index() does not show yet.
    if (cursor_->index > last && database->CheckReached(cursor_->index).ok()) return std::nullopt;
    if (cursor_->index > last || cursor_->generation > lineage->generation()) {
      // The cursor is ahead of this node. A follower may still catch up with it, unless a later
      // generation has discarded that part of history.
      const bool reachable = !core_->sole_root() && (cursor_->generation >= lineage->generation() ||
                                                     lineage->Contains(*cursor_));
      return reachable ? Step(std::nullopt) : Reset();
    }
    if (!lineage->Contains(*cursor_)) return Reset();
    hold_->Renew(cursor_->index);

    if (batch_database_ != database->serial()) batch_ = PendingItems();
    if (batch_.empty()) QS_RETURN_IF_ERROR(FindBatch(*database, *lineage, last));
    if (batch_.empty()) return std::nullopt;
    QS_ASSIGN_OR_RETURN(std::vector<StoredItem> changes,
                        batch_.Complete(*core_, *database, {.store = false}, deadline));
    cursor_ = pending_cursor_;
    return StoredEvent{Kind::kBatch, std::move(changes), pending_cursor_};
  }

  // Moves the cursor up to the next entry that touches the prefix, and makes that the batch.
  absl::Status FindBatch(const Database& database, const Lineage& lineage, Index last) {
    constexpr size_t kBytesPerStep = size_t{4} << 20;  // Between looks at the deadline.
    size_t bytes = 0;
    cursor_ = lineage.CursorAt(cursor_->index);
    std::optional<ReadLimiter::Claim> claim;
    if (ReadMeter::Current() == nullptr) claim.emplace(EmbeddedLimiter());
    absl::Status status = database.ReadLog(
        cursor_->index + 1, last, [&](std::string_view encoded) -> absl::StatusOr<bool> {
          QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
          QS_ASSIGN_OR_RETURN(PendingItems changes, Select(database, entry));
          if (changes.empty()) {
            cursor_ = lineage.CursorAt(entry.index);
            return (bytes += encoded.size()) < kBytesPerStep;
          }
          pending_cursor_ = lineage.CursorAt(entry.index);
          batch_ = std::move(changes);
          batch_database_ = database.serial();
          return false;
        });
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

  // The contents or the batch that is under way, and the cursor after it.
  std::unique_ptr<ItemSource> contents_;
  uint64_t contents_changes_ = 0;  // CommitNotifier::changes() when the contents began.
  PendingItems batch_;
  uint64_t batch_database_ = 0;
  Cursor pending_cursor_;
};

}  // namespace

std::unique_ptr<EventSource> OpenWatch(std::shared_ptr<Core> core, const WatchOptions& options) {
  return std::make_unique<LocalWatch>(std::move(core), options);
}

}  // namespace qs::internal
