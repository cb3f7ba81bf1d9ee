// Cuts the power before each change to a file, throughout each thing that a node or a tool does.
// --gtest_random_seed chooses what the cuts lose.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "lib/api/open.h"
#include "lib/db/core.h"
#include "lib/db/node_access.h"
#include "lib/util/hash.h"
#include "qs/recovery.h"
#include "tests/campaign/damage.h"
#include "tests/campaign/disk.h"
#include "tests/campaign/fleet.h"
#include "tests/support/data.h"
#include "tests/support/deployment.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace qs::campaign {
namespace {

namespace fs = std::filesystem;
using test::Contents;
using test::Key;
using test::Must;
using test::ScanAll;

// Without `upstreams`, a follower has only what is in its directory.
absl::StatusOr<std::unique_ptr<Node>> Open(Role role, const std::string& dir, const Disk& disk,
                                           const std::vector<std::string>& upstreams = {},
                                           const Security& security = {}) {
  const internal::NodeEnvironment environment{.env = disk.env()};
  const NodeOptions node{.hot_table_bytes = 0};
  if (role == Role::kRoot) return internal::OpenStore({.dir = dir, .node = node}, environment);
  if (role == Role::kReplica) {
    return internal::OpenReplica(
        {.dir = dir, .upstreams = upstreams, .security = security, .node = node}, environment);
  }
  return internal::OpenProxy(
      {.dir = dir, .upstreams = upstreams, .security = security, .node = node}, environment);
}

// Every key and its index, which a proxy knows with no replica.
Contents KeysOf(Reader& reader) { return Must(ScanAll(reader, {.keys_only = true})); }

// Differs between any two directories that a node could tell apart.
uint64_t Fingerprint(const std::string& dir) {
  uint64_t sum = 0;
  for (const auto& file : fs::recursive_directory_iterator(dir)) {
    const uint64_t name = internal::Hash(file.path().string().substr(dir.size()));
    sum += file.is_directory() ? name : internal::Hash(ContentsOf(file.path()), name);
  }
  return sum;
}

class PowerCuts : public ::testing::Test {
 protected:
  struct Cut {
    std::string dir;
    Index acknowledged;
    bool finished;  // The work had returned.
  };

  // The keys are long, so that a record of the MANIFEST spans sectors.
  void Write(Store& root) {
    const int round = static_cast<int>(keys_.size());
    Batch batch;
    for (int i = round; i < round + 4; ++i) {
      batch.Put(Key(std::string(600, 'k'), i), test::RandomBytes(1500, 10 * round + i));
    }
    const Index index = Must(root.Write(batch));
    if (&root == node_.get()) acknowledged_ = index;
    keys_[index] = KeysOf(root);
  }
  Store& root() { return static_cast<Store&>(*node_); }

  // A closed root that has both tables and a write-ahead log.
  void MakeRoot(const std::string& dir) {
    node_ = Must(Open(Role::kRoot, dir, disk_));
    Write(root());
    Must(root().Compact());
    Write(root());
    node_.reset();
  }

  void Reopen() {
    internal::LocalDb& db = internal::NodeAccess::CoreOf(*node_)->db();
    Must(db.Reopen(*Must(db.Current())));
  }

  // The different states in which a power cut leaves the disk, during `work` and after it. The
  // power is cut `times` before each change.
  std::vector<Cut> CutsDuring(const std::function<void()>& work, int times = 1) {
    std::vector<Cut> cuts;
    std::set<std::pair<uint64_t, Index>> seen;
    const auto cut = [&](bool finished) {
      if (shown_by_ != nullptr) acknowledged_ = shown_by_->index();
      const Cut next{scratch_ / std::to_string(++images_), acknowledged_, finished};
      disk_.Capture(next.dir, /*power_cut=*/true, dice_);
      if (seen.emplace(Fingerprint(next.dir), next.acknowledged).second) cuts.push_back(next);
    };
    disk_.BeforeEachChange([&] {
      for (int i = 0; i < times; ++i) cut(/*finished=*/false);
    });
    EXPECT_NO_THROW(work());
    disk_.BeforeEachChange(nullptr);
    seen.clear();
    for (int i = 0; i < 8; ++i) cut(/*finished=*/true);
    return cuts;
  }

  // Returns the generation in which the node opens.
  uint64_t ExpectWhole(Role role, const Cut& cut) {
    SCOPED_TRACE(cut.dir);
    const Disk disk(cut.dir);
    const absl::StatusOr<std::unique_ptr<Node>> opened = Open(role, cut.dir, disk);
    EXPECT_OK(opened);
    if (!opened.ok()) return 0;
    Node& node = **opened;
    const NodeStats stats = Must(node.Stats());
    EXPECT_EQ(stats.damage, "");
    EXPECT_EQ(stats.storage_error, "");
    EXPECT_EQ(stats.repairs, 0);
    EXPECT_GE(node.index(), cut.acknowledged);
    // A follower answers nothing until it has caught up once.
    if (cut.acknowledged > 0 || (node.index() > 0 && stats.position.ready)) {
      EXPECT_TRUE(KeysOf(node) == keys_.at(node.index()));
      EXPECT_OK(node.GetDigest());
    }
    return stats.position.generation;
  }

  // A promote that was cut short can be run again.
  void ExpectPromoted(const Cut& cut) {
    if (!cut.finished && Must(DirectoryRole(cut.dir)) == Role::kReplica) {
      const Disk disk(cut.dir);
      EXPECT_OK(Promote(cut.dir));
    }
    EXPECT_GE(ExpectWhole(Role::kRoot, cut), 2);
  }

  void Follow(Role role) {
    test::Deployment deployment({.retention = {.log_age = absl::ZeroDuration()}});
    test::RootHost& parent = deployment.root();
    const auto catch_up = [&] {
      if (node_ == nullptr) {
        node_ = Must(Open(role, dir_, disk_, {parent.address()}, deployment.security()));
      }
      Must(node_->WaitFor(parent->index(), test::kPatience));
      acknowledged_ = parent->index();
    };
    Write(*parent);
    const std::vector<Cut> cuts = CutsDuring([&] {
      catch_up();
      Write(*parent);
      catch_up();
      node_.reset();
      ASSERT_TRUE(test::Eventually([&] { return parent.stats().children == 0; }));
      Write(*parent);
      Write(*parent);
      Must(parent->Compact());
      catch_up();
      EXPECT_TRUE(test::Eventually([&] { return Must(node_->Stats()).snapshots_loaded == 1; }));
      node_.reset();
    });
    for (const Cut& cut : cuts) ExpectWhole(role, cut);
  }

  // Leaves a closed root whose marker is not durable yet.
  void CrashInASwitchOfDataDirectories() {
    node_ = Must(Open(Role::kRoot, dir_, disk_));
    Write(root());
    const std::string marker = ContentsOf(dir_ + "/QS");
    Disk::Image crashed;
    disk_.BeforeEachChange([&] {
      if (!crashed.path.empty() || ContentsOf(dir_ + "/QS") == marker) return;
      crashed = disk_.Capture(scratch_ / "crashed", /*power_cut=*/false, dice_);
    });
    Reopen();
    disk_.BeforeEachChange(nullptr);
    node_.reset();
    disk_.Restore(crashed);
  }

  // Leaves a closed root whose second write is in its log, but is not durable.
  void CrashBeforeASync(bool sync_failed = false) {
    node_ = Must(Open(Role::kRoot, dir_, disk_));
    Write(root());
    const std::string log = dir_ + "/" + FilesByKind(dir_, dice_).at("write-ahead log");
    const uint64_t synced_bytes = fs::file_size(log);
    Disk::Image crashed;
    disk_.BeforeEachChange([&] {
      if (!crashed.path.empty() || fs::file_size(log) == synced_bytes) return;
      crashed = disk_.Capture(scratch_ / "crashed", /*power_cut=*/false, dice_);
    });
    Write(root());
    disk_.BeforeEachChange(nullptr);
    node_.reset();
    disk_.Restore(crashed);
    if (sync_failed) disk_.Strand(log, synced_bytes);
  }

  // No cut may take back an index that the follower has shown.
  void ResyncWhileTheMarkerFails(Role role) {
    test::Deployment deployment({.retention = {.log_age = absl::ZeroDuration()}});
    test::RootHost& parent = deployment.root();
    const auto open = [&] {
      node_ = Must(Open(role, dir_, disk_, {parent.address()}, deployment.security()));
    };
    Write(*parent);
    open();
    Must(node_->WaitFor(parent->index(), test::kPatience));
    node_.reset();
    parent.StopServing();
    Write(*parent);
    Write(*parent);
    Must(parent->Compact());
    open();
    shown_by_ = node_.get();
    const std::vector<Cut> cuts = CutsDuring([&] {
      disk_.FailMarkerSync();
      parent.StartServing();
      Must(node_->WaitFor(parent->index(), test::kPatience));
      Write(*parent);
      Must(node_->WaitFor(parent->index(), test::kPatience));
    });
    EXPECT_EQ(disk_.refusals(), 1);
    EXPECT_EQ(Must(node_->Stats()).snapshots_loaded, 1);
    for (const Cut& cut : cuts) ExpectWhole(role, cut);
    EXPECT_THAT(LastingStrayFiles(dir_), ::testing::IsEmpty());
    node_.reset();
  }

  const test::TempDir scratch_;
  const std::string dir_ = scratch_ / "node";
  Disk disk_{dir_};
  Dice dice_{static_cast<uint64_t>(GTEST_FLAG_GET(random_seed))};
  int images_ = 0;
  std::atomic<Index> acknowledged_ = 0;
  const Node* shown_by_ = nullptr;  // If set, its index counts as acknowledged.
  std::map<Index, Contents> keys_;
  std::unique_ptr<Node> node_;
};

TEST_F(PowerCuts, WhileARootIsCreatedCommitsFlushesAndRestarts) {
  const std::vector<Cut> cuts = CutsDuring([&] {
    MakeRoot(dir_);
    node_ = Must(Open(Role::kRoot, dir_, disk_));
    Write(root());
  });
  for (const Cut& cut : cuts) ExpectWhole(Role::kRoot, cut);
}

// Few of the cuts at any one moment tear a record, or keep the sync record but lose a new log.
TEST_F(PowerCuts, ManyTimesWhileALogIsReplaced) {
  node_ = Must(Open(Role::kRoot, dir_, disk_));
  Write(root());
  const auto flush_and_write = [&] {
    Must(Must(internal::NodeAccess::CoreOf(*node_)->db().Current())->Flush());
    Write(root());
  };
  for (const Cut& cut : CutsDuring(flush_and_write, /*times=*/8)) ExpectWhole(Role::kRoot, cut);
}

TEST_F(PowerCuts, WhileANodeReopensItsFiles) {
  MakeRoot(dir_);
  node_ = Must(Open(Role::kRoot, dir_, disk_));
  Write(root());
  const std::vector<Cut> cuts = CutsDuring([&] {
    Reopen();
    Write(root());
  });
  for (const Cut& cut : cuts) ExpectWhole(Role::kRoot, cut);
}

TEST_F(PowerCuts, AfterACrashInASwitchOfDataDirectories) {
  CrashInASwitchOfDataDirectories();
  node_ = Must(Open(Role::kRoot, dir_, disk_));
  for (const Cut& cut : CutsDuring([&] { Write(root()); })) ExpectWhole(Role::kRoot, cut);
}

TEST_F(PowerCuts, DataThatACutCouldTakeBackIsNotOpened) {
  CrashInASwitchOfDataDirectories();
  disk_.FailDirectorySync();
  EXPECT_THAT(
      Open(Role::kRoot, dir_, disk_),
      test::StatusIs(absl::StatusCode::kInternal, ::testing::HasSubstr("Input/output error")));

  // Once the switch is over, a disk that takes no sync can still be read.
  Must(Open(Role::kRoot, dir_, disk_));
  disk_.FailDirectorySync();
  EXPECT_TRUE(KeysOf(*Must(Open(Role::kRoot, dir_, disk_))) == keys_.at(1));
}

TEST_F(PowerCuts, ReplacedDataMayHaveTheHigherNumberAndNoKnownIndex) {
  CrashInASwitchOfDataDirectories();
  fs::rename(dir_ + "/data.1", dir_ + "/data.3");
  ASSERT_TRUE(fs::remove(dir_ + "/data.3/SYNCED"));
  disk_.FailDirectorySync();
  EXPECT_THAT(Open(Role::kRoot, dir_, disk_).status().ToString(),
              ::testing::HasSubstr("Input/output error"));
}

TEST_F(PowerCuts, AfterAReadOnlyNodeHasOpenedInASwitch) {
  CrashInASwitchOfDataDirectories();
  const std::string marker = ContentsOf(dir_ + "/QS");
  node_ = Must(Store::Open({.dir = dir_, .node = {.read_only = true}}));
  for (const Cut& cut : CutsDuring([] {})) EXPECT_EQ(ContentsOf(cut.dir + "/QS"), marker);
}

TEST_F(PowerCuts, AfterAStartOnAFullDiskHasShownAnUnsyncedWrite) {
  CrashBeforeASync();
  disk_.Fill(/*room_bytes=*/0, /*strict=*/true);
  EXPECT_THAT(Open(Role::kRoot, dir_, disk_), test::StatusIs(absl::StatusCode::kResourceExhausted));

  disk_.Fill(/*room_bytes=*/0, /*strict=*/false);
  node_ = Must(Open(Role::kRoot, dir_, disk_));
  ASSERT_EQ(node_->index(), 2);
  for (const Cut& cut : CutsDuring([] {})) ExpectWhole(Role::kRoot, cut);
}

TEST_F(PowerCuts, AfterAReadOnlyNodeHasShownAnUnsyncedWrite) {
  CrashBeforeASync();
  node_ = Must(Store::Open({.dir = dir_, .node = {.read_only = true}}));
  ASSERT_EQ(node_->index(), 2);
  for (const Cut& cut : CutsDuring([] {})) ExpectWhole(Role::kRoot, cut);
}

TEST_F(PowerCuts, AStartOnAFullDiskShowsNoWriteWhoseSyncHasFailed) {
  CrashBeforeASync(/*sync_failed=*/true);
  disk_.Fill(/*room_bytes=*/0, /*strict=*/false);
  EXPECT_TRUE(KeysOf(*Must(Open(Role::kRoot, dir_, disk_))) == keys_.at(1));
}

TEST_F(PowerCuts, AReadOnlyNodeShowsNoWriteWhoseSyncHasFailed) {
  CrashBeforeASync(/*sync_failed=*/true);
  EXPECT_TRUE(KeysOf(*Must(Store::Open({.dir = dir_, .node = {.read_only = true}}))) ==
              keys_.at(1));
}

TEST_F(PowerCuts, WhileAReplicaCannotSyncItsMarker) { ResyncWhileTheMarkerFails(Role::kReplica); }

TEST_F(PowerCuts, WhileAProxyCannotSyncItsMarker) { ResyncWhileTheMarkerFails(Role::kProxy); }

TEST_F(PowerCuts, WhileAReplicaCopiesFollowsAndResyncs) { Follow(Role::kReplica); }

TEST_F(PowerCuts, WhileAProxyCopiesFollowsAndResyncs) { Follow(Role::kProxy); }

TEST_F(PowerCuts, WhileABackupIsMadeAndPromoted) {
  node_ = Must(Open(Role::kRoot, scratch_ / "source", disk_));
  Write(root());
  for (const Cut& cut : CutsDuring([&] { Must(root().Backup(dir_)); })) {
    const bool whole = internal::Directory::ReadMarker(cut.dir).value_or(internal::Marker()).data;
    if (whole || cut.finished) ExpectWhole(Role::kReplica, cut);
  }
  for (const Cut& cut : CutsDuring([&] { Must(Promote(dir_)); })) ExpectPromoted(cut);
}

TEST_F(PowerCuts, WhileABackupIsRestored) {
  const std::string backup = scratch_ / "backup";
  MakeRoot(backup);
  for (const Cut& cut : CutsDuring([&] { Must(Restore(backup, dir_)); })) {
    if (internal::Directory::ReadMarker(cut.dir).value_or(internal::Marker()).data == 0) {
      EXPECT_FALSE(cut.finished);
      const Disk disk(cut.dir);
      EXPECT_OK(Restore(backup, cut.dir));
    }
    ExpectPromoted(cut);
  }
}

TEST_F(PowerCuts, WhileARootIsRepaired) {
  MakeRoot(dir_);
  fs::remove(dir_ + "/" + FilesByKind(dir_, dice_).at("MANIFEST"));
  disk_.ForgetUnsynced();
  for (const Cut& cut : CutsDuring([&] { Must(Repair(dir_)); })) {
    if (!cut.finished) {
      const Disk disk(cut.dir);
      EXPECT_OK(Repair(cut.dir));
    }
    EXPECT_GE(ExpectWhole(Role::kRoot, cut), 2);
  }
}

}  // namespace
}  // namespace qs::campaign
