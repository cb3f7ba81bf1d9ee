#include "tests/campaign/etcd_fleet.h"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <memory>
#include <utility>

#include "qs/server.h"
#include "qs/status_macros.h"
#include "tests/support/data.h"

namespace qs::campaign {
namespace {

using absl::Milliseconds;
using test::Forwarder;
using test::Must;
using Heal = Fault::Heal;

constexpr size_t kMembers = 3;
constexpr size_t kRoots = 3;

// The real sockets of one root. Its followers use the wires instead.
struct Sockets {
  test::ReservedPort listen;
  std::deque<Forwarder> links;  // One to each member, then the one by which other roots copy.
};

class RootHost final : public LocalHost {
 public:
  RootHost(NodeSpec spec, const std::string& dir, History& history, Wires& wires,
           std::unique_ptr<Sockets> sockets)
      : LocalHost(std::move(spec), dir, history, wires), sockets_(std::move(sockets)) {}

  absl::Status TryStart() override {
    for (Forwarder& link : links()) link.Restore();
    QS_RETURN_IF_ERROR(LocalHost::TryStart());
    server_ = Must(Server::Start({sockets_->listen.address(), spec().etcd.peer_security}, node()));
    return absl::OkStatus();
  }

  void Stop() override {
    LocalHost::Stop();
    server_->Shutdown(absl::ZeroDuration());
    server_.reset();
  }

  std::deque<Forwarder>& links() { return sockets_->links; }

 private:
  // Otherwise it could tell etcd that it holds what the crash has taken.
  void Unplug() override {
    LocalHost::Unplug();
    for (Forwarder& link : links()) link.Cut();
  }

  const std::unique_ptr<Sockets> sockets_;
  std::unique_ptr<Server> server_;
};

// Applies `trouble` to one link of a root, or to all of them.
Heal BreakLinks(Host& host, Dice& dice, void (Forwarder::*trouble)()) {
  auto* root = dynamic_cast<RootHost*>(&host);
  if (root == nullptr) return nullptr;
  if (dice.OneIn(3)) {
    (dice.Pick(root->links()).*trouble)();
  } else {
    for (Forwarder& link : root->links()) (link.*trouble)();
  }
  return [root] {
    for (Forwarder& link : root->links()) link.Restore();
  };
}

}  // namespace

// Elections take half of etcd's usual time, so that more of them fit in a run.
EtcdFleet::EtcdFleet(History& history)
    : LocalFleet(history, {}),
      etcd_(kMembers, {"--heartbeat-interval=50", "--election-timeout=500"}) {
  using enum Role;
  const RetentionOptions brief{.history = Milliseconds(300), .log_age = Milliseconds(300)};
  const RetentionOptions longer{.history = absl::Seconds(3), .log_age = absl::Seconds(3)};
  const Security security{.token_file = test::WriteTokenFile(dir_ / "token")};
  for (size_t i = 0; i < kRoots; ++i) {
    // The log in etcd is so short that a root which was away must often copy from another.
    NodeSpec spec{.name = "root-" + std::to_string(i + 1),
                  .retention = i == 0 ? brief : longer,
                  .hot_table_bytes = i == 1 ? kHoldsALittle : kHoldsEverything,
                  .etcd = {.insecure = true,
                           .peer_security = security,
                           .timeout = Milliseconds(300),
                           .max_log_bytes = 128 << 10,
                           .create_database = true}};
    auto sockets = std::make_unique<Sockets>();
    for (size_t member = i; member < i + kMembers; ++member) {
      spec.etcd.endpoints.push_back(
          sockets->links.emplace_back(etcd_.port(member % kMembers)).address());
    }
    spec.etcd.advertise = sockets->links.emplace_back(sockets->listen.port()).address();
    Add(std::make_unique<RootHost>(spec, dir_ / spec.name, history, wires(), std::move(sockets)));
  }
  const CacheOptions tiny{32 << 10, 64 << 10, absl::ZeroDuration()};
  Add({"replica-1", kReplica, {"root-1", "root-2", "root-3"}, {}, longer});
  Add({"replica-2", kReplica, {"root-3", "replica-1", "root-2"}, {}, brief, {}, kHoldsALittle});
  // It fetches from roots that may be behind the one that it follows.
  Add({"proxy-1", kProxy, {"root-2", "root-3", "root-1"}, {}, {}, tiny});
  Add({.name = "proxy-2",
       .role = kProxy,
       .upstreams = {"replica-1", "replica-2"},
       .cache = tiny,
       .relays = {"proxy-1", "proxy-2"}});
}

Heal EtcdFleet::Strike(const std::vector<size_t>& members, bool kill) {
  if (std::ranges::any_of(members, [this](size_t i) { return down_.contains(i); })) return nullptr;
  for (const size_t i : members) {
    kill ? etcd_.member(i).Kill() : etcd_.member(i).Freeze();
    down_.insert(i);
  }
  return [this, members, kill] {
    for (const size_t i : members) {
      kill ? etcd_.member(i).Start() : etcd_.member(i).Thaw();
      down_.erase(i);
    }
  };
}

// The log survives the loss of one root's disk at a time, so the last loss is made good first.
Heal EtcdFleet::WipeRoot(Host& host) {
  if (host.spec().role != Role::kRoot) return nullptr;
  const Index head = etcd_.State().head.index;
  for (size_t i = 0; i < kRoots; ++i) {
    Must(root(i).session()->reader->WaitFor(head, test::kPatience));
  }
  host.Stop();
  std::filesystem::remove_all(host.dir());
  host.Forget();
  return [&host] { host.Start(); };
}

std::vector<Fault> EtcdFleet::Faults() {
  std::vector<Fault> faults = LocalFleet::Faults();
  std::erase_if(faults, [](const Fault& fault) { return fault.name == "promote"; });
  // The other campaigns attend to followers, so here roots get their own share of crashes.
  for (const bool power_cut : {false, true}) {
    faults.push_back({power_cut ? "power cut of a root" : "crash of a root", 12,
                      [power_cut](Host& host, Dice& dice) -> Heal {
                        if (host.spec().role != Role::kRoot) return nullptr;
                        static_cast<LocalHost&>(host).Crash(power_cut, dice);
                        return [&host] { host.Start(); };
                      }});
  }
  faults.push_back({"wiped root", 5, [this](Host& host, Dice&) { return WipeRoot(host); }, true});
  faults.push_back({"cut links of a root", 12, [](Host& host, Dice& dice) {
                      return BreakLinks(host, dice, &Forwarder::Cut);
                    }});
  faults.push_back({"frozen links of a root", 12, [](Host& host, Dice& dice) {
                      return BreakLinks(host, dice, &Forwarder::Freeze);
                    }});

  const auto add = [&](const std::string& name, uint64_t weight, bool alone,
                       const std::function<Heal(Dice&)>& inject) {
    faults.push_back({name, weight, [inject](Host&, Dice& dice) { return inject(dice); }, alone,
                      /*spares_host=*/true});
  };
  for (const bool kill : {true, false}) {
    const std::string how = kill ? "killed" : "frozen";
    add(how + " etcd member", 8, /*alone=*/false,
        [this, kill](Dice& dice) { return Strike({dice.Below(kMembers)}, kill); });
    add(how + " etcd leader", 6, /*alone=*/true, [this, kill](Dice&) {
      etcd_.State();  // Waits until there is one.
      return Strike({etcd_.Leader()}, kill);
    });
  }
  add("killed etcd cluster", 3, /*alone=*/true, [this](Dice&) {
    return Strike({0, 1, 2}, /*kill=*/true);
  });
  return faults;
}

}  // namespace qs::campaign
