#pragma once

#include <string_view>

namespace qs::internal {

// Begins the message of each ResourceExhausted with which a server turns a call away before it has
// had any effect. Clients go by it, since a write that met a full disk has the same code.
inline constexpr std::string_view kServerFull = "the server is refusing ";

}  // namespace qs::internal
