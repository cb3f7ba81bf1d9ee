#include "tests/campaign/scenario.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/str_join.h"
#include "lib/util/status.h"

namespace qs::campaign {
namespace {

using absl::Milliseconds;
using absl::Seconds;

template <typename T>
T OneOf(Dice& dice, const std::vector<T>& choices) {
  return dice.Pick(choices);
}

Scenario::Member DrawMember(Dice& dice, Role role, std::string name) {
  NodeSpec spec{.name = std::move(name), .role = role};
  // Ordinary faults outlast all but the last.
  spec.retention = OneOf<RetentionOptions>(
      dice, {{.history = Milliseconds(300), .log_age = Milliseconds(300)},
             {.history = Seconds(3), .log_age = Seconds(1)},
             {.history = Seconds(1), .log_bytes = 256 << 10, .log_hold_bytes = 256 << 10},
             {}});
  spec.cache = OneOf<CacheOptions>(dice, {{32 << 10, 64 << 10, absl::ZeroDuration()},
                                          {128 << 10, 1 << 20, Milliseconds(500), {"a/11"}},
                                          {}});
  spec.hot_table_bytes = OneOf<size_t>(
      dice, {kHoldsNothing, kHoldsALittle, 1 << 20, kHoldsEverything, 4 * kHoldsEverything});
  spec.attachable = dice.OneIn(2);
  if (dice.OneIn(3)) spec.memory_bytes = 2 * spec.hot_table_bytes + (size_t{8} << 20);
  return {.spec = std::move(spec)};
}

// One of `first`, and perhaps one of `second` other than that and the node itself.
std::vector<std::string> DrawPeers(Dice& dice, const std::string& self,
                                   std::span<const std::string> first,
                                   std::span<const std::string> second) {
  // The later of two picks, so that the tree is often deep.
  const size_t one = dice.Below(first.size());
  std::vector<std::string> peers = {first[std::max(one, dice.Below(first.size()))]};
  const std::string& other = dice.Pick(second);
  if (other != self && other != peers[0]) peers.push_back(other);
  return peers;
}

}  // namespace

Scenario Scenario::Draw(uint64_t seed) {
  Dice dice(seed);
  Scenario scenario;
  // Mostly few, since reads and writes then collide more. From about 63,000 the filter is saved.
  scenario.keys = OneOf<size_t>(dice, {kBusyKeys, kBusyKeys, kBusyKeys, kBusyKeys, 1000, 1000, 2500,
                                       2500, 10'000, 20'000, 70'000, 200'000});
  scenario.writes = OneOf<WriteMix>(
      dice, {{16, 5000, 200}, {100, 20'000, 100}, {300, 20'000, 40}, {1000, 300'000, 1000}});
  scenario.writes.format_2 = !dice.OneIn(5);
  const bool archived = !dice.OneIn(3);
  scenario.archive_retention =
      OneOf<absl::Duration>(dice, {Seconds(3), Seconds(20), absl::Hours(1)});
  scenario.archive_cache = archived && !dice.OneIn(3);

  std::vector<std::string> holders = {"root"};
  std::vector<std::string> proxies;
  for (uint64_t i = 1, n = dice.Between(2, 4); i <= n; ++i) {
    holders.push_back(fmt::format("replica-{}", i));
  }
  for (uint64_t i = 1, n = dice.Between(1, 3); i <= n; ++i) {
    proxies.push_back(fmt::format("proxy-{}", i));
  }

  Member& root = scenario.members.emplace_back(DrawMember(dice, Role::kRoot, "root"));
  root.spec.compression.min_bytes = OneOf<size_t>(dice, {64, 4096, 4096});
  root.publishes = archived;
  // Each replica has a way to the root. Its second upstream may make a loop, which it must leave.
  for (size_t i = 1; i < holders.size(); ++i) {
    Member& replica = scenario.members.emplace_back(DrawMember(dice, Role::kReplica, holders[i]));
    replica.spec.upstreams = DrawPeers(dice, holders[i], std::span(holders).first(i), holders);
    replica.publishes = archived && dice.OneIn(4);
  }
  for (const std::string& name : proxies) {
    NodeSpec& proxy = scenario.members.emplace_back(DrawMember(dice, Role::kProxy, name)).spec;
    proxy.upstreams = DrawPeers(dice, name, holders, holders);
    // These may be behind it or ahead of it.
    if (dice.OneIn(2)) proxy.replicas = DrawPeers(dice, name, holders, holders);
    if (dice.OneIn(2)) proxy.relays = proxies;
  }
  for (Member& member : std::span(scenario.members).subspan(1)) {
    member.discovers = dice.OneIn(3);
    member.follows_archive = archived && dice.OneIn(4);
  }
  if (archived) {
    scenario.members.push_back(DrawMember(dice, Role::kReplica, "far-away"));
    scenario.members.back().follows_archive = true;
  }
  return scenario;
}

std::string Scenario::Describe() const {
  std::string text = fmt::format("{} keys; values of up to {} bytes, and some of up to {}{}{}\n",
                                 keys, writes.usual_value_bytes, writes.large_value_bytes,
                                 writes.format_2 ? "; times to live" : "",
                                 archive_cache ? "; an archive cache" : "");
  for (const auto& [spec, discovers, publishes, follows_archive] : members) {
    text += fmt::format(
        "{}: follows [{}], fetches from [{}], {} relays, hot table of {}{}{}{}{}\n", spec.name,
        absl::StrJoin(spec.upstreams, " "), absl::StrJoin(spec.replicas, " "), spec.relays.size(),
        spec.hot_table_bytes, spec.attachable ? ", attachable" : "", discovers ? ", discovers" : "",
        publishes ? ", publishes" : "", follows_archive ? ", follows the archive" : "");
  }
  return text;
}

}  // namespace qs::campaign
