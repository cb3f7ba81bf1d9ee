#include "lib/discovery/address_book.h"

#include <algorithm>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "lib/db/core.h"
#include "lib/db/extensions.h"
#include "lib/discovery/dns.h"
#include "lib/util/address.h"
#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr size_t kMaxEndpoints = 4096;
// A name that has no endpoints at all is looked up this often.
constexpr absl::Duration kEagerRefresh = absl::Milliseconds(500);

std::optional<std::string> After(std::string_view scheme, const std::string& address) {
  if (!address.starts_with(scheme)) return std::nullopt;
  return address.substr(scheme.size());
}

std::string HintPath(const Directory& directory, const std::string& name) {
  return fmt::format("{}/peers-{:016x}.hint", directory.path(), Hash(name));
}

std::string Encode(const std::vector<Endpoint>& endpoints) {
  std::string out;
  for (const Endpoint& endpoint : endpoints) {
    PutBytes(out, endpoint.address);
    PutVarint(out, endpoint.remote ? 1 : 0);
    PutBytes(out, endpoint.tls_name);
  }
  return out;
}

std::vector<Endpoint> Decode(std::string_view saved) {
  std::vector<Endpoint> endpoints;
  ByteReader in(saved);
  while (!in.empty()) {
    endpoints.push_back({std::string(in.Bytes()), in.Varint() != 0, std::string(in.Bytes())});
  }
  return in.ok() ? endpoints : std::vector<Endpoint>();
}

}  // namespace

bool IsDnsName(const std::string& address) {
  const absl::StatusOr<Address> parsed = Address::Parse(address);
  return parsed.ok() && parsed->is_name();
}

absl::StatusOr<AddressBook::LookUp> AddressBook::Parse(const std::string& address,
                                                       const DiscoveryOptions& options) {
  const std::string& dns = options.dns_server;
  if (const auto name = After("srv://", address)) {
    QS_RETURN_IF_ERROR(ValidateServiceName(*name));
    return [name, dns](const CancellationToken& cancellation) {
      return LookUpSrv(*name, dns, cancellation);
    };
  }
  if (const auto service = After("consul://", address)) {
    QS_RETURN_IF_ERROR(ValidateServiceName(*service));
    QS_ASSIGN_OR_RETURN(const Extensions* extensions, RequireExtensions(Quote(address)));
    return extensions->ConsulLookUp(*service, options);
  }
  if (const auto name = After("resolver://", address)) {
    if (!options.resolver) {
      return absl::InvalidArgumentError(Quote(address) + " needs discovery.resolver");
    }
    return [name, resolver = options.resolver](const CancellationToken& /*cancellation*/) {
      return resolver(*name);
    };
  }
  if (!IsDnsName(address)) return nullptr;
  return [name = *Address::Parse(address), dns](const CancellationToken& cancellation) {
    return LookUpHost(name.host, name.port, dns, cancellation);
  };
}

absl::StatusOr<std::unique_ptr<AddressBook>> AddressBook::Open(
    const std::vector<std::string>& addresses, const DiscoveryOptions& options) {
  if (options.refresh < absl::Milliseconds(10) || options.max_sites < 1) {
    return absl::InvalidArgumentError(
        "discovery.refresh must be at least 10ms, and discovery.max_sites at least 1");
  }
  if (const absl::StatusOr<Address> dns = Address::Parse(options.dns_server);
      !options.dns_server.empty() && (!dns.ok() || !dns->is_ip())) {
    return absl::InvalidArgumentError(
        fmt::format("the DNS server {} must be IP:port", Quote(options.dns_server)));
  }
  std::unique_ptr<AddressBook> book(new AddressBook(options.refresh));
  for (const std::string& address : addresses) {
    QS_ASSIGN_OR_RETURN(LookUp look_up, Parse(address, options));
    Source& source = book->sources_.emplace_back(Source{address, std::move(look_up)});
    if (!source.look_up) source.endpoints = {{address}};
  }
  book->OpenIfAnswered();
  return book;
}

void AddressBook::Start(const Core* node, std::function<absl::Status()> changed) {
  node_ = node;
  changed_ = std::move(changed);
  if (node != nullptr) {
    if (const auto database = node->db().Current(); database.ok()) {
      directory_ = &(*database)->directory();
    }
  }
  for (Source& source : sources_) {
    if (!source.look_up) continue;
    if (directory_ != nullptr) {
      MutexLock lock(mu_);
      source.endpoints =
          Decode(directory_->LoadHint(HintPath(*directory_, source.address)).value_or(""));
      ++version_;
    }
    // One job for each name, so that a slow one holds up no other.
    source.job = std::make_unique<PeriodicTask>(
        node != nullptr ? node->runtime() : Runtime::System(), std::min(refresh_, kEagerRefresh),
        [this, &source] { Refresh(source); });
    source.job->Request();
  }
  OpenIfAnswered();
  NotifyChanged();
}

void AddressBook::Stop() {
  cancellation_.Cancel();
  first_answer_.Open();
  for (Source& source : sources_) {
    if (source.job != nullptr) source.job->Stop();
  }
}

void AddressBook::Refresh(Source& source) {
  if (!source.due.passed()) return;
  absl::StatusOr<std::vector<Endpoint>> found = source.look_up(cancellation_);
  if (cancellation_.reached()) return;
  if (found.ok() && (found->empty() || found->size() > kMaxEndpoints)) {
    found = absl::UnavailableError(
        fmt::format("it has {} endpoints, not 1 to {}", found->size(), kMaxEndpoints));
  }
  if (found.ok()) {
    std::ranges::sort(*found, {}, [](const Endpoint& e) { return std::tie(e.remote, e.address); });
  }
  const absl::Status status = Annotate(found.status(), source.address);
  bool changed = false;
  bool new_failure = false;
  {
    MutexLock lock(mu_);
    new_failure = std::exchange(source.status, status) != status && !status.ok();
    changed = found.ok() && std::exchange(source.endpoints, *found) != *found;
    if (changed) ++version_;
    if (!source.endpoints.empty()) source.due = Deadline::After(refresh_);
  }
  OpenIfAnswered();
  if (new_failure && node_ != nullptr) node_->Log(LogLevel::kWarning, Message(status));
  if (changed && directory_ != nullptr) {
    static Mutex one_writer;  // Two lists of one node may hold the same name.
    MutexLock lock(one_writer);
    directory_->SaveHint(HintPath(*directory_, source.address), Encode(*found)).IgnoreError();
  }
  if (changed) NotifyChanged();
}

void AddressBook::NotifyChanged() const {
  const absl::Status status = changed_();
  if (!status.ok() && node_ != nullptr) node_->Log(LogLevel::kError, Message(status));
}

bool AddressBook::MayBeSeveral(const std::vector<std::string>& addresses) {
  return std::ranges::any_of(addresses, [&](const std::string& address) {
    const absl::StatusOr<Address> plain = Address::Parse(address);
    return address != addresses[0] || !plain.ok() || plain->is_name();
  });
}

void AddressBook::OpenIfAnswered() {
  {
    MutexLock lock(mu_);
    if (std::ranges::all_of(sources_,
                            [](const Source& source) { return source.endpoints.empty(); }) &&
        std::ranges::any_of(sources_, [](const Source& source) { return source.status.ok(); })) {
      return;
    }
  }
  first_answer_.Open();
}

std::vector<Listing> AddressBook::listings() const {
  std::vector<Listing> listings;
  std::set<std::string_view> listed;
  MutexLock lock(mu_);
  for (size_t order = 0; order < sources_.size(); ++order) {
    for (const Endpoint& endpoint : sources_[order].endpoints) {
      if (!listed.insert(endpoint.address).second) continue;
      listings.push_back({endpoint, order, sources_[order].look_up != nullptr});
    }
  }
  return listings;
}

std::string AddressBook::last_error() const {
  MutexLock lock(mu_);
  for (const Source& source : sources_) {
    if (!source.endpoints.empty()) continue;
    return source.status.ok() ? source.address + " is being looked up" : Message(source.status);
  }
  return "";
}

}  // namespace qs::internal
