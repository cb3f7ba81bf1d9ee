// Turns the addresses that an option lists into endpoints, and keeps them up to date.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/util/retry_policy.h"
#include "lib/util/tasks.h"
#include "qs/discovery.h"
#include "qs/security.h"

namespace qs::internal {

struct Listing {
  Endpoint endpoint;
  size_t order = 0;         // Of the address that it came from.
  bool discovered = false;  // That address was a name.

  bool operator==(const Listing&) const = default;
};

// Whether DNS has to say what the address stands for.
bool IsDnsName(const std::string& address);

// Has TLS expect the name that the endpoint was found under, not its IP address.
inline Security SecurityFor(const Endpoint& endpoint, Security security) {
  TlsOptions& tls = security.tls;
  if (!tls.ca_file.empty() && tls.server_name.empty()) tls.server_name = endpoint.tls_name;
  return security;
}

// Thread-safe. Without names to look up, it does no background work.
class AddressBook {
 public:
  // Each is optional, and is called on one of the library's threads.
  struct Hooks {
    // Where the last good answer for a name is kept across restarts.
    std::function<std::optional<std::string>(const std::string& name)> load = nullptr;
    std::function<void(const std::string& name, const std::string& saved)> save = nullptr;
    std::function<void()> changed = nullptr;
    std::function<void(const absl::Status&)> failed = nullptr;  // Once for each new failure.
  };

  // Checks the names and does not wait for the network. Other addresses are listed as they are.
  static absl::StatusOr<std::unique_ptr<AddressBook>> Open(
      const std::vector<std::string>& addresses, const DiscoveryOptions& options);
  ~AddressBook();

  void Start(Hooks hooks);
  void Stop();

  bool has_names() const;
  // Until some endpoint is known or every name has been looked up once.
  void AwaitFirstAnswer(Deadline deadline) const;
  // The same without blocking. Calls `then`, which must not block either, once and on any thread.
  void AfterFirstAnswer(Deadline deadline, Task then);
  // Each endpoint once.
  std::vector<Listing> listings() const;
  // Why some name has no endpoints; empty if all have.
  std::string trouble() const;

 private:
  using LookUp = std::function<absl::StatusOr<std::vector<Endpoint>>(const CancellationToken&)>;
  struct Page {
    std::string address;
    LookUp look_up;  // Null unless the address is a name.
    std::vector<Endpoint> endpoints = {};
    absl::Status status = {};
    Deadline due = Deadline::Now();
    std::unique_ptr<PeriodicTask> job = nullptr;
  };

  explicit AddressBook(absl::Duration refresh) : refresh_(refresh) {}

  static absl::StatusOr<LookUp> Parse(const std::string& address, const DiscoveryOptions& options);
  void Refresh(Page& page);
  bool AwaitsFirstAnswer() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Ends the waits for the first answer that are over.
  void ReleaseWaiters();

  const absl::Duration refresh_;
  Hooks hooks_;
  CancellationToken cancellation_;
  mutable Mutex mu_;  // Guards each page's endpoints and status.
  mutable CondVar answered_;
  std::vector<Page> pages_;
  std::map<TimerId, Task> waiters_ ABSL_GUARDED_BY(mu_);  // By the timer of their deadline.
  CallbackGuard guard_;
};

}  // namespace qs::internal
