#include "tests/campaign/attached_checker.h"

#include <algorithm>
#include <csignal>
#include <exception>

namespace qs::campaign {
namespace {

using Call = AttachedQuery::Call;

struct Kind {
  const char* name;
  uint64_t weight;
  Call call;
  bool has_max_age = false;
};
constexpr Kind kKinds[] = {
    {"qs_get", 10, Call::kGet},
    {"qs_get with max_age", 2, Call::kGet, true},
    {"qs_get_first", 4, Call::kFirst},
    {"qs_get_many", 4, Call::kMany},
    {"qs_get_many with max_age", 1, Call::kMany, true},
    {"qs_get_position", 1, Call::kPosition},
};

AttachedQuery Choose(const Kind& kind, size_t node, bool with_signals, Dice& dice) {
  AttachedQuery query = {.node = node, .call = kind.call, .may_wait = !dice.OneIn(4)};
  if (kind.has_max_age) query.max_age_ms = dice.Between(20, 2000);
  if (kind.call == Call::kPosition) return query;
  query.count = kind.call == Call::kGet ? 1 : dice.Between(2, AttachedQuery::kMostKeys);
  for (size_t i = 0; i < query.count; ++i) query.keys[i] = &PickKey(dice) - Keys().data();
  if (with_signals && dice.OneIn(50)) {
    query.signal = dice.OneIn(16) ? SIGKILL : SIGSTOP;
    query.stop_ms = dice.Between(1, dice.OneIn(8) ? 300 : 20);
  }
  return query;
}

absl::Status ErrorOf(const AttachedReply& reply) {
  switch (reply.fields.code) {
    case QS_WOULD_BLOCK:
    case QS_TIMEOUT:
    case QS_STALE:
    case QS_UNAVAILABLE:
    case QS_EXHAUSTED:
      return absl::UnavailableError(reply.bytes);
    default:
      return absl::DataLossError(reply.bytes);
  }
}

std::vector<Answer> AnswersOf(const AttachedQuery& query, const AttachedReply& reply) {
  std::vector<Answer> answers(reply.fields.count);
  for (size_t i = 0; i < answers.size(); ++i) {
    answers[i].key = Keys()[query.keys.at(i)];
    const auto& [found, offset, size, index] = reply.fields.values[i];
    if (found) answers[i].entry = Entry{reply.bytes.substr(offset, size), index};
  }
  return answers;
}

// A position promises that later reads are no older.
absl::StatusOr<Point> ExplainPosition(const History& history, absl::Duration start,
                                      const qs_position& got) {
  Position position;
  position.generation = got.generation;
  position.index = got.index;
  position.age = got.age_ms < 0 ? absl::InfiniteDuration() : absl::Milliseconds(got.age_ms);
  const absl::Status status = ExplainAge(history, start, position).status();
  if (!status.ok()) return status;
  return ExplainPast(history, {got.generation, 0}, got.index, {});
}

}  // namespace

Point AttachedChecker::floor(size_t node) const {
  const std::lock_guard lock(mu_);
  return floors_[node];
}

AttachedChecker::Outcome AttachedChecker::Read(size_t node, Dice& dice) try {
  const Kind& kind = dice.Weighted(kKinds);
  const AttachedQuery query = Choose(kind, node, takes_signals(), dice);
  const absl::Duration start = Now();
  Point least = floor(node);
  if (kind.has_max_age) {
    least =
        std::max(least, history_.AcknowledgedBefore(start - absl::Milliseconds(query.max_age_ms)));
  }
  const AttachedReply reply = client_->Read(query);
  const AttachedReply::Fields& got = reply.fields;
  if (got.signal == SIGKILL) {
    const std::lock_guard lock(mu_);
    std::ranges::fill(floors_, Point());
    return {kKilled};
  }
  const char* const call = got.signal == SIGSTOP ? kStopped : kind.name;
  if (got.code < 0) return {call, ErrorOf(reply)};
  if (kind.call == Call::kPosition && got.position.ready == 0) {
    return {call, absl::UnavailableError("not ready")};
  }
  const std::vector<Answer> answers = AnswersOf(query, reply);
  const absl::StatusOr<Point> point =
      kind.call == Call::kPosition ? ExplainPosition(history_, start, got.position)
      : kind.call == Call::kMany   ? ExplainCurrent(history_, least, got.index, answers)
                                   : ExplainTogether(history_, least, answers);
  // The history is not told of the point. After a simulated crash a root runs on for a moment, and
  // its memory may show a write that it will have to commit again.
  const std::lock_guard lock(mu_);
  if (point.ok()) floors_[node] = std::max(floors_[node], *point);
  return {call, {}, point.status(), answers.size()};
} catch (const std::exception& failure) {
  const absl::Status status = absl::InternalError(failure.what());
  return {"attached read", status, status};
}

}  // namespace qs::campaign
