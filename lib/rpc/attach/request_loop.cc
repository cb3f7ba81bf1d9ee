#include "lib/rpc/attach/request_loop.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <string>
#include <utility>

#include "lib/attach/errors.h"
#include "lib/util/status.h"
#include "lib/util/thread.h"

namespace qs::internal::attach {
namespace {

constexpr int kMostWorkers = 256;
constexpr int kIdleWorkerMillis = 10'000;
// For readers that are in the midst of a message. One may exceed the bytes if it is the only one.
constexpr size_t kMostHeldBytes = size_t{256} << 20;
constexpr absl::Duration kLongestStall = absl::Seconds(10);

ssize_t SendWithFiles(int socket, std::string_view bytes, const std::array<int, 2>& files) {
  iovec part = {const_cast<char*>(bytes.data()), bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(files))> control = {};
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  message.msg_control = control.data();
  message.msg_controllen = control.size();
  cmsghdr* const rights = CMSG_FIRSTHDR(&message);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(files));
  std::memcpy(CMSG_DATA(rights), files.data(), sizeof(files));
  return sendmsg(socket, &message, MSG_NOSIGNAL);
}

bool HasHungUp(const Descriptor& socket) {
  pollfd state = {socket.get(), POLLRDHUP, 0};
  return poll(&state, 1, 0) > 0;
}

// Tells a read that waits for memory when its answer is no longer wanted. The read gives that
// memory back before its reader could be slow to take the answer, so the reader is never abandoned.
class AskingReader final : public ReadLimiter::Caller {
 public:
  AskingReader(const Descriptor& socket, const std::atomic<bool>& stopping)
      : socket_(socket), stopping_(stopping) {}

  bool Left() override { return stopping_ || HasHungUp(socket_); }
  uint64_t BytesTaken() override { return 0; }
  void Abandon() override {}

 private:
  const Descriptor& socket_;
  const std::atomic<bool>& stopping_;
};

}  // namespace

// It belongs to the one worker that its event has woken.
struct RequestLoop::Peer {
  const Descriptor socket;
  const AttachedDatabase* database = nullptr;
  std::string input = {};
  std::string output = {};
  size_t sent = 0;
  size_t held_bytes = 0;
  std::atomic<Deadline> stall_ends = Deadline::Never();
};

absl::StatusOr<std::unique_ptr<RequestLoop>> RequestLoop::Start(
    const AttachedDatabases& databases) {
  Descriptor events(epoll_create1(EPOLL_CLOEXEC));
  Descriptor stop(eventfd(0, EFD_CLOEXEC));
  epoll_event stopped = {EPOLLIN, {nullptr}};
  if (!events.is_open() || !stop.is_open() ||
      epoll_ctl(events.get(), EPOLL_CTL_ADD, stop.get(), &stopped) != 0) {
    return absl::ResourceExhaustedError("cannot serve attached readers: " + LastError());
  }
  std::unique_ptr<RequestLoop> loop(new RequestLoop(databases, std::move(events), std::move(stop)));
  QS_RETURN_IF_ERROR(loop->StartWorker());
  return loop;
}

RequestLoop::RequestLoop(const AttachedDatabases& databases, Descriptor events, Descriptor stop)
    : databases_(databases), events_(std::move(events)), stop_(std::move(stop)) {}

RequestLoop::~RequestLoop() {
  stopping_ = true;
  eventfd_write(stop_.get(), 1);
  MutexLock lock(mu_);
  while (workers_ > 0) worker_ended_.Wait(mu_);
}

absl::Status RequestLoop::StartWorker() {
  MutexLock lock(mu_);
  if (workers_ == kMostWorkers || stopping_) return absl::OkStatus();
  ++waiting_workers_;
  absl::Status status = StartDetachedThread("qs-attach-read", [this] {
    Work();
    MutexLock ending(mu_);
    --workers_;
    worker_ended_.NotifyAll();
  });
  if (status.ok()) {
    ++workers_;
  } else {
    --waiting_workers_;
  }
  return status;
}

void RequestLoop::Work() {
  while (!stopping_) {
    epoll_event event{};
    const int count = epoll_wait(events_.get(), &event, 1, kIdleWorkerMillis);
    if (int waiting = waiting_workers_;
        count == 0 && waiting > 1 &&
        waiting_workers_.compare_exchange_strong(waiting, waiting - 1)) {
      return;
    }
    if (count <= 0 || event.data.ptr == nullptr) continue;
    // Without another thread, requests only wait their turn.
    if (--waiting_workers_ == 0) StartWorker().IgnoreError();
    Peer& peer = *static_cast<Peer*>(event.data.ptr);
    const uint32_t events = peer.output.empty() ? Serve(peer) : Flush(peer, Descriptor());
    ++waiting_workers_;
    events != 0 ? Watch(peer, EPOLL_CTL_MOD, events) : Remove(peer);
  }
}

uint32_t RequestLoop::Serve(Peer& peer) {
  std::array<char, 16384> buffer;
  const ssize_t received = recv(peer.socket.get(), buffer.data(), buffer.size(), 0);
  if (received <= 0) return received < 0 && MustWait() ? uint32_t{EPOLLIN} : 0;
  std::string_view input(buffer.data(), received);
  if (!peer.input.empty()) input = peer.input.append(input);

  Request request;
  if (input.size() >= sizeof(request)) {
    std::memcpy(&request, input.data(), sizeof(request));
    if (!IsPlausible(request) || input.size() > sizeof(request) + request.bytes) return 0;
  }
  if (input.size() < sizeof(request) + request.bytes) {
    if (peer.input.empty()) peer.input = input;
    return Hold(peer, peer.input.size()) ? uint32_t{EPOLLIN} : 0;
  }
  AskingReader reader(peer.socket, stopping_);
  const ReadLimiter::Claim claim(read_memory_, &reader);
  std::optional<Answer> answer =
      AnswerRequest(databases_, peer.database, request, input.substr(sizeof(request)),
                    [&] { return !reader.Left(); });
  if (!answer || stopping_) return 0;
  std::string().swap(peer.input);
  peer.output = std::move(answer->bytes);
  return Flush(peer, answer->tables_file);
}

uint32_t RequestLoop::Flush(Peer& peer, const Descriptor& tables_file) {
  const std::string_view rest = std::string_view(peer.output).substr(peer.sent);
  const int socket = peer.socket.get();
  const ssize_t sent =
      tables_file.is_open()
          ? SendWithFiles(socket, rest, {tables_file.get(), peer.database->samples_file().get()})
          : send(socket, rest.data(), rest.size(), MSG_NOSIGNAL);
  if (sent < 0 && (!MustWait() || tables_file.is_open())) return 0;
  peer.sent += std::max<ssize_t>(sent, 0);
  if (peer.sent < peer.output.size())
    return Hold(peer, peer.output.size()) ? uint32_t{EPOLLOUT} : 0;
  std::string().swap(peer.output);
  peer.sent = 0;
  Hold(peer, 0);
  return EPOLLIN;
}

bool RequestLoop::Hold(Peer& peer, size_t bytes) {
  const size_t before = std::exchange(peer.held_bytes, bytes);
  if (bytes == 0 && before == 0) return true;
  peer.stall_ends = bytes == 0 ? Deadline::Never() : Deadline::After(kLongestStall);
  const size_t total = held_bytes_ += bytes - before;
  return bytes <= before || total <= std::max(kMostHeldBytes, bytes);
}

void RequestLoop::Watch(Peer& peer, int operation, uint32_t events) {
  epoll_event event = {events | EPOLLONESHOT, {&peer}};
  if (epoll_ctl(events_.get(), operation, peer.socket.get(), &event) != 0) Remove(peer);
}

void RequestLoop::Add(Descriptor socket) {
  std::unique_ptr<Peer> owner(new Peer{std::move(socket)});
  Peer& peer = *owner;
  {
    MutexLock lock(mu_);
    peers_.emplace(&peer, std::move(owner));
  }
  Watch(peer, EPOLL_CTL_ADD, EPOLLIN);
}

void RequestLoop::Remove(Peer& peer) {
  Hold(peer, 0);
  // A forked child of the host may hold the socket too, and would keep it open and watched.
  epoll_ctl(events_.get(), EPOLL_CTL_DEL, peer.socket.get(), nullptr);
  shutdown(peer.socket.get(), SHUT_RDWR);
  MutexLock lock(mu_);
  peers_.erase(&peer);
}

void RequestLoop::DropStalled() {
  if (held_bytes_ == 0) return;
  MutexLock lock(mu_);
  for (const auto& [peer, owner] : peers_) {
    // That wakes a worker, which removes the peer.
    if (peer->stall_ends.load().passed()) shutdown(peer->socket.get(), SHUT_RDWR);
  }
}

}  // namespace qs::internal::attach
