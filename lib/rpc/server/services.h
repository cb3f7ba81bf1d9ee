// The two gRPC services, and the authorisation of their calls.
#pragma once

#include <grpcpp/server_context.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "lib/replication/replication_source.h"
#include "lib/util/tasks.h"
#include "qs/listener.h"
#include "qs/security.h"

namespace grpc {
class Service;
}

namespace qs::internal {

// Decides which database a call is for, and whether it may go on. Thread-safe.
class CallAuthorizer {
 public:
  // How long a call that waits may go without a look at whether it should still be running.
  static constexpr absl::Duration kRecheckPeriod = absl::Milliseconds(200);

  CallAuthorizer(Listener& listener, std::unique_ptr<AccessPolicy> policy, bool by_certificate,
                 std::map<std::string, std::unique_ptr<ReplicationSource>, std::less<>> databases)
      : listener_(listener),
        policy_(std::move(policy)),
        by_certificate_(by_certificate),
        databases_(std::move(databases)) {}

  absl::StatusOr<ReplicationSource*> Admit(const grpc::ServerContext& context, Right right) const;
  // The names of the databases that the caller may read, in order.
  std::vector<std::string> Readable(const grpc::ServerContext& context) const;
  // Whether the caller has the right. Unlike Admit, this does not report a refusal.
  bool Permits(const grpc::ServerContext& context, Right right) const;
  // Runs `handler` if the caller has the right.
  grpc::Status Serve(const grpc::ServerContext& context, Right right,
                     absl::FunctionRef<absl::Status(ReplicationSource&)> handler) const;

  // For calls without an end of their own: fails once the caller has left, has lost the right to
  // read, or the server is shutting down.
  absl::Status CheckAuthorized(const grpc::ServerContext& context) const;
  // Runs `read`, which waits for a caller that may have nothing to send. A shutdown cancels that.
  bool AwaitCaller(grpc::ServerContext& context, absl::FunctionRef<bool()> read) const;
  void BeginShutdown();

  // How many calls are in Serve.
  int calls() const { return calls_; }

 private:
  absl::Status Check(const grpc::ServerContext& context, std::string_view database,
                     Right right) const;

  Listener& listener_;
  const std::unique_ptr<AccessPolicy> policy_;
  const bool by_certificate_;
  const std::map<std::string, std::unique_ptr<ReplicationSource>, std::less<>> databases_;
  std::atomic<bool> shutting_down_ = false;
  mutable std::atomic<int> calls_ = 0;
  mutable Mutex mu_;
  mutable std::set<grpc::ServerContext*> idle_calls_ ABSL_GUARDED_BY(mu_);
};

inline std::string_view Metadata(const grpc::ServerContext& context, const char* name,
                                 std::string_view otherwise) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return otherwise;
  return {found->second.data(), found->second.size()};
}

inline absl::Status CallerLeft() { return absl::CancelledError("the caller has left"); }

// For streams that hold something which others may be waiting for. A caller that takes no message
// for half a minute loses its call.
class StallGuard {
 public:
  explicit StallGuard(grpc::ServerContext& context) : context_(context) {}
  ~StallGuard() { guard_.Close(); }

  template <typename Writer, typename Message>
  absl::Status Send(Writer& writer, const Message& message) const {
    const TimerId timer = Runtime::System().RunAt(Deadline::After(absl::Seconds(30)),
                                                  guard_.Wrap([this] { context_.TryCancel(); }));
    const bool sent = writer.Write(message);
    Runtime::System().CancelTimer(timer);
    return sent ? absl::OkStatus() : CallerLeft();
  }

 private:
  grpc::ServerContext& context_;
  CallbackGuard guard_;
};

std::unique_ptr<grpc::Service> NewDataService(const CallAuthorizer& authorizer);
std::unique_ptr<grpc::Service> NewReplicationService(const CallAuthorizer& authorizer);

}  // namespace qs::internal
