// PUT and DELETE on /v1/kv, and POST on /v1/batch.
#pragma once

#include "http/message.h"
#include "qs/node.h"
#include "qs/security.h"

namespace qs::program {

// Both block until the write is durable.
HttpResponse WriteKey(Node& node, const Grant& grant, const HttpRequest& request);
HttpResponse WriteBatch(Node& node, const Grant& grant, const HttpRequest& request);

}  // namespace qs::program
