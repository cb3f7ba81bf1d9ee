// The parts that decide without a disk or a network, and the shared threads.
#include <algorithm>
#include <atomic>
#include <future>
#include <string>
#include <vector>

#include <chrono>
#include <utility>
#include "lib/proxy/lru_eviction.h"
#include "lib/replication/send_clock.h"
#include "lib/storage/lineage.h"
#include "lib/storage/meta.h"
#include "lib/util/hash.h"
#include "lib/util/logging.h"
#include "lib/util/tasks.h"
#include "tests/internal/rig.h"

namespace qs::internal {
namespace {

using ::absl::Hours;
using ::absl::Milliseconds;
using ::absl::Seconds;
using ::absl::StatusCode;
using test::Eventually;
using test::Must;
using test::StatusIs;
using ::testing::HasSubstr;

class EvictionPlanTest : public ::testing::Test {
 protected:
  static CachedValue Value(Index index, Tier tier = Tier::kOrdinary) {
    return {Hash(std::to_string(index)), index, tier};
  }
  void Read(Index index) {
    tracker_->NoteRead(Value(index).hash);
    tracker_->NoteMiss();
  }
  // Of the values 1 to `values`, 10 bytes each.
  EvictionPlan Plan(Index values, double drop_bytes) const {
    EvictionPlan plan(*tracker_);
    for (Index i = 1; i <= values; ++i) plan.Count(Value(i), 10);
    plan.Drop(Tier::kOrdinary, drop_bytes);
    return plan;
  }
  static std::vector<Index> Doomed(const EvictionPlan& plan) {
    std::vector<Index> doomed;
    for (Index i = 1; i <= plan.values(); ++i) {
      if (plan.ShouldEvict(Value(i))) doomed.push_back(i);
    }
    return doomed;
  }

  const std::unique_ptr<RecencyTracker> tracker_ = Must(RecencyTracker::Create(0));
};

TEST_F(EvictionPlanTest, UnreadGoOldestFirstThenTheLongestAndLeastRead) {
  for (const Index index : {1, 1, 3, 2}) Read(index);
  std::vector<Index> expected;
  EXPECT_EQ(Doomed(Plan(6, 0)), expected);
  for (const Index next : {4, 5, 6, 3, 2, 1}) {
    expected.insert(std::upper_bound(expected.begin(), expected.end(), next), next);
    EXPECT_EQ(Doomed(Plan(6, 10.0 * expected.size())), expected);
  }
}

TEST_F(EvictionPlanTest, ValueReadAfterPlanningIsSpared) {
  const EvictionPlan plan = Plan(4, 20);
  Read(1);
  EXPECT_EQ(Doomed(plan), std::vector<Index>{2});
}

TEST_F(EvictionPlanTest, DropStaysWithinItsTier) {
  const CachedValue values[] = {Value(3), Value(2, Tier::kWindow), Value(1, Tier::kPinned)};
  EvictionPlan plan(*tracker_);
  for (const CachedValue& value : values) plan.Count(value, 10);
  EXPECT_EQ(plan.Drop(Tier::kWindow, 1000), 10);
  for (const CachedValue& value : values)
    EXPECT_EQ(plan.ShouldEvict(value), value.tier == Tier::kWindow);
}

TEST_F(EvictionPlanTest, SampleOfALargeCacheDropsTheRightShare) {
  constexpr Index kValues = 150'000;
  EXPECT_NEAR(Doomed(Plan(kValues, 10 * kValues / 4.0)).size(), kValues / 4.0, kValues / 100.0);
}

// Database 7, whose root restarted at 4 and was succeeded at 6.
Lineage Succeeded() { return {7, {{11, 1, 1}, {12, 4, 1}, {21, 6, 2}}}; }

TEST(Lineage, NamesTheEpochOfEachIndex) {
  const Lineage lineage = Succeeded();
  const uint64_t epochs[] = {7, 11, 11, 11, 12, 12, 21, 21};
  for (Index i = 0; i < std::size(epochs); ++i) EXPECT_EQ(lineage.EpochAt(i), epochs[i]) << i;
  EXPECT_EQ(lineage.generation(), 2);
  EXPECT_EQ(Lineage().generation(), 0);
}

TEST(Lineage, DecodesOnlyWholeOrderedLists) {
  const std::string encoded = Succeeded().Encode();
  EXPECT_EQ(Must(Lineage::Decode(encoded)), Succeeded());
  for (const std::string& damaged :
       {std::string(), encoded.substr(0, encoded.size() - 1), encoded + "x",
        Lineage{7, {{11, 0, 1}}}.Encode(), Lineage{7, {{11, 4, 1}, {12, 1, 1}}}.Encode(),
        Lineage{7, {{11, 1, 2}, {12, 4, 1}}}.Encode()}) {
    EXPECT_THAT(Lineage::Decode(damaged), StatusIs(StatusCode::kDataLoss));
  }
}

TEST(Lineage, BranchKeepsThePastAndDropsTheFuture) {
  const Lineage lineage = Succeeded();
  const Lineage branch = lineage.Branch(2, 3);
  for (Index i = 0; i < 8; ++i) EXPECT_EQ(branch.EpochAt(i) == lineage.EpochAt(i), i <= 2) << i;
  EXPECT_NE(branch.generation_id(), lineage.Branch(2, 3).generation_id());
  // A promoted root's first write starts an epoch, but not another generation.
  EXPECT_EQ(branch.Branch(2, 3).generation_id(), branch.generation_id());
}

TEST(Lineage, ContainsOnlyCursorsOnItsOwnHistory) {
  const struct {
    Cursor cursor;
    bool contained;
  } cases[] = {{{1, 5, 12}, true}, {{1, 6, 12}, false}, {{1, 5, 99}, false}, {{2, 6, 21}, true},
               {{1, 5}, true},     {{1, 6}, false},     {{2, 9}, true},      {{3, 1}, false}};
  for (const auto& c : cases) {
    EXPECT_EQ(Succeeded().Contains(c.cursor), c.contained) << "case " << &c - cases;
  }
}

TEST(CompareHistories, FollowsResyncsOrNamesTheCause) {
  const Lineage none;
  const Lineage first{7, {{11, 1, 1}}};
  const Lineage restarted{7, {{11, 1, 1}, {12, 4, 1}}};
  const Lineage put_back{7, {{11, 1, 1}, {13, 4, 1}}};
  const Lineage promoted = Succeeded();
  const Lineage rival{7, {{11, 1, 1}, {12, 4, 1}, {22, 6, 2}}};
  const Lineage stranger{8, {{11, 1, 1}}};
  const struct {
    const char* name;
    LogPosition follower;
    LogPosition parent;
    bool root;
    const char* outcome;
  } cases[] = {
      {"new follower", {none, 0}, {first, 3}, true, "resync"},
      {"new parent", {first, 3}, {none, 0}, false, "names no database"},
      {"level", {first, 3}, {first, 3}, true, "follow"},
      {"root restarted", {first, 3}, {restarted, 5}, true, "follow"},
      {"replica behind", {restarted, 5}, {first, 2}, false, "follow"},
      {"root behind", {restarted, 5}, {first, 2}, true, "the root is at index 2"},
      {"before a fork", {restarted, 3}, {put_back, 9}, true, "follow"},
      {"after a fork", {restarted, 4}, {put_back, 9}, true, "other writes at index 4"},
      {"empty root", {first, 3}, {stranger, 0}, true, "is empty"},
      {"another database", {first, 3}, {stranger, 3}, true, "holds another database"},
      {"up to a promote", {restarted, 5}, {promoted, 5}, true, "follow"},
      {"beyond a promote", {restarted, 6}, {promoted, 5}, true, "resync"},
      {"forked, then promoted", {put_back, 4}, {promoted, 9}, true, "resync"},
      {"deposed root", {promoted, 5}, {restarted, 9}, true, "generation 2 has replaced"},
      {"two promotes", {promoted, 5}, {rival, 9}, true, "two promotes"},
  };
  for (const auto& c : cases) {
    const absl::StatusOr<SyncAction> verdict = CompareHistories(c.follower, c.parent, c.root);
    const std::string outcome = !verdict.ok()                     ? verdict.status().ToString()
                                : *verdict == SyncAction::kFollow ? "follow"
                                                                  : "resync";
    EXPECT_THAT(outcome, HasSubstr(c.outcome)) << c.name;
    EXPECT_EQ(verdict.ok(), outcome.find("FAILED_PRECONDITION") == std::string::npos) << c.name;
  }
}

TEST(SendClock, FramesThatLayInABufferAreDatedByTheirSendingForHoweverLong) {
  SendClock clock(Seconds(100));
  EXPECT_EQ(clock.SentAt(Seconds(0), Seconds(100) + Milliseconds(2)), Seconds(100));
  for (absl::Duration elapsed; elapsed < Hours(24); elapsed += Seconds(10)) {
    ASSERT_EQ(clock.SentAt(elapsed, Seconds(110) + elapsed), Seconds(100) + elapsed);
  }
}

TEST(SendClock, ErrsALittleOnTheOldSideWhileClocksDriftAndTheLinkSlows) {
  constexpr absl::Duration kOneWay = Milliseconds(5);
  constexpr absl::Duration kArrived = Milliseconds(100'005);
  for (const double rate : {0.9998, 1.0, 1.0002}) {
    SCOPED_TRACE(rate);
    SendClock clock(Seconds(100));
    for (int second = 0; second < 86'400; ++second) {
      const absl::Duration elapsed = Seconds(second);
      const absl::Duration probe_delay = second % 3 == 1 ? Milliseconds(900) : kOneWay;
      clock.Calibrate(kArrived + elapsed - probe_delay, elapsed * rate);
      const absl::Duration later = elapsed + Milliseconds(999);
      const absl::Duration sent = kArrived + later;
      const absl::Duration estimate = clock.SentAt(later * rate, sent + kOneWay + elapsed / 1000);
      ASSERT_LE(estimate, sent) << "after " << elapsed;
      ASSERT_GE(estimate, sent - 2 * kOneWay) << "after " << elapsed;
    }
  }
}

TEST(SendClock, ProbeMakesUpForARequestThatWasSlowToArrive) {
  SendClock clock(Seconds(100));
  EXPECT_EQ(clock.SentAt(Seconds(0), Seconds(130)), Seconds(100));
  clock.Calibrate(Seconds(131), Seconds(1));
  EXPECT_EQ(clock.SentAt(Seconds(2), Seconds(133)), Seconds(132));
}

TEST(Freshness, AgeErrsOnTheOldSide) {
  const absl::Time wall = absl::FromUnixSeconds(1'700'000'000);
  const SavedFreshness saved =
      Must(SavedFreshness::Decode(SavedFreshness{wall, Hours(10)}.Encode()));
  const struct {
    const char* name;
    absl::Duration wall_moved;
    absl::Duration uptime;
    absl::Duration age;
  } cases[] = {
      {"process restarted", Hours(1), Hours(11), Hours(1)},
      {"date set back", Hours(-5), Hours(11), Hours(1)},
      {"date set forward", Hours(5), Hours(11), Hours(5)},
      {"machine restarted", Hours(3), Hours(1), Hours(3)},
      {"machine restarted with a date too early", Hours(1), Hours(2), absl::InfiniteDuration()},
  };
  for (const auto& c : cases)
    EXPECT_EQ(saved.AgeAt(wall + c.wall_moved, c.uptime), c.age) << c.name;
}

// Tasks may outlive a failing test, so they share ownership of what they touch.
using Tally = std::atomic<int>;

TEST(SharedThreads, BlockedCallbacksDoNotStarveTheBackground) {
  constexpr int kCallbacks = 50;
  const auto unblock = std::make_shared<std::promise<void>>();
  const auto finished = std::make_shared<Tally>();
  const std::shared_future<void> unblocked = unblock->get_future();
  for (int i = 0; i < kCallbacks; ++i) {
    Runtime::System().RunSoon(Pool::kCallbacks, [unblocked, finished] {
      unblocked.wait();
      ++*finished;
    });
  }
  Runtime::System().RunSoon(Pool::kBackground, [unblock] { unblock->set_value(); });
  EXPECT_TRUE(Eventually([&] { return *finished == kCallbacks; }));
}

TEST(SharedThreads, TimersFireInOrderNeverEarlyAndNotOnceCancelled) {
  const auto fired = std::make_shared<Tally>();
  const TimerId distant = Runtime::System().RunAt(Deadline::Never(), [] { ADD_FAILURE(); });
  // Set on the timer thread, so none can fire before all are set.
  Runtime::System().RunAt(Deadline::Now(), [fired] {
    const Deadline due[] = {Deadline::After(Milliseconds(5)), Deadline::After(Milliseconds(10)),
                            Deadline::After(Milliseconds(15))};
    Runtime::System().CancelTimer(Runtime::System().RunAt(due[0], [] { ADD_FAILURE(); }));
    for (const int i : {2, 0, 1}) {
      Runtime::System().RunAt(due[i], [fired, i, at = due[i]] {
        EXPECT_TRUE(at.passed());
        EXPECT_EQ((*fired)++, i);
      });
    }
  });
  EXPECT_TRUE(Eventually([&] { return *fired == 3; }));
  Runtime::System().CancelTimer(distant);
}

TEST(CallbackGuard, ClosingWaitsForItsCallsAndBarsLaterOnes) {
  CallbackGuard guard;
  std::future<void> closing;
  guard.Run([&] {
    closing = std::async(std::launch::async, [&] { guard.Close(); });
    // Close has begun once the guard turns calls away.
    EXPECT_TRUE(Eventually([&] {
      bool ran = false;
      guard.Run([&] { ran = true; });
      return !ran;
    }));
    EXPECT_EQ(closing.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  });
  closing.get();
  guard.Wrap([] { ADD_FAILURE(); })();
}

// Holds tasks and timers until the test runs them. It ignores cancellations, as the real one does
// for a timer that has just fired.
class SteppedRuntime : public Runtime {
 public:
  void RunSoon(Pool /*pool*/, Task task) override { queued.push_back(std::move(task)); }
  TimerId RunAt(Deadline /*deadline*/, Task task) override {
    timers.push_back(std::move(task));
    return {};
  }
  void CancelTimer(const TimerId& /*id*/) override {}

  void RunQueued() {
    for (const Task& task : std::exchange(queued, {})) task();
  }
  void FireTimers() {
    for (const Task& task : std::exchange(timers, {})) task();
  }

  std::vector<Task> queued;
  std::vector<Task> timers;
};

TEST(PeriodicTask, RequestsDuringARunMakeOneMoreRunAfterIt) {
  SteppedRuntime runtime;
  int runs = 0;
  PeriodicTask task(runtime, absl::InfiniteDuration(), [&] {
    if (runs == 0) {
      for (int i = 0; i < 3; ++i) task.Request();
      EXPECT_TRUE(runtime.queued.empty());  // No second run can overlap this one.
      EXPECT_EQ(runs, 0);
    }
    ++runs;
  });
  task.Request();
  while (!runtime.queued.empty()) runtime.RunQueued();
  EXPECT_EQ(runs, 2);
}

TEST(PeriodicTask, RepeatsUntilStopped) {
  SteppedRuntime runtime;
  int runs = 0;
  PeriodicTask task(runtime, Milliseconds(1), [&] { ++runs; });
  task.Request();
  for (int period = 1; period <= 3; ++period) {
    runtime.FireTimers();
    runtime.RunQueued();
    EXPECT_EQ(runs, period);
  }
  task.Stop();
  task.Request();
  runtime.FireTimers();
  runtime.RunQueued();
  EXPECT_EQ(runs, 3);
}

TEST(StatusChanges, ANewCodeAlwaysCountsAndANewMessageOnceInAPeriod) {
  const struct {
    absl::Status status;
    bool is_new;
    bool is_new_without_period;
  } steps[] = {
      {absl::OkStatus(), false, false},
      {absl::UnavailableError("one"), true, true},
      {absl::UnavailableError("one"), false, false},
      {absl::UnavailableError("two"), false, true},
      {absl::DataLossError("two"), true, true},
      {absl::OkStatus(), true, true},
  };
  StatusChanges throttled(absl::InfiniteDuration());
  StatusChanges unthrottled(absl::ZeroDuration());
  for (const auto& step : steps) {
    SCOPED_TRACE(&step - steps);
    EXPECT_EQ(throttled.IsNew(step.status), step.is_new);
    EXPECT_EQ(unthrottled.IsNew(step.status), step.is_new_without_period);
  }
}

}  // namespace
}  // namespace qs::internal
