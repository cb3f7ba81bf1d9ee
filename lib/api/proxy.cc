#include "lib/api/proxy.h"

#include <algorithm>
#include <utility>

namespace qs {
namespace internal {
namespace {

absl::Status Validate(const CacheOptions& cache, const FetchOptions& fetch) {
  if (cache.soft_limit_bytes > cache.hard_limit_bytes) {
    return absl::InvalidArgumentError(
        fmt::format("cache.soft_limit_bytes ({}) must not exceed cache.hard_limit_bytes ({})",
                    cache.soft_limit_bytes, cache.hard_limit_bytes));
  }
  return Require({{cache.window >= absl::ZeroDuration(), "cache.window must not be negative"},
                  {cache.compaction_bytes_per_second > 0,
                   "cache.compaction_bytes_per_second must be positive"},
                  {fetch.max_bytes_in_flight > 0, "fetch.max_bytes_in_flight must be positive"},
                  {fetch.max_wait >= absl::ZeroDuration(), "fetch.max_wait must not be negative"},
                  {fetch.timeout > absl::ZeroDuration(), "fetch.timeout must be positive"}});
}

// A proxy's log has no values, and serves only its watchers.
RetentionOptions RetentionOf(const CacheOptions& cache) {
  return {.history = cache.window,
          .log_age = cache.window,
          .log_bytes = uint64_t{256} << 20,
          .log_hold_bytes = uint64_t{256} << 20};
}

}  // namespace

ProxyParts::ProxyParts(Core& core, const ProxyOptions& options, ProxyPeers peers,
                       std::unique_ptr<RecencyTracker> tracker)
    : CommonParts(core, RetentionOf(options.cache)),
      evictor(core, options.cache, std::move(tracker)),
      values(core, evictor, std::move(peers.replicas), std::move(peers.relays), options.fetch),
      relay_server(values),
      prefetcher(options.prefetch ? std::make_unique<Prefetcher>(core, values) : nullptr) {
  core.set_value_source(&values);
  if (!options.cache.pinned_prefixes.empty()) {
    table_keeper.set_holds_pinned([this] {
      NodeStats stats;
      values.Report(stats);
      return stats.pinned_incomplete == 0;
    });
  }
  follower = std::make_unique<Follower>(
      core, std::move(peers.upstreams), options.follow,
      Follower::Window{options.cache.window, options.cache.hard_limit_bytes});
}

absl::StatusOr<std::unique_ptr<Proxy>> OpenProxy(const ProxyOptions& options,
                                                 const NodeEnvironment& environment) {
  QS_ASSIGN_OR_RETURN(const auto use, BeginStorageUse());
  constexpr uint64_t kBytesPerTrackedKey = 512;
  const CacheOptions& cache = options.cache;
  QS_RETURN_IF_ERROR(
      Require({{!options.prefetch || !options.relays.empty(), "prefetch needs relays"}}));
  QS_RETURN_IF_ERROR(Validate(cache, options.fetch));
  QS_RETURN_IF_ERROR(Validate(options.follow));
  QS_RETURN_IF_ERROR(ValidateDatabaseName(options.database));
  QS_ASSIGN_OR_RETURN(auto upstreams, OpenPeers(options.upstreams, options, environment));
  QS_RETURN_IF_ERROR(Require({{std::ranges::none_of(options.replicas, IsArchiveUrl),
                               "replicas must not name an archive, which answers no fetch"}}));
  std::vector<std::string> sources =
      options.replicas.empty() ? options.upstreams : options.replicas;
  std::erase_if(sources, IsArchiveUrl);
  QS_ASSIGN_OR_RETURN(auto replicas, OpenPeers(sources, options, environment));
  QS_ASSIGN_OR_RETURN(auto relays, OpenPeers(options.relays, options, environment));
  QS_ASSIGN_OR_RETURN(auto tracker,
                      RecencyTracker::Create(cache.soft_limit_bytes / kBytesPerTrackedKey));
  QS_ASSIGN_OR_RETURN(
      auto core,
      OpenCore({.dir = options.dir,
                .role = Role::kProxy,
                .node = options.node,
                .engine = {.value_file_bytes = Evictor::FileBytes(cache),
                           .compaction_bytes_per_second = cache.compaction_bytes_per_second},
                .can_resync = !options.upstreams.empty()},
               environment));
  ProxyPeers peers{std::move(upstreams), std::move(replicas), std::move(relays)};
  return StartNode<Proxy>(
      core, std::make_unique<ProxyParts>(*core, options, std::move(peers), std::move(tracker)));
}

}  // namespace internal

absl::StatusOr<std::unique_ptr<Proxy>> Proxy::Open(const ProxyOptions& options) {
  return internal::OpenProxy(options, {});
}

}  // namespace qs
