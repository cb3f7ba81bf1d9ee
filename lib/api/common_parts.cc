#include "lib/api/common_parts.h"

#include "lib/db/succession.h"
#include "lib/rpc/client/connection.h"
#include "lib/rpc/client/grpc_link.h"
#include "lib/storage/rocksdb_globals.h"

namespace qs::internal {

CommonParts::CommonParts(Core& core, const RetentionOptions& options)
    : core(core),
      self_repair(core.options().read_only ? nullptr : std::make_unique<SelfRepair>(core)),
      filter_builder(core),
      retention(core.options().read_only ? nullptr
                                         : std::make_unique<RetentionTask>(core, options)),
      table_keeper(core) {}

void CommonParts::Describe(TreeNode& self) const {
  if (follower != nullptr) follower->Describe(self);
}

absl::Status CommonParts::Promote(uint64_t min_generation) {
  return follower != nullptr ? follower->Promote(min_generation)
                             : PromoteCore(core, min_generation);
}

absl::Status Validate(const RetentionOptions& retention) {
  return Require(
      {{retention.history >= absl::ZeroDuration(), "retention.history must not be negative"},
       {retention.log_age >= absl::ZeroDuration(), "retention.log_age must not be negative"}});
}

absl::Status Validate(const FollowOptions& follow) {
  return Require(
      {{follow.silence_timeout >= absl::Milliseconds(500),
        "follow.silence_timeout must be at least 500ms, to outlast a heartbeat"},
       {follow.stale_after > absl::ZeroDuration(), "follow.stale_after must be positive"},
       {follow.max_children > 0, "follow.max_children must be positive"}});
}

absl::StatusOr<Extensions::Factory<Component>> PrepareArchiver(const ArchiveOptions& archive,
                                                               std::string_view own_database) {
  if (archive.url.empty()) return [](Core& /*core*/) { return nullptr; };
  QS_ASSIGN_OR_RETURN(const Extensions* extensions, RequireExtensions("archive.url"));
  return extensions->PrepareArchiver(
      archive, archive.database.empty() ? std::string(own_database) : archive.database);
}

absl::StatusOr<std::unique_ptr<PeerSet>> OpenPeers(const std::vector<std::string>& addresses,
                                                   const ArchiveSourceOptions& source,
                                                   const DiscoveryOptions& discovery,
                                                   const NodeEnvironment& environment) {
  if (!environment.dialer && !std::ranges::all_of(addresses, IsArchiveUrl)) {
    QS_RETURN_IF_ERROR(StartGrpc());
  }
  const auto dial = [replacement = environment.dialer,
                     source](const Endpoint& endpoint) -> absl::StatusOr<std::unique_ptr<Link>> {
    if (IsArchiveUrl(endpoint.address)) {
      QS_ASSIGN_OR_RETURN(const Extensions* extensions, RequireExtensions("an archive upstream"));
      ArchiveSourceOptions archive = source;
      archive.url = endpoint.address;
      return extensions->DialArchive(std::move(archive));
    }
    if (replacement) return replacement(endpoint.address);
    return GrpcDialer(SecurityFor(endpoint, source.security), source.database)(endpoint.address);
  };
  return PeerSet::Open(addresses, discovery, dial);
}

absl::StatusOr<std::shared_ptr<Core>> OpenCore(CoreOptions options,
                                               const NodeEnvironment& environment) {
  const NodeOptions& node = options.node;
  QS_RETURN_IF_ERROR(
      Require({{node.access_sample >= 0 && node.access_sample <= 1,
                "node.access_sample must be between 0 and 1"},
               {node.max_age >= absl::ZeroDuration(), "node.max_age must not be negative"},
               {!node.read_only || !options.can_resync,
                "node.read_only goes with neither upstreams nor etcd"}}));
  QS_RETURN_IF_ERROR(StartRocksDbThreads());
  options.runtime = environment.runtime;
  options.engine.env = environment.env;
  if (node.memory) options.engine.memory = NodeAccess::PoolOf(*node.memory);
  return Core::Open(std::move(options));
}

}  // namespace qs::internal
