// What client and server agree on about a standing stream: a call that carries one request after
// another, each with one reply.
#pragma once

namespace qs::internal {

// A trailer. With it, the status that ends the call answers the last request. Without it, the call
// may have ended before that request was sent.
inline constexpr const char* kRefusedKey = "qs-refused";

}  // namespace qs::internal
