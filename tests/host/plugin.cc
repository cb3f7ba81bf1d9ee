// A plugin that keeps nodes in static objects.
#include <cstdlib>
#include <memory>
#include <string>

#include "qs/qs.h"

namespace {

// NOLINTNEXTLINE(concurrency-mt-unsafe): nothing changes the environment.
std::string Path(const char* name) { return std::string(std::getenv("TMPDIR")) + "/" + name; }

std::unique_ptr<qs::Replica> replica;
const std::unique_ptr<qs::Store> opened_on_load = qs::Store::Open({.dir = Path("root")}).value();
std::unique_ptr<qs::Server> server;

}  // namespace

extern "C" bool UsePlugin() {
  if (server == nullptr) {
    server = qs::Server::Start({.listen = "unix:" + Path("s")}, *opened_on_load).value();
    replica = qs::Replica::Open({.dir = Path("replica"), .upstreams = {server->address()}}).value();
  }
  // Only an option asks for the archive, and yet the linker must have kept its code.
  if (!qs::Store::Open({.dir = Path("archived"), .archive = {.url = "file://" + Path("bucket")}})
           .ok()) {
    return false;
  }
  const qs::Index index = opened_on_load->Write(qs::Batch().Put("k", "v")).value();
  return replica->WaitFor(index, absl::Seconds(30)).ok();
}
