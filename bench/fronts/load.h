// One load generator for every server and protocol. It does little for each request, so that it is
// not what gets measured.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "bench/support/served.h"

namespace qs::bench {

struct Endpoint {
  int port;
  pid_t pid;                  // Whose CPU time counts.
  std::string greeting = {};  // Sent first on each connection, and answered with "+OK".
};

struct Traffic {
  size_t connections = 1;
  size_t depth = 1;  // Requests that a connection sends at once, before it awaits all the replies.
  size_t requests = 1;
  // The bytes of the next `depth` requests.
  std::function<std::string_view()> next;
  // The size of the reply at the front, or 0 if it is incomplete. Throws if it is a wrong one.
  std::function<size_t(std::string_view)> reply_bytes;
};

// For each request, in microseconds.
struct Cost {
  double wall = 0;
  double server_cpu = 0;
};

Cost Drive(const Endpoint& endpoint, const Traffic& traffic);

// The medians of several rounds. The endpoints take turns, since a shared machine's speed drifts.
std::vector<Cost> DriveInTurns(const std::vector<Endpoint>& endpoints, const Traffic& traffic);

// A root that also listens with `protocol`, "resp" or "http", and has room for all its values.
class FrontEnd {
 public:
  FrontEnd(const std::filesystem::path& dir, const std::string& protocol);

  // Waits until all values are in memory, and the server has no work left of its own.
  void Settle();

  Client& client() { return served_.client(); }
  const std::string& token() const { return token_; }
  Endpoint endpoint() { return {port_, served_.process().pid()}; }

 private:
  const int port_ = FreePort();
  Served served_;
  std::string token_;
};

}  // namespace qs::bench
