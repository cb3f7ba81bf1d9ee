// GetAsync, while callbacks block and while names are being looked up.
#include <atomic>
#include <future>

#include "tests/api/common.h"

namespace qs::test {
namespace {

// Holds every thread that calls Wait until it is opened, which must happen before readers close.
class Barrier {
 public:
  void Wait() {
    ++waiting_;
    std::shared_future(opened_).wait();
  }
  void Open() { open_.set_value(); }
  int waiting() const { return waiting_; }

 private:
  std::promise<void> open_;
  const std::shared_future<void> opened_ = open_.get_future();
  std::atomic<int> waiting_ = 0;
};

constexpr ReadOptions kCold = {.timeout = kPatience, .fill_cache = false};

TEST(GetAsync, BlockedCallbacksHoldUpNoOtherReadUntilTheLimit) {
  constexpr int kLimit = 1024;
  Barrier barrier;
  Answers answers;
  Deployment deployment({.node = {.hot_table_bytes = 0}});
  Store& root = *deployment.root();
  Put(root, "k", "v");
  const auto client = deployment.Connect(deployment.root().address());
  const auto block = [&](Reader& reader, int count) {
    const int expected = barrier.waiting() + count;
    for (int i = 0; i < count; ++i) {
      reader.GetAsync("k", kCold, [&](const Result&) { barrier.Wait(); });
    }
    // A busy machine is slow to start a thousand threads.
    EXPECT_TRUE(Eventually([&] { return barrier.waiting() == expected; }, 4 * kPatience));
  };

  block(*client, 20);
  block(root, 20);
  root.GetAsync("k", kCold, answers.Callback());
  client->GetAsync("k", kCold, answers.Callback());
  EXPECT_TRUE(Eventually([&] { return answers.received().size() == 2; }));

  block(root, kLimit - 40);
  root.GetAsync("k", kCold, answers.Callback());
  client->GetAsync("k", kCold, answers.Callback());
  const auto refused = StatusIs(kResourceExhausted, HasSubstr("callbacks are blocked"));
  EXPECT_THAT(answers.received(), ElementsAre(Holds("v"), Holds("v"), refused, refused));
  barrier.Open();
}

TEST(GetAsync, AClientWaitsForTheFirstLookUpUntilItsTimeout) {
  Barrier barrier;
  Answers answers;
  Deployment deployment;
  Put(*deployment.root(), "k", "v");
  const auto resolver = [&](std::string_view /*name*/) {
    barrier.Wait();
    return std::vector<Endpoint>{{deployment.root().address()}};
  };
  const auto client = Must(Client::Connect({.address = "resolver://root",
                                            .security = deployment.security(),
                                            .discovery = {.resolver = resolver}}));
  client->GetAsync("k", kPatiently, answers.Callback());
  client->GetAsync("k", {.timeout = kBriefly}, answers.Callback());
  const auto timed_out = StatusIs(kUnavailable, HasSubstr("being looked up"));
  EXPECT_THAT(answers.Await(1), ElementsAre(timed_out));

  barrier.Open();
  EXPECT_THAT(answers.Await(2), ElementsAre(timed_out, Holds("v")));
}

TEST(GetAsync, ClosingAClientEndsTheWaitForALookUp) {
  Barrier barrier;
  Answers answers;
  const auto resolver = [&](std::string_view /*name*/) {
    barrier.Wait();
    return std::vector<Endpoint>();
  };
  const auto client =
      Must(Client::Connect({.address = "resolver://root", .discovery = {.resolver = resolver}}));
  client->GetAsync("k", {.timeout = Hours(1)}, answers.Callback());
  auto closing = std::async(std::launch::async, [&] { client->Close(); });
  EXPECT_THAT(answers.Await(1), ElementsAre(StatusIs(kCancelled)));
  barrier.Open();
}

}  // namespace
}  // namespace qs::test
