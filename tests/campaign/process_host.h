// Nodes in processes of their own, joined by gRPC on loopback.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "tests/campaign/fleet.h"

namespace qs::campaign {

// Runs this program again for each node of Topology(). The processes die with the thread that
// started them, so make and use the fleet on the main thread.
class ProcessFleet final : public Fleet {
 public:
  explicit ProcessFleet(History& history);
  ~ProcessFleet() override;

  std::vector<Fault> Faults() override;
  // Starts a process for the client.
  std::unique_ptr<AttachedClient> Attach() override;

 private:
  std::vector<pid_t> readers_;
};

// The first argument of such a process, and its main function, which gets the rest.
inline constexpr const char* kNodeCommand = "node";
int RunNodeProcess(const std::vector<std::string>& arguments);

}  // namespace qs::campaign
