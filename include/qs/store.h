// The root: the one node that accepts writes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/archive.h"
#include "qs/batch.h"
#include "qs/discovery.h"
#include "qs/node.h"
#include "qs/security.h"

namespace qs {

// The root compresses a value once, and only the reader that hands it to a caller decodes it.
// Smaller values are compressed together, by disk block and by message.
struct CompressionOptions {
  int level = 3;            // Of zstd, from 1 to 19.
  size_t min_bytes = 4096;  // Above kMaxValueBytes, no value is compressed.
};

// Makes the store one of several roots, which share a log that etcd orders. See docs/ha-root.md.
struct EtcdOptions {
  // The members of one etcd cluster, in the forms of <qs/discovery.h> or as http(s):// URLs. With
  // none, the store is the only root and needs no etcd.
  std::vector<std::string> endpoints = {};
  // Starts the name of every key in etcd. Each database needs its own.
  std::string prefix = "/qs/default";
  TlsOptions tls = {};
  // Allows etcd without TLS.
  bool insecure = false;

  // Where the other roots can copy from this one. By default, the address of its Server.
  std::string advertise = {};
  // How this root proves to the others that it may read.
  Security peer_security = {};

  // A write fails with Unavailable when etcd has had no quorum for this long.
  absl::Duration timeout = absl::Seconds(5);
  // Writes wait, then fail with ResourceExhausted, while etcd holds more of the log than this.
  uint64_t max_log_bytes = uint64_t{512} << 20;
  // Compacts etcd after trimming the log, unless it holds another program's keys.
  bool compact = true;

  DiscoveryOptions discovery = {};  // For names among the endpoints.

  // Lets a root that holds no database start a new one on an etcd that holds none either. Set it
  // only for a new cluster's first start. Otherwise such a root waits, since it may have been given
  // the wrong etcd. A root that holds a database moves it onto etcd without this.
  bool create_database = false;
};

struct StoreOptions {
  std::string dir = {};
  // A root keeps a week by default, so that a change can be traced and undone days later. Change
  // its members one by one: a RetentionOptions that replaces it starts from two hours.
  RetentionOptions retention = {.history = absl::Hours(7 * 24), .log_age = absl::Hours(7 * 24)};
  CompressionOptions compression = {};
  NodeOptions node = {};
  EtcdOptions etcd = {};
  ArchiveOptions archive = {};
  // If false, a missing or empty `dir` is NotFound. A root on etcd ignores this, since it joins
  // with an empty directory; see EtcdOptions::create_database.
  bool create_if_missing = true;
  // Once served, a newly promoted root tells its former parent, which takes the right to write
  // there. It uses these credentials or, if they have no token or certificate, its Server's own.
  Security peer_security = {};
};

// A complete database that needs no network. Give it to a Server to feed replicas and proxies.
//
// A root is deposed when a peer that may write or its archive tells it of a later generation of its
// database. From then on, restarts included, its writes fail with FailedPrecondition and its age is
// unknown, and its Server refuses reads and followers. Open its directory as a Replica to rejoin,
// or promote it to lead again.
class Store final : public Node, public Writer {
 public:
  // Creates the database if `dir` is missing or empty. Returns FailedPrecondition, naming the
  // cause, for a directory that is in use, of another role, of a newer format or not qs's.
  // Never waits for etcd: a new root on etcd answers Unavailable until it has caught up.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const StoreOptions& options);

  absl::StatusOr<Index> Write(const Batch& batch) override;
  absl::StatusOr<Index> Revert(Index first, Index last) override;
  absl::StatusOr<Index> RevertWith(Index first, Index last, const RevertOptions& options) override;

 private:
  friend struct internal::NodeAccess;
  explicit Store(std::shared_ptr<internal::Core> core) : Node(std::move(core)) {}
};

}  // namespace qs
