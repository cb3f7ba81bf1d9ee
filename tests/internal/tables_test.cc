// The tables that readers use without a lock.
#include <atomic>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "lib/memory/bloom.h"
#include "lib/memory/hot_table.h"
#include "lib/memory/key_filter.h"
#include "lib/proxy/recency_tracker.h"
#include "lib/util/hash.h"

namespace qs::internal {
namespace {

std::string Key(uint64_t number) { return std::to_string(number); }
uint64_t HashOf(uint64_t number) { return Hash(Key(number)); }

// Runs `writer` once, while three threads repeat `reader` with a rising number. The writer does not
// start until each of them has.
void Race(const std::function<void()>& writer, const std::function<void(uint64_t)>& reader) {
  constexpr int kReaders = 3;
  std::atomic<int> started = 0;
  std::atomic<bool> done = false;
  std::vector<std::thread> threads;
  threads.reserve(kReaders);
  for (int thread = 0; thread < kReaders; ++thread) {
    threads.emplace_back([&, thread] {
      ++started;
      // Relaxed, so that only the table itself orders readers and writer.
      for (uint64_t i = thread; !done.load(std::memory_order_relaxed); ++i) {
        reader(i);
        if (i % 1024 == 0 && ::testing::Test::HasFailure()) return;
      }
    });
  }
  while (started < kReaders) std::this_thread::yield();
  writer();
  done = true;
  for (std::thread& thread : threads) thread.join();
}

TEST(BloomFilter, HasEveryKeyAndFewOthersByEitherProbe) {
  constexpr uint64_t kKeys = 10'000;
  constexpr uint64_t kProbes = 100'000;
  // Twice the rates that KeyFilter states, and a filter so full that both answers are common.
  const struct {
    uint64_t bits_per_key;
    double most_false;
  } cases[] = {{20, 0.001}, {13, 0.007}, {4, 0.4}};
  for (const auto& c : cases) {
    SCOPED_TRACE(c.bits_per_key);
    const auto filter = BloomFilter::Create(kKeys * c.bits_per_key).value();
    for (uint64_t i = 0; i < kKeys; ++i) filter->Add(HashOf(i));
    uint64_t false_positives = 0;
    for (uint64_t i = 0; i < kKeys + kProbes; ++i) {
      const uint64_t hash = HashOf(i);
      const bool found = filter->MayContain(hash);  // AVX2, where the processor has it.
      ASSERT_EQ(found, filter->MayContainPortable(hash)) << i;
      ASSERT_TRUE(found || i >= kKeys) << i;
      false_positives += found && i >= kKeys ? 1 : 0;
    }
    EXPECT_LE(false_positives, c.most_false * kProbes);
  }
}

TEST(BloomFilter, SmallestTakesTheExtremeHashes) {
  const auto filter = BloomFilter::Create(0).value();
  for (const uint64_t hash : {uint64_t{0}, UINT64_MAX}) {
    EXPECT_TRUE(filter->Add(hash));
    EXPECT_FALSE(filter->Add(hash));
    EXPECT_TRUE(filter->MayContain(hash));
  }
}

TEST(BloomFilter, IsReusedOnlyWithinItsPowerOfTwo) {
  const auto filter = BloomFilter::Create(3 << 14).value();
  filter->Add(HashOf(1));
  filter->Clear();
  EXPECT_FALSE(filter->MayContain(HashOf(1)));
  EXPECT_FALSE(filter->Resize(5 << 14));
  EXPECT_FALSE(filter->Resize(2 << 14));
  EXPECT_TRUE(filter->Resize(4 << 14));
  EXPECT_EQ(filter->bits(), 4 << 14);
}

TEST(BloomFilter, ConcurrentAddsLoseNoBit) {
  constexpr uint64_t kKeys = 20'000;
  const auto filter = BloomFilter::Create(20 * kKeys).value();
  Race(
      [&] {
        for (uint64_t i = 0; i < kKeys; i += 2) filter->Add(HashOf(i));
      },
      [&](uint64_t i) {
        const uint64_t hash = HashOf(i % kKeys | 1);
        filter->Add(hash);
        EXPECT_TRUE(filter->MayContain(hash));
      });
  for (uint64_t i = 0; i < kKeys; i += 2) ASSERT_TRUE(filter->MayContain(HashOf(i))) << i;
}

class KeyFilterTest : public ::testing::Test {
 protected:
  KeyFilterTest() {
    filter_.Install(DraftOf(0), 0);
    filter_.Serve(true);
  }

  // Of the keys below `keys`.
  KeyFilter::Draft DraftOf(uint64_t keys) {
    KeyFilter::Draft draft = filter_.Allocate(keys).value();
    for (uint64_t i = 0; i < keys; ++i) draft->Add(HashOf(i));
    return draft;
  }
  void Add(uint64_t key) { filter_.Add(std::vector{HashOf(key)}); }
  bool Excludes(uint64_t key) const { return filter_.Excludes(HashOf(key)); }

  KeyFilter filter_;
};

TEST_F(KeyFilterTest, ExcludesOnlyWhileAFilterIsServed) {
  EXPECT_TRUE(Excludes(1));
  filter_.Serve(false);
  EXPECT_FALSE(Excludes(1));
  filter_.Serve(true);
  EXPECT_TRUE(Excludes(1));
  filter_.Install(nullptr, 0);
  EXPECT_FALSE(Excludes(1));
  EXPECT_TRUE(filter_.NeedsRebuild(0, /*being_written=*/true));
}

TEST_F(KeyFilterTest, RebuildShedsOldKeysAndKeepsThoseAddedMeanwhile) {
  Add(100);
  const KeyFilter::Draft draft = DraftOf(1);
  filter_.BeginRebuild(draft, 1);
  Add(200);
  EXPECT_FALSE(Excludes(100) || Excludes(200));
  EXPECT_TRUE(filter_.EndRebuild(draft, /*complete=*/true));
  EXPECT_TRUE(Excludes(100));
  EXPECT_FALSE(Excludes(0) || Excludes(200));
}

TEST_F(KeyFilterTest, FailedOrCancelledRebuildIsNotInstalled) {
  Add(0);
  const KeyFilter::Draft empty = DraftOf(0);
  filter_.BeginRebuild(empty, 0);
  EXPECT_FALSE(filter_.EndRebuild(empty, /*complete=*/false));
  EXPECT_FALSE(Excludes(0));
  filter_.BeginRebuild(empty, 0);
  filter_.Install(DraftOf(1), 1);
  EXPECT_FALSE(filter_.EndRebuild(empty, /*complete=*/true));
  EXPECT_FALSE(Excludes(0));
}

TEST_F(KeyFilterTest, AsksForARebuildWhenFullOrStale) {
  filter_.Install(DraftOf(1000), 1000);
  EXPECT_LE(filter_.contents().filter->bits(), 20 * 1000);
  EXPECT_FALSE(filter_.NeedsRebuild(1000, /*being_written=*/true));
  EXPECT_FALSE(filter_.NeedsRebuild(1400, /*being_written=*/true));
  EXPECT_TRUE(filter_.NeedsRebuild(1600, /*being_written=*/true));
  EXPECT_FALSE(filter_.NeedsRebuild(1100, /*being_written=*/false));
  EXPECT_TRUE(filter_.NeedsRebuild(1200, /*being_written=*/false));
  EXPECT_FALSE(filter_.NeedsRebuild(950, /*being_written=*/true));
  EXPECT_TRUE(filter_.NeedsRebuild(800, /*being_written=*/true));
}

TEST_F(KeyFilterTest, ReplacedFilterComesBackEmpty) {
  filter_.Install(DraftOf(1000), 1000);
  const BloomFilter* replaced = filter_.contents().filter.get();
  filter_.Install(nullptr, 0);
  const KeyFilter::Draft reused = filter_.Allocate(1000).value();
  EXPECT_EQ(reused.get(), replaced);
  EXPECT_FALSE(reused->MayContain(HashOf(0)));
}

TEST_F(KeyFilterTest, ReadersNeverMissAKeyWhileFiltersAreRecycled) {
  constexpr uint64_t kRounds = 400;
  Add(0);
  std::atomic<uint64_t> committed = 1;
  Race(
      [&] {
        for (uint64_t keys = 1; keys <= kRounds; ++keys) {
          const KeyFilter::Draft draft = DraftOf(keys);
          filter_.BeginRebuild(draft, keys);
          Add(keys);
          ++committed;
          EXPECT_TRUE(filter_.EndRebuild(draft, /*complete=*/true));
        }
      },
      [&](uint64_t i) { EXPECT_FALSE(Excludes(i % committed)); });
}

class HotTableTest : public ::testing::Test {
 protected:
  // Every field follows from the key and the index, so a torn or misplaced item shows.
  static StoredEntry Version(uint64_t key, Index index) {
    const uint64_t mix = Hash(Key(key), index);
    return {std::string(mix % 200, static_cast<char>(mix >> 8)), index,
            static_cast<Encoding>(mix >> 16 & 1), static_cast<uint32_t>(mix >> 24),
            static_cast<uint32_t>(mix >> 32)};
  }

  void Insert(uint64_t key, Index index, HotTable::Ticket ticket) {
    table_->Insert(Key(key), HashOf(key), Version(key, index), ticket);
  }
  void Insert(uint64_t key, Index index) { Insert(key, index, table_->ticket()); }
  void Invalidate(uint64_t key) { table_->Invalidate(std::vector{HashOf(key)}); }

  // The index of the version held, which must be whole; 0 for a miss.
  Index Find(uint64_t key) {
    StoredEntry got;
    if (!table_->Find(Key(key), HashOf(key), got)) return 0;
    const StoredEntry want = Version(key, got.index);
    EXPECT_TRUE(got.bytes == want.bytes && got.encoding == want.encoding &&
                got.length == want.length && got.checksum == want.checksum)
        << "key " << key << " at " << got.index;
    return got.index;
  }

  std::unique_ptr<HotTable> table_ = HotTable::Create(16 << 10).value();
};

TEST_F(HotTableTest, KeepsKeysAndValuesOfEveryShortLength) {
  const std::string bytes("\xff\0abcdefghijklmnopqrstuvwxyz", 28);
  for (size_t key_bytes = 1; key_bytes <= bytes.size(); ++key_bytes) {
    for (size_t value_bytes = 0; value_bytes <= bytes.size(); ++value_bytes) {
      const std::string key = bytes.substr(0, key_bytes);
      table_->Insert(key, Hash(key), {bytes.substr(0, value_bytes), 1}, table_->ticket());
      StoredEntry entry{"left over"};
      ASSERT_TRUE(table_->Find(key, Hash(key), entry));
      ASSERT_EQ(entry.bytes, bytes.substr(0, value_bytes));
    }
  }
}

TEST_F(HotTableTest, TellsKeysOfOneHashApart) {
  constexpr uint64_t kHash = 42;
  StoredEntry entry;
  table_->Insert("a", kHash, {"1", 1}, table_->ticket());
  EXPECT_FALSE(table_->Find("b", kHash, entry));
  EXPECT_FALSE(table_->Find(std::string("a\0", 2), kHash, entry));
  table_->Insert("0123456789", kHash, {"2", 2}, table_->ticket());
  EXPECT_FALSE(table_->Find("012345678x", kHash, entry));
  EXPECT_TRUE(table_->Find("0123456789", kHash, entry));
}

TEST_F(HotTableTest, OnlyReadsBegunAfterACommitMayInsert) {
  for (const bool all : {false, true}) {
    SCOPED_TRACE(all);
    Insert(1, 1);
    const HotTable::Ticket before = table_->ticket();
    all ? table_->InvalidateAll() : Invalidate(1);
    EXPECT_EQ(Find(1), 0);
    const HotTable::Ticket during = table_->ticket();
    Insert(1, 1, during);
    table_->EndCommit();
    Insert(1, 1, before);
    Insert(1, 1, during);
    EXPECT_EQ(Find(1), 0);
    Insert(1, 2);
    EXPECT_EQ(Find(1), 2);
  }
}

TEST_F(HotTableTest, KeyThatIsReadOutlastsAFloodOfOthers) {
  table_ = HotTable::Create(64 << 10).value();
  Insert(0, 1);
  Insert(1, 1);
  int misses = 0;
  for (uint64_t key = 2; key < 5000; ++key) {  // Ten times round the ring.
    table_->Insert(Key(key), HashOf(key), {std::string(300, 'x'), 1}, table_->ticket());
    if (Find(0) != 0) continue;
    ++misses;  // Its bucket overflowed.
    Insert(0, 1);
  }
  EXPECT_LE(misses, 2);
  EXPECT_EQ(Find(1), 0);
}

TEST_F(HotTableTest, IgnoresWhatItHasNoRoomFor) {
  StoredEntry entry;
  Insert(1, 1);
  table_->Insert("large", Hash("large"), {std::string(16 << 10, 'x'), 1}, table_->ticket());
  EXPECT_FALSE(table_->Find("large", Hash("large"), entry));
  EXPECT_EQ(Find(1), 1);
  for (const size_t bytes : {0, 1, 1000}) {
    table_ = HotTable::Create(bytes).value();
    Insert(1, 1);
    EXPECT_EQ(Find(1), 0);
    Invalidate(1);
    table_->InvalidateAll();
  }
}

// The ring holds fewer keys than are in use, so items are overwritten under their readers.
TEST_F(HotTableTest, HitsAreWholeAndCurrentUnderCommits) {
  constexpr uint64_t kKeys = 200;
  constexpr uint64_t kBusyKeys = 4;
  std::vector<std::atomic<Index>> disk(kKeys);
  for (std::atomic<Index>& index : disk) index = 1;
  std::atomic<uint64_t> hits = 0;
  Race(
      [&] {
        for (Index index = 2; index < 30'000 || (hits < 10'000 && !HasFailure()); ++index) {
          index % 1000 == 0 ? table_->InvalidateAll() : Invalidate(index % kBusyKeys);
          disk[index % kBusyKeys] = index;
          table_->EndCommit();
        }
      },
      [&](uint64_t i) {
        const uint64_t key = HashOf(i) % (i % 2 == 0 ? kKeys : kBusyKeys);
        const Index committed = disk[key];
        if (const Index found = Find(key); found != 0) {
          EXPECT_GE(found, committed);
          hits.fetch_add(1, std::memory_order_relaxed);
        } else {
          const HotTable::Ticket ticket = table_->ticket();
          Insert(key, disk[key], ticket);
        }
      });
}

class TrackerTest : public ::testing::Test {
 protected:
  void Miss(uint64_t key) {
    tracker_->NoteRead(HashOf(key));
    tracker_->NoteMiss();
  }
  std::optional<RecencyTracker::Memory> Recall(uint64_t key) const {
    return tracker_->Recall(HashOf(key), tracker_->now());
  }

  std::unique_ptr<RecencyTracker> tracker_ = RecencyTracker::Create(0).value();
};

TEST_F(TrackerTest, CountsHitsAndAgesByMisses) {
  EXPECT_FALSE(Recall(1));
  Miss(1);
  Miss(2);
  EXPECT_EQ(Recall(1).value().age, 2);
  for (uint32_t hits = 0; hits < 10; ++hits) {
    EXPECT_EQ(Recall(1).value().hits, std::min(hits, RecencyTracker::kMaxHits));
    tracker_->NoteRead(HashOf(1));
  }
  EXPECT_EQ(Recall(1).value().age, 0);
  EXPECT_EQ(tracker_->Recall(HashOf(1), 0).value().age, -2);
}

TEST_F(TrackerTest, AgesSurviveTheWrapOfItsClock) {
  tracker_->Load(std::string("\0\0\0\0\x0f\xff\xff\xff", 8));
  Miss(1);
  Miss(2);
  EXPECT_EQ(Recall(1).value().age, 2);
  EXPECT_EQ(Recall(2).value().age, 1);
}

TEST_F(TrackerTest, FullBucketForgetsTheLongestUnread) {
  const auto neighbour = [](uint64_t i) { return i << 32; };
  for (uint64_t i = 0; i <= 8; ++i) {
    tracker_->NoteRead(neighbour(i));
    tracker_->NoteRead(neighbour(0));
    tracker_->NoteMiss();
  }
  for (uint64_t i = 0; i <= 8; ++i) {
    EXPECT_EQ(tracker_->Recall(neighbour(i), tracker_->now()).has_value(), i != 1) << i;
  }
}

TEST_F(TrackerTest, LatestKeysMoveToATrackerOfAnotherSize) {
  for (uint64_t key = 0; key < 100; ++key) Miss(key);
  tracker_->NoteRead(HashOf(99));
  const std::string saved = tracker_->Save(10);
  tracker_ = RecencyTracker::Create(1 << 18).value();
  tracker_->Load(saved);
  for (uint64_t key = 0; key < 100; ++key) EXPECT_EQ(Recall(key).has_value(), key >= 90) << key;
  EXPECT_EQ(Recall(90).value().age, 10);
  EXPECT_EQ(Recall(99).value().hits, 1);
}

TEST_F(TrackerTest, RacesLoseNoKeyAndInventNone) {
  constexpr uint64_t kKeys = 16;
  for (uint64_t key = 0; key < kKeys; ++key) Miss(key);
  Race(
      [&] {
        for (int save = 0; save < 10; ++save) {
          for (int i = 0; i < 1000; ++i) Miss(i % kKeys);
          EXPECT_EQ(tracker_->Save(1000).size(), 8 * (1 + kKeys));
        }
      },
      [&](uint64_t i) {
        tracker_->NoteRead(HashOf(i % kKeys));
        const std::optional<RecencyTracker::Memory> memory = Recall(i % kKeys);
        EXPECT_TRUE(memory && memory->hits <= RecencyTracker::kMaxHits);
        EXPECT_FALSE(Recall(kKeys + i % kKeys));
      });
}

}  // namespace
}  // namespace qs::internal
