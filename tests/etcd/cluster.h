// Real etcd members, each a process of its own on loopback.
#pragma once

#include <sys/types.h>

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "lib/ext/etcd/etcd_log.h"
#include "tests/support/files.h"
#include "tests/support/network.h"
#include "tests/support/status.h"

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
  // Returns once every thread has stopped.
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
  // The first also serves clients at the addresses in `aliases`.
  explicit EtcdCluster(int size, const std::vector<std::string>& flags = {}, TlsOptions tls = {},
                       const std::vector<std::string>& aliases = {});

  Process& member(size_t i) { return members_[i]; }
  std::string data_dir(size_t i) const { return dir_ / std::to_string(i); }
  uint16_t port(size_t i) const { return ports_[2 * i].port(); }
  // Of the members that ever led, the one with the highest term.
  size_t Leader() const;

  const EtcdOptions& options() const { return options_; }
  // What the roots have put there. Waits for a quorum.
  internal::EtcdLog::State State() const;

 private:
  TempDir dir_;
  std::deque<ReservedPort> ports_;
  std::deque<Process> members_;
  EtcdOptions options_;
};

// Skips the test if there is no etcd to run, or fails it in CI.
class NeedsEtcd : public ::testing::Test {
 protected:
  void SetUp() override;
};

}  // namespace qs::test
