// A Consul agent's HTTP API. Consul does the gossip; qs only asks.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lib/ext/http/http_client.h"
#include "qs/discovery.h"

namespace qs::internal {

class ConsulSearch;
class TokenFile;

// Send is thread-safe. LookUp is for one call at a time.
class Consul {
 public:
  // Checks the options and does not wait for the network.
  static absl::StatusOr<std::unique_ptr<Consul>> Open(const ConsulOptions& options);
  ~Consul();

  // The passing instances in this datacenter and the nearest others that have any.
  absl::StatusOr<std::vector<Endpoint>> LookUp(const std::string& service, int max_sites,
                                               const CancellationToken& cancellation);
  // Returns the reply if it reports success.
  absl::StatusOr<HttpReply> Send(HttpCall call, const CancellationToken& cancellation);

 private:
  Consul(const ConsulOptions& options, std::unique_ptr<TokenFile> token);

  const std::string url_;
  const std::string identity_;  // Equal for two that get the same answers.
  const std::unique_ptr<TokenFile> token_;
  HttpClient http_;
  // Each search, and the number of the last answer that it gave to this object.
  std::map<std::string, std::pair<std::shared_ptr<ConsulSearch>, uint64_t>> searches_;
};

}  // namespace qs::internal
