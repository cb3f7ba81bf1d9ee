#include "tests/campaign/fleet.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "lib/util/status.h"
#include "qs/recovery.h"
#include "tests/support/data.h"
#include "tests/support/status.h"

namespace qs::campaign {
namespace {

namespace fs = std::filesystem;
using absl::Milliseconds;
using test::Must;

absl::StatusOr<Position> CheckedPosition(const std::string& dir) {
  QS_ASSIGN_OR_RETURN(const auto copy, Replica::Open({.dir = dir}));
  QS_RETURN_IF_ERROR(copy->GetDigest().status());
  return copy->position();
}

// A root on etcd may lag behind the others, as a replica does.
std::shared_ptr<Floor> NewFloor(History& history, const NodeSpec& spec) {
  return std::make_shared<Floor>(history, spec.etcd.endpoints.empty() ? spec.role : Role::kReplica);
}

}  // namespace

absl::Status Retry(const std::function<absl::Status()>& attempt) {
  absl::Status status;
  test::Eventually([&] { return (status = attempt()).ok(); });
  return status;
}

std::vector<NodeSpec> Topology() {
  using enum Role;
  // Short enough for ordinary faults to outlast them.
  const RetentionOptions brief{.history = Milliseconds(300), .log_age = Milliseconds(300)};
  const RetentionOptions longer{.history = absl::Seconds(3), .log_age = absl::Seconds(1)};
  const CacheOptions tiny{32 << 10, 64 << 10, absl::ZeroDuration()};
  const CacheOptions roomy{128 << 10, 1 << 20, Milliseconds(500), {"a/11"}};
  // The replicas of the first level can form a loop, which they must leave.
  std::vector<NodeSpec> nodes = {
      {"root", kRoot, {}, {}, longer},
      {"upper-1", kReplica, {"root", "upper-2"}, {}, longer},
      {"upper-2", kReplica, {"root", "upper-1"}, {}, brief},
      {"lower-1", kReplica, {"upper-1", "upper-2"}, {}, longer, {}, kHoldsNothing},
      {"lower-2", kReplica, {"upper-2"}, {}, brief, {}, kHoldsALittle},
      {"proxy-1", kProxy, {"lower-1", "lower-2"}, {}, {}, roomy},
      // Its replicas are often behind it.
      {"proxy-2", kProxy, {"upper-2", "upper-1"}, {"lower-1", "lower-2"}, {}, tiny, kHoldsALittle},
      // Its relays are often behind or ahead of it, and it is one of them.
      {.name = "proxy-3",
       .role = kProxy,
       .upstreams = {"upper-1", "lower-2"},
       .cache = tiny,
       .hot_table_bytes = kHoldsNothing,
       .relays = {"proxy-1", "proxy-2", "proxy-3"}},
  };
  // Shared memory has a hot table of another kind, so each role appears both ways where it can.
  for (NodeSpec& node : nodes) {
    node.attachable = node.name != "upper-1" && node.name != "lower-1" && node.name != "proxy-3";
  }
  return nodes;
}

absl::StatusOr<std::unique_ptr<Node>> OpenNode(const NodeSpec& spec, const std::string& dir,
                                               const internal::NodeEnvironment& environment,
                                               const Security& security) {
  NodeOptions node{.hot_table_bytes = spec.hot_table_bytes, .attachable = spec.attachable};
  if (spec.memory_bytes) node.memory.emplace(*spec.memory_bytes);
  std::vector<std::string> upstreams = spec.upstreams;
  if (spec.discovery.resolver) upstreams = {"resolver://upstreams"};
  if (!spec.followed_archive.empty()) upstreams.push_back(spec.followed_archive);
  const FollowOptions follow{Milliseconds(600), Milliseconds(800)};
  if (spec.role == Role::kRoot) {
    return internal::OpenStore({.dir = dir,
                                .retention = spec.retention,
                                .compression = spec.compression,
                                .node = node,
                                .etcd = spec.etcd,
                                .archive = spec.archive},
                               environment);
  }
  if (spec.role == Role::kReplica) {
    return internal::OpenReplica({.dir = dir,
                                  .upstreams = upstreams,
                                  .security = security,
                                  .retention = spec.retention,
                                  .follow = follow,
                                  .node = node,
                                  .discovery = spec.discovery,
                                  .archive = spec.archive,
                                  .archive_caches = spec.archive_caches},
                                 environment);
  }
  return internal::OpenProxy({.dir = dir,
                              .upstreams = upstreams,
                              .security = security,
                              .replicas = spec.replicas,
                              .cache = spec.cache,
                              .fetch = {.timeout = absl::Seconds(2)},
                              .follow = follow,
                              .node = node,
                              .discovery = spec.discovery,
                              .relays = spec.relays,
                              .prefetch = !spec.relays.empty(),
                              .archive_caches = spec.archive_caches},
                             environment);
}

std::string AttachAddress(const std::string& dir) { return "unix:" + dir + ".attach"; }

std::unique_ptr<AttachServer> ServeAttachedReaders(const NodeSpec& spec, const std::string& dir,
                                                   Node& node) {
  if (!spec.attachable) return nullptr;
  return Must(AttachServer::Start({.listen = AttachAddress(dir)}, node));
}

std::vector<std::string> StrayFiles(const std::string& dir) {
  std::vector<std::string> strays;
  int databases = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator it(dir, error), end; it != end; it.increment(error)) {
    const std::string name = it->path().filename();
    if (it.depth() == 0 && name.ends_with(".hint")) continue;
    if (name.starts_with("set-aside.")) continue;
    const bool stray = it.depth() == 0
                           ? name != "QS" && !(name.starts_with("data.") && ++databases == 1)
                           : name.ends_with("tmp") || name.ends_with(".load");
    if (stray) strays.push_back(it->path());
  }
  if (error) strays.push_back(error.message());
  return strays;
}

std::vector<std::string> LastingStrayFiles(const std::string& dir) {
  std::vector<std::string> strays;
  test::Eventually([&] { return (strays = StrayFiles(dir)).empty(); });
  return strays;
}

Host::Host(NodeSpec spec, std::string dir, History& history)
    : spec_(std::move(spec)),
      dir_(std::move(dir)),
      history_(history),
      floor_(NewFloor(history, spec_)) {}

void Host::Forget() { floor_ = NewFloor(history_, spec_); }

std::shared_ptr<Session> Host::session() const {
  const std::lock_guard lock(mu_);
  return session_;
}

void Host::OpenSession(std::shared_ptr<Reader> reader) {
  const std::lock_guard lock(mu_);
  session_.reset(new Session{std::move(reader), floor_});
}

void Host::CollectStats() {
  const absl::StatusOr<NodeStats> stats = session()->reader->Stats();
  if (!stats.ok()) return;  // It has not come up yet.
  static constexpr std::pair<const char*, uint64_t NodeStats::*> kCounted[] = {
      {"resyncs", &NodeStats::snapshots_loaded},
      {"repairs", &NodeStats::repairs},
      {"filter rebuilds", &NodeStats::filter_rebuilds},
      {"keys expired", &NodeStats::keys_expired},
      {"values read from disk", &NodeStats::disk_hits},
      {"keys found absent on disk", &NodeStats::absent_by_disk},
      {"values fetched", &NodeStats::fetched_keys},
      {"values fetched from relays", &NodeStats::fetched_from_relays},
      {"values prefetched", &NodeStats::prefetched_keys},
      {"values served but not stored", &NodeStats::values_not_stored},
      {"values evicted", &NodeStats::evictions},
      {"fetches hedged", &NodeStats::fetch_hedges},
      {"fetches retried", &NodeStats::fetch_retries},
      {"fetches failed", &NodeStats::fetch_failures},
      {"snapshots archived", &NodeStats::archive_snapshots},
      {"archived objects expired", &NodeStats::archive_expired_objects},
      {"rounds of archiving failed", &NodeStats::archive_failures},
  };
  for (const auto& [name, member] : kCounted) totals_[name] += *stats.*member;
}

std::map<std::string, uint64_t> Fleet::Totals() const {
  std::map<std::string, uint64_t> totals;
  for (const std::unique_ptr<Host>& host : hosts_) {
    for (const auto& [name, count] : host->totals()) totals[name] += count;
  }
  return totals;
}

size_t Fleet::roots() const {
  return std::ranges::count_if(hosts_,
                               [](const auto& host) { return host->spec().role == Role::kRoot; });
}

std::vector<const Host*> Fleet::attachable_hosts() const {
  std::vector<const Host*> attachable;
  for (const std::unique_ptr<Host>& host : hosts_) {
    if (host->spec().attachable) attachable.push_back(host.get());
  }
  return attachable;
}

std::vector<std::string> Fleet::AttachAddresses() const {
  std::vector<std::string> addresses;
  for (const Host* host : attachable_hosts()) addresses.push_back(AttachAddress(host->dir()));
  return addresses;
}

std::unique_ptr<AttachedClient> Fleet::Attach() { return AttachHere(AttachAddresses()); }

absl::Status Fleet::CheckError(const absl::Status& error) const {
  const auto says = [&](const char* text) { return absl::StrContains(error.message(), text); };
  // Errors travel between nodes, so it does not matter which of them had the fault. Damage that
  // shows only in what the files say, such as a wrong count of keys, is never explained.
  if (files_damaged_ && (says("a file is ") || says("its file QS") || says("has lost its data."))) {
    return absl::OkStatus();
  }
  return calls_failed_ && says("storage failed") ? absl::OkStatus() : campaign::CheckError(error);
}

std::vector<Fault> Fleet::Faults() {
  const auto restart = [](Host& host, Dice& /*dice*/) -> Fault::Heal {
    host.Stop();
    return [&host] { host.Start(); };
  };
  const auto wipe = [](Host& host, Dice& /*dice*/) -> Fault::Heal {
    if (host.spec().role == Role::kRoot) return nullptr;
    host.Stop();
    fs::remove_all(host.dir());
    host.Forget();
    return [&host] { host.Start(); };
  };
  return {{"restart", 4, restart},
          {"wipe", 2, wipe},
          {"promote", 3, [this](Host& host, Dice& dice) { return Promote(host, dice); }, true}};
}

// The heir's directory moves to the root's address, and an empty replica takes the heir's.
Fault::Heal Fleet::Promote(Host& heir, Dice& dice) {
  if (heir.spec().role != Role::kReplica) return nullptr;
  heir.Stop();
  const absl::StatusOr<Position> checked = CheckedPosition(heir.dir());
  if (!checked.ok()) Must(CheckError(checked.status()));
  const Position at = checked.value_or(Position());
  if (!at.ready) {
    heir.Start();
    return nullptr;
  }
  const Point point{at.generation, at.index};
  if (point < heir.floor().Get()) {
    Must(absl::InternalError(heir.name() + " fell back to " + ToString(point)));
  }
  absl::SleepFor(dice.Milliseconds(0, 100));  // The other nodes get ahead of the heir.
  root().Kill();
  root().Forget();
  heir.Forget();
  fs::remove_all(root().dir());
  fs::rename(heir.dir(), root().dir());
  Must(qs::Promote(root().dir(), history_.committed().generation + 1));
  history_.Branch(point);
  root().Start();
  return [&heir] { heir.Start(); };
}

absl::Status Fleet::Converge() {
  // The last write's reply may have been lost, so its fate is settled by one more.
  Point goal;
  QS_RETURN_IF_ERROR(Retry([&]() -> absl::Status {
    const std::shared_ptr<Session> session = root().session();
    QS_ASSIGN_OR_RETURN(const Entries now, session->reader->MultiGet({std::string(kHeadKey)}));
    history_.NoteSeen({history_.committed().generation, now.index});
    const History::Planned write = history_.Plan();
    QS_ASSIGN_OR_RETURN(const Index index,
                        dynamic_cast<Writer&>(*session->reader).Write(write.batch));
    goal = {write.point.generation, index};
    Must(history_.Acknowledge(write.point, index));
    return write.expires ? absl::UnavailableError("keys have yet to expire") : absl::OkStatus();
  }));
  for (const std::unique_ptr<Host>& host : hosts_) {
    QS_RETURN_IF_ERROR(internal::Annotate(Converge(*host, goal), host->name()));
  }
  return absl::OkStatus();
}

absl::Status Fleet::Converge(Host& host, Point goal) {
  Reader& reader = *host.session()->reader;
  std::vector<Item> items;
  Index index = 0;
  // Only errors are tried again. What a node does answer is judged once.
  QS_RETURN_IF_ERROR(Retry([&]() -> absl::Status {
    QS_ASSIGN_OR_RETURN(const NodeStats stats, reader.Stats());
    const Point at{stats.position.generation, stats.position.index};
    if (at < goal) {
      return absl::InternalError(fmt::format("stuck at {}, short of {}; upstream: {}; disk: {}",
                                             ToString(at), ToString(goal), stats.upstream_error,
                                             stats.storage_error));
    }
    QS_ASSIGN_OR_RETURN(const auto scanner, reader.Scan());
    QS_ASSIGN_OR_RETURN(const test::Contents contents, test::Drain(*scanner));
    index = scanner->index();
    for (const auto& [key, entry] : contents) items.push_back({key, entry});
    return absl::OkStatus();
  }));
  QS_ASSIGN_OR_RETURN(const auto answers, ClaimsOfScan("", std::move(items), true));
  QS_RETURN_IF_ERROR(ExplainCurrent(history_, goal, index, answers).status());
  absl::StatusOr<Comparison> digests;
  QS_RETURN_IF_ERROR(
      Retry([&] { return (digests = Verify(*root().session()->reader, reader)).status(); }));
  if (!digests->equal()) return absl::InternalError("its digest is not the root's");
  // Data that a resync replaced stays until its last reader lets go.
  return Retry([&] {
    const std::vector<std::string> strays = StrayFiles(host.dir());
    return strays.empty() ? absl::OkStatus()
                          : absl::InternalError("stray files: " + absl::StrJoin(strays, ", "));
  });
}

}  // namespace qs::campaign
