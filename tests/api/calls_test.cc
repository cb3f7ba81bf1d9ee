// What a server does with many calls at once, what it counts, and whom it records as the author.
#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>

#include "tests/api/common.h"

namespace qs::test {
namespace {

MethodStats StatsOfMethod(Server& server, const std::string& method) {
  const std::vector<MethodStats> all = server.CallStats();
  const auto found = std::ranges::find(all, "qs.v1." + method, &MethodStats::method);
  if (found == all.end()) throw std::runtime_error("the server has no method " + method);
  return *found;
}

class Calls : public ::testing::Test {
 protected:
  bool EventuallyInProgress(Server& server, const std::string& method, uint64_t calls) {
    return Eventually([&] { return StatsOfMethod(server, method).in_progress == calls; });
  }

  // Takes an event the way that a host without a thread for the watcher would.
  static absl::StatusOr<WatchEvent> NextWhenReady(Watcher& watcher) {
    while (true) {
      const auto ready = std::make_shared<std::atomic<bool>>(false);
      Must(watcher.OnReady([ready] { *ready = true; }));
      if (!Eventually([&] { return ready->load(); })) return absl::InternalError("never ready");
      absl::StatusOr<WatchEvent> event = watcher.Next(absl::ZeroDuration());
      if (!absl::IsDeadlineExceeded(event.status())) return event;
    }
  }

  TempDir temp_;
  std::atomic<int> limits_logged_ = 0;
  Deployment deployment_;
  RootHost& root_ = deployment_.root();
  const std::unique_ptr<Client> client_ = deployment_.Connect(root_.address());
};

TEST_F(Calls, EveryKindAtItsLimitLeavesReadsWritesStatusAndReplicationAlone) {
  ServerOptions& options = root_.server_options;
  options.max_calls = options.max_followers = options.max_watchers = 1;
  options.max_waits = options.max_open_snapshots = 1;
  options.log = [this](LogLevel /*level*/, std::string_view line) {
    limits_logged_ += line.find("at its limit of 1 (max_watchers)") != std::string_view::npos;
  };
  root_.Restart();
  Put(*root_, "k", "v");
  ReplicaHost& replica = deployment_.AddReplica();
  auto watcher = Must(client_->Watch());
  ASSERT_OK(watcher->Next(kPatience));
  const auto snapshot = Must(client_->GetSnapshot());
  auto waiting = std::async(std::launch::async, [&] { return client_->WaitFor(2, kPatience); });
  ASSERT_TRUE(EventuallyInProgress(root_.server(), "Data/WaitFor", 1));

  for (int i = 0; i < 3; ++i) {
    EXPECT_THAT(Must(client_->Watch())->Next(kPatience),
                StatusIs(kResourceExhausted, HasSubstr("max_watchers")));
  }
  EXPECT_EQ(StatsOfMethod(root_.server(), "Data/Watch").over_limit, 3U);
  EXPECT_GE(limits_logged_, 1);
  EXPECT_THAT(client_->Scan(), StatusIs(kResourceExhausted, HasSubstr("max_open_snapshots")));
  EXPECT_THAT(client_->WaitFor(2, kPatience), StatusIs(kResourceExhausted, HasSubstr("max_waits")));
  ReplicaHost& refused = deployment_.LaunchReplica();
  EXPECT_TRUE(Eventually(
      [&] { return refused.stats().upstream_error.find("max_followers") != std::string::npos; }));

  EXPECT_OK(root_.server().Health());
  EXPECT_THAT(client_->Get("k"), Holds("v"));
  EXPECT_OK(client_->History("k"));
  EXPECT_OK(client_->Stats());
  EXPECT_EQ(Put(*client_, "k", "w"), 2U);
  EXPECT_OK(waiting.get());
  deployment_.CatchUp(*replica);

  watcher.reset();
  EXPECT_TRUE(Eventually([&] { return Must(client_->Watch())->Next(kPatience).ok(); }));
}

TEST_F(Calls, MissesThatWaitUseUpMaxCallsButNotTheAnswersFromMemory) {
  Put(*root_, "missing", "v");
  Forwarder link(root_.port());
  ProxyHost& proxy = deployment_.AddProxy(Valueless({.upstreams = {link.address()}}));
  constexpr size_t kMisses = 400;  // More than the server would start threads for.
  proxy.server_options.max_calls = kMisses;
  proxy.StopServing();
  proxy.StartServing();
  Answers answers;
  const auto client = deployment_.Connect(proxy.address());
  ASSERT_TRUE(Eventually([&] { return proxy.stats().filter_bits > 0; }));
  link.Freeze();
  for (size_t i = 0; i < kMisses; ++i) client->GetAsync("missing", kPatiently, answers.Callback());
  ASSERT_TRUE(Eventually([&] { return !proxy.server().Health().ok(); }));
  EXPECT_THAT(client->Get("missing"), StatusIs(kResourceExhausted, HasSubstr("max_calls")));
  EXPECT_THAT(client->Get("absent"), IsAbsent());
  EXPECT_OK(client->Stats());
  link.Restore();
  for (const Result& answer : answers.Await(kMisses)) EXPECT_THAT(answer, Holds("v"));
  EXPECT_OK(proxy.server().Health());
}

TEST_F(Calls, EachRequestOnAStandingStreamIsCountedWithItsOutcome) {
  Put(*client_, "k", "v");
  for (int i = 0; i < 5; ++i) EXPECT_THAT(client_->Get("k"), Holds("v"));
  EXPECT_THAT(client_->GetAt("k", 9), StatusIs(kOutOfRange));
  EXPECT_THAT(client_->Write(Batch().RequireAbsent("k")), StatusIs(kAborted));
  ASSERT_TRUE(EventuallyInProgress(root_.server(), "Data/Write", 0));

  const MethodStats gets = StatsOfMethod(root_.server(), "Data/GetStream");
  EXPECT_EQ(gets.calls, 6U);
  EXPECT_EQ(gets.in_progress, 0U);
  EXPECT_THAT(gets.errors, ElementsAre(std::pair(kOutOfRange, 1)));
  EXPECT_EQ(std::accumulate(gets.latency.begin(), gets.latency.end(), uint64_t{0}), 6U);
  EXPECT_GT(gets.total_latency, absl::ZeroDuration());
  const MethodStats writes = StatsOfMethod(root_.server(), "Data/Write");
  EXPECT_EQ(writes.calls, 2U);
  EXPECT_THAT(writes.errors, ElementsAre(std::pair(kAborted, 1)));
}

TEST_F(Calls, AReadOnAStreamThatEndedWhileIdleGoesOnANewOne) {
  Put(*root_, "k", "v");
  ProxyHost& proxy = deployment_.AddProxy(Valueless());
  for (int restart = 0; restart < 3; ++restart) {
    EXPECT_THAT(client_->Get("k"), Holds("v"));
    EXPECT_THAT(proxy->Get("k"), Holds("v"));
    root_.server().Shutdown(Hours(1));  // Idle streams do not hold it up.
    root_.Restart();
  }
}

TEST_F(Calls, RevokingATokenEndsItsStandingAndSleepingCalls) {
  const std::string token = GenerateToken();
  const std::string accepted = WriteFile(temp_ / "accepted", token);
  const auto server =
      Must(Server::Start({.listen = "127.0.0.1:0", .security = {.token_file = accepted}}, *root_));
  const std::string sent = WriteFile(temp_ / "sent", token);
  const auto client =
      Must(Client::Connect({.address = server->address(), .security = {.token_file = sent}}));
  const auto watcher = Must(client->Watch());
  ASSERT_OK(watcher->Next(kPatience));
  const auto snapshot = Must(client->GetSnapshot());
  ASSERT_OK(client->Get("k"));

  const std::string next = GenerateToken();
  WriteFile(accepted, next);
  EXPECT_THAT(watcher->Next(kPatience), StatusIs(kUnauthenticated));
  EXPECT_THAT(client->Get("k"), StatusIs(kUnauthenticated));
  EXPECT_TRUE(EventuallyInProgress(*server, "Data/OpenSnapshot", 0));
  WriteFile(sent, next);
  EXPECT_TRUE(Eventually([&] { return client->Get("k").ok(); }));
}

TEST_F(Calls, TheTokenNamesTheAuthorAndLimitsWritesAndReverts) {
  const Index outside = Put(*root_, "other", "v");
  const Security ci = {.token_file =
                           WriteTokenFile(temp_ / "ci", "read,write name=ci prefix=app/")};
  const auto server = Must(Server::Start({.listen = "127.0.0.1:0", .security = ci}, *root_));
  const auto client = Must(Client::Connect({.address = server->address(), .security = ci}));

  const Index put = Must(client->Write(
      Batch().Put("app/a", "1", Hours(1)).SetAuthor("somebody else").SetMessage("roll out")));
  EXPECT_LT(Must(client->GetExpiry("app/a")), absl::InfiniteFuture());
  for (const Batch& batch : {Batch().Put("app/b", "1").Delete("other"), Batch().DeletePrefix("ap"),
                             Batch().Put("app/b", "1").RequireIndex("other", outside),
                             Batch().Put("app/b", "1").RequireUnchanged("", put)}) {
    EXPECT_THAT(client->Write(batch), StatusIs(kPermissionDenied));
  }
  EXPECT_THAT(client->RevertWith(outside, outside, {.allowed_prefixes = {"other"}}),
              StatusIs(kPermissionDenied));
  ASSERT_OK(client->RevertWith(put, put, {.message = "roll back", .author = "somebody else"}));

  std::vector<std::string> listed;
  for (const WriteRecord& write : Must(client->ListWrites({.prefix = "app/"})).writes) {
    listed.push_back(write.author + ": " + write.message);
  }
  EXPECT_THAT(listed, ElementsAre("ci: roll back", "ci: roll out"));
  EXPECT_THAT(root_->Get("other"), Holds("v"));
}

TEST_F(Calls, AClientsWatcherNeedsNoThreadAndCanBeCancelledFromAnother) {
  const ReservedPort nobody;
  const auto client = Must(Client::Connect(
      {.security = deployment_.security(), .addresses = {nobody.address(), root_.address()}}));
  const auto watcher = Must(client->Watch({.prefix = "app/"}));
  EXPECT_EQ(Must(NextWhenReady(*watcher)).kind, WatchEvent::Kind::kSynced);
  root_.Restart();
  Put(*root_, "other", "v");
  const Index index = Put(*root_, "app/a", "v");
  EXPECT_EQ(Must(NextWhenReady(*watcher)).cursor.index, index);

  auto waiting = std::async(std::launch::async, [&] { return watcher->Next(Hours(1)).status(); });
  watcher->Cancel();
  EXPECT_THAT(waiting.get(), StatusIs(kCancelled));
  EXPECT_THAT(NextWhenReady(*watcher), StatusIs(kCancelled));
  EXPECT_TRUE(EventuallyInProgress(root_.server(), "Data/Watch", 0));
}

TEST_F(Calls, AWatcherWithAMaxAgeFailsWhileItsNodeOrItselfIsCutOff) {
  Forwarder to_root(root_.port());
  ReplicaHost& replica = deployment_.AddReplica({.upstreams = {to_root.address()}});
  Forwarder to_replica(replica.port());
  const auto client = deployment_.Connect(to_replica.address());
  const auto watcher = Must(client->Watch({.max_age = Seconds(2)}));
  ASSERT_TRUE(Eventually([&] { return watcher->Next(kPatience).ok(); }));
  for (Forwarder* link : {&to_root, &to_replica}) {
    link->Freeze();
    EXPECT_THAT(NextWhenReady(*watcher), StatusIs(kUnavailable, HasSubstr("max_age")));
    link->Restore();
    const Index index = Put(*root_, "k", std::to_string(root_->index()));
    EXPECT_TRUE(Eventually([&] {
      const absl::StatusOr<WatchEvent> event = watcher->Next(kPatience);
      return event.ok() && event->cursor.index == index;
    }));
  }
}

}  // namespace
}  // namespace qs::test
