#include "lib/attach/connection.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "lib/attach/clock.h"
#include "lib/attach/errors.h"
#include "lib/attach/interruption.h"

namespace qs::internal::attach {
namespace {

bool IsOutOfDescriptors(int any_open) {
  const int copy = fcntl(any_open, F_DUPFD_CLOEXEC, 0);
  if (copy >= 0) close(copy);
  return copy < 0;
}

std::string_view Cut(std::string_view key) {
  return {key.data(), std::min(key.size(), kMostKeyBytes)};
}

char* Append(char* to, const void* from, size_t size) {
  return std::copy_n(static_cast<const char*>(from), size, to);
}

}  // namespace

Welcome::~Welcome() {
  for (const int file : files) {
    if (file >= 0) close(file);
  }
}

void Connection::Reset(int socket) {
  if (is_open()) close(socket_);
  socket_ = socket;
  buffered_ = {};
}

int Connection::Lost(const char* cause) {
  Close();
  return Fail(kTryAgain, "%s", cause);
}

int Connection::RejectReply() {
  Close();
  return Fail(QS_DAMAGED, "the reply makes no sense; is this a node's attach socket?");
}

int Connection::Greet(const sockaddr_un& address, std::string_view database, uint64_t known_owner) {
  Reset(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!is_open()) return FailWithErrno(QS_EXHAUSTED, "open a socket for", address.sun_path);
  if (connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    const int code = errno == EACCES || errno == EPERM ? QS_DENIED : kTryAgain;
    FailWithErrno(code, "connect to", address.sun_path);
    Close();
    return code;
  }
  const qs_key name = {database.data(), database.size()};
  return SendRequest({.call = Call::kGreet, .owner = known_owner}, {&name, 1}, /*deadline=*/0);
}

bool Connection::Await(short events, int64_t deadline) const {
  do {
    pollfd wanted = {socket_, events, 0};
    const timespec wait = Until(deadline, Interruption::kPeriod);
    if (ppoll(&wanted, 1, &wait, nullptr) > 0) return true;
  } while (Now() < deadline && !Interruption::Ends(deadline));
  return false;
}

bool Connection::AwaitReply(int64_t deadline) const { return Await(POLLIN, deadline); }

int Connection::Send(std::string_view bytes, int64_t deadline) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes.remove_prefix(sent);
    } else if (!MustWait()) {
      return Lost("the node closed the connection");
    } else if (!Await(POLLOUT, deadline)) {
      return Lost("the node is not taking requests");
    }
  }
  return QS_OK;
}

int Connection::SendRequest(Request request, Keys keys, int64_t deadline) {
  request.count = keys.size();
  request.bytes = keys.size() * sizeof(uint32_t);
  for (size_t i = 0; i < keys.size(); ++i) request.bytes += Cut(keys[i]).size();
  const size_t size = sizeof(request) + request.bytes;
  char* const large = size > buffer_.size() ? static_cast<char*>(malloc(size)) : nullptr;
  if (size > buffer_.size() && large == nullptr) {
    Close();
    return Fail(QS_EXHAUSTED, "there is no memory for the request");
  }
  char* const message = large != nullptr ? large : buffer_.data();
  char* to = Append(message, &request, sizeof(request));
  for (size_t i = 0; i < keys.size(); ++i) {
    const uint32_t key_size = Cut(keys[i]).size();
    to = Append(to, &key_size, sizeof(key_size));
  }
  for (size_t i = 0; i < keys.size(); ++i) to = Append(to, keys[i].data(), Cut(keys[i]).size());
  const int code = Send({message, size}, deadline);
  free(large);
  return code;
}

int Connection::ReceiveSome(std::span<char> into, size_t& received, int64_t deadline) {
  // A read from the node's disk takes less time than putting this thread to sleep and waking it.
  constexpr int64_t kSpinMicros = 50;
  const int64_t spin_until = std::min(Now() + kSpinMicros, deadline);
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Welcome::files))> control;
  iovec part = {into.data(), into.size()};
  while (true) {
    msghdr message{};
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    if (welcome_ != nullptr && welcome_->files[0] < 0) {
      message.msg_control = control.data();
      message.msg_controllen = control.size();
    }
    const ssize_t size = recvmsg(socket_, &message, MSG_CMSG_CLOEXEC);
    if (size > 0) {
      if (const cmsghdr* files = CMSG_FIRSTHDR(&message); files && files->cmsg_type == SCM_RIGHTS) {
        memcpy(welcome_->files.data(), CMSG_DATA(files), files->cmsg_len - CMSG_LEN(0));
      }
      received = size;
      // Without this error, the reader would use only the socket for as long as this node lives.
      if ((message.msg_flags & MSG_CTRUNC) != 0 && IsOutOfDescriptors(socket_)) {
        Close();
        return Fail(QS_EXHAUSTED, "this process has no descriptors left for the node's memory");
      }
      return QS_OK;
    }
    if (size == 0 || !MustWait()) return Lost("the node closed the connection");
    if (Now() < spin_until) {
      sched_yield();
    } else if (!AwaitReply(deadline)) {
      return Lost("the node did not reply");
    }
  }
}

int Connection::Receive(void* into, size_t size, int64_t deadline) {
  std::span<char> rest(static_cast<char*>(into), size);
  while (!rest.empty()) {
    size_t received = 0;
    if (buffered_.empty()) {
      const bool direct = rest.size() >= buffer_.size();
      if (const int code = ReceiveSome(direct ? rest : buffer_, received, deadline)) return code;
      if (!direct) buffered_ = {buffer_.data(), received};
    }
    if (!buffered_.empty()) {
      received = std::min(rest.size(), buffered_.size());
      memcpy(rest.data(), buffered_.data(), received);
      buffered_ = buffered_.subspan(received);
    }
    rest = rest.subspan(received);
  }
  return QS_OK;
}

int Connection::ReceiveReply(Reply& reply, int64_t deadline) {
  if (const int code = Receive(&reply, sizeof(reply), deadline)) return code;
  if (reply.code > QS_FOUND || reply.code < QS_EXHAUSTED) return RejectReply();
  if (reply.code >= 0) return QS_OK;
  const std::span<char> text = LastErrorText();
  if (reply.bytes >= text.size()) return RejectReply();
  text[reply.bytes] = '\0';
  return Receive(text.data(), reply.bytes, deadline);
}

int Connection::ReceiveWelcome(Welcome& welcome, int64_t greeted_at, int64_t deadline) {
  welcome_ = &welcome;
  int code = ReceiveReply(welcome.reply, deadline);
  welcome_ = nullptr;
  if (code != QS_OK) return code;
  if (welcome.reply.code < 0) {
    Close();
    return welcome.reply.code;
  }
  if (welcome.reply.bytes != sizeof(Greeting)) return RejectReply();
  code = Receive(&welcome.greeting, sizeof(Greeting), deadline);
  if (code != QS_OK) return code;
  const int64_t theirs = welcome.greeting.clock_micros;
  if (theirs < 0 || theirs > kCenturies) return RejectReply();
  if (theirs < greeted_at || theirs > Now()) welcome.clock_shift = greeted_at - theirs;
  return QS_OK;
}

int Connection::Ask(Request request, Keys keys, Reply& reply, int64_t deadline) {
  // The node gives up a little earlier, so that its account of the cause arrives in time.
  const int64_t left = std::max<int64_t>(deadline - Now(), 0);
  request.timeout_micros = left - std::min(left / 8, 20 * kMillisecond);
  const int code = SendRequest(request, keys, deadline);
  return code != QS_OK ? code : ReceiveReply(reply, deadline);
}

}  // namespace qs::internal::attach
