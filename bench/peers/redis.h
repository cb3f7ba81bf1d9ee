// Redis on loopback, as durable as qs: it syncs its append-only file before each reply.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bench/support/measure.h"
#include "bench/support/process.h"
#include "qs/batch.h"

struct redisContext;
struct redisReply;

namespace qs::bench {

// A server, with one connection to it. Not thread-safe.
class Redis {
 public:
  // Returns once it answers and, given a `primary`, follows that.
  explicit Redis(const std::filesystem::path& dir, const Redis* primary = nullptr);

  const std::string& unix_socket() const { return unix_socket_; }
  // Later calls go there, not over TCP.
  void UseUnixSocket();

  void Write(const Batch& batch);
  bool Contains(std::string_view key);

  int port() const { return port_; }
  pid_t pid() const { return process_->pid(); }

 private:
  std::shared_ptr<redisReply> Run(const std::vector<std::string_view>& command);

  int port_;
  ScratchDir scratch_;  // A socket's path must be short.
  std::string unix_socket_ = scratch_.path() / "redis";
  std::optional<Process> process_;
  std::shared_ptr<redisContext> connection_;
};

}  // namespace qs::bench
