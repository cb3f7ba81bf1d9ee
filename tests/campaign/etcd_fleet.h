// Several roots in this process, on real etcd members, with followers below them.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "tests/campaign/local_host.h"
#include "tests/etcd/cluster.h"

namespace qs::campaign {

// The members die with the thread that started them, so make and use the fleet on the main thread.
class EtcdFleet final : public LocalFleet {
 public:
  explicit EtcdFleet(History& history);

  // Those of a LocalFleet but for a promote, and those of etcd and of the links to it.
  std::vector<Fault> Faults() override;

 private:
  // Null if one of them is down already.
  Fault::Heal Strike(const std::vector<size_t>& members, bool kill);
  Fault::Heal WipeRoot(Host& host);

  test::EtcdCluster etcd_;
  std::set<size_t> down_;  // Members that are dead or frozen.
};

}  // namespace qs::campaign
