#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <utility>
#include <vector>

#include "lib/api/live.h"
#include "lib/api/proxy.h"
#include "lib/api/store.h"
#include "lib/db/node_access.h"
#include "lib/testing/fake_clock.h"
#include "lib/testing/network.h"
#include "lib/util/process.h"
#include "qs/testing.h"

namespace qs::testing {
namespace {

using internal::Core;
using internal::Deadline;
using internal::NodeAccess;

constexpr const char* kRootName = "root";

class LocalCluster final : public Cluster {
 public:
  explicit LocalCluster(std::filesystem::path dir) : dir_(std::move(dir)) {}

  ~LocalCluster() override {
    internal::LeakIfAbandoned(network_);
    if (internal::Abandoned()) return;
    while (!members_.empty()) members_.pop_back();
    std::error_code ignored;
    std::filesystem::remove_all(dir_, ignored);
  }

  absl::Status OpenRoot(StoreOptions options) {
    options.dir = dir_ / kRootName;
    QS_ASSIGN_OR_RETURN(root_, Join(kRootName, 0, internal::OpenStore(options, {&clock_})));
    return absl::OkStatus();
  }

  Store& root() override { return *root_; }

  absl::StatusOr<Replica*> AddReplica(ReplicaOptions options) override {
    if (options.upstreams.empty()) options.upstreams = {kRootName};
    return Add("replica", std::move(options), internal::OpenReplica);
  }

  absl::StatusOr<Proxy*> AddProxy(ProxyOptions options) override {
    if (options.upstreams.empty()) {
      for (const Member& member : members_) {
        if (member.node->position().role == Role::kReplica)
          options.upstreams.push_back(member.name);
      }
    }
    if (options.upstreams.empty()) options.upstreams = {kRootName};
    return Add("proxy", std::move(options), internal::OpenProxy);
  }

  std::string address(const Node& node) const override {
    const auto member = std::find_if(members_.begin(), members_.end(),
                                     [&](const Member& m) { return m.node.get() == &node; });
    return member == members_.end() ? "" : member->name;
  }

  absl::Status Settle() override {
    QS_RETURN_IF_ERROR(internal::CheckProcess());
    // A node may follow one that was added after it, so go round until nothing moves. Each round
    // reaches one level deeper, which bounds the rounds even while another thread is writing.
    bool moved = true;
    for (size_t round = 0; round < members_.size() && std::exchange(moved, false); ++round) {
      for (const Member& member : members_) {
        const Core& core = *NodeAccess::CoreOf(*member.node);
        const auto state = [&] {
          return std::pair(core.notifier().changes(), core.freshness().fresh_at());
        };
        const auto before = state();
        QS_RETURN_IF_ERROR(SettleFollower(member));
        moved |= member.upstreams > 0 && state() != before;
      }
    }
    for (const Member& member : members_) {
      Core& core = *NodeAccess::CoreOf(*member.node);
      if (core.closed()) continue;
      QS_RETURN_IF_ERROR(internal::SettleLives(core));
      if (const auto* proxy = dynamic_cast<const Proxy*>(member.node.get())) {
        internal::ProxyParts::Of(*proxy).values.Synchronize();
      }
      QS_RETURN_IF_ERROR(core.Work(internal::MaintenanceMode::kDue));
    }
    return absl::OkStatus();
  }

  absl::Status AdvanceTime(absl::Duration duration) override {
    if (duration < absl::ZeroDuration() || duration > absl::Hours(876'000)) {
      return absl::InvalidArgumentError("time can advance by zero to a hundred years");
    }
    // A follower dates a write when it applies it, so earlier writes must arrive before time moves.
    QS_RETURN_IF_ERROR(Settle());
    clock_.Advance(duration);
    // Keys expire first, so that the followers have those deletes once they have settled.
    QS_RETURN_IF_ERROR(
        internal::StoreParts::Of(*root_).key_expirer.Work(internal::MaintenanceMode::kDue));
    return Settle();
  }

  void HoldAt(const Node& node, Index index) override {
    if (!internal::Abandoned()) network_->SetHold(address(node), index);
  }
  void Release(const Node& node) override { HoldAt(node, UINT64_MAX); }
  void Disconnect(const Node& node) override {
    if (!internal::Abandoned()) network_->SetConnected(address(node), false);
  }
  void Reconnect(const Node& node) override {
    if (!internal::Abandoned()) network_->SetConnected(address(node), true);
  }

  absl::Status EvictAll(Proxy& proxy) override {
    QS_RETURN_IF_ERROR(internal::CheckProcess());
    Core& core = *NodeAccess::CoreOf(proxy);
    internal::ProxyParts& parts = internal::ProxyParts::Of(proxy);
    parts.values.Synchronize();
    QS_RETURN_IF_ERROR(parts.evictor.EvictAll());
    return core.db().BetweenCommits([&](internal::Database& /*database*/) {
      core.cache().DropValues();
      return absl::OkStatus();
    });
  }

 private:
  struct Member {
    std::string name;
    size_t upstreams = 0;
    std::unique_ptr<Node> node;
  };

  template <typename T>
  absl::StatusOr<T*> Join(const std::string& name, size_t upstreams,
                          absl::StatusOr<std::unique_ptr<T>> opened) {
    QS_RETURN_IF_ERROR(opened.status());
    T* node = opened->get();
    network_->Serve(name, *node);
    members_.push_back({name, upstreams, *std::move(opened)});
    return node;
  }

  template <typename T, typename Options>
  absl::StatusOr<T*> Add(const char* role, Options options,
                         absl::StatusOr<std::unique_ptr<T>> (*open)(
                             const Options&, const internal::NodeEnvironment&)) {
    QS_RETURN_IF_ERROR(internal::CheckProcess());
    const std::string name = fmt::format("{}-{}", role, members_.size());
    options.dir = dir_ / name;
    QS_ASSIGN_OR_RETURN(T* const node,
                        Join(name, options.upstreams.size(),
                             open(options, {&clock_, nullptr, network_->DialerFor(name)})));
    QS_RETURN_IF_ERROR(Settle());
    return node;
  }

  // Waits until the follower is up to date with a parent, or has tried every upstream in vain.
  absl::Status SettleFollower(const Member& member) {
    const Core& core = *NodeAccess::CoreOf(*member.node);
    if (member.upstreams == 0 || core.closed()) return absl::OkStatus();
    const Deadline deadline = Deadline::After(absl::Minutes(2));
    network_->Nudge(member.name);
    internal::Network::Progress progress = network_->AwaitProgress(member.name, 0, Deadline::Now());
    // Each upstream may be asked for the log and then for a snapshot; a further attempt shows that
    // the last of those is over.
    const uint64_t enough = progress.attempts + 2 * member.upstreams + 1;
    while (!progress.settled && progress.attempts <= enough) {
      if (deadline.passed()) return absl::DeadlineExceededError(member.name + " did not settle");
      internal::CommonParts::Of(*member.node).follower->RetryNow();
      progress = network_->AwaitProgress(member.name, progress.attempts, deadline);
    }
    return absl::OkStatus();
  }

  const std::filesystem::path dir_;
  internal::FakeClock clock_;
  std::unique_ptr<internal::Network> network_ = std::make_unique<internal::Network>();
  std::vector<Member> members_;
  Store* root_ = nullptr;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Cluster>> Cluster::Create(StoreOptions root) {
  QS_RETURN_IF_ERROR(internal::CheckProcess());
  std::error_code error;
  std::string dir = std::filesystem::temp_directory_path(error) / "qs-cluster-XXXXXX";
  if (error || mkdtemp(dir.data()) == nullptr) {
    return absl::FailedPreconditionError(
        "cannot create a temporary directory: " +
        (error ? error.message() : std::generic_category().message(errno)));
  }
  auto cluster = std::make_unique<LocalCluster>(dir);
  QS_RETURN_IF_ERROR(cluster->OpenRoot(std::move(root)));
  return cluster;
}

}  // namespace qs::testing
