#include "lib/proxy/replica_pool.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "lib/base/hash.h"
#include "lib/base/status.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kProbeTimeout = absl::Seconds(2);
constexpr absl::Duration kShortestHedge = absl::Milliseconds(10);
// Rounds of all replicas before an outage is reported. Together they take about a quarter second,
// enough to reconnect to a replica that has just restarted.
constexpr int kRoundsInOutage = 6;

absl::Duration Doubling(absl::Duration first, int times, absl::Duration most) {
  return std::min(first * (int64_t{1} << std::min(times, 20)), most);
}

void Average(absl::Duration& average, absl::Duration sample) {
  average = average == absl::ZeroDuration() ? sample : average + (sample - average) / 8;
}

}  // namespace

struct ReplicaPool::Call {
  // How each replica stands with this call. The later, the more a retry there may help.
  enum class State : uint8_t { kLacking, kFailed, kBehind, kAsked, kUntried };
  struct Attempt {
    State state = State::kUntried;
    Deadline started = Deadline::Now();
    Link::Cancel cancel = nullptr;
  };

  bool Has(State state) const {
    return std::ranges::any_of(attempts, [&](const Attempt& a) { return a.state == state; });
  }
  bool Complete() const {
    return std::ranges::all_of(arrivals, [](const Arrival& a) { return a.bytes != nullptr; });
  }

  // Takes the values that a reply has, and says what became of the others.
  absl::StatusOr<State> Take(const std::vector<size_t>& asked, v1::FetchReply& reply,
                             const std::string& address) {
    if (static_cast<size_t>(reply.values_size()) != asked.size()) {
      return absl::DataLossError("the reply has the wrong number of values");
    }
    State state = State::kLacking;
    for (size_t i = 0; i < asked.size(); ++i) {
      v1::FetchReply::Value& value = *reply.mutable_values(static_cast<int>(i));
      const auto& [key, id] = items[asked[i]].wanted;
      Arrival& arrival = arrivals[asked[i]];
      if (arrival.bytes != nullptr) continue;
      if (value.has_data()) {
        if (!id.Matches(value.data())) return absl::DataLossError("a value fails its checksum");
        arrival = {absl::OkStatus(),
                   std::make_shared<std::string>(std::move(*value.mutable_data()))};
      } else if (id.index > reply.index()) {
        state = State::kBehind;
        arrival.status = absl::UnavailableError(
            fmt::format("{} is only at index {}, before {}", address, reply.index(), id.index));
      } else {
        arrival.status = absl::OutOfRangeError(fmt::format(
            "index {} is too old: {} {}", id.index, address,
            value.other_history() ? "has another history" : "no longer has that version"));
      }
    }
    return state;
  }

  uint64_t database_id = 0;
  std::vector<FetchItem> items;
  Deadline deadline = Deadline::Now();
  OnDone done;
  std::vector<Arrival> arrivals;  // With the latest error for each that is still missing.
  std::vector<Attempt> attempts;  // One for each replica.
  int round = 0;
  TimerId timer;
  bool finished = false;
};

ReplicaPool::ReplicaPool(std::vector<Peer> peers, std::function<uint64_t()> database_id)
    : database_id_(std::move(database_id)), turn_(RandomId() % 1024) {
  for (Peer& peer : peers) {
    Replica& replica = replicas_.emplace_back();
    replica.health.address = std::move(peer.address);
    replica.health.healthy = true;
    replica.link = std::move(peer.link);
  }
}

ReplicaPool::~ReplicaPool() = default;

void ReplicaPool::Stop() {
  gate_.Close();
  MutexLock lock(mu_);
  for (Replica& replica : replicas_) replica.link->Close();
}

void ReplicaPool::Fetch(uint64_t database_id, std::vector<FetchItem> items, Deadline deadline,
                        OnDone done) {
  const auto call = std::make_shared<Call>();
  call->database_id = database_id;
  call->arrivals.resize(items.size());
  call->items = std::move(items);
  call->deadline = deadline;
  call->done = std::move(done);
  MutexLock lock(mu_);
  call->attempts.resize(replicas_.size());
  if (Launch(call)) return;
  for (Arrival& arrival : call->arrivals) {
    arrival.status = absl::UnavailableError("this proxy has no replicas");
  }
  Arm(call, absl::ZeroDuration());
}

std::optional<size_t> ReplicaPool::Choose(const Call& call) {
  Index needed = 0;
  for (const FetchItem& item : call.items) needed = std::max(needed, item.wanted.id.index);
  std::optional<size_t> best;
  std::tuple<bool, bool, absl::Duration> best_cost;
  // Replicas take turns, and one gives up its turn only to another that is clearly better.
  ++turn_;
  for (size_t step = 0; step < replicas_.size(); ++step) {
    const size_t i = (turn_ + step) % replicas_.size();
    if (call.attempts[i].state != Call::State::kUntried) continue;
    const Replica& replica = replicas_[i];
    const bool aside = !replica.health.healthy;
    const bool behind = replica.health.index < needed;
    const absl::Duration wait = replica.health.latency * (replica.outstanding + 1);
    if (!best || std::tuple(aside, behind, 2 * wait + absl::Milliseconds(2)) < best_cost) {
      best = i;
      best_cost = {aside, behind, wait};
    }
  }
  return best;
}

bool ReplicaPool::Launch(const CallPointer& call) {
  const std::optional<size_t> chosen = Choose(*call);
  if (!chosen) return false;
  v1::FetchRequest request;
  request.set_database(call->database_id);
  std::vector<size_t> asked;
  int64_t bytes = 0;
  for (size_t i = 0; i < call->items.size(); ++i) {
    if (call->arrivals[i].bytes != nullptr) continue;
    const FetchItem& item = call->items[i];
    v1::FetchRequest::Version& version = *request.add_versions();
    version.set_key(item.wanted.key);
    version.set_index(item.wanted.id.index);
    version.set_epoch(item.epoch);
    asked.push_back(i);
    bytes += item.wanted.id.length;
  }

  Replica& replica = replicas_[*chosen];
  ++replica.outstanding;
  ++replica.health.calls;
  Call::Attempt& attempt = call->attempts[*chosen] = {Call::State::kAsked};
  attempt.cancel =
      replica.link->Fetch(request, call->deadline,
                          gate_.Wrap([this, call, chosen, asked = std::move(asked)](auto reply) {
                            OnReply(call, *chosen, asked, std::move(reply));
                          }));
  if (call->Has(Call::State::kUntried)) {
    // A large reply is given the time that it takes at 50 MB/s.
    Arm(call, std::clamp(4 * replica.health.latency, kShortestHedge, absl::Seconds(1)) +
                  absl::Microseconds(bytes / 50));
  }
  return true;
}

void ReplicaPool::Arm(const CallPointer& call, absl::Duration delay) {
  CancelTimer(call->timer);
  call->timer = RunAt(Deadline::After(delay), gate_.Wrap([this, call] { OnTimer(call); }));
}

void ReplicaPool::OnTimer(const CallPointer& call) {
  {
    MutexLock lock(mu_);
    if (call->finished) return;
    if (call->Has(Call::State::kAsked)) {
      hedges_ += Launch(call) ? 1 : 0;
      return;
    }
    if (Continue(call)) return;
    call->finished = true;
  }
  Finish(*call);
}

void ReplicaPool::OnReply(const CallPointer& call, size_t replica_number,
                          const std::vector<size_t>& asked, absl::StatusOr<v1::FetchReply> reply) {
  {
    MutexLock lock(mu_);
    Replica& replica = replicas_[replica_number];
    Call::Attempt& attempt = call->attempts[replica_number];
    --replica.outstanding;
    attempt.cancel = nullptr;
    // A call that lost to its hedge counts too: it took at least this long.
    if (reply.ok() || call->finished) Average(replica.health.latency, attempt.started.elapsed());
    if (call->finished) return;

    const absl::StatusOr<Call::State> state =
        reply.ok() ? call->Take(asked, *reply, replica.health.address) : reply.status();
    attempt.state = state.value_or(Call::State::kFailed);
    if (state.ok()) {
      replica.health.index = reply->index();
      replica.health.healthy = true;
      replica.strikes = 0;
    } else {
      Strike(replica, state.status());
      // Whatever the replica said, to the reader it is an outage unless the data was wrong.
      const absl::Status why = Annotate(state.status(), replica.health.address);
      const bool plain = absl::IsDataLoss(why) || absl::IsDeadlineExceeded(why);
      for (Arrival& arrival : call->arrivals) {
        if (arrival.bytes == nullptr && !absl::IsOutOfRange(arrival.status)) {
          arrival.status = plain ? why : absl::UnavailableError(why.message());
        }
      }
    }
    if (!call->Complete() && Continue(call)) return;
    call->finished = true;
  }
  Finish(*call);
}

bool ReplicaPool::Continue(const CallPointer& call) {
  using State = Call::State;
  if (call->deadline.passed()) return false;
  if (Launch(call)) {
    ++retries_;
    return true;
  }
  // A replica that is behind is waited for, even while another has yet to answer.
  const bool hopeful =
      call->Has(State::kBehind) || (call->Has(State::kFailed) && call->round + 1 < kRoundsInOutage);
  if (!hopeful) return call->Has(State::kAsked);
  for (Call::Attempt& attempt : call->attempts) {
    if (attempt.state == State::kBehind || attempt.state == State::kFailed) attempt = {};
  }

  Arm(call, Doubling(absl::Milliseconds(8), call->round++, absl::Milliseconds(128)));
  return true;
}

void ReplicaPool::Finish(Call& call) {
  std::vector<Link::Cancel> losers;
  {
    MutexLock lock(mu_);
    CancelTimer(call.timer);
    for (Call::Attempt& attempt : call.attempts) {
      if (attempt.cancel) losers.push_back(std::exchange(attempt.cancel, nullptr));
    }
  }
  for (size_t i = 0; i < call.items.size(); ++i) {
    Arrival& arrival = call.arrivals[i];
    if (arrival.bytes != nullptr) continue;
    arrival.status = Annotate(arrival.status, "cannot fetch " + Quote(call.items[i].wanted.key));
  }
  std::exchange(call.done, nullptr)(std::move(call.arrivals));
  for (const Link::Cancel& cancel : losers) cancel();
}

void ReplicaPool::Strike(Replica& replica, const absl::Status& why) {
  ++replica.health.errors;
  replica.health.last_error = Message(why);
  replica.health.healthy = false;
  replica.aside_until =
      Deadline::After(Doubling(absl::Milliseconds(50), replica.strikes++, absl::Seconds(2)));
}

void ReplicaPool::Probe(const std::shared_ptr<void>& done) {
  v1::FetchRequest request;
  request.set_database(database_id_());
  MutexLock lock(mu_);
  for (size_t i = 0; i < replicas_.size(); ++i) {
    if (std::exchange(replicas_[i].probing, true) && done == nullptr) continue;
    const auto on_reply = [this, i, done, known = request.database() != 0,
                           start = Deadline::Now()](absl::StatusOr<v1::FetchReply> reply) {
      MutexLock lock(mu_);
      Replica& replica = replicas_[i];
      replica.probing = false;
      if (!reply.ok()) return Strike(replica, reply.status());
      if (known) replica.health.index = reply->index();
      // Also brings back the average of a replica that is no longer chosen for having been slow.
      if (start.elapsed() < replica.health.latency) {
        replica.health.latency = (replica.health.latency + start.elapsed()) / 2;
      }
      if (done != nullptr || replica.aside_until.passed()) replica.health.healthy = true;
    };
    replicas_[i].link->Fetch(request, Deadline::After(kProbeTimeout), gate_.Wrap(on_reply));
  }
}

Index ReplicaPool::newest_index() const {
  MutexLock lock(mu_);
  Index newest = 0;
  for (const Replica& replica : replicas_) newest = std::max(newest, replica.health.index);
  return newest;
}

void ReplicaPool::Report(NodeStats& stats) const {
  MutexLock lock(mu_);
  stats.fetch_retries = retries_;
  stats.fetch_hedges = hedges_;
  for (const Replica& replica : replicas_) stats.replicas.push_back(replica.health);
}

}  // namespace qs::internal
