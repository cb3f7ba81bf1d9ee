#include "tests/support/network.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <list>
#include <system_error>
#include <vector>

namespace qs::test {
namespace {

constexpr std::chrono::milliseconds kRound(5);

int Check(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

int NewSocket() { return Check(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"); }

void Enable(int fd, int level, int option) {
  const int on = 1;
  Check(setsockopt(fd, level, option, &on, sizeof on), "setsockopt");
}

sockaddr_in Loopback(uint16_t port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return address;
}

sockaddr* Generic(sockaddr_in& address) { return reinterpret_cast<sockaddr*>(&address); }

// One direction of a connection. It owns the socket that it reads.
struct Pipe {
  using Clock = std::chrono::steady_clock;

  Pipe(int from, int to, Clock::duration delay) : from(from), to(to), delay(delay) {
    Enable(from, IPPROTO_TCP, TCP_NODELAY);
  }
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe() { close(from); }

  bool HasDue() const { return !pending.empty() && pending.front().first <= Clock::now(); }
  // Shortens `wait` to end when the next bytes become due.
  void Shorten(std::chrono::milliseconds& wait) const {
    if (pending.empty()) return;
    const Clock::duration left = pending.front().first - Clock::now();
    if (left > Clock::duration::zero()) {
      wait = std::min(wait, std::chrono::ceil<std::chrono::milliseconds>(left));
    }
  }
  pollfd Wanted() const { return HasDue() ? pollfd{to, POLLOUT, 0} : pollfd{from, POLLIN, 0}; }

  // Returns the bytes passed on without blocking, or -1 once the connection has ended.
  ssize_t Move() {
    if (!HasDue()) {
      std::array<char, 1 << 16> buffer;
      const ssize_t received = recv(from, buffer.data(), buffer.size(), MSG_DONTWAIT);
      if (received == 0 || (received < 0 && errno != EAGAIN)) return -1;
      if (received > 0)
        pending.emplace_back(Clock::now() + delay, std::string(buffer.data(), received));
      if (!HasDue()) return 0;
    }
    std::string& bytes = pending.front().second;
    const ssize_t sent = send(to, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN ? 0 : -1;
    if (bytes.erase(0, sent).empty()) pending.pop_front();
    return sent;
  }

  int from;
  int to;
  Clock::duration delay;
  std::list<std::pair<Clock::time_point, std::string>> pending;  // With when each is due.
};

}  // namespace

// A socket that is bound with SO_REUSEADDR but does not listen lets one other socket listen.
ReservedPort::ReservedPort() : socket_(NewSocket()) {
  Enable(socket_, SOL_SOCKET, SO_REUSEADDR);
  sockaddr_in address = Loopback(0);
  socklen_t size = sizeof address;
  Check(bind(socket_, Generic(address), size), "bind");
  Check(getsockname(socket_, Generic(address), &size), "getsockname");
  port_ = ntohs(address.sin_port);
  address_ = "127.0.0.1:" + std::to_string(port_);
}

ReservedPort::~ReservedPort() { close(socket_); }

struct Forwarder::Link {
  Link(int client, int target, std::chrono::milliseconds delay)
      : up(client, target, delay), down(target, client, delay) {}
  Pipe up;
  Pipe down;
};

Forwarder::Forwarder(uint16_t target_port, std::chrono::milliseconds delay)
    : target_port_(target_port), delay_(delay) {
  Check(listen(listener_.socket_, SOMAXCONN), "listen");
  thread_ = std::thread([this] { Run(); });
}

Forwarder::~Forwarder() {
  state_ = State::kStopped;
  thread_.join();
}

void Forwarder::Set(State state) {
  state_ = state;
  // The round under way may have read the old state; the one after it cannot have.
  const uint64_t first = rounds_;
  for (uint64_t round = first; round < first + 2; round = rounds_) rounds_.wait(round);
}

bool Forwarder::Relay(Link& link) {
  const ssize_t moved = link.down.Move();
  if (moved < 0) return false;
  if ((bytes_from_target_ += moved) >= freeze_at_) {
    freeze_at_ = UINT64_MAX;
    State open = State::kOpen;
    state_.compare_exchange_strong(open, State::kFrozen);
  }
  return link.up.Move() >= 0;
}

void Forwarder::Run() {
  std::list<Link> links;
  for (State state = state_; state != State::kStopped; state = state_) {
    if (state == State::kCut) links.clear();
    std::vector<pollfd> wanted;
    // Slow links come in dozens, and would take much of a core if each woke as often.
    std::chrono::milliseconds wait = std::max(kRound, 2 * delay_);
    if (state != State::kFrozen) {
      links.remove_if([this](Link& link) { return !Relay(link); });
      wanted.push_back({listener_.socket_, POLLIN, 0});
      for (const Link& link : links) {
        for (const Pipe* pipe : {&link.up, &link.down}) {
          pipe->Shorten(wait);
          wanted.push_back(pipe->Wanted());
        }
      }
    }
    if (poll(wanted.data(), wanted.size(), static_cast<int>(wait.count())) > 0 &&
        wanted[0].revents != 0) {
      const int client =
          Check(accept4(listener_.socket_, nullptr, nullptr, SOCK_CLOEXEC), "accept");
      ++connections_;
      const Link& link = links.emplace_back(client, NewSocket(), delay_);
      sockaddr_in target = Loopback(target_port_);
      if (state == State::kCut || connect(link.up.to, Generic(target), sizeof target) < 0) {
        links.pop_back();
      }
    }
    ++rounds_;
    rounds_.notify_all();
  }
}

}  // namespace qs::test
