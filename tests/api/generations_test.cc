// A change of root: promoting, deposing and rejoining.
#include <atomic>
#include <future>
#include <thread>

#include "tests/api/common.h"
#include "tests/support/network.h"

namespace qs::test {
namespace {

class Generations : public ::testing::Test {
 protected:
  Generations() {
    const std::string reader = GenerateToken();
    read_only_.token_file = WriteFile(deployment_.NewPath(), reader + "\n");
    const std::string& all = deployment_.security().token_file;
    WriteFile(all, ReadFile(all) + "\n" + reader + "\n");
    root_.Restart();
    Put(*root_, "k", "shared");
  }

  // A root of the next generation, which knows nothing of the first.
  RootHost& AddRestored() {
    if (backup_.empty()) Must(root_->Backup(backup_ = deployment_.NewPath()));
    const std::string dir = deployment_.NewPath();
    Must(Restore(backup_, dir));
    return deployment_.AddRoot({.dir = dir});
  }

  ClientOptions At(std::vector<std::string> addresses) const {
    return {.security = deployment_.security(), .addresses = std::move(addresses)};
  }

  static absl::Status TryPut(Writer& writer) {
    Batch batch;
    batch.Put("k", "refused");
    return writer.Write(batch).status();
  }

  static bool EventuallyIn(Node& node, uint64_t generation) {
    return Eventually([&] { return node.position().generation == generation; });
  }

  Deployment deployment_;
  RootHost& root_ = deployment_.root();
  Security read_only_;
  std::string backup_;
};

const auto kDeposed = StatusIs(kFailedPrecondition, HasSubstr("deposed by generation 2"));

TEST_F(Generations, AClientWritesToTheLatestAndDeposesTheOtherForGood) {
  RootHost& heir = AddRestored();
  const auto client = Must(Client::Connect(At({root_.address(), heir.address()})));
  Put(*client, "k", "new");
  EXPECT_THAT(heir->Get("k"), Holds("new"));
  ASSERT_TRUE(Eventually([&] {
    Put(*client, "k", "new");
    return root_.stats().deposed_by == 2;
  }));
  for (int run = 0; run < 2; ++run, root_.Restart()) {
    EXPECT_THAT(TryPut(*root_), kDeposed);
    EXPECT_THAT(TryPut(*deployment_.Connect(root_.address())), kDeposed);
    EXPECT_THAT(root_->Get("k"), Holds("shared"));
    EXPECT_THAT(root_->Get("k", {.max_age = Hours(1)}),
                StatusIs(kUnavailable, HasSubstr("deposed")));
  }
  root_.Stop();
  EXPECT_THAT(ReadFile(root_.options.dir + "/QS"), HasSubstr("format 2"));
  EXPECT_THAT(Promote(root_.options.dir), IsOkAndHolds(3U));
  EXPECT_THAT(ReadFile(root_.options.dir + "/QS"), HasSubstr("format 1"));
  root_.Start();
  EXPECT_TRUE(Eventually([&] {
    Put(*client, "k", "back");
    return ::testing::Value(root_->Get("k"), Holds("back"));
  }));
}

TEST_F(Generations, NeitherAReaderNorAnotherDatabaseDeposes) {
  RootHost& heir = AddRestored();
  ReplicaHost& reader = deployment_.AddReplica(
      {.upstreams = {root_.address(), heir.address()}, .security = read_only_});
  ASSERT_TRUE(EventuallyIn(*reader, 2)) << "a follower moves to the later generation";
  heir.Stop();
  ASSERT_TRUE(Eventually(
      [&] { return ::testing::Value(reader.stats().upstream_error, HasSubstr("has replaced")); }));
  EXPECT_THAT(Promote({.address = reader.address(), .security = read_only_}),
              StatusIs(kPermissionDenied));

  RootHost& stranger = deployment_.AddRoot();
  EXPECT_THAT(Promote(At({stranger.address()}), 9), IsOkAndHolds(9U));
  Put(*Must(Client::Connect(At({root_.address(), stranger.address()}))), "k", "ours");
  EXPECT_THAT(root_->Get("k"), Holds("ours"));
  EXPECT_EQ(root_.stats().deposed_by, 0U);

  heir.Start();
  reader.options.security = deployment_.security();
  reader.Restart();
  EXPECT_TRUE(Eventually([&] { return root_.stats().deposed_by == 2; }));
}

TEST_F(Generations, AFirstAsyncReadGoesToTheLatest) {
  RootHost& heir = AddRestored();
  Put(*heir, "k", "new");
  // A survey that is slow under load is not waited for.
  EXPECT_TRUE(Eventually([&] {
    const auto client = Must(Client::Connect(At({root_.address(), heir.address()})));
    std::promise<bool> is_new;
    client->GetAsync("k", kPatiently, [&](const auto& result) {
      is_new.set_value(::testing::Value(result, Holds("new")));
    });
    const bool answer = is_new.get_future().get();
    client->Close();
    return answer;
  }));
}

TEST_F(Generations, AFirstReadWaitsForADistantNewRoot) {
  RootHost& heir = AddRestored();
  Put(*heir, "k", "new");
  const std::string& address = heir.address();
  const Forwarder far(std::stoi(address.substr(address.rfind(':') + 1)),
                      std::chrono::milliseconds(300));
  // Under load, even the longer wait may not be enough.
  EXPECT_TRUE(Eventually([&] {
    const auto client = Must(Client::Connect(At({root_.address(), far.address()})));
    // A read with little time does not end the wait for the next.
    client->Get("k", {.timeout = absl::Milliseconds(10)}).IgnoreError();
    return ::testing::Value(client->Get("k", kPatiently), Holds("new"));
  }));
}

TEST_F(Generations, ARunningReplicaIsPromotedWhileItServes) {
  ReplicaHost& heir = deployment_.AddReplica();
  ProxyHost& proxy = deployment_.AddProxy({.upstreams = {root_.address(), heir.address()}});
  ReplicaHost& child = deployment_.AddReplica({.upstreams = {heir.address()}});
  ReplicaHost& never_ready = deployment_.LaunchReplica({.upstreams = {ReservedPort().address()}});
  EXPECT_THAT(Promote(At({proxy.address()})), StatusIs(kFailedPrecondition, HasSubstr("proxy")));
  EXPECT_THAT(Promote(At({never_ready.address()})),
              StatusIs(kFailedPrecondition, HasSubstr("never caught up")));
  EXPECT_THAT(Promote(At({heir.address(), child.address()})), StatusIs(kInvalidArgument));

  std::atomic<bool> done = false;
  std::thread load([&] {
    for (int i = 0; !done; ++i) {
      EXPECT_THAT(heir->Get("k"), Holds("shared"));
      Batch batch;
      batch.Put("load", std::to_string(i));
      root_->Write(batch).IgnoreError();
    }
  });
  EXPECT_THAT(Promote(At({heir.address()})), IsOkAndHolds(2U));
  done = true;
  load.join();
  EXPECT_TRUE(Eventually([&] { return root_.stats().deposed_by == 2; }));
  EXPECT_EQ(heir->position().role, Role::kRoot);

  const auto client = deployment_.Connect(heir.address());
  for (const uint64_t generation : {2, 3}) {
    if (generation == 3) Must(Promote(At({heir.address()}), 3));
    const Index index = Put(*client, "new", std::to_string(generation));
    for (Node* node : std::initializer_list<Node*>{&*proxy, &*child}) {
      ASSERT_TRUE(EventuallyIn(*node, generation));
      ASSERT_OK(node->WaitFor(index, kPatience));
      EXPECT_THAT(node->Get("new", kPatiently), Holds(std::to_string(generation)));
    }
  }

  heir.Stop();
  EXPECT_THAT(Replica::Open(heir.options), StatusIs(kFailedPrecondition, HasSubstr("promoted")));
  EXPECT_THAT(Must(Store::Open({heir.options.dir}))->Get("new"), Holds("3"));
}

TEST_F(Generations, ARootPromotedOfflineTellsItsParentWhenThatIsBack) {
  ReplicaHost& heir = deployment_.AddReplica();
  heir.Stop();
  root_.Stop();
  Must(Promote(heir.options.dir));
  deployment_.AddRoot({.dir = heir.options.dir});
  root_.Start();
  EXPECT_TRUE(Eventually([&] { return root_.stats().deposed_by == 2; }));
}

TEST_F(Generations, ABackupDoesNotRememberItsSource) {
  const std::string copy = deployment_.NewPath();
  ASSERT_OK(Backup(At({root_.address()}), copy));
  EXPECT_THAT(ListFiles(copy), Not(::testing::Contains("parent.hint")));
}

TEST_F(Generations, AReplacedRootRejoinsAndKeepsItsOwnWritesAside) {
  Put(*root_, "doomed", "shared");
  RootHost& heir = AddRestored();
  Put(*heir, "k", "new");
  Put(*root_, "k", "first");
  Put(*root_, "k", "say \"last\"");
  Delete(*root_, "doomed");
  Put(*root_, "binary", "\xff");
  root_.Stop();

  ReplicaHost& rejoined =
      deployment_.LaunchReplica({.dir = root_.options.dir, .upstreams = {heir.address()}});
  ASSERT_TRUE(EventuallyIn(*rejoined, 2));
  EXPECT_TRUE(Eventually([&] { return rejoined->Get("k", {.max_age = Hours(1)}).ok(); }));
  EXPECT_THAT(rejoined->Get("k"), Holds("new"));
  EXPECT_EQ(rejoined.stats().deposed_by, 0U);
  const std::string folder = root_.options.dir + "/set-aside.1.6/";
  EXPECT_EQ(ReadFile(folder + "puts.jsonl"), R"({"index":4,"key":"k","value":"say \"last\""})"
                                             "\n"
                                             R"({"index":6,"key":"binary","value_base64":"/w=="})"
                                             "\n");
  EXPECT_EQ(ReadFile(folder + "deletes.jsonl"), "{\"index\":5,\"key\":\"doomed\"}\n");
}

TEST_F(Generations, WithoutItsLogARejoiningRootKeepsAllItsData) {
  RootHost& heir = AddRestored();
  root_.options.retention = {.log_age = Seconds(0), .log_hold_bytes = 0};
  root_.Restart();
  Put(*root_, "k", "only here");
  ASSERT_OK(root_->Compact());
  ASSERT_GT(root_.stats().log_first_index, 2U);
  root_.Stop();

  ReplicaHost& rejoined =
      deployment_.LaunchReplica({.dir = root_.options.dir, .upstreams = {heir.address()}});
  ASSERT_TRUE(EventuallyIn(*rejoined, 2));
  EXPECT_THAT(Must(Replica::Open({root_.options.dir + "/set-aside.1.2"}))->Get("k"),
              Holds("only here"));
}

TEST_F(Generations, TwoRestoresOfOneBackupAreNeverMixed) {
  RootHost& first = AddRestored();
  RootHost& second = AddRestored();
  const auto client = Must(Client::Connect(At({first.address(), second.address()})));
  EXPECT_THAT(TryPut(*client), StatusIs(kFailedPrecondition, HasSubstr("both made generation 2")));

  const auto reader = Must(Client::Connect(At({first.address(), second.address()})));
  Put(*second, "k", "second");
  EXPECT_THAT(reader->Get("k", kPatiently), Holds("shared"));
  first.Stop();
  EXPECT_THAT(reader->Get("k", kPatiently), StatusIs(kUnavailable));

  first.Start();
  EXPECT_THAT(Promote(At({second.address()}), 3), IsOkAndHolds(3U));
  Put(*client, "k", "settled");
  first.Stop();
  EXPECT_THAT(reader->Get("k", kPatiently), Holds("settled"));
}

}  // namespace
}  // namespace qs::test
