#include "lib/api/assembly.h"

#include <algorithm>
#include <initializer_list>
#include <system_error>
#include <utility>

#include "lib/api/exit.h"
#include "lib/api/rejoin.h"
#include "lib/archive/archive_link.h"
#include "lib/archive/archiver.h"
#include "lib/base/address.h"
#include "lib/base/thread.h"
#include "lib/etcd/etcd_root.h"
#include "lib/node/filter_keeper.h"
#include "lib/node/housekeeper.h"
#include "lib/node/node_access.h"
#include "lib/node/root_writer.h"
#include "lib/node/self_repair.h"
#include "lib/proxy/relay.h"
#include "lib/proxy/value_cache.h"
#include "lib/replication/follower.h"
#include "lib/rpc/connection.h"
#include "lib/rpc/grpc_link.h"
#include "lib/rpc/parent_notifier.h"
#include "lib/storage/runtime.h"

namespace qs {
namespace internal {
namespace {

constexpr absl::Duration kZero = absl::ZeroDuration();

struct Requirement {
  bool met;
  const char* text;
};

absl::Status Require(std::initializer_list<Requirement> requirements) {
  for (const auto& [met, text] : requirements) {
    if (!met) return absl::InvalidArgumentError(text);
  }
  return absl::OkStatus();
}

absl::Status Validate(const RetentionOptions& retention) {
  return Require({{retention.history >= kZero, "retention.history must not be negative"},
                  {retention.log_age >= kZero, "retention.log_age must not be negative"}});
}

absl::Status Validate(const FollowOptions& follow) {
  return Require({{follow.silence_timeout >= absl::Milliseconds(500),
                   "follow.silence_timeout must be at least 500ms, to outlast a heartbeat"},
                  {follow.stale_after > kZero, "follow.stale_after must be positive"},
                  {follow.max_children > 0, "follow.max_children must be positive"}});
}

absl::Status Validate(const EtcdOptions& etcd) {
  if (!etcd.advertise.empty()) {
    QS_RETURN_IF_ERROR(Annotate(Address::Parse(etcd.advertise).status(), "etcd.advertise"));
  }
  return Require({{!etcd.prefix.empty() && etcd.prefix.size() <= 1024 &&
                       etcd.prefix.find(':') == std::string::npos,
                   "etcd.prefix must have 1 to 1024 bytes, and no colon"},
                  {etcd.timeout > kZero, "etcd.timeout must be positive"},
                  {etcd.max_log_bytes > 0, "etcd.max_log_bytes must be positive"}});
}

absl::Status Validate(const CacheOptions& cache, const FetchOptions& fetch) {
  if (cache.soft_limit_bytes > cache.hard_limit_bytes) {
    return absl::InvalidArgumentError(
        fmt::format("cache.soft_limit_bytes ({}) must not exceed cache.hard_limit_bytes ({})",
                    cache.soft_limit_bytes, cache.hard_limit_bytes));
  }
  return Require({{cache.window >= kZero, "cache.window must not be negative"},
                  {cache.compaction_bytes_per_second > 0,
                   "cache.compaction_bytes_per_second must be positive"},
                  {fetch.max_bytes_in_flight > 0, "fetch.max_bytes_in_flight must be positive"},
                  {fetch.max_wait >= kZero, "fetch.max_wait must not be negative"},
                  {fetch.timeout > kZero, "fetch.timeout must be positive"}});
}

// Null if the node publishes to no archive.
absl::StatusOr<std::shared_ptr<Bucket>> OpenArchive(const ArchiveOptions& archive,
                                                    std::string_view own_database) {
  if (archive.url.empty()) return nullptr;
  QS_RETURN_IF_ERROR(
      Require({{archive.interval > kZero, "archive.interval must be positive"},
               {archive.retention >= absl::Seconds(1), "archive.retention must be at least 1s"},
               {archive.close_timeout >= kZero, "archive.close_timeout must not be negative"}}));
  return Bucket::Open(archive.url,
                      archive.database.empty() ? std::string(own_database) : archive.database);
}

template <typename Options>
absl::StatusOr<std::unique_ptr<PeerSet>> Dial(const std::vector<std::string>& addresses,
                                              const Options& options,
                                              const Surroundings& surroundings) {
  QS_RETURN_IF_ERROR(Require(
      {{options.archive_caches.empty() || std::ranges::any_of(options.upstreams, IsArchiveUrl),
        "archive_caches needs an archive's URL among the upstreams"}}));
  if (!surroundings.dialer && !std::ranges::all_of(addresses, IsArchiveUrl)) {
    QS_RETURN_IF_ERROR(StartGrpc());
  }
  const ArchiveSourceOptions common{"", options.database, options.archive_caches, options.security,
                                    options.node.log};
  return PeerSet::Open(addresses, options.discovery,
                       [replacement = surroundings.dialer, common](const Endpoint& endpoint) {
                         if (IsArchiveUrl(endpoint.address))
                           return DialArchive(endpoint.address, common);
                         const Dialer dialer =
                             replacement ? replacement
                                         : GrpcDialer(SecurityFor(endpoint, common.security),
                                                      common.database);
                         return dialer(endpoint.address);
                       });
}

absl::StatusOr<std::shared_ptr<Core>> OpenCore(CoreOptions options,
                                               const Surroundings& surroundings) {
  const NodeOptions& node = options.node;
  QS_RETURN_IF_ERROR(Require({{node.access_sample >= 0 && node.access_sample <= 1,
                               "node.access_sample must be between 0 and 1"},
                              {node.max_age >= kZero, "node.max_age must not be negative"},
                              {!node.read_only || !options.can_resync,
                               "node.read_only goes with neither upstreams nor etcd"}}));
  QS_RETURN_IF_ERROR(StartRocksDbThreads());
  options.clock = surroundings.clock;
  options.engine.env = surroundings.env;
  if (node.memory) options.engine.memory = NodeAccess::PoolOf(*node.memory);
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Core> core, Core::Open(std::move(options)));
  if (!core->options().read_only) core->Add(std::make_unique<SelfRepair>(*core));
  core->Add(std::make_unique<FilterKeeper>(*core));
  return core;
}

void AddHousekeeper(Core& core, const RetentionOptions& retention,
                    std::function<Index()> horizon_limit = nullptr) {
  if (core.options().read_only) return;
  core.Add(std::make_unique<Housekeeper>(core, retention, std::move(horizon_limit)));
}

template <typename Role>
absl::StatusOr<std::unique_ptr<Role>> Start(const std::shared_ptr<Core>& core) {
  std::unique_ptr<Role> node = NodeAccess::Wrap<Role>(core);
  try {
    core->Start();
  } catch (const std::system_error& error) {
    return ThreadError(error);
  }
  CloseAtExit(core);
  return node;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> OpenStore(const StoreOptions& options,
                                                 const Surroundings& surroundings) {
  QS_ASSIGN_OR_RETURN(const auto use, BeginStorageUse());
  QS_RETURN_IF_ERROR(Validate(options.retention));
  QS_RETURN_IF_ERROR(Require({{options.compression.level >= 1 && options.compression.level <= 19,
                               "compression.level must be from 1 to 19"}}));
  QS_ASSIGN_OR_RETURN(const auto archive, OpenArchive(options.archive, kDefaultDatabase));
  std::unique_ptr<Ledger> ledger;
  if (!options.etcd.endpoints.empty()) {
    QS_RETURN_IF_ERROR(Validate(options.etcd));
    QS_RETURN_IF_ERROR(StartGrpc());
    QS_ASSIGN_OR_RETURN(ledger, Ledger::Open(options.etcd));
  }
  if (!options.create_if_missing && ledger == nullptr) {
    QS_RETURN_IF_ERROR(Directory::ReadMarker(options.dir).status());
  }
  QS_ASSIGN_OR_RETURN(auto core, OpenCore({.dir = options.dir,
                                           .role = Role::kRoot,
                                           .node = options.node,
                                           .on_etcd = ledger != nullptr,
                                           .can_resync = ledger != nullptr},
                                          surroundings));
  AddHousekeeper(*core, options.retention);
  if (archive) core->Add(NewArchiver(*core, archive, options.archive));
  SharedLog* const shared =
      ledger ? &core->Add(std::make_unique<EtcdRoot>(*core, std::move(ledger), options.etcd,
                                                     options.create_if_missing))
             : nullptr;
  core->Add(std::make_unique<RootWriter>(*core, options.compression, shared));
  if (shared == nullptr) {
    core->Add(std::make_unique<ParentNotifier>(*core, options.peer_security, std::nullopt));
  }

  return Start<Store>(core);
}

absl::StatusOr<std::unique_ptr<Replica>> OpenReplica(const ReplicaOptions& options,
                                                     const Surroundings& surroundings) {
  QS_ASSIGN_OR_RETURN(const auto use, BeginStorageUse());
  QS_RETURN_IF_ERROR(Validate(options.retention));
  QS_RETURN_IF_ERROR(Validate(options.follow));
  QS_RETURN_IF_ERROR(ValidateDatabaseName(options.database));
  QS_ASSIGN_OR_RETURN(auto upstreams, Dial(options.upstreams, options, surroundings));
  QS_ASSIGN_OR_RETURN(const auto archive, OpenArchive(options.archive, options.database));
  QS_RETURN_IF_ERROR(RejoinIfReplaced(options, surroundings));
  // With nothing to follow, this is also the way to read a closed root that is on etcd.
  const bool on_etcd =
      options.upstreams.empty() && Directory::ReadMarker(options.dir).value_or(Marker()).etcd != 0;
  QS_ASSIGN_OR_RETURN(auto core, OpenCore({.dir = options.dir,
                                           .role = on_etcd ? Role::kRoot : Role::kReplica,
                                           .node = options.node,
                                           .on_etcd = on_etcd,
                                           .can_resync = !options.upstreams.empty()},
                                          surroundings));

  AddHousekeeper(*core, options.retention);
  if (archive) core->Add(NewArchiver(*core, archive, options.archive));
  core->Add(std::make_unique<Follower>(*core, std::move(upstreams), options.follow, std::nullopt));
  // These two have work only after a promote.
  if (!on_etcd) {
    core->Add(std::make_unique<RootWriter>(*core, CompressionOptions()));
    core->Add(std::make_unique<ParentNotifier>(*core, options.security, options.database));
  }
  return Start<Replica>(core);
}

absl::StatusOr<std::unique_ptr<Proxy>> OpenProxy(const ProxyOptions& options,
                                                 const Surroundings& surroundings) {
  QS_ASSIGN_OR_RETURN(const auto use, BeginStorageUse());
  constexpr uint64_t kBytesPerTrackedKey = 512;
  const CacheOptions& cache = options.cache;
  QS_RETURN_IF_ERROR(
      Require({{!options.prefetch || !options.relays.empty(), "prefetch needs relays"}}));
  QS_RETURN_IF_ERROR(Validate(cache, options.fetch));
  QS_RETURN_IF_ERROR(Validate(options.follow));
  QS_RETURN_IF_ERROR(ValidateDatabaseName(options.database));
  QS_ASSIGN_OR_RETURN(auto upstreams, Dial(options.upstreams, options, surroundings));
  QS_RETURN_IF_ERROR(Require({{std::ranges::none_of(options.replicas, IsArchiveUrl),
                               "replicas must not name an archive, which answers no fetch"}}));
  std::vector<std::string> sources =
      options.replicas.empty() ? options.upstreams : options.replicas;
  std::erase_if(sources, IsArchiveUrl);
  QS_ASSIGN_OR_RETURN(auto replicas, Dial(sources, options, surroundings));
  QS_ASSIGN_OR_RETURN(auto relays, Dial(options.relays, options, surroundings));
  QS_ASSIGN_OR_RETURN(auto tracker, Tracker::Create(cache.soft_limit_bytes / kBytesPerTrackedKey));
  QS_ASSIGN_OR_RETURN(
      auto core,
      OpenCore({.dir = options.dir,
                .role = Role::kProxy,
                .node = options.node,
                .engine = {.value_file_bytes = Evictor::FileBytes(cache),
                           .compaction_bytes_per_second = cache.compaction_bytes_per_second},
                .can_resync = !options.upstreams.empty()},
               surroundings));

  auto evictor = std::make_unique<Evictor>(*core, cache, std::move(tracker));
  auto values = std::make_unique<ValueCache>(*core, *evictor, std::move(replicas),
                                             std::move(relays), options.fetch);
  core->set_value_source(values.get());
  // A proxy's log has no values, and serves only its watchers.
  const RetentionOptions window{.history = cache.window,
                                .log_age = cache.window,
                                .log_bytes = uint64_t{256} << 20,
                                .log_hold_bytes = uint64_t{256} << 20};
  AddHousekeeper(*core, window, [&values = *values] { return values.pool().newest_index(); });
  core->Add(std::move(evictor));
  // These two stop after the cache, which ends the fetches that they wait for.
  core->Add(std::make_unique<Relay>(*values));
  if (options.prefetch) core->Add(std::make_unique<Prefetcher>(*core, *values));
  core->Add(std::move(values));
  core->Add(std::make_unique<Follower>(*core, std::move(upstreams), options.follow,
                                       Follower::Window{cache.window, cache.hard_limit_bytes}));
  return Start<Proxy>(core);
}

}  // namespace internal

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const StoreOptions& options) {
  return internal::OpenStore(options, {});
}

absl::StatusOr<std::unique_ptr<Replica>> Replica::Open(const ReplicaOptions& options) {
  return internal::OpenReplica(options, {});
}

absl::StatusOr<std::unique_ptr<Proxy>> Proxy::Open(const ProxyOptions& options) {
  return internal::OpenProxy(options, {});
}

}  // namespace qs
