#include "lib/ext/etcd/etcd_client.h"

#include <grpcpp/impl/codegen/client_unary_call.h>

#include <algorithm>
#include <map>

#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "lib/ext/http/http_client.h"
#include "lib/rpc/tls.h"
#include "lib/util/address.h"

namespace qs::internal {
namespace {

// Generated stubs would take their paths from etcd's package name, which a host may have taken.
using grpc::internal::RpcMethod;

constexpr const char* kTxn = "/etcdserverpb.KV/Txn";
constexpr absl::Duration kBriefCall = absl::Seconds(1);

template <typename Reply, typename Request>
absl::StatusOr<Reply> Call(const EtcdClient::Member& member, const char* method,
                           const Request& request,
                           Deadline deadline = Deadline::After(kBriefCall)) {
  member.connection->Connect(deadline);
  CallContext context(member.connection, deadline);
  context.get()->AddMetadata("hasleader", "true");  // A member without one then refuses at once.
  Reply reply;
  QS_RETURN_IF_ERROR(context.Translate(grpc::internal::BlockingUnaryCall(
      member.connection->channel().get(), {method, RpcMethod::NORMAL_RPC}, context.get(), request,
      &reply)));
  return reply;
}

// Takes the URLs that etcd's own tools print, too.
absl::StatusOr<std::string> AddressOf(const std::string& endpoint, bool tls) {
  absl::string_view address = endpoint;
  if (absl::ConsumePrefix(&address, tls ? "http://" : "https://")) {
    return absl::InvalidArgumentError(fmt::format("the scheme of {} does not match: {}",
                                                  Quote(endpoint),
                                                  tls ? "TLS is on" : "no CA file is given"));
  }
  if (absl::ConsumePrefix(&address, tls ? "https://" : "http://")) {
    absl::ConsumeSuffix(&address, "/");
  }
  return std::string(address);
}

absl::Status Explain(const absl::Status& status) {
  const std::string message = Message(status);
  if (absl::IsDeadlineExceeded(status)) return absl::UnavailableError("no answer in time");
  if (absl::IsResourceExhausted(status) && message.find("space exceeded") != std::string::npos) {
    return absl::ResourceExhaustedError(
        message + "; compact and defragment etcd or raise its quota, then disarm its alarm");
  }
  // Any other code would be read as the fault of the write that happened to meet it.
  return absl::IsCancelled(status) ? status : absl::UnavailableError(message);
}

}  // namespace

absl::StatusOr<std::unique_ptr<EtcdClient>> EtcdClient::Open(const EtcdOptions& options) {
  const bool tls = !options.tls.ca_file.empty();
  if (!tls && !options.insecure) {
    return absl::FailedPreconditionError(
        "refusing to reach etcd in clear: give the TLS authority (CA file) that signs its "
        "certificates, or set insecure");
  }
  std::vector<std::string> addresses;
  for (const std::string& endpoint : options.endpoints) {
    const absl::StatusOr<std::string> address = AddressOf(endpoint, tls);
    QS_RETURN_IF_ERROR(Annotate(address.status(), "etcd"));
    addresses.push_back(*address);
  }
  absl::StatusOr<std::unique_ptr<AddressBook>> book =
      AddressBook::Open(addresses, options.discovery);
  QS_RETURN_IF_ERROR(Annotate(book.status(), "etcd"));
  std::unique_ptr<EtcdClient> client(new EtcdClient(*std::move(book), options.tls));

  // What could never be dialled is refused now, not when a name has been looked up.
  QS_RETURN_IF_ERROR(StartGrpc());
  QS_RETURN_IF_ERROR(Annotate(ClientCredentials(options.tls).status(), "etcd"));
  std::erase_if(addresses, [](const std::string& address) { return !IsDnsName(address); });
  for (const Listing& plain : client->book_->listings())
    addresses.push_back(plain.endpoint.address);
  for (const std::string& address : addresses) {
    QS_RETURN_IF_ERROR(Annotate(client->Dial({address}).status(), "etcd"));
  }
  return client;
}

absl::StatusOr<std::shared_ptr<Connection>> EtcdClient::Dial(const Endpoint& endpoint) const {
  return Connection::Open(endpoint.address, SecurityFor(endpoint, {.tls = tls_}),
                          std::string(kDefaultDatabase));
}

absl::StatusOr<EtcdClient::Member> EtcdClient::Choose(Deadline deadline) {
  book_->AwaitFirstAnswer(deadline);
  MutexLock lock(mu_);
  if (closed_) return ClosedError();
  const std::vector<Listing> listed = book_->listings();
  if (listed.empty()) return absl::UnavailableError("etcd: " + book_->trouble());
  const auto find = [&listed](const Endpoint& endpoint) {
    return std::ranges::find(listed, endpoint, &Listing::endpoint);
  };
  std::erase_if(dialled_, [&](const Member& member) {
    return member.connection.use_count() == 1 && find(member.endpoint) == listed.end();
  });

  auto next = find(current_);
  if (std::exchange(move_on_, false) && next != listed.end()) ++next;
  current_ = (next != listed.end() ? *next : listed.front()).endpoint;
  absl::StatusOr<Member> member = MemberAt(current_);
  move_on_ = !member.ok();
  return member;
}

absl::StatusOr<EtcdClient::Member> EtcdClient::MemberAt(const Endpoint& endpoint) {
  const auto known = std::ranges::find(dialled_, endpoint, &Member::endpoint);
  if (known != dialled_.end()) return *known;
  const absl::StatusOr<std::shared_ptr<Connection>> connection = Dial(endpoint);
  if (connection.ok()) return dialled_.emplace_back(Member{endpoint, *connection});
  return Annotate(Explain(connection.status()), "etcd");
}

absl::StatusOr<etcd::TxnReply> EtcdClient::Run(const etcd::Txn& txn, absl::Duration timeout) {
  const Deadline deadline = Deadline::After(timeout);
  QS_ASSIGN_OR_RETURN(const Member member, Choose(deadline));
  absl::StatusOr<etcd::TxnReply> reply = Call<etcd::TxnReply>(member, kTxn, txn, deadline);
  if (reply.ok()) return reply;
  MutexLock lock(mu_);
  move_on_ |= current_ == member.endpoint;  // Calls that fail together skip no member.
  return Annotate(Explain(reply.status()), "etcd at " + member.endpoint.address);
}

absl::StatusOr<etcd::TxnReply> EtcdClient::RunOn(const Member& member, const etcd::Txn& txn) {
  return Call<etcd::TxnReply>(member, kTxn, txn);
}

absl::Status EtcdClient::Compact(const Member& member, int64_t revision) {
  etcd::Compaction request;
  request.set_revision(revision);
  return Call<etcd::Ignored>(member, "/etcdserverpb.KV/Compact", request).status();
}

absl::StatusOr<etcd::MemberStatus> EtcdClient::StatusOf(const Member& member) {
  return Call<etcd::MemberStatus>(member, "/etcdserverpb.Maintenance/Status", etcd::Ignored());
}

std::unique_ptr<EtcdClient::WatchStream> EtcdClient::Watch(const Member& member,
                                                           const etcd::Watch& request) {
  // etcd goes on sending after the caller has closed its half of the stream.
  return std::make_unique<WatchStream>(
      member.connection, [&](auto* context, auto* queue, void* tag) {
        return grpc::internal::ClientAsyncReaderFactory<etcd::WatchReply>::Create(
            member.connection->channel().get(), queue,
            {"/etcdserverpb.Watch/Watch", RpcMethod::SERVER_STREAMING}, context, request,
            /*start=*/true, tag);
      });
}

absl::StatusOr<std::string> EtcdClient::MetricsOf(const Member& member) const {
  QS_ASSIGN_OR_RETURN(const Address address, Address::Parse(member.endpoint.address));
  const TlsOptions tls = SecurityFor(member.endpoint, {.tls = tls_}).tls;
  HttpClient http({.ca_file = tls.ca_file,
                   .cert_file = tls.cert_file,
                   .key_file = tls.key_file,
                   .unix_socket = address.path,
                   .connect_to = address.is_unix() ? "" : address.ToString()});
  // The URL's host is the name that the certificate must have.
  const std::string host = !tls.server_name.empty() ? tls.server_name
                           : address.is_unix()      ? "localhost"
                                                    : address.host;
  QS_ASSIGN_OR_RETURN(HttpReply reply,
                      http.Send({.url = fmt::format("{}://{}/metrics",
                                                    tls.ca_file.empty() ? "http" : "https", host)},
                                {cancellation_, /*attempts=*/1, Deadline::After(kBriefCall)}));
  if (reply.status == 200) return std::move(reply.body);
  return absl::UnavailableError(fmt::format("/metrics answers {}", reply.status));
}

absl::Status EtcdClient::CheckOneCluster() {
  std::map<uint64_t, std::string> clusters;
  for (const Listing& listing : book_->listings()) {
    absl::StatusOr<Member> member;
    {
      MutexLock lock(mu_);
      if (closed_) return ClosedError();
      member = MemberAt(listing.endpoint);
    }
    if (!member.ok()) continue;
    // An empty transaction needs no rights.
    const absl::StatusOr<etcd::TxnReply> reply = RunOn(*member, {});
    if (reply.ok()) clusters.emplace(reply->header().cluster(), listing.endpoint.address);
  }
  if (clusters.size() <= 1) return absl::OkStatus();
  return absl::FailedPreconditionError(
      fmt::format("{} and {} are members of different clusters; list only those of one",
                  clusters.begin()->second, clusters.rbegin()->second));
}

bool EtcdClient::AwaitChange(const std::string& key, Deadline deadline) {
  const absl::StatusOr<Member> member = Choose(deadline);
  if (!member.ok()) return false;
  const std::shared_ptr<Connection>& connection = member->connection;
  if (watch_ == nullptr || watched_ != connection.get()) {
    watched_ = connection.get();
    etcd::Watch request;
    request.mutable_create()->set_key(key);
    watch_ = Watch(*member, request);
  }
  etcd::WatchReply reply;
  // Takes all that has arrived, so that many changes cause one look.
  for (bool changed = false;; changed = true) {
    const absl::StatusOr<WatchStream::Outcome> outcome =
        watch_->Read(reply, changed ? Deadline::Now() : deadline);
    if (outcome.ok() && *outcome == WatchStream::Outcome::kReply) continue;
    if (outcome.ok() && *outcome == WatchStream::Outcome::kTimeout) return changed;
    watch_.reset();
    if (!absl::IsCancelled(outcome.status())) absl::SleepFor(deadline.remaining());
    return false;
  }
}

std::string EtcdClient::endpoint() const {
  MutexLock lock(mu_);
  return current_.address;
}

void EtcdClient::MoveOn() {
  MutexLock lock(mu_);
  move_on_ = true;
}

void EtcdClient::Close() {
  {
    MutexLock lock(mu_);
    closed_ = true;
    for (const Member& member : dialled_) member.connection->Close();
  }
  cancellation_.Now();
  book_->Stop();
}

}  // namespace qs::internal
