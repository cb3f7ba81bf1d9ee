#include "tests/campaign/local_host.h"

#include <optional>
#include <stdexcept>
#include <utility>

#include "lib/node/core.h"
#include "lib/node/node_access.h"
#include "lib/proxy/evictor.h"
#include "tests/support/data.h"
#include "tests/support/status.h"

namespace qs::campaign {
namespace {

using Heal = Fault::Heal;
using test::Must;

internal::Core& CoreOf(const LocalHost& host) { return *internal::NodeAccess::CoreOf(host.node()); }

// Upkeep may fail while the node recovers from a full disk, or when a resync overtakes it.
Heal Upkeep(const absl::Status& status) {
  if (status.ok()) return [] {};
  Must(CheckError(status));
  return nullptr;
}

}  // namespace

LocalHost::LocalHost(NodeSpec spec, const std::string& dir, History& history, Wires& wires)
    : Host(std::move(spec), dir, history), wires_(wires), disk_(dir) {}

LocalHost::~LocalHost() {
  if (node_ != nullptr) node_->Close();
}

void LocalHost::Start() {
  node_ = Must(OpenNode(spec(), dir(), {&clock_, disk_.env(), wires_.DialerFor(name())}));
  wires_.network().Serve(name(), *node_);
  wires_.network().SetConnected(name(), true);
  OpenSession(node_);
}

void LocalHost::Stop() {
  CollectStats();
  wires_.network().SetConnected(name(), false);
  node_->Close();
}

void LocalHost::Kill() {
  Dice dice(node_->index());
  Crash(/*power_cut=*/false, dice);
}

void LocalHost::Forget() {
  Host::Forget();
  disk_.ForgetUnsynced();
}

void LocalHost::Unplug() { wires_.network().SetConnected(name(), false); }

void LocalHost::Crash(bool power_cut, Dice& dice) {
  std::optional<Disk::Image> image;
  const std::shared_ptr<Session> dying = session();
  const auto strike = [&] {
    if (dying->crashed.exchange(true)) return;
    Unplug();
    image = disk_.Capture(dir() + ".image", power_cut, dice);
  };
  disk_.BeforeEachChange([&, left = dice.Below(12)]() mutable {
    if (left-- == 0) strike();
  });
  test::Eventually([&] { return dying->crashed.load(); }, absl::Milliseconds(40));
  disk_.BeforeEachChange(nullptr);
  strike();
  Stop();
  disk_.Restore(image.value());
}

void LocalHost::Expire() {
  clock_.Jump(absl::Hours(3));
  Upkeep(CoreOf(*this).Work(internal::Effort::kDue));
}

LocalFleet::LocalFleet(History& history, const std::vector<NodeSpec>& topology) : Fleet(history) {
  for (const NodeSpec& spec : topology) Add(spec);
}

void LocalFleet::Add(std::unique_ptr<LocalHost> host) {
  host->Start();
  hosts_.push_back(std::move(host));
}

void LocalFleet::Add(const NodeSpec& spec) {
  Add(std::make_unique<LocalHost>(spec, dir_ / spec.name, history_, wires_));
}

// A follower runs its parent's feed, on the parent's clock, so all close before any is destroyed.
LocalFleet::~LocalFleet() {
  for (const std::unique_ptr<Host>& host : hosts_) static_cast<LocalHost&>(*host).node().Close();
  hosts_.clear();
}

LocalHost& LocalFleet::host(std::string_view name) const {
  for (const std::unique_ptr<Host>& host : hosts_) {
    if (host->name() == name) return static_cast<LocalHost&>(*host);
  }
  throw std::out_of_range("no host is called " + std::string(name));
}

Heal LocalFleet::Disturb(const Host& host, Wires::Trouble trouble) {
  wires_.Set(host.name(), std::move(trouble));
  return [this, &host] { wires_.Set(host.name(), {}); };
}

Heal LocalFleet::Isolate(const Host& host) {
  wires_.network().SetConnected(host.name(), false);
  return [this, &host] { wires_.network().SetConnected(host.name(), true); };
}

std::vector<Fault> LocalFleet::Faults() {
  std::vector<Fault> faults = Fleet::Faults();
  const auto add = [&](const char* name, uint64_t weight,
                       const std::function<Heal(LocalHost&, Dice&)>& inject) {
    faults.push_back({name, weight, [inject](Host& host, Dice& dice) {
                        return inject(static_cast<LocalHost&>(host), dice);
                      }});
  };
  for (const bool power_cut : {false, true}) {
    add(power_cut ? "power cut" : "crash", 10, [power_cut](LocalHost& host, Dice& dice) {
      host.Crash(power_cut, dice);
      return [&host] { host.Start(); };
    });
  }
  add("full disk", 6, [](LocalHost& host, Dice& dice) {
    host.disk().Fill(dice.Below(20'000), /*strict=*/dice.OneIn(3));
    return [&host] { host.disk().Free(); };
  });
  add("partition", 8, [this](LocalHost& host, Dice& dice) {
    const std::vector<std::string>& upstreams = host.spec().upstreams;
    if (upstreams.empty() || dice.OneIn(2)) return Isolate(host);
    return Disturb(host, {.cut_from = dice.Pick(upstreams)});
  });
  add("delay", 6, [this](LocalHost& host, Dice& dice) {
    return Disturb(host, {.delay = dice.Milliseconds(2, 80)});
  });
  add("freeze", 6,
      [this](LocalHost& host, Dice& /*dice*/) { return Disturb(host, {.frozen = true}); });
  add("clock jump", 5, [](LocalHost& host, Dice& dice) {
    const absl::Duration by = dice.Milliseconds(1, dice.OneIn(2) ? 2000 : 100'000'000);
    host.clock().Jump(dice.OneIn(2) ? by : -by);
    return [] {};
  });
  add("eviction", 12, [](LocalHost& host, Dice& /*dice*/) {
    auto* evictor = CoreOf(host).Find<internal::Evictor>();
    return evictor != nullptr ? Upkeep(evictor->EvictAll()) : nullptr;
  });
  add("expiry", 5, [](LocalHost& host, Dice& /*dice*/) {
    host.Expire();
    return Upkeep(host.node().Compact());
  });
  add("resync", 8, [this](LocalHost& host, Dice& /*dice*/) -> Heal {
    if (host.spec().upstreams.empty()) return nullptr;
    return [this, &host, reconnect = Isolate(host)] {
      for (const std::string& upstream : host.spec().upstreams) this->host(upstream).Expire();
      reconnect();
    };
  });
  return faults;
}

}  // namespace qs::campaign
