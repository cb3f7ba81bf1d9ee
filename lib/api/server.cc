#include "qs/server.h"

#include "lib/rpc/server.h"

namespace qs {

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options, Node& node) {
  return Start(options, {{std::string(kDefaultDatabase), &node}});
}

absl::StatusOr<std::unique_ptr<Server>> Server::Start(
    const ServerOptions& options, const std::map<std::string, Node*>& databases) {
  return internal::StartServer(options, databases);
}

}  // namespace qs
