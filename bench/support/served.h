// A node in a `qs serve` process of its own, on loopback TCP with a token.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "bench/support/process.h"
#include "qs/client.h"

namespace qs::bench {

class Served {
 public:
  // Serves the folder of `dir` that is named after the role, as a Deployment would. Returns once
  // the node is ready.
  Served(const std::filesystem::path& dir, Role role, const std::vector<std::string>& flags);

  // Each has a connection of its own.
  std::unique_ptr<Client> Connect() const;

  Client& client() { return *client_; }
  Process& process() { return process_; }
  Usage usage() const { return Usage::Of(process_.pid()); }
  const std::string& address() const { return address_; }
  const Security& security() const { return security_; }

 private:
  Security security_;
  std::string address_;
  Process process_;
  std::unique_ptr<Client> client_;
};

}  // namespace qs::bench
