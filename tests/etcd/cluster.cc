#include "tests/etcd/cluster.h"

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

const char* Variable(const char* name) {
  return std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets one.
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
  if (pid_ <= 0) return;
  kill(pid_, SIGSTOP);
  siginfo_t ignored{};
  waitid(P_PID, pid_, &ignored, WSTOPPED | WEXITED | WNOWAIT);
}

void Process::Thaw() const {
  if (pid_ > 0) kill(pid_, SIGCONT);
}

bool Process::Wait() {
  int status = -1;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return status == 0;
}

EtcdCluster::EtcdCluster(int size, const std::vector<std::string>& flags, TlsOptions tls,
                         const std::vector<std::string>& aliases)
    : ports_(2 * size), options_{.tls = std::move(tls), .create_database = true} {
  options_.insecure = options_.tls.ca_file.empty();
  std::vector<std::string> peers;
  for (int i = 0; i < size; ++i) {
    options_.endpoints.push_back(ports_[2 * i].address());
    peers.push_back(absl::StrCat(i, "=http://", ports_[2 * i + 1].address()));
  }
  for (int i = 0; i < size; ++i) {
    const std::string name = std::to_string(i);
    const std::string scheme = options_.insecure ? "http://" : "https://";
    const std::string url = scheme + options_.endpoints[i];
    std::string urls = url;
    if (i == 0) {
      for (const std::string& alias : aliases) absl::StrAppend(&urls, ",", scheme, alias);
    }
    const std::string peer_url = "http://" + ports_[2 * i + 1].address();
    std::vector<std::string> command = {Variable("QS_TEST_ETCD"),
                                        "--name=" + name,
                                        "--data-dir=" + data_dir(i),
                                        "--listen-client-urls=" + urls,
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

internal::EtcdLog::State EtcdCluster::State() const {
  const auto etcd_log = Must(internal::EtcdLog::Open(options_));
  absl::StatusOr<internal::EtcdLog::State> state;
  if (Eventually([&] { return (state = etcd_log->Read()).ok(); })) return *state;
  throw std::runtime_error(state.status().ToString() + "\n" + members_[0].log());
}

void NeedsEtcd::SetUp() {
  if (Variable("QS_TEST_ETCD") != nullptr) return;
  ASSERT_EQ(Variable("CI"), nullptr) << "QS_TEST_ETCD must name an etcd binary";
  GTEST_SKIP() << "set QS_TEST_ETCD to an etcd binary, or run scripts/test.sh";
}

}  // namespace qs::test
