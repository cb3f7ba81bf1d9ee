// The follower's and the replica pool's decisions, by table. No thread, clock or network is used.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lib/proxy/replica_pool_state.h"
#include "lib/replication/follower_state.h"
#include "lib/testing/network.h"
#include "lib/util/hash.h"

namespace qs::internal {
namespace {

using ::absl::Milliseconds;
using ::absl::Seconds;

// An event, and the actions that must follow it, in words.
template <typename Model>
struct Step {
  std::function<std::string(Model&)> event;
  const char* want;
};

template <typename Model>
struct Scenario {
  const char* name;
  std::vector<std::string> peers;
  std::vector<Step<Model>> steps;
};

template <typename Model>
void Play(const std::vector<Scenario<Model>>& scenarios) {
  for (const Scenario<Model>& scenario : scenarios) {
    Model model(scenario.peers);
    for (size_t i = 0; i < scenario.steps.size(); ++i) {
      const std::string got = scenario.steps[i].event(model);
      EXPECT_EQ(got, scenario.steps[i].want) << scenario.name << ", step " << i + 1;
      if (got != scenario.steps[i].want) break;
    }
  }
}

// A name with "dns" in it stands for a discovered peer, and one with "far" for one in another site.
std::shared_ptr<Peer> NewPeer(const std::string& name, size_t order) {
  static Network unused;
  const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
  Listing listing{{name, has("far")}};
  listing.discovered = has("dns");
  if (!listing.discovered) listing.order = order;
  return std::make_shared<Peer>(Peer{listing, *unused.DialerFor("")(name)});
}

template <typename Model>
Step<Model> Pass(absl::Duration time) {
  return {[time](Model& model) {
            model.now += time;
            return "";
          },
          ""};
}

struct FollowerModel {
  explicit FollowerModel(const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      candidates.push_back({NewPeer(name, candidates.size()),
                            {.status = {},
                             .round_trip = Milliseconds(10) * (candidates.size() + 1),
                             .path = {100 + candidates.size()},
                             .root = true,
                             .generation = 1}});
    }
  }

  // With this id, a move takes two ticks. With the random number 0, every pause is halved.
  FollowerState state{/*self=*/3, /*replica=*/true, {.max_children = 2}};
  std::vector<Candidate> candidates;
  absl::Duration now;
};
using FollowerStep = Step<FollowerModel>;

FollowerStep Choose(const char* want) {
  return {[](FollowerModel& m) -> std::string {
            const auto attempt = m.state.Choose(m.candidates, m.now);
            if (!attempt) return "pause " + absl::FormatDuration(m.state.EndRound(m.candidates, 0));
            return absl::StrCat(attempt->upstream->address(), attempt->bounded ? " bounded" : "",
                                attempt->overflowing ? " overflowing" : "");
          },
          want};
}

enum Kind : uint8_t { kHeartbeat, kStale, kStaleWithMore, kEntries, kRecords, kSnapshotEnd };

FollowerStep Frame(Kind kind, const char* want) {
  return {
      [kind](FollowerModel& m) -> std::string {
        v1::Frame frame;
        frame.add_path(1);
        if (kind != kStale && kind != kStaleWithMore) frame.set_age_micros(0);
        if (kind == kEntries) frame.mutable_entries();
        if (kind == kRecords) frame.mutable_records();
        if (kind == kSnapshotEnd) frame.mutable_end();
        const auto actions = m.state.OnFrame(
            frame,
            {.advanced = kind == kEntries, .caught_up = kind != kRecords && kind != kStaleWithMore},
            [&] { return m.candidates; });
        if (!actions.ok()) return "give up";
        return absl::StrCat(actions->attached ? "attach" : "", actions->leave ? "leave" : "");
      },
      want};
}

FollowerStep End(absl::StatusCode code, Resync resync, const char* want) {
  return {[=](FollowerModel& m) -> std::string {
            using Next = FollowerState::EndActions::Next;
            const auto actions = m.state.OnStreamEnd({code, "why"}, resync, m.candidates, m.now, 0);
            if (actions.next != Next::kBackOff) {
              return actions.next == Next::kResync ? "resync" : "choose";
            }
            return absl::StrCat("pause ", absl::FormatDuration(actions.pause),
                                actions.new_failure ? " log" : "",
                                actions.penalize ? " penalize" : "");
          },
          want};
}
FollowerStep End(absl::StatusCode code, const char* want) {
  return End(code, Resync::kNotNeeded, want);
}

FollowerStep Tick() {
  return {[](FollowerModel& m) {
            const auto parent = std::ranges::find(m.candidates, m.state.parent(), &Candidate::peer);
            m.state.OnTick(*parent, m.candidates, /*generation=*/1, absl::ZeroDuration());
            return "";
          },
          ""};
}

FollowerStep Probed(size_t peer, void (*change)(ProbeResult&)) {
  return {[=](FollowerModel& m) {
            change(m.candidates[peer].probe);
            return "";
          },
          ""};
}

TEST(FollowerState, DecidesAsTheTableSays) {
  using enum absl::StatusCode;
  const auto pass = Pass<FollowerModel>;
  const auto full = [](ProbeResult& probe) { probe.replica_children = 2; };
  const auto slow = [](ProbeResult& probe) { probe.round_trip = Seconds(1); };
  const auto promoted = [](ProbeResult& probe) { probe.generation = 2; };
  Play<FollowerModel>({
      {"upstreams are tried in order, and a failure is logged once",
       {"a", "b"},
       {Choose("a"), End(kUnavailable, "pause 10ms log"), Choose("b"),
        End(kUnavailable, "pause 10ms log"), Choose("pause 10ms"), Choose("a"),
        End(kUnavailable, "pause 10ms")}},
      {"the pause between rounds doubles up to a limit",
       {},
       {Choose("pause 10ms"), Choose("pause 20ms"), Choose("pause 40ms"), Choose("pause 80ms"),
        Choose("pause 160ms"), Choose("pause 320ms"), Choose("pause 500ms"),
        Choose("pause 500ms")}},
      {"progress resets that pause",
       {"a"},
       {Choose("a"), End(kUnavailable, "pause 10ms log"), Choose("pause 10ms"), Choose("a"),
        Frame(kEntries, "attach"), End(kUnavailable, "pause 10ms log"), Choose("pause 10ms")}},
      {"a refusal is penalized",
       {"a"},
       {Choose("a"), End(kFailedPrecondition, "pause 10ms log penalize")}},
      {"the code OutOfRange alone causes no resync",
       {"a"},
       {Choose("a"), End(kOutOfRange, "pause 10ms log")}},
      {"every upstream is asked for the log before a snapshot is taken",
       {"a", "b"},
       {Choose("a"), End(kOutOfRange, Resync::kLogTrimmed, "choose"), Choose("b"),
        End(kOutOfRange, Resync::kLogTrimmed, "resync")}},
      {"a node that has diverged resyncs at once, but only once in an attempt",
       {"a", "b"},
       {Choose("a"), End(kOutOfRange, Resync::kDiverged, "resync"),
        End(kOutOfRange, Resync::kDiverged, "pause 10ms log")}},
      {"so does a damaged one",
       {"a", "b"},
       {Choose("a"), End(kDataLoss, Resync::kDamaged, "resync")}},
      {"a snapshot that fails here is followed by as long a pause",
       {"a"},
       {Choose("a"), Frame(kRecords, ""), pass(Seconds(5)),
        End(kResourceExhausted, "pause 5.01s log")}},
      {"one that the network cuts off is not",
       {"a"},
       {Choose("a"), Frame(kRecords, ""), pass(Seconds(5)), End(kUnavailable, "pause 10ms log")}},
      {"a stale parent is left once it has nothing more",
       {"a", "b"},
       {Choose("a"), Frame(kStaleWithMore, ""), Frame(kStaleWithMore, "attach"),
        Frame(kStale, "give up")}},
      {"a stale parent is better than none", {"a"}, {Choose("a"), Frame(kStale, "attach")}},
      {"a full upstream is overflowed only after three seconds without a parent",
       {"dns1", "dns2"},
       {Probed(0, full), Probed(1, full), Choose("dns1 bounded"),
        End(kUnavailable, "pause 10ms log"), pass(Seconds(3)), Choose("dns2 overflowing")}},
      {"a nearer parent must stay nearer for several ticks",
       {"dns1", "dns2"},
       {Choose("dns1 bounded"), Frame(kHeartbeat, "attach"), Probed(0, slow), Tick(),
        Frame(kHeartbeat, ""), Tick(), Frame(kHeartbeat, "leave"), End(kOk, "choose"),
        Choose("dns2 bounded")}},
      {"a later generation is moved to at once, though not during a snapshot",
       {"a", "b"},
       {Choose("a"), Frame(kHeartbeat, "attach"), Probed(1, promoted), Tick(), Frame(kRecords, ""),
        Frame(kSnapshotEnd, "leave"), End(kOk, "choose"), Choose("b")}},
  });
}

// One call for a value of index 5, with a second to finish. Relays are named "relay".
struct PoolModel {
  explicit PoolModel(const std::vector<std::string>& names) {
    Peers peers[2];
    for (const std::string& name : names)
      peers[name == "relay" ? 1 : 0].push_back(NewPeer(name, 0));
    state.SetPeers(peers[0], peers[1]);
  }

  ReplicaPoolState::Member& member(const std::string& name) const {
    return **std::ranges::find(state.members(), name,
                               [](const auto& member) { return member->health.address; });
  }

  static std::string Describe(const ReplicaPoolState::Actions& actions) {
    std::vector<std::string> words;
    if (actions.ask != nullptr) words.push_back("ask " + actions.ask->health.address);
    if (actions.timer) words.push_back("timer " + absl::FormatDuration(*actions.timer));
    if (actions.finish) words.emplace_back("finish");
    return absl::StrJoin(words, ", ");
  }

  ReplicaPoolState state{/*random=*/1};  // Of two replicas, the first has the first turn.
  ReplicaPoolState::Call call{
      FetchCall(/*database_id=*/1,
                {{{"k", {.index = 5, .length = 5, .checksum = Checksum("value")}}}}, {}),
      Seconds(1)};
  absl::Duration now;
};
using PoolStep = Step<PoolModel>;

PoolStep Start(const char* want) {
  return {[](PoolModel& m) {
            return PoolModel::Describe(m.state.Start(m.call, m.state.RelayFor("k"), m.now));
          },
          want};
}

PoolStep Timer(const char* want) {
  return {[](PoolModel& m) { return PoolModel::Describe(m.state.OnTimer(m.call, m.now)); }, want};
}

enum Answer : uint8_t { kValue, kWrongValue, kExpired, kBehind, kError };

PoolStep Reply(const char* name, Answer answer, const char* want) {
  return {[=](PoolModel& m) {
            absl::StatusOr<v1::FetchReply> reply = v1::FetchReply();
            reply->set_index(answer == kBehind ? 4 : 5);
            v1::FetchReply::Value& value = *reply->add_values();
            if (answer <= kWrongValue) value.set_data(answer == kValue ? "value" : "wrong");
            if (answer == kError) reply = absl::UnavailableError("down");
            return PoolModel::Describe(m.state.OnReply(m.call, m.member(name), {0}, reply, m.now));
          },
          want};
}

PoolStep ProbeSucceeds(const char* name, const char* want) {
  return {[=](PoolModel& m) {
            ReplicaPoolState::OnProbed(m.member(name), absl::OkStatus(), Milliseconds(1), m.now);
            return m.member(name).health.healthy ? "healthy" : "unhealthy";
          },
          want};
}

TEST(ReplicaPoolState, DecidesAsTheTableSays) {
  const auto pass = Pass<PoolModel>;
  Play<PoolModel>({
      {"with no replica, the call ends from a timer", {}, {Start("timer 0"), Timer("finish")}},
      {"the first value ends the call",
       {"a", "b"},
       {Start("ask a, timer 10ms"), Reply("a", kValue, "finish"), Timer("")}},
      {"a late reply is hedged, and the loser changes nothing",
       {"a", "b"},
       {Start("ask a, timer 10ms"), Timer("ask b"), Reply("b", kValue, "finish"),
        Reply("a", kError, "")}},
      {"a wrong value is made good by another replica",
       {"a", "b"},
       {Start("ask a, timer 10ms"), Reply("a", kWrongValue, "ask b"),
        Reply("b", kValue, "finish")}},
      {"a version that every replica has expired is not asked for again",
       {"a", "b"},
       {Start("ask a, timer 10ms"), Reply("a", kExpired, "ask b"), Reply("b", kExpired, "finish")}},
      {"an outage is reported after six rounds",
       {"a"},
       {Start("ask a"), Reply("a", kError, "timer 8ms"), Timer("ask a"),
        Reply("a", kError, "timer 16ms"), Timer("ask a"), Reply("a", kError, "timer 32ms"),
        Timer("ask a"), Reply("a", kError, "timer 64ms"), Timer("ask a"),
        Reply("a", kError, "timer 128ms"), Timer("ask a"), Reply("a", kError, "finish")}},
      {"a replica that is behind is asked until the deadline",
       {"a"},
       {Start("ask a"), Reply("a", kBehind, "timer 8ms"), Timer("ask a"), pass(Seconds(1)),
        Reply("a", kBehind, "finish")}},
      {"another site is asked last",
       {"far", "a"},
       {Start("ask a, timer 10ms"), Reply("a", kError, "ask far")}},
      {"a relay is asked first, is given longer, and is asked only once",
       {"a", "relay"},
       {Start("ask relay, timer 250ms"), Reply("relay", kError, "ask a"),
        Reply("a", kBehind, "timer 8ms"), Timer("ask a")}},
      {"a relay that loses to its hedge is unhealthy for a while",
       {"a", "relay"},
       {Start("ask relay, timer 250ms"), Timer("ask a"), Reply("a", kValue, "finish"),
        Reply("relay", kError, ""), ProbeSucceeds("relay", "unhealthy"), pass(Milliseconds(50)),
        ProbeSucceeds("relay", "healthy")}},
  });
}

}  // namespace
}  // namespace qs::internal
