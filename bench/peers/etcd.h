// One etcd member on loopback, with its default durability: it syncs its log before each reply.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "bench/support/process.h"
#include "qs/batch.h"

namespace qs::bench {

class Etcd {
 public:
  // Returns once it takes writes.
  explicit Etcd(const std::filesystem::path& dir);

  // A function, with a connection of its own, that commits a batch of puts.
  std::function<void(const Batch&)> Connect() const;
  // A function, with a connection of its own, that makes a serializable read of a key that exists.
  std::function<std::string(const std::string&)> ConnectReader() const;
  // A function that waits for the next write under `prefix`, and returns its key.
  std::function<std::string()> Watch(const std::string& prefix) const;

  pid_t pid() const { return process_->pid(); }

 private:
  std::string address_;
  std::optional<Process> process_;
};

}  // namespace qs::bench
