// Roots on real etcd members, in this process or in their own.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "tests/etcd/cluster.h"
#include "tests/support/deployment.h"

namespace qs::test {

// A self-signed certificate for `names` and the user "etcd", which is its own authority.
TlsOptions Certificate(const std::string& path, const std::string& names = "IP:127.0.0.1");

// Waits until the root gives `error` as the reason why it is not in step with etcd.
bool Reports(const RootHost& root, const std::string& error);

class EtcdTest : public NeedsEtcd {
 protected:
  // In this process. AddRoot waits until it is in step with etcd.
  RootHost& LaunchRoot(EtcdOptions etcd, std::string dir = "");
  RootHost& LaunchRootWith(StoreOptions options);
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
