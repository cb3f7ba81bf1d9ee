// A process that runs out of threads.
#include <climits>
#include <future>

#include "tests/host/fresh_process.h"
#include "tests/host/thread_limit.h"

namespace qs::test {
namespace {

using NoThreads = FreshProcess;

// Gives `open` one more thread after each refusal, so that each thread that it needs fails once.
template <typename Open>
auto OpenWithFewestThreads(int& limit, Open open) {
  for (;; ++limit) {
    LimitThreads(limit);
    auto opened = open();
    if (!absl::IsResourceExhausted(opened.status())) return Must(std::move(opened));
    EXPECT_THAT(opened, FailsWith(::testing::HasSubstr("cannot start a thread")));
  }
}

TEST_F(NoThreads, EachOpenFailsClearlyAndWorksOnceThereAreEnough) {
  Run([] {
    int limit = 0;
    const std::string address = "unix:" + Path("socket");
    const auto root =
        OpenWithFewestThreads(limit, [] { return Store::Open({.dir = Path("root")}); });
    EXPECT_GT(limit, 0);
    const auto server =
        OpenWithFewestThreads(limit = 0, [&] { return Server::Start({.listen = address}, *root); });
    const auto replica = OpenWithFewestThreads(
        limit = 0, [&] { return Replica::Open({.dir = Path("replica"), .upstreams = {address}}); });
    const auto proxy = OpenWithFewestThreads(
        limit = 0, [&] { return Proxy::Open({.dir = Path("proxy"), .upstreams = {address}}); });

    LimitThreads(INT_MAX);
    const Index index = Put(*Must(Client::Connect({.address = address})), "k", "v");
    EXPECT_OK(replica->WaitFor(index, kPatience));
    EXPECT_OK(proxy->WaitFor(index, kPatience));
  });
}

TEST_F(NoThreads, AClientAsTheFirstUseOfGrpc) {
  Run([] {
    int limit = 0;
    const auto client = OpenWithFewestThreads(
        limit, [] { return Client::Connect({.address = "unix:" + Path("socket")}); });
    EXPECT_THAT(client->Get("k"), StatusIs(absl::StatusCode::kUnavailable));
  });
}

TEST_F(NoThreads, AnOpenNodeGoesOnWorkingAndCloses) {
  Run([] {
    const auto root = Must(Store::Open({.dir = Path("root")}));
    Must(root->Backup(Path("backup")));
    LimitThreads(0);
    Put(*root, "k", "v");
    EXPECT_OK(root->Compact());
    std::promise<Result> answer;
    root->GetAsync("k", {}, [&](Result result) { answer.set_value(std::move(result)); });
    EXPECT_THAT(answer.get_future().get(), Holds("v"));
    // A backup is opened to check it.
    EXPECT_THAT(root->Backup(Path("second")), StatusIs(absl::StatusCode::kResourceExhausted));
    root->Close();
    EXPECT_THAT(Promote(Path("backup")), StatusIs(absl::StatusCode::kResourceExhausted));
  });
}

std::unique_ptr<Store> store;

TEST_F(NoThreads, TheProcessStillExits) {
  Run([] {
    store = Must(Store::Open({.dir = Path("root")}));
    LimitThreads(0);
  });
}

}  // namespace
}  // namespace qs::test
