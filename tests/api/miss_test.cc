// A proxy fetching values over links that are slow, frozen or dead.
#include <atomic>
#include <future>

#include "tests/api/common.h"

namespace qs::test {
namespace {

using ::testing::Each;
using ::testing::SizeIs;

constexpr size_t kValueBytes = 10 * kKiB;

// The proxy starts with no values. It follows the root directly and fetches through `link_`.
class Miss : public ::testing::Test {
 protected:
  ProxyHost& AddProxy(const FetchOptions& fetch = {.timeout = kPatience}) {
    return deployment_.AddProxy(
        {.replicas = {link_.address()}, .cache = {.window = {}}, .fetch = fetch});
  }

  auto HoldsValue(int number) const {
    const Entry& entry = data_.at(Key("k", number));
    return Holds(entry.value, entry.index);
  }

  Answers answers_;
  Deployment deployment_;
  RootHost& root_ = deployment_.root();
  const Contents data_ = Fill(*root_, "k", 200, kValueBytes);
  Forwarder link_{root_.port()};
};

TEST_F(Miss, IsFetchedOnceAndThenHeld) {
  ProxyHost& proxy = AddProxy();
  EXPECT_EQ(proxy->TryGet(Key("k", 0)), std::nullopt);
  EXPECT_TRUE(Must(proxy->GetStored(Key("k", 0))).value().fetched);
  EXPECT_FALSE(Must(proxy->GetStored(Key("k", 0))).value().fetched);
  for (int read = 0; read < 3; ++read) EXPECT_THAT(proxy->Get(Key("k", 0)), HoldsValue(0));
  EXPECT_THAT(proxy->TryGet(Key("k", 0)).value(), HoldsValue(0));

  const NodeStats stats = proxy.stats();
  EXPECT_EQ(stats.misses, 1U);
  EXPECT_EQ(stats.fetched_keys, 1U);
  EXPECT_EQ(stats.fetched_bytes, kValueBytes);
  ASSERT_THAT(stats.replicas, SizeIs(1));
  EXPECT_EQ(stats.replicas[0].address, link_.address());
  EXPECT_TRUE(stats.replicas[0].healthy);
  EXPECT_EQ(stats.replicas[0].index, root_->index());
  EXPECT_GT(stats.replicas[0].latency, absl::ZeroDuration());
}

TEST_F(Miss, HitsAbsentKeysAndKeyScansNeverUseTheNetwork) {
  ProxyHost& proxy = AddProxy();
  EXPECT_THAT(proxy->Get(Key("k", 0)), HoldsValue(0));
  ASSERT_OK(proxy->Compact());
  link_.Freeze();
  EXPECT_THAT(proxy->Get(Key("k", 0)), HoldsValue(0));
  EXPECT_THAT(proxy->Get("none"), IsAbsent());
  EXPECT_THAT(proxy->TryGet("none").value(), IsAbsent());
  EXPECT_EQ(proxy->TryGet(Key("k", 1)), std::nullopt);
  EXPECT_THAT(ScanAll(*proxy, {.keys_only = true}), IsOkAndHolds(SizeIs(data_.size())));
  proxy->GetAsync("none", {}, answers_.Callback());
  EXPECT_THAT(answers_.received(), ElementsAre(IsAbsent())) << "answered at once";
  EXPECT_EQ(proxy.stats().misses, 1U);
}

TEST_F(Miss, ConcurrentOnesShareAFetchAndKeepTheirOwnDeadlines) {
  ProxyHost& proxy = AddProxy();
  link_.Freeze();
  proxy->GetAsync(Key("k", 0), {.timeout = kBriefly}, answers_.Callback());
  Answers patient;
  for (int i = 0; i < 20; ++i) proxy->GetAsync(Key("k", 0), kPatiently, patient.Callback());
  auto blocked =
      std::async(std::launch::async, [&] { return proxy->Get(Key("k", 0), kPatiently); });
  EXPECT_THAT(proxy->Get(Key("k", 0), {.timeout = kBriefly}), StatusIs(kDeadlineExceeded));
  EXPECT_THAT(answers_.Await(1), ElementsAre(StatusIs(kDeadlineExceeded)));
  EXPECT_THAT(patient.received(), IsEmpty());

  link_.Restore();
  EXPECT_THAT(blocked.get(), HoldsValue(0));
  EXPECT_THAT(patient.Await(20), Each(HoldsValue(0)));
  EXPECT_EQ(proxy.stats().fetched_keys, 1U);
  proxy.Stop();
  EXPECT_THAT(answers_.received(), SizeIs(1));
  EXPECT_THAT(patient.received(), SizeIs(20));
}

TEST_F(Miss, TheFetchOutlivesACallerThatGivesUp) {
  ProxyHost& proxy = AddProxy();
  link_.Freeze();
  EXPECT_THAT(proxy->Get(Key("k", 0), {.timeout = kBriefly}), StatusIs(kDeadlineExceeded));
  link_.Restore();
  ASSERT_TRUE(Eventually([&] { return proxy.stats().value_bytes >= kValueBytes; }));
  link_.Cut();
  EXPECT_THAT(proxy->Get(Key("k", 0)), HoldsValue(0));
}

TEST_F(Miss, EveryKindOfReadFailsRatherThanSayAbsent) {
  ProxyHost& proxy = AddProxy();
  EXPECT_THAT(proxy->Get(Key("k", 0)), HoldsValue(0));
  const auto client = deployment_.Connect(proxy.address());
  for (const bool frozen : {true, false}) {
    frozen ? link_.Freeze() : link_.Cut();
    const auto fails = StatusIs(frozen ? kDeadlineExceeded : kUnavailable);
    const ReadOptions options = {.timeout = frozen ? kBriefly : kPatience};
    for (Reader* reader : std::initializer_list<Reader*>{&*proxy, client.get()}) {
      EXPECT_THAT(reader->Get(Key("k", 1), options), fails);
      EXPECT_THAT(reader->MultiGet({Key("k", 0), "none", Key("k", 2)}, options), fails);
      EXPECT_THAT(Must(reader->GetSnapshot())->Get(Key("k", 3), options), fails);
      EXPECT_THAT(ScanAll(*reader, {.read = options}), fails);
    }
  }
  EXPECT_GT(proxy.stats().fetch_failures, 0U);
  link_.Restore();
  EXPECT_TRUE(Eventually([&] { return proxy->Get(Key("k", 1)).ok(); }));
}

TEST_F(Miss, AFetchHasATimeoutOfItsOwn) {
  ProxyHost& proxy = AddProxy({.timeout = Milliseconds(300)});
  link_.Freeze();
  EXPECT_THAT(proxy->Get(Key("k", 0), {.timeout = absl::InfiniteDuration()}),
              AnyOf(StatusIs(kDeadlineExceeded), StatusIs(kUnavailable)));
  EXPECT_TRUE(EventuallyFetchesNothing(*proxy));
}

TEST_F(Miss, MultiGetAndScanFetchInBatchesAndScansDoNotFillTheCache) {
  ProxyHost& proxy = AddProxy();
  const auto calls = [&] { return proxy.stats().replicas.at(0).calls; };
  const uint64_t before = calls();
  EXPECT_EQ(Must(ScanAll(*proxy)), data_);
  EXPECT_THAT(proxy->Get(Key("k", 0), {.fill_cache = false}), HoldsValue(0));
  EXPECT_EQ(proxy.stats().value_bytes, 0U);

  std::vector<std::string> keys;
  for (const auto& [key, entry] : data_) keys.push_back(key);
  keys.resize(100);
  ASSERT_OK(proxy->MultiGet(keys));
  EXPECT_EQ(proxy.stats().fetched_keys, 301U);
  EXPECT_LT(calls() - before, 30U);
  ASSERT_OK(ScanAll(*proxy, {.begin = Key("k", 150), .read = {.fill_cache = true}}));
  link_.Cut();
  EXPECT_EQ(CountHeld(*proxy, data_), 150U);
}

TEST_F(Miss, BeyondTheByteCapTheyWaitInOrderAndHitsDoNot) {
  ProxyHost& proxy = AddProxy(
      {.max_bytes_in_flight = kValueBytes * 3 / 2, .max_wait = kPatience, .timeout = kPatience});
  EXPECT_THAT(proxy->Get(Key("k", 99)), HoldsValue(99));
  ASSERT_TRUE(EventuallyFetchesNothing(*proxy));
  link_.Freeze();
  for (int i = 0; i < 5; ++i) {
    proxy->GetAsync(Key("k", i), kPatiently, answers_.Callback());
    ASSERT_TRUE(Eventually([&] {
      const NodeStats stats = proxy.stats();
      return stats.fetch_bytes_in_flight > 0 && stats.fetches_waiting == static_cast<uint64_t>(i);
    }));
  }
  EXPECT_LE(proxy.stats().fetch_bytes_in_flight, kValueBytes * 3 / 2);
  EXPECT_THAT(proxy->Get(Key("k", 99), {.timeout = absl::ZeroDuration()}), HoldsValue(99));

  // One at a time, so that the order of the answers is the order of the fetches.
  for (int i = 0; i < 5; ++i) {
    link_.FreezeAfter(kValueBytes);
    link_.Restore();
    ASSERT_THAT(answers_.Await(i + 1), SizeIs(i + 1));
    ASSERT_TRUE(Eventually([&] { return link_.frozen(); }));
  }
  EXPECT_THAT(answers_.received(), ElementsAre(HoldsValue(0), HoldsValue(1), HoldsValue(2),
                                               HoldsValue(3), HoldsValue(4)));
}

TEST_F(Miss, OneThatWaitsTooLongFailsClearly) {
  // The cap is less than one value, which is fetched all the same.
  ProxyHost& proxy =
      AddProxy({.max_bytes_in_flight = 1, .max_wait = kBriefly, .timeout = kPatience});
  link_.Freeze();
  proxy->GetAsync(Key("k", 0), kPatiently, answers_.Callback());
  ASSERT_TRUE(Eventually([&] { return proxy.stats().fetch_bytes_in_flight > 0; }));
  EXPECT_THAT(proxy->Get(Key("k", 1), kPatiently),
              StatusIs(kResourceExhausted, HasSubstr("too many misses")));
  link_.Restore();
  EXPECT_THAT(answers_.Await(1), ElementsAre(HoldsValue(0)));
  ASSERT_TRUE(EventuallyFetchesNothing(*proxy));
  EXPECT_THAT(proxy->Get(Key("k", 1)), HoldsValue(1));
}

TEST_F(Miss, CloseAnswersEveryPendingReadExactlyOnce) {
  ProxyHost& proxy = AddProxy(
      {.max_bytes_in_flight = 10 * kValueBytes, .max_wait = kPatience, .timeout = kPatience});
  const auto client = deployment_.Connect(link_.address());
  link_.Freeze();
  size_t asked = 0;
  for (Reader* reader : std::initializer_list<Reader*>{&*proxy, client.get()}) {
    auto blocked =
        std::async(std::launch::async, [&] { return reader->Get(Key("k", 0), kPatiently); });
    for (int i = 0; i < 100; ++i, ++asked) {
      reader->GetAsync(Key("k", i % 50), kPatiently, answers_.Callback());
    }
    EXPECT_FALSE(reader->Get(Key("k", 0), {.timeout = kBriefly}).ok());
    reader->Close();
    EXPECT_THAT(blocked.get(), StatusIs(kCancelled));
    EXPECT_THAT(answers_.Await(asked), Each(StatusIs(kCancelled)));
  }
  link_.Restore();
  proxy.Stop();
  EXPECT_THAT(answers_.received(), SizeIs(asked));
}

TEST_F(Miss, AReplyFromAnotherDatabaseIsNotBelieved) {
  RootHost& other = deployment_.AddRoot();
  Fill(*other, "k", 100, kValueBytes, 5000);  // The same keys at the same index.
  Put(*other, "unrelated", "v");
  ProxyHost& misled = deployment_.AddProxy(Valueless({.replicas = {other.address()}}));
  EXPECT_FALSE(misled->Get(Key("k", 0)).ok());
  EXPECT_FALSE(misled->Get(Key("k", 150)).ok());
  ProxyHost& proxy =
      deployment_.AddProxy(Valueless({.replicas = {other.address(), root_.address()}}));
  EXPECT_EQ(CountReadable(*proxy, data_), data_.size());
}

TEST_F(Miss, NoReadFailsWhenOneOfTwoReplicasIsKilledOrFrozen) {
  Forwarder second(root_.port());
  ProxyHost& proxy =
      deployment_.AddProxy(Valueless({.replicas = {link_.address(), second.address()}}));
  const auto health = [&](size_t replica) { return proxy.stats().replicas.at(replica); };
  std::atomic<bool> stop = false;
  std::atomic<int> reads = 0;
  const auto read_until_stopped = [&] {
    while (!stop && !HasFailure()) {
      const int number = reads++ % 200;
      EXPECT_THAT(proxy->Get(Key("k", number), kPatiently), HoldsValue(number));
    }
  };
  std::vector<std::future<void>> readers(3);
  for (auto& reader : readers) reader = std::async(std::launch::async, read_until_stopped);
  const auto expect_values_through = [&](const Forwarder& link) {
    const uint64_t goal = link.bytes_from_target() + 20 * kValueBytes;
    EXPECT_TRUE(Eventually([&] { return link.bytes_from_target() > goal; }));
  };

  expect_values_through(link_);
  expect_values_through(second);
  link_.Cut();
  EXPECT_TRUE(Eventually([&] { return !health(0).healthy; }));
  EXPECT_GT(health(0).errors, 0U);
  EXPECT_NE(health(0).last_error, "");
  expect_values_through(second);

  link_.Restore();
  EXPECT_TRUE(Eventually([&] { return health(0).healthy; }));
  expect_values_through(link_);
  // Both at first, since the proxy may be sending every read to the one that has been quicker.
  const uint64_t hedges = proxy.stats().fetch_hedges;
  link_.Freeze();
  second.Freeze();
  EXPECT_TRUE(Eventually([&] { return proxy.stats().fetch_hedges > hedges; }));
  link_.Restore();
  EXPECT_TRUE(Eventually([&] { return !health(1).healthy; }));
  expect_values_through(link_);

  second.Restore();
  expect_values_through(second);
  stop = true;
  for (auto& reader : readers) reader.get();
  EXPECT_EQ(proxy.stats().fetch_failures, 0U);
  proxy.Stop();
}

}  // namespace
}  // namespace qs::test
