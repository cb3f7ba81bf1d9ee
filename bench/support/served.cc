#include "bench/support/served.h"

#include "bench/support/deployment.h"
#include "bench/support/measure.h"
#include "fmt/core.h"
#include "qs/recovery.h"
#include "qs/store.h"

namespace qs::bench {
namespace {

std::vector<std::string> Joined(std::vector<std::string> first,
                                const std::vector<std::string>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// A served root does not create its database.
std::filesystem::path PrepareDirectory(const std::filesystem::path& parent, Role role) {
  const std::filesystem::path dir = parent / RoleName(role);
  if (role == Role::kRoot && !DirectoryRole(dir).ok()) Must(Store::Open({.dir = dir}))->Close();
  return dir;
}

}  // namespace

Served::Served(const std::filesystem::path& dir, Role role, const std::vector<std::string>& flags)
    : security_(TokenIn(dir)),
      address_(fmt::format("127.0.0.1:{}", FreePort())),
      process_(Joined({"qs", "serve", "--role", std::string(RoleName(role)), "--dir",
                       PrepareDirectory(dir, role), "--listen", address_, "--token-file",
                       security_.token_file, "--shutdown-drain", "0s"},
                      flags),
               dir / fmt::format("{}.log", RoleName(role))),
      client_(Connect()) {
  while (!client_->WaitUntilReady(absl::Seconds(1)).ok()) process_.RequireRunning();
}

std::unique_ptr<Client> Served::Connect() const {
  return Must(
      Client::Connect({.address = address_, .security = security_, .timeout = absl::Minutes(10)}));
}

}  // namespace qs::bench
