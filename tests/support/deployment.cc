#include "tests/support/deployment.h"

#include <type_traits>

#include "tests/support/data.h"

namespace qs::test {

template <typename HostType, typename Options>
HostType& Deployment::Launch(std::list<HostType>& hosts, Options options) {
  if (options.dir.empty()) options.dir = NewPath();
  if constexpr (!std::is_same_v<HostType, RootHost>) {
    if (options.upstreams.empty()) options.upstreams = {root().address()};
    if (options.security.token_file.empty()) options.security.token_file = security_.token_file;
  }
  HostType& host = hosts.emplace_back(std::move(options), security_);
  host.Start();
  return host;
}

Deployment::Deployment(StoreOptions root)
    : security_{.token_file = WriteTokenFile(dir_ / "token")} {
  AddRoot(std::move(root));
}

RootHost& Deployment::AddRoot(StoreOptions options) { return Launch(roots_, std::move(options)); }

ReplicaHost& Deployment::LaunchReplica(ReplicaOptions options) {
  return Launch(replicas_, std::move(options));
}

ProxyHost& Deployment::LaunchProxy(ProxyOptions options) {
  return Launch(proxies_, std::move(options));
}

ReplicaHost& Deployment::AddReplica(ReplicaOptions options) {
  ReplicaHost& replica = LaunchReplica(std::move(options));
  CatchUp(*replica);
  return replica;
}

ProxyHost& Deployment::AddProxy(ProxyOptions options) {
  ProxyHost& proxy = LaunchProxy(std::move(options));
  CatchUp(*proxy);
  return proxy;
}

std::unique_ptr<Client> Deployment::Connect(const std::string& address) const {
  return Must(Client::Connect({.address = address, .security = security_}));
}

void Deployment::CatchUp(Reader& reader) { Must(reader.WaitFor(root()->index(), kPatience)); }

std::string Deployment::NewPath() { return dir_ / std::to_string(++paths_); }

}  // namespace qs::test
