#include "lib/replication/peer_prober.h"

#include <algorithm>
#include <utility>

#include "lib/replication/age_field.h"
#include "lib/replication/tree_message.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

constexpr absl::Duration kTimeout = absl::Seconds(2);

v1::FetchRequest PeerProber::NewProbe() const {
  v1::FetchRequest request;
  if (const auto database = core_.db().Current(); database.ok()) {
    const std::shared_ptr<const Lineage> lineage = (*database)->lineage();
    request.set_database(lineage->database);
    MutexLock lock(mu_);
    request.set_generation(std::min(lineage->generation(), vouched_));
  }
  return request;
}

void PeerProber::ProbeOne(const std::shared_ptr<Peer>& peer) { Ask(peer, NewProbe()); }

void PeerProber::Probe(const std::shared_ptr<Peer>& parent, bool widely) {
  v1::FetchRequest request = NewProbe();
  const bool desperate = parent != nullptr && parent->link->IsLastResort();
  const std::shared_ptr<const Peers> peers = upstreams_.peers();
  for (const std::shared_ptr<Peer>& peer : *peers) {
    const Listing& listing = peer->listing;
    // Listed peers are tried in order, and are probed only to learn of a later generation.
    const bool wanted = listing.discovered ? widely || !listing.endpoint.remote : parent != nullptr;
    if (peer != parent && (desperate || wanted)) Ask(peer, request);
  }
  if (parent == nullptr) return;
  // A large report would make the parent seem further away than it is, so that goes by itself.
  constexpr size_t kLargeTree = 16;
  const std::vector<TreeNode> tree = core_.Tree();
  if (tree.size() > kLargeTree) Ask(parent, request);
  ToMessage(tree, *request.mutable_tree());
  if (tree.size() <= kLargeTree) return Ask(parent, request);
  if (!desperate)
    parent->link->Fetch(request, Deadline::After(kTimeout), [](const auto& /*reply*/) {});
}

void PeerProber::Penalize(const std::shared_ptr<Peer>& peer) {
  MutexLock lock(mu_);
  records_[peer].probe.penalized_until = Deadline::After(absl::Minutes(1));
}

void PeerProber::AskRights(const std::shared_ptr<Peer>& peer) {
  const uint64_t ours = core_.position().generation;
  {
    MutexLock lock(mu_);
    Record& record = records_[peer];
    if (ours <= vouched_ || !record.probe.status.ok() || record.probe.generation != ours ||
        !record.ask_rights_at.passed()) {
      return;
    }
    record.ask_rights_at = Deadline::After(absl::Seconds(30));
  }
  v1::FetchRequest question;  // A generation of no database is refused to those who only read.
  question.set_generation(ours);
  const auto note = [this, ours](const absl::StatusOr<v1::FetchReply>& reply) {
    MutexLock lock(mu_);
    if (reply.ok() && reply->generation() == ours) vouched_ = std::max(vouched_, ours);
  };
  peer->link->Fetch(question, Deadline::After(kTimeout), guard_.Wrap(note));
}

void PeerProber::Ask(const std::shared_ptr<Peer>& peer, const v1::FetchRequest& request) {
  if (peer->link->IsLastResort()) return;
  AskRights(peer);
  {
    MutexLock lock(mu_);
    std::erase_if(records_, [](const auto& record) { return record.first.expired(); });
    if (std::exchange(records_[peer].asked, true)) return;
    ++unanswered_;
  }
  const Deadline start = Deadline::Now();
  const auto note = [this, weak = std::weak_ptr(peer), start, asked_at = core_.runtime().Uptime()](
                        const absl::StatusOr<v1::FetchReply>& reply) {
    const absl::Duration clock_moved = core_.runtime().Uptime() - asked_at;
    MutexLock lock(mu_);
    Record& record = records_[weak];
    record.asked = false;
    ProbeResult& seen = record.probe;
    seen.status = reply.status();
    if (reply.ok()) {
      NoteRoundTrip(seen.round_trip, start.elapsed());
      seen.age = AgeOf(*reply);
      seen.path.assign(reply->path().begin(), reply->path().end());
      seen.root = reply->root();
      seen.generation = reply->generation();
      seen.generation_id = reply->generation_id();
      seen.replica_children = reply->replica_children();
      // A reading says little if the clock leapt meanwhile, as it does over a suspend.
      if (!seen.path.empty() && clock_moved <= start.elapsed()) {
        record.clock = {seen.path.back(), asked_at, absl::Microseconds(reply->clock_micros())};
      }
    }
    if (--unanswered_ == 0) answered_.NotifyAll();
  };
  peer->link->Fetch(request, Deadline::After(kTimeout), guard_.Wrap(note));
}

void PeerProber::AwaitAnswers(Deadline deadline) {
  MutexLock lock(mu_);
  while (unanswered_ > 0 && answered_.Wait(mu_, deadline)) {
  }
}

Candidate PeerProber::Recall(const std::shared_ptr<Peer>& peer) const {
  MutexLock lock(mu_);
  const auto found = records_.find(peer);
  return {peer, found == records_.end() ? ProbeResult() : found->second.probe};
}

ClockReading PeerProber::ClockOf(const std::shared_ptr<Peer>& peer) const {
  MutexLock lock(mu_);
  const auto found = records_.find(peer);
  return found == records_.end() ? ClockReading() : found->second.clock;
}

std::vector<Candidate> PeerProber::candidates() const {
  std::vector<Candidate> candidates;
  const std::shared_ptr<const Peers> peers = upstreams_.peers();
  for (const std::shared_ptr<Peer>& peer : *peers) candidates.push_back(Recall(peer));
  return candidates;
}

}  // namespace qs::internal
