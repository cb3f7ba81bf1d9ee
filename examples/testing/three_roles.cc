// A root writes, a replica follows it and a proxy reads, here in one process and over Unix sockets.
#include <iostream>
#include <string>

#include "qs/qs.h"

namespace {

absl::Status Run(const std::string& dir) {
  const auto root = qs::Store::Open({.dir = dir + "/root"});
  if (!root.ok()) return root.status();
  const auto root_server = qs::Server::Start({.listen = "unix:" + dir + "/root.sock"}, **root);
  if (!root_server.ok()) return root_server.status();

  const auto replica =
      qs::Replica::Open({.dir = dir + "/replica", .upstreams = {(*root_server)->address()}});
  if (!replica.ok()) return replica.status();
  const auto replica_server =
      qs::Server::Start({.listen = "unix:" + dir + "/replica.sock"}, **replica);
  if (!replica_server.ok()) return replica_server.status();

  const auto proxy =
      qs::Proxy::Open({.dir = dir + "/proxy", .upstreams = {(*replica_server)->address()}});
  if (!proxy.ok()) return proxy.status();

  const auto index = (*root)->Write(qs::Batch().Put("greeting", "hello"));
  if (!index.ok()) return index.status();
  if (absl::Status arrived = (*proxy)->WaitFor(*index, absl::Minutes(1)); !arrived.ok()) {
    return arrived;
  }
  const qs::Result result = (*proxy)->Get("greeting", {.timeout = absl::Minutes(1)});
  if (!result.ok()) return result.status();
  if (!result->has_value() || (*result)->value != "hello") {
    return absl::InternalError("the proxy does not have the greeting");
  }
  std::cout << "the proxy read " << (*result)->value << " at index " << *index << '\n';
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 2 ? Run(argv[1]) : absl::InvalidArgumentError("usage: three_roles DIR");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
