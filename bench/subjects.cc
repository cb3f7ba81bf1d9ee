#include "bench/subjects.h"

#include <cstdio>
#include <fstream>
#include <utility>

#include "bench/measure.h"
#include "fmt/core.h"

namespace qs::bench {
namespace {

namespace fs = std::filesystem;

constexpr size_t kCacheBytes = size_t{1} << 30;

NodeOptions WithCache() { return {.memory = MemoryBudget(kCacheBytes)}; }

// Runs `step` unless the file `marker` says that it is done.
void Once(const fs::path& marker, const std::function<void()>& step) {
  if (fs::exists(marker)) return;
  const Stopwatch watch;
  step();
  Require(std::ofstream(marker).good(), "cannot write " + marker.string());
  fmt::print(stderr, "loaded {} in {:.0f} s\n", marker.stem().string(), watch.seconds());
}

}  // namespace

Subjects::Subjects(fs::path dir, Synthetic data,
                   std::function<std::vector<std::string>()> working_set)
    : dir_(std::move(dir)), data_(data), working_set_(std::move(working_set)) {
  fs::create_directories(dir_);
}

Node& Subjects::node(Role role) {
  if (proxy_ == nullptr) OpenNodes();
  TurnTo(RoleName(role));
  if (role == Role::kProxy) return *proxy_;
  if (role == Role::kReplica) return deployment_->replica();
  return deployment_->root();
}

void Subjects::OpenNodes() {
  // Every step can be cut short and done again, since putting the same bytes changes nothing.
  Deployment& nodes = deployment_.emplace(dir_, StoreOptions{.node = WithCache()});
  Once(dir_ / "root.done", [&] { Load(nodes.root(), data_); });

  const auto start_replica = [&] { return &nodes.StartReplica({.node = WithCache()}); };
  Replica* replica = nullptr;
  Once(dir_ / "replica.done", [&] { Check((replica = start_replica())->Compact()); });
  if (replica == nullptr) start_replica();

  ProxyOptions options = WithoutWindow();
  options.node = WithCache();
  Once(dir_ / "proxy.done", [&] {
    const auto proxy = nodes.OpenProxy("proxy", options);
    Fetch(*proxy, working_set_());
    Check(proxy->Compact());
  });
  proxy_ = nodes.OpenProxy("proxy", options);
}

void Subjects::CloseNodes() {
  if (!fs::exists(dir_ / "proxy.done")) OpenNodes();
  proxy_.reset();
  deployment_.reset();
}

std::unique_ptr<Node> Subjects::OpenAlone(Role role) const {
  const std::string dir = dir_ / RoleName(role);
  if (role == Role::kProxy) return Must(Proxy::Open({.dir = dir}));
  if (role == Role::kReplica) return Must(Replica::Open({.dir = dir}));
  return Must(Store::Open({.dir = dir}));
}

RocksDb& Subjects::rocksdb_as_loaded() {
  if (rocksdb_as_loaded_ == nullptr) {
    const auto load = [&](const std::string& dir) { RocksDb(dir, kCacheBytes).Load(data_); };
    rocksdb_as_loaded_ = std::make_unique<RocksDb>(LoadOnce("rocksdb", load), kCacheBytes);
  }
  TurnTo("rocksdb");
  return *rocksdb_as_loaded_;
}

RocksDb& Subjects::rocksdb_compacted() {
  if (rocksdb_compacted_ == nullptr) {
    const auto load = [&](const std::string& dir) {
      rocksdb_as_loaded().CopyTo(dir);
      RocksDb(dir, kCacheBytes).Compact();
    };
    rocksdb_compacted_ = std::make_unique<RocksDb>(LoadOnce("compacted", load), kCacheBytes);
  }
  TurnTo("compacted");
  return *rocksdb_compacted_;
}

Lmdb& Subjects::lmdb() {
  if (lmdb_ == nullptr) {
    const auto load = [&](const std::string& dir) { Lmdb(dir).Load(data_); };
    lmdb_ = std::make_unique<Lmdb>(LoadOnce("lmdb", load));
  }
  if (TurnTo("lmdb")) lmdb_->MapEveryPage();
  return *lmdb_;
}

bool Subjects::TurnTo(std::string_view folder) {
  if (std::exchange(current_folder_, folder) == folder) return false;
  std::vector<char> buffer(size_t{1} << 20);
  for (const auto& entry : fs::recursive_directory_iterator(dir_ / folder)) {
    std::ifstream file(entry.path(), std::ios::binary);
    while (file.read(buffer.data(), std::ssize(buffer))) {
    }
  }
  return true;
}

fs::path Subjects::LoadOnce(const std::string& folder,
                            const std::function<void(const std::string&)>& load) const {
  Once(dir_ / (folder + ".done"), [&] {
    fs::remove_all(dir_ / folder);
    load(dir_ / folder);
  });
  return dir_ / folder;
}

}  // namespace qs::bench
