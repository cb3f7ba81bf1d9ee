// A Client's watcher, and a Live on it, when the caller is slow or the server will not do.
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <functional>

#include "absl/time/clock.h"
#include "qs/live.h"
#include "qs/v1/data.grpc.pb.h"
#include "tests/support/data.h"
#include "tests/support/deployment.h"

namespace qs::test {
namespace {

using enum absl::StatusCode;
using absl::Seconds;
using absl::ZeroDuration;
using ::testing::HasSubstr;
using Context = grpc::ServerContext;
using Stream = grpc::ServerWriter<v1::WatchEvent>;

// Runs a script for each watch. If that returns OK, the call stays open and silent.
class ScriptedServer final : public v1::Data::Service {
 public:
  using Script = std::function<grpc::Status(int call, Stream&)>;

  explicit ScriptedServer(Script script) : script_(std::move(script)) {
    server_ = grpc::ServerBuilder()
                  .AddListeningPort(address_, grpc::InsecureServerCredentials())
                  .RegisterService(this)
                  .BuildAndStart();
  }

  const std::string& address() const { return address_; }
  std::unique_ptr<Client> Connect() const { return Must(Client::Connect({.address = address_})); }

  grpc::Status WaitFor(Context*, const v1::WaitForRequest*, v1::IndexReply*) override { return {}; }
  grpc::Status Watch(Context* context, const v1::WatchRequest*, Stream* stream) override {
    grpc::Status status = script_(calls_++, *stream);
    EXPECT_TRUE(Eventually([&] { return !status.ok() || context->IsCancelled(); }));
    return status;
  }

 private:
  const Script script_;
  const TempDir dir_;
  const std::string address_ = "unix:" + dir_ / "socket";
  std::atomic<int> calls_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

v1::WatchEvent Event(v1::WatchEvent::Kind kind, Index index, bool with_age = true) {
  v1::WatchEvent event;
  event.set_kind(kind);
  if (kind != v1::WatchEvent::RESET) event.mutable_cursor()->set_index(index);
  if (with_age) event.set_age_micros(0);
  return event;
}

absl::StatusOr<size_t> Count(const LiveContents& contents) { return contents.size(); }

TEST(RemoteWatch, APollerReachesAnEventBehindAnyNumberOfHeartbeats) {
  const ScriptedServer server([](int /*call*/, Stream& stream) {
    for (int i = 0; i < 1000; ++i) stream.Write(Event(v1::WatchEvent::PROGRESS, 1));
    stream.Write(Event(v1::WatchEvent::BATCH, 2));
    return grpc::Status::OK;
  });
  const auto client = server.Connect();
  const auto watcher = Must(client->Watch());
  int polls = 0;
  for (absl::Duration pause; !watcher->Next(ZeroDuration()).ok(); pause += absl::Milliseconds(10)) {
    ASSERT_LT(++polls, 100);
    absl::SleepFor(pause);
  }
  EXPECT_EQ(watcher->cursor()->index, 2U);
}

TEST(RemoteWatch, HeartbeatsThatWaitedBehindAnEventDoNotVouchForThePresent) {
  constexpr absl::Duration kMaxAge = Seconds(2);
  const ScriptedServer server([](int call, Stream& stream) {
    if (call > 0) return grpc::Status::OK;
    stream.Write(Event(v1::WatchEvent::SYNCED, 1));
    stream.Write(Event(v1::WatchEvent::BATCH, 2));
    for (int i = 0; i < 10; ++i) stream.Write(Event(v1::WatchEvent::PROGRESS, 2));
    return grpc::Status::OK;
  });
  const auto client = server.Connect();
  const auto watcher = Must(client->Watch({.max_age = kMaxAge}));
  ASSERT_OK(watcher->Next(kPatience));
  absl::SleepFor(1.25 * kMaxAge);
  ASSERT_OK(watcher->Next(kPatience));
  EXPECT_THAT(watcher->Next(kMaxAge / 4), StatusIs(kUnavailable, HasSubstr("max_age")));
}

TEST(RemoteWatch, IsFreshAgainAfterAPauseAndMissesNothing) {
  Deployment deployment;
  const auto client = deployment.Connect(deployment.root().address());
  const auto watcher = Must(client->Watch({.max_age = absl::Milliseconds(400)}));
  ASSERT_TRUE(Eventually([&] { return watcher->Next(kPatience).ok(); }));
  for (int i = 0; i < 5; ++i) Put(*deployment.root(), "k", std::to_string(i));
  absl::SleepFor(absl::Milliseconds(500));
  std::vector<Index> seen;
  EXPECT_TRUE(Eventually([&] {
    const absl::StatusOr<WatchEvent> event = watcher->Next(ZeroDuration());
    if (event.ok()) seen.push_back(event->cursor.index);
    return seen.size() >= 5 && absl::IsDeadlineExceeded(event.status());
  }));
  EXPECT_THAT(seen, ::testing::ElementsAre(1, 2, 3, 4, 5));
}

TEST(RemoteWatch, RepeatsARefusalUntilACallLasts) {
  std::atomic<bool> refusing = true;
  const ScriptedServer server([&](int /*call*/, Stream& /*stream*/) {
    return refusing ? grpc::Status(grpc::UNAUTHENTICATED, "revoked") : grpc::Status::OK;
  });
  const auto client = server.Connect();
  const auto watcher = Must(client->Watch());
  ASSERT_THAT(watcher->Next(kPatience), StatusIs(kUnauthenticated));
  EXPECT_THAT(watcher->Next(ZeroDuration()), StatusIs(kUnauthenticated));
  refusing = false;
  EXPECT_TRUE(
      Eventually([&] { return absl::IsDeadlineExceeded(watcher->Next(ZeroDuration()).status()); }));
}

TEST(RemoteWatch, WithAMaxAgeOutlivesAServerThatIsTooOld) {
  const auto upgraded_after = [](int old_calls) {
    return [old_calls](int call, Stream& stream) {
      stream.Write(Event(v1::WatchEvent::SYNCED, 1, /*with_age=*/call >= old_calls));
      return grpc::Status::OK;
    };
  };
  const ScriptedServer upgraded(upgraded_after(1));
  const auto client = upgraded.Connect();
  const auto watcher = Must(client->Watch({.max_age = absl::Hours(1)}));
  EXPECT_THAT(watcher->Next(kPatience), StatusIs(kUnimplemented, HasSubstr("too old")));
  EXPECT_OK(watcher->Next(kPatience));

  const ScriptedServer old(upgraded_after(1000));
  const auto both = Must(Client::Connect({.addresses = {old.address(), upgraded.address()}}));
  EXPECT_OK(Must(both->Watch({.max_age = absl::Hours(1)}))->Next(kPatience));
}

TEST(LiveOnAClient, DoesNotVouchForIndexesFromBeforeAReset) {
  const ScriptedServer server([](int /*call*/, Stream& stream) {
    stream.Write(Event(v1::WatchEvent::SYNCED, 100));
    stream.Write(Event(v1::WatchEvent::RESET, 0));
    return grpc::Status::OK;
  });
  const auto client = server.Connect();
  const auto live = Must(Live<size_t>::Open(*client, {}, Count));
  ASSERT_OK(live->WaitUntilReady(kPatience));
  EXPECT_TRUE(
      Eventually([&] { return absl::IsDeadlineExceeded(live->WaitFor(91, ZeroDuration())); }));
  EXPECT_OK(live->WaitUntilReady(ZeroDuration()));
}

TEST(LiveOnANode, PassesAWriteOutsideItsPrefixForACallerThatNeverWaits) {
  Deployment deployment;
  const auto live = Must(Live<size_t>::Open(*deployment.root(), {.prefix = "app/"}, Count));
  for (int i = 0; i < 3; ++i) {
    const Index index = Put(*deployment.root(), "other", std::to_string(i));
    EXPECT_TRUE(Eventually([&] { return live->WaitFor(index, ZeroDuration()).ok(); }));
  }
}

}  // namespace
}  // namespace qs::test
