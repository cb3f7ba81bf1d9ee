// Holds threads up for 1 ms to 2 s, as a busy scheduler would. Most pauses are short.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "tests/campaign/dice.h"

namespace qs::campaign {

// Stops a few of this process's other threads at whatever instruction they have reached, which may
// be inside a lock-free read. It does not wait for them.
void StarveSomeThreads(Dice& dice);

// Has the next thread that reaches one of the library's test points pause there. False in a build
// that has none.
bool PauseAtATestPoint(uint64_t seed);
std::map<std::string, uint64_t> TestPointsReached();

}  // namespace qs::campaign
