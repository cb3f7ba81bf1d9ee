#include "lib/attach/node_link.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

#include "lib/attach/clock.h"
#include "lib/attach/errors.h"
#include "lib/memory/mapping.h"

namespace qs::internal::attach {
namespace {

// While the node is dead, a successor is looked for this often, and given this long to answer.
constexpr int64_t kLookPeriod = 10 * kMillisecond;
constexpr int64_t kGreetingTime = 100 * kMillisecond;

int Busy() { return Fail(kTryAgain, "the node is being replaced"); }

}  // namespace

class NodeLink::Lock {
 public:
  // With a deadline that has passed, it takes the lock only if that is free. No holder waits for
  // longer than kGreetingTime.
  Lock(ProcessState& process, int64_t deadline)
      : mu_(process.mu),
        held_((Now() < deadline ? pthread_mutex_lock(&mu_) : pthread_mutex_trylock(&mu_)) == 0) {}
  Lock(const Lock&) = delete;
  ~Lock() {
    if (held_) pthread_mutex_unlock(&mu_);
  }

  bool held() const { return held_; }

 private:
  pthread_mutex_t& mu_;
  const bool held_;
};

NodeLink::~NodeLink() {
  if (process_ == nullptr) return;
  CloseIdle();
  if (process_->greeting_socket != 0) close(process_->greeting_socket - 1);
  munmap(process_, sizeof(ProcessState));
  while (latest_ != nullptr) {
    latest_->Unmap();
    free(std::exchange(latest_, latest_->previous));
  }
}

int NodeLink::Open(std::string_view path, std::string_view database, int64_t deadline) {
  address_.sun_family = AF_UNIX;
  char* to = address_.sun_path;
  const bool absolute = !path.empty() && path.front() == '/';
  // The path is made absolute, since a daemon changes its directory and must still find a
  // successor.
  if (!absolute && getcwd(to, sizeof(address_.sun_path)) != nullptr) {
    to += strlen(to);
    *to++ = '/';
  }
  if (path.empty() || path.size() >= static_cast<size_t>(std::end(address_.sun_path) - to) ||
      (to == address_.sun_path && !absolute)) {
    return Fail(QS_INVALID, "a socket's absolute path must have from 1 to %zu bytes",
                sizeof(address_.sun_path) - 1);
  }
  std::ranges::copy(path, to);
  if (database.size() >= database_.size())
    return Fail(QS_INVALID, "the database's name is too long");
  std::ranges::copy(database, database_.begin());

  char* const page = MapZeros(nullptr, sizeof(ProcessState), PROT_READ | PROT_WRITE);
  if (page != nullptr) process_ = new (page) ProcessState{};
  if (page == nullptr || madvise(page, sizeof(ProcessState), MADV_WIPEONFORK) != 0) {
    return FailWithErrno(QS_EXHAUSTED, "map memory for", this->path());
  }
  Connection connection;
  Welcome welcome;
  const int code = Connect(nullptr, deadline, connection, welcome);
  return code != QS_OK ? code : Adopt(welcome);
}

int NodeLink::Choose(int64_t deadline, const Session*& session) {
  session = current();
  if (session != nullptr &&
      (!session->mapped() || session->owner_alive() || Now() < process_->looked_until)) {
    return QS_OK;
  }
  const Lock lock(*process_, deadline);
  if (!lock.held()) return Busy();
  int code = QS_OK;
  if (current() == nullptr || (current() == session && Now() >= process_->looked_until)) {
    code = LookForSuccessor(deadline);
  }
  session = current();
  if (session == nullptr) return code != QS_OK ? code : Busy();
  // The dead node's memory goes on answering, except for a moment after a successor has been
  // greeted, whose answers would be newer.
  const bool undecided =
      process_->greeting_socket != 0 && Now() < process_->greeted_at + kGreetingTime;
  if (undecided) return Busy();
  if (code != QS_OK) process_->looked_until = Now() + kLookPeriod;
  return QS_OK;
}

int NodeLink::LookForSuccessor(int64_t deadline) {
  Connection connection(std::exchange(process_->greeting_socket, 0) - 1);
  // An earlier call may have sent a greeting and left without its reply. If that was long ago, the
  // node that replied may have died since, so the greeting is sent anew.
  if (connection.is_open() && Now() > process_->greeted_at + kSecond && connection.AwaitReply(0)) {
    connection.Close();
  }
  if (!connection.is_open()) {
    process_->greeted_at = Now();
    if (const int code = connection.Greet(address_, database_.data(), 0)) return code;
  }
  if (!connection.AwaitReply(std::min(deadline, process_->greeted_at + kGreetingTime))) {
    process_->greeting_socket = connection.Release() + 1;
    return Fail(kTryAgain, "the node did not reply");
  }
  Welcome welcome;
  const int code = connection.ReceiveWelcome(welcome, process_->greeted_at, /*deadline=*/0);
  if (code != QS_OK) return code;
  return current() != nullptr && current()->owner == welcome.greeting.owner ? Busy()
                                                                            : Adopt(welcome);
}

int NodeLink::Connect(const Session* session, int64_t deadline, Connection& connection,
                      Welcome& welcome) {
  const int64_t greeted_at = Now();
  const int code = connection.Greet(address_, database_.data(), session ? session->owner : 0);
  return code != QS_OK ? code : connection.ReceiveWelcome(welcome, greeted_at, deadline);
}

int NodeLink::Borrow(const Session& session, int64_t deadline, Connection& connection) {
  for (std::atomic<uint64_t>& slot : process_->idle) {
    const uint64_t idle = slot.load(std::memory_order_relaxed) != 0 ? slot.exchange(0) : 0;
    if (idle == 0) continue;
    connection.Reset(static_cast<int>(idle & UINT32_MAX));
    if (idle >> 32 == session.serial) return QS_OK;
  }
  Welcome welcome;
  if (const int code = Connect(&session, deadline, connection, welcome)) return code;
  if (welcome.greeting.owner == session.owner) return QS_OK;
  connection.Close();
  const Lock lock(*process_, kNoLimit);
  // Another node has answered. It is adopted only if no other thread has changed the session
  // meanwhile, because that thread may have moved on to an even later node.
  const int code = current() == &session ? Adopt(welcome) : QS_OK;
  return code != QS_OK ? code : Busy();
}

int NodeLink::Return(const Session& session, const Reply& reply, Connection& connection) {
  if (!session.mapped() && reply.ready != 0) {
    const Lock lock(*process_, kNoLimit);
    const bool further =
        std::pair(reply.generation, reply.node_index) >= std::pair(floor_.generation, floor_.index);
    if (current() == &session && (further || reply.database != floor_.database)) {
      floor_ = {reply.database, reply.generation, 0, reply.node_index, 1};
    }
  }
  if (!IsCurrent(&session)) return Busy();
  const int socket = connection.Release();
  for (std::atomic<uint64_t>& slot : process_->idle) {
    uint64_t empty = 0;
    if (slot.compare_exchange_strong(empty, uint64_t{session.serial} << 32 | socket)) return QS_OK;
  }
  close(socket);
  return QS_OK;
}

// A node of another database is taken as it is: its operator has started afresh.
int NodeLink::CheckNotBehind(const Reply& candidate) {
  if (floor_.ready == 0) return QS_OK;
  if (candidate.ready == 0) return Fail(kTryAgain, "the new node has not caught up yet");
  if (candidate.database != floor_.database ||
      std::pair(candidate.generation, candidate.node_index) >=
          std::pair(floor_.generation, floor_.index)) {
    return QS_OK;
  }
  return Fail(kTryAgain,
              "the new node is at index %" PRIu64 " of generation %" PRIu64
              ", behind the index %" PRIu64 " of generation %" PRIu64 " that this reader has seen",
              candidate.node_index, candidate.generation, floor_.index, floor_.generation);
}

int NodeLink::Adopt(const Welcome& welcome) {
  const auto check = [&](const Session* old) {
    if (old != nullptr && old->mapped()) floor_ = old->header->position();
    return CheckNotBehind(welcome.reply);
  };
  const Session* const old = current();
  if (const int code = check(old)) return code;
  void* const memory = malloc(sizeof(Session));
  if (memory == nullptr) return Fail(QS_EXHAUSTED, "there is no memory for the new node");
  // From here on no answer from the old memory counts. Its node may be alive and have gone further
  // since the first check, so that is made again.
  current_ = nullptr;
  if (const int code = check(old)) {
    current_ = old;
    free(memory);
    return code;
  }
  CloseIdle();
  auto* const session = new (memory) Session{.owner = welcome.greeting.owner,
                                             .serial = latest_ != nullptr ? latest_->serial + 1 : 1,
                                             .clock_shift = welcome.clock_shift,
                                             .default_max_age = welcome.greeting.max_age_micros,
                                             .previous = latest_};
  const int code = session->Map(welcome);
  if (code != QS_OK && latest_ != nullptr && latest_->region.start == session->region.start) {
    free(memory);  // It has no addresses of its own to keep.
    return code;
  }
  latest_ = session;
  if (code == QS_OK) current_ = session;
  process_->looked_until = 0;
  return code;
}

void NodeLink::CloseIdle() {
  for (std::atomic<uint64_t>& slot : process_->idle) {
    if (const uint64_t idle = slot.exchange(0); idle != 0)
      close(static_cast<int>(idle & UINT32_MAX));
  }
}

}  // namespace qs::internal::attach
