// Four attached readers while their `qs serve` is stopped or killed, and started again.
#pragma once

#include "bench/compare/goals.h"

namespace qs::bench {

void MeasureRestarts(Goals& goals);

}  // namespace qs::bench
