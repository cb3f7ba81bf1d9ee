#include <grpc/grpc_security_constants.h>

#include <string>
#include <vector>

#include "lib/rpc/server/services.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

std::vector<std::string> CertificateNames(const grpc::ServerContext& context) {
  std::vector<std::string> names;
  for (const char* property : {GRPC_X509_SAN_PROPERTY_NAME, GRPC_X509_CN_PROPERTY_NAME}) {
    for (const grpc::string_ref& name : context.auth_context()->FindPropertyValues(property)) {
      names.emplace_back(name.data(), name.size());
    }
  }
  return names;
}

}  // namespace

absl::Status CallAuthorizer::Check(const grpc::ServerContext& context, std::string_view database,
                                   Right right) const {
  return policy_->Check(Metadata(context, "authorization", ""),
                        by_certificate_ ? CertificateNames(context) : std::vector<std::string>(),
                        database, right);
}

std::vector<std::string> CallAuthorizer::Readable(const grpc::ServerContext& context) const {
  std::vector<std::string> names;
  for (const auto& [name, source] : databases_) {
    if (Check(context, name, Right::kRead).ok()) names.push_back(name);
  }
  return names;
}

bool CallAuthorizer::Permits(const grpc::ServerContext& context, Right right) const {
  return Check(context, Metadata(context, "qs-database", kDefaultDatabase), right).ok();
}

absl::StatusOr<ReplicationSource*> CallAuthorizer::Admit(const grpc::ServerContext& context,
                                                         Right right) const {
  const std::string_view name = Metadata(context, "qs-database", kDefaultDatabase);
  if (absl::Status allowed = Check(context, name, right); !allowed.ok()) {
    listener_.ReportRefusedCredentials(context.peer(), absl::IsUnauthenticated(allowed)
                                                           ? Message(allowed)
                                                           : "it lacks the right that it needs");
    return allowed;
  }
  if (const auto it = databases_.find(name); it != databases_.end()) return it->second.get();
  // Not NotFound, which a caller might take for an absent key.
  return absl::FailedPreconditionError("this server has no database " + Quote(name));
}

grpc::Status CallAuthorizer::Serve(
    const grpc::ServerContext& context, Right right,
    absl::FunctionRef<absl::Status(ReplicationSource&)> handler) const {
  ++calls_;
  const absl::StatusOr<ReplicationSource*> source = Admit(context, right);
  const absl::Status status = source.ok() ? handler(**source) : source.status();
  --calls_;
  if (absl::IsCancelled(status)) return {grpc::UNAVAILABLE, "the node is closing"};
  constexpr size_t kMaxMessageBytes = 2000;  // It travels in metadata, which is limited.
  return {static_cast<grpc::StatusCode>(status.code()),
          Message(status).substr(0, kMaxMessageBytes)};
}

absl::Status CallAuthorizer::CheckAuthorized(const grpc::ServerContext& context) const {
  if (shutting_down_) return absl::UnavailableError("the server is shutting down");
  return context.IsCancelled() ? CallerLeft() : Admit(context, Right::kRead).status();
}

bool CallAuthorizer::AwaitCaller(grpc::ServerContext& context,
                                 absl::FunctionRef<bool()> read) const {
  {
    MutexLock lock(mu_);
    if (shutting_down_) return false;
    idle_calls_.insert(&context);
  }
  const bool arrived = read();
  MutexLock lock(mu_);
  idle_calls_.erase(&context);
  return arrived;
}

void CallAuthorizer::BeginShutdown() {
  MutexLock lock(mu_);
  shutting_down_ = true;
  for (grpc::ServerContext* call : idle_calls_) call->TryCancel();
}

}  // namespace qs::internal
