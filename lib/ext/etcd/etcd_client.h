// Calls to an etcd cluster.
#pragma once

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "etcd/qs_etcd.pb.h"
#include "lib/discovery/endpoint_pool.h"
#include "lib/rpc/client/connection.h"
#include "lib/util/retry_policy.h"
#include "qs/store.h"

namespace qs::internal {

inline etcd::Range& SetRange(etcd::Range& range, std::string key, std::string end) {
  range.set_key(std::move(key));
  range.set_end(std::move(end));
  return range;
}

// Stays with one member until a call fails or it is no longer listed, then moves to the next. It
// repeats no call, since only the caller can tell whether that is safe. Thread-safe, except for
// AwaitChange.
class EtcdClient {
 public:
  using Members = EndpointPool<Connection>;
  using Member = Members::Peer;
  using WatchStream =
      ReplyStream<etcd::WatchReply, grpc::ClientAsyncReaderWriter<etcd::Watch, etcd::WatchReply>>;

  // etcd drops what is sent to it during an election, so a call is better repeated than waited for.
  static constexpr absl::Duration kCallTimeout = absl::Seconds(1);

  // Does not wait for the network.
  static absl::StatusOr<std::unique_ptr<EtcdClient>> Open(const EtcdOptions& options);
  // Starts to look up the names among the endpoints.
  void Discover(const Core& node) {
    members_->Start(node, [] {});
  }

  // Any failure that another try may mend is Unavailable, and leaves the outcome unknown.
  absl::StatusOr<etcd::TxnReply> Run(const etcd::Txn& txn, absl::Duration timeout = kCallTimeout);

  // The member to use now. Waits until the deadline for a first answer to some name.
  absl::StatusOr<Member> Choose(Deadline deadline);
  // These return etcd's own status codes, and a failure does not change the member in use.
  static absl::StatusOr<etcd::TxnReply> RunOn(const Member& member, const etcd::Txn& txn);
  static absl::Status Compact(const Member& member, int64_t revision);
  static absl::StatusOr<etcd::MemberStatus> StatusOf(const Member& member);
  static std::unique_ptr<WatchStream> Watch(const Member& member, const etcd::Watch& request);
  // In Prometheus's text format.
  absl::StatusOr<std::string> MetricsOf(const Member& member) const;

  // FailedPrecondition if the listed members that answer are not all of one cluster.
  absl::Status CheckOneCluster();

  // Returns false at the deadline, and true as soon as `key` may have changed. Only a hint: changes
  // can be missed. Every call must name the same key.
  bool AwaitChange(const std::string& key, Deadline deadline);

  // Of the member in use.
  std::string endpoint();
  // Has the next call go to the next member.
  void MoveOn();
  // Fails every call, in progress or to come.
  void Close();

 private:
  EtcdClient(std::unique_ptr<Members> members, TlsOptions tls)
      : members_(std::move(members)), tls_(std::move(tls)) {}

  const std::unique_ptr<Members> members_;
  const TlsOptions tls_;
  CancellationToken cancellation_;
  std::unique_ptr<WatchStream> watch_;
  const Connection* watched_ = nullptr;  // Kept alive by watch_.
};

}  // namespace qs::internal
