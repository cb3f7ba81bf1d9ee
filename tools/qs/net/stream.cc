#include "net/stream.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>

#include "net/tls.h"

namespace qs::program {
namespace {

Stream::Progress SocketProgress(ssize_t result, Stream::Progress::State if_blocked) {
  if (result > 0) return {Stream::Progress::kMoved, static_cast<size_t>(result)};
  return {result < 0 && (errno == EAGAIN || errno == EINTR) ? if_blocked
                                                            : Stream::Progress::kEnded};
}

int Clamp(size_t bytes) { return static_cast<int>(std::min<size_t>(bytes, INT_MAX)); }

}  // namespace

Stream::Stream(int socket, SSL* tls) : socket_(socket), tls_(tls) {
  if (tls_ == nullptr) return;
  SSL_set_fd(tls_, socket_);  // If this fails, so does the first read.
  SSL_set_mode(tls_, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                         SSL_MODE_RELEASE_BUFFERS);
  SSL_set_accept_state(tls_);
}

Stream::~Stream() {
  SSL_free(tls_);
  close(socket_);
}

Stream::Progress Stream::Read(std::span<char> buffer) {
  if (tls_ == nullptr) {
    return SocketProgress(recv(socket_, buffer.data(), buffer.size(), 0), Progress::kAwaitsInput);
  }
  ERR_clear_error();
  if (!established_) {
    if (const int result = SSL_do_handshake(tls_); result != 1) return TlsProgress(result);
    established_ = true;
    peer_names_ = PeerNames(tls_);
  }
  return TlsProgress(SSL_read(tls_, buffer.data(), Clamp(buffer.size())));
}

Stream::Progress Stream::Write(std::string_view bytes) {
  if (tls_ == nullptr) {
    return SocketProgress(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL),
                          Progress::kAwaitsRoom);
  }
  ERR_clear_error();
  return TlsProgress(SSL_write(tls_, bytes.data(), Clamp(bytes.size())));
}

void Stream::FinishWriting() {
  if (established_) SSL_shutdown(tls_);
  shutdown(socket_, SHUT_WR);
}

Stream::Progress Stream::TlsProgress(int result) {
  if (result > 0) return {Progress::kMoved, static_cast<size_t>(result)};
  const int kind = SSL_get_error(tls_, result);
  if (kind == SSL_ERROR_WANT_READ) return {Progress::kAwaitsInput};
  if (kind == SSL_ERROR_WANT_WRITE) return {Progress::kAwaitsRoom};
  // An early end is a caller that left, as a load balancer's check does.
  if (const auto error = ERR_get_error();
      !established_ && kind == SSL_ERROR_SSL &&
      ERR_GET_REASON(error) != SSL_R_UNEXPECTED_EOF_WHILE_READING) {
    refusal_ = HandshakeFailure(tls_, static_cast<int>(error));
  }
  return {Progress::kEnded};
}

}  // namespace qs::program
