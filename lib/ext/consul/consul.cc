#include "lib/ext/consul/consul.h"
#include "lib/discovery/dns.h"

#include <algorithm>
#include <utility>

#include "lib/ext/consul/consul_search.h"
#include "lib/rpc/server/token_file.h"
#include "lib/util/address.h"
#include "lib/util/status.h"
#include "lib/util/tasks.h"
#include "qs/security.h"

namespace qs {
namespace internal {
namespace {

// Hosts have been validated, so none needs escaping.
std::string BareHost(const Address& address) {
  std::string host = address.host;
  std::erase_if(host, [](char c) { return c == '[' || c == ']'; });
  return host;
}

std::string WanTags(const Address& wan) {
  const std::string place = fmt::format(R"({{"Address":"{}","Port":{}}})", BareHost(wan), wan.port);
  std::string tags = R"("wan":)" + place;
  // Consul prefers the tag of the address's family, and would fill that with the LAN address.
  if (wan.is_ip()) tags += fmt::format(R"(,"wan_ipv{}":{})", wan.host[0] == '[' ? 6 : 4, place);
  return tags;
}

absl::StatusOr<Address> ParseReachable(const std::string& address) {
  QS_ASSIGN_OR_RETURN(Address parsed, Address::Parse(address));
  if (parsed.port != 0 && parsed.host != "0.0.0.0" && parsed.host != "[::]") return parsed;
  return absl::InvalidArgumentError(fmt::format(
      "cannot register {} with Consul: it needs a host:port that other machines can reach",
      Quote(address)));
}

class Registration final : public ConsulRegistration {
 public:
  Registration(std::unique_ptr<Consul> consul, const std::string& service, const Address& address,
               const std::optional<Address>& wan, std::function<bool()> healthy)
      : consul_(std::move(consul)),
        healthy_(std::move(healthy)),
        job_(Runtime::System(), absl::Seconds(1), [this] { Renew(); }) {
    const std::string host = BareHost(address);
    id_ = fmt::format("{}-{}-{}", service, host, address.port);
    definition_ =
        fmt::format(R"({{"ID":"{}","Name":"{}","Address":"{}","Port":{},"TaggedAddresses":{{{}}},)"
                    R"("Check":{{"TTL":"5s","DeregisterCriticalServiceAfter":"10m"}}}})",
                    id_, service, host, address.port, wan ? WanTags(*wan) : "");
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
    // The agent may have forgotten the instance, or at first know it with other addresses.
    absl::Status status;
    if (!registered_ || !Put(check).ok()) {
      status = Put("/v1/agent/service/register", definition_);
      registered_ = status.ok();
      if (registered_) status = Put(check);
    }
    MutexLock lock(mu_);
    status_ = std::move(status);
  }

  const std::unique_ptr<Consul> consul_;
  const std::function<bool()> healthy_;
  const CancellationToken never_{};
  std::string id_;
  std::string definition_;
  bool registered_ = false;  // Only the job touches it.
  mutable Mutex mu_;
  absl::Status status_ ABSL_GUARDED_BY(mu_) = absl::UnavailableError("not registered yet");
  PeriodicTask job_;
};

}  // namespace

Consul::Consul(const ConsulOptions& options, std::unique_ptr<TokenFile> token)
    : url_(options.url.substr(0, options.url.find_last_not_of('/') + 1)),
      identity_(fmt::format("{} {} {}", url_, options.token_file, options.ca_file)),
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

absl::StatusOr<HttpReply> Consul::Send(HttpCall call, const CancellationToken& cancellation) {
  call.url = url_ + call.url;
  if (const auto token = token_ ? token_->first() : std::nullopt) {
    call.headers.push_back("X-Consul-Token: " + *token);
  }
  absl::StatusOr<HttpReply> reply =
      http_.Send(call, {cancellation, 1, Deadline::After(absl::Seconds(2))});
  QS_RETURN_IF_ERROR(Annotate(reply.status(), "Consul at " + url_));
  if (reply->status == 200) return reply;
  return absl::UnavailableError(
      fmt::format("Consul at {} answered {}: {}", url_, reply->status, Quote(reply->body)));
}

absl::StatusOr<std::vector<Endpoint>> Consul::LookUp(const std::string& service, int max_sites,
                                                     const CancellationToken& cancellation) {
  auto& [search, seen] = searches_[fmt::format("{} {}", service, max_sites)];
  if (search == nullptr) {
    search = ConsulSearch::Shared(fmt::format("{} {} {}", service, max_sites, identity_));
  }
  return search->LookUp(*this, service, max_sites, seen, cancellation);
}

}  // namespace internal

absl::StatusOr<std::unique_ptr<ConsulRegistration>> ConsulRegistration::Start(
    const ConsulOptions& consul, const std::string& service, const std::string& address,
    std::function<bool()> healthy, const std::string& wan_address) {
  QS_RETURN_IF_ERROR(internal::ValidateServiceName(service));
  if (!healthy)
    return absl::InvalidArgumentError("cannot register with Consul without a health check");
  QS_ASSIGN_OR_RETURN(const internal::Address parsed, internal::ParseReachable(address));
  std::optional<internal::Address> wan;
  if (!wan_address.empty()) {
    QS_ASSIGN_OR_RETURN(wan, internal::ParseReachable(wan_address));
  }
  QS_ASSIGN_OR_RETURN(auto agent, internal::Consul::Open(consul));
  return std::make_unique<internal::Registration>(std::move(agent), service, parsed, wan,
                                                  std::move(healthy));
}

}  // namespace qs
