#pragma once

#include "lib/proxy/lru_eviction.h"  // IWYU pragma: export
