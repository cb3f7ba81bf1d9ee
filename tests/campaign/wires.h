// The in-process network, with partitions, delays and frozen peers.
#pragma once

#include <memory>
#include <string>

#include "lib/testing/network.h"

namespace qs::campaign {

// Thread-safe. It must outlive the nodes that use it.
class Wires {
 public:
  // What befalls everything to and from one node.
  struct Trouble {
    bool frozen = false;  // Connections stay, and nothing moves until the thaw.
    absl::Duration delay = absl::ZeroDuration();
    std::string cut_from = {};  // The one peer that it cannot reach.
  };

  Wires();

  internal::Network& network() { return network_; }
  internal::Dialer DialerFor(const std::string& name);
  void Set(const std::string& name, Trouble trouble);

 private:
  struct Troubles;
  struct Route;
  class TroubledLink;
  class TroubledStream;

  internal::Network network_;
  const std::shared_ptr<Troubles> troubles_;  // Delayed replies may outlive the wires.
};

}  // namespace qs::campaign
