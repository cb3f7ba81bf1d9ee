// Calls to an etcd cluster.
#pragma once

#include <grpcpp/impl/codegen/proto_utils.h>

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "etcd/qs_etcd.pb.h"
#include "lib/rpc/connection.h"
#include "qs/store.h"

namespace qs::internal {

// Stays with one member until a call fails, then moves to the next. It repeats no call, since only
// the caller can tell whether that is safe. Thread-safe, except for AwaitChange.
class EtcdClient {
 public:
  // Does not wait for the network.
  static absl::StatusOr<std::unique_ptr<EtcdClient>> Open(const EtcdOptions& options);

  // Unavailable, whose outcome is unknown, for whatever another try may mend.
  absl::StatusOr<etcd::TxnReply> Run(const etcd::Txn& txn, absl::Duration timeout);
  absl::Status Compact(int64_t revision);

  // Returns false at the deadline, and true as soon as `key` may have changed. Only a hint: changes
  // can be missed. Every call must name the same key.
  bool AwaitChange(const std::string& key, Deadline deadline);

  // The member in use.
  const std::string& endpoint() const { return members_[turn_ % members_.size()].endpoint; }
  void Close();

 private:
  struct Member {
    std::string endpoint;
    std::shared_ptr<Connection> connection;
  };

  template <typename Reply, typename Request>
  absl::StatusOr<Reply> Call(const char* method, const Request& request, absl::Duration timeout);

  std::vector<Member> members_;
  std::atomic<size_t> turn_ = 0;
  std::unique_ptr<ReplyStream<etcd::Ignored>> watch_;
  size_t watch_turn_ = 0;
};

}  // namespace qs::internal
