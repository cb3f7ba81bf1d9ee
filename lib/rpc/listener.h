// The sockets and the thread behind qs::Listener.
#pragma once

#include <memory>

#include "qs/listener.h"

namespace qs::internal {

absl::StatusOr<std::unique_ptr<Listener>> OpenListener(const ListenerOptions& options);

}  // namespace qs::internal
