// How a follower treats peers that fail it, and how replicas keep out of cycles.
#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "lib/api/open.h"
#include "lib/replication/parent_choice.h"
#include "lib/testing/network.h"
#include "qs/v1/replication.pb.h"
#include "tests/fleet/fleet.h"

namespace qs::test {
namespace {

using internal::Candidate;
using internal::Deadline;
using internal::FrameStream;
using internal::Link;
using internal::ParentChoice;

// How one peer behaves towards one follower, and what it has been asked.
struct Script {
  // If set, it answers probes as a healthy root would, but fails every attempt to follow it.
  absl::Status refusal = {};
  bool silent = false;  // It holds probes until the link closes.
  bool remote = false;
  std::atomic<int> probes = 0;
  std::atomic<int> follows = 0;
  std::function<void()> on_follow = [] {};
};
using Scripts = std::map<std::string, Script>;

class Refusal final : public FrameStream {
 public:
  explicit Refusal(absl::Status why) : why_(std::move(why)) {}
  absl::StatusOr<bool> Read(v1::Frame& /*frame*/, Deadline /*deadline*/) override { return why_; }

 private:
  const absl::Status why_;
};

// What the script does not decide goes to a real node.
class ScriptedLink final : public Link {
 public:
  ScriptedLink(Script& script, std::unique_ptr<Link> real)
      : script_(script), real_(std::move(real)) {}

  void Connect(Deadline /*deadline*/) override {}

  std::unique_ptr<FrameStream> Follow(const v1::FollowRequest& request) override {
    script_.on_follow();
    ++script_.follows;
    if (script_.refusal.ok()) return real_->Follow(request);
    return std::make_unique<Refusal>(script_.refusal);
  }

  Cancel Fetch(const v1::FetchRequest& request, Deadline deadline, OnReply done) override {
    ++script_.probes;
    if (script_.silent) {
      const std::lock_guard lock(mu_);
      held_.push_back(std::move(done));
    } else if (script_.refusal.ok()) {
      return real_->Fetch(request, deadline, std::move(done));
    } else {
      v1::FetchReply reply;
      reply.set_age_micros(0);
      reply.set_root(true);
      reply.add_path(1);
      std::thread(done, reply).join();  // So the answer is in time on any machine.
    }
    return [] {};
  }

  void Close() override {
    real_->Close();
    const std::lock_guard lock(mu_);
    for (const OnReply& done : std::exchange(held_, {})) done(absl::CancelledError("closed"));
  }

 private:
  Script& script_;
  const std::unique_ptr<Link> real_;
  std::mutex mu_;
  std::vector<OnReply> held_;
};

// Time is counted in the follower's own probes and attempts, never by the clock.
class FailingPeers : public ::testing::Test {
 protected:
  FailingPeers() { network_.Serve("root", *root_); }

  // A replica that discovers the peers of `scripts`, and gives up on no parent for its silence.
  std::unique_ptr<Replica> Follower(const std::string& name, Scripts& scripts,
                                    absl::Duration stale_after = absl::Hours(1)) {
    std::vector<Endpoint> endpoints;
    for (const auto& [address, script] : scripts) endpoints.push_back({address, script.remote});
    const auto dial = [this, name, &scripts](const std::string& address) {
      return std::make_unique<ScriptedLink>(scripts.at(address),
                                            *network_.DialerFor(name)(address));
    };
    return Must(internal::OpenReplica(
        {.dir = dir_ / name,
         .upstreams = {"resolver://peers"},
         .follow = {.silence_timeout = absl::Hours(1), .stale_after = stale_after},
         .node = SmallNode(),
         .discovery = {.resolver = [endpoints](std::string_view) { return endpoints; }}},
        {.dialer = dial}));
  }

  // A parent is probed once in each tick.
  static bool AwaitProbes(const Script& parent, int count) {
    const int before = parent.probes;
    return Eventually([&] { return parent.probes >= before + count; }, 2 * kPatience);
  }

  TempDir dir_;
  internal::Network network_;
  std::unique_ptr<Store> root_ = Must(Store::Open({.dir = dir_ / "root", .node = SmallNode()}));
};

TEST_F(FailingPeers, AreProbedAFewTimesInARoundOfAttemptsHoweverManyTheyAre) {
  constexpr int kPeers = 20;
  constexpr int kRounds = 2;
  Scripts scripts;
  int attempts = 0;
  std::atomic<int> most_probes = 0;
  for (int i = 0; i < kPeers; ++i) {
    Script& script = scripts[Key("peer", i)];
    script.refusal = absl::UnavailableError("busy");
    script.on_follow = [&] {
      if (++attempts != kRounds * kPeers) return;
      int most = 0;
      for (const auto& [address, peer] : scripts) most = std::max(most, peer.probes.load());
      most_probes = most;
    };
  }
  const auto follower = Follower("follower", scripts);
  ASSERT_TRUE(Eventually([&] { return most_probes > 0; }));
  // Twice before each of a round's first two attempts.
  EXPECT_LE(most_probes, 4 * kRounds);
}

TEST_F(FailingPeers, OneThatIsSilentHasOneProbeAtATime) {
  Scripts scripts;
  scripts["silent"].silent = true;
  Script& root = scripts["root"];
  const auto follower = Follower("follower", scripts);
  Must(follower->WaitUntilReady(kPatience));
  ASSERT_TRUE(AwaitProbes(root, 2));
  EXPECT_EQ(scripts["silent"].probes, 1);
  EXPECT_EQ(scripts["silent"].follows, 0);
}

TEST_F(FailingPeers, AStaleParentIsKeptWhileAllOthersAreStaleToo) {
  constexpr absl::Duration kStaleAfter = absl::Milliseconds(1);
  Scripts scripts;
  std::vector<std::unique_ptr<Replica>> orphans;
  for (const std::string name : {"a", "b"}) {
    Must(Must(internal::OpenReplica({.dir = dir_ / name, .upstreams = {"root"}},
                                    {.dialer = network_.DialerFor(name)}))
             ->WaitUntilReady(kPatience));
    const Replica& orphan = *orphans.emplace_back(Must(Replica::Open({.dir = dir_ / name})));
    ASSERT_TRUE(Eventually([&] { return orphan.position().age > kStaleAfter; }));
    network_.Serve(name, orphan);
    scripts[name];
  }
  const auto follower = Follower("follower", scripts, kStaleAfter);
  std::string parent;
  ASSERT_TRUE(Eventually([&] { return !(parent = Must(follower->Stats()).upstream).empty(); }));
  ASSERT_TRUE(AwaitProbes(scripts.at(parent), 3));
  EXPECT_EQ(scripts["a"].follows + scripts["b"].follows, 1);
}

TEST_F(FailingPeers, OneThatRefusedIsNoReasonToLeaveAWorkingParent) {
  // Each follower has a parent in another site, and would move to the peer in its own.
  Scripts refused;
  Scripts unlucky;
  refused["root"].remote = unlucky["root"].remote = true;
  const Script& refuser = refused["near"];
  const Script& busy = unlucky["near"];
  refused["near"].refusal = absl::FailedPreconditionError("forked history");
  unlucky["near"].refusal = absl::UnavailableError("busy");
  const auto wary = Follower("refused", refused);
  const auto hopeful = Follower("unlucky", unlucky);
  const auto settled = [](const Script& near, Replica& follower) {
    return Eventually(
        [&] { return near.follows > 0 && Must(follower.Stats()).upstream == "root"; });
  };
  ASSERT_TRUE(settled(refuser, *wary));
  ASSERT_TRUE(settled(busy, *hopeful));
  const int refusals = refuser.follows;
  const int failures = busy.follows;

  // A move takes at most four ticks.
  ASSERT_TRUE(AwaitProbes(refused["root"], 6));
  EXPECT_EQ(refuser.follows, refusals);
  EXPECT_TRUE(Eventually([&] { return busy.follows > failures; }));
}

// A fresh, discovered peer with room, whose ancestors and own id are `path`.
Candidate Probed(std::vector<uint64_t> path, absl::Duration round_trip) {
  static Script unused;
  const internal::Listing listing{{std::to_string(path.back())}, 0, /*discovered=*/true};
  const bool root = path.size() == 1;
  return {std::make_shared<internal::Peer>(
              internal::Peer{listing, std::make_unique<ScriptedLink>(unused, nullptr)}),
          {.status = {}, .round_trip = round_trip, .path = std::move(path), .root = root}};
}

constexpr absl::Duration kNear = absl::Milliseconds(1);
constexpr absl::Duration kFar = absl::Milliseconds(100);

TEST(Choice, APenalizedPeerIsTriedLastAndIsFitAgainWhenItsTimeIsUp) {
  const ParentChoice choice(/*self=*/9, /*replica=*/true, {});
  const Candidate parent = Probed({1, 2}, kFar);
  Candidate other = Probed({1}, kNear);
  other.probe.penalized = true;
  EXPECT_FALSE(choice.Better(parent, false, {parent, other}));
  EXPECT_EQ(choice.Order({other, parent}).at(1).peer, other.peer);

  other.probe.penalized = false;
  EXPECT_TRUE(choice.Better(parent, false, {parent, other}));
  EXPECT_EQ(choice.Order({other, parent}).at(0).peer, other.peer);
}

TEST(Choice, ADescendantIsNeverAParent) {
  const ParentChoice choice(/*self=*/9, /*replica=*/true, {});
  const Candidate parent = Probed({1}, kFar);
  const std::vector<Candidate> own = {Probed({1, 9}, kNear), Probed({1, 9, 2}, kNear),
                                      Probed({1, 9, 2, 3}, kNear)};
  EXPECT_TRUE(choice.Order(own).empty());
  for (const bool overflowing : {false, true})
    EXPECT_FALSE(choice.Better(parent, overflowing, own));
}

// Whether following any mix of the edges can lead back to where it began.
bool HasCycle(std::map<uint64_t, std::set<uint64_t>> edges) {
  while (std::erase_if(edges, [&](const auto& node) {
           return std::ranges::none_of(node.second,
                                       [&](uint64_t to) { return edges.contains(to); });
         }) > 0) {
  }
  return !edges.empty();
}

// Every tree of a root and four replicas, with ids in every order. Each replica sees each other as
// much nearer than its parent, and none sees what the others do meanwhile.
TEST(Choice, ReplicasThatMoveAtOnceCloseNoCycle) {
  constexpr size_t kNodes = 5;
  constexpr size_t kShapes = 24;  // Node i hangs under one of the i nodes before it.
  std::vector<uint64_t> ids(kNodes);
  std::iota(ids.begin(), ids.end(), 1);
  int moves = 0;
  do {
    for (size_t shape = 0; shape < kShapes; ++shape) {
      std::vector<std::vector<uint64_t>> paths = {{ids[0]}};
      for (size_t i = 1, digits = shape; i < kNodes; digits /= i++) {
        std::vector<uint64_t> path = paths[digits % i];
        path.push_back(ids[i]);
        paths.push_back(std::move(path));
      }
      std::map<uint64_t, std::set<uint64_t>> may_follow;
      for (size_t i = 1; i < kNodes; ++i) {
        const ParentChoice choice(ids[i], /*replica=*/true, {});
        const Candidate parent = Probed({paths[i].begin(), paths[i].end() - 1}, kFar);
        may_follow[ids[i]].insert(parent.probe.path.back());
        for (const std::vector<uint64_t>& path : paths) {
          if (path == parent.probe.path) continue;
          const Candidate other = Probed(path, kNear);
          // In the second list, the parent is draining.
          if (choice.Better(parent, false, {parent, other}) ||
              choice.Better(parent, false, {other})) {
            may_follow[ids[i]].insert(path.back());
            ++moves;
          }
        }
      }
      ASSERT_FALSE(HasCycle(may_follow)) << ::testing::PrintToString(paths);
    }
  } while (std::next_permutation(ids.begin() + 1, ids.end()));
  // Of each pair of nodes, the later by depth and id may follow the earlier, if it does not yet.
  EXPECT_EQ(moves, 24 * kShapes * (10 - 4));
}

}  // namespace
}  // namespace qs::test
