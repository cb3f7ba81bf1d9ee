// Calls to an etcd cluster.
#pragma once

#include <grpcpp/impl/codegen/proto_utils.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "etcd/qs_etcd.pb.h"
#include "lib/discovery/address_book.h"
#include "lib/rpc/connection.h"
#include "qs/store.h"

namespace qs::internal {

// Stays with one member until a call fails or it is no longer listed, then moves to the next. It
// repeats no call, since only the caller can tell whether that is safe. Thread-safe, except for
// AwaitChange.
class EtcdClient {
 public:
  // Does not wait for the network.
  static absl::StatusOr<std::unique_ptr<EtcdClient>> Open(const EtcdOptions& options);
  // Starts to look up the names among the endpoints.
  void Discover(AddressBook::Hooks hooks) { book_->Start(std::move(hooks)); }

  // Unavailable, whose outcome is unknown, for whatever another try may mend.
  absl::StatusOr<etcd::TxnReply> Run(const etcd::Txn& txn, absl::Duration timeout);
  absl::Status Compact(int64_t revision);

  // Returns false at the deadline, and true as soon as `key` may have changed. Only a hint: changes
  // can be missed. Every call must name the same key.
  bool AwaitChange(const std::string& key, Deadline deadline);

  // Of the member in use.
  std::string endpoint() const;
  // Has the next call go to the next member.
  void MoveOn();
  void Close();

 private:
  struct Member {
    Endpoint endpoint;
    std::shared_ptr<Connection> connection;
  };

  EtcdClient(std::unique_ptr<AddressBook> book, TlsOptions tls)
      : book_(std::move(book)), tls_(std::move(tls)) {}

  // The member to use now. Waits until the deadline for a first answer to some name.
  absl::StatusOr<Member> Choose(Deadline deadline);
  absl::StatusOr<std::shared_ptr<Connection>> Dial(const Endpoint& endpoint) const;
  template <typename Reply, typename Request>
  absl::StatusOr<Reply> Call(const char* method, const Request& request, absl::Duration timeout);

  const std::unique_ptr<AddressBook> book_;
  const TlsOptions tls_;

  mutable Mutex mu_;
  // With former members that a call still uses, so that Close reaches those too.
  std::vector<Member> dialled_ ABSL_GUARDED_BY(mu_);
  Endpoint current_ ABSL_GUARDED_BY(mu_);
  bool move_on_ ABSL_GUARDED_BY(mu_) = false;
  bool closed_ ABSL_GUARDED_BY(mu_) = false;

  std::unique_ptr<ReplyStream<etcd::Ignored>> watch_;
  const Connection* watched_ = nullptr;  // Kept alive by watch_.
};

}  // namespace qs::internal
