// Keys with a time to live. What they survive is tested in tests/internal/expiry_test.cc.
#include "tests/api/common.h"

namespace qs::test {
namespace {

constexpr absl::Time kNever = absl::InfiniteFuture();

std::optional<absl::Time> ExpiryOf(Reader& reader, std::string_view key) {
  return Must(reader.GetExpiry(key));
}

WriteRecord LastWrite(Reader& reader) { return Must(reader.ListWrites({.limit = 1})).writes.at(0); }

class TimeToLive : public ::testing::Test {
 protected:
  Index Lease(std::string_view key, absl::Duration ttl, std::string_view value = "v") {
    return Must(root_.Write(Batch().Put(key, value, ttl)));
  }
  void Advance(absl::Duration duration) { Must(cluster_->AdvanceTime(duration)); }

  std::unique_ptr<Cluster> cluster_ = Must(Cluster::Create());
  Store& root_ = cluster_->root();
};

TEST_F(TimeToLive, EndsInAnOrdinaryWriteThatEveryNodeAndWatcherSees) {
  Replica& replica = *Must(cluster_->AddReplica());
  Proxy& proxy = *Must(cluster_->AddProxy());
  Mirror mirror(proxy);
  mirror.CatchUp(root_);
  Lease("late", Minutes(2));
  Lease("early", Minutes(1));
  const absl::Time written = LastWrite(root_).time;
  EXPECT_EQ(ExpiryOf(root_, "early"), written + Minutes(1));

  Advance(Minutes(1) - absl::Microseconds(1));
  EXPECT_EQ(root_.index(), 2);
  Advance(absl::Microseconds(1));
  for (Node* node : std::initializer_list<Node*>{&root_, &replica, &proxy}) {
    EXPECT_THAT(node->Get("early"), IsAbsent());
    EXPECT_THAT(node->Get("late"), Holds("v"));
    EXPECT_EQ(LastWrite(*node),
              (WriteRecord{
                  3, written + Minutes(1), "qs", "the time to live has passed", 0, 1, {"early"}}));
  }
  Advance(Hours(1));
  mirror.CatchUp(root_);
  EXPECT_THAT(mirror.contents(), IsEmpty());
  EXPECT_EQ(root_.index(), 4);
  EXPECT_EQ(StatsOf(root_).keys_expired, 2);
  EXPECT_EQ(StatsOf(replica).keys_expired, 0);
}

TEST_F(TimeToLive, FollowsTheLastPutEvenOfTheSameBytes) {
  for (const char* key : {"cleared", "extended", "shortened", "deleted"}) Lease(key, Minutes(10));
  Put(root_, "given", "v");
  const Index cleared = Put(root_, "cleared", "v");
  EXPECT_THAT(root_.Get("cleared"), Holds("v", cleared));
  Lease("extended", Minutes(30));
  Lease("shortened", Minutes(1));
  Lease("given", Minutes(1));
  Delete(root_, "deleted");
  Put(root_, "deleted", "again");
  Must(root_.Write(Batch().Put("overridden", "1", Minutes(1)).Put("overridden", "2")));

  const auto keys = [&] {
    std::vector<std::string> all;
    for (const auto& [key, entry] : Must(ScanAll(root_))) all.push_back(key);
    return all;
  };
  Advance(Minutes(1));
  EXPECT_THAT(keys(), ElementsAre("cleared", "deleted", "extended", "overridden"));
  const Index before = root_.index();
  Advance(Minutes(20));
  EXPECT_EQ(root_.index(), before);
  Advance(Minutes(20));
  EXPECT_THAT(keys(), ElementsAre("cleared", "deleted", "overridden"));
}

TEST_F(TimeToLive, IsNotSetOrClearedByARefusedBatch) {
  Lease("k", Minutes(1));
  EXPECT_THAT(root_.Write(Batch().Put("k", "w").Put("n", "", Seconds(1)).RequireAbsent("k")),
              StatusIs(kAborted));
  Advance(Minutes(1));
  EXPECT_THAT(LastWrite(root_).keys, ElementsAre("k"));
  EXPECT_EQ(root_.index(), 2);
}

TEST_F(TimeToLive, MustBePositiveAndMayBeVeryLong) {
  for (const absl::Duration ttl : {Seconds(0), Seconds(-1), -absl::InfiniteDuration()}) {
    EXPECT_THAT(root_.Write(Batch().Put("k", "v", ttl)),
                StatusIs(kInvalidArgument, HasSubstr("time to live of \"k\"")));
  }
  Lease("for ever", absl::InfiniteDuration());
  Lease("long", Seconds(INT64_MAX / 2));
  Lease("short", absl::Nanoseconds(1));
  Advance(Hours(876'000));
  EXPECT_EQ(ExpiryOf(root_, "for ever"), kNever);
  EXPECT_EQ(absl::ToCivilYear(*ExpiryOf(root_, "long"), absl::UTCTimeZone()).year(), 9999);
  EXPECT_EQ(ExpiryOf(root_, "short"), std::nullopt);
}

TEST_F(TimeToLive, OfManyKeysOrLargeValuesEndsInAFewWrites) {
  constexpr int kKeys = 20'000;
  Batch batch;
  for (int i = 0; i < kKeys; ++i) batch.Put(Key("k", i), "", Minutes(1));
  Must(root_.Write(batch));
  Advance(Minutes(1));
  EXPECT_EQ(StatsOf(root_).keys, 0);
  EXPECT_EQ(root_.index(), 4);

  const std::string large = RandomBytes(12 * kMiB, 1);
  for (int i = 0; i < 4; ++i) Lease(Key("large", i), Minutes(1), large);
  Advance(Minutes(1));
  EXPECT_EQ(StatsOf(root_).keys, 0);
  EXPECT_EQ(root_.index(), 10);
  EXPECT_EQ(StatsOf(root_).keys_expired, kKeys + 4);
}

TEST_F(TimeToLive, IsRestoredByARevertAsItWas) {
  Lease("k", Minutes(10));
  const std::optional<absl::Time> deadline = ExpiryOf(root_, "k");
  Advance(Minutes(1));
  const Index cleared = Put(root_, "k", "v");
  Must(root_.Revert(cleared, cleared));
  EXPECT_EQ(ExpiryOf(root_, "k"), deadline);

  Put(root_, "plain", "v");
  const Index leased = Lease("plain", Minutes(1));
  Must(root_.Revert(leased, leased));
  EXPECT_EQ(ExpiryOf(root_, "plain"), kNever);

  // Undoing the expiry itself must not make a temporary key permanent.
  Advance(Minutes(9));
  const Index expired = root_.index();
  const Index restored = Must(root_.Revert(expired, expired));
  EXPECT_THAT(root_.GetAt("k", restored), Holds("v"));
  Advance(Seconds(1));
  EXPECT_THAT(root_.Get("k"), IsAbsent());
}

TEST_F(TimeToLive, IsKnownToAProxyWithoutAFetch) {
  Lease("by snapshot", Hours(1));
  Proxy& proxy = *Must(cluster_->AddProxy());
  Lease("by log", Hours(2));
  Must(cluster_->Settle());
  Must(cluster_->EvictAll(proxy));
  cluster_->Disconnect(proxy);
  for (const char* key : {"by snapshot", "by log"}) {
    EXPECT_EQ(ExpiryOf(proxy, key), ExpiryOf(root_, key));
    EXPECT_NE(ExpiryOf(proxy, key), kNever);
  }
  EXPECT_EQ(StatsOf(proxy).misses, 0);
}

TEST(TimeToLiveOnTheRealClock, EndsWithoutFurtherCalls) {
  const TempDir dir;
  const auto root = Must(Store::Open({.dir = dir.path()}));
  Must(root->Write(Batch().Put("distant", "v", Hours(1))));
  const Index written = Must(root->Write(Batch().Put("near", "v", Milliseconds(50))));
  ASSERT_OK(root->WaitFor(written + 1, kPatience));
  EXPECT_THAT(root->Get("near"), IsAbsent());
  EXPECT_THAT(root->Get("distant"), Holds("v"));
}

}  // namespace
}  // namespace qs::test
