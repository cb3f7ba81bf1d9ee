// The seam between a listener and the protocol that it speaks. Everything here runs on the
// listener's one thread, and so must not block, unless it says otherwise.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

namespace qs::program {

class Connection;

// A protocol's state for one connection.
class Session {
 public:
  static constexpr std::chrono::seconds kUsualIdleTimeout{75};

  virtual ~Session() = default;

  // Answers the requests at the front of `input` for as long as the connection is ready(), and
  // returns how many bytes it is done with. The rest comes again, with whatever has followed. It is
  // also called, perhaps with no input, whenever the connection has become ready again.
  virtual size_t Serve(std::string_view input) = 0;

  // How long the client may stay silent. None if it owes a request or the rest of one, in which
  // case the request timeout applies, and a shutdown waits for it.
  virtual std::optional<std::chrono::seconds> IdleTimeout() const = 0;

  // How much input to take while the client leaves its replies unread. Some clients write all their
  // requests before they read, and would otherwise wait for the server as it waits for them.
  virtual size_t ReadAheadBytes() const { return 0; }
};

using SessionFactory = std::function<std::unique_ptr<Session>(Connection&)>;

}  // namespace qs::program
