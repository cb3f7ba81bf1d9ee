// What a proxy keeps on a small disk, and what it lets go.
#include <future>
#include <list>
#include <random>
#include <unordered_map>

#include "tests/api/common.h"

namespace qs::test {
namespace {

constexpr size_t kValueBytes = 4 * kKiB;
constexpr uint64_t kSoftLimit = kMiB;  // 256 values.

// Without a hot table, every read that succeeds offline shows a value on disk.
constexpr size_t kNoHotTable = 0;

class Eviction : public ::testing::Test {
 protected:
  Proxy& AddProxy(const CacheOptions& cache, size_t hot_table_bytes = kNoHotTable) {
    return *Must(
        cluster_->AddProxy({.cache = cache, .node = {.hot_table_bytes = hot_table_bytes}}));
  }

  // Values that a proxy added afterwards does not start with.
  Contents FillOld(std::string_view prefix, int count) {
    Contents written = Fill(root_, prefix, count, kValueBytes, root_.index() * 1000);
    Must(cluster_->AdvanceTime(Hours(1)));
    return written;
  }

  void Read(Proxy& proxy, const Contents& contents, int times = 1) {
    for (int i = 0; i < times; ++i) EXPECT_EQ(CountReadable(proxy, contents), contents.size());
    Must(cluster_->Settle());
  }

  // How many of `contents` the proxy can read without the network.
  size_t Held(Proxy& proxy, const Contents& contents) {
    Must(cluster_->Settle());
    cluster_->Disconnect(proxy);
    const size_t held = CountHeld(proxy, contents);
    cluster_->Reconnect(proxy);
    Must(cluster_->Settle());
    return held;
  }

  std::unique_ptr<Cluster> cluster_ = Must(Cluster::Create());
  Store& root_ = cluster_->root();
};

TEST_F(Eviction, NothingGoesBelowTheSoftLimit) {
  const Contents data = FillOld("k", 200);
  Proxy& proxy = AddProxy({.soft_limit_bytes = kSoftLimit});
  Read(proxy, data);
  ASSERT_OK(cluster_->AdvanceTime(Hours(24)));
  ASSERT_OK(proxy.Compact());
  EXPECT_EQ(Held(proxy, data), data.size());
  EXPECT_EQ(StatsOf(proxy).evictions, 0U);
  EXPECT_NEAR(StatsOf(proxy).value_bytes, 200 * kValueBytes, 20 * kValueBytes);
}

TEST_F(Eviction, CompactFreesDeletedValues) {
  const Contents data = FillOld("k", 200);
  Proxy& proxy = AddProxy({});
  Read(proxy, data);
  ASSERT_OK(proxy.Compact());
  Batch batch;
  for (const auto& [key, entry] : data) batch.Delete(key);
  ASSERT_OK(proxy.WaitFor(Must(root_.Write(batch)), kPatience));
  ASSERT_OK(proxy.Compact());
  EXPECT_EQ(StatsOf(proxy).value_bytes, 0U);
}

TEST_F(Eviction, ColdValuesGoFirstAndTheirKeysStay) {
  const Contents hot = FillOld("hot", 50);
  std::vector<Contents> cold;
  for (const char* prefix : {"a", "b", "x", "y", "z"}) cold.push_back(FillOld(prefix, 100));
  Proxy& proxy = AddProxy({.soft_limit_bytes = kSoftLimit});
  Read(proxy, hot);
  for (const Contents& part : cold) {
    Read(proxy, part);
    Read(proxy, hot);
  }

  const NodeStats stats = StatsOf(proxy);
  EXPECT_LE(stats.value_bytes, kSoftLimit);
  EXPECT_GT(stats.value_bytes, kSoftLimit / 2);
  EXPECT_GE(stats.evictions, 550 - kSoftLimit / kValueBytes);
  EXPECT_EQ(stats.keys, 550U);
  EXPECT_EQ(Held(proxy, hot), hot.size());
  EXPECT_LT(Held(proxy, cold.front()), 10U);
  EXPECT_GT(Held(proxy, cold.back()), 90U);
  EXPECT_EQ(Must(proxy.GetDigest()), Must(root_.GetDigest()));
  Read(proxy, cold.front());
}

TEST_F(Eviction, HitsInTheHotTableCountAsUse) {
  const Contents hot = FillOld("hot", 50);
  std::vector<Contents> cold;
  for (const char* prefix : {"a", "b", "c", "d", "e", "f", "g", "i", "j", "k"}) {
    cold.push_back(FillOld(prefix, 100));
  }
  Proxy& proxy = AddProxy({.soft_limit_bytes = kSoftLimit}, 64 * kMiB);
  Read(proxy, hot, 3);
  const uint64_t hot_hits = StatsOf(proxy).hot_hits;
  for (const Contents& part : cold) {
    Read(proxy, part);
    Read(proxy, hot);
  }
  ASSERT_EQ(StatsOf(proxy).hot_hits - hot_hits, cold.size() * hot.size());

  // A snapshot reads past the hot table.
  cluster_->Disconnect(proxy);
  EXPECT_THAT(Drain(*Must(Must(proxy.GetSnapshot())->Scan({.prefix = "hot"}))), IsOkAndHolds(hot));
}

TEST_F(Eviction, AnUpdateToAHotKeyStaysCached) {
  const Contents hot = FillOld("hot", 50);
  Proxy& proxy = AddProxy({.soft_limit_bytes = kSoftLimit});
  Read(proxy, hot, 3);
  const Contents updated = FillOld("hot", 50);
  Contents never_read;
  for (const char* prefix : {"a", "b", "c", "x", "y"}) never_read.merge(FillOld(prefix, 100));
  EXPECT_LE(StatsOf(proxy).value_bytes, kSoftLimit);
  EXPECT_EQ(Held(proxy, updated), updated.size());
  EXPECT_LT(Held(proxy, never_read), 256U);
}

TEST_F(Eviction, AValueLeavesTheWindowWhenItIsOld) {
  Proxy& proxy = AddProxy({.soft_limit_bytes = 0, .window = Minutes(5)});
  const Contents first = Fill(root_, "first", 100, kValueBytes);
  ASSERT_OK(cluster_->Settle());
  ASSERT_OK(cluster_->AdvanceTime(Minutes(4)));
  const Contents second = Fill(root_, "second", 100, kValueBytes, 100);
  ASSERT_OK(cluster_->Settle());
  ASSERT_OK(proxy.Compact());
  EXPECT_EQ(Held(proxy, first), first.size());
  EXPECT_EQ(StatsOf(proxy).window_first_index, 1U);

  ASSERT_OK(cluster_->AdvanceTime(Minutes(2)));
  EXPECT_EQ(StatsOf(proxy).window_first_index, 2U);
  EXPECT_EQ(Held(proxy, first), 0U);
  EXPECT_EQ(Held(proxy, second), second.size());

  ASSERT_OK(cluster_->AdvanceTime(Minutes(4)));
  EXPECT_EQ(Held(proxy, second), 0U);
  EXPECT_EQ(StatsOf(proxy).value_bytes, 0U);
}

TEST_F(Eviction, PinnedValuesAreFetchedAheadAndStay) {
  Contents pinned = FillOld("pin/", 100);
  const Contents neighbours = FillOld("pin0", 100);
  Proxy& proxy = AddProxy({.soft_limit_bytes = 0, .pinned_prefixes = {"pin/", "also/"}});
  EXPECT_EQ(Held(proxy, pinned), pinned.size());
  pinned.merge(FillOld("also/", 20));
  Read(proxy, neighbours);
  ASSERT_OK(proxy.Compact());
  EXPECT_EQ(Held(proxy, pinned), pinned.size());
  EXPECT_EQ(Held(proxy, neighbours), 0U);
  EXPECT_EQ(StatsOf(proxy).pinned_incomplete, 0U);
}

TEST_F(Eviction, AtTheHardLimitWindowValuesGoBeforePinnedOnesAndReplicationGoesOn) {
  const Contents pinned = FillOld("pin/", 100);
  Proxy& proxy = AddProxy({.soft_limit_bytes = kSoftLimit,
                           .hard_limit_bytes = kSoftLimit,
                           .pinned_prefixes = {"pin/"}});
  const Contents window = Fill(root_, "new", 1000, kValueBytes, 5000);
  ASSERT_OK(cluster_->Settle());
  EXPECT_EQ(proxy.index(), root_.index());
  Read(proxy, window);
  EXPECT_LE(StatsOf(proxy).value_bytes, kSoftLimit * 11 / 10);
  EXPECT_GT(StatsOf(proxy).values_not_stored, 0U);
  EXPECT_EQ(Held(proxy, pinned), pinned.size());
  EXPECT_EQ(StatsOf(proxy).pinned_incomplete, 0U);

  // Pinned values that do not fit by themselves.
  const Contents too_many = FillOld("pin/more", 500);
  EXPECT_LE(StatsOf(proxy).value_bytes, kSoftLimit * 11 / 10);
  EXPECT_EQ(StatsOf(proxy).pinned_incomplete, 1U);
  EXPECT_GT(Held(proxy, too_many) + Held(proxy, pinned), 200U);
  Read(proxy, too_many);
}

TEST_F(Eviction, LimitsSmallerThanOneValueServeEveryReadAndStoreNothing) {
  const Contents data = FillOld("k", 20);
  const CacheOptions cases[] = {
      {.soft_limit_bytes = 1, .hard_limit_bytes = 1, .window = {}},
      {.min_free_disk_bytes = uint64_t{1} << 60},  // More than any disk has free.
  };
  for (const CacheOptions& cache : cases) {
    Proxy& proxy = AddProxy(cache);
    Read(proxy, data, 2);
    EXPECT_EQ(StatsOf(proxy).misses, 2 * data.size());
    EXPECT_GE(StatsOf(proxy).values_not_stored, data.size());
    EXPECT_EQ(Held(proxy, data), 0U);
  }
}

TEST_F(Eviction, SnapshotsAndScansThatOverlapItStayRight) {
  Proxy& proxy = AddProxy({.soft_limit_bytes = 0});
  const Contents before = Fill(root_, "k", 500, kValueBytes);
  ASSERT_OK(cluster_->Settle());
  const auto snapshot = Must(proxy.GetSnapshot());
  const auto scanner = Must(proxy.Scan());
  Fill(root_, "k", 250, kValueBytes, 1000);
  ASSERT_OK(cluster_->AdvanceTime(Minutes(10)));
  ASSERT_OK(cluster_->EvictAll(proxy));
  EXPECT_EQ(Must(Drain(*scanner)), before);
  EXPECT_EQ(Must(Drain(*Must(snapshot->Scan()))), before);
}

// On the real clock, with nobody to ask for a pass.
class UntendedProxy : public ::testing::Test {
 protected:
  ProxyHost& AddProxy(const CacheOptions& cache) {
    return deployment_.AddProxy({.cache = cache, .node = {.hot_table_bytes = kNoHotTable}});
  }

  Deployment deployment_;
  RootHost& root_ = deployment_.root();
};

TEST_F(UntendedProxy, StaysWithinItsLimitsUnderAStreamOfMisses) {
  // A flush counts up to a mebibyte twice. Only from this size is there room for that in the limit.
  constexpr uint64_t kHardLimit = 8 * kMiB;
  const Contents data = Fill(*root_, "k", 1000, 48 * kKiB);
  ProxyHost& proxy =
      AddProxy({.soft_limit_bytes = kHardLimit / 2, .hard_limit_bytes = kHardLimit, .window = {}});
  uint64_t peak = 0;
  for (const auto& [key, entry] : data) {
    ASSERT_EQ(Must(proxy->Get(key, kPatiently)), entry);
    peak = std::max(peak, proxy.stats().value_bytes);
  }
  EXPECT_LE(peak, kHardLimit * 11 / 10);
  EXPECT_TRUE(Eventually([&] { return proxy.stats().value_bytes <= kHardLimit / 2; }));
  EXPECT_TRUE(Eventually([&] { return DirectoryBytes(proxy.options.dir) < kHardLimit; }))
      << DirectoryBytes(proxy.options.dir);
}

TEST_F(UntendedProxy, RemembersTheHotSetAcrossARestart) {
  const Contents cold = Fill(*root_, "cold", 500, kValueBytes);
  const Contents hot = Fill(*root_, "cold000250/hot", 100, kValueBytes, 1000);
  ProxyHost& proxy = AddProxy({.window = {}});
  EXPECT_EQ(CountReadable(*proxy, hot), hot.size());
  EXPECT_EQ(CountReadable(*proxy, cold), cold.size());
  for (int i = 0; i < 3; ++i) EXPECT_EQ(CountReadable(*proxy, hot), hot.size());

  proxy.options.cache.soft_limit_bytes = kSoftLimit;
  proxy.Restart();
  EXPECT_TRUE(Eventually([&] {
    const NodeStats stats = proxy.stats();
    return stats.evictions > 0 && stats.value_bytes <= kSoftLimit;
  }));
  root_.Stop();
  EXPECT_EQ(CountReadable(*proxy, hot), hot.size());
}

TEST_F(UntendedProxy, RebuildsItsWindowAtOpen) {
  ProxyHost& proxy = AddProxy({.soft_limit_bytes = 0, .window = Hours(1)});
  const Contents recent = Fill(*root_, "k", 200, kValueBytes);
  deployment_.CatchUp(*proxy);
  proxy.Restart();
  EXPECT_EQ(proxy.stats().window_first_index, 1U);
  ASSERT_OK(proxy->Compact());
  root_.Stop();
  EXPECT_EQ(CountReadable(*proxy, recent), recent.size());
}

TEST_F(UntendedProxy, CloseCancelsARunningCompaction) {
  // At this rate the compaction would outlast the test's timeout.
  ProxyHost& proxy = AddProxy({.compaction_bytes_per_second = 16 * kKiB});
  const Contents data = Fill(*root_, "k", 500, 16 * kKiB);
  deployment_.CatchUp(*proxy);
  auto compacting = std::async(std::launch::async, [&] { return proxy->Compact(); });
  ASSERT_EQ(compacting.wait_for(std::chrono::milliseconds(500)), std::future_status::timeout);
  proxy->Close();
  EXPECT_THAT(compacting.get(), StatusIs(kCancelled));
  proxy.Restart();
  EXPECT_EQ(CountReadable(*proxy, data), data.size());
}

double LruHitRatio(const std::vector<uint64_t>& accesses, size_t capacity) {
  std::list<uint64_t> order;
  std::unordered_map<uint64_t, std::list<uint64_t>::iterator> places;
  double hits = 0;
  for (const uint64_t key : accesses) {
    if (const auto found = places.find(key); found != places.end()) {
      ++hits;
      order.erase(found->second);
    } else if (order.size() == capacity) {
      places.erase(order.back());
      order.pop_back();
    }
    places[key] = order.insert(order.begin(), key);
  }
  return hits / static_cast<double>(accesses.size());
}

TEST(SimulateHitRatioTest, CountsFirstAccessesAsMissesAndKeepsUpWithLru) {
  const std::vector<uint64_t> twice = {1, 2, 3, 1, 2, 3};
  EXPECT_EQ(SimulateHitRatio(twice, 100), 0.5);
  EXPECT_EQ(SimulateHitRatio(twice, 0), 0);
  EXPECT_EQ(SimulateHitRatio({}, 100), 0);

  std::mt19937_64 random(1);
  std::vector<uint64_t> skewed(100'000);
  for (uint64_t& key : skewed) key = random() % (uint64_t{2} << random() % 16);
  EXPECT_GE(SimulateHitRatio(skewed, 1000), LruHitRatio(skewed, 1000) - 0.003);
}

TEST_F(Eviction, OneLargeBatchDoesNotPassTheHardLimit) {
  Proxy& proxy = AddProxy({.soft_limit_bytes = kSoftLimit / 2, .hard_limit_bytes = kSoftLimit});
  constexpr int kValues = 4000;
  Batch batch;
  for (int i = 0; i < kValues; ++i) batch.Put(Key("k", i), RandomBytes(kValueBytes, i));
  ASSERT_OK(proxy.WaitFor(Must(root_.Write(batch)), kPatience));
  EXPECT_GE(StatsOf(proxy).values_not_stored, kValues - kSoftLimit / kValueBytes);
}

TEST_F(Eviction, AnImportThatNobodyReadsDoesNotPushOutWhatIsRead) {
  const Contents hot = FillOld("hot", 100);
  const Contents later = FillOld("later", 100);
  Proxy& proxy = AddProxy({.soft_limit_bytes = kSoftLimit, .hard_limit_bytes = 2 * kSoftLimit});
  Read(proxy, hot, 3);

  Fill(root_, "a", 300, kValueBytes, 5000);
  EXPECT_EQ(Held(proxy, hot), hot.size());
  EXPECT_EQ(StatsOf(proxy).evictions, 0U);

  Fill(root_, "b", 1000, kValueBytes, 6000);
  EXPECT_EQ(Held(proxy, hot), hot.size());
  EXPECT_LE(StatsOf(proxy).value_bytes, 2 * kSoftLimit);
  EXPECT_GT(StatsOf(proxy).evictions, 0U);

  // A miss finds room too, at the latest when it is repeated.
  for (int i = 0; i < 3; ++i) Read(proxy, later);
  EXPECT_EQ(Held(proxy, later), later.size());
  EXPECT_EQ(Held(proxy, hot), hot.size());
}

TEST_F(Eviction, ValuesThatNoReplicaHasYetOutrankThoseThatAreRead) {
  const Contents hot = FillOld("hot", 200);
  Replica& replica = *Must(cluster_->AddReplica());
  Proxy& proxy = *Must(cluster_->AddProxy(
      {.upstreams = {cluster_->address(root_)},
       .replicas = {cluster_->address(replica)},
       .cache = {.soft_limit_bytes = kSoftLimit, .hard_limit_bytes = 3 * kSoftLimit},
       .node = {.hot_table_bytes = kNoHotTable}}));
  Read(proxy, hot, 3);
  cluster_->HoldAt(replica, root_.index());
  const Contents only_here = Fill(root_, "a", 400, kValueBytes, 5000);
  EXPECT_EQ(Held(proxy, hot), hot.size());
  Fill(root_, "b", 200, kValueBytes, 6000);
  EXPECT_LT(Held(proxy, hot), hot.size());
  EXPECT_EQ(Held(proxy, only_here), only_here.size());
}

TEST_F(Eviction, MissesThatReachTheHardLimitDoNotCostTheWindowTheValuesThatAreRead) {
  const Contents old = FillOld("old", 600);
  Proxy& proxy = AddProxy({.soft_limit_bytes = kSoftLimit, .hard_limit_bytes = 2 * kSoftLimit});
  const Contents window = Fill(root_, "new", 330, kValueBytes);
  Must(cluster_->Settle());
  Read(proxy, window);
  std::vector<std::string> keys;
  for (const auto& [key, entry] : old) keys.push_back(key);
  for (int i = 0; i < 3; ++i) ASSERT_OK(proxy.MultiGet(keys, kPatiently));
  EXPECT_EQ(Held(proxy, window), window.size());
  EXPECT_GT(StatsOf(proxy).evictions, 0U);
}

}  // namespace
}  // namespace qs::test
