// Bytes over a socket that does not block, in plain text or through TLS.
#pragma once

#include <openssl/types.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace qs::program {

// Not thread-safe.
class Stream {
 public:
  struct Progress {
    enum State : uint8_t { kMoved, kAwaitsInput, kAwaitsRoom, kEnded };

    State state;
    size_t bytes = 0;
  };

  // Takes over both. `tls` is null for plain text; otherwise the first reads do the handshake.
  Stream(int socket, SSL* tls);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  // `buffer` must hold a TLS record, 16 KiB, so that no input waits where epoll cannot see it.
  Progress Read(std::span<char> buffer);
  // After kAwaitsRoom, the next call must begin with the same bytes.
  Progress Write(std::string_view bytes);
  // Tells the peer that nothing more will be written.
  void FinishWriting();

  int socket() const { return socket_; }
  // Why this side refused the TLS handshake. Empty if it did not, as when the peer only left.
  const std::string& refusal() const { return refusal_; }
  // From a verified client certificate, once something has been read.
  const std::vector<std::string>& peer_names() const { return peer_names_; }

 private:
  Progress TlsProgress(int result);

  const int socket_;
  SSL* const tls_;
  bool established_ = false;
  std::string refusal_;
  std::vector<std::string> peer_names_;
};

}  // namespace qs::program
