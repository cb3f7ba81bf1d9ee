#include "lib/replication/peer_prober.h"

#include <algorithm>
#include <utility>

#include "lib/replication/age_field.h"
#include "lib/replication/tree_message.h"
#include "lib/util/check.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

v1::FetchRequest NewProbe(const Core& core, uint64_t max_generation) {
  v1::FetchRequest request;
  if (const auto database = core.db().Current(); database.ok()) {
    const std::shared_ptr<const Lineage> lineage = (*database)->lineage();
    request.set_database(lineage->database);
    request.set_generation(std::min(lineage->generation(), max_generation));
  }
  return request;
}

void SendProbe(const Core& core, const CallbackGuard& guard, Link& link,
               const v1::FetchRequest& request, OnProbed done) {
  QS_DCHECK(request.versions().empty());
  const Deadline start = Deadline::Now();
  const auto on_reply = [&core, start, asked_at = core.runtime().Uptime(),
                         done = std::move(done)](const absl::StatusOr<v1::FetchReply>& reply) {
    const absl::Duration uptime_passed = core.runtime().Uptime() - asked_at;
    ProbeTiming timing{start.elapsed()};
    // Uptime outruns the round trip if the machine was suspended, which spoils the clock reading.
    if (reply.ok() && !reply->path().empty() && uptime_passed <= timing.round_trip) {
      timing.clock = {*reply->path().rbegin(), asked_at, absl::Microseconds(reply->clock_micros())};
    }
    done(reply, timing);
  };
  link.Fetch(request, Deadline::After(absl::Seconds(2)), guard.Wrap(on_reply));
}

v1::FetchRequest PeerProber::Request() const {
  MutexLock lock(mu_);
  return NewProbe(core_, trusted_generation_);
}

void PeerProber::Probe(const std::shared_ptr<Peer>& parent, bool other_sites) {
  const v1::FetchRequest request = Request();
  const bool on_last_resort = parent != nullptr && parent->link->IsLastResort();
  const std::shared_ptr<const Peers> peers = upstreams_.peers();
  for (const std::shared_ptr<Peer>& peer : *peers) {
    const Listing& listing = peer->listing;
    // Listed peers are tried in order, and are probed only to learn of a later generation.
    const bool wanted =
        listing.discovered ? other_sites || !listing.endpoint.remote : parent != nullptr;
    if (peer != parent && (on_last_resort || wanted)) ProbeOne(peer, request);
  }
  if (parent != nullptr && !on_last_resort) ReportTree(parent, request);
}

void PeerProber::ReportTree(const std::shared_ptr<Peer>& parent, v1::FetchRequest request) {
  // A small report travels with the parent's probe. A large one would lengthen the round trip, and
  // make the parent seem further away than it is, so it is sent separately.
  constexpr size_t kLargeTree = 16;
  const std::vector<TreeNode> tree = core_.Tree();
  if (tree.size() > kLargeTree) ProbeOne(parent, request);
  ToMessage(tree, *request.mutable_tree());
  if (tree.size() <= kLargeTree) return ProbeOne(parent, request);
  SendProbe(core_, guard_, *parent->link, request, [](const auto&... /*ignored*/) {});
}

void PeerProber::Penalize(const std::shared_ptr<Peer>& peer) {
  ProbeOne(peer, Request());
  MutexLock lock(mu_);
  records_[peer].penalized_until = Deadline::After(absl::Minutes(1));
}

void PeerProber::CheckWriteAccess(const std::shared_ptr<Peer>& peer) {
  const uint64_t ours = core_.position().generation;
  {
    MutexLock lock(mu_);
    Record& record = records_[peer];
    if (ours <= trusted_generation_ || !record.probe.status.ok() ||
        record.probe.generation != ours || !record.check_access_at.passed()) {
      return;
    }
    record.check_access_at = Deadline::After(absl::Seconds(30));
  }
  v1::FetchRequest check;  // With a generation and no database, only a writer gets an answer.
  check.set_generation(ours);
  SendProbe(core_, guard_, *peer->link, check, [this, ours](const auto& reply, auto /*timing*/) {
    if (!reply.ok() || reply->generation() != ours) return;
    MutexLock lock(mu_);
    trusted_generation_ = std::max(trusted_generation_, ours);
  });
}

void PeerProber::ProbeOne(const std::shared_ptr<Peer>& peer, const v1::FetchRequest& request) {
  if (peer->link->IsLastResort()) return;
  CheckWriteAccess(peer);
  {
    MutexLock lock(mu_);
    std::erase_if(records_, [](const auto& record) { return record.first.expired(); });
    if (std::exchange(records_[peer].probing, true)) return;
    ++unanswered_;
  }
  const auto note = [this, weak = std::weak_ptr(peer)](const absl::StatusOr<v1::FetchReply>& reply,
                                                       const ProbeTiming& timing) {
    MutexLock lock(mu_);
    Record& record = records_[weak];
    record.probing = false;
    record.clock = timing.clock.value_or(record.clock);
    ProbeResult& probe = record.probe;
    probe.status = reply.status();
    if (reply.ok()) {
      NoteRoundTrip(probe.round_trip, timing.round_trip);
      probe.age = AgeOf(*reply);
      probe.path.assign(reply->path().begin(), reply->path().end());
      probe.root = reply->root();
      probe.generation = reply->generation();
      probe.generation_id = reply->generation_id();
      probe.replica_children = reply->replica_children();
    }
    QS_DCHECK(unanswered_ > 0);
    if (--unanswered_ == 0) answered_.NotifyAll();
  };
  SendProbe(core_, guard_, *peer->link, request, note);
}

void PeerProber::AwaitAnswers(Deadline deadline) {
  MutexLock lock(mu_);
  while (unanswered_ > 0 && answered_.Wait(mu_, deadline)) {
  }
}

Candidate PeerProber::Recall(const std::shared_ptr<Peer>& peer) const {
  MutexLock lock(mu_);
  const auto found = records_.find(peer);
  if (found == records_.end()) return {peer, {}};
  Candidate candidate{peer, found->second.probe};
  candidate.probe.penalized = !found->second.penalized_until.passed();
  return candidate;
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
