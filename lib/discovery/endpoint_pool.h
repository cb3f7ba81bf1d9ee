// The endpoints behind a list of addresses, each with a connection, kept up to date by discovery.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/discovery/address_book.h"
#include "lib/util/status.h"

namespace qs::internal {

// Thread-safe. A peer that stays listed keeps its identity and its link.
template <typename LinkType>
class EndpointPool {
 public:
  struct Peer {
    Listing listing;
    std::shared_ptr<LinkType> link;

    const std::string& address() const { return listing.endpoint.address; }
  };
  using Peers = std::vector<std::shared_ptr<Peer>>;
  // Must not wait for the network.
  using Dial = std::function<absl::StatusOr<std::shared_ptr<LinkType>>(const Endpoint&)>;

  // With kSticky a new peer joins at the back, so a caller that takes the first stays with it.
  enum class Order : uint8_t { kAsListed, kSticky };

  // Fails if an address is malformed or must not be dialled.
  static absl::StatusOr<std::unique_ptr<EndpointPool>> Open(
      const std::vector<std::string>& addresses, const DiscoveryOptions& options, Dial dial,
      Order order = Order::kAsListed) {
    std::unique_ptr<EndpointPool> pool(
        new EndpointPool(std::move(dial), order, !addresses.empty()));
    QS_ASSIGN_OR_RETURN(pool->book_, AddressBook::Open(addresses, options));
    for (const std::string& address : addresses) {
      // What may not be sent to a DNS name is refused now, not when the name has been looked up.
      if (IsDnsName(address)) QS_RETURN_IF_ERROR(pool->dial_({address}).status());
    }
    QS_RETURN_IF_ERROR(pool->Update());
    return pool;
  }

  // Starts to look up names, as AddressBook::Start does. Calls `changed` after each change.
  void Start(const Core& node, Task changed) {
    book_->Start(&node, [this, changed = std::move(changed)] {
      absl::Status status = Update();
      changed();
      return status;
    });
  }
  // For a pool that belongs to no node, and is read only through Await.
  void Start() { book_->Start(nullptr, absl::OkStatus); }

  // Fails every call on every link, those of former peers included.
  void Close(void (*close)(LinkType&) = [](LinkType& link) { link.Close(); }) {
    {
      MutexLock lock(mu_);
      closed_ = true;
      for (const std::weak_ptr<LinkType>& dialled : dialled_) {
        if (const std::shared_ptr<LinkType> link = dialled.lock()) close(*link);
      }
    }
    book_->Stop();
  }

  // A new list after each change.
  std::shared_ptr<const Peers> peers() const {
    MutexLock lock(mu_);
    return peers_;
  }

  // The same, but an error instead of an empty list. Waits only for names' first look-up.
  absl::StatusOr<std::shared_ptr<const Peers>> Await(Deadline deadline) {
    book_->first_answer().Wait(deadline);
    const absl::Status dialled = Update();
    if (closed_) return ClosedError();
    if (std::shared_ptr<const Peers> all = peers(); !all->empty()) return all;
    return dialled.ok() ? absl::UnavailableError(book_->last_error()) : dialled;
  }

  void MoveToBack(const LinkType& link) {
    MutexLock lock(mu_);
    Peers moved = *peers_;
    std::stable_partition(moved.begin(), moved.end(),
                          [&](const auto& peer) { return peer->link.get() != &link; });
    peers_ = std::make_shared<Peers>(std::move(moved));
  }

  const AddressBook& book() const { return *book_; }
  bool configured() const { return configured_; }
  bool closed() const { return closed_; }
  // Why peers may be missing; empty if none is.
  std::string last_error() const {
    MutexLock lock(mu_);
    return dial_failure_.ok() ? book_->last_error() : Message(dial_failure_);
  }

 private:
  EndpointPool(Dial dial, Order order, bool configured)
      : dial_(std::move(dial)), order_(order), configured_(configured) {}

  // Dials the listed endpoints that have no link yet. Returns the first failure.
  absl::Status Update() {
    MutexLock lock(mu_);
    if (closed_ || (version_ == book_->version() && dial_failure_.ok())) return absl::OkStatus();
    version_ = book_->version();
    std::erase_if(dialled_, [](const auto& link) { return link.expired(); });
    const Peers& old = *peers_;
    std::map<std::string_view, size_t> old_place;
    for (size_t i = 0; i < old.size(); ++i) old_place[old[i]->address()] = i;

    std::multimap<size_t, std::shared_ptr<Peer>> placed;  // Equal places keep the listed order.
    dial_failure_ = absl::OkStatus();
    for (Listing& listing : book_->listings()) {
      const auto found = old_place.find(listing.endpoint.address);
      const size_t was_at = found != old_place.end() ? found->second : old.size();
      const size_t place = order_ == Order::kSticky ? was_at : 0;
      if (was_at < old.size() && old[was_at]->listing == listing) {
        placed.emplace(place, old[was_at]);
      } else if (const auto link = dial_(listing.endpoint); link.ok()) {
        dialled_.emplace_back(*link);
        placed.emplace(place, std::make_shared<Peer>(Peer{std::move(listing), *link}));
      } else {
        dial_failure_.Update(link.status());
      }
    }
    const auto next = std::make_shared<Peers>();
    for (const auto& [place, peer] : placed) next->push_back(peer);
    peers_ = next;
    return dial_failure_;
  }

  const Dial dial_;
  const Order order_;
  const bool configured_;
  std::atomic<bool> closed_ = false;
  mutable Mutex mu_;
  uint64_t version_ ABSL_GUARDED_BY(mu_) = 0;  // Of the book, when `peers_` was made.
  std::shared_ptr<const Peers> peers_ ABSL_GUARDED_BY(mu_) = std::make_shared<Peers>();
  // Includes the links of former peers, whose calls in progress Close must end too.
  std::vector<std::weak_ptr<LinkType>> dialled_ ABSL_GUARDED_BY(mu_);
  absl::Status dial_failure_ ABSL_GUARDED_BY(mu_);
  std::unique_ptr<AddressBook> book_;  // Last, so that its look-ups stop first.
};

}  // namespace qs::internal
