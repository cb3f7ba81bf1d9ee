#include "lib/db/range_cursor.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace qs::internal {
namespace {

// The first key beyond the range; empty if there is none.
std::string EndOf(const ScanOptions& options) {
  if (options.prefix.empty()) return options.end;
  const std::string end = PrefixEnd(options.prefix);
  return end.empty() || (!options.end.empty() && options.end < end) ? options.end : end;
}

}  // namespace

RangeCursor::RangeCursor(PinnedView& view, const ScanOptions& options)
    : view_(view),
      reverse_(options.reverse),
      bulk_(!options.read.fill_cache),
      begin_(std::max(options.prefix, options.begin)),
      end_(EndOf(options)),
      from_(reverse_ ? end_ : begin_),
      from_excluded_(reverse_),
      at_end_(!end_.empty() && begin_ >= end_) {}

void RangeCursor::Seek(std::string_view key) {
  const bool below = key < begin_ || key.empty();
  const bool above = !end_.empty() && key >= end_;
  const bool before_start = reverse_ ? above : below;
  from_ = before_start ? (reverse_ ? end_ : begin_) : key;
  from_excluded_ = reverse_ && above;
  at_end_ = (reverse_ ? below : above) || (!end_.empty() && begin_ >= end_);
  place_ = Place::kElsewhere;
}

void RangeCursor::Pause() {
  std::exchange(saw_large_record_, false) ? lease_.Discard() : lease_.Return();
}

absl::Status RangeCursor::BorrowIterator() {
  using enum Engine::Iterator::Bounded;
  QS_ASSIGN_OR_RETURN(const auto view, view_.Use());
  // The walk starts inside the range, so only the side that it moves towards needs a bound.
  const bool bounded = !(reverse_ ? begin_ : end_).empty();
  const IteratorPool::Kind kind = {view_.index(), bulk_,
                                   bounded ? (reverse_ ? kBelow : kAbove) : kNowhere};
  view->database->engine().iterators().Lend(lease_, kind, view->snapshot);
  place_ = Place::kElsewhere;
  return absl::OkStatus();
}

void RangeCursor::MoveToNextRecord(Engine::Iterator& it) {
  const Place place = std::exchange(place_, Place::kOnIt);
  if (place == Place::kOnIt) return;
  if (place == Place::kElsewhere) {
    it.SetBound(reverse_ ? begin_ : end_);
    if (!reverse_) {
      it.Seek(from_);
    } else if (from_.empty()) {
      it.SeekToLast();
    } else {
      it.SeekAtOrBefore(from_);
    }
    if (!from_excluded_ || !it.valid() || it.key() != from_) return;
  }
  reverse_ ? it.Previous() : it.Next();
}

}  // namespace qs::internal
