#include "cli/edit_writer.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr size_t kPartEdits = 20'000;

bool IsRefusal(const absl::Status& error) {
  return absl::IsFailedPrecondition(error) || absl::IsInvalidArgument(error) ||
         absl::IsPermissionDenied(error) || absl::IsUnauthenticated(error) ||
         absl::IsNotFound(error) || absl::IsAborted(error) || absl::IsUnimplemented(error);
}

}  // namespace

EditWriter::EditWriter(Writer& writer, Batch blank, Parts parts,
                       std::optional<Batch::PrefixCondition> unchanged)
    : writer_(writer), blank_(std::move(blank)), parts_(parts), unchanged_(std::move(unchanged)) {}

absl::Status EditWriter::Add(Edit edit) {
  pending_bytes_ += edit.size_bytes();
  pending_.push_back(std::move(edit));
  if (parts_ == Parts::kIfNeeded) parts_ = PartsFor(pending_bytes_);
  while (parts_ == Parts::kAlways &&
         (pending_bytes_ >= kPartBytes || pending_.size() >= kPartEdits)) {
    QS_RETURN_IF_ERROR(CommitPart());
  }
  return absl::OkStatus();
}

absl::Status EditWriter::Finish() {
  if (parts_ != Parts::kAlways && !pending_.empty()) {
    const absl::Status status = CommitWhole();
    // The root has limits that cannot be checked here, such as on the values that a write replaces.
    if (!absl::IsInvalidArgument(status)) return status;
    if (parts_ == Parts::kNever) {
      return Invalid("{}; --allow-parts allows several smaller writes", Message(status));
    }
    if (NextPartSize() == pending_.size()) return status;
    Note(fmt::format(
        "one write was refused, so trying several, between which readers see a mixture: {}",
        Message(status)));
  }
  while (!pending_.empty()) QS_RETURN_IF_ERROR(CommitPart());
  return absl::OkStatus();
}

absl::Status EditWriter::CommitWhole() {
  const absl::Status status = Commit(pending_.size(), unchanged_.has_value());
  if (!unchanged_ || !absl::IsUnimplemented(status)) return status;
  QS_RETURN_IF_ERROR(Commit(pending_.size(), /*prefix_condition=*/false));
  Note("the server is too old to check the whole prefix, so it checked only the keys that changed");
  return absl::OkStatus();
}

size_t EditWriter::NextPartSize() const {
  size_t count = 0;
  for (size_t bytes = 0; count < std::min(pending_.size(), kPartEdits) && bytes < kPartBytes;) {
    bytes += pending_[count++].size_bytes();
  }
  return count;
}

absl::Status EditWriter::CommitPart() { return Commit(NextPartSize(), /*prefix_condition=*/false); }

absl::Status EditWriter::Commit(size_t count, bool prefix_condition) {
  Batch batch = blank_;
  if (prefix_condition) batch.RequireUnchanged(unchanged_->prefix, unchanged_->since);
  const absl::Time now = absl::Now();
  for (size_t i = 0; i < count; ++i) {
    const Edit& edit = pending_[i];
    if (!prefix_condition && edit.seen_index) batch.RequireIndex(edit.key, *edit.seen_index);
    if (!edit.value) {
      batch.Delete(edit.key);
    } else if (edit.expires == absl::InfiniteFuture()) {
      batch.Put(edit.key, *edit.value);
    } else {
      // Its time may have come since it was read, and a time to live must be positive.
      batch.Put(edit.key, *edit.value, std::max(edit.expires - now, absl::Milliseconds(1)));
    }
  }
  QS_RETURN_IF_ERROR(CheckInterrupt());
  const absl::StatusOr<Index> index = writer_.Write(batch);
  if (!index.ok()) {
    in_doubt_ = IsRefusal(index.status()) ? 0 : count;
    return index.status();
  }
  if (committed_ == 0) first_index_ = *index;
  last_index_ = *index;
  committed_ += count;
  committed_line_ = pending_[count - 1].line;
  for (; count > 0; --count) {
    pending_bytes_ -= pending_.front().size_bytes();
    pending_.pop_front();
  }
  return absl::OkStatus();
}

std::string EditWriter::Committed(std::string_view noun) const {
  const std::string count = Counted(committed_, noun);
  if (committed_ == 0) return count;
  if (first_index_ == last_index_) return fmt::format("{} at index {}", count, last_index_);
  return fmt::format("{} at indexes {} to {}", count, first_index_, last_index_);
}

absl::Status EditWriter::Explain(const absl::Status& error, std::string_view noun) const {
  if (error.ok() || (committed_ == 0 && in_doubt_ == 0)) return NothingWritten(error);
  std::string text = fmt::format("{}; committed {}", Message(error), Committed(noun));
  if (committed_line_ > 0) text += fmt::format(", through the one on line {}", committed_line_);
  if (in_doubt_ > 0) text += fmt::format(", and perhaps the next {}", in_doubt_);
  return {error.code(), text};
}

absl::Status NothingWritten(const absl::Status& error) {
  if (error.ok()) return error;
  return {error.code(), Message(error) + "; nothing was written"};
}

}  // namespace qs::program
