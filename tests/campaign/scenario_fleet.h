// A scenario's nodes in this process, with its archive, read cache and discovery, and their faults.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tests/campaign/local_host.h"
#include "tests/campaign/scenario.h"
#include "tests/etcd/cluster.h"

namespace qs::campaign {

class ScenarioFleet final : public LocalFleet {
 public:
  // The read cache is a `qs serve` process, so a build without that program has none.
  ScenarioFleet(History& history, const Scenario& scenario);

  std::vector<Fault> Faults() override;
  // Also restores the archive, which must give the root's digest.
  absl::Status Converge() override;

 private:
  enum class Answer : uint8_t { kRight, kError, kEmpty, kUnknownNode, kOnlyTheLast };

  DiscoveryOptions DiscoveryFor(const NodeSpec& spec);
  Fault::Heal DamageArchive(Dice& dice) const;
  Fault::Heal DisturbCache(Dice& dice);

  const std::string bucket_ = dir_ / "bucket";
  const std::string url_ = "file://" + bucket_;
  const std::string cache_dir_ = dir_ / "cache";
  std::optional<test::Process> cache_;
  bool cache_disturbed_ = false;
  // What each node's resolver says. The nodes outlive this map.
  std::map<std::string, std::shared_ptr<std::atomic<Answer>>> answers_;
};

}  // namespace qs::campaign
