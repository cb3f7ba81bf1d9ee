#include "lib/rpc/client/generation_survey.h"

#include <algorithm>
#include <utility>

#include "lib/rpc/client/generation_calls.h"
#include "lib/storage/generation_step.h"

namespace qs::internal {
namespace {

// A busy writer shares one survey among its writes for this long.
constexpr absl::Duration kValidFor = absl::Milliseconds(100);
// A node that is slower than this is not waited for, but its answer counts when it comes.
constexpr absl::Duration kLongestWait = absl::Seconds(2);
constexpr absl::Duration kCallTime = absl::Seconds(10);

// Leaves time for the read or write itself.
Deadline PartOf(Deadline deadline) {
  return Deadline::After(std::min(kLongestWait, deadline.remaining() / 2));
}

bool MayWrite(const RemoteNode& node, Deadline deadline) {
  // Only a writer may announce a generation. One of database 0 deposes nobody, so it tests that
  // right.
  v1::Generation question;
  question.set_number(1);
  return ExchangeGeneration(node.connection(), question, deadline).ok();
}

}  // namespace

absl::Status GenerationSurvey::CheckLeads(const RemoteNode& root, const Nodes& nodes, uint64_t seen,
                                          Deadline deadline) {
  {
    MutexLock lock(state_->mu);
    if (!state_->valid_until.passed() && CheckLatest(root, seen).ok()) return absl::OkStatus();
  }
  AskAndWait(nodes, PartOf(deadline));
  DeposeReplaced(nodes, PartOf(deadline));
  MutexLock lock(state_->mu);
  return CheckLatest(root, seen);
}

void GenerationSurvey::NoteSilent(const RemoteNode& node) {
  MutexLock lock(state_->mu);
  state_->answers[node.address()].silent = true;
}

bool GenerationSurvey::StartFirst(const Nodes& nodes) {
  if (state_->first_ended.is_open() || nodes.size() < 2) return false;
  if (!state_->first_begun) Ask(nodes);
  return true;
}

void GenerationSurvey::BeforeRead(const Nodes& nodes, Deadline deadline) {
  if (StartFirst(nodes)) state_->first_ended.Wait(PartOf(deadline));
}

void GenerationSurvey::BeforeRead(const Nodes& nodes, Deadline deadline, Task then) {
  if (!StartFirst(nodes)) return then();
  state_->first_ended.WaitAsync(PartOf(deadline), std::move(then));
}

GenerationSurvey::Nodes GenerationSurvey::TakeReplaced(const Nodes& nodes) {
  Nodes replaced;
  if (!state_->changed) return replaced;
  MutexLock lock(state_->mu);
  state_->changed = false;
  for (const std::shared_ptr<RemoteNode>& node : nodes) {
    const v1::Generation& shown = state_->answers[node->address()].generation;
    if (shown.number() != 0 && Latest(shown) > shown.number()) replaced.push_back(node);
  }
  return replaced;
}

void GenerationSurvey::Ask(const Nodes& nodes) {
  if (!state_->first_begun.exchange(true)) {
    Runtime::System().RunAt(Deadline::After(kLongestWait),
                            [ended = state_->first_ended] { ended.Open(); });
  }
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
          bool last = false;
          {
            MutexLock lock(state->mu);
            Answer& answer = state->answers[address];
            if (reply.ok() && reply->number() != answer.generation.number()) state->changed = true;
            answer = {reply.value_or(v1::Generation()), /*pending=*/false,
                      /*silent=*/answer.silent && !reply.ok()};
            state->answered.NotifyAll();
            last = std::ranges::none_of(state->answers,
                                        [](const auto& entry) { return entry.second.pending; });
          }
          if (last) state->first_ended.Open();
        });
  }
}

void GenerationSurvey::AskAndWait(const Nodes& nodes, Deadline deadline) {
  Ask(nodes);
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
  std::vector<v1::Generation> shown;
  {
    MutexLock lock(state_->mu);
    for (const std::shared_ptr<RemoteNode>& node : nodes) {
      const Answer& answer = state_->answers[node->address()];
      shown.push_back(answer.silent ? v1::Generation() : answer.generation);
    }
  }
  for (size_t root = 0; root < nodes.size(); ++root) {
    if (!shown[root].leads() || shown[root].number() == 0) continue;
    v1::Generation news = shown[root];
    for (size_t witness = 0; witness < nodes.size(); ++witness) {
      const uint64_t later = Successor(shown[root], shown[witness]);
      // The witness is believed only if this client may write there too. Otherwise any node in its
      // list could use the client's right to write to depose the root.
      if (later > news.number() && MayWrite(*nodes[witness], deadline)) news.set_number(later);
    }
    if (news.number() == shown[root].number()) continue;
    // If this fails, the client still avoids that root, and the next survey tries again.
    ExchangeGeneration(nodes[root]->connection(), news, deadline).IgnoreError();
  }
}

uint64_t GenerationSurvey::Successor(const v1::Generation& ours, const v1::Generation& theirs) {
  if (ours.database() != 0 && theirs.database() != ours.database()) return 0;
  const uint64_t number = std::max(theirs.number(), theirs.deposed_by());
  return CheckGenerationStep(ours.number(), number).ok() ? number : 0;
}

uint64_t GenerationSurvey::Latest(const v1::Generation& ours) const {
  uint64_t latest = 0;
  for (const auto& [address, answer] : state_->answers) {
    latest = std::max(latest, Successor(ours, answer.generation));
  }
  return latest;
}

absl::Status GenerationSurvey::CheckLatest(const RemoteNode& root, uint64_t seen) const {
  const v1::Generation& ours = state_->answers[root.address()].generation;
  // An older server does not answer the survey, but it has shown its generation with the ticket.
  const uint64_t number = std::max(ours.number(), root.generation());
  const uint64_t latest = std::max(seen, Latest(ours));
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
