#include "lib/rpc/generation_survey.h"

#include <algorithm>
#include <utility>

#include "lib/rpc/generation_calls.h"

namespace qs::internal {
namespace {

// A busy writer shares one survey among its writes for this long.
constexpr absl::Duration kValidFor = absl::Milliseconds(100);
// A node that is slower than this is not waited for, but its answer counts when it comes.
constexpr absl::Duration kLongestWait = absl::Seconds(2);
constexpr absl::Duration kCallTime = absl::Seconds(10);

// Leaves time for the write itself.
Deadline PartOf(Deadline deadline) {
  return Deadline::After(std::min(kLongestWait, deadline.remaining() / 2));
}

}  // namespace

absl::Status GenerationSurvey::CheckLeads(const RemoteNode& root, const Nodes& nodes, uint64_t seen,
                                          Deadline deadline) {
  {
    MutexLock lock(state_->mu);
    if (!state_->valid_until.passed() && Judge(root, seen).ok()) return absl::OkStatus();
  }
  AskAll(nodes, PartOf(deadline));
  DeposeReplaced(nodes, PartOf(deadline));
  MutexLock lock(state_->mu);
  return Judge(root, seen);
}

void GenerationSurvey::NoteSilent(const RemoteNode& node) {
  MutexLock lock(state_->mu);
  state_->answers[node.address()].silent = true;
}

void GenerationSurvey::AskAll(const Nodes& nodes, Deadline deadline) {
  Nodes unasked;
  {
    MutexLock lock(state_->mu);
    std::map<std::string, Answer> listed;
    for (const std::shared_ptr<RemoteNode>& node : nodes) {
      Answer& answer = listed[node->address()] = state_->answers[node->address()];
      if (!std::exchange(answer.pending, true)) unasked.push_back(node);
    }
    state_->answers.swap(listed);
  }
  for (const std::shared_ptr<RemoteNode>& node : unasked) {
    ExchangeGeneration(
        node->connection(), {}, Deadline::After(kCallTime),
        [state = state_, address = node->address()](const absl::StatusOr<v1::Generation>& reply) {
          MutexLock lock(state->mu);
          Answer& answer = state->answers[address];
          answer = {reply.value_or(v1::Generation()), /*pending=*/false,
                    /*silent=*/answer.silent && !reply.ok()};
          state->answered.NotifyAll();
        });
  }
  const auto awaited = [](const auto& entry) {
    return entry.second.pending && !entry.second.silent;
  };
  MutexLock lock(state_->mu);
  while (std::ranges::any_of(state_->answers, awaited) &&
         state_->answered.Wait(state_->mu, deadline)) {
  }
  if (deadline.passed()) {
    for (auto& [address, answer] : state_->answers) answer.silent |= answer.pending;
  }
  state_->valid_until = Deadline::After(kValidFor);
}

void GenerationSurvey::DeposeReplaced(const Nodes& nodes, Deadline deadline) {
  for (const std::shared_ptr<RemoteNode>& node : nodes) {
    v1::Generation latest;
    {
      MutexLock lock(state_->mu);
      const Answer& answer = state_->answers[node->address()];
      if (answer.silent || !answer.generation.leads() || answer.generation.number() == 0) continue;
      latest = Latest(answer.generation.database());
      if (latest.number() <= answer.generation.number()) continue;
    }
    // This client passes it over in any case, and the next survey tries again.
    ExchangeGeneration(node->connection(), latest, deadline).IgnoreError();
  }
}

v1::Generation GenerationSurvey::Latest(uint64_t database) const {
  v1::Generation latest;
  latest.set_database(database);
  for (const auto& [address, answer] : state_->answers) {
    const v1::Generation& shown = answer.generation;
    if (database != 0 && shown.database() != database) continue;
    latest.set_number(std::max({latest.number(), shown.number(), shown.deposed_by()}));
  }
  return latest;
}

absl::Status GenerationSurvey::Judge(const RemoteNode& root, uint64_t seen) const {
  const v1::Generation& ours = state_->answers[root.address()].generation;
  // An older server does not answer the survey, but it has shown its generation with the ticket.
  const uint64_t number = std::max(ours.number(), root.generation());
  const uint64_t latest = std::max(seen, Latest(ours.database()).number());
  if (number != 0 && number < latest) {
    return absl::FailedPreconditionError(fmt::format(
        "this root is of generation {}, which generation {} has replaced", number, latest));
  }
  for (const auto& [address, answer] : state_->answers) {
    const v1::Generation& theirs = answer.generation;
    if (ours.number() == number && theirs.database() == ours.database() &&
        theirs.number() == number && theirs.id() != ours.id()) {
      return absl::FailedPreconditionError(
          fmt::format("it disagrees with {}: {}", address, DescribeClash(number)));
    }
  }
  return absl::OkStatus();
}

}  // namespace qs::internal
