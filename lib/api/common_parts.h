// What store.cc, replica.cc and proxy.cc share.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "lib/api/exit.h"
#include "lib/api/open.h"
#include "lib/db/core.h"
#include "lib/db/extensions.h"
#include "lib/db/filter_builder.h"
#include "lib/db/node_access.h"
#include "lib/db/retention_task.h"
#include "lib/db/self_repair.h"
#include "lib/db/table_keeper.h"
#include "lib/replication/follower.h"
#include "lib/util/thread.h"

namespace qs::internal {

// The parts that every role has. They start first and stop last.
struct CommonParts : RoleParts {
  CommonParts(Core& core, const RetentionOptions& options);
  static CommonParts& Of(const Node& node) {
    return static_cast<CommonParts&>(NodeAccess::CoreOf(node)->parts());
  }

  void Describe(TreeNode& self) const override;
  absl::Status Promote(uint64_t min_generation) override;

  Core& core;
  const std::unique_ptr<SelfRepair> self_repair;  // Null if the node only reads.
  FilterBuilder filter_builder;
  const std::unique_ptr<RetentionTask> retention;  // Null if the node only reads.
  TableKeeper table_keeper;
  std::unique_ptr<Follower> follower;  // Null on a store.
};

absl::Status Validate(const RetentionOptions& retention);
absl::Status Validate(const FollowOptions& follow);

// The factory gives null if the node publishes to no archive.
absl::StatusOr<Extensions::Factory<Component>> PrepareArchiver(const ArchiveOptions& archive,
                                                               std::string_view own_database);

// `source` has the database, credentials and read caches to use with any of the addresses.
absl::StatusOr<std::unique_ptr<PeerSet>> OpenPeers(const std::vector<std::string>& addresses,
                                                   const ArchiveSourceOptions& source,
                                                   const DiscoveryOptions& discovery,
                                                   const NodeEnvironment& environment);

// The same, with the options of a replica or proxy.
template <typename Options>
absl::StatusOr<std::unique_ptr<PeerSet>> OpenPeers(const std::vector<std::string>& addresses,
                                                   const Options& options,
                                                   const NodeEnvironment& environment) {
  QS_RETURN_IF_ERROR(Require(
      {{options.archive_caches.empty() || std::ranges::any_of(options.upstreams, IsArchiveUrl),
        "archive_caches needs an archive's URL among the upstreams"}}));
  return OpenPeers(
      addresses, {"", options.database, options.archive_caches, options.security, options.node.log},
      options.discovery, environment);
}

absl::StatusOr<std::shared_ptr<Core>> OpenCore(CoreOptions options,
                                               const NodeEnvironment& environment);

// Starts the parts, and returns the public object of type `Role` that owns them.
template <typename Role>
absl::StatusOr<std::unique_ptr<Role>> StartNode(const std::shared_ptr<Core>& core,
                                                std::unique_ptr<RoleParts> parts) {
  std::unique_ptr<Role> node = NodeAccess::Wrap<Role>(core);
  try {
    core->Start(std::move(parts));
  } catch (const std::system_error& error) {
    return ThreadError(error);
  }
  CloseAtExit(core);
  return node;
}

}  // namespace qs::internal
