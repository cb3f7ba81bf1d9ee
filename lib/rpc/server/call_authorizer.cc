#include "lib/rpc/server/call_authorizer.h"

#include <grpc/grpc_security_constants.h>

#include "lib/util/status.h"

namespace qs::internal {

std::string_view Metadata(const grpc::ServerContext& context, const char* name,
                          std::string_view otherwise) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return otherwise;
  return {found->second.data(), found->second.size()};
}

Credentials CallAuthorizer::CredentialsOf(const grpc::ServerContext& context) const {
  Credentials caller{std::string(Metadata(context, "authorization", "")),
                     {},
                     std::string(Metadata(context, "qs-database", kDefaultDatabase))};
  if (!by_certificate_) return caller;
  for (const char* property : {GRPC_X509_SAN_PROPERTY_NAME, GRPC_X509_CN_PROPERTY_NAME}) {
    for (const grpc::string_ref& name : context.auth_context()->FindPropertyValues(property)) {
      caller.certificate_names.emplace_back(name.data(), name.size());
    }
  }
  return caller;
}

absl::Status CallAuthorizer::Check(const Credentials& caller, Right right) const {
  return policy_->Check(caller.authorization, caller.certificate_names, caller.database, right);
}

absl::StatusOr<Grant> CallAuthorizer::CheckWriter(const Credentials& caller) const {
  return policy_->CheckWriter(caller.authorization, caller.certificate_names, caller.database);
}

void CallAuthorizer::ReportRefusal(const std::string& peer, const absl::Status& refusal) const {
  listener_.ReportRefusedCredentials(peer, absl::IsUnauthenticated(refusal)
                                               ? Message(refusal)
                                               : "it lacks the right that it needs");
}

absl::StatusOr<ReplicationSource*> CallAuthorizer::Find(std::string_view database) const {
  if (const auto it = databases_.find(database); it != databases_.end()) return it->second.get();
  // Not NotFound, which a caller might take for an absent key.
  return absl::FailedPreconditionError("this server has no database " + Quote(database));
}

std::vector<std::string> CallAuthorizer::Readable(const Credentials& caller) const {
  std::vector<std::string> names;
  for (const auto& [name, source] : databases_) {
    if (policy_->Check(caller.authorization, caller.certificate_names, name, Right::kRead).ok()) {
      names.push_back(name);
    }
  }
  return names;
}

}  // namespace qs::internal
