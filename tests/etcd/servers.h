// Real etcd members and roots, each a process of its own on loopback.
#pragma once

#include <sys/types.h>

#include <deque>
#include <string>
#include <vector>

#include "lib/etcd/ledger.h"
#include "tests/support/deployment.h"

namespace qs::test {

// A child that dies with the thread that started it. Its output goes to `log`.
class Process {
 public:
  Process(std::vector<std::string> command, std::string log)
      : command_(std::move(command)), log_(std::move(log)) {}
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { Kill(); }

  void Start();
  void Kill();
  void Freeze() const;
  void Thaw() const;
  // Returns whether it ended with status 0.
  bool Wait();
  std::string log() const { return ReadFile(log_); }

 private:
  const std::vector<std::string> command_;
  const std::string log_;
  pid_t pid_ = 0;
};

class EtcdCluster {
 public:
  // Several members keep etcd's default election timeout. With `tls`, they demand a certificate.
  explicit EtcdCluster(int size, const std::vector<std::string>& flags = {}, TlsOptions tls = {});

  Process& member(size_t i) { return members_[i]; }
  uint16_t port(size_t i) const { return ports_[2 * i].port(); }
  // Of the members that ever led, the one with the highest term.
  size_t Leader() const;

  const EtcdOptions& options() const { return options_; }
  // What the roots have put there. Waits for a quorum.
  internal::Ledger::State State() const;

 private:
  TempDir dir_;
  std::deque<ReservedPort> ports_;
  std::deque<Process> members_;
  EtcdOptions options_;
};

// Skips the test if there is no etcd to run, or fails it in CI.
class EtcdTest : public ::testing::Test {
 protected:
  void SetUp() override;

  // In this process. AddRoot waits until it is in step with etcd.
  RootHost& LaunchRoot(EtcdOptions etcd, std::string dir = "");
  RootHost& AddRoot(const EtcdOptions& etcd, const std::string& dir = "");
  ReplicaHost& AddReplica(std::vector<std::string> upstreams);
  // A root's own process, not yet started.
  Process& NewRootProcess(const EtcdCluster& etcd, const std::string& listen);
  std::unique_ptr<Client> Connect(std::vector<std::string> addresses,
                                  absl::Duration timeout = absl::Seconds(30)) const;

  std::string NewPath() { return dir_ / std::to_string(++paths_); }
  const Security& security() const { return security_; }

 private:
  TempDir dir_;
  const Security security_{.token_file = WriteTokenFile(dir_ / "token")};
  int paths_ = 0;
  std::deque<Process> processes_;
  std::deque<RootHost> roots_;
  std::deque<ReplicaHost> replicas_;
};

}  // namespace qs::test
