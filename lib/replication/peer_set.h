// The nodes behind a list of addresses, each with its link.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lib/discovery/address_book.h"
#include "lib/replication/link.h"
#include "lib/util/mutex.h"

namespace qs::internal {

class Core;

struct Peer {
  Listing listing;
  std::unique_ptr<Link> link;

  const std::string& address() const { return listing.endpoint.address; }
};
using Peers = std::vector<std::shared_ptr<Peer>>;

// Falls at once and rises slowly, so that it shows the link and not a busy moment at either end.
inline void NoteRoundTrip(absl::Duration& estimate, absl::Duration sample) {
  const bool first = estimate == absl::ZeroDuration();
  estimate = first ? sample : std::min(sample, estimate + estimate / 4);
}

// Thread-safe. A peer that stays listed keeps its identity and its connection.
class PeerSet {
 public:
  using Dial = std::function<absl::StatusOr<std::unique_ptr<Link>>(const Endpoint&)>;

  // Fails if an address is malformed or must not be dialled.
  static absl::StatusOr<std::unique_ptr<PeerSet>> Open(const std::vector<std::string>& addresses,
                                                       const DiscoveryOptions& options, Dial dial);

  // Calls `changed` after each change of the peers.
  void Start(const Core& core, std::function<void()> changed);
  // Fails every call on every link, those of former peers included.
  void Close();

  // A new list after each change.
  std::shared_ptr<const Peers> peers() const;
  bool configured() const { return configured_; }
  // Why peers may be missing; empty if none is.
  std::string trouble() const;

 private:
  PeerSet(std::unique_ptr<AddressBook> book, Dial dial, bool configured);

  // Returns the first failure to dial.
  absl::Status Update();

  const Dial dial_;
  const bool configured_;
  mutable Mutex mu_;
  std::shared_ptr<const Peers> peers_ ABSL_GUARDED_BY(mu_) = std::make_shared<Peers>();
  std::vector<std::weak_ptr<Peer>> dialled_ ABSL_GUARDED_BY(mu_);
  absl::Status dial_failure_ ABSL_GUARDED_BY(mu_);
  const std::unique_ptr<AddressBook> book_;
};

}  // namespace qs::internal
