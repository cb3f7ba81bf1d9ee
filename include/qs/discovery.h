// Finding peers. Wherever an option takes addresses, each may be:
//
//   host:port         one node; a DNS name with several records stands for all of them
//   unix:PATH         one node on this machine
//   srv://NAME        the targets of a DNS SRV name
//   consul://SERVICE  a service's passing instances, in this site and the nearest others
//   resolver://NAME   whatever DiscoveryOptions::resolver returns
//
// Names are looked up in the background and again periodically. The last good answer outlasts a
// failed or empty one and, except in a Client, a restart.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace qs {

struct Endpoint {
  std::string address;  // "host:port" or "unix:PATH".
  // In another site, or of a later SRV priority: used only while no local endpoint will do.
  bool remote = false;
  // The name to expect in its TLS certificate, unless TlsOptions::server_name gives one.
  std::string tls_name = {};

  bool operator==(const Endpoint&) const = default;
};

struct ConsulOptions {
  std::string url = "http://127.0.0.1:8500";  // The agent's HTTP API.
  std::string token_file = {};                // An ACL token. It needs https off loopback.
  std::string ca_file = {};                   // For https; the default is the system's.
};

struct DiscoveryOptions {
  absl::Duration refresh = absl::Seconds(5);
  // "IP:port". The default is the system's.
  std::string dns_server = {};
  ConsulOptions consul = {};
  // How many of Consul's datacenters to take instances from, nearest first. If there are more, also
  // list the root by a name of its own, or a region may find only itself.
  int max_sites = 8;
  // Called on one of the library's threads. Closing a node waits for it.
  std::function<absl::StatusOr<std::vector<Endpoint>>(std::string_view name)> resolver = {};
};

// Keeps an instance registered with a Consul agent, and deregisters it when destroyed. Its health
// check fails within seconds if the process dies.
// It needs the CMake target qs::qs, as consul:// addresses do.
class ConsulRegistration {
 public:
  // `address` is the "host:port" that peers should use. `healthy` is asked every second, on one of
  // the library's threads. Never waits for the agent, and outlasts the agent's restarts.
  // With a `wan_address`, peers in other datacenters use that one.
  static absl::StatusOr<std::unique_ptr<ConsulRegistration>> Start(
      const ConsulOptions& consul, const std::string& service, const std::string& address,
      std::function<bool()> healthy, const std::string& wan_address = "");
  virtual ~ConsulRegistration() = default;

  // How the last exchange with the agent went.
  virtual absl::Status status() const = 0;
};

}  // namespace qs
