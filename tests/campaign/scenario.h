// What a seed chooses for a campaign: the data, the tree of nodes and their settings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "tests/campaign/fleet.h"

namespace qs::campaign {

struct Scenario {
  // What needs a path or a callback is left for the fleet to fill in.
  struct Member {
    NodeSpec spec;
    bool discovers = false;
    bool publishes = false;
    bool follows_archive = false;
  };

  static Scenario Draw(uint64_t seed);
  std::string Describe() const;

  size_t keys = kBusyKeys;
  WriteMix writes;
  std::vector<Member> members;  // The root comes first.
  absl::Duration archive_retention;
  bool archive_cache = false;
};

}  // namespace qs::campaign
