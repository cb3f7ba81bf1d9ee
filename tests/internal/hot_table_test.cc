// What a node holds in memory, how it gets there, and which reads it spares the disk.
#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/api/open.h"
#include "lib/db/shared_view.h"
#include "lib/storage/memory_pool.h"
#include "tests/internal/rig.h"

namespace qs::test {
namespace {

using ::testing::Optional;

constexpr size_t kMiB = size_t{1} << 20;

// The rig gives each node a table of a mebibyte, which holds about 900 of these values.
Index Fill(Store& root, std::string_view prefix, int count, uint64_t seed = 0) {
  Batch batch;
  for (int i = 0; i < count; ++i) batch.Put(Key(prefix, i), RandomBytes(1000, seed + i));
  return Must(root.Write(batch));
}

int CountHot(Node& node, std::string_view prefix, int count) {
  int hot = 0;
  for (int i = 0; i < count; ++i) hot += IsHot(node, Key(prefix, i)) ? 1 : 0;
  return hot;
}

uint64_t DiskReads(Node& node) {
  const NodeStats stats = Must(node.Stats());
  return stats.disk_hits + stats.absent_by_disk;
}

bool BecomesLoaded(Node& node) {
  return Eventually([&] { return Must(node.Stats()).memory_loading == 0; });
}

using InMemory = Rig;

TEST_F(InMemory, NodeLoadsItselfAfterOpeningUnlessItOnlyReads) {
  Fill(OpenRoot(), "k", 5000);
  Close("root");
  for (const bool read_only : {false, true}) {
    const auto root = Must(Store::Open({.dir = dir("root"), .node = {.read_only = read_only}}));
    ASSERT_TRUE(BecomesLoaded(*root));
    EXPECT_EQ(Must(root->Stats()).memory_share(), read_only ? 0 : 1);
    EXPECT_EQ(CountHot(*root, "k", 5000), read_only ? 0 : 5000);
  }
}

TEST_F(InMemory, OpeningDoesNotWaitForTheLoader) {
  // Background work never starts.
  struct Idle final : internal::Runtime {
    void RunSoon(internal::Pool /*pool*/, internal::Task /*task*/) override {}
  } idle;
  Put(OpenRoot(), "k", "1");
  Close("root");
  const auto root = Must(internal::OpenStore({.dir = dir("root")}, {.runtime = &idle}));
  EXPECT_EQ(Must(root->Stats()).memory_loading, 1);
  EXPECT_FALSE(IsHot(*root, "k"));
  EXPECT_THAT(root->Get("k"), Holds("1"));
}

TEST_F(InMemory, ReplicaIsLoadedAfterASnapshotAndStaysSoUnderOverwritesAndDeletes) {
  Store& root = OpenRoot();
  Fill(root, "k", 700);
  Expire(root);
  Replica& replica = OpenReplica();
  ASSERT_EQ(Must(replica.Stats()).snapshots_loaded, 1);
  for (uint64_t round = 1; round <= 4; ++round) {
    Fill(root, "k", 700, 1000 * round);
    Reach(replica, Delete(root, Key("k", 0)));
    EXPECT_EQ(CountHot(replica, "k", 700), 699);
    EXPECT_THAT(replica.Get(Key("k", 1)), Holds(RandomBytes(1000, 1000 * round + 1)));
  }
  EXPECT_EQ(Must(replica.Stats()).memory_share(), 1);
}

TEST_F(InMemory, WhatIsLeftIsLoadedOnceItFits) {
  Store& root = OpenRoot();
  Fill(root, "a", 2000);
  Fill(root, "b", 100);
  AwaitLoaded(root);
  ASSERT_EQ(CountHot(root, "b", 100), 0);
  Batch batch;
  for (int i = 0; i < 2000; ++i) batch.Delete(Key("a", i));
  Must(root.Write(batch));
  EXPECT_TRUE(Eventually([&] { return CountHot(root, "b", 100) == 100; }));
}

TEST_F(InMemory, RestartBringsTheHotSetBack) {
  Store& root = OpenRoot();
  Fill(root, "cold", 3000);
  Fill(root, "hot", 300);
  for (int round = 0; round < 3; ++round) {
    for (int i = 0; i < 300; ++i) Must(root.Get(Key("hot", i)));
  }
  const int hot = CountHot(root, "hot", 300);
  EXPECT_GE(hot, 290);
  EXPECT_EQ(CountHot(OpenRoot(), "hot", 300), hot);

  Close("root");
  const std::string hint = dir("root") + "/data.1/hot.hint";
  std::filesystem::resize_file(hint, std::filesystem::file_size(hint) / 2);
  Store& restarted = OpenRoot();
  EXPECT_EQ(CountHot(restarted, "hot", 300), 0);
  EXPECT_GT(Must(restarted.Stats()).memory_keys, 800);
}

TEST_F(InMemory, NodeThatIsGivenRoomForAllLoadsAllAndForgetsItsHotSet) {
  Store& root = OpenRoot();
  Fill(root, "k", 3000);
  Must(root.Get(Key("k", 0)));
  Close("root");
  const std::string hint = dir("root") + "/data.1/hot.hint";
  ASSERT_TRUE(std::filesystem::exists(hint));
  const auto larger = Must(Store::Open({.dir = dir("root")}));
  ASSERT_TRUE(BecomesLoaded(*larger));
  EXPECT_EQ(Must(larger->Stats()).memory_share(), 1);
  larger->Close();
  EXPECT_FALSE(std::filesystem::exists(hint));
}

TEST_F(InMemory, ProxyLoadsPinnedValuesFirst) {
  Store& root = OpenRoot();
  Fill(root, "pinned", 300);
  Expire(root);
  Fill(root, "other", 2000);
  const ProxyOptions options{.upstreams = {"root"}, .cache = {.pinned_prefixes = {"pinned"}}};
  for (int start = 0; start < 2; ++start) {
    Proxy& proxy = OpenProxy(options);
    EXPECT_TRUE(Eventually([&] { return CountHot(proxy, "pinned", 300) == 300; }));
    EXPECT_TRUE(Eventually([&] { return Must(proxy.Stats()).memory_keys > 800; }));
  }
}

TEST_F(InMemory, LargeValueIsDecodedOnceAndPassedOnCompressed) {
  const std::string value = Text(32 << 10, 1);
  Put(OpenRoot(), "loaded", value);
  Store& root = OpenRoot();
  Put(root, "written", value);
  for (int round = 0; round < 3; ++round) {
    for (const char* key : {"loaded", "written"}) {
      EXPECT_THAT(root.TryGet(key), Optional(Holds(value)));
      const StoredEntry stored = Must(root.GetStored(key)).value();
      EXPECT_EQ(stored.encoding, Encoding::kZstd);
      EXPECT_EQ(Must(Decode(stored)).value, value);
    }
  }
  EXPECT_EQ(Must(root.Stats()).decodes, 1);
  EXPECT_EQ(DiskReads(root), 2);  // Each frame once.
}

TEST_F(InMemory, WritesToOtherKeysSendNoReadToDisk) {
  Store& root = OpenRoot();
  // With these, two more keys cause no rebuild of the filter, which the snapshot could not use.
  Fill(root, "ballast", 100);
  RebuildFilter(root);
  const Index index = Put(root, "k", "1");
  const std::unique_ptr<Snapshot> snapshot = Must(root.GetSnapshot());
  const auto read = [&] {
    const NodeStats before = Must(root.Stats());
    std::string value;
    EXPECT_EQ(Must(root.MultiGet({"none", "k"})).entries[1], (Entry{"1", index}));
    EXPECT_EQ(Must(root.GetFirst(std::array<std::string_view, 2>{"none", "k"}, value)),
              (Match{1, index}));
    EXPECT_THAT(snapshot->Get("none"), IsAbsent());
    EXPECT_THAT(snapshot->Get("k"), Holds("1"));
    EXPECT_THAT(root.GetAt("none", index), IsAbsent());
    EXPECT_THAT(root.GetAt("k", index), Holds("1"));
    EXPECT_EQ(Must(root.Stats()).hot_hits - before.hot_hits, 4);
    EXPECT_EQ(Must(root.Stats()).absent_by_filter - before.absent_by_filter, 4);
  };
  host("root").disk.sync.Interrupt([&] { Put(root, "other", "2"); }, read);
  read();
}

TEST_F(InMemory, CallersBuffersAreReused) {
  Store& root = OpenRoot();
  Fill(root, "k", 2);
  const std::string first = Key("k", 0);
  const std::string second = Key("k", 1);
  std::string value;
  Must(root.GetInto(first, value));
  const void* buffer = value.data();
  Must(root.GetInto("none", value));
  Must(root.GetInto(second, value));
  EXPECT_EQ(value.data(), buffer);

  Entries out;
  Must(root.MultiGetInto(std::array<std::string_view, 2>{first, "none"}, out));
  out.entries[0]->value.reserve(5000);  // A new buffer could have the same address, but not this.
  Must(root.MultiGetInto(std::array<std::string_view, 2>{"none", second}, out));
  EXPECT_EQ(out.entries[0], std::nullopt);
  EXPECT_EQ(out.entries[1]->value, RandomBytes(1000, 1));
  EXPECT_GE(out.entries[1]->value.capacity(), 5000);
}

TEST_F(InMemory, SnapshotsAtOneIndexShareAViewThatTheNodeDoesNotKeep) {
  Store& root = OpenRoot();
  Put(root, "k", "1");
  const auto oldest = [&] { return DatabaseOf(root)->engine().OldestSnapshot(); };
  // The node lets go of its view twice a second, which may come between any two.
  EXPECT_TRUE(Eventually([&] {
    return Must(internal::SharedView::Current(CoreOf(root))) ==
           Must(internal::SharedView::Current(CoreOf(root)));
  }));
  EXPECT_TRUE(Eventually([&] { return oldest() == 0; }));
}

TEST(MemoryPoolTest, TablesDivideWhatRocksDbDoesNotNeed) {
  const auto pool = std::make_shared<internal::MemoryPool>(512 * kMiB);
  const auto large = Must(pool->NewShare(std::nullopt));
  const auto small = Must(pool->NewShare(std::nullopt));
  EXPECT_EQ(large->Report(384 * kMiB), 384 * kMiB);
  EXPECT_EQ(small->Report(4 * kMiB), 192 * kMiB);
  EXPECT_EQ(large->Report(384 * kMiB), 380 * kMiB);
  small->Report(300 * kMiB);
  EXPECT_EQ(large->Report(380 * kMiB), 192 * kMiB);
  small->Leave();

  const auto fixed = Must(pool->NewShare(84 * kMiB));
  EXPECT_EQ(fixed->Report(0), 84 * kMiB);
  EXPECT_EQ(large->Report(0), 300 * kMiB);
  EXPECT_THAT(pool->NewShare(301 * kMiB), StatusIs(absl::StatusCode::kResourceExhausted));
  large->set_disk_bytes(64 * 200 * kMiB);  // Its indexes take 200 MiB.
  EXPECT_EQ(large->Report(0), 228 * kMiB);
}

TEST_F(InMemory, LargeDatabaseMakesRoomForASmallOneOnTheSameBudget) {
  const NodeOptions node{.memory = MemoryBudget(8 * kMiB)};
  const auto large = Must(Store::Open({.dir = dir("large"), .node = node}));
  Fill(*large, "k", 8000);
  EXPECT_GT(Must(large->Stats()).memory_bytes, 5 * kMiB);
  const auto small = Must(Store::Open({.dir = dir("small"), .node = node}));
  Fill(*small, "k", 1500);
  EXPECT_EQ(Must(small->Stats()).memory_share(), 1);
  EXPECT_TRUE(Eventually([&] {
    return Must(large->Stats()).memory_bytes + Must(small->Stats()).memory_bytes <= 6 * kMiB;
  }));
}

}  // namespace
}  // namespace qs::test
