// A real Consul server on loopback, which is one datacenter.
#pragma once

#include <sys/types.h>

#include <string>

#include "qs/discovery.h"
#include "tests/support/files.h"
#include "tests/support/network.h"

namespace qs::test {

class ConsulAgent {
 public:
  // The program that $QS_TEST_CONSUL names; null if it names none.
  static const char* Program();

  // Joins the WAN gossip of `peer`, if one is given. Does not wait for the agent.
  explicit ConsulAgent(const std::string& datacenter, const ConsulAgent* peer = nullptr);
  ~ConsulAgent() { Kill(); }

  void Kill();

  // For HTTP and DNS.
  DiscoveryOptions discovery() const;

 private:
  TempDir dir_;
  ReservedPort http_, dns_, server_, lan_, wan_;
  pid_t pid_ = 0;
};

}  // namespace qs::test
