// One socket to a node.
#pragma once

#include <sys/un.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include "lib/attach/protocol.h"

namespace qs::internal::attach {

// The caller's keys, as strings.
struct Keys {
  size_t size() const { return count; }
  std::string_view operator[](size_t i) const {
    return {static_cast<const char*>(keys[i].data), keys[i].size};
  }

  const qs_key* keys = nullptr;
  size_t count = 0;
};

// A node's answer to a greeting.
struct Welcome {
  Welcome() = default;
  Welcome(const Welcome&) = delete;
  ~Welcome();

  Reply reply;
  Greeting greeting;
  std::array<int, 2> files = {-1, -1};
  int64_t clock_shift = 0;  // Turns the node's times into ours, erring towards the past.
};

// Its calls return QS_OK or an error, after which it is closed. kTryAgain means that the node has
// gone or the deadline has passed. Not thread-safe.
class Connection {
 public:
  explicit Connection(int socket = -1) : socket_(socket) {}
  Connection(const Connection&) = delete;
  ~Connection() { Close(); }

  bool is_open() const { return socket_ >= 0; }
  int Release() { return std::exchange(socket_, -1); }
  void Reset(int socket);
  void Close() { Reset(-1); }

  // Connects and sends a greeting, without waiting.
  int Greet(const sockaddr_un& address, std::string_view database, uint64_t known_owner);
  // Whether there is something to read by the deadline.
  bool AwaitReply(int64_t deadline) const;
  // `greeted_at` is from before Greet.
  int ReceiveWelcome(Welcome& welcome, int64_t greeted_at, int64_t deadline);

  // Sends a request and receives the start of its reply. An error that the node reports becomes the
  // thread's last, is left in `reply.code`, and does not close the connection. Otherwise the caller
  // must Receive `reply.bytes`.
  int Ask(Request request, Keys keys, Reply& reply, int64_t deadline);
  int Receive(void* into, size_t size, int64_t deadline);
  int RejectReply();

 private:
  bool Await(short events, int64_t deadline) const;
  int SendRequest(Request request, Keys keys, int64_t deadline);
  int Send(std::string_view bytes, int64_t deadline);
  int ReceiveReply(Reply& reply, int64_t deadline);
  int ReceiveSome(std::span<char> into, size_t& received, int64_t deadline);
  int Lost(const char* cause);

  int socket_;
  Welcome* welcome_ = nullptr;  // Takes the descriptors that arrive.
  // Most replies fit, and so take one system call.
  std::array<char, 2048> buffer_;
  std::span<const char> buffered_;
};

}  // namespace qs::internal::attach
