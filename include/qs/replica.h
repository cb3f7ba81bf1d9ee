// A full, read-only copy of a root's database.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "qs/archive.h"
#include "qs/discovery.h"
#include "qs/node.h"
#include "qs/security.h"

namespace qs {

struct ReplicaOptions {
  std::string dir = {};
  // Roots or replicas to follow, in the forms of <qs/discovery.h>, tried in this order; of the
  // nodes behind one name, a near and fresh one. With none, it serves what its directory holds.
  // An archive's URL is followed only while no other upstream answers.
  std::vector<std::string> upstreams = {};
  Security security = {};
  std::string database = std::string(kDefaultDatabase);
  // After a promote, an age that is still at its default here becomes a root's default.
  RetentionOptions retention = {};
  FollowOptions follow = {};
  NodeOptions node = {};
  DiscoveryOptions discovery = {};
  ArchiveOptions archive = {};  // To publish to.
  // Read caches, as "host:port" or "unix:PATH", for an archive that is among the upstreams.
  std::vector<std::string> archive_caches = {};
};

// Holds every value and recent history. Give it to a Server to pass the log on and to answer
// proxies' fetches.
class Replica final : public Node {
 public:
  // Never waits for the network. A new replica answers Unavailable until it has caught up; after
  // that it serves what it holds, connected or not. Refuses directories as Store::Open does.
  //
  // With upstreams it also takes the directory of a root that a later generation has replaced. If
  // that root was never told so, Open asks the upstreams, for a few seconds at most. Writes that
  // the later generation lacks are kept in a folder "set-aside.*" there, which the log names.
  static absl::StatusOr<std::unique_ptr<Replica>> Open(const ReplicaOptions& options);

 private:
  friend struct internal::NodeAccess;
  explicit Replica(std::shared_ptr<internal::Core> core) : Node(std::move(core)) {}
};

}  // namespace qs
