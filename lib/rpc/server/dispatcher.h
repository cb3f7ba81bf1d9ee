// Takes a server's calls from one completion queue, and starts their methods.
#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <cstddef>
#include <list>
#include <memory>
#include <vector>

#include "lib/rpc/server/call.h"
#include "lib/util/latch.h"

namespace qs::internal {

// Thread-safe.
class Dispatcher {
 public:
  Dispatcher(ServerParts& server, grpc::AsyncGenericService& service,
             std::unique_ptr<grpc::ServerCompletionQueue> queue);
  // If it has begun to accept, gRPC's server must have been shut down.
  ~Dispatcher() { Stop(); }

  absl::Status StartThread() { return loop_->Start(); }
  // Call it once gRPC's server has started.
  void BeginAccepting();
  // Tells every call that the server is shutting down.
  void NoteShutdown();
  // Waits for every call to end. Call it after shutting down gRPC's server.
  void Stop();

  // `stats` has an element for each of Methods().
  void AddTo(std::vector<MethodStats>& stats) const;

 private:
  using Calls = std::list<std::shared_ptr<Call>>;

  void Accept();
  void Dispatch(Calls::iterator call);
  void Remove(Calls::iterator call);

  ServerParts& server_;
  grpc::AsyncGenericService& service_;
  const std::shared_ptr<EventLoop> loop_;
  bool accepting_ = false;
  Latch drained_;

  // The rest belongs to the loop's thread.
  Sweeper sweeper_{*loop_};
  std::vector<MethodCounters> counters_;  // For each of Methods(), and then for unknown ones.
  Calls calls_;                           // Includes those that gRPC has yet to give.
};

}  // namespace qs::internal
