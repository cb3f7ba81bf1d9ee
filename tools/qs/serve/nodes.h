// From the settings of qs serve to the library's options and nodes.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "qs/discovery.h"
#include "qs/node.h"
#include "qs/security.h"
#include "serve/resolve.h"

namespace qs::program {

Security ListenerSecurity(const Settings& settings);
DiscoveryOptions Discovery(const Settings& settings);
std::string NodeName(const Settings& settings);

// Finds what is wrong without binding a port or changing a file.
absl::Status Check(const ResolvedSettings& resolved);

// Fails for a root that would have to create its database, as it would where a volume is not
// mounted. A root on etcd copies the database from the others.
absl::Status CheckRootExists(const std::string& name, const Settings& settings);

absl::StatusOr<std::unique_ptr<Node>> OpenNode(const std::string& name, const Settings& settings,
                                               NodeOptions node);

}  // namespace qs::program
