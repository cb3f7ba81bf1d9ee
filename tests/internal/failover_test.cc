// Which of a client's servers it leaves, and when.
#include "lib/rpc/client/failover.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <future>

#include "tests/support/data.h"
#include "tests/support/deployment.h"

namespace qs::test {
namespace {

using enum absl::StatusCode;
using Context = grpc::ServerContext;

// Passes a client's probes as a sole root would, and fails every other call.
class FailingServer final : public v1::Data::Service {
 public:
  explicit FailingServer(grpc::Status failure) : failure_(std::move(failure)) {
    server_ = grpc::ServerBuilder()
                  .AddListeningPort(address_, grpc::InsecureServerCredentials())
                  .RegisterService(this)
                  .BuildAndStart();
  }

  const std::string& address() const { return address_; }
  int failures() const { return failures_; }

  grpc::Status WaitFor(Context*, const v1::WaitForRequest*, v1::IndexReply*) override { return {}; }
  grpc::Status GetTicket(Context*, const v1::TicketRequest*, v1::Ticket*) override { return {}; }

  grpc::Status Get(Context*, const v1::GetRequest*, v1::GetReply*) override { return Fail(); }
  grpc::Status MultiGet(Context*, const v1::MultiGetRequest*, v1::Page*) override { return Fail(); }
  grpc::Status Scan(Context*, const v1::ScanRequest* request,
                    grpc::ServerWriter<v1::Page>* writer) override {
    if (request->prefix() == "begun") writer->Write(v1::Page());
    return Fail();
  }
  grpc::Status OpenSnapshot(Context*, const v1::OpenSnapshotRequest*,
                            grpc::ServerWriter<v1::OpenSnapshotReply>*) override {
    return Fail();
  }
  grpc::Status Watch(Context*, const v1::WatchRequest*,
                     grpc::ServerWriter<v1::WatchEvent>*) override {
    return Fail();
  }
  grpc::Status Diff(Context*, const v1::DiffRequest*,
                    grpc::ServerWriter<v1::Difference>*) override {
    return Fail();
  }
  grpc::Status Write(Context*,
                     grpc::ServerReaderWriter<v1::IndexReply, v1::WriteRequest>*) override {
    return Fail();
  }

 private:
  grpc::Status Fail() {
    ++failures_;
    return failure_;
  }

  const grpc::Status failure_;
  const TempDir dir_;
  const std::string address_ = "unix:" + dir_ / "socket";
  std::atomic<int> failures_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

class ClientFailover : public ::testing::Test {
 protected:
  ClientFailover() { Put(*deployment_.root(), "k", "v"); }

  // A new client, which tries `first` and then the root.
  std::unique_ptr<Client> Connect(const std::string& first) {
    return Must(Client::Connect({.address = first,
                                 .security = deployment_.security(),
                                 .addresses = {deployment_.root().address()}}));
  }

  void ExpectReadsToMoveOn(const std::string& first) {
    EXPECT_THAT(Connect(first)->Get("k"), Holds("v"));
    EXPECT_OK(Connect(first)->MultiGet({"k"}));
    EXPECT_OK(ScanAll(*Connect(first)));
    EXPECT_OK(Connect(first)->GetSnapshot());
    EXPECT_OK(Connect(first)->Diff(0, 1, [](const Difference&) {}));
    const auto watching = Connect(first);
    EXPECT_OK(Must(watching->Watch())->Next(kPatience));
    std::promise<Result> answer;
    const auto asking = Connect(first);
    asking->GetAsync("k", {}, [&](Result result) { answer.set_value(std::move(result)); });
    EXPECT_THAT(answer.get_future().get(), Holds("v"));
  }

  Deployment deployment_;
};

TEST_F(ClientFailover, LeavesAFullServer) {
  const FailingServer full({grpc::RESOURCE_EXHAUSTED, "it is at its limit"});
  ExpectReadsToMoveOn(full.address());

  const TempDir dir;
  const auto server = Must(Server::Start(
      {.listen = "unix:" + dir / "socket", .max_open_snapshots = 1}, *deployment_.root()));
  const auto occupant = Must(Client::Connect({.address = server->address()}));
  const auto snapshot = Must(occupant->GetSnapshot());
  ASSERT_THAT(occupant->GetSnapshot(), StatusIs(kResourceExhausted));
  ExpectReadsToMoveOn(server->address());
}

TEST_F(ClientFailover, ReadsLeaveADamagedNode) {
  const FailingServer damaged({grpc::DATA_LOSS, "a file is damaged"});
  ExpectReadsToMoveOn(damaged.address());
  EXPECT_EQ(damaged.failures(), 7);

  // A scan cannot change servers midway, but the next one can.
  const auto client = Connect(damaged.address());
  EXPECT_THAT(ScanAll(*client, {.prefix = "begun"}), StatusIs(kDataLoss));
  EXPECT_OK(ScanAll(*client, {.prefix = "begun"}));
}

TEST_F(ClientFailover, AWatcherReportsDamageThatEveryNodeHas) {
  const FailingServer first({grpc::DATA_LOSS, "a file is damaged"});
  const FailingServer second({grpc::DATA_LOSS, "a file is damaged"});
  const auto client = Must(Client::Connect({.addresses = {first.address(), second.address()}}));
  EXPECT_THAT(Must(client->Watch())->Next(kPatience), StatusIs(kDataLoss));
}

TEST_F(ClientFailover, AnAnswerThatIsTooLargeIsAskedForOnce) {
  const absl::Status refusal = internal::AnswerSize().Add(StoredEntry{.bytes = {}, .length = ~0U});
  const FailingServer server({grpc::RESOURCE_EXHAUSTED, internal::Message(refusal)});
  EXPECT_THAT(Connect(server.address())->MultiGet({"k"}), StatusIs(kResourceExhausted));
}

TEST_F(ClientFailover, AWriteMovesOnOnlyIfItWasNotBegun) {
  const FailingServer in_doubt({grpc::RESOURCE_EXHAUSTED, "the disk is full"});
  EXPECT_THAT(Connect(in_doubt.address())->Write(Batch().Put("k", "w")),
              StatusIs(kResourceExhausted));
  const FailingServer filled_up({grpc::RESOURCE_EXHAUSTED, "Server Threadpool Exhausted"});
  EXPECT_THAT(Connect(filled_up.address())->Write(Batch().Put("k", "w")), IsOkAndHolds(2));
}

TEST(Route, AServersShareOfTheTimeoutHasAFloor) {
  const struct {
    size_t servers;
    int timeout_seconds;
    double share_seconds;
  } cases[] = {{2, 100, 50}, {10, 100, 10}, {4000, 100, 1}, {1, 100, 100}};
  for (const auto& c : cases) {
    const internal::Failover::Route route(
        internal::Failover::Nodes(c.servers),
        internal::Deadline::After(absl::Seconds(c.timeout_seconds)));
    EXPECT_NEAR(absl::ToDoubleSeconds(route.share()), c.share_seconds, c.share_seconds / 10);
  }
}

}  // namespace
}  // namespace qs::test
