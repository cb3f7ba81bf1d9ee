// Keeps connections from taking the descriptors that storage and health probes need.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "lib/util/mutex.h"

namespace qs::internal {

// One listener's part in the limits that <qs/listener.h> states. Thread-safe.
//
// gRPC does not say when it closes a connection. So sockets stay counted until a limit is reached,
// and only then is each descriptor asked whether it is still the same socket.
class ConnectionLimit {
 public:
  enum class Use : uint8_t { kGrpc, kOtherProtocol, kProbes };

  ConnectionLimit(size_t max_connections, Use use);
  ConnectionLimit(const ConnectionLimit&) = delete;
  ConnectionLimit& operator=(const ConnectionLimit&) = delete;
  ~ConnectionLimit();

  // Unavailable if there is no room for another connection.
  absl::Status Check();
  // Counts `socket` until it is closed, if there is room for it.
  absl::Status Admit(int socket);
  size_t Count();

  // The bytes that `peer`, as gRPC names it, has acknowledged; 0 for a unix socket. Peers that have
  // the same port are counted together.
  static uint64_t BytesTakenBy(std::string_view peer);

 private:
  struct Process;
  struct Socket {
    ino_t inode;
    uint16_t peer_port;
  };

  void ForgetClosed();
  absl::Status CheckLocked();

  const size_t max_connections_;
  const Use use_;
  // These two are guarded by the process's lock.
  absl::flat_hash_map<int, Socket> sockets_;
  Deadline look_again_at_ = Deadline::Now();
};

}  // namespace qs::internal
