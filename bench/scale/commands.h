// How the time of each command of the qs program grows with the data.
#pragma once

#include <cstddef>

namespace qs::bench {

// Times every command on `keys` keys and on ten times as many.
void TimeCommands(size_t keys);

}  // namespace qs::bench
