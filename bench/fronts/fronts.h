// The Redis protocol and the HTTP API of `qs serve`, on loopback TCP with a token.
#pragma once

#include <cstddef>

namespace qs::bench {

// GETs of any of `keys` records, beside a Redis that holds the same.
void CompareResp(size_t keys);
// The server's CPU for a GET of a hot key, beside nginx's for a static file of the same bytes.
void CompareHttp(size_t requests);
// Each route on `keys` records, and then on ten times as many with requests ten times as large.
void TimeRoutes(size_t keys);

}  // namespace qs::bench
