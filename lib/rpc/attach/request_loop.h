// Serves the connections of attached readers.
#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "lib/rpc/attach/answers.h"
#include "lib/util/descriptor.h"
#include "lib/util/mutex.h"
#include "lib/util/read_limiter.h"

namespace qs::internal::attach {

// The thread that receives a request also answers it, since handing it on would take longer than a
// read from the disk's cache. Another thread is started whenever none is left waiting, and ends
// when it is no longer needed. No thread ever waits for a reader. Thread-safe.
class RequestLoop {
 public:
  static absl::StatusOr<std::unique_ptr<RequestLoop>> Start(const AttachedDatabases& databases);
  // Waits for the reads in progress.
  ~RequestLoop();

  void Add(Descriptor socket);
  // Drops the readers that have long been in the midst of a message. Call it now and then.
  void DropStalled();

 private:
  struct Peer;

  RequestLoop(const AttachedDatabases& databases, Descriptor events, Descriptor stop);

  absl::Status StartWorker();
  void Work();
  // These return the events to wait for next, or 0 to close the connection.
  uint32_t Serve(Peer& peer);
  uint32_t Flush(Peer& peer, const Descriptor& tables_file);
  // Notes the bytes that are held for the peer while it is awaited. False if they are too many.
  bool Hold(Peer& peer, size_t bytes);
  void Watch(Peer& peer, int operation, uint32_t events);
  void Remove(Peer& peer);

  const AttachedDatabases& databases_;
  const Descriptor events_;
  const Descriptor stop_;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> waiting_workers_ = 0;
  std::atomic<size_t> held_bytes_ = 0;
  ReadLimiter read_memory_;  // For answers in the making. Those being sent are in `held_bytes_`.

  Mutex mu_;
  CondVar worker_ended_;
  int workers_ ABSL_GUARDED_BY(mu_) = 0;
  std::map<Peer*, std::unique_ptr<Peer>> peers_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal::attach
