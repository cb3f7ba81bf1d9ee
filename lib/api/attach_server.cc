#include "qs/attach_server.h"

#include <utility>

#include "lib/db/node_access.h"
#include "lib/rpc/attach/owner_thread.h"
#include "lib/rpc/attach/request_loop.h"
#include "lib/util/process.h"
#include "lib/util/status.h"
#include "qs/security.h"

namespace qs {
namespace internal::attach {
namespace {

class SocketAttachServer final : public AttachServer {
 public:
  ~SocketAttachServer() override { LeakIfAbandoned(parts_); }

  absl::Status Open(const AttachOptions& options, const std::map<std::string, Node*>& nodes) {
    Parts& parts = *parts_;
    for (const auto& [name, node] : nodes) {
      QS_RETURN_IF_ERROR(ValidateDatabaseName(name));
      if (node == nullptr) return absl::InvalidArgumentError(Quote(name) + " has no node");
      QS_ASSIGN_OR_RETURN(parts.databases[name], AttachedDatabase::Open(NodeAccess::CoreOf(*node)));
    }
    QS_ASSIGN_OR_RETURN(parts.requests, RequestLoop::Start(parts.databases));
    QS_ASSIGN_OR_RETURN(parts.owner, OwnerThread::Start(parts.databases, [&parts] {
                          for (const auto& [name, database] : parts.databases) {
                            database->Refresh();
                            database->TakeSamples();
                          }
                          parts.requests->DropStalled();
                        }));
    QS_ASSIGN_OR_RETURN(
        parts.listener,
        Listener::Open({.listen = options.listen, .log = options.log, .socket = options.socket}));
    return parts.listener->Start([&parts](int socket, const std::string& /*peer*/) {
      parts.requests->Add(Descriptor(socket));
    });
  }

  const std::string& address() const override { return parts_->listener->address(); }
  absl::Status Health() override { return parts_->listener->Health(); }
  ListenerStats Stats() override { return parts_->listener->Stats(); }

 private:
  // They stop in reverse.
  struct Parts {
    AttachedDatabases databases;
    std::unique_ptr<RequestLoop> requests;
    std::unique_ptr<OwnerThread> owner;
    std::unique_ptr<Listener> listener;
  };
  std::unique_ptr<Parts> parts_ = std::make_unique<Parts>();
};

}  // namespace
}  // namespace internal::attach

absl::StatusOr<std::unique_ptr<AttachServer>> AttachServer::Start(const AttachOptions& options,
                                                                  Node& node) {
  return Start(options, {{std::string(kDefaultDatabase), &node}});
}

absl::StatusOr<std::unique_ptr<AttachServer>> AttachServer::Start(
    const AttachOptions& options, const std::map<std::string, Node*>& databases) {
  QS_RETURN_IF_ERROR(internal::EnterProcess());
  if (!options.listen.starts_with("unix:")) {
    return absl::InvalidArgumentError(
        fmt::format("readers attach at unix:PATH, not at {}", internal::Quote(options.listen)));
  }
  if (databases.empty()) return absl::InvalidArgumentError("there is no database to serve");
  auto server = std::make_unique<internal::attach::SocketAttachServer>();
  QS_RETURN_IF_ERROR(server->Open(options, databases));
  return server;
}

}  // namespace qs
