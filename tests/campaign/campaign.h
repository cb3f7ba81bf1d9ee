// A workload, and one fault after another.
#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "tests/campaign/fleet.h"

namespace qs::campaign {

// Prints --seed and returns it. Call it first, so that an abort or a hang leaves the seed behind.
uint64_t AnnounceSeed();

// Runs until `count` faults called `fault`, or of any name if that is empty, have been injected. A
// fault begins about once every `pace`, and lasts for a few times that. Then it stops the nodes and
// prints what it counted, as lines of "KIND<tab>NAME<tab>COUNT". A breach fails the current test.
void RunCampaign(Fleet& fleet, absl::Duration pace, const std::string& fault, uint64_t count);

}  // namespace qs::campaign
