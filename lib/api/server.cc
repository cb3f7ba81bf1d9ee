#include "qs/server.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "lib/rpc/client/connection.h"
#include "lib/rpc/server/server.h"
#include "lib/util/process.h"
#include "lib/util/thread.h"

namespace qs {
namespace {

// A forked child shares the server's sockets with its parent, and must leave them alone.
class ForkSafeServer final : public Server {
 public:
  explicit ForkSafeServer(std::unique_ptr<Server> server) : server_(std::move(server)) {}
  ~ForkSafeServer() override { internal::LeakIfAbandoned(server_); }

  const std::string& address() const override { return server_->address(); }

  void SetServing(bool serving) override {
    if (!internal::Abandoned()) server_->SetServing(serving);
  }

  absl::Status Health() override {
    QS_RETURN_IF_ERROR(internal::CheckProcess());
    return server_->Health();
  }

  ListenerStats Stats() override {
    return internal::Abandoned() ? ListenerStats() : server_->Stats();
  }

  void Shutdown(absl::Duration grace) override {
    if (!internal::Abandoned()) server_->Shutdown(grace);
  }

 private:
  std::unique_ptr<Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options, Node& node) {
  return Start(options, {{std::string(kDefaultDatabase), &node}});
}

absl::StatusOr<std::unique_ptr<Server>> Server::Start(
    const ServerOptions& options, const std::map<std::string, Node*>& databases) {
  // gRPC starts a thread that waits for calls, and up to 16 for the health service. It aborts
  // without the first.
  const auto threads =
      1 + static_cast<int>(std::clamp(std::thread::hardware_concurrency() / 2, 2U, 16U));
  QS_RETURN_IF_ERROR(internal::EnterProcess());
  QS_RETURN_IF_ERROR(internal::StartGrpc());
  QS_RETURN_IF_ERROR(internal::CheckSpareThreads(threads));
  QS_ASSIGN_OR_RETURN(std::unique_ptr<Server> server, internal::StartServer(options, databases));
  return std::make_unique<ForkSafeServer>(std::move(server));
}

}  // namespace qs
