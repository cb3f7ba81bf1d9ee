#include "lib/replication/frame_applier.h"

#include <algorithm>

#include "lib/replication/age_field.h"
#include "lib/storage/transaction.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"
#include "lib/util/test_point.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

absl::Status ApplyEntries(Core& core, std::string_view entries) {
  ByteReader reader(entries);
  const auto append_some = [&](Transaction& transaction) -> absl::Status {
    const std::shared_ptr<const Lineage> lineage = transaction.database().lineage();
    while (!reader.empty() && !transaction.full()) {
      const std::string_view encoded = reader.Bytes();
      QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
      const Head& head = transaction.head();
      if (entry.index != head.index + 1 || entry.epoch != lineage->EpochAt(entry.index) ||
          !Follows(encoded, head.hash)) {
        return absl::FailedPreconditionError(fmt::format(
            "forked or damaged history: the upstream's entry {} does not follow this node's entry "
            "{} by index, epoch and hash; keeping the data held here",
            entry.index, head.index));
      }
      QS_RETURN_IF_ERROR(transaction.Append(entry, encoded));
    }
    return absl::OkStatus();
  };
  while (!reader.empty()) QS_RETURN_IF_ERROR(core.db().Commit(append_some));
  return absl::OkStatus();
}

FrameApplier::FrameApplier(Core& core, bool snapshot_requested)
    : core_(core), copying_(snapshot_requested), send_clock_(core.runtime().Uptime()) {}

absl::Status FrameApplier::Accept(const v1::Frame& frame, const ClockReading& probed) {
  // A negative age would date the view in the future, and it would pass for current until then.
  if (frame.age_micros() < 0) return absl::DataLossError("the upstream reports a negative age");
  // One address may lead to several nodes, each with a clock of its own.
  if (!frame.path().empty() && *frame.path().rbegin() == probed.node) {
    send_clock_.Calibrate(probed.asked_at,
                          probed.shown - absl::Microseconds(frame.requested_micros()));
  }
  const absl::Duration sent_at =
      send_clock_.SentAt(absl::Microseconds(frame.elapsed_micros()), core_.runtime().Uptime());
  QS_RETURN_IF_ERROR(CheckParent(frame));
  QS_RETURN_IF_ERROR(AcceptBody(frame));
  QS_TEST_POINT("a frame is applied and its age not yet noted");
  return NoteProgress({frame.index(), sent_at - AgeOf(frame)});
}

absl::Status FrameApplier::CheckParent(const v1::Frame& frame) {
  if (std::find(frame.path().begin(), frame.path().end(), core_.id()) != frame.path().end()) {
    QS_TEST_POINT("a follower finds a loop");
    return absl::UnavailableError("the upstream follows this node, which makes a loop");
  }
  if (!frame.lineage().empty()) {
    QS_ASSIGN_OR_RETURN(lineage_, Lineage::Decode(frame.lineage()));
    lineage_adopted_ = false;
  }
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  const std::shared_ptr<const Lineage> ours = database->lineage();
  const Index index = database->index();
  QS_ASSIGN_OR_RETURN(const SyncAction action,
                      CompareHistories({*ours, index}, {lineage_, frame.index()}, frame.root()));
  if (copying_) return absl::OkStatus();
  if (action == SyncAction::kResync) {
    QS_TEST_POINT("a follower has writes that a later generation lacks");
    diverged_ = true;
    return absl::OutOfRangeError(
        fmt::format("this node has writes that generation {} lacks", lineage_.generation()));
  }
  // A parent that is behind may not know this node's newest epoch yet.
  if (lineage_adopted_ || lineage_.EpochAt(index) != ours->EpochAt(index)) return absl::OkStatus();
  lineage_adopted_ = true;
  if (lineage_ == *ours) return absl::OkStatus();
  return core_.db().Commit(
      [this](Transaction& transaction) { return transaction.database().SetLineage(lineage_); });
}

absl::Status FrameApplier::AcceptBody(const v1::Frame& frame) {
  if (frame.body_case() == v1::Frame::BODY_NOT_SET) return absl::OkStatus();
  if (frame.has_begin() && copying_ && loader_ == nullptr) {
    QS_ASSIGN_OR_RETURN(loader_, SnapshotLoader::Start(core_, lineage_, frame.begin()));
    return absl::OkStatus();
  }
  if (frame.has_records() && loader_ != nullptr) {
    QS_ASSIGN_OR_RETURN(const std::optional<std::string> records, assembler_.Add(frame.records()));
    return records ? loader_->Add(*records) : absl::OkStatus();
  }
  if (frame.has_end() && loader_ != nullptr) {
    QS_TEST_POINT("a snapshot has arrived");
    QS_RETURN_IF_ERROR(loader_->Finish(frame.end().digest()));
    loader_.reset();
    copying_ = false;
    // The node is not ready until it also has what was written during the copy.
    unreached_.clear();
    // The lineage may have grown during the copy, and the frame's age holds only for the new one.
    return CheckParent(frame);
  }
  if (frame.has_entries() && !copying_) {
    QS_ASSIGN_OR_RETURN(const std::optional<std::string> entries, assembler_.Add(frame.entries()));
    return entries ? ApplyEntries(core_, *entries) : absl::OkStatus();
  }
  return absl::DataLossError("the upstream sent a frame out of turn");
}

absl::Status FrameApplier::NoteProgress(Checkpoint checkpoint) {
  constexpr size_t kMaxUnreached = 256;
  if (unreached_.size() == kMaxUnreached) unreached_.pop_back();
  unreached_.push_back(checkpoint);
  if (copying_ || unreached_.front().index > core_.index()) return absl::OkStatus();

  for (; !unreached_.empty() && unreached_.front().index <= core_.index(); unreached_.pop_front()) {
    core_.freshness().Advance(unreached_.front().fresh_at);
  }
  return core_.db().MarkReady();
}

}  // namespace qs::internal
