// Watchers and waits that hold no thread: whom a commit wakes, and what the others keep.
#include <atomic>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "lib/db/index_wait.h"
#include "lib/db/log_tail.h"
#include "tests/internal/rig.h"

namespace qs::test {
namespace {

using ::absl::StatusCode;
using internal::Deadline;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;
using Kind = WatchEvent::Kind;

// A watcher that is driven by OnReady alone.
struct Sleeper {
  Sleeper(Node& node, const WatchOptions& options) : watcher(Must(node.Watch(options))) { Drain(); }

  // Takes all the events that there are now, and goes back to sleep.
  std::vector<WatchEvent> Drain() {
    std::vector<WatchEvent> events;
    do {
      absl::StatusOr<WatchEvent> event = watcher->Next(absl::ZeroDuration());
      if (!absl::IsDeadlineExceeded(event.status())) events.push_back(Must(std::move(event)));
      woken = false;
      Must(watcher->OnReady([this] { woken = true; }));
    } while (woken);
    return events;
  }
  bool AwaitWoken() {
    return Eventually([this] { return woken.load(); });
  }

  std::atomic<bool> woken = false;
  std::unique_ptr<Watcher> watcher;
};

using Waking = Rig;

TEST_F(Waking, CommitWakesExactlyTheWatchersOfItsPrefixes) {
  Store& root = OpenRoot();
  std::mt19937 random(1);
  const auto text = [&](size_t size) {
    std::string text;
    while (text.size() < size) text += "ab\xff"[random() % 3];
    return text;
  };
  std::multimap<std::string, Sleeper> sleepers;
  for (size_t i = 0; i < 40; ++i) {
    const WatchOptions options{.prefix = text(i % 5)};
    sleepers.emplace(std::piecewise_construct, std::tuple(options.prefix),
                     std::forward_as_tuple(root, options));
  }
  for (int round = 0; round < 60; ++round) {
    std::set<std::string> keys;
    Batch batch;
    // Every tenth batch is too large for the tail of the log.
    const std::string value =
        RandomBytes(round % 10 == 0 ? internal::LogTail::kMaxEntryBytes : 8, round);
    for (int i = 0; i <= round % 4; ++i) {
      batch.Put(*keys.insert(text(1 + random() % 5)).first, value);
    }
    const Index index = Must(root.Write(batch));
    for (auto& [prefix, sleeper] : sleepers) {
      size_t touched = 0;
      for (const std::string& key : keys) touched += key.starts_with(prefix) ? 1 : 0;
      ASSERT_EQ(sleeper.woken, touched > 0) << "round " << round;
      if (touched > 0) {
        const std::vector<WatchEvent> events = sleeper.Drain();
        ASSERT_EQ(events.size(), 1);
        EXPECT_EQ(events[0].changes.size(), touched);
      }
      EXPECT_EQ(sleeper.watcher->cursor()->index, index);
    }
  }
}

TEST_F(Waking, IdleWatcherHoldsNoLogAndOutlastsItsTrimming) {
  Store& root = OpenRoot();
  Sleeper sleeper(root, {.prefix = "mine/"});
  // This one makes no call at all between two events.
  const auto silent = Must(root.Watch({.prefix = "mine/"}));
  ASSERT_EQ(Must(silent->Next(kPatience)).kind, Kind::kSynced);
  for (int round = 0; round < 2; ++round) {
    for (int i = 0; i < 3; ++i) Put(root, "other", "v");
    EXPECT_EQ(CoreOf(root).log_holds().Lowest(), std::nullopt);
    Must(DatabaseOf(root)->RaiseWatermarks({.log_trimmed = root.index()}));
    EXPECT_FALSE(sleeper.woken);

    const Index index = Put(root, Key("mine/", round), "v");
    EXPECT_EQ(CoreOf(root).log_holds().Lowest(), index - 1);
    const std::vector<WatchEvent> events = sleeper.Drain();
    ASSERT_EQ(events.size(), 1);
    EXPECT_EQ(events[0].cursor.index, index);
    const WatchEvent event = Must(silent->Next(kPatience));
    EXPECT_EQ(event.kind, Kind::kBatch);
    EXPECT_EQ(event.cursor.index, index);
  }
}

TEST_F(Waking, WatcherThatStartsDuringACommitGetsIt) {
  Store& root = OpenRoot();
  Put(root, "k", "1");
  std::optional<Sleeper> sleeper;
  host("root").disk.sync.Interrupt([&] { Put(root, "k", "2"); },
                                   [&] { sleeper.emplace(root, WatchOptions{.prefix = "k"}); });
  EXPECT_TRUE(sleeper->woken);
  EXPECT_THAT(sleeper->Drain().at(0).changes, ElementsAre(Change{"k", Entry{"2", 2}}));
}

TEST_F(Waking, IdleWatcherKeepsItsPlaceWhenTheFilesAreOpenedAgain) {
  Store& root = OpenRoot();
  Sleeper sleeper(root, {.prefix = "mine/"});
  Must(DatabaseOf(root)->RaiseWatermarks({.log_trimmed = Put(root, "other", "v")}));
  Must(CoreOf(root).db().Reopen(*DatabaseOf(root)));
  const Index index = Put(root, "mine/k", "v");
  const std::vector<WatchEvent> events = sleeper.Drain();
  ASSERT_EQ(events.size(), 1);
  EXPECT_EQ(events[0].cursor.index, index);
}

TEST_F(Waking, ResyncWakesAnIdleWatcherToResetIt) {
  Store& root = OpenRoot();
  Replica& replica = OpenReplica();
  Sleeper sleeper(replica, {.prefix = "mine/"});
  network_.SetConnected("replica", false);
  Must(DatabaseOf(root)->RaiseWatermarks({.log_trimmed = Put(root, "mine/k", "v")}));
  network_.SetConnected("replica", true);
  Reach(replica, 1);
  ASSERT_TRUE(sleeper.AwaitWoken());
  EXPECT_EQ(sleeper.Drain().at(0).kind, Kind::kReset);
}

TEST_F(Waking, WatcherOnAProxyIsWokenOnceItsValuesAreFetched) {
  Put(OpenRoot(), "k", "v");
  Proxy& proxy = OpenProxy();
  EvictAll(proxy);
  const auto watcher = Must(proxy.Watch());
  absl::StatusOr<WatchEvent> event;
  while (absl::IsDeadlineExceeded((event = watcher->Next(absl::ZeroDuration())).status())) {
    std::atomic<bool> woken = false;
    Must(watcher->OnReady([&] { woken = true; }));
    ASSERT_TRUE(Eventually([&] { return woken.load(); }));
  }
  EXPECT_THAT(Must(std::move(event)).changes, ElementsAre(Change{"k", Entry{"v", 1}}));
}

TEST_F(Waking, CancelEndsAWaitForAChangeOrForAFetch) {
  Put(OpenRoot(), "k", "v");
  Proxy& proxy = OpenProxy();
  Sleeper waiting(proxy, {.prefix = "other"});
  auto next = std::async(std::launch::async,
                         [&] { return waiting.watcher->Next(absl::InfiniteDuration()); });
  waiting.watcher->Cancel();
  EXPECT_TRUE(waiting.woken);
  EXPECT_THAT(next.get(), StatusIs(StatusCode::kCancelled));

  EvictAll(proxy);
  const auto fetching = Must(proxy.Watch());
  std::promise<void> returned;
  host("proxy").reply.InterruptAnyThread(
      [&] {
        EXPECT_THAT(fetching->Next(absl::InfiniteDuration()), StatusIs(StatusCode::kCancelled));
        returned.set_value();
      },
      [&] {
        fetching->Cancel();
        returned.get_future().wait();
      });
}

TEST_F(Waking, CloseWakesAWatcherAndNothingRunsAfterItsDestructor) {
  Store& root = OpenRoot();
  Sleeper gone(root, {});
  Sleeper kept(root, {.prefix = "mine/"});
  gone.watcher.reset();
  Put(root, "k", "v");
  root.Close();
  EXPECT_FALSE(gone.woken);
  EXPECT_TRUE(kept.woken);
  EXPECT_THAT(kept.watcher->Next(kPatience), StatusIs(StatusCode::kCancelled));
}

TEST_F(Waking, WatcherFailsWhileItsMaxAgeIsExceededAndLosesNothing) {
  Store& root = OpenRoot();
  Replica& replica = OpenReplica();
  Sleeper limited(replica, {.max_age = absl::Seconds(5)});
  Sleeper unlimited(replica, {});
  network_.SetConnected("replica", false);
  Put(root, "k", "v");
  clock_.Advance(absl::Seconds(6));
  ASSERT_TRUE(limited.AwaitWoken());
  EXPECT_THAT(limited.watcher->Next(kPatience),
              StatusIs(StatusCode::kUnavailable, HasSubstr("stale")));
  EXPECT_FALSE(unlimited.woken);

  network_.SetConnected("replica", true);
  ASSERT_TRUE(Eventually([&] { return replica.position().age < absl::Seconds(5); }));
  EXPECT_THAT(Must(limited.watcher->Next(kPatience)).changes,
              ElementsAre(Change{"k", Entry{"v", 1}}));
}

TEST_F(Waking, NodesOwnMaxAgeDoesNotApplyToWatches) {
  Put(OpenRoot(), "k", "v");
  Proxy& proxy = OpenProxy({.upstreams = {"root"}, .node = {.max_age = absl::Seconds(5)}});
  network_.SetConnected("proxy", false);
  clock_.Advance(absl::Seconds(6));
  ASSERT_THAT(proxy.Get("k"), StatusIs(StatusCode::kUnavailable));
  EXPECT_EQ(Must(Must(proxy.Watch({.keys_only = true}))->Next(kPatience)).kind, Kind::kContents);
}

TEST_F(Waking, WaitWithoutAThreadEndsOnceAtItsIndexItsDeadlineOrTheClose) {
  Store& root = OpenRoot();
  const auto core = CoreOf(root).shared_from_this();
  std::vector<std::pair<Index, StatusCode>> ended;
  std::list<internal::IndexWait> waits;
  for (const Index index : {3, 1, 0, 9, 2}) {
    waits.emplace_back(*core, index, Deadline::Never(), [&, index](const absl::Status& status) {
      ended.emplace_back(index, status.code());
    });
  }
  waits.pop_back();
  std::promise<absl::Status> timed_out;
  waits.emplace_back(*core, 1, Deadline::Now(),
                     [&](const absl::Status& status) { timed_out.set_value(status); });
  EXPECT_THAT(timed_out.get_future().get(),
              StatusIs(StatusCode::kDeadlineExceeded, HasSubstr("is at 0")));
  for (int i = 0; i < 4; ++i) Put(root, "k", "v");
  root.Close();
  EXPECT_THAT(ended, ElementsAre(Pair(0, StatusCode::kOk), Pair(1, StatusCode::kOk),
                                 Pair(3, StatusCode::kOk), Pair(9, StatusCode::kCancelled)));
}

}  // namespace
}  // namespace qs::test
