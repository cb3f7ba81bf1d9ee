#include "lib/ext/etcd/etcd_client.h"

#include <map>

#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "lib/ext/http/http_client.h"
#include "lib/rpc/tls.h"
#include "lib/util/address.h"

namespace qs::internal {
namespace {

constexpr const char* kTxn = "/etcdserverpb.KV/Txn";

// Calls are made by name. Generated stubs would need etcd's own package name in qs's .proto file,
// and that would clash with a host that links etcd's definitions.
template <typename Reply, typename Request>
absl::StatusOr<Reply> Call(const EtcdClient::Member& member, const char* method,
                           const Request& request,
                           Deadline deadline = Deadline::After(EtcdClient::kCallTimeout)) {
  member.link->Connect(deadline);
  grpc::CompletionQueue queue;
  CallContext context(member.link, deadline);
  context.get()->AddMetadata("hasleader", "true");  // A member without one then refuses at once.
  const auto call = grpc::TemplatedGenericStub<Request, Reply>(member.link->channel())
                        .PrepareUnaryCall(context.get(), method, request, &queue);
  Reply reply;
  grpc::Status status;
  call->StartCall();
  call->Finish(&reply, &status, &queue);
  ShutDownAndDrain(queue);
  QS_RETURN_IF_ERROR(context.Translate(status));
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
  // Bad credentials are refused now, even if every endpoint is a name.
  QS_RETURN_IF_ERROR(StartGrpc());
  QS_RETURN_IF_ERROR(Annotate(ClientCredentials(options.tls).status(), "etcd"));
  const auto dial = [security = Security{.tls = options.tls}](const Endpoint& endpoint) {
    return Connection::Open(endpoint.address, SecurityFor(endpoint, security),
                            std::string(kDefaultDatabase));
  };
  auto members = Members::Open(addresses, options.discovery, dial, Members::Order::kSticky);
  QS_RETURN_IF_ERROR(Annotate(members.status(), "etcd"));
  return std::unique_ptr<EtcdClient>(new EtcdClient(*std::move(members), options.tls));
}

absl::StatusOr<EtcdClient::Member> EtcdClient::Choose(Deadline deadline) {
  const auto members = members_->Await(deadline);
  if (!members.ok()) return Annotate(Explain(members.status()), "etcd");
  return *(*members)->front();
}

absl::StatusOr<etcd::TxnReply> EtcdClient::Run(const etcd::Txn& txn, absl::Duration timeout) {
  const Deadline deadline = Deadline::After(timeout);
  QS_ASSIGN_OR_RETURN(const Member member, Choose(deadline));
  absl::StatusOr<etcd::TxnReply> reply = Call<etcd::TxnReply>(member, kTxn, txn, deadline);
  if (reply.ok()) return reply;
  members_->MoveToBack(*member.link);
  return Annotate(Explain(reply.status()), "etcd at " + member.address());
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
  return std::make_unique<WatchStream>(member.link, [&](auto* context, auto* queue, void* tag) {
    // The metadata then leaves with the request, and the two complete as one operation.
    context->set_initial_metadata_corked(true);
    auto stream = grpc::TemplatedGenericStub<etcd::Watch, etcd::WatchReply>(member.link->channel())
                      .PrepareCall(context, "/etcdserverpb.Watch/Watch", queue);
    stream->StartCall(nullptr);
    stream->Write(request, tag);
    return stream;
  });
}

absl::StatusOr<std::string> EtcdClient::MetricsOf(const Member& member) const {
  QS_ASSIGN_OR_RETURN(const Address address, Address::Parse(member.address()));
  const TlsOptions tls = SecurityFor(member.listing.endpoint, {.tls = tls_}).tls;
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
                                {cancellation_, /*attempts=*/1, Deadline::After(kCallTimeout)}));
  if (reply.status == 200) return std::move(reply.body);
  return absl::UnavailableError(fmt::format("/metrics answers {}", reply.status));
}

absl::Status EtcdClient::CheckOneCluster() {
  std::map<uint64_t, std::string> clusters;
  QS_ASSIGN_OR_RETURN(const auto members, members_->Await(Deadline::Now()));
  for (const std::shared_ptr<Member>& member : *members) {
    // An empty transaction needs no rights.
    const absl::StatusOr<etcd::TxnReply> reply = RunOn(*member, {});
    if (reply.ok()) clusters.emplace(reply->header().cluster(), member->address());
  }
  if (clusters.size() <= 1) return absl::OkStatus();
  return absl::FailedPreconditionError(
      fmt::format("{} and {} are members of different clusters; list only those of one",
                  clusters.begin()->second, clusters.rbegin()->second));
}

bool EtcdClient::AwaitChange(const std::string& key, Deadline deadline) {
  const absl::StatusOr<Member> member = Choose(deadline);
  if (!member.ok()) return false;
  if (watch_ == nullptr || watched_ != member->link.get()) {
    watched_ = member->link.get();
    etcd::Watch request;
    request.mutable_create()->set_key(key);
    watch_ = Watch(*member, request);
  }
  etcd::WatchReply reply;
  // Takes every reply that has arrived, so that a burst of changes wakes the caller once.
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

std::string EtcdClient::endpoint() { return Choose(Deadline::Now()).value_or(Member()).address(); }

void EtcdClient::MoveOn() {
  if (const auto member = Choose(Deadline::Now()); member.ok()) members_->MoveToBack(*member->link);
}

void EtcdClient::Close() {
  cancellation_.Cancel();
  members_->Close();
}

}  // namespace qs::internal
