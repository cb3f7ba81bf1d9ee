// Servers and clients: addresses, several databases, shutting down and reconnecting.
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <future>
#include <thread>

#include "tests/api/common.h"

namespace qs::test {
namespace {

class ServerTest : public ::testing::Test {
 protected:
  absl::StatusOr<std::unique_ptr<Server>> Start(const std::string& listen) {
    return Server::Start({.listen = listen, .security = deployment_.security()}, *root_);
  }

  TempDir temp_;
  const std::string socket_ = temp_ / "qs.sock";
  Deployment deployment_;
  RootHost& root_ = deployment_.root();
};

TEST_F(ServerTest, PortZeroPicksAPortAndNoSecondServerSharesIt) {
  Put(*root_, "k", "v");
  const auto server = Must(Start("127.0.0.1:0"));
  EXPECT_THAT(server->address(), ::testing::MatchesRegex("127\\.0\\.0\\.1:[1-9][0-9]*"));
  EXPECT_THAT(Start(server->address()), FailsWith(HasSubstr(server->address())));
  EXPECT_THAT(deployment_.Connect(server->address())->Get("k"), Holds("v"));
}

TEST_F(ServerTest, AUnixSocketIsOwnerOnlyAndNeedsNoToken) {
  const mode_t old_mask = umask(0);
  const auto server = Server::Start({.listen = "unix:" + socket_}, *root_);
  EXPECT_EQ(umask(old_mask), 0U);
  ASSERT_OK(server);
  using std::filesystem::perms;
  EXPECT_EQ(std::filesystem::status(socket_).permissions() & (perms::group_all | perms::others_all),
            perms::none);

  const std::string& address = (*server)->address();
  EXPECT_EQ(address, "unix:" + socket_);
  Put(*Must(Client::Connect({.address = address})), "k", "v");
  const auto proxy = Must(Proxy::Open(Valueless({.dir = temp_ / "proxy", .upstreams = {address}})));
  ASSERT_OK(proxy->WaitUntilReady(kPatience));
  EXPECT_THAT(proxy->Get("k"), Holds("v"));
}

TEST_F(ServerTest, ASocketPathIsTakenOverOnlyFromADeadServer) {
  const std::string address = "unix:" + socket_;
  auto first = Must(Start(address));
  EXPECT_THAT(Start(address), FailsWith(HasSubstr("in use")));
  EXPECT_OK(deployment_.Connect(address)->Get("k"));

  // A second name keeps the socket's file, as a crash would.
  std::filesystem::create_hard_link(socket_, temp_ / "stale.sock");
  first.reset();
  for (const std::string& path : {socket_, temp_ / "stale.sock"}) {
    const auto next = Must(Start("unix:" + path));
    EXPECT_OK(deployment_.Connect(next->address())->Get("k"));
  }

  const std::string file = WriteFile(temp_ / "thesis.txt", "precious");
  EXPECT_THAT(Start("unix:" + file), FailsWith(HasSubstr(file)));
  EXPECT_EQ(ReadFile(file), "precious");
}

TEST_F(ServerTest, ASocketPathMayHoldAnyCharacter) {
  const std::string path = temp_ / "a b%41?#\xc3\xa9.sock";
  const auto server = Must(Start("unix:" + path));
  EXPECT_TRUE(std::filesystem::is_socket(path));
  EXPECT_OK(deployment_.Connect(server->address())->Get("k"));
}

TEST_F(ServerTest, MalformedAddressesAreRefused) {
  const std::string cases[] = {"",
                               "unix:",
                               "127.0.0.1:port",
                               "127.0.0.1:-1",
                               "unix:" + temp_ / std::string(200, 'x'),
                               "unix:" + socket_ + '\0' + "more"};
  for (const std::string& address : cases) {
    EXPECT_THAT(Start(address), StatusIs(kInvalidArgument)) << address;
    EXPECT_THAT(Client::Connect({.address = address}), StatusIs(kInvalidArgument)) << address;
  }
}

TEST(ProxyVariables, DoNotDivertConnections) {
  const ReservedPort nobody;
  const Forwarder trap(nobody.port());
  const char* const names[] = {"http_proxy", "https_proxy", "grpc_proxy"};
  // NOLINTBEGIN(concurrency-mt-unsafe): nothing else reads the environment at these moments.
  unsetenv("no_proxy");
  unsetenv("no_grpc_proxy");
  for (const char* name : names) setenv(name, ("http://" + trap.address()).c_str(), 1);
  {
    Deployment deployment;
    Put(*deployment.Connect(deployment.root().address()), "k", "v");
    EXPECT_THAT(deployment.AddProxy(Valueless())->Get("k"), Holds("v"));
  }
  for (const char* name : names) unsetenv(name);
  // NOLINTEND(concurrency-mt-unsafe)
  EXPECT_EQ(trap.connections(), 0U);
}

TEST_F(ServerTest, OneAddressServesSeveralDatabases) {
  RootHost& flags = deployment_.AddRoot();
  Put(*root_, "k", "of dns");
  Put(*flags, "k", "of flags");
  const Security& security = deployment_.security();
  const ServerOptions options = {.listen = "unix:" + socket_, .security = security};
  EXPECT_THAT(Server::Start(options, {{"a/../b", &*root_}}), StatusIs(kInvalidArgument));
  EXPECT_THAT(Server::Start(options, {{"dns", nullptr}}), StatusIs(kInvalidArgument));
  const auto server = Must(Server::Start(options, {{"dns", &*root_}, {"eu/flags", &*flags}}));
  const auto get = [&](const std::string& database) {
    return Must(Client::Connect(
                    {.address = server->address(), .security = security, .database = database}))
        ->Get("k");
  };
  EXPECT_THAT(get("dns"), Holds("of dns"));
  EXPECT_THAT(get("eu/flags"), Holds("of flags"));
  EXPECT_THAT(get("default"), StatusIs(kFailedPrecondition, HasSubstr("default")));
  ProxyHost& proxy =
      deployment_.AddProxy(Valueless({.upstreams = {server->address()}, .database = "eu/flags"}));
  EXPECT_THAT(proxy->Get("k"), Holds("of flags"));
}

TEST(DatabaseName, IsPartsOfPlainCharacters) {
  for (const std::string& name :
       {std::string("a"), {"A-z_0.9/x"}, {"..."}, std::string(255, 'n')}) {
    EXPECT_OK(ValidateDatabaseName(name));
  }
  for (const char* name : {"", ".", "..", "/a", "a/", "a//b", "a/./b", "a b", "a\n", "\xc3\xa9"}) {
    EXPECT_THAT(ValidateDatabaseName(name), StatusIs(kInvalidArgument)) << name;
  }
  EXPECT_THAT(ValidateDatabaseName(std::string(256, 'n')), StatusIs(kInvalidArgument));
}

TEST_F(ServerTest, OnlyARootAcceptsWrites) {
  Put(*root_, "k", "v");
  for (const std::string& address :
       {deployment_.AddReplica().address(), deployment_.AddProxy().address()}) {
    const auto client = deployment_.Connect(address);
    EXPECT_THAT(client->Write(Batch().Delete("k")),
                StatusIs(kFailedPrecondition, HasSubstr("root")));
    EXPECT_THAT(client->Revert(1, 1), StatusIs(kFailedPrecondition));
    EXPECT_THAT(client->Get("k"), Holds("v"));
  }
}

TEST_F(ServerTest, ANodeThatGoesBeforeItsServerIsUnavailable) {
  auto store = Must(Store::Open({.dir = temp_ / "store"}));
  const auto server = Must(Server::Start({.listen = "unix:" + socket_}, *store));
  const auto client = Must(Client::Connect({.address = server->address()}));
  Put(*client, "k", "v");
  store.reset();
  EXPECT_THAT(client->Get("k"), StatusIs(kUnavailable));
  EXPECT_THAT(ScanAll(*client), StatusIs(kUnavailable));
  EXPECT_THAT(client->Write(Batch().Delete("k")), StatusIs(kUnavailable));
  EXPECT_OK(Store::Open({.dir = temp_ / "store"}));
}

TEST_F(ServerTest, ShutdownEndsStreamsAndWaitsWithoutUsingUpItsGrace) {
  ReplicaHost& replica = deployment_.AddReplica();
  const auto client = deployment_.Connect(root_.address());
  Mirror mirror(*client);
  mirror.CatchUp(*root_);
  auto waiting = std::async(std::launch::async, [&] { return client->WaitFor(1, kPatience); });
  EXPECT_THAT(client->WaitFor(1, kBriefly), StatusIs(kDeadlineExceeded));

  root_.server().Shutdown(Hours(1));
  EXPECT_EQ(root_.stats().children, 0U);
  EXPECT_THAT(client->Get("k"), StatusIs(kUnavailable));
  EXPECT_THAT(client->Write(Batch().Put("k", "v")), StatusIs(kUnavailable));

  root_.Restart();
  Put(*root_, "k", "v");
  EXPECT_OK(waiting.get());
  EXPECT_THAT(client->Get("k"), Holds("v"));
  mirror.CatchUp(*root_);
  EXPECT_THAT(mirror.batches(), ElementsAre(1));
  deployment_.CatchUp(*replica);
}

TEST_F(ServerTest, ShutdownCutsAStalledScanWhichThenFails) {
  Fill(*root_, "k", 600, 32 * kKiB);
  Forwarder link(root_.port());
  const auto client = deployment_.Connect(link.address());
  link.FreezeAfter(3 * kMiB);
  auto scanning =
      std::async(std::launch::async, [&] { return ScanAll(*client, {.read = kPatiently}); });
  ASSERT_TRUE(Eventually([&] { return link.frozen(); }));
  root_.server().Shutdown(kBriefly);
  link.Cut();
  EXPECT_THAT(scanning.get(), StatusIs(kUnavailable));
}

TEST_F(ServerTest, AClientsCallsTimeOutOnAFrozenServer) {
  Forwarder link(root_.port());
  const auto client = Must(Client::Connect(
      {.address = link.address(), .security = deployment_.security(), .timeout = kBriefly}));
  ASSERT_OK(client->WaitUntilReady(kPatience));
  link.Freeze();
  constexpr ReadOptions kHurried = {.timeout = kBriefly};
  const std::pair<const char*, absl::Status> calls[] = {
      {"Get", client->Get("k", kHurried).status()},
      {"MultiGet", client->MultiGet({"k"}, kHurried).status()},
      {"Scan", ScanAll(*client, {.read = kHurried}).status()},
      {"GetSnapshot", client->GetSnapshot(kHurried).status()},
      {"Watch", Must(client->Watch())->Next(kBriefly).status()},
      {"GetAt", client->GetAt("k", 0).status()},
      {"Diff", client->Diff(0, 0, [](const Difference&) {})},
      {"Stats", client->Stats().status()},
      {"Write", client->Write(Batch().Put("k", "v")).status()},
  };
  for (const auto& [name, status] : calls) EXPECT_THAT(status, StatusIs(kDeadlineExceeded)) << name;
  EXPECT_EQ(client->TryGet("k"), std::nullopt);
}

TEST_F(ServerTest, EachOfAClientsWritesGetsItsOwnAnswer) {
  const auto client = deployment_.Connect(root_.address());
  const auto write = [&](int writer) {
    for (int i = 0; i < 50; ++i) {
      const std::string key = Key(std::to_string(writer), i);
      const absl::StatusOr<Index> index = client->Write(Batch().Put(key, "v"));
      ASSERT_OK(index);
      EXPECT_THAT(root_->Get(key), Holds("v", *index));
      // A refusal ends the stream that the writes share.
      if (i % 10 == 0) EXPECT_THAT(client->Write(Batch().RequireAbsent(key)), StatusIs(kAborted));
    }
  };
  std::vector<std::jthread> writers;
  writers.reserve(4);
  for (int writer = 0; writer < 4; ++writer) writers.emplace_back(write, writer);
}

}  // namespace
}  // namespace qs::test
