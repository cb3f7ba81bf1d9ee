// Standing streams beside servers that lack them, and what many idle calls cost a server.
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <filesystem>
#include <future>

#include "lib/rpc/client/async_stream.h"
#include "lib/rpc/client/grpc_link.h"
#include "lib/rpc/encoding.h"
#include "lib/rpc/server/worker_pool.h"
#include "lib/storage/format.h"
#include "lib/util/latch.h"
#include "qs/v1/data.grpc.pb.h"
#include "qs/v1/replication.grpc.pb.h"
#include "tests/support/data.h"
#include "tests/support/deployment.h"

namespace qs::test {
namespace {

using enum absl::StatusCode;
using internal::Deadline;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Context = grpc::ServerContext;

absl::StatusOr<v1::FetchReply> Probe(internal::Link& link, absl::Duration timeout = kPatience) {
  const auto reply = std::make_shared<std::promise<absl::StatusOr<v1::FetchReply>>>();
  link.Fetch({}, Deadline::After(timeout), [reply](auto got) { reply->set_value(std::move(got)); });
  return reply->get_future().get();
}

// It has none of the methods that came with standing streams, and ignores the fields that did.
class ServerWithoutStreams : public ::testing::Test, public v1::Data::Service {
 protected:
  struct Replication final : v1::Replication::Service {
    grpc::Status Fetch(Context*, const v1::FetchRequest*, v1::FetchReply* reply) override {
      reply->set_index(7);
      return {};
    }
  };

  grpc::Status Get(Context*, const v1::GetRequest* request, v1::GetReply* reply) override {
    reply->mutable_value()->set_data(request->key());
    reply->mutable_value()->set_length(request->key().size());
    return {};
  }
  grpc::Status GetStream(Context*,
                         grpc::ServerReaderWriter<v1::GetReply, v1::GetRequest>*) override {
    ++streams_refused_;
    return {grpc::UNIMPLEMENTED, ""};
  }
  grpc::Status Write(Context*,
                     grpc::ServerReaderWriter<v1::IndexReply, v1::WriteRequest>* call) override {
    for (v1::WriteRequest request; call->Read(&request); call->Write({})) ++writes_;
    return {};
  }
  grpc::Status Watch(Context*, const v1::WatchRequest*,
                     grpc::ServerWriter<v1::WatchEvent>* call) override {
    v1::WatchEvent event;
    event.set_kind(v1::WatchEvent::SYNCED);
    call->Write(event);
    return {};
  }

  std::atomic<int> streams_refused_ = 0;
  std::atomic<int> writes_ = 0;
  Replication replication_;
  const TempDir dir_;
  const std::string address_ = "unix:" + dir_ / "socket";
  const std::unique_ptr<grpc::Server> server_ =
      grpc::ServerBuilder()
          .AddListeningPort(address_, grpc::InsecureServerCredentials())
          .RegisterService(this)
          .RegisterService(&replication_)
          .BuildAndStart();
  const std::unique_ptr<Client> client_ = Must(Client::Connect({.address = address_}));
};

TEST_F(ServerWithoutStreams, AnswersReadsAndFetchesOneCallAtATime) {
  const auto link = Must(internal::GrpcDialer({}, "default")(address_));
  for (const char* key : {"a", "b", "c"}) {
    EXPECT_THAT(client_->Get(key), Holds(key));
    EXPECT_EQ(Must(Probe(*link)).index(), 7U);
  }
  EXPECT_EQ(streams_refused_, 1);
}

TEST_F(ServerWithoutStreams, IsNeverSentWhatItWouldMisread) {
  for (const Batch& batch : {Batch().Put("k", "v", absl::Hours(1)), Batch().DeletePrefix("k"),
                             Batch().Put("k", "v").RequireUnchanged("k", 1)}) {
    EXPECT_THAT(client_->Write(batch), StatusIs(kUnimplemented, HasSubstr("too old")));
  }
  EXPECT_EQ(writes_, 0);
  EXPECT_OK(client_->Write(Batch().Put("k", "v")));
  EXPECT_EQ(writes_, 1);
  EXPECT_THAT(client_->ListWrites({}), StatusIs(kUnimplemented, HasSubstr("too old")));
  EXPECT_THAT(Must(client_->Watch({.max_age = absl::Hours(1)}))->Next(kPatience),
              StatusIs(kUnimplemented, HasSubstr("too old")));
}

TEST(StandingStreams, ARequestThatTimesOutLeavesItsReplyToNoOther) {
  Deployment deployment;
  Forwarder wire(deployment.root().port());
  const auto client = deployment.Connect(wire.address());
  const auto link = Must(internal::GrpcDialer(deployment.security(), "default")(wire.address()));
  Put(*deployment.root(), "a", "of a");
  ASSERT_THAT(client->Get("a"), Holds("of a"));
  ASSERT_OK(Probe(*link));
  wire.Freeze();
  EXPECT_THAT(client->Get("a", {.timeout = absl::Milliseconds(50)}), StatusIs(kDeadlineExceeded));
  EXPECT_THAT(Probe(*link, absl::Milliseconds(50)), StatusIs(kDeadlineExceeded));
  wire.Restore();
  const Index index = Put(*deployment.root(), "b", "of b");
  EXPECT_THAT(client->Get("b"), Holds("of b"));
  EXPECT_EQ(Must(Probe(*link)).index(), index);
}

// Calls that take all that they are sent, and count it.
class Crowd {
 public:
  struct Counts {
    std::atomic<int> begun = 0;
    std::atomic<int> with_changes = 0;
    std::atomic<int> ended = 0;
  };

  Crowd(const std::string& address, const Security& security)
      : connection_(Must(internal::Connection::Open(address, security, "default"))) {}
  ~Crowd() { connection_->Close(); }

  template <typename Reply>
  void Add(const std::string& method, const google::protobuf::MessageLite& request) {
    const auto call = std::make_shared<internal::AsyncStream>(connection_, method);
    call->Write(internal::Encode(request), /*last=*/true);
    Read<Reply>(call, counts_, /*first=*/true);
  }
  const Counts& counts() const { return *counts_; }

 private:
  static bool HasChanges(const v1::Frame& frame) { return frame.has_entries(); }
  static bool HasChanges(const v1::WatchEvent& event) { return !event.changes().empty(); }

  template <typename Reply>
  static void Read(const std::shared_ptr<internal::AsyncStream>& call,
                   const std::shared_ptr<Counts>& counts, bool first) {
    call->Read([call, counts, first](absl::StatusOr<grpc::ByteBuffer> bytes) {
      Reply reply;
      if (!bytes.ok() || !internal::Parse(*bytes, reply)) return void(++counts->ended);
      counts->begun += first;
      counts->with_changes += HasChanges(reply);
      Read<Reply>(call, counts, /*first=*/false);
    });
  }

  const std::shared_ptr<internal::Connection> connection_;
  const std::shared_ptr<Counts> counts_ = std::make_shared<Counts>();
};

ptrdiff_t CountThreads() {
  const std::filesystem::directory_iterator threads("/proc/self/task");
  return std::distance(begin(threads), end(threads));
}

TEST(IdleCalls, ThousandsOfWatchersAndFollowersTakeNoThreadEach) {
  constexpr int kWatchers = 2500;
  constexpr int kFollowers = 500;
  Deployment deployment;
  RootHost& root = deployment.root();
  const auto client = deployment.Connect(root.address());
  Put(*client, "first", "v");
  const ptrdiff_t threads_before = CountThreads();

  Crowd watchers(root.address(), deployment.security());
  for (int i = 0; i < kWatchers; ++i) {
    v1::WatchRequest request;
    request.set_prefix(Key("idle/", i));
    watchers.Add<v1::WatchEvent>("/qs.v1.Data/Watch", request);
  }
  Crowd followers(root.address(), deployment.security());
  for (int i = 0; i < kFollowers; ++i) {
    v1::FollowRequest request;
    request.set_after(root->index());
    request.set_follower(i + 1);
    request.set_format(internal::kNewestFormat);
    followers.Add<v1::Frame>("/qs.v1.Replication/Follow", request);
  }
  ASSERT_TRUE(Eventually([&] {
    return watchers.counts().begun == kWatchers && followers.counts().begun == kFollowers;
  }));
  EXPECT_LT(CountThreads() - threads_before, 40);

  Put(*client, Key("idle/", 7), "v");
  EXPECT_TRUE(Eventually([&] {
    return watchers.counts().with_changes == 1 && followers.counts().with_changes == kFollowers;
  }));
  EXPECT_EQ(watchers.counts().ended + followers.counts().ended, 0);
  root.server().Shutdown(absl::Hours(1));
  EXPECT_TRUE(Eventually([&] {
    return watchers.counts().ended == kWatchers && followers.counts().ended == kFollowers;
  }));
}

TEST(PrefixToken, CanNeitherPromoteNorDepose) {
  Deployment deployment;
  const Security limited = {.token_file =
                                WriteTokenFile(deployment.NewPath(), "read,write prefix=app/")};
  const auto server =
      Must(Server::Start({.listen = "127.0.0.1:0", .security = limited}, *deployment.root()));
  const auto connection = Must(internal::Connection::Open(server->address(), limited, "default"));
  v1::Replication::Stub stub(connection->channel());
  const auto call = [&](auto method, const auto& request, auto& reply) {
    internal::CallContext context(connection, Deadline::After(kPatience));
    return context.Translate((stub.*method)(context.get(), request, &reply));
  };
  using Stub = v1::Replication::Stub;
  v1::Generation news;
  ASSERT_OK(call(&Stub::ExchangeGeneration, v1::Generation(), news));
  news.set_number(news.number() + 1);
  v1::Generation reply;
  EXPECT_THAT(call(&Stub::ExchangeGeneration, news, reply), StatusIs(kPermissionDenied));
  v1::PromoteRequest promote;
  promote.set_min_generation(news.number());
  EXPECT_THAT(call(&Stub::Promote, promote, reply), StatusIs(kPermissionDenied));
  v1::FetchRequest probe;
  probe.set_database(news.database());
  probe.set_generation(news.number());
  v1::FetchReply probed;
  ASSERT_OK(call(&Stub::Fetch, probe, probed));
  EXPECT_EQ(probed.generation(), news.number() - 1);
  EXPECT_EQ(deployment.root().stats().deposed_by, 0U);
}

TEST(WorkerPool, CallersTakeTurns) {
  std::vector<std::string> order;
  const internal::Latch begun;
  const internal::Latch all_queued;
  internal::WorkerPool pool("test", /*max_working=*/1, /*max_blocked=*/0);
  Must(pool.Submit("first", [&] {
    begun.Open();
    all_queued.Wait(Deadline::Never());
  }));
  begun.Wait(Deadline::Never());
  for (const char* caller : {"busy", "busy", "busy", "other"}) {
    Must(pool.Submit(caller, [&order, caller] { order.emplace_back(caller); }));
  }
  all_queued.Open();
  pool.Stop();
  EXPECT_THAT(order, ElementsAre("busy", "other", "busy", "busy"));
}

TEST(WorkerPool, ATaskThatWaitsMakesRoomForAnother) {
  const internal::Latch second_ran;
  internal::WorkerPool pool("test", /*max_working=*/1, /*max_blocked=*/1);
  Must(pool.Submit("caller", [&] {
    const internal::ScopedBlockingCall blocking;
    second_ran.Wait(Deadline::After(kPatience));
    EXPECT_TRUE(second_ran.is_open());
  }));
  Must(pool.Submit("caller", [&] { second_ran.Open(); }));
}

}  // namespace
}  // namespace qs::test
