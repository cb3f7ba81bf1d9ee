// Nodes in this process, joined by real gRPC servers on loopback.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <utility>

#include "qs/qs.h"
#include "tests/support/files.h"
#include "tests/support/network.h"
#include "tests/support/status.h"

namespace qs::test {

// A node and its server, which keep their directory and address across restarts. Steps that fail
// throw, as Must does.
template <typename NodeType, typename Options>
class Host {
 public:
  Host(Options node_options, const Security& security) : options(std::move(node_options)) {
    server_options.listen = port_.address();
    server_options.security = security;
  }

  // Opens the node and serves it, with the options as they are now. Does not wait for it.
  void Start() {
    node_ = Must(NodeType::Open(options));
    StartServing();
  }
  void Stop() {
    StopServing();
    node_.reset();
  }
  void Restart() {
    Stop();
    Start();
  }

  void StartServing() { server_ = Must(Server::Start(server_options, *node_)); }
  void StopServing() { server_.reset(); }

  NodeType* operator->() const { return node_.get(); }
  NodeType& operator*() const { return *node_; }
  NodeStats stats() const { return Must(node_->Stats()); }
  Server& server() const { return *server_; }
  const std::string& address() const { return port_.address(); }
  uint16_t port() const { return port_.port(); }

  Options options;
  ServerOptions server_options;

 private:
  ReservedPort port_;
  std::unique_ptr<NodeType> node_;
  std::unique_ptr<Server> server_;
};

using RootHost = Host<Store, StoreOptions>;
using ReplicaHost = Host<Replica, ReplicaOptions>;
using ProxyHost = Host<Proxy, ProxyOptions>;

// Owns a root and the hosts added to it, all in one temporary directory and sharing one generated
// token that may read and write.
class Deployment {
 public:
  explicit Deployment(StoreOptions root = {});

  RootHost& root() { return roots_.front(); }

  // These start a host, filling in an empty `dir` and `security.token_file`. Empty `upstreams`
  // mean the first root. Add waits until the node has reached the first root's index; Launch does
  // not wait.
  RootHost& AddRoot(StoreOptions options = {});
  ReplicaHost& AddReplica(ReplicaOptions options = {});
  ProxyHost& AddProxy(ProxyOptions options = {});
  ReplicaHost& LaunchReplica(ReplicaOptions options = {});
  ProxyHost& LaunchProxy(ProxyOptions options = {});

  std::unique_ptr<Client> Connect(const std::string& address) const;

  // Blocks until `reader` has all that the first root has.
  void CatchUp(Reader& reader);

  const Security& security() const { return security_; }
  // A path in the temporary directory that nothing uses yet.
  std::string NewPath();

 private:
  template <typename HostType, typename Options>
  HostType& Launch(std::list<HostType>& hosts, Options options);

  TempDir dir_;
  Security security_;
  int paths_ = 0;
  // Followers are declared last so that they stop first.
  std::list<RootHost> roots_;
  std::list<ReplicaHost> replicas_;
  std::list<ProxyHost> proxies_;
};

}  // namespace qs::test
