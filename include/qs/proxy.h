// A copy with every key but only the recent and hot values.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/discovery.h"
#include "qs/node.h"
#include "qs/security.h"

namespace qs {

// Both limits count the disk that values take. Limits smaller than one value, and a zero window,
// are valid.
struct CacheOptions {
  // Above it, the least recently and least often read values are evicted. Unread values in the
  // window come on top, and never push out one that was read.
  uint64_t soft_limit_bytes = uint64_t{1} << 30;
  // At it, no more values are stored and the window's may be evicted, first the unread ones that a
  // replica holds. At least the soft limit.
  uint64_t hard_limit_bytes = uint64_t{2} << 30;
  // A new value stays until it is this old and a replica has reported holding it.
  absl::Duration window = absl::Minutes(5);
  // Values under these prefixes are fetched ahead of any read, and are the last to go.
  std::vector<std::string> pinned_prefixes = {};
  // Less free disk than this acts as the soft limit, and less than half of it as the hard limit.
  // The default is 5% of the disk, at most 1 GiB.
  std::optional<uint64_t> min_free_disk_bytes = {};
  // The most that eviction and other compactions write.
  uint64_t compaction_bytes_per_second = uint64_t{128} << 20;
};

struct FetchOptions {
  // Beyond this, misses wait their turn for at most `max_wait`, then fail with ResourceExhausted.
  uint64_t max_bytes_in_flight = uint64_t{256} << 20;
  absl::Duration max_wait = absl::Seconds(5);
  // How long a fetch goes on, retries included, whether or not its callers still wait.
  absl::Duration timeout = absl::Seconds(10);
};

struct ProxyOptions {
  std::string dir = {};
  // Roots or replicas to follow, in the forms of <qs/discovery.h>, tried in this order; of the
  // nodes behind one name, a near and fresh one. With none, it serves what its directory holds.
  // An archive's URL is followed only while no other upstream answers, and is never fetched from.
  std::vector<std::string> upstreams = {};
  Security security = {};
  // Roots or replicas to fetch values from. Defaults to `upstreams`.
  std::vector<std::string> replicas = {};
  CacheOptions cache = {};
  std::string database = std::string(kDefaultDatabase);
  FetchOptions fetch = {};
  FollowOptions follow = {};
  NodeOptions node = {};
  DiscoveryOptions discovery = {};
  // Proxies of this site that are served by a Server. A miss asks the one that owns the key before
  // it asks a replica, so give every proxy of the site the same addresses.
  std::vector<std::string> relays = {};
  // Also store what the relays' other proxies have just missed. Until such a value is read, it is
  // the first to be evicted.
  bool prefetch = false;
  // Read caches, as "host:port" or "unix:PATH", for an archive that is among the upstreams.
  std::vector<std::string> archive_caches = {};
};

// Answers exactly as a replica at the same index would, or returns an error. Absent keys, held
// values and key-only scans never use the network.
class Proxy final : public Node {
 public:
  // Never waits for the network. A new proxy answers Unavailable until it has caught up. Refuses
  // directories as Store::Open does.
  static absl::StatusOr<std::unique_ptr<Proxy>> Open(const ProxyOptions& options);

 private:
  friend struct internal::NodeAccess;
  explicit Proxy(std::shared_ptr<internal::Core> core) : Node(std::move(core)) {}
};

}  // namespace qs
