// The nodes behind a list of addresses, each with its link.
#pragma once

#include <algorithm>

#include "lib/discovery/endpoint_pool.h"
#include "lib/replication/link.h"

namespace qs::internal {

using PeerSet = EndpointPool<Link>;
using Peer = PeerSet::Peer;
using Peers = PeerSet::Peers;

// The estimate falls at once and rises slowly, so that it shows the network's delay and not a busy
// moment at either end.
inline void NoteRoundTrip(absl::Duration& estimate, absl::Duration sample) {
  const bool first = estimate == absl::ZeroDuration();
  estimate = first ? sample : std::min(sample, estimate + estimate / 4);
}

}  // namespace qs::internal
