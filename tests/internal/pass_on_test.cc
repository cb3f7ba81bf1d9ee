// A follower may pass a checked entry on before its own sync. It still shows, reports and serves
// fetches for only what is durable.
#include <atomic>
#include <memory>

#include "lib/replication/log_sender.h"
#include "qs/v1/replication.pb.h"
#include "tests/internal/rig.h"

namespace qs::test {
namespace {

using ::absl::StatusCode;
using internal::LogSender;

// A root, a replica, and below that a replica and a proxy, all at k@1.
class Rule22 : public Rig {
 protected:
  Rule22() {
    Put(root_, "k", "1");
    Reach(*parent_, 1);
    AwaitChildren(1);
  }

  void AwaitChildren(Index index) {
    Reach(child_, index);
    Reach(proxy_, index);
  }

  // Writes k@2, which both children get and the parent loses. It stays cut off from the root.
  void LoseTheParentsSync() {
    std::atomic<bool> cut = false;
    host("parent").disk.sync.InterruptAnyThread(
        [&] {
          Put(root_, "k", "2");
          EXPECT_TRUE(Eventually([&] { return cut.load(); }));
        },
        [&] {
          AwaitChildren(2);
          host("parent").disk.powered = false;
          network_.SetConnected("root", false);
          cut = true;
        });
    parent_ = &OpenReplica("parent");
    ASSERT_EQ(parent_->index(), 1);
  }

  Store& root_ = OpenRoot();
  Replica* parent_ = &OpenReplica("parent");
  Replica& child_ = OpenReplica("child", {"parent"});
  Proxy& proxy_ = OpenProxy({.upstreams = {"parent"}});
};

TEST_F(Rule22, ChildHasAnEntryThatItsParentNeitherShowsNorReports) {
  internal::SnapshotLimiter limiter(1, UINT64_MAX);
  internal::ReplicationSource source(CoreOf(*parent_).shared_from_this(), limiter);
  const auto watcher =
      Must(parent_->Watch({.after = DatabaseOf(*parent_)->lineage()->CursorAt(1)}));
  const auto during_sync = [&] {
    AwaitChildren(2);
    EXPECT_THAT(child_.Get("k"), Holds("2", 2));
    EXPECT_THAT(proxy_.Get("k"), Holds("2", 2));

    EXPECT_EQ(parent_->index(), 1);
    EXPECT_THAT(parent_->Get("k"), Holds("1", 1));
    EXPECT_THAT(watcher->Next(absl::ZeroDuration()), StatusIs(StatusCode::kDeadlineExceeded));

    v1::FetchRequest fetch;
    v1::FetchRequest::Version& version = *fetch.add_versions();
    version.set_key("k");
    version.set_index(2);
    version.set_epoch(DatabaseOf(root_)->lineage()->EpochAt(2));
    v1::FetchReply reply;
    Must(source.Fetch(fetch, reply));
    EXPECT_EQ(reply.index(), 1);
    EXPECT_FALSE(reply.values(0).has_data());

    v1::FollowRequest request;
    request.set_after(1);
    LogSender sender(source, request, [] {});
    v1::Frame frame;
    for (int i = 0; i < 2; ++i) Must(sender.Poll(frame, /*may_block=*/false));
    EXPECT_TRUE(frame.has_entries());
    EXPECT_EQ(frame.index(), 1);
  };
  host("parent").disk.sync.InterruptAnyThread([&] { Reach(*parent_, Put(root_, "k", "2")); },
                                              during_sync);
}

TEST_F(Rule22, RootPassesNothingOnBeforeItsSync) {
  internal::SnapshotLimiter limiter(1, UINT64_MAX);
  internal::ReplicationSource source(CoreOf(root_).shared_from_this(), limiter);
  v1::FollowRequest request;
  request.set_after(1);
  LogSender sender(source, request, [] {});
  v1::Frame frame;
  Must(sender.Poll(frame, /*may_block=*/true));
  host("root").disk.sync.Interrupt([&] { Put(root_, "k", "2"); },
                                   [&] {
                                     Must(sender.Poll(frame, /*may_block=*/true));
                                     EXPECT_FALSE(frame.has_entries());
                                   });
  Must(sender.Poll(frame, /*may_block=*/true));
  EXPECT_TRUE(frame.has_entries());
}

TEST_F(Rule22, ChildrenAheadOfAParentThatLostPowerWaitForItWithNoResync) {
  LoseTheParentsSync();
  for (Node* node : std::initializer_list<Node*>{&child_, &proxy_}) {
    EXPECT_TRUE(Eventually([&] { return CoreOf(*parent_).topology().children().count() == 2; }));
    EXPECT_THAT(node->Get("k"), Holds("2", 2));
  }
  // No replica near the proxy has the value, so it must stay in the window however old it is.
  clock_.Advance(absl::Hours(3));
  Must(CoreOf(proxy_).Work(internal::MaintenanceMode::kDue));
  EXPECT_LT(DatabaseOf(proxy_)->window_start(), 2);

  network_.SetConnected("root", true);
  AwaitChildren(Put(root_, "k", "3"));
  EXPECT_EQ(Must(child_.Stats()).snapshots_loaded, 1);  // Its first.
  EXPECT_EQ(Must(proxy_.Stats()).snapshots_loaded, 1);
}

TEST_F(Rule22, ChildrenOfAPromotedParentThatIsBehindThemTakeItsHistory) {
  LoseTheParentsSync();
  Must(CoreOf(*parent_).parts().Promote(0));
  for (Node* node : std::initializer_list<Node*>{&child_, &proxy_}) {
    EXPECT_TRUE(Eventually([&] { return node->position().generation == 2; }));
    EXPECT_THAT(node->Get("k", kPatient), Holds("1", 1));
  }
}

}  // namespace
}  // namespace qs::test
