#include "qs/live.h"

#include <atomic>
#include <stdexcept>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "tests/api/common.h"

namespace qs::test {
namespace {

using LiveMap = Live<LiveContents>;
using ::testing::Pair;

// Refuses the value "bad", and throws at "throw".
absl::StatusOr<LiveContents> Copy(const LiveContents& contents) {
  for (const auto& [key, value] : contents) {
    if (value == "bad") return absl::InvalidArgumentError(key + " is bad");
    if (value == "throw") throw std::runtime_error("out of luck");
  }
  return contents;
}

// Holds up the threads that pass it while it is shut.
class Gate {
 public:
  void Pass() {
    ++arrivals_;
    open_.wait(false);
  }
  void Shut() {
    open_ = false;
    arrivals_ = 0;
  }
  void Open() {
    open_ = true;
    open_.notify_all();
  }
  bool AwaitArrival() const {
    return Eventually([this] { return arrivals_ > 0; });
  }

 private:
  std::atomic<bool> open_ = true;
  std::atomic<int> arrivals_ = 0;
};

class LiveTest : public ::testing::Test {
 protected:
  void Settle() { Must(cluster_->Settle()); }

  const std::unique_ptr<Cluster> cluster_ = Must(Cluster::Create());
  Store& root_ = cluster_->root();
};

TEST_F(LiveTest, SettlingMakesItCurrentOnEveryRole) {
  Put(root_, "app/a", "1");
  Put(root_, "other", "bad");
  Replica* const replica = Must(cluster_->AddReplica());
  std::vector<std::unique_ptr<LiveMap>> lives;
  for (Node* node : std::initializer_list<Node*>{&root_, replica, Must(cluster_->AddProxy()),
                                                 Must(cluster_->AddProxy(Valueless()))}) {
    lives.push_back(Must(LiveMap::Open(*node, {.prefix = "app/"}, Copy)));
  }
  Settle();
  for (const auto& live : lives) {
    ASSERT_OK(live->status());
    EXPECT_THAT(*live->Get(), ElementsAre(Pair("app/a", "1")));
  }

  const Index changed = Must(root_.Write(Batch().Delete("app/a").Put("app/b", "2")));
  const Index elsewhere = Put(root_, "other", "2");
  Settle();
  for (const auto& live : lives) {
    EXPECT_THAT(*live->Get(), ElementsAre(Pair("app/b", "2")));
    EXPECT_EQ(live->Get().index(), changed);
    EXPECT_OK(live->WaitFor(elsewhere, absl::ZeroDuration()));
  }
}

TEST_F(LiveTest, ABadChangeKeepsTheLastGoodObjectAndIsReportedWithItsIndex) {
  std::vector<std::pair<Index, absl::Status>> errors;
  const auto note = [&](Index index, const absl::Status& why) { errors.emplace_back(index, why); };
  const auto live = Must(LiveMap::Open(root_, {.on_error = note}, Copy));
  Settle();
  EXPECT_THAT(*live->Get(), IsEmpty());

  Put(root_, "k", "good");
  Put(root_, "k", "throw");
  Put(root_, "k", "bad");
  Settle();
  EXPECT_THAT(*live->Get(), ElementsAre(Pair("k", "good")));
  EXPECT_EQ(live->Get().index(), 1U);
  EXPECT_THAT(errors, ElementsAre(Pair(2, StatusIs(kUnknown, HasSubstr("out of luck"))),
                                  Pair(3, StatusIs(kInvalidArgument, "k is bad"))));
  EXPECT_THAT(live->status(), StatusIs(kInvalidArgument, HasSubstr("at index 3: k is bad")));
  EXPECT_EQ(live->WaitFor(3, kPatience), live->status());

  EXPECT_OK(live->WaitFor(Put(root_, "k", "mended"), kPatience));
  EXPECT_THAT(*live->Get(), ElementsAre(Pair("k", "mended")));
  EXPECT_OK(live->status());
}

TEST_F(LiveTest, HasNoObjectUntilSomeContentsParse) {
  Put(root_, "k", "bad");
  const TempDir dir;
  const auto waiting = Must(Replica::Open({.dir = dir / "replica"}));
  const auto unready = Must(LiveMap::Open(*waiting, {}, Copy));
  EXPECT_THAT(unready->WaitUntilReady(kBriefly), StatusIs(kDeadlineExceeded));
  EXPECT_THAT(unready->status(), StatusIs(kUnavailable));
  EXPECT_FALSE(unready->Get());

  const auto live = Must(LiveMap::Open(root_, {}, Copy));
  EXPECT_THAT(live->WaitUntilReady(kPatience), StatusIs(kInvalidArgument));
  EXPECT_FALSE(live->Get());
  EXPECT_EQ(live->Get().index(), 0U);
}

TEST_F(LiveTest, AResetNeverShowsPartOfTheContents) {
  constexpr size_t kKeys = 1000;  // Several pages.
  Put(root_, "deleted", "v");
  Replica& replica = *Must(cluster_->AddReplica());
  std::vector<size_t> sizes;
  const auto live = Must(Live<size_t>::Open(replica, {}, [&](const LiveContents& contents) {
    return sizes.emplace_back(contents.size());
  }));
  Settle();
  const uint64_t snapshots = StatsOf(replica).snapshots_loaded;

  cluster_->Disconnect(replica);
  Delete(root_, "deleted");
  Fill(root_, "k", kKeys, 8);
  Must(cluster_->AdvanceTime(Hours(30 * 24)));
  cluster_->Reconnect(replica);
  Settle();
  ASSERT_EQ(StatsOf(replica).snapshots_loaded, snapshots + 1);
  EXPECT_THAT(sizes, ElementsAre(1, kKeys));
  EXPECT_EQ(*live->Get(), kKeys);
}

TEST_F(LiveTest, ReportsAStaleNodeAndAClosedOneAndKeepsItsObject) {
  Put(root_, "k", "1");
  Replica& replica = *Must(cluster_->AddReplica());
  const auto live = Must(LiveMap::Open(replica, {.max_age = Minutes(1)}, Copy));
  Settle();
  cluster_->Disconnect(replica);
  const Index missed = Put(root_, "k", "2");
  Must(cluster_->AdvanceTime(Minutes(2)));
  EXPECT_THAT(live->status(), StatusIs(kUnavailable));
  EXPECT_THAT(*live->Get(), ElementsAre(Pair("k", "1")));

  // No Settle, so that the Live has to recover by itself.
  cluster_->Reconnect(replica);
  EXPECT_OK(live->WaitFor(missed, kPatience));
  EXPECT_OK(live->status());

  replica.Close();
  EXPECT_THAT(live->WaitFor(missed + 1, kPatience), StatusIs(kCancelled));
  EXPECT_THAT(live->status(), StatusIs(kCancelled));
  EXPECT_THAT(*live->Get(), ElementsAre(Pair("k", "2")));
}

TEST_F(LiveTest, AnObjectLivesAsLongAsItIsCurrentOrHeld) {
  using Token = std::shared_ptr<int>;
  const Token token = std::make_shared<int>();
  const auto objects = [&] { return token.use_count() - 1; };
  auto live = Must(Live<Token>::Open(root_, {}, [&](const LiveContents&) { return Token(token); }));
  Settle();
  Live<Token>::Ref first = live->Get();
  for (int i = 0; i < 5; ++i) Put(root_, "k", Key("v", i));
  Settle();
  EXPECT_EQ(objects(), 2);

  // A copy outlasts the original, and is dropped on another thread with no change to follow.
  Live<Token>::Ref copy = first;
  first = {};
  Settle();
  EXPECT_EQ(objects(), 2);
  EXPECT_EQ(copy.index(), 0U);
  std::thread([held = std::move(copy)] {}).join();
  EXPECT_TRUE(Eventually([&] { return objects() == 1; }));

  Live<Token>::Ref last = live->Get();
  live.reset();
  EXPECT_EQ(*last, token);
  last = {};
  EXPECT_EQ(objects(), 0);
}

TEST_F(LiveTest, ABlockedParserHoldsUpNoReaderAndGetsTheBacklogAsOne) {
  Gate gate;
  std::vector<std::string> parsed;
  Put(root_, "k", "first");
  const auto live = Must(Live<std::string>::Open(root_, {}, [&](const LiveContents& contents) {
    gate.Pass();
    return parsed.emplace_back(contents.at("k"));
  }));
  const absl::Cleanup open = [&] { gate.Open(); };
  Settle();

  gate.Shut();
  Put(root_, "k", "slow");
  ASSERT_TRUE(gate.AwaitArrival());
  for (const char* value : {"skipped", "skipped too", "newest"}) Put(root_, "k", value);
  // This also takes the parser beyond the time in which it counts as keeping up.
  EXPECT_THAT(live->WaitFor(root_.index(), Milliseconds(300)), StatusIs(kDeadlineExceeded));
  EXPECT_EQ(*live->Get(), "first");
  gate.Open();
  Settle();
  EXPECT_THAT(parsed, ElementsAre("first", "slow", "newest"));
}

TEST_F(LiveTest, ThreadsSeeWholeWritesAndNeverAnOlderOne) {
  const auto write = [&](int i) {
    return Must(root_.Write(Batch().Put("a", Key("v", i)).Put("b", Key("v", i))));
  };
  write(1);
  const auto live = Must(LiveMap::Open(root_, {}, Copy));
  Settle();
  std::atomic<Index> newest_seen = 0;
  std::vector<std::jthread> readers(3);
  for (std::jthread& reader : readers) {
    reader = std::jthread([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        Index floor = newest_seen;
        const LiveMap::Ref ref = live->Get();
        ASSERT_GE(ref.index(), floor);
        newest_seen.compare_exchange_strong(floor, ref.index());
        std::this_thread::yield();
        const std::string value = Key("v", static_cast<int>(ref.index()));
        ASSERT_EQ(*ref, (LiveContents{{"a", value}, {"b", value}}));
      }
    });
  }
  for (int i = 2; i <= 100; ++i) write(i);
  EXPECT_TRUE(Eventually([&] { return newest_seen == 100; }));
}

TEST(LiveOverSockets, FollowsAClientAcrossARestartOfItsServer) {
  Deployment deployment;
  RootHost& root = deployment.root();
  Put(*root, "app/a", "1");
  auto client = deployment.Connect(root.address());
  const auto live = Must(LiveMap::Open(*client, {.prefix = "app/"}, Copy));
  const auto becomes = [&](const LiveContents& expected) {
    return Eventually([&] { return live->Get() && *live->Get() == expected; });
  };
  EXPECT_TRUE(becomes({{"app/a", "1"}}));
  Put(*root, "app/a", "2");
  EXPECT_TRUE(becomes({{"app/a", "2"}}));

  root.StopServing();
  Put(*root, "app/b", "3");
  root.StartServing();
  EXPECT_TRUE(becomes({{"app/a", "2"}, {"app/b", "3"}}));
  EXPECT_OK(live->WaitFor(Put(*root, "other", "4"), kPatience));

  client.reset();
  EXPECT_TRUE(Eventually([&] { return absl::IsCancelled(live->status()); }));
  EXPECT_EQ(live->Get()->size(), 2U);
}

}  // namespace
}  // namespace qs::test
