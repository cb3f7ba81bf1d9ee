#include "tests/etcd/servers.h"

#include <unistd.h>

#include <stdexcept>

#include "tests/support/data.h"

namespace qs::test {
namespace {

constexpr std::string_view kRootCommand = "root";

// Arguments: directory, address, token file, etcd's endpoints.
[[noreturn]] void ServeRoot(const std::vector<std::string>& arguments) {
  const Security security{.token_file = arguments[2]};
  const auto root =
      Must(Store::Open({.dir = arguments[0],
                        .etcd = {.endpoints = {arguments.begin() + 3, arguments.end()},
                                 .insecure = true,
                                 .peer_security = security,
                                 // So that trimming meets the faults too.
                                 .max_log_bytes = uint64_t{1} << 20,
                                 .create_database = true}}));
  const auto server = Must(Server::Start({.listen = arguments[1], .security = security}, *root));
  while (true) pause();
}

}  // namespace

bool Reports(const RootHost& root, const std::string& error) {
  return Eventually([&] { return root.stats().upstream_error.find(error) != std::string::npos; });
}

TlsOptions Certificate(const std::string& path, const std::string& names) {
  const TlsOptions tls{.cert_file = path, .key_file = path + ".key", .ca_file = path};
  Process openssl({"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                   "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=etcd", "-addext",
                   "subjectAltName=" + names, "-out", tls.cert_file, "-keyout", tls.key_file},
                  path + ".log");
  openssl.Start();
  EXPECT_TRUE(openssl.Wait()) << openssl.log();
  return tls;
}

RootHost& EtcdTest::LaunchRoot(EtcdOptions etcd, std::string dir) {
  return LaunchRootWith({.dir = std::move(dir), .etcd = std::move(etcd)});
}

RootHost& EtcdTest::LaunchRootWith(StoreOptions options) {
  if (options.dir.empty()) options.dir = NewPath();
  options.etcd.peer_security = security_;
  RootHost& root = roots_.emplace_back(std::move(options), security_);
  root.Start();
  return root;
}

RootHost& EtcdTest::AddRoot(const EtcdOptions& etcd, const std::string& dir) {
  RootHost& root = LaunchRoot(etcd, dir);
  if (!etcd.endpoints.empty() && !Eventually([&] { return !root.stats().upstream.empty(); })) {
    throw std::runtime_error(root.stats().upstream_error);
  }
  return root;
}

ReplicaHost& EtcdTest::AddReplica(std::vector<std::string> upstreams) {
  ReplicaHost& replica =
      replicas_.emplace_back(ReplicaOptions{NewPath(), std::move(upstreams), security_}, security_);
  replica.Start();
  Must(replica->WaitUntilReady(kPatience));
  return replica;
}

Process& EtcdTest::NewRootProcess(const EtcdCluster& etcd, const std::string& listen) {
  std::vector<std::string> command = {"/proc/self/exe", std::string(kRootCommand), NewPath(),
                                      listen, security_.token_file};
  // Each root starts with another member.
  const std::vector<std::string>& endpoints = etcd.options().endpoints;
  for (size_t i = 0; i < endpoints.size(); ++i) {
    command.push_back(endpoints[(processes_.size() + i) % endpoints.size()]);
  }
  return processes_.emplace_back(command, NewPath());
}

std::unique_ptr<Client> EtcdTest::Connect(std::vector<std::string> addresses,
                                          absl::Duration timeout) const {
  return Must(Client::Connect(
      {.security = security_, .timeout = timeout, .addresses = std::move(addresses)}));
}

}  // namespace qs::test

int main(int argc, char** argv) {
  if (argc > 1 && argv[1] == qs::test::kRootCommand) qs::test::ServeRoot({argv + 2, argv + argc});
  ::testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
