// A replica: it follows a parent, holds every value with its MVCC history, and can be promoted.
#include <utility>

#include "lib/api/common_parts.h"
#include "lib/api/rejoin.h"
#include "lib/db/key_expirer.h"
#include "lib/db/root_writer.h"
#include "lib/rpc/client/parent_notifier.h"

namespace qs {
namespace internal {
namespace {

struct ReplicaParts final : CommonParts {
  ReplicaParts(Core& core, const ReplicaOptions& options, std::unique_ptr<Component> archiver,
               std::unique_ptr<PeerSet> upstreams)
      : CommonParts(core, options.retention),
        archiver(std::move(archiver)),
        root_writer(core, CompressionOptions()),
        parent_notifier(core, options.security, options.database) {
    follower = std::make_unique<Follower>(core, std::move(upstreams), options.follow, std::nullopt);
  }

  // The archiver stops after all that commit, so that it can publish the last entries.
  std::vector<Component*> components() override {
    return {self_repair.get(), &filter_builder, retention.get(),  archiver.get(), follower.get(),
            &root_writer,      &key_expirer,    &parent_notifier, &table_keeper};
  }
  RootWriter* writer() override { return on_etcd() ? nullptr : &root_writer; }

  void OnServed(const std::string& /*address*/, const std::string& database,
                const Security& security) override {
    if (!on_etcd()) parent_notifier.Begin(security, database);
  }
  absl::Status Promote(uint64_t min_generation) override {
    QS_RETURN_IF_ERROR(CommonParts::Promote(min_generation));
    parent_notifier.NotifyNow();
    return absl::OkStatus();
  }
  uint64_t ForwardGeneration(const v1::Generation& news) override {
    return core.role() == Role::kReplica ? parent_notifier.Relay(news) : 0;
  }

  // The directory is that of a root on etcd, opened only to be read.
  bool on_etcd() const { return core.core_options().on_etcd; }

  const std::unique_ptr<Component> archiver;  // Null without an archive.
  // These two have work only after a promote.
  RootWriter root_writer;
  KeyExpirer key_expirer{core, root_writer};
  ParentNotifier parent_notifier;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Replica>> OpenReplica(const ReplicaOptions& options,
                                                     const NodeEnvironment& environment) {
  QS_ASSIGN_OR_RETURN(const auto use, BeginStorageUse());
  QS_RETURN_IF_ERROR(Validate(options.retention));
  QS_RETURN_IF_ERROR(Validate(options.follow));
  QS_RETURN_IF_ERROR(ValidateDatabaseName(options.database));
  QS_ASSIGN_OR_RETURN(auto upstreams, OpenPeers(options.upstreams, options, environment));
  QS_ASSIGN_OR_RETURN(const auto new_archiver, PrepareArchiver(options.archive, options.database));
  QS_RETURN_IF_ERROR(RejoinIfReplaced(options, environment));
  // With nothing to follow, this is also the way to read a closed root that is on etcd.
  const bool on_etcd =
      options.upstreams.empty() && Directory::ReadMarker(options.dir).value_or(Marker()).etcd != 0;
  QS_ASSIGN_OR_RETURN(auto core, OpenCore({.dir = options.dir,
                                           .role = on_etcd ? Role::kRoot : Role::kReplica,
                                           .node = options.node,
                                           .on_etcd = on_etcd,
                                           .can_resync = !options.upstreams.empty()},
                                          environment));
  return StartNode<Replica>(core, std::make_unique<ReplicaParts>(
                                      *core, options, new_archiver(*core), std::move(upstreams)));
}

}  // namespace internal

absl::StatusOr<std::unique_ptr<Replica>> Replica::Open(const ReplicaOptions& options) {
  return internal::OpenReplica(options, {});
}

}  // namespace qs
