// Attached readers while their node goes away, comes back, or changes its data under them.
#include <filesystem>
#include <future>

#include "tests/attach/attached.h"

namespace qs::test {
namespace {

using ::testing::HasSubstr;

TEST(NodeAway, MemoryAnswersWithAGrowingAgeAndAMissTimesOut) {
  AttachedRoot root({.hot_table_bytes = 64 << 10});
  Must(root.store->Write(Batch().Put("k", "v").Put("large", RandomBytes(100'000, 1))));
  AttachedReader reader = Attach(root.address);
  root.Stop();

  EXPECT_EQ(reader.Get("k"), "v");
  EXPECT_EQ(reader.Get("none"), std::nullopt);
  EXPECT_EQ(Try(reader, "large"), Tried::kWouldBlock);
  reader.SetTimeout(milliseconds(30));
  EXPECT_EQ(CodeOf([&] { reader.Get("large"); }), QS_TIMEOUT);
  EXPECT_THAT(qs_last_error(), HasSubstr("cannot connect"));

  ASSERT_TRUE(Eventually([&] { return reader.position().age_ms > 150; }));
  reader.SetMaxAge(milliseconds(150));
  EXPECT_EQ(CodeOf([&] { reader.Get("k"); }), QS_STALE);
  EXPECT_EQ(CodeOf([&] { Try(reader, "none"); }), QS_STALE);
}

TEST(NodeAway, TheNodesOwnMaxAgeAppliesUnlessTheReaderSetsOne) {
  AttachedRoot root({.max_age = absl::Milliseconds(50)});
  Put(*root.store, "k", "v");
  const AttachedReader reader = Attach(root.address);
  root.Stop();
  EXPECT_TRUE(Eventually([&] { return CodeOf([&] { reader.Get("k"); }) == QS_STALE; }));
  ASSERT_EQ(qs_set_option(reader.handle(), "max_age_ms", -1), QS_OK);
  EXPECT_EQ(reader.Get("k"), "v");
}

TEST(NodeAway, ItsOwnThreadsAreRefusedAlthoughReadersKeepTheMemory) {
  AttachedRoot root;
  Put(*root.store, "k", "v");
  const AttachedReader reader = Attach(root.address);
  root.store->Close();
  EXPECT_THAT(root.store->Get("k"), StatusIs(absl::StatusCode::kCancelled));
  EXPECT_THAT(root.store->Get("none"), StatusIs(absl::StatusCode::kCancelled));
  EXPECT_EQ(reader.Get("k"), "v");
}

TEST(Restart, AMissWaitsForANodeThatWaitsForTheLock) {
  AttachedRoot root({.hot_table_bytes = 0});
  Put(*root.store, "k", "v");
  const AttachedReader reader = Attach(root.address);
  StoreOptions options = root.options;
  options.node.lock_timeout = absl::Milliseconds(20);
  EXPECT_THAT(Store::Open(options), FailsWith(HasSubstr("in use")));

  options.node.lock_timeout = kPatience;
  auto successor = std::async(std::launch::async, [&] { return Store::Open(options); });
  root.server.reset();
  auto miss = std::async(std::launch::async, [&] { return reader.Get("k"); });
  root.store.reset();
  root.store = Must(successor.get());
  root.server = Must(AttachServer::Start({.listen = root.address}, *root.store));
  EXPECT_EQ(miss.get(), "v");
}

TEST(Rule21, AReaderThatOnlyHitsFindsTheSuccessor) {
  AttachedRoot root;
  Put(*root.store, "k", "0");
  const AttachedReader blocking = Attach(root.address);
  const AttachedReader polling = Attach(root.address);
  for (const char* expected : {"1", "2", "3"}) {
    root.Stop();
    root.Start();
    Put(*root.store, "k", expected);
    ASSERT_TRUE(Eventually([&] { return blocking.Get("k") == expected; }));
    std::string value;
    EXPECT_TRUE(Eventually(
        [&] { return polling.TryGetInto("k", value) == Tried::kFound && value == expected; }));
  }
}

// The old node lives on here, so only the miss can tell the reader of its successor.
TEST(Rule21, AnAnswerFromTheSuccessorEndsTheUseOfTheOldMemory) {
  const std::string large = RandomBytes(100'000, 1);
  AttachedRoot root({.hot_table_bytes = 64 << 10});
  Must(root.store->Write(Batch().Put("a", "old").Put("b", large)));
  const AttachedReader reader = Attach(root.address);
  ASSERT_EQ(reader.Get("a"), "old");

  Must(root.store->Backup(root.dir / "copy"));
  Must(Promote(root.dir / "copy"));
  const auto successor = Must(Store::Open({.dir = root.dir / "copy", .node = root.options.node}));
  Must(successor->Write(Batch().Put("a", "new").Put("b", "new")));
  std::filesystem::remove(root.dir / "attach");
  const auto server = Must(AttachServer::Start({.listen = root.address}, *successor));

  EXPECT_EQ(reader.Get("b"), "new");
  EXPECT_EQ(reader.Get("a"), "new");
}

TEST(Rule21, ASuccessorThatIsBehindIsNotUsedUntilItHasCaughtUp) {
  Deployment deployment;
  const std::string address = "unix:" + deployment.NewPath();
  const std::string large = RandomBytes(100'000, 1);
  const NodeOptions node = {.hot_table_bytes = 64 << 10, .attachable = true};
  Must(deployment.root()->Write(Batch().Put("k", "old").Put("large", large)));
  ReplicaHost& behind = deployment.AddReplica({.node = node});
  behind.Stop();
  Put(*deployment.root(), "k", "new");
  ReplicaHost& first = deployment.AddReplica({.node = node});
  auto server = Must(AttachServer::Start({.listen = address}, *first));
  AttachedReader reader = Attach(address);
  ASSERT_EQ(reader.Get("k"), "new");
  server.reset();
  first.Stop();
  deployment.root().StopServing();

  const auto stays_with_old_memory = [&](Node& successor, const char* cause) {
    server = nullptr;
    server = Must(AttachServer::Start({.listen = address}, successor));
    reader.SetTimeout(milliseconds(100));
    EXPECT_TRUE(Eventually(
        [&] {
          return CodeOf([&] { reader.Get("large"); }) == QS_TIMEOUT &&
                 std::string_view(qs_last_error()).find(cause) != std::string_view::npos;
        },
        absl::Seconds(10)))
        << qs_last_error();
    reader.SetTimeout(absl::ToChronoMilliseconds(kPatience));
    EXPECT_EQ(reader.Get("k"), "new");
  };
  stays_with_old_memory(*deployment.LaunchReplica({.node = node}), "has not caught up");
  behind.Start();
  stays_with_old_memory(*behind, "behind the index 2");

  deployment.root().StartServing();
  EXPECT_EQ(reader.Get("large"), large);
  EXPECT_EQ(reader.Get("k"), "new");
}

TEST(AttachedToAFollower, ReadsAreRefusedUntilItIsReadyAndFetchedOnAProxy) {
  Deployment deployment;
  const std::string address = "unix:" + deployment.NewPath();
  Put(*deployment.root(), "k", "v");
  deployment.root().StopServing();
  ProxyHost& proxy = deployment.LaunchProxy(
      {.cache = {.window = absl::ZeroDuration()}, .node = {.attachable = true}});
  const auto server = Must(AttachServer::Start({.listen = address}, *proxy));
  const AttachedReader reader = Attach(address);
  EXPECT_FALSE(reader.position().ready);
  EXPECT_EQ(CodeOf([&] { reader.Get("none"); }), QS_UNAVAILABLE);
  EXPECT_THAT(qs_last_error(), HasSubstr("has not caught up"));

  deployment.root().StartServing();
  reader.WaitFor(1, absl::ToChronoMilliseconds(kPatience));
  EXPECT_TRUE(
      Eventually([&] { return CodeOf([&] { EXPECT_EQ(reader.Get("k"), "v"); }) == QS_OK; }));
  EXPECT_GE(proxy.stats().fetched_keys, 1);
  EXPECT_EQ(Try(reader, "k"), Tried::kFound);
}

TEST(AttachedToAFollower, AResyncReplacesWhatItShows) {
  Deployment deployment({.retention = {.log_age = absl::ZeroDuration(), .log_hold_bytes = 0}});
  RootHost& root = deployment.root();
  const std::string address = "unix:" + deployment.NewPath();
  Must(root->Write(Batch().Put("kept", "1").Put("gone", "1")));
  ReplicaHost& replica = deployment.AddReplica({.node = {.attachable = true}});
  const auto server = Must(AttachServer::Start({.listen = address}, *replica));
  const AttachedReader reader = Attach(address);
  ASSERT_EQ(reader.Get("gone"), "1");

  root.StopServing();
  Must(root->Write(Batch().Put("kept", "2").Delete("gone")));
  const Index last = Put(*root, "new", "3");
  Must(root->Compact());
  root.StartServing();
  reader.WaitFor(last, absl::ToChronoMilliseconds(kPatience));
  EXPECT_EQ(replica.stats().snapshots_loaded, 2);
  EXPECT_THAT(reader.MultiGet({"kept", "gone", "new"}).values,
              ::testing::ElementsAre("2", std::nullopt, "3"));
}

}  // namespace
}  // namespace qs::test
