// Roots that meet the wrong etcd, one that has gone back in time, or a later generation.
#include <filesystem>

#include "qs/recovery.h"
#include "tests/etcd/servers.h"
#include "tests/support/data.h"

namespace qs::test {
namespace {

namespace fs = std::filesystem;
using enum absl::StatusCode;
using ::testing::HasSubstr;
using WrongEtcd = EtcdTest;

TEST_F(WrongEtcd, AnEmptyRootOnlyJoinsByDefault) {
  const EtcdCluster etcd(1);
  const EtcdOptions defaults{.endpoints = etcd.options().endpoints, .insecure = true};
  RootHost& joining = LaunchRoot(defaults);
  ASSERT_TRUE(Reports(joining, "qs init"));
  joining.Restart();  // Its directory exists now, and still holds no database.
  ASSERT_TRUE(Reports(joining, "qs init"));
  EXPECT_THAT(joining->Get("k"), StatusIs(kUnavailable, HasSubstr("holds no log")));
  EXPECT_FALSE(etcd.State().lineage.has_value());

  const std::string dir = NewPath();
  Must(Store::Open({dir}));
  RootHost& first = LaunchRoot(defaults, dir);
  Must(joining->WaitFor(Put(*first, "k", "v"), kPatience));
  EXPECT_THAT(joining->Get("k"), Holds("v", 1));
}

TEST_F(WrongEtcd, NoLogIsStartedWhileTheMembersAreOfSeveralClusters) {
  const EtcdCluster ours(1);
  const EtcdCluster theirs(1);
  EtcdOptions mixed = theirs.options();
  mixed.endpoints.push_back(ours.options().endpoints[0]);
  RootHost& root = LaunchRoot(mixed);
  ASSERT_TRUE(Reports(root, "different clusters"));
  EXPECT_FALSE(ours.State().lineage.has_value());

  Must(root->WaitFor(Put(*AddRoot(ours.options()), "k", "v"), kPatience));
  EXPECT_THAT(root->Get("k"), Holds("v", 1));
  EXPECT_FALSE(theirs.State().lineage.has_value());
}

TEST_F(WrongEtcd, NoRootWritesOnceOneHasFoundThatEtcdWasRestored) {
  EtcdCluster etcd(1);
  RootHost& ahead = AddRoot(etcd.options());
  RootHost& away = AddRoot(etcd.options());
  Must(away->WaitFor(Put(*ahead, "k", "backed up"), kPatience));
  away.Stop();
  const std::string backup = NewPath();
  etcd.member(0).Kill();
  fs::copy(etcd.data_dir(0), backup, fs::copy_options::recursive);
  etcd.member(0).Start();
  ahead.options.etcd.timeout = kPatience;
  ahead.Restart();
  EXPECT_EQ(Put(*ahead, "k", "acknowledged"), 2);

  etcd.member(0).Kill();
  fs::remove_all(etcd.data_dir(0));
  fs::rename(backup, etcd.data_dir(0));
  etcd.member(0).Start();
  ASSERT_TRUE(Reports(ahead, "forked history"));
  away.Start();
  ASSERT_TRUE(Reports(away, "restored from a backup"));
  EXPECT_THAT(away->Write(Batch().Put("k", "fork")), StatusIs(kUnavailable));
  EXPECT_EQ(etcd.State().head.index, 1);
}

using Deposing = EtcdTest;

TEST_F(Deposing, OneRootOnEtcdDeposesAll) {
  const EtcdCluster etcd(1);
  RootHost& told = AddRoot(etcd.options());
  RootHost& other = AddRoot(etcd.options());
  RootHost& away = AddRoot(etcd.options());
  Must(other->WaitFor(Put(*told, "k", "old"), kPatience));
  away.Stop();
  const std::string backup = NewPath();
  const std::string dir = NewPath();
  Must(told->Backup(backup));
  Must(Restore(backup, dir));
  RootHost& heir = AddRoot({}, dir);
  const internal::EtcdLog::State before = etcd.State();

  const auto client = Connect({told.address(), heir.address()});
  ASSERT_TRUE(Eventually([&] {
    Put(*client, "k", "new");
    return other.stats().deposed_by == 2;
  }));
  away.Start();
  ASSERT_TRUE(Eventually([&] { return away.stats().deposed_by == 2; }));
  for (RootHost* root : {&told, &other, &away}) {
    EXPECT_THAT((*root)->Write(Batch().Put("k", "lost")),
                StatusIs(kFailedPrecondition, HasSubstr("deposed")));
    EXPECT_TRUE(Eventually([&] { return (*root)->position().age == absl::InfiniteDuration(); }));
  }
  // Nor does a round that was decided before the news commit after it.
  const auto etcd_log = Must(internal::EtcdLog::Open(etcd.options()));
  absl::StatusOr<bool> won;
  ASSERT_TRUE(Eventually([&] { return (won = etcd_log->Append(before, "x", 2, 0, {}, 0)).ok(); }));
  EXPECT_FALSE(*won);

  // The old roots can join the new generation's log, and do not depose that.
  heir.options.etcd = etcd.options();
  heir.options.etcd.peer_security = security();
  heir.options.etcd.prefix = other.options.etcd.prefix = "/next";
  heir.Restart();
  ASSERT_TRUE(Eventually([&] { return !heir.stats().upstream.empty(); }));
  other.Restart();
  ASSERT_TRUE(Eventually([&] { return other->Write(Batch().Put("k", "rejoined")).ok(); }));
  EXPECT_EQ(heir.stats().deposed_by, 0);
}

}  // namespace
}  // namespace qs::test
