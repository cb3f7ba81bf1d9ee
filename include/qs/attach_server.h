// Letting other processes on the host read a node's memory, through <qs/attach.h>.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "qs/listener.h"
#include "qs/node.h"

namespace qs {

struct AttachOptions {
  std::string listen = {};  // "unix:PATH".
  // Whoever can connect can read every database that is served here. There are no tokens.
  SocketAccess socket = {};
  Logger log = {};
};

// Hands each reader a read-only mapping of one node's key filter and hot table, and answers what
// those cannot. It never waits for a reader. Thread-safe.
class AttachServer {
 public:
  // Serves `node` as the default database. The node must have been opened with
  // NodeOptions::attachable. Fails if the address is in use.
  static absl::StatusOr<std::unique_ptr<AttachServer>> Start(const AttachOptions& options,
                                                             Node& node);
  // Serves several databases, by name, on one socket.
  static absl::StatusOr<std::unique_ptr<AttachServer>> Start(
      const AttachOptions& options, const std::map<std::string, Node*>& databases);

  // Gives up the socket. Readers keep what is in memory, with a growing age, and their other reads
  // wait for a successor. Destroy it before the nodes.
  virtual ~AttachServer() = default;

  virtual const std::string& address() const = 0;
  // Unavailable, with the cause, while a new connection would be refused.
  virtual absl::Status Health() = 0;
  virtual ListenerStats Stats() = 0;
};

}  // namespace qs
