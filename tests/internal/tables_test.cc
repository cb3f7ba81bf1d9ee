// The tables that readers use without a lock.
#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "lib/memory/bloom.h"
#include "lib/memory/hot_table.h"
#include "lib/memory/key_filter.h"
#include "lib/memory/shared_memory.h"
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
    filter_.Install(DraftOf(0), 0, 0);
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
  filter_.Install(nullptr, 0, 0);
  EXPECT_FALSE(Excludes(1));
  EXPECT_TRUE(filter_.NeedsRebuild(0, /*being_written=*/true));
}

TEST_F(KeyFilterTest, RebuildShedsOldKeysAndKeepsThoseAddedMeanwhile) {
  Add(100);
  const KeyFilter::Draft draft = DraftOf(1);
  filter_.BeginRebuild(draft, 1, 0);
  Add(200);
  EXPECT_FALSE(Excludes(100) || Excludes(200));
  EXPECT_TRUE(filter_.EndRebuild(draft, /*complete=*/true));
  EXPECT_TRUE(Excludes(100));
  EXPECT_FALSE(Excludes(0) || Excludes(200));
}

TEST_F(KeyFilterTest, FailedOrCancelledRebuildIsNotInstalled) {
  Add(0);
  const KeyFilter::Draft empty = DraftOf(0);
  filter_.BeginRebuild(empty, 0, 0);
  EXPECT_FALSE(filter_.EndRebuild(empty, /*complete=*/false));
  EXPECT_FALSE(Excludes(0));
  filter_.BeginRebuild(empty, 0, 0);
  filter_.Install(DraftOf(1), 1, 0);
  EXPECT_FALSE(filter_.EndRebuild(empty, /*complete=*/true));
  EXPECT_FALSE(Excludes(0));
}

TEST_F(KeyFilterTest, AsksForARebuildWhenFullOrStale) {
  filter_.Install(DraftOf(1000), 1000, 0);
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
  filter_.Install(DraftOf(1000), 1000, 0);
  const BloomFilter* replaced = filter_.contents().filter.get();
  filter_.Install(nullptr, 0, 0);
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
          filter_.BeginRebuild(draft, keys, 0);
          Add(keys);
          ++committed;
          EXPECT_TRUE(filter_.EndRebuild(draft, /*complete=*/true));
        }
      },
      [&](uint64_t i) { EXPECT_FALSE(Excludes(i % committed)); });
}

TEST_F(KeyFilterTest, SaysNothingOfTheTimeBeforeItWasBuilt) {
  const KeyFilter::Draft draft = DraftOf(0);
  filter_.BeginRebuild(draft, 0, 5);
  EXPECT_TRUE(filter_.Excludes(HashOf(1), 4));
  ASSERT_TRUE(filter_.EndRebuild(draft, /*complete=*/true));
  EXPECT_FALSE(filter_.Excludes(HashOf(1), 4));
  EXPECT_TRUE(filter_.Excludes(HashOf(1), 5));
}

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;

class HotTableTest : public ::testing::Test {
 protected:
  using Held = HotReader::Held;

  // Everything follows from the key and the index, so a torn or misplaced item shows.
  std::string ValueOf(uint64_t key, Index index) const {
    const uint64_t mix = Hash(Key(key), index);
    return std::string(least_value_bytes_ + mix % value_spread_, static_cast<char>(mix >> 32));
  }
  static ValueId IdOf(Index index, std::string_view value) {
    return {index, static_cast<uint32_t>(value.size()), static_cast<uint32_t>(index * 7)};
  }

  void Create(size_t bytes) { table_ = HotTable::Create(bytes, nullptr, shared_).value(); }

  Offered Offer(std::string_view key, const HotValue& value, Demand demand = Demand::kRead) {
    return table_->Offer(key, Hash(key), value, table_->ticket(), demand);
  }
  Offered Offer(uint64_t key, Index index, HotTable::Ticket ticket, Demand demand = Demand::kRead) {
    const std::string value = ValueOf(key, index);
    return table_->Offer(Key(key), HashOf(key), HotValue::Stored(IdOf(index, value), value), ticket,
                         demand);
  }
  Offered Offer(uint64_t key, Index index, Demand demand = Demand::kRead) {
    return Offer(key, index, table_->ticket(), demand);
  }
  std::optional<uint8_t> Invalidate(uint64_t key) {
    const HotTable::Heats heats = table_->Invalidate(std::vector{HashOf(key)});
    return heats.empty() ? std::nullopt : heats.front();
  }
  void Update(uint64_t key, Index index, std::optional<uint8_t> heat) {
    const std::string value = ValueOf(key, index);
    table_->Update(Key(key), HashOf(key), HotValue::Stored(IdOf(index, value), value), heat);
  }
  void Commit(uint64_t key, Index index) {
    Update(key, index, Invalidate(key));
    table_->EndCommit();
  }

  // The index of the version held, which must be whole; 0 for a miss.
  Index Find(uint64_t key) {
    std::string value;
    ValueId id;
    if (table_->reader().Find(Key(key), HashOf(key), Form::kDecoded, value, id) != Held::kYes) {
      return 0;
    }
    EXPECT_TRUE(value == ValueOf(key, id.index) && id == IdOf(id.index, value))
        << "key " << key << " at " << id.index;
    return id.index;
  }
  // As a node reads. Returns whether that was a hit.
  bool Read(uint64_t key) {
    if (Find(key) != 0) return true;
    Offer(key, 1);
    return false;
  }
  uint64_t ReadRange(uint64_t first, uint64_t count) {
    uint64_t hits = 0;
    for (uint64_t key = first; key < first + count; ++key) hits += Read(key) ? 1 : 0;
    return hits;
  }
  // Returns how many keys there was room for.
  uint64_t LoadUntilFull() {
    uint64_t keys = 0;
    while (Offer(keys, 1, Demand::kNone) == Offered::kHeld) ++keys;
    return keys;
  }

  bool shared_ = false;
  size_t least_value_bytes_ = 0;
  size_t value_spread_ = 200;
  std::unique_ptr<HotTable> table_ = HotTable::Create(16 * kKiB).value();
};

// In private memory, which is given back, and in shared memory, which is recycled.
class HotTableMemoryTest : public HotTableTest, public ::testing::WithParamInterface<bool> {
 protected:
  HotTableMemoryTest() {
    shared_ = GetParam();
    Create(16 * kKiB);
  }
};
INSTANTIATE_TEST_SUITE_P(Shared, HotTableMemoryTest, ::testing::Bool());

TEST_P(HotTableMemoryTest, OverwritesDoNotMakeItGrow) {
  constexpr uint64_t kKeys = 2000;
  Create(64 * kMiB);
  for (uint64_t key = 0; key < kKeys; ++key) Commit(key, 1);
  const size_t loaded = table_->used_bytes();
  for (Index index = 2; index < 30; ++index) {
    for (uint64_t key = 0; key < kKeys; key += 2) Commit(key, index);
    table_->Tidy(Deadline::Never());
  }
  EXPECT_LE(table_->used_bytes(), 2 * loaded + 256 * kKiB);
  for (uint64_t key = 0; key < kKeys; ++key) ASSERT_EQ(Find(key), key % 2 == 0 ? 29 : 1);
}

TEST_F(HotTableTest, KeepsKeysAndValuesOfEveryShortLength) {
  const std::string bytes("\xff\0abcdefghijklmnopqrstuvwxyz", 28);
  for (size_t key_bytes = 1; key_bytes <= bytes.size(); ++key_bytes) {
    for (size_t value_bytes = 0; value_bytes <= bytes.size(); ++value_bytes) {
      const std::string key = bytes.substr(0, key_bytes);
      const std::string value = bytes.substr(0, value_bytes);
      table_->Invalidate(std::vector{Hash(key)});
      table_->EndCommit();
      ASSERT_EQ(Offer(key, HotValue::Stored(IdOf(1, value), value)), Offered::kHeld);
      std::string found = "left over";
      ValueId id;
      ASSERT_EQ(table_->reader().Find(key, Hash(key), Form::kStored, found, id), Held::kYes);
      ASSERT_EQ(found, value);
    }
  }
}

TEST_F(HotTableTest, TellsKeysOfOneTagApart) {
  std::map<uint64_t, uint64_t> by_tag;
  uint64_t second = 0;
  while (by_tag.try_emplace(hot::TagOf(HashOf(second)), second).second) ++second;
  const uint64_t first = by_tag[hot::TagOf(HashOf(second))];
  Offer(first, 1);
  EXPECT_EQ(Find(second), 0);
  Offer(second, 2);
  Commit(first, 3);
  EXPECT_EQ(Find(first), 3);
  EXPECT_EQ(Find(second), 2);
}

TEST_F(HotTableTest, HoldsACompressedValueInTheFormsThatWereAskedFor) {
  const std::string decoded(1000, 'x');
  const ValueId id{1, 1000, 7, Encoding::kZstd};
  const auto find = [&](Form form) -> std::string {
    std::string bytes;
    ValueId found;
    const Held held = table_->reader().Find("k", Hash("k"), form, bytes, found);
    EXPECT_TRUE(held == Held::kInOtherForm || (held == Held::kYes && found == id));
    return held == Held::kYes ? bytes : "";
  };
  const struct {
    HotValue offered;
    std::string decoded;
    std::string stored;
  } steps[] = {{HotValue::Stored(id, "frame"), "", "frame"},
               {{id, decoded, {}}, decoded, ""},
               {HotValue::Stored(id, "frame"), decoded, "frame"},
               {{id, decoded, {}}, decoded, "frame"}};
  for (const auto& step : steps) {
    Offer("k", step.offered);
    EXPECT_EQ(find(Form::kDecoded), step.decoded);
    EXPECT_EQ(find(Form::kStored), step.stored);
  }
}

TEST_F(HotTableTest, OnlyReadsBegunAfterACommitMayInsert) {
  for (const bool all : {false, true}) {
    SCOPED_TRACE(all);
    Offer(1, 1);
    const HotTable::Ticket before = table_->ticket();
    all ? table_->InvalidateAll() : static_cast<void>(Invalidate(1));
    EXPECT_EQ(Find(1), 0);
    const HotTable::Ticket during = table_->ticket();
    Offer(1, 1, during);
    table_->EndCommit();
    EXPECT_EQ(Offer(1, 1, before), Offered::kOutdated);
    EXPECT_EQ(Offer(1, 1, during), Offered::kOutdated);
    EXPECT_EQ(Find(1), 0);
    Offer(1, 2);
    EXPECT_EQ(Find(1), 2);
  }
}

TEST_F(HotTableTest, IgnoresWhatItHasNoRoomFor) {
  const std::string large(16 * kKiB, 'x');
  Offer(1, 1);
  EXPECT_EQ(Offer("large", HotValue::Stored(IdOf(1, large), large)), Offered::kTooLarge);
  EXPECT_EQ(Find(1), 1);
  for (const size_t bytes : {0, 1, 1000}) {
    Create(bytes);
    Offer(1, 1);
    Commit(1, 2);
    EXPECT_EQ(Find(1), 0);
    table_->InvalidateAll();
    table_->Tidy(Deadline::Never());
    EXPECT_EQ(table_->used_bytes(), 0);
  }
}

TEST_F(HotTableTest, TakesLittleBesideItsRecordsAndGivesItBack) {
  constexpr uint64_t kKeys = 15'000;
  Create(1024 * kMiB);
  EXPECT_EQ(table_->used_bytes(), 0);
  size_t bytes = 0;
  for (uint64_t key = 0; key < kKeys; ++key) {
    Commit(key, 1);
    bytes += Key(key).size() + ValueOf(key, 1).size();
  }
  constexpr size_t kEnds = 8 * 256 * kKiB;  // The pages at both ends of eight rings.
  EXPECT_EQ(table_->size(), kKeys);
  EXPECT_LE(table_->used_bytes(), bytes + 48 * kKeys + kEnds / 2);
  for (uint64_t key = 0; key < kKeys; ++key) Invalidate(key);
  table_->Tidy(Deadline::Never());
  EXPECT_LE(table_->used_bytes(), kEnds + 8 * kKiB);
}

TEST_P(HotTableMemoryTest, SetThatFitsStaysWhollyInMemoryUnderOverwrites) {
  const struct {
    size_t capacity;
    size_t least_value_bytes;
    size_t value_spread;
  } cases[] = {{256 * kKiB, 0, 200}, {2 * kMiB, 8 * kKiB, 4 * kKiB}, {32 * kMiB, kMiB / 4, 1000}};
  for (const auto& c : cases) {
    SCOPED_TRACE(c.capacity);
    least_value_bytes_ = c.least_value_bytes;
    value_spread_ = c.value_spread;
    Create(c.capacity);
    std::vector<Index> latest(LoadUntilFull() * 9 / 10, 1);
    Create(c.capacity);
    for (uint64_t key = 0; key < latest.size(); ++key) Offer(key, 1, Demand::kNone);
    for (Index index = 2; index < 2 * latest.size(); ++index) {
      const uint64_t key = HashOf(index) % latest.size();
      Commit(key, latest[key] = index);
      // Recycled pages are not all full, and an index may grow after the ring has had its peak.
      ASSERT_LE(table_->used_bytes(), c.capacity + (shared_ ? c.capacity / 8 : 0));
    }
    for (uint64_t key = 0; key < latest.size(); ++key) ASSERT_EQ(Find(key), latest[key]);
  }
}

TEST_P(HotTableMemoryTest, KeysThatAreReadOutlastAPassOverColdOnes) {
  Create(512 * kKiB);
  const uint64_t room = LoadUntilFull();
  const uint64_t hot = room / 2;
  // The table learns them at once, since it holds nothing that anybody has asked for.
  ReadRange(room, hot);
  EXPECT_GE(ReadRange(room, hot), hot * 95 / 100);
  ReadRange(1'000'000, 10 * room);
  EXPECT_GE(ReadRange(room, hot), hot * 95 / 100);
}

// Counted in items, the effort for these would be thousands of laps for each miss.
TEST_F(HotTableTest, AMissAmongLargeWarmValuesMovesOnlyAFew) {
  least_value_bytes_ = kMiB;
  table_ = HotTable::Create(8 * kMiB, nullptr, /*shared=*/true).value();
  const uint64_t held = LoadUntilFull();
  ASSERT_EQ(ReadRange(0, held), held);
  // The version of the one shard rises whenever its tail frees pages, as each of these moves does.
  const auto version = [&] {
    const SharedHeader& header = table_->shared_memory()->header();
    const char* const table = reinterpret_cast<const char*>(&header) + header.table_offset;
    return reinterpret_cast<const std::atomic<uint64_t>*>(table)->load() >>
           (hot::State::kBucketBits + 1);
  };
  const uint64_t before = version();
  EXPECT_EQ(Offer(held, 1), Offered::kNoRoom);
  EXPECT_GT(version(), before);
  EXPECT_LT(version(), before + 32);
}

TEST_F(HotTableTest, KeysThatAreReadOftenReplaceThoseThatWereOnce) {
  Create(512 * kKiB);
  const uint64_t room = LoadUntilFull();
  for (int round = 0; round < 3; ++round) ReadRange(0, 2 * room);
  const uint64_t hot = room / 4;
  for (int round = 0; round < 20; ++round) ReadRange(1'000'000, hot);
  EXPECT_GE(ReadRange(1'000'000, hot), hot * 95 / 100);
}

TEST_F(HotTableTest, FullTableKeepsAKeyThatIsOverwrittenAndTakesNoNewOne) {
  const uint64_t room = LoadUntilFull();
  least_value_bytes_ = 1000;
  Commit(0, 2);
  Commit(room + 1, 3);
  EXPECT_EQ(Find(0), 2);
  EXPECT_EQ(Find(room + 1), 0);
}

TEST_F(HotTableTest, ShrinksWithItsBudget) {
  size_t limit = kMiB;
  size_t reported = 0;
  table_ = HotTable::Create(kMiB, [&](size_t used) {
             reported = used;
             return limit;
           }).value();
  LoadUntilFull();
  EXPECT_GT(reported, kMiB * 7 / 8);
  limit = kMiB / 4;
  table_->Tidy(Deadline::Now());
  EXPECT_LE(reported, limit);
  EXPECT_GT(reported, limit / 2);
}

TEST_F(HotTableTest, ListsTheKeysThatAreReadMostFirst) {
  for (uint64_t key = 0; key <= 3; ++key) {
    Offer(key, 1);
    for (uint64_t reads = 0; reads < key; ++reads) Find(key);
  }
  std::vector<std::string> keys;
  HotTable::KeyCursor cursor;
  while (table_->NextHotKeys(cursor, [&](std::string_view key) { keys.emplace_back(key); })) {
  }
  EXPECT_EQ(keys, (std::vector<std::string>{"3", "2", "1"}));
}

TEST_P(HotTableMemoryTest, RandomHistoryNeverShowsAnOldVersion) {
  for (const size_t spread : {20, 600, 5000}) {
    value_spread_ = spread;
    Create(32 * kKiB);
    std::mt19937_64 random(spread);
    std::vector<Index> disk(200'000 / (spread + 100));
    for (Index index = 1; index < 30'000; ++index) {
      const uint64_t key = random() % disk.size();
      const uint64_t choice = random() % 1000;
      if (choice == 0) {
        table_->Tidy(Deadline::Never());
      } else if (choice < 200) {
        Commit(key, disk[key] = index);
      } else if (choice < 300) {
        disk[key] = 0;
        Invalidate(key);
        table_->EndCommit();
      } else if (const Index found = Find(key); found != 0) {
        ASSERT_EQ(found, disk[key]);
      } else if (disk[key] != 0) {
        Offer(key, disk[key], static_cast<Demand>(choice % 3));
      }
    }
  }
}

// Items move, their memory is reused, and the index grows and shrinks, all under the readers.
TEST_P(HotTableMemoryTest, KeysThatNobodyChangesAreAlwaysFound) {
  constexpr uint64_t kKeys = 100;
  Create(512 * kKiB);
  for (uint64_t key = 0; key < kKeys; ++key) Commit(key, 1);
  std::atomic<uint64_t> reads = 0;
  Race(
      [&] {
        for (int round = 0; round < 10 || reads < 10'000; ++round) {
          for (uint64_t key = kKeys; key < 2000; ++key) Commit(key, 1);
          for (uint64_t key = kKeys; key < 2000; ++key) Invalidate(key);
          table_->EndCommit();
          table_->Tidy(Deadline::Never());
        }
      },
      [&](uint64_t i) {
        EXPECT_EQ(Find(i % kKeys), 1);
        reads.fetch_add(1, std::memory_order_relaxed);
      });
}

// The ring holds fewer keys than are in use, so items are overwritten under their readers.
TEST_P(HotTableMemoryTest, HitsAreWholeAndCurrentUnderCommits) {
  constexpr uint64_t kKeys = 200;
  constexpr uint64_t kBusyKeys = 4;
  std::vector<std::atomic<Index>> disk(kKeys);
  for (std::atomic<Index>& index : disk) index = 1;
  std::atomic<uint64_t> hits = 0;
  Race(
      [&] {
        for (Index index = 2; index < 30'000 || (hits < 10'000 && !HasFailure()); ++index) {
          const uint64_t key = index % kBusyKeys;
          if (index % 1000 == 0) table_->InvalidateAll();
          const std::optional<uint8_t> heat = Invalidate(key);
          disk[key] = index;
          if (index % 3 == 0) Update(key, index, heat);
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
          Offer(key, disk[key], ticket);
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
