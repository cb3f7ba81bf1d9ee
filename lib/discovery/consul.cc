#include "lib/discovery/consul.h"

#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <utility>

#include "lib/base/address.h"
#include "lib/base/executor.h"
#include "lib/base/status.h"
#include "lib/base/token_file.h"
#include "qs/security.h"

namespace qs {
namespace internal {
namespace {

// Protobuf's JSON parser, which the library links anyway.
using Json = google::protobuf::Value;

absl::StatusOr<Json> GetList(Consul& consul, const std::string& path, const Halt& halt) {
  QS_ASSIGN_OR_RETURN(const std::string body, consul.Send({.url = path}, halt));
  Json json;
  if (google::protobuf::util::JsonStringToMessage(body, &json).ok() && json.has_list_value()) {
    return json;
  }
  return absl::UnavailableError("Consul's answer is not a JSON list");
}

// Null if there is no such member.
const Json& Member(const Json& object, const char* name) {
  const auto found = object.struct_value().fields().find(name);
  return found == object.struct_value().fields().end() ? Json::default_instance() : found->second;
}

Endpoint ToEndpoint(const Json& instance, bool remote) {
  const Json& service = Member(instance, "Service");
  std::string host = Member(service, "Address").string_value();
  if (host.empty()) host = Member(Member(instance, "Node"), "Address").string_value();
  if (host.find(':') != std::string::npos) host = "[" + host + "]";
  return {fmt::format("{}:{}", host, Member(service, "Port").number_value()), remote};
}

class Registration final : public ConsulRegistration {
 public:
  Registration(std::unique_ptr<Consul> consul, const std::string& service, const Address& address,
               std::function<bool()> healthy)
      : consul_(std::move(consul)),
        healthy_(std::move(healthy)),
        job_(absl::Seconds(1), [this] { Renew(); }) {
    // Names and hosts have been validated, so none needs escaping.
    std::string host = address.host;
    std::erase_if(host, [](char c) { return c == '[' || c == ']'; });
    id_ = fmt::format("{}-{}-{}", service, host, address.port);
    definition_ = fmt::format(R"({{"ID":"{}","Name":"{}","Address":"{}","Port":{},)"
                              R"("Check":{{"TTL":"5s","DeregisterCriticalServiceAfter":"10m"}}}})",
                              id_, service, host, address.port);
    job_.Request();
  }

  ~Registration() override {
    // A request that was cut off could still land after the next, so it is left to finish.
    job_.Stop();
    // If this fails, the check does too, and Consul drops the instance by itself.
    Put("/v1/agent/service/deregister/" + id_).IgnoreError();
  }

  absl::Status status() const override {
    MutexLock lock(mu_);
    return status_;
  }

 private:
  absl::Status Put(const std::string& path, std::string_view body = "") {
    return consul_->Send({.method = "PUT", .url = path, .body = body}, never_).status();
  }

  void Renew() {
    const std::string check =
        fmt::format("/v1/agent/check/{}/service:{}", healthy_() ? "pass" : "fail", id_);
    absl::Status status = Put(check);
    if (!status.ok()) {  // The agent does not know this instance: not yet, or no longer.
      status = Put("/v1/agent/service/register", definition_);
      if (status.ok()) status = Put(check);
    }
    MutexLock lock(mu_);
    status_ = std::move(status);
  }

  const std::unique_ptr<Consul> consul_;
  const std::function<bool()> healthy_;
  const Halt never_{};
  std::string id_;
  std::string definition_;
  mutable Mutex mu_;
  absl::Status status_ ABSL_GUARDED_BY(mu_) = absl::UnavailableError("not registered yet");
  Job job_;
};

}  // namespace

absl::Status ValidateServiceName(const std::string& name) {
  if (name.find('/') == std::string::npos && ValidateDatabaseName(name).ok()) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      fmt::format("{} is not a service name: use letters, digits, '.', '_' and '-'", Quote(name)));
}

Consul::Consul(const ConsulOptions& options, std::unique_ptr<TokenFile> token)
    : url_(options.url.substr(0, options.url.find_last_not_of('/') + 1)),
      token_(std::move(token)),
      http_({.ca_file = options.ca_file}) {}

Consul::~Consul() = default;

absl::StatusOr<std::unique_ptr<Consul>> Consul::Open(const ConsulOptions& options) {
  const bool plain = options.url.starts_with("http://");
  if (!plain && !options.url.starts_with("https://")) {
    return absl::InvalidArgumentError(
        fmt::format("Consul's URL {} must start with http:// or https://", Quote(options.url)));
  }
  std::unique_ptr<TokenFile> token;
  if (!options.token_file.empty()) {
    const std::string authority = options.url.substr(options.url.find("//") + 2);
    const absl::StatusOr<Address> agent = Address::Parse(authority.substr(0, authority.find('/')));
    if (plain && !(agent.ok() && agent->is_local())) {
      return absl::FailedPreconditionError(fmt::format(
          "refusing to send Consul's token in clear to {}; use https, or loopback and a port",
          Quote(options.url)));
    }
    QS_ASSIGN_OR_RETURN(token, TokenFile::Open(options.token_file));
  }
  return std::unique_ptr<Consul>(new Consul(options, std::move(token)));
}

absl::StatusOr<std::string> Consul::Send(HttpCall call, const Halt& halt) {
  call.url = url_ + call.url;
  if (const auto token = token_ ? token_->first() : std::nullopt) {
    call.headers.push_back("X-Consul-Token: " + *token);
  }
  absl::StatusOr<HttpReply> reply = http_.Send(call, {halt, 1, Deadline::After(absl::Seconds(2))});
  QS_RETURN_IF_ERROR(Annotate(reply.status(), "Consul at " + url_));
  if (reply->status == 200) return std::move(reply->body);
  return absl::UnavailableError(
      fmt::format("Consul at {} answered {}: {}", url_, reply->status, Quote(reply->body)));
}

absl::StatusOr<std::vector<Endpoint>> Consul::LookUp(const std::string& service, int max_sites,
                                                     const Halt& halt) {
  // Sorted by the round trips that WAN gossip has measured, in which this one's is zero.
  QS_ASSIGN_OR_RETURN(const Json sites, GetList(*this, "/v1/catalog/datacenters", halt));
  std::map<std::string, std::vector<Endpoint>> found;
  std::vector<Endpoint> endpoints;
  bool remote = false;
  int live_sites = 0;
  for (const Json& site : sites.list_value().values()) {
    const std::string& name = site.string_value();
    const absl::StatusOr<Json> instances = GetList(
        *this,
        fmt::format("/v1/health/service/{}?passing=1&stale=1&dc={}", service, UrlEscape(name)),
        halt);
    if (!instances.ok() && (!remote || halt.reached())) return instances.status();
    // A site's nodes may be up while its Consul is not. Probes will tell.
    std::vector<Endpoint> here = instances.ok() ? std::vector<Endpoint>() : last_found_[name];
    if (instances.ok()) {
      for (const Json& instance : instances->list_value().values())
        here.push_back(ToEndpoint(instance, remote));
    }
    remote = true;
    if (here.empty()) continue;
    endpoints.insert(endpoints.end(), here.begin(), here.end());
    found[name] = std::move(here);
    if (instances.ok() && ++live_sites == max_sites) break;
  }
  last_found_ = std::move(found);
  return endpoints;
}

}  // namespace internal

absl::StatusOr<std::unique_ptr<ConsulRegistration>> ConsulRegistration::Start(
    const ConsulOptions& consul, const std::string& service, const std::string& address,
    std::function<bool()> healthy) {
  QS_RETURN_IF_ERROR(internal::ValidateServiceName(service));
  QS_ASSIGN_OR_RETURN(const internal::Address parsed, internal::Address::Parse(address));
  if (parsed.port == 0 || parsed.host == "0.0.0.0" || parsed.host == "[::]" || !healthy) {
    return absl::InvalidArgumentError(
        fmt::format("cannot register {} with Consul: it needs a health check, and a host:port that "
                    "other machines can reach",
                    internal::Quote(address)));
  }
  QS_ASSIGN_OR_RETURN(auto agent, internal::Consul::Open(consul));
  return std::make_unique<internal::Registration>(std::move(agent), service, parsed,
                                                  std::move(healthy));
}

}  // namespace qs
