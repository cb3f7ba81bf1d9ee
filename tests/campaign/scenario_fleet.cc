#include "tests/campaign/scenario_fleet.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "lib/util/status.h"
#include "qs/archive.h"
#include "tests/campaign/damage.h"
#include "tests/campaign/starvation.h"
#include "tests/support/data.h"

namespace qs::campaign {
namespace {

namespace fs = std::filesystem;
using Heal = Fault::Heal;

// It reaches the bucket through a symbolic link of its own, which can be cut.
class PublishingHost final : public LocalHost {
 public:
  PublishingHost(NodeSpec spec, const std::string& dir, History& history, Wires& wires,
                 std::string bucket)
      : LocalHost(std::move(spec), dir, history, wires), bucket_(std::move(bucket)) {}

  static std::string LinkOf(const std::string& dir) { return dir + ".bucket"; }

  absl::Status TryStart() override {
    ReachBucket(true);
    return LocalHost::TryStart();
  }

  void ReachBucket(bool reach) const {
    const std::string draft = LinkOf(dir()) + ".new";
    fs::create_symlink(reach ? bucket_ : "/dev/null", draft);
    fs::rename(draft, LinkOf(dir()));
  }

 private:
  // Otherwise it could publish what the crash has taken.
  void Unplug() override {
    LocalHost::Unplug();
    ReachBucket(false);
  }

  const std::string bucket_;
};

// Harms one of the files in `folder`, which may be changing.
bool DamageAFile(const std::string& folder, Dice& dice) {
  std::vector<std::string> paths;
  std::error_code error;
  for (fs::recursive_directory_iterator it(folder, error), end; it != end; it.increment(error)) {
    // Locks and drafts are never read, and without its marker a cache refuses the directory.
    const std::string name = it->path().filename();
    if (it->is_regular_file(error) && !name.starts_with("+") && name != "QS-CACHE") {
      paths.push_back(it->path());
    }
  }
  std::ranges::sort(paths);
  return !paths.empty() && Damage(dice.Pick(paths), kHarms[dice.Below(3)], dice);
}

}  // namespace

ScenarioFleet::ScenarioFleet(History& history, const Scenario& scenario) : LocalFleet(history, {}) {
  fs::create_directory(bucket_);
  const std::string cache_address = "unix:" + (dir_ / "cache.sock");
  if (scenario.archive_cache && *QS_PROGRAM != '\0') {
    cache_.emplace(std::vector<std::string>{QS_PROGRAM, "serve", "--role=cache", "--dir",
                                            cache_dir_, "--listen", cache_address, "--archive",
                                            url_, "--archive-poll=50ms", "--cache-limit=16MiB"},
                   dir_ / "cache.log");
    cache_->Start();
  }
  for (const Scenario::Member& member : scenario.members) {
    NodeSpec spec = member.spec;
    const std::string dir = dir_ / spec.name;
    if (member.discovers) spec.discovery = DiscoveryFor(spec);
    if (member.follows_archive) spec.followed_archive = url_;
    if (member.follows_archive && cache_) spec.archive_caches = {cache_address};
    if (!member.publishes) {
      Add(spec);
      continue;
    }
    spec.archive = {.url = "file://" + PublishingHost::LinkOf(dir),
                    .interval = absl::Milliseconds(50),
                    .retention = scenario.archive_retention,
                    .close_timeout = absl::Milliseconds(50)};
    Add(std::make_unique<PublishingHost>(std::move(spec), dir, history_, wires(), bucket_));
  }
}

DiscoveryOptions ScenarioFleet::DiscoveryFor(const NodeSpec& spec) {
  const auto answer = answers_[spec.name] = std::make_shared<std::atomic<Answer>>(Answer::kRight);
  const auto resolver = [answer, names = spec.upstreams](
                            std::string_view /*name*/) -> absl::StatusOr<std::vector<Endpoint>> {
    std::vector<Endpoint> endpoints;
    switch (answer->load()) {
      case Answer::kRight:
        for (const std::string& name : names) endpoints.push_back({name});
        break;
      case Answer::kError:
        return absl::UnavailableError("the resolver is down");
      case Answer::kEmpty:
        break;
      case Answer::kUnknownNode:
        endpoints.push_back({"nobody"});
        break;
      case Answer::kOnlyTheLast:
        endpoints.push_back({names.back()});
    }
    return endpoints;
  };
  return {.refresh = absl::Milliseconds(50), .resolver = resolver};
}

Heal ScenarioFleet::DamageArchive(Dice& dice) const {
  if (!DamageAFile(bucket_, dice)) return nullptr;
  return [] {};
}

Heal ScenarioFleet::DisturbCache(Dice& dice) {
  if (std::exchange(cache_disturbed_, true)) return nullptr;
  test::Process& cache = cache_.value();
  const bool frozen = dice.OneIn(3);
  if (dice.OneIn(2)) DamageAFile(cache_dir_, dice);
  frozen ? cache.Freeze() : cache.Kill();
  return [this, &cache, frozen] {
    frozen ? cache.Thaw() : cache.Start();
    cache_disturbed_ = false;
  };
}

std::vector<Fault> ScenarioFleet::Faults() {
  std::vector<Fault> faults = LocalFleet::Faults();
  const auto add_apart = [&](const char* name, uint64_t weight, std::function<Heal(Dice&)> inject) {
    faults.push_back({.name = name,
                      .weight = weight,
                      .inject = [inject = std::move(inject)](Host& /*host*/,
                                                             Dice& dice) { return inject(dice); },
                      .spares_host = true});
  };
  add_apart("starvation", 10, [](Dice& dice) {
    StarveSomeThreads(dice);
    return [] {};
  });
  if (!answers_.empty()) {
    faults.push_back({"wrong discovery", 4, [this](Host& host, Dice& dice) -> Heal {
                        if (!answers_.contains(host.name())) return nullptr;
                        const auto answer = answers_[host.name()];
                        *answer = static_cast<Answer>(dice.Between(1, 4));
                        return [answer] { *answer = Answer::kRight; };
                      }});
  }
  if (root().spec().archive.url.empty()) return faults;
  faults.push_back({"bucket outage", 3, [](Host& host, Dice& /*dice*/) -> Heal {
                      const auto* publisher = dynamic_cast<PublishingHost*>(&host);
                      if (publisher == nullptr) return nullptr;
                      publisher->ReachBucket(false);
                      return [publisher] { publisher->ReachBucket(true); };
                    }});
  add_apart("damaged archive", 1, [this](Dice& dice) { return DamageArchive(dice); });
  if (cache_) add_apart("cache outage", 2, [this](Dice& dice) { return DisturbCache(dice); });
  return faults;
}

absl::Status ScenarioFleet::Converge() {
  QS_RETURN_IF_ERROR(LocalFleet::Converge());
  if (root().spec().archive.url.empty()) return absl::OkStatus();
  const std::string restored = dir_ / "restored";
  // A publisher may have yet to mend the archive.
  QS_RETURN_IF_ERROR(internal::Annotate(
      Retry([&] { return RestoreFromArchive({.url = url_, .dir = restored}).status(); }),
      "restoring the archive"));
  QS_ASSIGN_OR_RETURN(std::unique_ptr<Store> store, Store::Open({.dir = restored}));
  QS_ASSIGN_OR_RETURN(const Digest archived, store->GetDigest());
  store.reset();
  fs::remove_all(restored);
  absl::StatusOr<Digest> held;
  QS_RETURN_IF_ERROR(
      Retry([&] { return (held = root().session()->reader->GetDigest()).status(); }));
  return archived == *held ? absl::OkStatus()
                           : absl::InternalError("the archive's digest is not the root's");
}

}  // namespace qs::campaign
