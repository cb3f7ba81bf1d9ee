// Roots on etcd that also publish an archive.
#include "tests/etcd/servers.h"
#include "tests/support/data.h"

namespace qs::test {
namespace {

class PublishingRoots : public EtcdTest {
 protected:
  RootHost& AddPublisher(const EtcdOptions& etcd) {
    RootHost& root = AddRoot(etcd);
    root.options.etcd.timeout = kPatience;
    root.options.archive = {.url = url_, .interval = absl::Milliseconds(10)};
    root.Restart();
    return root;
  }

  static bool SeesArchived(const RootHost& root, Index index) {
    return Eventually([&] {
      const NodeStats stats = root.stats();
      return stats.archive_index == index && stats.archive_failing == 0;
    });
  }

  const std::string url_ = "file://" + NewPath();
};

TEST_F(PublishingRoots, ShareAnArchiveThatRestoresTheDatabaseWithoutEtcd) {
  EtcdCluster etcd(1);
  RootHost& a = AddPublisher(etcd.options());
  RootHost& b = AddPublisher(etcd.options());
  ASSERT_TRUE(SeesArchived(a, Put(*a, "first", "v")));
  for (int i = 0; i < 20; ++i) Put(i % 2 == 0 ? *a : *b, Key("k", i), Text(1000, i));
  const Digest earlier = Must(b->GetDigest());
  const Index earlier_index = b->index();
  a.Stop();
  const Index last = Delete(*b, "first");
  ASSERT_TRUE(SeesArchived(b, last));
  const Digest newest = Must(b->GetDigest());
  b.Stop();
  etcd.member(0).Kill();

  const std::string past = NewPath();
  ASSERT_OK(RestoreFromArchive({.url = url_, .dir = past, .index = earlier_index}));
  EXPECT_EQ(Must(Must(Store::Open({past}))->GetDigest()), earlier);
  const std::string present = NewPath();
  ASSERT_THAT(RestoreFromArchive({.url = url_, .dir = present}), IsOkAndHolds(2));
  EXPECT_EQ(Must(Must(Store::Open({present}))->GetDigest()), newest);

  // The restored root founds a log on a new etcd, where an old one joins it and publishes again.
  const EtcdCluster new_etcd(1);
  RootHost& restored = AddRoot(new_etcd.options(), present);
  b.options.etcd.endpoints = new_etcd.options().endpoints;
  b.Start();
  EXPECT_EQ(Put(*b, "after", "v"), last + 1);
  ASSERT_TRUE(SeesArchived(b, last + 1));
  const auto follower = Must(Replica::Open({.dir = NewPath(), .upstreams = {url_}}));
  Must(follower->WaitFor(last + 1, kPatience));
  Must(restored->WaitFor(last + 1, kPatience));
  EXPECT_EQ(Must(follower->GetDigest()), Must(restored->GetDigest()));
  EXPECT_EQ(follower->position().generation, 2);
}

TEST_F(PublishingRoots, OneThatLagsBehindTheArchiveIsNotTakenForAFork) {
  const EtcdCluster etcd(1);
  Forwarder link(etcd.port(0));
  RootHost& ahead = AddPublisher(etcd.options());
  RootHost& behind =
      AddPublisher({.endpoints = {link.address()}, .insecure = true, .create_database = true});
  ASSERT_TRUE(SeesArchived(behind, Put(*behind, "k", "shared")));
  link.Cut();
  const Index index = Put(*ahead, "k", "ahead");
  EXPECT_TRUE(SeesArchived(behind, index));
  EXPECT_LT(behind->index(), index);

  ahead.Stop();
  link.Restore();
  EXPECT_TRUE(SeesArchived(behind, Put(*behind, "k", "caught up")));
}

}  // namespace
}  // namespace qs::test
