// The sockets and the thread behind qs::Listener.
#pragma once

#include <memory>

#include "qs/listener.h"

namespace qs::internal {

absl::StatusOr<std::unique_ptr<Listener>> OpenListener(const ListenerOptions& options);
// The same, with a share of the connections that other listeners cannot take.
absl::StatusOr<std::unique_ptr<Listener>> OpenGrpcListener(const ListenerOptions& options);

}  // namespace qs::internal
