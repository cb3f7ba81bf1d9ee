#include "lib/discovery/address_book.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "lib/db/extensions.h"
#include "lib/discovery/dns.h"
#include "lib/util/address.h"
#include "lib/util/coding.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr size_t kMaxEndpoints = 4096;
// While a name has no endpoints at all.
constexpr absl::Duration kEagerRefresh = absl::Milliseconds(250);

std::optional<std::string> After(std::string_view scheme, const std::string& address) {
  if (!address.starts_with(scheme)) return std::nullopt;
  return address.substr(scheme.size());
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
    Page& page = book->pages_.emplace_back(Page{address, std::move(look_up)});
    if (!page.look_up) page.endpoints = {{address}};
  }
  return book;
}

AddressBook::~AddressBook() { Stop(); }

void AddressBook::Start(Hooks hooks) {
  hooks_ = std::move(hooks);
  for (Page& page : pages_) {
    if (!page.look_up) continue;
    if (const auto saved = hooks_.load ? hooks_.load(page.address) : std::nullopt) {
      MutexLock lock(mu_);
      page.endpoints = Decode(*saved);
    }
    // One job for each name, so that a slow one holds up no other.
    page.job = std::make_unique<PeriodicTask>(Runtime::System(), std::min(refresh_, kEagerRefresh),
                                              [this, &page] { Refresh(page); });
    page.job->Request();
  }
  if (hooks_.changed) hooks_.changed();
}

void AddressBook::Stop() {
  cancellation_.Now();
  ReleaseWaiters();
  guard_.Close();
  for (Page& page : pages_) {
    if (page.job != nullptr) page.job->Stop();
  }
}

void AddressBook::Refresh(Page& page) {
  if (!page.due.passed()) return;
  absl::StatusOr<std::vector<Endpoint>> found = page.look_up(cancellation_);
  if (cancellation_.reached()) return;
  if (found.ok() && (found->empty() || found->size() > kMaxEndpoints)) {
    found = absl::UnavailableError(
        fmt::format("it has {} endpoints, not 1 to {}", found->size(), kMaxEndpoints));
  }
  if (found.ok()) {
    std::ranges::sort(*found, {}, [](const Endpoint& e) { return std::tie(e.remote, e.address); });
  }
  const absl::Status status = Annotate(found.status(), page.address);
  bool changed = false;
  bool new_failure = false;
  {
    MutexLock lock(mu_);
    new_failure = std::exchange(page.status, status) != status && !status.ok();
    changed = found.ok() && std::exchange(page.endpoints, *found) != *found;
    if (!page.endpoints.empty()) page.due = Deadline::After(refresh_);
  }
  ReleaseWaiters();
  if (new_failure && hooks_.failed) hooks_.failed(status);
  if (changed && hooks_.save) hooks_.save(page.address, Encode(*found));
  if (changed && hooks_.changed) hooks_.changed();
}

bool AddressBook::has_names() const {
  return std::ranges::any_of(pages_, [](const Page& page) { return page.look_up != nullptr; });
}

bool AddressBook::AwaitsFirstAnswer() const {
  return std::ranges::all_of(pages_, [](const Page& page) { return page.endpoints.empty(); }) &&
         std::ranges::any_of(pages_, [](const Page& page) { return page.status.ok(); }) &&
         !cancellation_.reached();
}

void AddressBook::AwaitFirstAnswer(Deadline deadline) const {
  MutexLock lock(mu_);
  while (AwaitsFirstAnswer() && answered_.Wait(mu_, deadline)) {
  }
}

void AddressBook::AfterFirstAnswer(Deadline deadline, Task then) {
  {
    MutexLock lock(mu_);
    if (AwaitsFirstAnswer()) {
      waiters_.emplace(Runtime::System().RunAt(deadline, guard_.Wrap([this] { ReleaseWaiters(); })),
                       std::move(then));
      return;
    }
  }
  then();
}

void AddressBook::ReleaseWaiters() {
  std::vector<Task> released;
  {
    MutexLock lock(mu_);
    answered_.NotifyAll();
    const Deadline until = AwaitsFirstAnswer() ? Deadline::Now() : Deadline::Never();
    while (!waiters_.empty() && waiters_.begin()->first.first <= until.time()) {
      auto waiter = waiters_.extract(waiters_.begin());
      Runtime::System().CancelTimer(waiter.key());
      released.push_back(std::move(waiter.mapped()));
    }
  }
  for (const Task& then : released) then();
}

std::vector<Listing> AddressBook::listings() const {
  std::vector<Listing> listings;
  std::set<std::string_view> listed;
  MutexLock lock(mu_);
  for (size_t order = 0; order < pages_.size(); ++order) {
    for (const Endpoint& endpoint : pages_[order].endpoints) {
      if (!listed.insert(endpoint.address).second) continue;
      listings.push_back({endpoint, order, pages_[order].look_up != nullptr});
    }
  }
  return listings;
}

std::string AddressBook::trouble() const {
  MutexLock lock(mu_);
  for (const Page& page : pages_) {
    if (!page.endpoints.empty()) continue;
    return page.status.ok() ? page.address + " is being looked up" : Message(page.status);
  }
  return "";
}

}  // namespace qs::internal
