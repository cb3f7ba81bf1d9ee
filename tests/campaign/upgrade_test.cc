// The campaign on a fleet of `qs serve` that starts on the last release, and is upgraded to today's
// program node by node. scripts/check-upgrade.sh builds the release and runs this.
#include <fstream>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/match.h"
#include "lib/util/status.h"
#include "qs/archive.h"
#include "qs/store.h"
#include "tests/campaign/campaign.h"
#include "tests/campaign/process_host.h"
#include "tests/support/status.h"

ABSL_FLAG(std::string, released, "", "The qs program of the last release, for RollingUpgrade");
ABSL_FLAG(std::string, upgraded, "", "Today's qs program, for RollingUpgrade");

namespace qs::campaign {
namespace {

constexpr const char* kUpgrade = "upgrade";

// A write with a token has an author, so an upgraded root then writes format 2, at which old
// followers stop. Without tokens the data stays in format 1, and any order works.
enum class Access { kTokens, kOpen };

std::string TimeSetting(absl::Duration time) {
  return fmt::format("{}ms", absl::ToInt64Milliseconds(time));
}

class UpgradingFleet final : public Fleet {
 public:
  UpgradingFleet(History& history, Access access) : Fleet(history), access_(access) {
    const Security security = access == Access::kTokens
                                  ? Security{.token_file = test::WriteTokenFile(token_file_)}
                                  : Security{.insecure = true};
    std::vector<NodeSpec> specs = Topology();
    specs.push_back({.name = "from-archive", .role = Role::kReplica, .upstreams = {"archive"}});
    addresses_["archive"] = archive_;
    for (NodeSpec& spec : specs) {
      spec.attachable = false;  // The release has no attached readers.
      auto host = std::make_unique<ProcessHost>(spec, dir_ / spec.name, history, security,
                                                [this](const Host& self) { return Command(self); });
      addresses_[spec.name] = host->address();
      old_.insert(host.get());
      hosts_.push_back(std::move(host));
    }
    for (const std::unique_ptr<Host>& host : hosts_) host->Start();
  }

  std::vector<Fault> Faults() override {
    std::vector<Fault> faults = Fleet::Faults();
    for (Fault& fault : ProcessHost::Signals()) faults.push_back(std::move(fault));
    if (old_.empty()) return faults;
    faults.push_back(
        {kUpgrade, 20, [this](Host& host, Dice& dice) { return Upgrade(host, dice); }});
    return faults;
  }

  // An old server cannot scan in reverse or seek, and the client must say so.
  absl::Status CheckError(const absl::Status& error) const override {
    const bool too_old =
        absl::IsUnimplemented(error) && absl::StrContains(error.message(), "is too old to");
    return too_old ? absl::OkStatus() : Fleet::CheckError(error);
  }

  // Also waits until the archive can be restored to what the root holds.
  absl::Status Converge() override {
    QS_RETURN_IF_ERROR(Fleet::Converge());
    absl::StatusOr<Digest> expected;
    QS_RETURN_IF_ERROR(
        Retry([&] { return (expected = root().session()->reader->GetDigest()).status(); }));
    // The archive's follower has converged, so the archive is complete.
    const test::TempDir scratch;
    QS_RETURN_IF_ERROR(RestoreFromArchive({.url = archive_, .dir = scratch / "root"}).status());
    QS_ASSIGN_OR_RETURN(const auto restored, Store::Open({.dir = scratch / "root"}));
    QS_ASSIGN_OR_RETURN(const Digest digest, restored->GetDigest());
    return digest == *expected ? absl::OkStatus()
                               : absl::InternalError("the archive's digest is not the root's");
  }

 private:
  Fault::Heal Upgrade(Host& host, Dice& dice) {
    const bool must_wait = access_ == Access::kTokens && &host == &root() && old_.size() > 1;
    if (must_wait || old_.erase(&host) == 0) return nullptr;
    // Today's program must also recover what the release left when it was killed.
    dice.OneIn(3) ? host.Kill() : host.Stop();
    return [&host] { host.Start(); };
  }

  // Both programs get the same settings.
  std::vector<std::string> Command(const Host& host) const {
    std::vector<std::string> words = {
        old_.contains(&host) ? absl::GetFlag(FLAGS_released) : absl::GetFlag(FLAGS_upgraded),
        "serve", access_ == Access::kTokens ? "--token-file=" + token_file_ : "--insecure"};
    const auto set = [&](const char* setting, const auto& value) {
      words.push_back(fmt::format("--{}={}", setting, value));
    };
    const NodeSpec& spec = host.spec();
    set("dir", host.dir());
    set("listen", addresses_.at(spec.name));
    set("memory", "64MiB");
    set("shutdown-drain", "0s");
    set("shutdown-grace", "50ms");
    set("log-level", "error");
    for (const std::string& peer : spec.upstreams) set("upstream", addresses_.at(peer));
    for (const std::string& peer : spec.replicas) set("replica", addresses_.at(peer));
    for (const std::string& peer : spec.relays) set("relay", addresses_.at(peer));
    if (spec.role == Role::kRoot) {
      set("archive", archive_);
      set("archive-interval", "100ms");
    } else {
      set("role", spec.role == Role::kProxy ? "proxy" : "replica");
      set("silence-timeout", "600ms");
      set("stale-after", "800ms");
    }
    if (spec.role == Role::kProxy) {
      set("cache-soft-limit", spec.cache.soft_limit_bytes);
      set("cache-hard-limit", spec.cache.hard_limit_bytes);
      set("cache-window", TimeSetting(spec.cache.window));
      set("fetch-timeout", "2s");
      if (!spec.relays.empty()) set("prefetch", "true");
    } else {
      set("history-retention", TimeSetting(spec.retention.history));
      set("log-retention", TimeSetting(spec.retention.log_age));
    }
    return words;
  }

  const Access access_;
  const std::string token_file_ = dir_ / "token";
  const std::string archive_ = "file://" + (dir_ / "bucket");
  std::map<std::string, std::string> addresses_;  // By the names that the specs use.
  std::set<const Host*> old_;                     // Those that still run the release.
};

class RollingUpgrade : public testing::Test {
 protected:
  void SetUp() override {
    if (absl::GetFlag(FLAGS_released).empty()) GTEST_SKIP() << "run scripts/check-upgrade.sh";
  }

  // `format` is the first line that every node's marker file must end up with.
  static void Check(Access access, const std::string& format) {
    constexpr absl::Duration kPace = absl::Milliseconds(250);
    History history(AnnounceSeed());
    UpgradingFleet fleet(history, access);
    RunCampaign(fleet, kPace, kUpgrade, fleet.hosts().size());
    if (HasFailure()) return;

    // That ended with the last upgrade, so the upgraded fleet has yet to meet any fault.
    for (const std::unique_ptr<Host>& host : fleet.hosts()) host->Start();
    RunCampaign(fleet, kPace, "SIGKILL", 4);

    for (const std::unique_ptr<Host>& host : fleet.hosts()) {
      std::ifstream marker(host->dir() + "/QS");
      std::string line;
      std::getline(marker, line);
      EXPECT_EQ(line, format) << host->name();
    }
  }
};

TEST_F(RollingUpgrade, WithTokensAndTheRootLast) { Check(Access::kTokens, "format 2"); }

TEST_F(RollingUpgrade, WithoutTokensInAnyOrder) { Check(Access::kOpen, "format 1"); }

}  // namespace
}  // namespace qs::campaign
