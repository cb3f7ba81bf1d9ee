#include "tests/etcd/servers.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/data.h"

namespace qs::test {
namespace {

constexpr std::string_view kRootCommand = "root";

const char* Variable(const char* name) {
  return std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets one.
}

// Arguments: directory, address, token file, etcd's endpoints.
[[noreturn]] void ServeRoot(const std::vector<std::string>& arguments) {
  const Security security{.token_file = arguments[2]};
  const auto root =
      Must(Store::Open({.dir = arguments[0],
                        .etcd = {.endpoints = {arguments.begin() + 3, arguments.end()},
                                 .insecure = true,
                                 .peer_security = security,
                                 // So that trimming meets the faults too.
                                 .max_log_bytes = uint64_t{1} << 20}}));
  const auto server = Must(Server::Start({.listen = arguments[1], .security = security}, *root));
  while (true) pause();
}

}  // namespace

void Process::Start() {
  std::vector<char*> argv;
  argv.reserve(command_.size() + 1);
  for (const std::string& word : command_) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  const int log = open(log_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  pid_ = fork();
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    execvp(argv[0], argv.data());
    _exit(127);
  }
  close(log);
  if (pid_ < 0) throw std::runtime_error("cannot start " + command_[0]);
}

void Process::Kill() {
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  Wait();
}

void Process::Freeze() const {
  if (pid_ > 0) kill(pid_, SIGSTOP);
}

void Process::Thaw() const {
  if (pid_ > 0) kill(pid_, SIGCONT);
}

bool Process::Wait() {
  int status = -1;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return status == 0;
}

EtcdCluster::EtcdCluster(int size, const std::vector<std::string>& flags, TlsOptions tls)
    : ports_(2 * size), options_{.tls = std::move(tls)} {
  options_.insecure = options_.tls.ca_file.empty();
  std::vector<std::string> peers;
  for (int i = 0; i < size; ++i) {
    options_.endpoints.push_back(ports_[2 * i].address());
    peers.push_back(absl::StrCat(i, "=http://", ports_[2 * i + 1].address()));
  }
  for (int i = 0; i < size; ++i) {
    const std::string name = std::to_string(i);
    const std::string url = (options_.insecure ? "http://" : "https://") + options_.endpoints[i];
    const std::string peer_url = "http://" + ports_[2 * i + 1].address();
    std::vector<std::string> command = {Variable("QS_TEST_ETCD"),
                                        "--name=" + name,
                                        "--data-dir=" + dir_ / name,
                                        "--listen-client-urls=" + url,
                                        "--advertise-client-urls=" + url,
                                        "--listen-peer-urls=" + peer_url,
                                        "--initial-advertise-peer-urls=" + peer_url,
                                        "--initial-cluster=" + absl::StrJoin(peers, ",")};
    if (size == 1) {
      command.insert(command.end(), {"--heartbeat-interval=20", "--election-timeout=100"});
    }
    if (!options_.insecure) {
      command.insert(
          command.end(),
          {"--cert-file=" + options_.tls.cert_file, "--key-file=" + options_.tls.key_file,
           "--trusted-ca-file=" + options_.tls.ca_file, "--client-cert-auth"});
    }
    command.insert(command.end(), flags.begin(), flags.end());
    members_.emplace_back(command, dir_ / (name + ".log")).Start();
  }
  State();
}

size_t EtcdCluster::Leader() const {
  constexpr std::string_view kElected = "became leader at term ";
  std::pair<int, size_t> newest;
  for (size_t i = 0; i < members_.size(); ++i) {
    const std::string log = members_[i].log();
    if (const size_t at = log.rfind(kElected); at != std::string::npos) {
      newest = std::max(newest, {std::stoi(log.substr(at + kElected.size())), i});
    }
  }
  if (newest.first == 0) throw std::runtime_error("no member's log names a leader");
  return newest.second;
}

internal::Ledger::State EtcdCluster::State() const {
  const auto ledger = Must(internal::Ledger::Open(options_));
  absl::StatusOr<internal::Ledger::State> state;
  if (Eventually([&] { return (state = ledger->Read()).ok(); })) return *state;
  throw std::runtime_error(state.status().ToString() + "\n" + members_[0].log());
}

void EtcdTest::SetUp() {
  if (Variable("QS_TEST_ETCD") != nullptr) return;
  ASSERT_EQ(Variable("CI"), nullptr) << "QS_TEST_ETCD must name an etcd binary";
  GTEST_SKIP() << "set QS_TEST_ETCD to an etcd binary, or run scripts/test.sh";
}

RootHost& EtcdTest::LaunchRoot(EtcdOptions etcd, std::string dir) {
  etcd.peer_security = security_;
  RootHost& root = roots_.emplace_back(
      StoreOptions{.dir = dir.empty() ? NewPath() : std::move(dir), .etcd = std::move(etcd)},
      security_);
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
