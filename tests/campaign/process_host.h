// Nodes in processes of their own, joined by gRPC on loopback.
#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tests/campaign/fleet.h"
#include "tests/support/network.h"

namespace qs::campaign {

// The process dies with the thread that started it, so make and use the host on the main thread.
class ProcessHost final : public Host {
 public:
  // Gives the path of a program and its arguments, before each start. The program must serve the
  // node at address(), and exit with 0 on SIGTERM.
  using Command = std::function<std::vector<std::string>(const ProcessHost&)>;

  // The workload's client connects with `security`.
  ProcessHost(NodeSpec spec, std::string dir, History& history, Security security, Command command);
  ~ProcessHost() override;

  // Does not wait, so the next fault may strike during recovery.
  void Start() override;
  void Stop() override;
  void Kill() override;
  void Forget() override;

  const std::string& address() const { return port_.address(); }

  // SIGKILL and SIGSTOP, for a fleet whose hosts are all of this class.
  static std::vector<Fault> Signals();

 private:
  void Signal(int signal) const;
  void Freeze() const;
  int End(int signal);
  void Expect(int status, int expected) const;

  const Security security_;
  const Command command_;
  test::ReservedPort port_;
  pid_t pid_ = 0;
  bool connected_ = false;
};

// Runs this program again for each node of Topology(). Make and use it on the main thread.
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
