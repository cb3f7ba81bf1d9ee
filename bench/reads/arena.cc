#include "bench/reads/arena.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <utility>

#include "fmt/core.h"

namespace qs::bench {
namespace {

constexpr size_t kDefaultBudgetBytes = size_t{512} << 20;

uint64_t ResidentBytes() {
  malloc_trim(0);
  return KernelFigureBytes("/proc/self/status", "RssAnon") +
         KernelFigureBytes("/proc/self/status", "RssShmem");
}

// Some kernels drop file pages that have been idle for a minute, however much memory is free, and a
// store would then be timed on its disk. So where the user may, the files are locked in memory
// until the process ends.
void KeepInPageCache(const std::filesystem::path& dir) {
  for (const auto& entry : std::filesystem::recursive_directory_iterator(dir)) {
    if (entry.path().extension() != ".sst") continue;
    const int file = open(entry.path().c_str(), O_RDONLY | O_CLOEXEC);
    const size_t bytes = lseek(file, 0, SEEK_END);
    if (file >= 0) mlock(mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file, 0), bytes);
    if (file >= 0) close(file);
  }
}

// Removes nodes whose load was cut short, or whose values have been overwritten.
const std::filesystem::path& WithoutStaleNodes(const std::filesystem::path& dir) {
  if (std::filesystem::exists(dir / "root.done")) return dir;
  for (const Role role : kRoles) std::filesystem::remove_all(dir / RoleName(role));
  return dir;
}

// The history of the load must not expire, since later runs in this directory time a Diff of it.
StoreOptions RootOptions() {
  StoreOptions options = {.node = {.hot_table_bytes = 0}};
  options.retention.history = absl::InfiniteDuration();
  options.retention.log_age = absl::InfiniteDuration();
  return options;
}

}  // namespace

Arena::Arena(const DataSet& data, std::filesystem::path dir, const std::string& rows)
    : data_(data),
      dir_(std::move(dir)),
      rows_(rows),
      deployment_(WithoutStaleNodes(dir_), RootOptions()),
      lmdb_(dir_ / "lmdb") {
  const size_t count = data_.size + DataSet::kLargeValues;
  const auto record_at = [&](size_t i) {
    return i < data_.size ? data_.at(i) : DataSet::Large(i - data_.size);
  };
  for (size_t i = 0; i < count; ++i) {
    const Record record = record_at(i);
    data_bytes_ += record.key.size() + record.value.size();
  }
  Once("lmdb", [&] { lmdb_.Load(count, record_at); });
  Once("root", [&] {
    ForEachBatch([&](const Batch& batch) { Must(deployment_.root().Write(batch)); });
    for (const Role role : {Role::kReplica, Role::kProxy})
      Check(Open(role, {.hot_table_bytes = 0})->Compact());
  });
  for (const char* store : {"replica", "proxy"}) KeepInPageCache(dir_ / store);
  lmdb_.MapEveryPage();
}

void Arena::ForEachBatch(const std::function<void(const Batch&)>& write) const {
  Batch batch;
  for (size_t i = 0; i < data_.size; ++i) {
    const Record record = data_.at(i);
    batch.Put(record.key, record.value);
    if (batch.size_bytes() >= size_t{1} << 20) write(std::exchange(batch, {}));
  }
  for (size_t i = 0; i < DataSet::kLargeValues; ++i) {
    const Record record = DataSet::Large(i);
    batch.Put(record.key, record.value);
  }
  write(batch);
}

void Arena::Once(const std::string& name, const std::function<void()>& load) const {
  const std::filesystem::path marker = dir_ / (name + ".done");
  if (std::filesystem::exists(marker)) return;
  load();
  Require(std::ofstream(marker).good(), "cannot write " + marker.string());
}

RocksDb& Arena::rocksdb() {
  if (rocksdb_) return *rocksdb_;
  rocksdb_.emplace(dir_ / "rocksdb", budget_bytes_);
  Once("rocksdb", [&] {
    ForEachBatch([&](const Batch& batch) { rocksdb_->Write(batch); });
    rocksdb_->Compact();
  });
  KeepInPageCache(dir_ / "rocksdb");
  return *rocksdb_;
}

std::unique_ptr<Node> Arena::Open(Role role, const NodeOptions& options) {
  if (role == Role::kReplica) return deployment_.OpenReplica("replica", {.node = options});
  // The proxy is to hold every value. A long window makes its first copy include the values, and
  // limits well above their size keep it from evicting them.
  const uint64_t room = 4 * data_bytes_ + (uint64_t{64} << 20);
  return deployment_.OpenProxy(
      "proxy",
      {.upstreams = {deployment_.root_address()},
       .cache = {.soft_limit_bytes = room, .hard_limit_bytes = 2 * room, .window = absl::Hours(1)},
       .node = options});
}

bool Arena::HoldsAll(Node& node) const {
  const NodeStats stats = Must(node.Stats());
  return stats.memory_keys >= stats.keys;
}

NodeOptions Arena::RoomForAll() {
  budget_bytes_ = large() ? DirectoryBytes(dir_ / "lmdb") / 4 * 5 : kDefaultBudgetBytes;
  return large() ? NodeOptions{.memory = MemoryBudget(budget_bytes_)} : NodeOptions();
}

std::vector<double> Arena::OpenWithRoomForAll() {
  nodes_.clear();
  rocksdb_.reset();
  std::vector<double> seconds;
  for (const Role role : {Role::kReplica, Role::kProxy}) {
    const uint64_t resident = ResidentBytes();
    const Stopwatch watch;
    Node& node = *nodes_.emplace_back(Open(role, RoomForAll()));
    // A node that never gets there is reported as taking a minute.
    Eventually(60, [&] { return HoldsAll(node); });
    seconds.push_back(watch.seconds());
    if (role == Role::kReplica) {
      overhead_bytes_ =
          Ratio(ResidentBytes() - resident, data_.size) - Ratio(data_bytes_, data_.size);
    }
  }
  return seconds;
}

void Arena::OpenWith(size_t budget_bytes) {
  nodes_.clear();
  rocksdb_.reset();
  budget_bytes_ = budget_bytes;
  for (const Role role : {Role::kReplica, Role::kProxy}) {
    nodes_.push_back(Open(role, {.memory = MemoryBudget(budget_bytes)}));
  }
}

void Arena::Time(const Row& row, const std::function<Runner(Node&)>& of_node, const Runner& peer) {
  if (!Wants(row.name)) return;
  const std::vector<double> ns = Race({of_node(*nodes_[0]), of_node(*nodes_[1]), peer}, row.rules);
  const auto figure = [](double value) { return value > 0 ? Figure(value) : ""; };
  std::string speedups;
  for (size_t i = 0; i < 2 && peer && ns[i] > 0; ++i) {
    const double speedup = ns[2] / ns[i];
    speedups += fmt::format("{0}{1}{2}{1}", i == 0 ? "" : ", ", speedup < row.goal ? "**" : "",
                            Figure(speedup));
  }
  table_.Add({row.name, figure(ns[0]), figure(ns[1]), peer ? row.peer : "", figure(ns[2]), speedups,
              row.goal > 0 ? fmt::format("{:.3g}", row.goal) : ""});
}

}  // namespace qs::bench
