// An operator's tools: backup, restore, promote and verify; and what a damaged file does.
#include <filesystem>
#include <future>

#include "tests/api/common.h"

namespace qs::test {
namespace {

class Recovery : public ::testing::Test {
 protected:
  ClientOptions Remote(const std::string& address) const {
    return {.address = address, .security = deployment_.security()};
  }

  static bool EventuallyAt(const Node& node, const Node& root) {
    return Eventually([&] {
      const Position position = node.position();
      return position.generation == root.position().generation && position.index == root.index();
    });
  }

  Deployment deployment_;
  RootHost& root_ = deployment_.root();
};

// Flips a byte of the largest table file under `dir`, `fraction` of the way in.
void DamageLargestTable(const std::string& dir, double fraction) {
  std::string path;
  std::string bytes;
  for (const std::string& file : ListFiles(dir)) {
    const std::string candidate = std::filesystem::path(dir) / file;
    if (file.ends_with(".sst") && std::filesystem::file_size(candidate) > bytes.size()) {
      path = candidate;
      bytes = ReadFile(path);
    }
  }
  ASSERT_FALSE(bytes.empty());
  bytes[static_cast<size_t>(fraction * static_cast<double>(bytes.size()))] ^= 0x10;
  WriteFile(path, bytes);
}

TEST_F(Recovery, ABackupTakenDuringWritesRestoresToOneIndex) {
  Fill(*root_, "k", 500, kKiB);
  ReplicaHost& replica = deployment_.AddReplica();
  const struct {
    const char* name;
    std::function<absl::Status(const std::string&)> backup;
    bool has_history;
  } cases[] = {
      {"root", [&](const auto& dir) { return root_->Backup(dir); }, true},
      {"replica", [&](const auto& dir) { return replica->Backup(dir); }, true},
      {"remote", [&](const auto& dir) { return Backup(Remote(replica.address()), dir); }, false},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    const Index old = Put(*root_, "changed", "old");
    const Index before = Put(*root_, "changed", "new");
    deployment_.CatchUp(*replica);
    const std::string backup = deployment_.NewPath();
    auto copying = std::async(std::launch::async, c.backup, backup);
    for (int i = 0; copying.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready;) {
      Put(*root_, Key(c.name, ++i), "v");
    }
    ASSERT_OK(copying.get());
    EXPECT_THAT(DirectoryRole(backup), IsOkAndHolds(Role::kReplica));

    const std::vector<std::string> files = ListFiles(backup);
    const std::string dir = deployment_.NewPath();
    EXPECT_THAT(Restore(backup, dir), IsOkAndHolds(root_->position().generation + 1));
    EXPECT_EQ(ListFiles(backup), files);
    const auto restored = Must(Store::Open({.dir = dir}));
    const Index index = restored->index();
    EXPECT_GE(index, before);
    EXPECT_EQ(Must(restored->GetDigest()), Must(root_->GetDigest(index)));
    EXPECT_EQ(restored->GetAt("changed", old).status().code(), c.has_history ? kOk : kOutOfRange);
    EXPECT_EQ(Put(*restored, "next", "v"), index + 1);

    // A backup also seeds a replica.
    EXPECT_EQ(deployment_.AddReplica({.dir = backup}).stats().snapshots_loaded, 0U);
  }
}

TEST_F(Recovery, ToolsRefuseWhatWouldLoseData) {
  Put(*root_, "k", "v");
  const TempDir occupied;
  WriteFile(occupied / "thesis.txt", "precious");
  const ReservedPort nobody;
  const std::string backup = deployment_.NewPath();
  const std::string fresh = deployment_.NewPath();
  ASSERT_OK(root_->Backup(backup));
  ProxyHost& proxy = deployment_.AddProxy();
  ReplicaHost& never_ready = deployment_.LaunchReplica({.upstreams = {nobody.address()}});

  const auto in_the_way = StatusIs(kFailedPrecondition, HasSubstr(occupied.path()));
  EXPECT_THAT(root_->Backup(occupied.path()), in_the_way);
  EXPECT_THAT(Backup(Remote(root_.address()), occupied.path()), in_the_way);
  EXPECT_THAT(Restore(backup, occupied.path()), in_the_way);
  EXPECT_THAT(Promote(occupied.path()), in_the_way);
  EXPECT_THAT(ListFiles(occupied.path()), ElementsAre("thesis.txt"));

  const auto lacks_values = StatusIs(kFailedPrecondition, HasSubstr("proxy"));
  EXPECT_THAT(proxy->Backup(fresh), lacks_values);
  EXPECT_THAT(Backup(Remote(proxy.address()), fresh), lacks_values);
  EXPECT_THAT(never_ready->Backup(fresh), StatusIs(kUnavailable));
  EXPECT_THAT(Backup(Remote(nobody.address()), fresh), StatusIs(kUnavailable));
  proxy.Stop();
  never_ready.Stop();
  EXPECT_THAT(Promote(proxy.options.dir), lacks_values);
  EXPECT_THAT(Promote(never_ready.options.dir), StatusIs(kFailedPrecondition));
  EXPECT_THAT(Promote(fresh), StatusIs(kNotFound));
  EXPECT_THAT(Restore(deployment_.NewPath(), fresh), StatusIs(kNotFound));
  EXPECT_OK(Restore(backup, fresh)) << "a failure left something behind";
}

TEST_F(Recovery, ARemoteBackupThatStallsFailsAndLeavesNothing) {
  Fill(*root_, "k", 200, 16 * kKiB);
  Forwarder link(root_.port());
  link.FreezeAfter(2 * kMiB);
  ClientOptions source = Remote(link.address());
  source.timeout = Milliseconds(500);
  const std::string dir = deployment_.NewPath();
  EXPECT_FALSE(Backup(source, dir).ok());
  EXPECT_THAT(DirectoryRole(dir), StatusIs(kNotFound));
}

TEST_F(Recovery, AfterAPromoteFollowersAheadResyncAndTheOthersCarryOn) {
  ReplicaHost& heir = deployment_.AddReplica();
  ReplicaHost& level = deployment_.AddReplica();
  ReplicaHost& ahead = deployment_.AddReplica();
  ProxyHost& proxy = deployment_.AddProxy({.upstreams = {ahead.address()}});
  Put(*root_, "k", "shared");
  deployment_.CatchUp(*heir);
  deployment_.CatchUp(*level);
  Mirror saved(*level);
  saved.CatchUp(*root_);
  heir.Stop();
  level.Stop();
  Put(*root_, "k", "lost");
  Put(*root_, "lost", "lost");
  Put(*root_, "also lost", "lost");
  Mirror watching(*proxy);
  watching.CatchUp(*root_);
  for (int read = 0; read < 3; ++read) EXPECT_THAT(proxy->Get("k"), Holds("lost", 2));
  const Cursor lost_cursor = watching.cursor();
  const Contents lost_contents = watching.contents();
  const uint64_t generation = root_->position().generation;

  root_.Stop();
  EXPECT_THAT(Promote(heir.options.dir), IsOkAndHolds(generation + 1));
  EXPECT_THAT(DirectoryRole(heir.options.dir), IsOkAndHolds(Role::kRoot));
  root_.options.dir = heir.options.dir;
  root_.Start();
  EXPECT_EQ(Put(*root_, "k", "kept"), 2U);  // The same key and index as a lost write.
  level.Start();

  const Contents want = {{"k", {"kept", 2}}};
  for (Node* node : std::initializer_list<Node*>{&*level, &*ahead, &*proxy}) {
    ASSERT_TRUE(EventuallyAt(*node, *root_)) << StatsOf(*node).upstream_error;
    EXPECT_THAT(node->Get("k"), Holds("kept", 2));
    EXPECT_THAT(node->Get("lost"), IsAbsent());
    EXPECT_EQ(StatsOf(*node).snapshots_loaded, node == &*level ? 0U : 2U);
  }
  Mirror from_lost(*root_, {.after = lost_cursor}, lost_contents);
  Mirror from_shared(*level, {.after = saved.cursor()}, saved.contents());
  for (Mirror* mirror : {&watching, &from_lost, &from_shared}) {
    mirror->CatchUp(*root_);
    EXPECT_EQ(mirror->contents(), want);
    EXPECT_EQ(mirror->resets(), mirror == &from_shared ? 0 : 1);
  }
}

TEST_F(Recovery, ADeposedRootIsRefusedUntilItIsPromotedPastTheOther) {
  Put(*root_, "k", "shared");
  const std::string backup = deployment_.NewPath();
  const std::string dir = deployment_.NewPath();
  ASSERT_OK(root_->Backup(backup));
  EXPECT_THAT(Restore(backup, dir, 7), IsOkAndHolds(7U));
  RootHost& promoted = deployment_.AddRoot({.dir = dir});
  ReplicaHost& follower = deployment_.AddReplica({.upstreams = {promoted.address()}});
  ASSERT_TRUE(EventuallyAt(*follower, *promoted));

  Put(*root_, "k", "deposed");
  follower.options.upstreams = {root_.address()};
  follower.Restart();
  EXPECT_TRUE(Eventually([&] {
    return ::testing::Value(follower.stats().upstream_error, HasSubstr("generation"));
  })) << follower.stats().upstream_error;
  EXPECT_THAT(follower->Get("k"), Holds("shared", 1));

  root_.Stop();
  EXPECT_THAT(Promote(root_.options.dir, 8), IsOkAndHolds(8U));
  root_.Start();
  ASSERT_TRUE(EventuallyAt(*follower, *root_)) << follower.stats().upstream_error;
  EXPECT_THAT(follower->Get("k"), Holds("deposed", 2));
}

TEST(VerifyTest, ComparesAnyTwoRolesAtOneIndex) {
  const auto cluster = Must(Cluster::Create());
  Store& root = cluster->root();
  Replica& replica = *Must(cluster->AddReplica());
  Proxy& proxy = *Must(cluster->AddProxy(Valueless()));
  Proxy& twin = *Must(cluster->AddProxy());
  cluster->HoldAt(replica, 3);
  cluster->HoldAt(proxy, 2);
  cluster->HoldAt(twin, 2);
  for (uint64_t seed = 0; seed < 4; ++seed) Fill(root, "k", 50, 100, seed);
  ASSERT_OK(cluster->Settle());

  const std::pair<Node*, Node*> pairs[] = {
      {&root, &replica}, {&replica, &root}, {&root, &proxy}, {&proxy, &replica}, {&proxy, &twin}};
  for (const auto& [a, b] : pairs) {
    const Comparison comparison = Must(Verify(*a, *b));
    EXPECT_TRUE(comparison.equal());
    EXPECT_EQ(comparison.a, Must(root.GetDigest(std::min(a->index(), b->index()))));
  }

  // A proxy that is ahead has no past to compare, so the other must catch up.
  cluster->Release(twin);
  ASSERT_OK(cluster->Settle());
  EXPECT_THAT(Verify(proxy, twin, kBriefly), StatusIs(kDeadlineExceeded));
}

TEST_F(Recovery, VerifyNoticesEveryKindOfDifference) {
  Must(root_->Write(Batch().Put("a", "1").Put("b", "2")));
  const auto client = deployment_.Connect(root_.address());
  EXPECT_TRUE(Must(Verify(*client, *deployment_.AddProxy())).equal());
  const std::pair<const char*, Batch> cases[] = {
      {"value", Batch().Put("a", "1").Put("b", "3")},
      {"key", Batch().Put("a", "1").Put("c", "2")},
      {"swapped values", Batch().Put("a", "2").Put("b", "1")},
      {"extra empty value", Batch().Put("a", "1").Put("b", "2").Put("c", "")},
  };
  for (const auto& [name, batch] : cases) {
    const auto other = Must(Store::Open({.dir = deployment_.NewPath()}));
    Must(other->Write(batch));
    EXPECT_FALSE(Must(Verify(*client, *other)).equal()) << name;
  }
}

// The parameter is how far into the table file the byte lies.
class FlippedByte : public Recovery, public ::testing::WithParamInterface<double> {};

INSTANTIATE_TEST_SUITE_P(, FlippedByte, ::testing::Values(0.0, 0.5));

TEST_P(FlippedByte, GivesErrorsAndNeverAShortScanOrSnapshot) {
  const Contents data = Fill(*root_, "k", 2000, kKiB);
  // Bootstrapped from a snapshot, it has no log, so its largest file holds current values.
  ReplicaHost& damaged = deployment_.AddReplica();
  ASSERT_OK(damaged->Compact());
  damaged.Stop();
  DamageLargestTable(damaged.options.dir, GetParam());
  const std::string restored = deployment_.NewPath();
  EXPECT_THAT(Restore(damaged.options.dir, restored), StatusIs(kDataLoss));
  EXPECT_THAT(DirectoryRole(restored), StatusIs(kNotFound));
  damaged.options.upstreams.clear();  // Otherwise it would mend itself.
  damaged.Start();

  const size_t readable = CountReadable(*damaged, data);
  EXPECT_LT(readable, data.size());
  EXPECT_GT(readable, data.size() / 2);
  const auto client = deployment_.Connect(damaged.address());
  for (Reader* reader : std::initializer_list<Reader*>{&*damaged, client.get()}) {
    EXPECT_THAT(ScanAll(*reader), StatusIs(kDataLoss));
    EXPECT_THAT(ScanAll(*reader, {.keys_only = true}), StatusIs(kDataLoss));
    EXPECT_THAT(reader->GetDigest(), StatusIs(kDataLoss));
    const auto watcher = Must(reader->Watch());
    absl::StatusOr<WatchEvent> event = watcher->Next(kPatience);
    while (event.ok() && event->kind == WatchEvent::Kind::kContents)
      event = watcher->Next(kPatience);
    EXPECT_THAT(event, StatusIs(kDataLoss));
  }
  EXPECT_THAT(Backup(Remote(damaged.address()), deployment_.NewPath()), StatusIs(kDataLoss));

  ReplicaHost& child = deployment_.LaunchReplica({.upstreams = {damaged.address()}});
  EXPECT_TRUE(Eventually([&] { return !child.stats().upstream_error.empty(); }));
  EXPECT_FALSE(child->position().ready);
  ProxyHost& proxy =
      deployment_.AddProxy(Valueless({.replicas = {damaged.address(), root_.address()}}));
  EXPECT_EQ(Must(ScanAll(*proxy)), data);
}

}  // namespace
}  // namespace qs::test
