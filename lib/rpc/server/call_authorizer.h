// Decides which database a call is for, and whether its caller may use it.
#pragma once

#include <grpcpp/server_context.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/replication/replication_source.h"
#include "qs/listener.h"
#include "qs/security.h"

namespace qs::internal {

std::string_view Metadata(const grpc::ServerContext& context, const char* name,
                          std::string_view otherwise);

// All that a caller's rights depend on.
struct Credentials {
  std::string authorization;
  std::vector<std::string> certificate_names;
  std::string database;
};

// Thread-safe.
class CallAuthorizer {
 public:
  using Databases = std::map<std::string, std::unique_ptr<ReplicationSource>, std::less<>>;

  CallAuthorizer(Listener& listener, std::unique_ptr<AccessPolicy> policy, bool by_certificate,
                 Databases databases)
      : listener_(listener),
        policy_(std::move(policy)),
        by_certificate_(by_certificate),
        databases_(std::move(databases)) {}

  Credentials CredentialsOf(const grpc::ServerContext& context) const;

  // A token that is limited to prefixes passes only the second of these.
  absl::Status Check(const Credentials& caller, Right right) const;
  absl::StatusOr<Grant> CheckWriter(const Credentials& caller) const;
  // Logs and counts the error of a check that has ended a call.
  void ReportRefusal(const std::string& peer, const absl::Status& refusal) const;

  absl::StatusOr<ReplicationSource*> Find(std::string_view database) const;
  // The names of the databases that the caller may read, in order.
  std::vector<std::string> Readable(const Credentials& caller) const;

 private:
  Listener& listener_;
  std::unique_ptr<AccessPolicy> policy_;
  const bool by_certificate_;
  Databases databases_;
};

}  // namespace qs::internal
