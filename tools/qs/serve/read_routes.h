// GET on /v1/kv and /v1/first.
#pragma once

#include "absl/status/statusor.h"
#include "http/message.h"
#include "qs/front_end.h"
#include "qs/node.h"

namespace qs::program {

// These two never block, so the server's thread tries them first. They return false if memory lacks
// the answer or the request is wrong, and the request must then go to the two below. `position`
// must have been taken before `memory` was made.
bool ReadKeyFromMemory(MemoryReader& memory, const HttpRequest& request, const Position& position,
                       HttpResponse& response);
bool ReadFirstFromMemory(MemoryReader& memory, const HttpRequest& request, const Position& position,
                         HttpResponse& response);

// These two may wait for the disk or a fetch. `missed` says that an earlier attempt had to start a
// fetch, so the response reports a cache miss even if the value has arrived since.
absl::StatusOr<HttpResponse> ReadKey(Node& node, const HttpRequest& request,
                                     const ReadOptions& options, bool missed);
absl::StatusOr<HttpResponse> ReadFirst(Node& node, const HttpRequest& request,
                                       const ReadOptions& options);

}  // namespace qs::program
