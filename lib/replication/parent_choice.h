// Ranks upstreams as parents, by what probes have shown of them. It has no I/O and no clock.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "lib/replication/peer_set.h"
#include "qs/node.h"

namespace qs::internal {

// What the last probe of a peer showed.
struct ProbeResult {
  absl::Status status = absl::UnavailableError("it has not answered yet");
  absl::Duration round_trip = {};
  absl::Duration age = {};
  std::vector<uint64_t> path = {};  // From the top of its tree to itself.
  uint32_t replica_children = 0;
  bool root = false;
  uint64_t generation = 0;
  uint64_t generation_id = 0;
  bool penalized = false;  // It answers probes, but a recent attempt to follow it was refused.
};

struct Candidate {
  std::shared_ptr<Peer> peer;
  ProbeResult probe;
};

// Listed addresses are tried in order. Among those that one name stands for, the nearest that can
// be a parent is chosen: in this site before another, then by round trip.
class ParentChoice {
 public:
  ParentChoice(uint64_t self, bool replica, FollowOptions options)
      : self_(self), replica_(replica), options_(options) {}

  // Best first. Discovered peers that did not answer, or that follow this node, are left out.
  std::vector<Candidate> Order(std::vector<Candidate> candidates) const;

  // A candidate that is clearly better than `parent`, if there is one. Any fit one will do
  // for a node that is `overflowing` its parent, or whose parent is no longer a candidate.
  std::optional<Candidate> Better(const Candidate& parent, bool overflowing,
                                  const std::vector<Candidate>& candidates) const;

  // The candidate of the latest generation, if that is later than `generation`.
  std::optional<Candidate> Later(uint64_t generation,
                                 const std::vector<Candidate>& candidates) const;

  // It answers, is fresh, has room and would close no cycle.
  bool IsFit(const Candidate& candidate) const;

 private:
  bool IsDescendant(const Candidate& candidate) const;
  absl::Duration Cost(const Candidate& candidate) const;

  const uint64_t self_;
  const bool replica_;
  const FollowOptions options_;
};

}  // namespace qs::internal
