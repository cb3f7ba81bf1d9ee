// What large reads and paused scans may take, and what happens at the limits.
#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <future>
#include <set>
#include <thread>

#include "lib/db/pinned_view.h"
#include "lib/db/read_path.h"
#include "lib/util/block_pool.h"
#include "lib/util/hash.h"
#include "lib/util/read_limiter.h"
#include "tests/internal/blocked.h"
#include "tests/internal/rig.h"

namespace qs::test {
namespace {

using internal::PinnedView;
using internal::ReadLimiter;
using internal::ReadMeter;
using ::testing::HasSubstr;

constexpr size_t kMiB = size_t{1} << 20;

// A read on a thread of its own, which holds its memory until it is destroyed.
class HeldRead {
 public:
  HeldRead(ReadLimiter& limiter, const std::function<void()>& read,
           ReadLimiter::Caller* caller = nullptr,
           ReadLimiter::Replies replies = ReadLimiter::Replies::kOne)
      : running_([this, &limiter, read, caller, replies] {
          const ReadLimiter::Claim claim(limiter, caller, replies);
          read();
          done_.set_value();
          release_.get_future().wait();
        }) {}
  ~HeldRead() { release_.set_value(); }

  const std::future<void>& done() const { return is_done_; }
  bool IsBlocked() const {
    running_.AwaitRest();
    return is_done_.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
  }

 private:
  std::promise<void> done_;
  std::future<void> is_done_ = done_.get_future();
  std::promise<void> release_;
  Background running_;
};

struct TestCaller final : ReadLimiter::Caller {
  bool Left() override {
    waited = true;
    return left;
  }
  uint64_t BytesTaken() override { return taken += taken_each_look; }
  void Abandon() override { abandoned = true; }

  std::atomic<bool> left = false;
  std::atomic<bool> waited = false;
  std::atomic<bool> abandoned = false;
  uint64_t taken_each_look = 0;
  uint64_t taken = 0;
};

void ReadAMebibyte() { ReadMeter::ChargeAnswer(kMiB); }

TEST(ReadLimiterTest, AdmitsWhatFitsAndOneReadMoreAndNeverDelaysASmallOne) {
  ReadLimiter limiter(2 * kMiB);
  std::optional<HeldRead> inside(std::in_place, limiter, ReadAMebibyte);
  inside->done().wait();
  const HeldRead outside(limiter, [] { ReadMeter::ChargeAnswer(100 * kMiB); });
  outside.done().wait();
  const HeldRead next(limiter, ReadAMebibyte);
  EXPECT_TRUE(next.IsBlocked());
  HeldRead(limiter, [] { ReadMeter::ChargeAnswer(1000); }).done().wait();
  inside.reset();
  next.done().wait();
}

TEST(ReadLimiterTest, ReadsThatGrowDoNotWaitForEachOtherForEver) {
  ReadLimiter limiter(8 * kMiB);
  std::atomic<int> held = 0;
  std::vector<std::future<void>> readers(8);
  for (std::future<void>& reader : readers) {
    reader = std::async(std::launch::async, [&] {
      const ReadLimiter::Claim claim(limiter);
      for (int i = 0; i < 6; ++i) {
        ReadAMebibyte();
        EXPECT_LE(++held, 4 + 6);
        std::this_thread::yield();
      }
      held -= 6;
    });
  }
}

TEST(ReadLimiterTest, OnlyAReplyThatIsNotBeingTakenIsAbandonedForAReadThatWaits) {
  ReadLimiter limiter(kMiB);
  TestCaller stalled_caller;
  TestCaller slow_caller;
  slow_caller.taken_each_look = kMiB / 16;
  ReadLimiter::Share slow(limiter, &slow_caller);
  ReadLimiter::Share stalled(limiter, &stalled_caller);
  slow.Cover(kMiB / 2);
  slow.BeginSending();
  stalled.Cover(16 * kMiB);
  stalled.BeginSending();
  const HeldRead next(limiter, ReadAMebibyte);
  EXPECT_TRUE(Eventually([&] { return stalled_caller.abandoned.load(); }));
  EXPECT_FALSE(slow_caller.abandoned);
  stalled.Release();
  next.done().wait();
}

TEST(ReadLimiterTest, ReadsWhoseCallersLeftStopWaitingOneAtATime) {
  ReadLimiter limiter(0);
  std::optional<HeldRead> outside(std::in_place, limiter, ReadAMebibyte);
  outside->done().wait();
  TestCaller caller;
  const auto read = [] {
    ReadAMebibyte();
    EXPECT_TRUE(ReadMeter::CallerLeft());
  };
  std::optional<HeldRead> first(std::in_place, limiter, read, &caller);
  EXPECT_TRUE(first->IsBlocked());
  caller.left = true;
  first->done().wait();
  const HeldRead second(limiter, read, &caller);
  EXPECT_TRUE(second.IsBlocked());
  first.reset();
  second.done().wait();
  outside.reset();
}

TEST(ReadLimiterTest, ASingleReplyAndAStreamTakeTurns) {
  constexpr auto kStream = ReadLimiter::Replies::kStream;
  ReadLimiter limiter(0);
  std::array<TestCaller, 3> callers;
  std::array<std::optional<HeldRead>, 3> reads;  // A stream, and then two single replies.
  std::optional<HeldRead> outside(std::in_place, limiter, ReadAMebibyte, nullptr, kStream);
  outside->done().wait();
  for (size_t i = 0; i < reads.size(); ++i) {
    reads[i].emplace(limiter, ReadAMebibyte, &callers[i],
                     i == 0 ? kStream : ReadLimiter::Replies::kOne);
    EXPECT_TRUE(Eventually([&] { return callers[i].waited.load(); }));
  }
  outside.reset();
  for (const size_t turn : {1, 0, 2}) {
    reads[turn]->done().wait();
    reads[turn].reset();
  }
}

TEST(BlockPoolTest, BlocksThatOneThreadFreesServeAnother) {
  constexpr size_t kBlocks = 2000;
  internal::BlockPool pool(64 * kMiB);
  const auto fill = [&](size_t count) {
    std::set<void*> blocks;
    for (size_t i = 0; i < count; ++i) blocks.insert(std::memset(pool.Allocate(4000), 1, 4000));
    EXPECT_EQ(blocks.size(), count);
    for (void* block : blocks) pool.Free(block);
    return blocks;
  };
  const std::set<void*> first = fill(kBlocks);
  const std::set<void*> second = std::async(std::launch::async, fill, kBlocks / 2).get();
  EXPECT_TRUE(std::ranges::includes(first, second));
}

class Memory : public Rig {
 protected:
  static void Fill(Store& root, int count, uint64_t seed) {
    Batch batch;
    for (int i = 0; i < count; ++i) batch.Put(Key("k", i), RandomBytes(2000, seed + i));
    Must(root.Write(batch));
  }
};

TEST_F(Memory, EveryWayToReadALargeValueWaitsItsTurn) {
  Store& root = OpenRoot();
  const Index first = Put(root, "cold", RandomBytes(kMiB, 1));
  Put(root, "cold", RandomBytes(kMiB, 2));
  Put(root, "hot", RandomBytes(kMiB / 16, 3));
  Must(root.Get("hot"));
  ASSERT_TRUE(IsHot(root, "hot"));
  const auto watch = [&](const std::string& prefix) {
    const Cursor start{root.position().generation, 0};
    Must(root.Watch({.prefix = prefix, .after = start}))->Next({}).IgnoreError();
  };
  const struct {
    const char* name;
    std::function<void()> read;
  } cases[] = {
      {"get", [&] { Must(root.Get("cold", {.fill_cache = false})); }},
      {"hot",
       [&] {
         Must(root.MultiGet({"hot", "hot", "hot", "hot"}));
       }},
      {"past", [&] { Must(root.GetAt("cold", first)); }},
      {"scan", [&] { Must(ScanAll(root)); }},
      {"watch", [&] { watch("cold"); }},
      {"watch of another prefix, from a table", [&] { watch("idle"); }},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    if (&c == std::end(cases) - 1) Must(DatabaseOf(root)->Flush());
    ReadLimiter limiter(0);
    std::optional<HeldRead> other(std::in_place, limiter, ReadAMebibyte);
    other->done().wait();
    const HeldRead read(limiter, c.read);
    EXPECT_TRUE(read.IsBlocked());
    other.reset();
    read.done().wait();
  }
}

TEST_F(Memory, ALargeValueInMemoryIsCopiedOnlyOnceItIsItsTurn) {
  const TempDir dir;
  const std::unique_ptr<Store> store = Must(Store::Open({.dir = dir.path()}));
  Store& root = *store;
  const std::string value = RandomBytes(kMiB, 1);
  Put(root, "key", value);
  Must(root.Get("key"));
  ASSERT_TRUE(IsHot(root, "key"));
  ReadLimiter limiter(0);
  std::optional<HeldRead> other(std::in_place, limiter, ReadAMebibyte);
  other->done().wait();
  std::string bytes;
  const HeldRead read(limiter, [&] {
    internal::ValueId id;
    internal::FindInTable(CoreOf(root), "key", internal::Hash("key"), internal::Form::kStored,
                          /*fill=*/false, bytes, id);
  });
  ASSERT_TRUE(read.IsBlocked());
  EXPECT_EQ(bytes.size(), 0);
  other.reset();
  read.done().wait();
  EXPECT_TRUE(bytes == value);
}

TEST_F(Memory, AMissDoesNotWaitForMemoryOnceOthersCanJoinItsFetch) {
  Put(OpenRoot(), "k", RandomBytes(kMiB, 1));
  Proxy& proxy = OpenProxy();
  EvictAll(proxy);
  ReadLimiter limiter(3 * kMiB);  // Enough to charge the value once.
  std::optional<HeldRead> outside(std::in_place, limiter,
                                  [] { ReadMeter::ChargeAnswer(9 * kMiB); });
  outside->done().wait();
  const HeldRead miss(limiter, [&] { Must(proxy.Get("k", kPatient)); });
  EXPECT_EQ(miss.done().wait_for(absl::ToChronoSeconds(kPatience)), std::future_status::ready);
  outside.reset();
}

TEST_F(Memory, APausedScanEndsOnlyPastBothLimitsAndAPausedWatcherIsReset) {
  Store& root = OpenRoot();
  Fill(root, 600, 0);
  const auto paused = Must(root.Scan());
  const auto snapshot = Must(root.GetSnapshot());
  Put(root, "other", "");  // Snapshots at one index would keep each other alive.
  const Contents later = Must(ScanAll(root));
  const auto in_use = Must(root.GetSnapshot());
  const auto watcher = Must(root.Watch({}));
  Must(paused->Next());
  ASSERT_EQ(Must(watcher->Next(kPatience)).kind, WatchEvent::Kind::kContents);

  const std::shared_ptr<internal::Database> database = DatabaseOf(root);
  database->CountReplaced(PinnedView::kPinnedBytes - kMiB);
  Fill(root, 600, 1000);  // Replaces the last mebibyte.
  const Contents after = Must(ScanAll(root));
  const auto pinning_little = Must(root.Scan());
  clock_.Advance(PinnedView::kLongestPause / 2);
  Must(in_use->Get("k"));
  // Each view has a reference. Waiting on the views themselves would count as using them.
  const auto references = database.use_count();
  // A view dates a use only at its next check, so the clock keeps moving until two have ended.
  ASSERT_TRUE(Eventually([&] {
    Must(in_use->Get("k"));
    clock_.Advance(PinnedView::kLongestPause / 10);
    return database.use_count() <= references - 2;
  }));

  const absl::Status ended = Drain(*paused).status();
  EXPECT_EQ(ended.code(), absl::StatusCode::kOutOfRange);
  EXPECT_THAT(ended.ToString(), HasSubstr("left unused for 30s"));
  EXPECT_EQ(snapshot->Get("k").status(), ended);
  EXPECT_EQ(Must(watcher->Next(kPatience)).kind, WatchEvent::Kind::kReset);
  EXPECT_EQ(Must(Drain(*Must(in_use->Scan()))), later);
  EXPECT_EQ(Must(Drain(*pinning_little)), after);
}

TEST_F(Memory, APausedScanKeepsNoTableOpen) {
  Store& root = OpenRoot();
  Fill(root, 600, 0);
  const Contents data = Must(ScanAll(root));
  Must(root.Compact());
  const auto tables = [&] {
    size_t found = 0;
    for (const auto& file : std::filesystem::recursive_directory_iterator(dir("root"))) {
      if (file.path().extension() == ".sst") ++found;
    }
    return found;
  };
  const size_t before = tables();
  const auto paused = Must(root.Scan());
  Must(paused->Next());
  Must(DatabaseOf(root)->engine().Compact(internal::Column::kData));
  EXPECT_TRUE(Eventually([&] { return tables() <= before; }));
  EXPECT_EQ(Must(Drain(*paused)).size(), data.size() - 1);
}

}  // namespace
}  // namespace qs::test
