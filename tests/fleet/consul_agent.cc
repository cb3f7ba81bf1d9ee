#include "tests/fleet/consul_agent.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "absl/strings/substitute.h"

namespace qs::test {

const char* ConsulAgent::Program() {
  const char* path = std::getenv("QS_TEST_CONSUL");  // NOLINT(concurrency-mt-unsafe)
  return path != nullptr && *path != '\0' ? path : nullptr;
}

ConsulAgent::ConsulAgent(const std::string& datacenter, const ConsulAgent* peer) {
  // With the gossip timing of -dev, a server that is starved for 100 ms is taken for dead.
  const std::string config =
      WriteFile(dir_ / "consul.json",
                absl::Substitute(
                    R"({"datacenter": "$0", "node_name": "server-$0", "log_level": "err",
              "bind_addr": "127.0.0.1", "client_addr": "127.0.0.1", "disable_update_check": true,
              "connect": {"enabled": false}, "retry_interval_wan": "200ms", "retry_join_wan": [$1],
              "gossip_wan": {"probe_interval": "5s", "probe_timeout": "3s"},
              "ports": {"http": $2, "dns": $3, "server": $4, "serf_lan": $5, "serf_wan": $6,
                        "grpc": -1}})",
                    datacenter, peer != nullptr ? '"' + peer->wan_.address() + '"' : "",
                    http_.port(), dns_.port(), server_.port(), lan_.port(), wan_.port()));
  const char* program = Program();
  pid_ = fork();
  if (pid_ < 0) throw std::runtime_error("cannot start Consul");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  execl(program, program, "agent", "-dev", "-config-file", config.c_str(), nullptr);
  _exit(127);
}

void ConsulAgent::Kill() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  waitpid(std::exchange(pid_, 0), nullptr, 0);
}

DiscoveryOptions ConsulAgent::discovery() const {
  return {.refresh = absl::Milliseconds(500),
          .dns_server = dns_.address(),
          .consul = {.url = "http://" + http_.address()}};
}

}  // namespace qs::test
