#include "lib/api/store.h"

#include <utility>

#include "lib/util/process.h"

namespace qs {
namespace internal {

StoreParts::StoreParts(Core& core, const StoreOptions& options, std::unique_ptr<Component> archiver,
                       std::unique_ptr<SharedLog> shared_log)
    : CommonParts(core, options.retention),
      archiver(std::move(archiver)),
      shared_log(std::move(shared_log)),
      root_writer(core, options.compression, this->shared_log.get()),
      parent_notifier(
          this->shared_log != nullptr
              ? nullptr
              : std::make_unique<ParentNotifier>(core, options.peer_security, std::nullopt)) {}

void StoreParts::OnServed(const std::string& address, const std::string& database,
                          const Security& security) {
  if (shared_log != nullptr) shared_log->Advertise(address, database);
  if (parent_notifier != nullptr) parent_notifier->Begin(security, database);
}

absl::Status StoreParts::Promote(uint64_t min_generation) {
  QS_RETURN_IF_ERROR(CommonParts::Promote(min_generation));  // It refuses a root on etcd.
  parent_notifier->NotifyNow();
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Store>> OpenStore(const StoreOptions& options,
                                                 const NodeEnvironment& environment) {
  QS_ASSIGN_OR_RETURN(const auto use, BeginStorageUse());
  QS_RETURN_IF_ERROR(Validate(options.retention));
  QS_RETURN_IF_ERROR(Require({{options.compression.level >= 1 && options.compression.level <= 19,
                               "compression.level must be from 1 to 19"}}));
  QS_ASSIGN_OR_RETURN(const auto new_archiver, PrepareArchiver(options.archive, kDefaultDatabase));
  const bool on_etcd = !options.etcd.endpoints.empty();
  Extensions::Factory<SharedLog> new_shared_log;
  if (on_etcd) {
    QS_ASSIGN_OR_RETURN(const Extensions* extensions, RequireExtensions("etcd.endpoints"));
    QS_ASSIGN_OR_RETURN(new_shared_log, extensions->PrepareEtcdRoot(options));
  } else if (!options.create_if_missing) {
    QS_RETURN_IF_ERROR(Directory::ReadMarker(options.dir).status());
  }
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Core> core, OpenCore({.dir = options.dir,
                                                                  .role = Role::kRoot,
                                                                  .node = options.node,
                                                                  .on_etcd = on_etcd,
                                                                  .can_resync = on_etcd},
                                                                 environment));
  return StartNode<Store>(core,
                          std::make_unique<StoreParts>(*core, options, new_archiver(*core),
                                                       on_etcd ? new_shared_log(*core) : nullptr));
}

}  // namespace internal

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const StoreOptions& options) {
  return internal::OpenStore(options, {});
}

absl::StatusOr<Index> Store::Write(const Batch& batch) {
  QS_RETURN_IF_ERROR(internal::CheckProcess());
  return internal::StoreParts::Of(*this).root_writer.Write(batch);
}

absl::StatusOr<Index> Store::Revert(Index first, Index last) { return RevertWith(first, last, {}); }

absl::StatusOr<Index> Store::RevertWith(Index first, Index last, const RevertOptions& options) {
  QS_RETURN_IF_ERROR(internal::CheckProcess());
  return internal::StoreParts::Of(*this).root_writer.Revert(first, last, {}, options);
}

}  // namespace qs
