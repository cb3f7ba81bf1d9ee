// Keeps a reader attached to whichever node serves its socket, and never lets it go back in time.
#pragma once

#include <pthread.h>
#include <sys/un.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

#include "lib/attach/connection.h"
#include "lib/attach/session.h"

namespace qs::internal::attach {

// Functions that return an int give QS_OK, an error, or kTryAgain. Thread-safe.
class NodeLink {
 public:
  NodeLink() = default;
  NodeLink(const NodeLink&) = delete;
  ~NodeLink();

  int Open(std::string_view path, std::string_view database, int64_t deadline);
  const char* path() const { return address_.sun_path; }

  // Null during a change of session. An answer counts only if its session IsCurrent afterwards.
  const Session* current() const { return current_.load(std::memory_order_acquire); }
  bool IsCurrent(const Session* session) const {
    std::atomic_thread_fence(std::memory_order_acquire);
    return current_.load(std::memory_order_relaxed) == session;
  }

  // The session whose memory may be read now. If the node has died, it first looks for a successor.
  int Choose(int64_t deadline, const Session*& session);

  // A connection to the node of `session`.
  int Borrow(const Session& session, int64_t deadline, Connection& connection);
  // Call it after the whole of `reply` has been read, and use that only if this succeeds.
  int Return(const Session& session, const Reply& reply, Connection& connection);

 private:
  // What must not pass to a forked child, which finds it zeroed. The child leaves the sockets that
  // it inherits open, since it may have closed them and reused their numbers.
  struct ProcessState {
    pthread_mutex_t mu;  // Guards the two below, `latest_` and `floor_`.
    // A connection whose greeting a possible successor has not yet answered, plus 1.
    int greeting_socket;
    int64_t greeted_at;
    // Until then the memory of a dead node may be read without another look.
    std::atomic<int64_t> looked_until;
    // Each is 0, or has a session's serial in its upper half and a socket in the lower.
    std::array<std::atomic<uint64_t>, 32> idle;
  };
  class Lock;

  int LookForSuccessor(int64_t deadline);
  int Connect(const Session* session, int64_t deadline, Connection& connection, Welcome& welcome);
  // These need the lock.
  int Adopt(const Welcome& welcome);
  int CheckNotBehind(const Reply& candidate);
  void CloseIdle();

  std::atomic<const Session*> current_ = nullptr;
  Session* latest_ = nullptr;
  HistoryPosition floor_;  // The furthest that this reader may have been shown.
  ProcessState* process_ = nullptr;
  sockaddr_un address_{};
  std::array<char, 256> database_{};
};

}  // namespace qs::internal::attach
