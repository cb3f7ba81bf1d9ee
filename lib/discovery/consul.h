// A Consul agent's HTTP API. Consul does the gossip; qs only asks.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lib/base/http_client.h"
#include "qs/discovery.h"

namespace qs::internal {

class TokenFile;

absl::Status ValidateServiceName(const std::string& name);

// Send is thread-safe. LookUp is for one service, one call at a time.
class Consul {
 public:
  // Checks the options and does not wait for the network.
  static absl::StatusOr<std::unique_ptr<Consul>> Open(const ConsulOptions& options);
  ~Consul();

  // The passing instances in this datacenter and the nearest others that have any.
  absl::StatusOr<std::vector<Endpoint>> LookUp(const std::string& service, int max_sites,
                                               const Halt& halt);
  // Returns the reply's body if it reports success.
  absl::StatusOr<std::string> Send(HttpCall call, const Halt& halt);

 private:
  Consul(const ConsulOptions& options, std::unique_ptr<TokenFile> token);

  const std::string url_;
  const std::unique_ptr<TokenFile> token_;
  HttpClient http_;
  std::map<std::string, std::vector<Endpoint>> last_found_;  // By datacenter.
};

}  // namespace qs::internal
