// "host:port" and "unix:PATH".
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace qs::internal {

struct Address {
  std::string path;  // Of a unix socket; empty for TCP.
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;

  static absl::StatusOr<Address> Parse(std::string_view text);

  bool is_unix() const { return !path.empty(); }
  bool is_ip() const;
  // Whether the host has to be resolved through DNS.
  bool is_name() const { return !is_ip() && !is_local(); }
  // Whether traffic to it stays on this machine. Only the name "localhost" counts, as DNS may
  // change.
  bool is_local() const;
  std::string ToString() const;
};

}  // namespace qs::internal
