// Who may connect, read and write. No test here listens or sends beyond loopback.
#include <algorithm>
#include <filesystem>

#include "tests/api/certificates.h"
#include "tests/api/common.h"

namespace qs::test {
namespace {

class SecurityTest : public ::testing::Test {
 protected:
  void Serve(const Security& security) {
    server_.reset();
    server_ = Must(Server::Start({.listen = port_.address(), .security = security}, *store_));
  }

  std::unique_ptr<Client> Connect(const Security& security) const {
    return Must(Client::Connect({.address = port_.address(), .security = security}));
  }

  // Each on a new connection.
  absl::Status TryRead(const Security& security) const {
    return Connect(security)->Get("k").status();
  }
  absl::Status TryWrite(const Security& security) const {
    return Connect(security)->Write(Batch().Put("k", "v")).status();
  }

  Security Tokens(const std::string& contents) {
    return {.token_file = WriteFile(temp_ / Key("tokens", ++files_), contents)};
  }

  // Options for a client that trusts `authority_`.
  Security Trusting(TlsOptions tls = {}) const {
    tls.ca_file = authority_.ca_file();
    return {.tls = tls};
  }

  TempDir temp_;
  int files_ = 0;
  const std::string token_ = GenerateToken();
  Authority authority_;
  const TlsOptions server_tls_ = authority_.Issue("server", "IP:127.0.0.1,DNS:qs.test");
  ReservedPort port_;
  std::unique_ptr<Store> store_ = Must(Store::Open({.dir = temp_ / "root"}));
  std::unique_ptr<Server> server_;
};

// AccessPolicy only judges the address; it opens no socket.
TEST_F(SecurityTest, TcpNeedsAuthenticationAndOffLoopbackTls) {
  const Security token = Tokens(token_);
  const Security tls_alone = {.tls = server_tls_};
  const Security token_and_tls = {.token_file = token.token_file, .tls = server_tls_};
  Security mutual_tls = tls_alone;
  mutual_tls.tls.client_ca_file = authority_.ca_file();
  const struct {
    const char* listen;
    bool tcp;
    bool local;
  } cases[] = {
      {"unix:qs.sock", false, true}, {"127.0.0.1:0", true, true},  {"127.8.9.10:0", true, true},
      {"localhost:0", true, true},   {"[::1]:0", true, true},      {"0.0.0.0:0", true, false},
      {"[::]:0", true, false},       {"192.0.2.1:0", true, false},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.listen);
    EXPECT_EQ(AccessPolicy::Open(c.listen, {}).ok(), !c.tcp);
    EXPECT_EQ(AccessPolicy::Open(c.listen, tls_alone).ok(), !c.tcp);
    EXPECT_EQ(AccessPolicy::Open(c.listen, token).ok(), c.local);
    EXPECT_OK(AccessPolicy::Open(c.listen, token_and_tls));
    EXPECT_OK(AccessPolicy::Open(c.listen, mutual_tls));
    EXPECT_OK(AccessPolicy::Open(c.listen, {.insecure = true}));
  }
}

TEST_F(SecurityTest, AServerRefusesToStartUnprotectedUnlessInsecure) {
  EXPECT_THAT(Server::Start({.listen = port_.address()}, *store_), FailsWith(HasSubstr("token")));
  Serve({.insecure = true});
  EXPECT_OK(TryWrite({}));
  // The port is taken, so even without the guard nothing would listen on every interface.
  const std::string everywhere = "0.0.0.0:" + std::to_string(port_.port());
  EXPECT_THAT(Server::Start({.listen = everywhere, .security = Tokens(token_)}, *store_),
              FailsWith(HasSubstr("TLS")));
}

TEST_F(SecurityTest, AClientNeverSendsATokenInClearOffLoopback) {
  // Not a loopback address by name, yet without the guard it would reach only this test's port.
  const std::string address = "0.0.0.0:" + std::to_string(port_.port());
  const Security token = Tokens(token_);
  const auto refused = FailsWith(HasSubstr("TLS"));
  EXPECT_THAT(Client::Connect({.address = address, .security = token}), refused);
  EXPECT_THAT(Backup({.address = address, .security = token}, temp_ / "backup"), refused);
  EXPECT_THAT(Replica::Open(
                  {.dir = temp_ / "r", .upstreams = {port_.address(), address}, .security = token}),
              refused);
  EXPECT_THAT(Proxy::Open({.dir = temp_ / "p",
                           .upstreams = {port_.address()},
                           .security = token,
                           .replicas = {address}}),
              refused);
}

TEST_F(SecurityTest, EveryCallNeedsAToken) {
  Put(*store_, "k", "secret");
  Serve(Tokens(token_ + " read,write"));
  Security insecure = Tokens(token_ + " read,write");
  insecure.insecure = true;
  for (const Security& wrong : {Security{}, Tokens(token_.substr(1)), Tokens(token_ + "0")}) {
    const auto client = Connect(wrong);
    const auto watcher = client->Watch();
    const std::pair<const char*, absl::Status> calls[] = {
        {"Get", client->Get("k").status()},
        {"MultiGet", client->MultiGet({"k"}).status()},
        {"Scan", ScanAll(*client).status()},
        {"GetSnapshot", client->GetSnapshot().status()},
        {"Watch", watcher.ok() ? (*watcher)->Next(kPatience).status() : watcher.status()},
        {"WaitFor", client->WaitFor(1, kPatience)},
        {"Stats", client->Stats().status()},
        {"GetAt", client->GetAt("k", 1).status()},
        {"History", client->History("k").status()},
        {"Diff", client->Diff(0, 1, [](const Difference&) {})},
        {"GetDigest", client->GetDigest().status()},
        {"Write", client->Write(Batch().Delete("k")).status()},
        {"Revert", client->Revert(1, 1).status()},
        {"Backup", Backup({.address = port_.address(), .security = wrong}, temp_ / "backup")},
    };
    for (const auto& [name, status] : calls)
      EXPECT_THAT(status, StatusIs(kUnauthenticated)) << name;
  }
  Serve(insecure);
  EXPECT_THAT(TryRead({}), StatusIs(kUnauthenticated)) << "insecure does not cancel a token file";
}

TEST_F(SecurityTest, AFollowersTokenCannotWrite) {
  const std::string writer = GenerateToken();
  Serve(Tokens(token_ + "\n" + writer + " write\n"));
  EXPECT_OK(TryWrite(Tokens(writer)));
  EXPECT_THAT(TryRead(Tokens(writer)), StatusIs(kPermissionDenied));
  EXPECT_THAT(TryWrite(Tokens(token_)), StatusIs(kPermissionDenied));
  EXPECT_THAT(TryWrite(Tokens(token_ + " write")), StatusIs(kPermissionDenied));
  EXPECT_THAT(Connect(Tokens(token_))->Revert(1, 1), StatusIs(kPermissionDenied));

  const auto proxy = Must(Proxy::Open(Valueless(
      {.dir = temp_ / "proxy", .upstreams = {port_.address()}, .security = Tokens(token_)})));
  ASSERT_OK(proxy->WaitFor(1, kPatience));
  EXPECT_THAT(proxy->Get("k"), Holds("v", 1));
}

TEST_F(SecurityTest, RightsAreGrantedByDatabase) {
  const auto policy = Must(AccessPolicy::Open(
      "127.0.0.1:0", Tokens(token_ + " read,write dns flags/eu\n" + GenerateToken() + "\n")));
  const std::string bearer = "Bearer " + token_;
  const struct {
    std::string header;
    const char* database;
    absl::StatusCode want;
  } cases[] = {
      {bearer, "dns", kOk},
      {bearer, "flags/eu", kOk},
      {bearer, "flags", kPermissionDenied},
      {bearer, "dns2", kPermissionDenied},
      {bearer, "default", kPermissionDenied},
      {token_, "dns", kUnauthenticated},
      {"Basic " + token_, "dns", kUnauthenticated},
      {"Bearer ", "dns", kUnauthenticated},
      {"", "dns", kUnauthenticated},
  };
  for (const auto& c : cases) {
    for (const Right right : {Right::kRead, Right::kWrite}) {
      EXPECT_THAT(policy->Check(c.header, {}, c.database, right),
                  StatusIs(c.want, Not(HasSubstr(token_))))
          << c.header << " on " << c.database;
    }
  }
}

TEST_F(SecurityTest, ATokenFileWorksAsPeopleSaveIt) {
  const std::string line = token_ + " read,write";
  const std::pair<const char*, std::string> cases[] = {
      {"no newline", line},
      {"newline", line + "\n"},
      {"Windows", line + "\r\n"},
      {"byte order mark", "\xef\xbb\xbf" + line + "\r\n"},
      {"comments and blank lines", "# followers\n\n" + line + "\n\n"},
      {"tabs and spaces", "  " + token_ + "\tread,write  \n"},
  };
  for (const auto& [name, contents] : cases) {
    SCOPED_TRACE(name);
    Serve(Tokens(contents));
    EXPECT_OK(TryWrite(Tokens(token_)));
    EXPECT_OK(TryWrite(Tokens(contents)));
  }
}

TEST_F(SecurityTest, AnUnusableFileIsNamedAndNeverQuoted) {
  const Security cases[] = {
      {.token_file = temp_ / "missing"}, {.token_file = temp_.path()}, Tokens(""),
      Tokens("# only a comment\n"),      Tokens(token_ + " admin\n"),  Tokens("read " + token_),
  };
  for (const Security& security : cases) {
    const auto named =
        FailsWith(::testing::AllOf(HasSubstr(security.token_file), Not(HasSubstr(token_))));
    EXPECT_THAT(Server::Start({.listen = port_.address(), .security = security}, *store_), named);
    EXPECT_THAT(Client::Connect({.address = port_.address(), .security = security}), named);
  }
}

TEST_F(SecurityTest, RightsWithoutTheirCommaAreNotTakenForADatabase) {
  for (const char* rights : {" read write", " write READ dns"}) {
    EXPECT_THAT(AccessPolicy::Open("127.0.0.1:0", Tokens(token_ + rights)),
                FailsWith(HasSubstr("read,write")));
  }
  for (const char* rights : {" read dns write", " read,write write"}) {
    EXPECT_OK(Must(AccessPolicy::Open("127.0.0.1:0", Tokens(token_ + rights)))
                  ->Check("Bearer " + token_, {}, "write", Right::kRead));
  }
}

// AccessPolicy only judges the address; it opens no socket.
TEST_F(SecurityTest, ATokenThatIsEasyToGuessWorksOnlyOnLoopback) {
  Security security = Tokens("abc");
  security.tls = server_tls_;
  EXPECT_OK(AccessPolicy::Open("127.0.0.1:0", security));
  EXPECT_THAT(TokenFileWarnings(security.token_file), ElementsAre(HasSubstr("guessed")));
  EXPECT_THAT(AccessPolicy::Open("0.0.0.0:0", security), FailsWith(HasSubstr("guessed")));

  WriteFile(security.token_file, GenerateToken());
  const auto policy = Must(AccessPolicy::Open("0.0.0.0:0", security));
  WriteFile(security.token_file, "abc\n" + token_);
  EXPECT_TRUE(
      Eventually([&] { return policy->Check("Bearer " + token_, {}, "a", Right::kRead).ok(); }));
  EXPECT_THAT(policy->Check("Bearer abc", {}, "a", Right::kRead), StatusIs(kUnauthenticated));
}

TEST_F(SecurityTest, TlsClientsGiveTheirDescriptorsBack) {
  const auto copies = [] {
    std::error_code gone;
    return std::ranges::count_if(
        std::filesystem::directory_iterator("/proc/self/fd"), [&](const auto& fd) {
          return std::filesystem::read_symlink(fd, gone).string().starts_with("/memfd:qs-tls");
        });
  };
  Security mutual = {.tls = server_tls_};
  mutual.tls.client_ca_file = authority_.ca_file();
  Serve(mutual);
  for (int i = 0; i < 5; ++i) EXPECT_OK(TryRead(Trusting(authority_.Issue("client"))));
  EXPECT_GT(copies(), 0);
  server_.reset();
  EXPECT_TRUE(Eventually([&] { return copies() == 0; }));
}

TEST_F(SecurityTest, TokensRotateWithoutARestart) {
  const std::string next = GenerateToken();
  const Security server = Tokens(token_);
  const Security follower = Tokens(token_);
  Serve(server);
  const auto replica = Must(
      Replica::Open({.dir = temp_ / "r", .upstreams = {port_.address()}, .security = follower}));
  const auto client = Connect(follower);
  ASSERT_OK(replica->WaitUntilReady(kPatience));

  // A revoked token ends the streams that it opened.
  WriteFile(server.token_file, next);
  EXPECT_TRUE(Eventually([&] { return absl::IsUnauthenticated(client->Get("k").status()); }));
  EXPECT_TRUE(Eventually([&] { return !StatsOf(*replica).upstream_error.empty(); }));
  Put(*store_, "k", "v");
  EXPECT_THAT(replica->WaitFor(1, kBriefly), StatusIs(kDeadlineExceeded));

  WriteFile(follower.token_file, next);
  EXPECT_OK(replica->WaitFor(1, kPatience));
  EXPECT_TRUE(Eventually([&] { return client->Get("k").ok(); }));
}

TEST_F(SecurityTest, AClientChecksTheServersCertificate) {
  const Security token = Tokens(token_);
  const auto read = [&](const TlsOptions& tls) {
    return TryRead({.token_file = token.token_file, .tls = tls});
  };
  const Authority stranger;
  const std::string ca = authority_.ca_file();
  Serve({.token_file = token.token_file, .tls = server_tls_});
  EXPECT_OK(read({.ca_file = ca}));
  EXPECT_OK(read({.ca_file = ca, .server_name = "qs.test"}));
  EXPECT_THAT(read({.ca_file = ca, .server_name = "other.test"}), StatusIs(kUnavailable));
  EXPECT_THAT(read({.ca_file = stranger.ca_file()}), StatusIs(kUnavailable));
  EXPECT_THAT(read({}), StatusIs(kUnavailable));
  EXPECT_THAT(TryRead(Trusting()), StatusIs(kUnauthenticated));

  const TlsOptions unacceptable[] = {{},
                                     authority_.Issue("server", "DNS:other.test"),
                                     authority_.Issue("server", "IP:127.0.0.1", /*expired=*/true)};
  for (const TlsOptions& tls : unacceptable) {
    Serve({.token_file = token.token_file, .tls = tls});
    EXPECT_THAT(read({.ca_file = ca}), StatusIs(kUnavailable)) << tls.cert_file;
  }
}

TEST_F(SecurityTest, WithMutualTlsAnySignedClientReadsAndNamedOnesWrite) {
  Security server = {.tls = server_tls_};
  server.tls.client_ca_file = authority_.ca_file();
  server.tls.writers = {"deployer", "ci.test"};
  Serve(server);
  Authority stranger;
  const struct {
    const char* name;
    TlsOptions tls;
    absl::StatusCode read;
    absl::StatusCode write;
  } cases[] = {
      {"common name", authority_.Issue("deployer"), kOk, kOk},
      {"alternative name", authority_.Issue("x", "DNS:a.test,DNS:ci.test"), kOk, kOk},
      {"another name", authority_.Issue("deployer2"), kOk, kPermissionDenied},
      {"expired", authority_.Issue("deployer", "", /*expired=*/true), kUnavailable, kUnavailable},
      {"another authority", stranger.Issue("deployer"), kUnavailable, kUnavailable},
      {"no certificate", {}, kUnavailable, kUnavailable},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    EXPECT_THAT(TryRead(Trusting(c.tls)), StatusIs(c.read));
    EXPECT_THAT(TryWrite(Trusting(c.tls)), StatusIs(c.write));
  }

  const auto proxy = Must(Proxy::Open(Valueless({.dir = temp_ / "proxy",
                                                 .upstreams = {port_.address()},
                                                 .security = Trusting(authority_.Issue("edge"))})));
  ASSERT_OK(proxy->WaitUntilReady(kPatience));
  EXPECT_THAT(proxy->Get("k"), Holds("v"));
}

TEST_F(SecurityTest, UnusableCertificateFilesAreRefusedAtStart) {
  const std::string missing = temp_ / "missing.pem";
  const std::string junk = WriteFile(temp_ / "junk.pem", "not PEM");
  const std::string& cert = server_tls_.cert_file;
  const std::string& key = server_tls_.key_file;
  const std::string other_key = authority_.Issue("other").key_file;
  const std::pair<std::string, TlsOptions> cases[] = {
      {"its key", {.cert_file = cert}},
      {"its own certificate", {.client_ca_file = authority_.ca_file()}},
      {missing, {.cert_file = missing, .key_file = key}},
      {junk, {.cert_file = cert, .key_file = junk}},
      {other_key, {.cert_file = cert, .key_file = other_key}},
      {junk, {.cert_file = cert, .key_file = key, .client_ca_file = junk}},
  };
  for (const auto& [cause, tls] : cases) {
    const Security security = {.token_file = Tokens(token_).token_file, .tls = tls};
    EXPECT_THAT(Server::Start({.listen = port_.address(), .security = security}, *store_),
                FailsWith(HasSubstr(cause)));
  }
  for (const std::string& ca : {missing, junk}) {
    EXPECT_THAT(Client::Connect({.address = port_.address(), .security = {.tls = {.ca_file = ca}}}),
                FailsWith(HasSubstr(ca)));
  }
}

TEST_F(SecurityTest, NewConnectionsPickUpARenewedCertificate) {
  Authority next;
  const Security client = {.token_file = Tokens(token_).token_file,
                           .tls = {.ca_file = next.ca_file()}};
  Serve({.token_file = client.token_file, .tls = server_tls_});
  const auto waiting = Connect(client);
  EXPECT_THAT(waiting->Get("k"), StatusIs(kUnavailable));
  const TlsOptions renewed = next.Issue("server", "IP:127.0.0.1");
  WriteFile(server_tls_.key_file, ReadFile(renewed.key_file));
  WriteFile(server_tls_.cert_file, ReadFile(renewed.cert_file));
  EXPECT_OK(waiting->WaitUntilReady(kPatience));
}

TEST_F(SecurityTest, NothingIsPrintedAndNoTokenIsLoggedOrStored) {
  const std::string wrong = GenerateToken();
  std::mutex mutex;
  std::string logged;
  const Logger log = [&](LogLevel, std::string_view line) {
    const std::lock_guard lock(mutex);
    logged += line;
  };
  std::string errors;
  ::testing::internal::CaptureStdout();
  ::testing::internal::CaptureStderr();
  {
    const Security security = {.token_file = Tokens(token_).token_file, .tls = server_tls_};
    const ServerOptions options = {.listen = port_.address(), .security = security, .log = log};
    const auto server = Server::Start(options, *store_);
    errors += Server::Start(options, *store_).status().ToString();
    errors += TryRead(Tokens(token_)).ToString();
    for (const std::string& token : {token_, wrong}) {
      Security follower = Trusting();
      follower.token_file = Tokens(token).token_file;
      errors += TryWrite(follower).ToString();
      const auto replica = Replica::Open({.dir = temp_ / Key("data/", files_),
                                          .upstreams = {port_.address()},
                                          .security = follower,
                                          .node = {.log = log}});
      if (replica.ok()) errors += (*replica)->WaitFor(1, Milliseconds(300)).ToString();
    }
  }
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
  EXPECT_EQ(::testing::internal::GetCapturedStdout(), "");
  EXPECT_THAT(logged, HasSubstr(port_.address()));
  EXPECT_THAT(errors, HasSubstr("token"));
  std::string everything = logged + errors;
  for (const std::string& file : ListFiles(temp_ / "data")) {
    everything += ReadFile(temp_ / ("data/" + file));
  }
  EXPECT_EQ(everything.find(token_), std::string::npos);
  EXPECT_EQ(everything.find(wrong), std::string::npos);
}

}  // namespace
}  // namespace qs::test
