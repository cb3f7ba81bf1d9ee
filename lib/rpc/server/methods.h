// The methods that a server has. The protos say what each does.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "lib/rpc/reached.h"
#include "lib/rpc/server/call.h"
#include "lib/rpc/standing_stream.h"

namespace qs::v1 {
class ReadOptions;
}

namespace qs::internal {

struct Method {
  // What is checked before the method runs.
  enum class Gate : uint8_t {
    kNone,
    kStatus,  // The right to read.
    kRead,    // The same, and that the node is not a deposed root.
    kWrite,   // The right to write, if only under some prefixes.
  };

  std::string_view path;
  Gate gate;
  Lane lane;
  Coroutine (*run)(Call&);
};

std::span<const Method> Methods();
// Runs the method if the call passes its gate, and the node has reached what the caller has seen.
Coroutine Serve(Call& call, const Method& method);

// read_methods.cc
Coroutine ServeGet(Call& call);
Coroutine ServeGetStream(Call& call);
Coroutine ServeMultiGet(Call& call);
Coroutine ServeGetFirst(Call& call);
// Also logs the read if it is traced. The result points into the call and `message`.
ReadOptions ReadOptionsOf(Call& call, const v1::ReadOptions& message, ReadOptions defaults = {});
// For a read that memory cannot answer: counts it towards max_calls, and meters it.
absl::Status BeginSlowRead(Call& call, ReadLimiter::Replies replies = ReadLimiter::Replies::kOne);

// scan_methods.cc
Coroutine ServeScan(Call& call);
Coroutine ServeOpenScanner(Call& call);
Coroutine ServeOpenSnapshot(Call& call);

// watch_methods.cc
Coroutine ServeWatch(Call& call);
Coroutine ServeWaitFor(Call& call);
// Fails unless the node is at or beyond `wanted`, or gets there in a moment. Sets `here`.
Coroutine AwaitReached(Call& call, Reached wanted, Reached& here);
// What to tell a caller that was admitted at `here`, so that it covers all that was read since.
std::string EncodeShown(Core& core, Reached here);

// history_methods.cc
Coroutine ServeHistory(Call& call);
Coroutine ServeDiff(Call& call);
Coroutine ServeListWrites(Call& call);
Coroutine ServeDigest(Call& call);

// write_methods.cc
Coroutine ServeCommit(Call& call);
Coroutine ServeCommitStream(Call& call);
Coroutine ServeRevert(Call& call);
Coroutine ServeGetTicket(Call& call);

// status_methods.cc
Coroutine ServeStats(Call& call);
Coroutine ServeListDatabases(Call& call);
Coroutine ServeHealthCheck(Call& call);
Coroutine ServeHealthWatch(Call& call);
Coroutine ServeReflection(Call& call);

// replication_methods.cc
Coroutine ServeFollow(Call& call);
Coroutine ServeFetch(Call& call);
Coroutine ServeFetchStream(Call& call);
Coroutine ServeExchangeGeneration(Call& call);
Coroutine ServePromote(Call& call);

// Answers the requests of a standing stream in turn, until one fails.
template <typename Request>
Coroutine AnswerEach(Call& call, Coroutine (*answer)(Call&, Request&)) {
  Request request;
  bool arrived = false;
  QS_CO_RETURN_IF_ERROR(co_await call.TryRead(request, arrived, /*idle=*/false));
  while (arrived) {
    absl::Status status = co_await answer(call, request);
    if (!status.ok()) {
      call.context().AddTrailingMetadata(kRefusedKey, "");
      co_return status;
    }
    // An idle stream must not keep the memory of a large request.
    if (call.request_bytes() > kMaxKeyBytes) Request().Swap(&request);
    QS_CO_RETURN_IF_ERROR(co_await call.NextRequest(request, arrived));
  }
  co_return absl::OkStatus();
}

}  // namespace qs::internal
