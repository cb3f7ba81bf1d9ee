#include "lib/replication/parent_choice.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "lib/util/hash.h"

namespace qs::internal {

bool ParentChoice::IsDescendant(const Candidate& candidate) const {
  return std::ranges::count(candidate.probe.path, self_) > 0;
}

bool ParentChoice::IsFit(const Candidate& candidate) const {
  const ProbeResult& probe = candidate.probe;
  const bool full = replica_ && candidate.peer->listing.discovered &&
                    std::cmp_greater_equal(probe.replica_children, options_.max_children);
  return probe.status.ok() && probe.age <= options_.stale_after && !full && !probe.penalized &&
         !IsDescendant(candidate);
}

// Each hop from the root adds a sync to the lag. The hash spreads children over equal parents.
absl::Duration ParentChoice::Cost(const Candidate& candidate) const {
  const auto hops = static_cast<int64_t>(candidate.probe.path.size());
  const auto spread = static_cast<int64_t>(Hash(candidate.peer->address(), self_) % 1000);
  return candidate.probe.round_trip + hops * absl::Microseconds(500) + absl::Microseconds(spread);
}

std::vector<Candidate> ParentChoice::Order(std::vector<Candidate> candidates) const {
  // A replica that has just lost its parent still looks fresh, and so do its children.
  std::set<uint64_t> orphans;
  uint64_t latest = 0;
  for (const auto& [peer, probe] : candidates) {
    if (probe.status.ok()) latest = std::max(latest, probe.generation);
    if (probe.status.ok() && probe.path.size() == 1 && !probe.root) {
      orphans.insert(probe.path.front());
    }
  }
  std::erase_if(candidates, [this](const Candidate& c) {
    return c.peer->listing.discovered && (!c.probe.status.ok() || IsDescendant(c));
  });
  std::ranges::sort(candidates, {}, [&](const Candidate& c) {
    const Listing& listing = c.peer->listing;
    const bool orphaned = !c.probe.path.empty() && orphans.contains(c.probe.path.front());
    const bool replaced = c.probe.generation != 0 && c.probe.generation < latest;
    return std::tuple(c.peer->link->IsLastResort(), replaced, listing.discovered && !IsFit(c),
                      listing.discovered && orphaned, listing.order, listing.endpoint.remote,
                      Cost(c));
  });
  return candidates;
}

std::optional<Candidate> ParentChoice::Later(uint64_t generation,
                                             const std::vector<Candidate>& candidates) const {
  for (const Candidate& other : Order(candidates)) {
    const ProbeResult& probe = other.probe;
    if (probe.status.ok() && probe.generation > generation && !probe.penalized &&
        !IsDescendant(other)) {
      return other;
    }
  }
  return std::nullopt;
}

std::optional<Candidate> ParentChoice::Better(const Candidate& parent, bool overflowing,
                                              const std::vector<Candidate>& candidates) const {
  const Listing& ours = parent.peer->listing;
  // A parent that discovery no longer lists is draining, or has failed its health check.
  const bool delisted = std::ranges::count(candidates, parent.peer, &Candidate::peer) == 0;
  for (const Candidate& other : Order(candidates)) {
    if (other.peer == parent.peer || other.peer->link->IsLastResort() || !IsFit(other)) continue;
    if (parent.peer->link->IsLastResort() || overflowing) return other;
    const Listing& theirs = other.peer->listing;
    if (!delisted && (!ours.discovered || theirs.order != ours.order || !parent.probe.status.ok()))
      continue;
    // Replicas that move at once cannot close a cycle if each moves only under one that comes
    // before it by depth and id.
    const std::vector<uint64_t>& path = other.probe.path;
    if (replica_ && (path.empty() || std::pair(path.size(), path.back()) >
                                         std::pair(parent.probe.path.size() + 1, self_))) {
      continue;
    }
    if (delisted || std::pair(theirs.endpoint.remote, Cost(other) * 3 / 2 + absl::Milliseconds(2)) <
                        std::pair(ours.endpoint.remote, Cost(parent))) {
      return other;
    }
  }
  return std::nullopt;
}

}  // namespace qs::internal
