// Finds one service in Consul's datacenters, at little cost to Consul's servers.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/ext/consul/consul.h"

namespace qs::internal {

// Every request is answered from the agent's cache. The agent keeps that current by one blocking
// query for each name and datacenter, so its servers hear nothing while nothing changes.
//
// Thread-safe. All the lists of a process that name a service share one search.
class ConsulSearch {
 public:
  // `key` tells apart whatever could change the answer.
  static std::shared_ptr<ConsulSearch> Shared(const std::string& key);

  // A singleflight: returns an answer that another caller has just got, if there is one that this
  // caller has not had. `seen` holds the number of the last answer that it has had.
  absl::StatusOr<std::vector<Endpoint>> LookUp(Consul& consul, const std::string& service,
                                               int max_sites, uint64_t& seen,
                                               const CancellationToken& cancellation);

 private:
  struct Site {
    std::vector<Endpoint> endpoints = {};
    bool live = false;      // Its Consul answers.
    uint64_t asked_in = 0;  // The number of a round; 0 for never.
  };

  absl::StatusOr<std::vector<Endpoint>> Search(Consul& consul, const std::string& service,
                                               int max_sites,
                                               const CancellationToken& cancellation);
  absl::StatusOr<std::vector<std::string>> ListSites(Consul& consul,
                                                     const CancellationToken& cancellation);
  bool IsDue(const Site& site, size_t rank, size_t sites) const;

  // Only the caller that has set `searching_` touches these.
  std::map<std::string, Site> sites_;
  Deadline changed_at_ = Deadline::Now();  // When the set of datacenters last changed.
  uint64_t round_ = 0;
  uint64_t ask_all_since_ = 1;  // A site that has not been asked since this round is due.

  Mutex mu_;
  CondVar answered_;
  bool searching_ ABSL_GUARDED_BY(mu_) = false;
  absl::StatusOr<std::vector<Endpoint>> answer_ ABSL_GUARDED_BY(mu_);
  uint64_t answers_ ABSL_GUARDED_BY(mu_) = 0;
  Deadline answer_lapses_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
};

}  // namespace qs::internal
