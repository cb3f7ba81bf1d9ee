// Joins nodes inside one process: the real log senders and fetches, without gRPC between them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "lib/replication/link.h"
#include "lib/util/mutex.h"
#include "qs/node.h"

namespace qs::internal {

class LogSender;

// Thread-safe. It must outlive the nodes that use it.
class Network {
 public:
  Network();
  ~Network();

  // For the node called `name`.
  Dialer DialerFor(const std::string& name);
  // Makes `node` reachable as `name`, in place of any earlier one.
  void Serve(const std::string& name, const Node& node);

  void SetConnected(const std::string& name, bool connected);
  // The node is sent nothing beyond `index`.
  void SetHold(const std::string& name, Index index);

  // How far a node's follower has got.
  struct Progress {
    uint64_t attempts = 0;  // Streams opened.
    // It has dealt with everything that its parent had to send since the last Nudge.
    bool settled = false;
  };
  // Has the node's parent send it a heartbeat.
  void Nudge(const std::string& name);
  // Waits until the follower is settled or has made more than `attempts`.
  Progress AwaitProgress(const std::string& name, uint64_t attempts, Deadline deadline);

 private:
  class LocalLink;
  class LocalStream;
  struct Served;
  struct Ends {
    std::string follower;
    std::string parent;
  };
  struct Host {
    std::shared_ptr<Served> served;
    bool connected = true;
    Index hold = UINT64_MAX;
    uint64_t nudges = 0;
    Progress progress;
  };

  absl::StatusOr<std::shared_ptr<Served>> Reach(const std::string& from, const std::string& to)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Mutex mu_;
  CondVar progressed_;
  std::map<std::string, Host> hosts_ ABSL_GUARDED_BY(mu_);
  std::map<LogSender*, Ends> senders_ ABSL_GUARDED_BY(mu_);  // Of the open streams.
};

}  // namespace qs::internal
