// GET /v1/watch: the changes under a prefix, as a stream of JSON Lines.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "http/message.h"
#include "qs/node.h"
#include "util/worker_pool.h"

namespace qs::program {

// The watches of one listener. One that waits, for a write or for its client, holds no thread.
// Thread-safe.
class WatchStreams {
 public:
  WatchStreams() = default;
  WatchStreams(const WatchStreams&) = delete;
  WatchStreams& operator=(const WatchStreams&) = delete;
  ~WatchStreams();

  // The stream ends with an error once `check_access` fails. It is asked before each part.
  absl::StatusOr<HttpResponse> Open(Node& node, const HttpRequest& request,
                                    std::function<absl::Status()> check_access);

  // Sends the heartbeats and ends the streams that are due. Call it on the server's thread.
  void Tick();
  // From the next tick on, every stream ends with its cursor.
  void Release() { released_ = true; }

 private:
  class Stream;

  void Schedule(std::weak_ptr<Stream> stream);

  std::mutex mu_;  // Never held across a call of the library.
  std::list<std::weak_ptr<Stream>> streams_;
  std::atomic<bool> released_ = false;
  bool stopped_ = false;
  WorkerPool readers_{4};  // They read the log, and never wait for a write or a fetch.
};

}  // namespace qs::program
