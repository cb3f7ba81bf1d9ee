#include "lib/ext/consul/consul_search.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "lib/ext/http/json.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// Of the datacenters in which nothing was found, so many are asked in one round.
constexpr size_t kEmptySitesPerRound = 8;
constexpr absl::Duration kOldestSiteList = absl::Minutes(10);
constexpr absl::Duration kAnswerSharedFor = absl::Seconds(1);

struct JsonList {
  Json json;
  bool current = true;
};

absl::StatusOr<JsonList> GetList(Consul& consul, HttpCall call,
                                 const CancellationToken& cancellation) {
  QS_ASSIGN_OR_RETURN(const HttpReply reply, consul.Send(std::move(call), cancellation));
  // Of a cached health query, this is the time since the agent lost touch with the servers.
  int64_t age_seconds = 0;
  JsonList list{ParseJson(reply.body),
                !absl::SimpleAtoi(reply.Header("age"), &age_seconds) || age_seconds == 0};
  if (list.json.has_list_value()) return list;
  return absl::UnavailableError("Consul's answer is not a JSON list");
}

bool Passes(const Json& instance) {
  return std::ranges::all_of(
      Member(instance, "Checks").list_value().values(),
      [](const Json& check) { return Member(check, "Status").string_value() == "passing"; });
}

Endpoint ToEndpoint(const Json& instance, bool remote) {
  const Json& service = Member(instance, "Service");
  const Json& node = Member(instance, "Node");
  std::string host = Member(service, "Address").string_value();
  double port = Member(service, "Port").number_value();
  // With translate_wan_addrs, Consul gives a remote node's WAN address but not its services'.
  if (host.empty() ||
      (remote && host == Member(Member(node, "TaggedAddresses"), "lan").string_value())) {
    host = Member(node, "Address").string_value();
  }
  const Json& wan = Member(Member(service, "TaggedAddresses"), "wan");
  if (remote && !Member(wan, "Address").string_value().empty()) {
    host = Member(wan, "Address").string_value();
    if (Member(wan, "Port").number_value() != 0) port = Member(wan, "Port").number_value();
  }
  if (host.find(':') != std::string::npos) host = "[" + host + "]";
  return {fmt::format("{}:{}", host, port), remote};
}

}  // namespace

std::shared_ptr<ConsulSearch> ConsulSearch::Shared(const std::string& key) {
  struct Registry {
    Mutex mu;
    std::map<std::string, std::weak_ptr<ConsulSearch>> searches ABSL_GUARDED_BY(mu);
  };
  static auto* const registry = new Registry;  // Never destroyed, since nodes may outlive statics.
  MutexLock lock(registry->mu);
  std::erase_if(registry->searches, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<ConsulSearch> search = registry->searches[key].lock();
  if (search == nullptr) registry->searches[key] = search = std::make_shared<ConsulSearch>();
  return search;
}

absl::StatusOr<std::vector<Endpoint>> ConsulSearch::LookUp(Consul& consul,
                                                           const std::string& service,
                                                           int max_sites, uint64_t& seen,
                                                           const CancellationToken& cancellation) {
  {
    MutexLock lock(mu_);
    while (searching_) {
      if (cancellation.reached()) return ClosedError();
      answered_.Wait(mu_, Deadline::After(absl::Milliseconds(25)));
    }
    if (std::exchange(seen, answers_) != answers_ && !answer_lapses_.passed()) return answer_;
    searching_ = true;
  }
  absl::StatusOr<std::vector<Endpoint>> answer = Search(consul, service, max_sites, cancellation);
  MutexLock lock(mu_);
  searching_ = false;
  if (!cancellation.reached()) {
    answer_ = answer;
    seen = ++answers_;
    answer_lapses_ = Deadline::After(kAnswerSharedFor);
  }
  answered_.NotifyAll();
  return answer;
}

// Nearest first, by the round trips that WAN gossip has measured, so the local one comes first.
absl::StatusOr<std::vector<std::string>> ConsulSearch::ListSites(
    Consul& consul, const CancellationToken& cancellation) {
  // No blocking query watches this list, so the longer it has stood, the older a copy will do.
  const absl::Duration max_age =
      std::clamp(changed_at_.elapsed() / 4, absl::Seconds(1), kOldestSiteList);
  const std::string freshness = fmt::format("Cache-Control: max-age={}, stale-if-error=259200",
                                            absl::ToInt64Seconds(max_age));
  QS_ASSIGN_OR_RETURN(
      const JsonList list,
      GetList(consul, {.url = "/v1/catalog/datacenters?cached", .headers = {freshness}},
              cancellation));
  std::vector<std::string> names;
  std::map<std::string, Site> sites;
  for (const Json& site : list.json.list_value().values()) {
    const std::string& name = names.emplace_back(site.string_value());
    if (!sites.insert(sites_.extract(name)).inserted) {
      sites.try_emplace(name);
      changed_at_ = Deadline::Now();
    }
  }
  if (!sites_.empty() || sites.empty()) changed_at_ = Deadline::Now();
  sites_ = std::move(sites);
  return names;
}

bool ConsulSearch::IsDue(const Site& site, size_t rank, size_t sites) const {
  const size_t turns = (sites + kEmptySitesPerRound - 1) / kEmptySitesPerRound;
  return rank == 0 || !site.endpoints.empty() || site.asked_in < ask_all_since_ ||
         rank % turns == round_ % turns || round_ - site.asked_in > 2 * turns;
}

absl::StatusOr<std::vector<Endpoint>> ConsulSearch::Search(Consul& consul,
                                                           const std::string& service,
                                                           int max_sites,
                                                           const CancellationToken& cancellation) {
  QS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListSites(consul, cancellation));
  ++round_;
  std::vector<Endpoint> endpoints;
  int live_sites = 0;
  for (size_t rank = 0; rank < names.size() && live_sites < max_sites; ++rank) {
    Site& site = sites_[names[rank]];
    if (!IsDue(site, rank, names.size())) continue;
    const bool remote = rank > 0;
    // The parameter "passing" is not used, since some versions of Consul apply it to their cached
    // list in place. Passes does that filtering here.
    const absl::StatusOr<JsonList> instances = GetList(
        consul,
        {.url = fmt::format("/v1/health/service/{}?cached&dc={}", service, UrlEscape(names[rank]))},
        cancellation);
    if (!instances.ok() && (!remote || cancellation.reached())) return instances.status();
    const bool was_serving = site.live && !site.endpoints.empty();
    site.asked_in = round_;
    site.live = instances.ok() && instances->current;
    // A site's nodes may be up while its Consul is not, so it keeps them. Probes will tell.
    if (instances.ok()) {
      site.endpoints.clear();
      for (const Json& instance : instances->json.list_value().values()) {
        if (Passes(instance)) site.endpoints.push_back(ToEndpoint(instance, remote));
      }
    }
    const bool serving = site.live && !site.endpoints.empty();
    if (was_serving && !serving) ask_all_since_ = round_;  // The service may have moved.
    live_sites += serving ? 1 : 0;
    endpoints.insert(endpoints.end(), site.endpoints.begin(), site.endpoints.end());
  }
  return endpoints;
}

}  // namespace qs::internal
