// Calls to an etcd cluster.
#pragma once

#include <grpcpp/impl/codegen/proto_utils.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "etcd/qs_etcd.pb.h"
#include "lib/discovery/address_book.h"
#include "lib/rpc/client/connection.h"
#include "lib/util/retry_policy.h"
#include "qs/store.h"

namespace qs::internal {

// Stays with one member until a call fails or it is no longer listed, then moves to the next. It
// repeats no call, since only the caller can tell whether that is safe. Thread-safe, except for
// AwaitChange.
class EtcdClient {
 public:
  struct Member {
    Endpoint endpoint;
    std::shared_ptr<Connection> connection;
  };

  using WatchStream = ReplyStream<etcd::WatchReply>;

  // Does not wait for the network.
  static absl::StatusOr<std::unique_ptr<EtcdClient>> Open(const EtcdOptions& options);
  // Starts to look up the names among the endpoints.
  void Discover(AddressBook::Hooks hooks) { book_->Start(std::move(hooks)); }

  // Unavailable, whose outcome is unknown, for whatever another try may mend.
  absl::StatusOr<etcd::TxnReply> Run(const etcd::Txn& txn, absl::Duration timeout);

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
  std::string endpoint() const;
  // Has the next call go to the next member.
  void MoveOn();
  // Fails every call, in progress or to come.
  void Close();

 private:
  EtcdClient(std::unique_ptr<AddressBook> book, TlsOptions tls)
      : book_(std::move(book)), tls_(std::move(tls)) {}

  absl::StatusOr<Member> MemberAt(const Endpoint& endpoint) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::StatusOr<std::shared_ptr<Connection>> Dial(const Endpoint& endpoint) const;

  const std::unique_ptr<AddressBook> book_;
  const TlsOptions tls_;
  CancellationToken cancellation_;

  mutable Mutex mu_;
  // With former members that a call still uses, so that Close reaches those too.
  std::vector<Member> dialled_ ABSL_GUARDED_BY(mu_);
  Endpoint current_ ABSL_GUARDED_BY(mu_);
  bool move_on_ ABSL_GUARDED_BY(mu_) = false;
  bool closed_ ABSL_GUARDED_BY(mu_) = false;

  std::unique_ptr<WatchStream> watch_;
  const Connection* watched_ = nullptr;  // Kept alive by watch_.
};

}  // namespace qs::internal
