#include "lib/etcd/etcd_client.h"

#include <grpcpp/impl/codegen/client_unary_call.h>

#include "absl/strings/strip.h"
#include "absl/time/clock.h"

namespace qs::internal {
namespace {

// Generated stubs would take their paths from etcd's package name, which a host may have taken.
using grpc::internal::RpcMethod;

// Takes the URLs that etcd's own tools print, too.
absl::StatusOr<std::string> AddressOf(const std::string& endpoint, bool tls) {
  absl::string_view address = absl::StripSuffix(endpoint, "/");
  if (absl::ConsumePrefix(&address, tls ? "http://" : "https://")) {
    return absl::InvalidArgumentError(fmt::format("the scheme of {} does not match: {}",
                                                  Quote(endpoint),
                                                  tls ? "TLS is on" : "no CA file is given"));
  }
  return std::string(absl::StripPrefix(address, tls ? "https://" : "http://"));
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
  auto client = std::make_unique<EtcdClient>();
  for (const std::string& endpoint : options.endpoints) {
    const absl::StatusOr<std::string> address = AddressOf(endpoint, tls);
    const absl::StatusOr<std::shared_ptr<Connection>> connection =
        address.ok()
            ? Connection::Open(*address, {.tls = options.tls}, std::string(kDefaultDatabase))
            : address.status();
    QS_RETURN_IF_ERROR(Annotate(connection.status(), "etcd"));
    client->members_.push_back({*address, *connection});
  }
  return client;
}

template <typename Reply, typename Request>
absl::StatusOr<Reply> EtcdClient::Call(const char* method, const Request& request,
                                       absl::Duration timeout) {
  size_t turn = turn_;
  const Member& member = members_[turn % members_.size()];
  const Deadline deadline = Deadline::After(timeout);
  member.connection->Connect(deadline);
  CallContext context(member.connection, deadline);
  context.get()->AddMetadata("hasleader", "true");  // A member without one then refuses at once.
  Reply reply;
  const absl::Status status = context.Translate(grpc::internal::BlockingUnaryCall(
      member.connection->channel().get(), {method, RpcMethod::NORMAL_RPC}, context.get(), request,
      &reply));
  if (status.ok()) return reply;
  turn_.compare_exchange_strong(turn, turn + 1);
  return Annotate(Explain(status), "etcd at " + member.endpoint);
}

absl::StatusOr<etcd::TxnReply> EtcdClient::Run(const etcd::Txn& txn, absl::Duration timeout) {
  return Call<etcd::TxnReply>("/etcdserverpb.KV/Txn", txn, timeout);
}

absl::Status EtcdClient::Compact(int64_t revision) {
  etcd::Compaction request;
  request.set_revision(revision);
  return Call<etcd::Ignored>("/etcdserverpb.KV/Compact", request, absl::Seconds(1)).status();
}

bool EtcdClient::AwaitChange(const std::string& key, Deadline deadline) {
  using Stream = ReplyStream<etcd::Ignored>;
  if (const size_t turn = turn_; watch_ == nullptr || watch_turn_ != turn) {
    watch_turn_ = turn;
    etcd::Watch request;
    request.mutable_create()->set_key(key);
    const std::shared_ptr<Connection>& connection = members_[turn % members_.size()].connection;
    // etcd goes on sending after the caller has closed its half of the stream.
    watch_ = std::make_unique<Stream>(connection, [&](auto* context, auto* queue, void* tag) {
      return grpc::internal::ClientAsyncReaderFactory<etcd::Ignored>::Create(
          connection->channel().get(), queue,
          {"/etcdserverpb.Watch/Watch", RpcMethod::SERVER_STREAMING}, context, request,
          /*start=*/true, tag);
    });
  }
  etcd::Ignored reply;
  // Takes all that has arrived, so that many changes cause one look.
  for (bool changed = false;; changed = true) {
    const absl::StatusOr<Stream::Outcome> outcome =
        watch_->Read(reply, changed ? Deadline::Now() : deadline);
    if (outcome.ok() && *outcome == Stream::Outcome::kReply) continue;
    if (outcome.ok() && *outcome == Stream::Outcome::kTimeout) return changed;
    watch_.reset();
    if (!absl::IsCancelled(outcome.status())) absl::SleepFor(deadline.remaining());
    return false;
  }
}

void EtcdClient::Close() {
  for (const Member& member : members_) member.connection->Close();
}

}  // namespace qs::internal
