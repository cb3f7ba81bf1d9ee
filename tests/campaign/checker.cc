#include "tests/campaign/checker.h"

#include <algorithm>
#include <utility>

#include "lib/util/status.h"

namespace qs::campaign {

using internal::Annotate;
using internal::Quote;

Point Floor::Get() const {
  if (root_) return history_.committed();
  const std::lock_guard lock(mu_);
  return point_;
}

void Floor::Raise(Point point) {
  {
    const std::lock_guard lock(mu_);
    if (point <= point_) return;
    point_ = point;
  }
  history_.NoteSeen(point);
}

absl::StatusOr<Point> ExplainGet(const History& history, Point floor, const Answer& answer) {
  return ExplainTogether(history, floor, {&answer, 1});
}

absl::StatusOr<Point> ExplainTogether(const History& history, Point floor,
                                      std::span<const Answer> answers) {
  // Each answer in turn moves the point to the next at which it holds, until all hold at one.
  Point point = floor;
  for (size_t fitting = 0, i = 0; fitting < answers.size(); i = (i + 1) % answers.size()) {
    if (const std::optional<Index> index = history.FirstMatch(point, answers[i])) {
      fitting = *index == point.index ? fitting + 1 : 1;
      point.index = *index;
      continue;
    }
    fitting = 0;
    point = {point.generation + 1, 0};
    if (point > history.committed()) {
      return Annotate(history.Compare(floor, answers, false), "no point from the floor on fits");
    }
  }
  return point;
}

absl::StatusOr<Point> ExplainCurrent(const History& history, Point floor, Index index,
                                     std::span<const Answer> answers, bool keys_only) {
  if (index >= floor.index) return ExplainPast(history, floor, index, answers, keys_only);
  absl::StatusOr<Point> later =
      ExplainPast(history, {floor.generation + 1, 0}, index, answers, keys_only);
  if (later.ok()) return later;
  return absl::InternalError(fmt::format("the index fell to {} from {}", index, ToString(floor)));
}

absl::StatusOr<Point> ExplainPast(const History& history, Point floor, Index index,
                                  std::span<const Answer> answers, bool keys_only) {
  absl::Status first_mismatch;
  uint64_t generation = floor.generation;
  do {
    const absl::Status status = history.Compare({generation, index}, answers, keys_only);
    if (status.ok()) return Point{generation, index};
    first_mismatch.Update(status);
  } while (++generation <= history.committed().generation);
  return first_mismatch;
}

absl::StatusOr<Point> ExplainAge(const History& history, absl::Duration start,
                                 const Position& position) {
  const Point promised = history.AcknowledgedBefore(start - position.age);
  const Point reached{position.generation, position.index};
  if (reached >= promised) return promised;
  return absl::InternalError(fmt::format("an age of {} at {} hides {}",
                                         absl::FormatDuration(position.age), ToString(reached),
                                         ToString(promised)));
}

absl::StatusOr<std::vector<Answer>> ClaimsOfScan(std::string_view prefix, std::vector<Item> items,
                                                 bool complete, const Walk& walk) {
  std::vector<Answer> answers;
  auto item = items.begin();
  const std::span<const std::string> keys = KeysUnder(prefix);
  for (size_t i = 0; i < keys.size(); ++i) {
    const std::string& key = keys[walk.reverse ? keys.size() - 1 - i : i];
    if (walk.sought && (walk.reverse ? key > *walk.sought : key < *walk.sought)) continue;
    if (item == items.end() && !complete) break;
    answers.push_back({key, std::nullopt});
    if (item != items.end() && item->key == key) answers.back().entry = std::move(item++->entry);
  }
  if (item == items.end()) return answers;
  return absl::InternalError(
      fmt::format("key {}, item {} of {} and after {}, is out of order, repeated or not under {}",
                  Quote(item->key), item - items.begin(), items.size(),
                  Quote(item == items.begin() ? "" : std::prev(item)->key), Quote(prefix)));
}

absl::Status CheckError(const absl::Status& error) {
  if (absl::IsUnavailable(error) || absl::IsDeadlineExceeded(error) || absl::IsOutOfRange(error) ||
      absl::IsResourceExhausted(error) || absl::IsCancelled(error)) {
    return absl::OkStatus();
  }
  return Annotate(error, "no fault explains this error");
}

const WatchOptions& WatchChecker::Resume() {
  contents_.clear();
  return options_;
}

void WatchChecker::StartOver() {
  contents_.clear();
  options_.after.reset();
}

absl::Status WatchChecker::CheckNothingSkipped(uint64_t generation, Index last) const {
  if (!cursor()) return absl::InternalError("the watch moved on before it was synced");
  const Point from{cursor()->generation, cursor()->index};
  if (last < from.index || generation < from.generation) {
    return absl::InternalError("the watch went back from " + ToString(from));
  }
  if (!history_.Contains(generation, from)) {
    return absl::InternalError(fmt::format(
        "the watch went from {} into generation {} with no reset", ToString(from), generation));
  }
  for (Point point{generation, from.index + 1}; point.index <= last; ++point.index) {
    if (history_.Changes(point, options_.prefix, true) != std::vector<Change>()) {
      return absl::InternalError("the watch skipped " + ToString(point));
    }
  }
  return absl::OkStatus();
}

absl::Status WatchChecker::Accept(const WatchEvent& event) {
  using enum WatchEvent::Kind;
  const Point point{event.cursor.generation, event.cursor.index};
  if (event.kind == kReset) {
    StartOver();
  } else if (event.kind == kBatch) {
    QS_RETURN_IF_ERROR(CheckNothingSkipped(point.generation, point.index - 1));
    if (history_.Changes(point, options_.prefix, options_.keys_only) != event.changes) {
      return absl::InternalError("the watch's batch is not the write at " + ToString(point));
    }
    options_.after = event.cursor;
  } else if (cursor()) {
    return absl::InternalError("the watch sent contents with no reset");
  } else if (event.kind == kContents) {
    for (auto& [key, entry] : event.changes) {
      if (!entry) return absl::InternalError("the watch's contents hold a delete");
      contents_.push_back({key, *entry});
    }
  } else {
    QS_ASSIGN_OR_RETURN(const std::vector<Answer> answers,
                        ClaimsOfScan(options_.prefix, std::exchange(contents_, {}), true));
    QS_RETURN_IF_ERROR(history_.Compare(point, answers, options_.keys_only));
    options_.after = event.cursor;
  }
  return absl::OkStatus();
}

absl::Status WatchChecker::AcceptCursor(const std::optional<Cursor>& cursor) {
  if (cursor == options_.after) return absl::OkStatus();
  if (!cursor) return absl::InternalError("the watch lost its cursor with no reset");
  QS_RETURN_IF_ERROR(CheckNothingSkipped(cursor->generation, cursor->index));
  options_.after = cursor;
  return absl::OkStatus();
}

}  // namespace qs::campaign
