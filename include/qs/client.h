// A node in another process.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/batch.h"
#include "qs/discovery.h"
#include "qs/reader.h"
#include "qs/security.h"

namespace qs {

struct ClientOptions {
  std::string address = {};  // In a form of <qs/discovery.h>.
  Security security = {};
  std::string database = std::string(kDefaultDatabase);
  // For the calls that take no timeout. GetDigest, which reads all the data, has none.
  absl::Duration timeout = absl::Seconds(30);
  DiscoveryOptions discovery = {};
  // More nodes of the same database, tried after `address`, which may then be empty.
  std::vector<std::string> addresses = {};
};

// Reads any role, and writes to a root. Every read is a round trip, so TryGet never answers, and
// index() is the newest index that a reply has shown. It reconnects by itself. Calls fail with
// Unavailable while the server is unreachable, except WaitFor and a watcher, which keep trying
// until their timeout. A server that is too old for reverse scans or Seek makes them fail with
// Unimplemented; for GetFirst, such a server is asked for all the keys' values. The same error
// comes from a server that is too old for ListWrites, a watch with a max_age, or a batch with a
// time to live, a prefix delete or a prefix condition, and then nothing is written. Such a server
// does not record a write's message.
//
// With several addresses a read moves on from a node that is unreachable, silent, full or damaged,
// and is answered only by one that has reached index(). Each node gets an equal share of the
// timeout, but at least a second, or half of a timeout below two. A write looks for a root that has
// room for it until `timeout`. Among roots on etcd it is sent again when its outcome is unknown,
// and commits at most once.
//
// It writes only to the highest generation that its addresses show, and deposes a root of an
// earlier one if it may write at both nodes. Its first read waits up to 0.5 s to learn which
// generation that is. If two separate promotes or restores chose the same generation number, writes
// fail with FailedPrecondition, and reads stay with the history that they first saw.
class Client : public Reader, public Writer {
 public:
  // Checks the options and never waits for the network.
  static absl::StatusOr<std::unique_ptr<Client>> Connect(const ClientOptions& options);
};

// The names, in order, of the databases on a server that the credential may read. Fails if there
// are none. It ignores `options.database`.
absl::StatusOr<std::vector<std::string>> ListDatabases(const ClientOptions& options);

}  // namespace qs
