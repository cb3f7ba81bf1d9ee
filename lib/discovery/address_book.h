// Turns the addresses that an option lists into endpoints, and keeps them up to date.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lib/util/latch.h"
#include "lib/util/retry_policy.h"
#include "lib/util/tasks.h"
#include "qs/discovery.h"
#include "qs/security.h"

namespace qs::internal {

class Core;
class Directory;

struct Listing {
  Endpoint endpoint;
  size_t order = 0;         // The position, in the option's list, of the address that gave it.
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
  // Whether the addresses may ever stand for more than one endpoint.
  static bool MayBeSeveral(const std::vector<std::string>& addresses);
  // Checks the names and does not wait for the network. Other addresses are listed as they are.
  static absl::StatusOr<std::unique_ptr<AddressBook>> Open(
      const std::vector<std::string>& addresses, const DiscoveryOptions& options);
  ~AddressBook() { Stop(); }

  // Starts the look-ups, and calls `changed` now and after each change. With a `node`, failures are
  // logged there, and the last good answers are kept in its directory across restarts. One of the
  // node's components must then call Stop, since the directory is released after them.
  void Start(const Core* node, std::function<absl::Status()> changed);
  void Stop();

  // Opens once some endpoint is known, every name has been looked up once, or the book is stopped.
  const Latch& first_answer() const { return first_answer_; }
  // Rises with each change of the listings.
  uint64_t version() const { return version_; }
  // Each endpoint once.
  std::vector<Listing> listings() const;
  // Why some name has no endpoints; empty if all have.
  std::string last_error() const;

 private:
  using LookUp = std::function<absl::StatusOr<std::vector<Endpoint>>(const CancellationToken&)>;
  // One of the option's addresses, and the endpoints that it stands for.
  struct Source {
    std::string address;
    LookUp look_up;  // Null unless the address is a name.
    std::vector<Endpoint> endpoints = {};
    absl::Status status = {};
    Deadline due = Deadline::Now();
    std::unique_ptr<PeriodicTask> job = nullptr;
  };

  explicit AddressBook(absl::Duration refresh) : refresh_(refresh) {}

  static absl::StatusOr<LookUp> Parse(const std::string& address, const DiscoveryOptions& options);
  void Refresh(Source& source);
  void OpenIfAnswered();
  void NotifyChanged() const;

  const absl::Duration refresh_;
  const Core* node_ = nullptr;
  const Directory* directory_ = nullptr;
  std::function<absl::Status()> changed_;
  Latch first_answer_;
  std::atomic<uint64_t> version_ = 1;
  CancellationToken cancellation_;
  mutable Mutex mu_;  // Guards each source's endpoints and status.
  std::vector<Source> sources_;
};

}  // namespace qs::internal
