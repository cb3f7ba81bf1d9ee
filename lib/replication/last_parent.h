// A replica's directory remembers its parent, so that after a promote it knows whom to tell.
#pragma once

#include <optional>

#include "lib/db/core.h"
#include "lib/discovery/address_book.h"

namespace qs::internal {

void RememberParent(const Core& core, const Endpoint& parent);
std::optional<Endpoint> RecallParent(const Directory& directory);
void ForgetParent(const Directory& directory);

}  // namespace qs::internal
