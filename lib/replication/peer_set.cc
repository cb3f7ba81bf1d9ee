#include "lib/replication/peer_set.h"

#include <map>
#include <utility>

#include "lib/db/core.h"
#include "lib/discovery/node_hooks.h"
#include "lib/util/status.h"

namespace qs::internal {

PeerSet::PeerSet(std::unique_ptr<AddressBook> book, Dial dial, bool configured)
    : dial_(std::move(dial)), configured_(configured), book_(std::move(book)) {}

absl::StatusOr<std::unique_ptr<PeerSet>> PeerSet::Open(const std::vector<std::string>& addresses,
                                                       const DiscoveryOptions& options, Dial dial) {
  QS_ASSIGN_OR_RETURN(std::unique_ptr<AddressBook> book, AddressBook::Open(addresses, options));
  for (const std::string& address : addresses) {
    // What may not be sent to a DNS name is refused now, not when the name has been looked up.
    if (IsDnsName(address)) QS_RETURN_IF_ERROR(dial({address}).status());
  }
  std::unique_ptr<PeerSet> set(new PeerSet(std::move(book), std::move(dial), !addresses.empty()));
  QS_RETURN_IF_ERROR(set->Update());
  return set;
}

void PeerSet::Start(const Core& core, std::function<void()> changed) {
  AddressBook::Hooks hooks = HooksOf(core);
  hooks.changed = [this, &core, changed = std::move(changed)] {
    if (const absl::Status status = Update(); !status.ok()) {
      core.Log(LogLevel::kError, Message(status));
    }
    changed();
  };
  book_->Start(std::move(hooks));
}

absl::Status PeerSet::Update() {
  MutexLock lock(mu_);
  std::map<std::string_view, std::shared_ptr<Peer>> known;
  for (const std::shared_ptr<Peer>& peer : *peers_) known[peer->address()] = peer;
  std::erase_if(dialled_, [](const std::weak_ptr<Peer>& peer) { return peer.expired(); });

  Peers peers;
  dial_failure_ = absl::OkStatus();
  for (Listing& listing : book_->listings()) {
    const auto old = known.find(listing.endpoint.address);
    if (old != known.end() && old->second->listing == listing) {
      peers.push_back(old->second);
      continue;
    }
    absl::StatusOr<std::unique_ptr<Link>> link = dial_(listing.endpoint);
    dial_failure_.Update(link.status());
    if (!link.ok()) continue;
    dialled_.emplace_back(
        peers.emplace_back(std::make_shared<Peer>(Peer{std::move(listing), *std::move(link)})));
  }
  peers_ = std::make_shared<Peers>(std::move(peers));
  return dial_failure_;
}

void PeerSet::Close() {
  book_->Stop();
  MutexLock lock(mu_);
  for (const std::weak_ptr<Peer>& dialled : dialled_) {
    if (const std::shared_ptr<Peer> peer = dialled.lock()) peer->link->Close();
  }
}

std::shared_ptr<const Peers> PeerSet::peers() const {
  MutexLock lock(mu_);
  return peers_;
}

std::string PeerSet::trouble() const {
  MutexLock lock(mu_);
  return dial_failure_.ok() ? book_->trouble() : Message(dial_failure_);
}

}  // namespace qs::internal
