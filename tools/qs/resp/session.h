// The Redis protocol on a listener's connections: pipelines and transactions.
#pragma once

#include "net/session.h"
#include "resp/service.h"

namespace qs::program {

// For one listener, which must stop before `service` is destroyed.
SessionFactory RespSessions(RespService& service);

}  // namespace qs::program
