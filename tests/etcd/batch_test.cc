// Times to live and prefixes, with several roots on one log.
#include "tests/etcd/servers.h"
#include "tests/support/data.h"

namespace qs::test {
namespace {

using enum absl::StatusCode;
using SharedBatches = EtcdTest;

TEST_F(SharedBatches, ExpireEachKeyOnceAndAlsoAfterTheirRootHasGone) {
  const EtcdCluster etcd(1);
  RootHost& a = AddRoot(etcd.options());
  RootHost& b = AddRoot(etcd.options());
  RootHost& c = AddRoot(etcd.options());
  Must(a->Write(Batch().Put("first", "v", absl::Milliseconds(100))));
  Must(a->WaitFor(2, kPatience));
  Must(a->Write(Batch().Put("second", "v", absl::Milliseconds(500))));
  a.Stop();
  for (RootHost* root : {&b, &c}) {
    Must((*root)->WaitFor(4, kPatience));
    Must((*root)->Compact());  // Waits for the root's own attempt, if it is making one.
  }
  EXPECT_EQ(Put(*b, "last", ""), 5);
  EXPECT_EQ(b.stats().keys, 1);
  EXPECT_EQ(Must(b->ListWrites({.author = "qs"})).writes.size(), 2);
}

TEST_F(SharedBatches, JudgeAPrefixByWhatAnotherRootHasJustWritten) {
  const EtcdCluster etcd(1);
  RootHost& a = AddRoot(etcd.options());
  RootHost& b = AddRoot(etcd.options());
  const Index since = Put(*a, "p/1", "v");
  Put(*a, "p/2", "v");
  EXPECT_THAT(b->Write(Batch().RequireUnchanged("p/", since)), StatusIs(kAborted));
  const Index last = Put(*a, "p/3", "v");
  const Index deleted =
      Must(b->Write(Batch().RequireUnchanged("p/", last).DeletePrefix("p/").SetAuthor("ann")));
  Must(a->WaitFor(deleted, kPatience));
  const WriteRecord write = Must(a->ListWrites({.limit = 1})).writes.at(0);
  EXPECT_EQ(write.author, "ann");
  EXPECT_EQ(write.deletes, 3);
  EXPECT_EQ(a.stats().keys, 0);
}

}  // namespace
}  // namespace qs::test
