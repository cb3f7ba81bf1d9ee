// The nodes of a campaign, wherever they run, and what can be done to any of them.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "lib/api/open.h"
#include "qs/attach_server.h"
#include "tests/campaign/attached_client.h"
#include "tests/campaign/checker.h"
#include "tests/support/files.h"

namespace qs::campaign {

// Sizes of hot table, for the busy keys.
inline constexpr size_t kHoldsEverything = size_t{16} << 20;
inline constexpr size_t kHoldsALittle = size_t{64} << 10;
inline constexpr size_t kHoldsNothing = 0;

struct NodeSpec {
  std::string name;
  Role role = Role::kRoot;
  std::vector<std::string> upstreams = {};
  std::vector<std::string> replicas = {};
  RetentionOptions retention = {};
  CacheOptions cache = {};
  size_t hot_table_bytes = kHoldsEverything;
  std::vector<std::string> relays = {};  // It prefetches from them too.
  EtcdOptions etcd = {};
  bool attachable = false;
  std::optional<size_t> memory_bytes = {};
  CompressionOptions compression = {};
  // With a resolver, it finds its upstreams through that.
  DiscoveryOptions discovery = {};
  ArchiveOptions archive = {};  // To publish to.
  // To follow while no other upstream answers, and the caches of that archive.
  std::string followed_archive = {};
  std::vector<std::string> archive_caches = {};
};

// A fixed fleet. The root comes first.
std::vector<NodeSpec> Topology();

absl::StatusOr<std::unique_ptr<Node>> OpenNode(const NodeSpec& spec, const std::string& dir,
                                               const internal::NodeEnvironment& environment,
                                               const Security& security = {});

// Where readers attach to the node of `dir`, and its server; null unless the node is attachable.
std::string AttachAddress(const std::string& dir);
std::unique_ptr<AttachServer> ServeAttachedReaders(const NodeSpec& spec, const std::string& dir,
                                                   Node& node);

// Repeats `attempt` until it succeeds, or returns its last error after a long time.
absl::Status Retry(const std::function<absl::Status()>& attempt);

// What in `dir` is neither the marker nor a file of the one current database.
std::vector<std::string> StrayFiles(const std::string& dir);
// For an open node, which writes a temporary file now and then. Waits for a moment without any.
std::vector<std::string> LastingStrayFiles(const std::string& dir);

// The workload's way to a node.
struct Session {
  std::shared_ptr<Reader> reader;
  std::shared_ptr<Floor> floor;
  // Set at the instant of a simulated crash. A call that returns after that never returned.
  std::atomic<bool> crashed = false;
};

// A node's directory and address. Only session() is thread-safe. Steps that fail throw.
class Host {
 public:
  Host(NodeSpec spec, std::string dir, History& history);
  virtual ~Host() = default;

  virtual void Start() = 0;
  // Closes the node in good order.
  virtual void Stop() = 0;
  // Ends it at once, as when its process dies.
  virtual void Kill() = 0;
  // While it is stopped: the directory is no longer the one that was observed.
  virtual void Forget();

  const NodeSpec& spec() const { return spec_; }
  const std::string& name() const { return spec_.name; }
  const std::string& dir() const { return dir_; }
  Floor& floor() const { return *floor_; }
  // The newest one, whose calls fail while the node is down.
  std::shared_ptr<Session> session() const;

  // Counters summed over the node's runs, up to the last call of CollectStats.
  const std::map<std::string, uint64_t>& totals() const { return totals_; }
  // Call once for each run, at its end.
  void CollectStats();
  void Count(const std::string& name, uint64_t count) { totals_[name] += count; }

 protected:
  void OpenSession(std::shared_ptr<Reader> reader);

 private:
  const NodeSpec spec_;
  const std::string dir_;
  History& history_;
  std::shared_ptr<Floor> floor_;
  std::map<std::string, uint64_t> totals_;
  mutable std::mutex mu_;
  std::shared_ptr<Session> session_;
};

struct Fault {
  using Heal = std::function<void()>;

  std::string name;
  uint64_t weight = 0;
  // Returns how to end the fault, or null if it cannot be done to this host now.
  std::function<Heal(Host&, Dice&)> inject;
  // It may touch other hosts, so their faults are healed first.
  bool alone = false;
  // It strikes something else than the host, which stays open to other faults.
  bool spares_host = false;
};

class Fleet {
 public:
  explicit Fleet(History& history) : history_(history) {}
  virtual ~Fleet() = default;

  History& history() const { return history_; }
  const std::vector<std::unique_ptr<Host>>& hosts() const { return hosts_; }
  // The roots come first.
  size_t roots() const;
  Host& root(size_t number = 0) const { return *hosts_[number]; }

  // Those that suit every kind of host: restart, wipe and promote.
  virtual std::vector<Fault> Faults();

  std::vector<const Host*> attachable_hosts() const;
  // A client of those, in their order. Make it on the main thread, and destroy it before the fleet.
  virtual std::unique_ptr<AttachedClient> Attach();

  // Fails for an error that none of the faults so far accounts for. Thread-safe.
  virtual absl::Status CheckError(const absl::Status& error) const;

  // While nothing is written: waits until every node has all that the root has, then checks its
  // contents, digest and files.
  virtual absl::Status Converge();
  // The counters of the hosts, summed.
  virtual std::map<std::string, uint64_t> Totals() const;

 protected:
  std::vector<std::string> AttachAddresses() const;

  History& history_;
  test::TempDir dir_;
  std::vector<std::unique_ptr<Host>> hosts_;
  std::atomic<bool> files_damaged_ = false;
  std::atomic<bool> calls_failed_ = false;

 private:
  Fault::Heal Promote(Host& heir, Dice& dice);
  absl::Status Converge(Host& host, Point goal);
};

}  // namespace qs::campaign
