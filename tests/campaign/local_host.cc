#include "tests/campaign/local_host.h"

#include <algorithm>
#include <cerrno>
#include <optional>
#include <stdexcept>
#include <utility>

#include "absl/flags/declare.h"
#include "absl/flags/flag.h"
#include "lib/api/proxy.h"
#include "lib/db/core.h"
#include "lib/db/log_tail.h"
#include "lib/db/node_access.h"
#include "lib/proxy/evictor.h"
#include "lib/util/status.h"
#include "tests/campaign/damage.h"
#include "tests/support/data.h"
#include "tests/support/status.h"

ABSL_DECLARE_FLAG(bool, trace);

namespace qs::campaign {
namespace {

using Heal = Fault::Heal;
using test::Must;

internal::Core& CoreOf(const LocalHost& host) { return *internal::NodeAccess::CoreOf(host.node()); }

}  // namespace

LocalHost::LocalHost(NodeSpec spec, const std::string& dir, History& history, Wires& wires)
    : Host(std::move(spec), dir, history), wires_(wires), disk_(dir) {}

LocalHost::~LocalHost() {
  if (node_ != nullptr) node_->Close();
}

void LocalHost::Start() { Must(TryStart()); }

absl::Status LocalHost::TryStart() {
  QS_ASSIGN_OR_RETURN(node_,
                      OpenNode(spec(), dir(), {&clock_, disk_.env(), wires_.DialerFor(name())}));
  if (!may_be_damaged_ && node_->position().damaged) {
    throw std::runtime_error(name() + " takes itself for damaged: " + node_->Stats()->damage);
  }
  opened_at_ = node_->index();
  wires_.network().Serve(name(), *node_);
  wires_.network().SetConnected(name(), true);
  attach_server_ = ServeAttachedReaders(spec(), dir(), *node_);
  OpenSession(node_);
  return absl::OkStatus();
}

// No damage outlasts a resync.
bool LocalHost::MayStillBeDamaged() const {
  const absl::StatusOr<NodeStats> stats = node_->Stats();
  return may_be_damaged_ &&
         (!stats.ok() || stats->snapshots_loaded == 0 || stats->position.damaged);
}

void LocalHost::Stop() {
  CollectStats();
  may_be_damaged_ = MayStillBeDamaged();
  wires_.network().SetConnected(name(), false);
  node_->Close();
  attach_server_.reset();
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
  CrashWhen([left = dice.Below(12)]() mutable { return left-- == 0; }, absl::Milliseconds(40),
            power_cut, dice);
}

void LocalHost::CrashWhen(const std::function<bool()>& now, absl::Duration patience, bool power_cut,
                          Dice& dice) {
  // A resync that ends after the image has been taken does not mend the image.
  const bool may_be_damaged = MayStillBeDamaged();
  std::optional<Disk::Image> image;
  const std::shared_ptr<Session> dying = session();
  const auto strike = [&] {
    if (dying->crashed.exchange(true)) return;
    Unplug();
    image = disk_.Capture(dir() + ".image", power_cut, dice);
  };
  disk_.BeforeEachChange([&] {
    if (!dying->crashed && now()) strike();
  });
  test::Eventually([&] { return dying->crashed.load(); }, patience);
  disk_.BeforeEachChange(nullptr);
  strike();
  Stop();
  disk_.Restore(image.value());
  may_be_damaged_ = may_be_damaged;
}

absl::Status LocalHost::Expire() {
  clock_.Jump(absl::Hours(3));
  return CoreOf(*this).Work(internal::MaintenanceMode::kDue);
}

Heal LocalHost::Damage(Dice& dice) {
  std::vector<std::string> paths;
  for (const auto& [kind, path] : FilesByKind(dir(), dice)) {
    if (spec().role != Role::kRoot || IsExpendable(kind)) paths.push_back(dir() + "/" + path);
  }
  const std::string path = dice.Pick(paths);
  const Harm harm = dice.Pick(kHarms);
  const bool while_running = harm != Harm::kOlderCopy && dice.OneIn(2);
  if (absl::GetFlag(FLAGS_trace)) fmt::print(stderr, "{:8} {}: {}\n", "", NameOf(harm), path);
  if (while_running) campaign::Damage(path, harm, dice);
  // The restart also ends what only a second fault would reveal, such as a lost sync record.
  return [=, this, older = ContentsOf(path), dice = Dice(dice.Next())]() mutable {
    dice.OneIn(2) ? Stop() : Kill();
    if (!while_running) campaign::Damage(path, harm, dice, older);
    may_be_damaged_ = true;
    disk_.ForgetUnsynced();
    Start();
  };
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

// The simulated syncs take no time, so an ordinary power cut rarely finds a child ahead. This one
// holds a commit up until a child shows it. The replica then runs behind that child for a while.
Heal LocalFleet::CutPowerBehindAChild(LocalHost& parent, Dice& dice) {
  if (parent.spec().role != Role::kReplica || parent.spec().upstreams.empty()) return nullptr;
  const internal::Core& core = CoreOf(parent);
  Index shown = 0;
  const auto child_is_ahead = [&] {
    for (const std::unique_ptr<Host>& host : hosts_) {
      const internal::Core& child = CoreOf(static_cast<LocalHost&>(*host));
      if (child.topology().upstream().address != parent.name()) continue;
      if (child.index() > core.index()) shown = std::max(shown, child.index());
    }
    return shown != 0;
  };
  const auto passed_on = [&] {
    const auto database = core.db().Current();
    return database.ok() && core.log_tail().LastToSend(**database) > (*database)->index();
  };
  parent.CrashWhen(
      [&] { return passed_on() && test::Eventually(child_is_ahead, absl::Milliseconds(50)); },
      absl::Milliseconds(200), /*power_cut=*/true, dice);
  Heal heal = Disturb(parent, {.cut_from = parent.spec().upstreams.front()});
  parent.Start();
  parent.Count("power cuts that left a child ahead", parent.opened_at() < shown ? 1 : 0);
  return heal;
}

// Upkeep may fail while the node recovers from a fault of its disk, or when a resync overtakes it.
Heal LocalFleet::Upkeep(const absl::Status& status) const {
  if (status.ok()) return [] {};
  Must(CheckError(status));
  return nullptr;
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
  add("power cut in a sync", 6,
      [this](LocalHost& host, Dice& dice) { return CutPowerBehindAChild(host, dice); });
  add("full disk", 6, [](LocalHost& host, Dice& dice) {
    host.disk().Fill(dice.Below(20'000), /*strict=*/dice.OneIn(3));
    return [&host] { host.disk().Free(); };
  });
  add("start on a full disk", 4, [this](LocalHost& host, Dice& dice) -> Heal {
    host.Crash(/*power_cut=*/false, dice);
    host.disk().Fill(/*room_bytes=*/0, /*strict=*/dice.OneIn(3));
    const absl::Status started = host.TryStart();
    if (!started.ok()) Must(CheckError(started));
    return [&host, running = started.ok(), dice = Dice(dice.Next())]() mutable {
      if (running) host.Crash(/*power_cut=*/true, dice);
      host.disk().Free();
      host.Start();
    };
  });
  for (const int error : {EMFILE, EIO}) {
    add(error == EIO ? "EIO" : "EMFILE", 5, [this, error](LocalHost& host, Dice& dice) {
      calls_failed_ = true;
      host.disk().Fail(error, dice.OneIn(2) ? 1 : dice.Between(2, 30));
      if (dice.OneIn(2)) Upkeep(host.node().Compact());  // It opens files.
      return [&host] { host.disk().Free(); };
    });
  }
  add("damage", 8, [this](LocalHost& host, Dice& dice) {
    files_damaged_ = true;
    return host.Damage(dice);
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
  add("clock jump", 5, [](LocalHost& host, Dice& dice) -> Heal {
    const absl::Duration by = dice.Milliseconds(1, dice.OneIn(2) ? 2000 : 100'000'000);
    const bool back = dice.OneIn(2);
    host.clock().Jump(back ? -by : by);
    // The writers wait for keys to expire by the root's clock, so that one is put right again.
    if (back && host.spec().role == Role::kRoot) return [&host, by] { host.clock().Jump(by); };
    return [] {};
  });
  add("eviction", 12, [this](LocalHost& host, Dice& /*dice*/) {
    const auto* proxy = dynamic_cast<const Proxy*>(&host.node());
    return proxy != nullptr ? Upkeep(internal::ProxyParts::Of(*proxy).evictor.EvictAll()) : nullptr;
  });
  add("expiry", 5, [this](LocalHost& host, Dice& /*dice*/) {
    Upkeep(host.Expire());
    return Upkeep(host.node().Compact());
  });
  add("resync", 8, [this](LocalHost& host, Dice& /*dice*/) -> Heal {
    if (host.spec().upstreams.empty()) return nullptr;
    return [this, &host, reconnect = Isolate(host)] {
      for (const std::string& upstream : host.spec().upstreams)
        Upkeep(this->host(upstream).Expire());
      reconnect();
    };
  });
  return faults;
}

}  // namespace qs::campaign
