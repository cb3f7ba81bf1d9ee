#include "bench/compare/subjects.h"

#include <algorithm>
#include <fstream>
#include <utility>

#include "bench/support/measure.h"

namespace qs::bench {

namespace fs = std::filesystem;

NodeOptions WithCache() { return {.memory = MemoryBudget(kCacheBytes)}; }

Subjects::Subjects(fs::path dir, size_t keys)
    : dir_(std::move(dir)), data_{.keys = keys, .value_bytes = 290} {
  Require(keys >= 10'000, "--keys must be at least 10000");
  Require(!fs::exists(dir_) || fs::exists(dir_ / "token"),
          dir_.string() + " was not made by this benchmark, which would empty it");
  TokenIn(dir_);
}

void Subjects::Discard() {
  etcd_.reset();
  redis_replica_.reset();
  redis_.reset();
  lmdb_.reset();
  rocksdb_with_rows_.reset();
  rocksdb_compacted_.reset();
  rocksdb_as_loaded_.reset();
  proxy_.reset();
  deployment_.reset();
  fs::remove_all(dir_);
  TokenIn(dir_);
}

double Subjects::Once(const std::string& folder, const std::function<double()>& load) const {
  const fs::path marker = dir_ / (folder + ".done");
  if (fs::exists(marker)) return 0;
  const double seconds = load();
  AwaitIdle();
  Require(std::ofstream(marker).good(), "cannot write " + marker.string());
  return seconds;
}

Deployment& Subjects::deployment() {
  // The log holds the whole load, for a replica to catch up with.
  const RetentionOptions retention = {.log_bytes = UINT64_MAX};
  return deployment_
             ? *deployment_
             : deployment_.emplace(dir_, StoreOptions{.retention = retention, .node = WithCache()});
}

// qs's loads can be cut short and done again, since putting the same bytes changes nothing.
double Subjects::LoadRoot() {
  return Once("root", [&] { return Load(deployment().root(), data_); });
}

double Subjects::LoadReplica() {
  LoadRoot();
  return Once("replica", [&] {
    const Stopwatch watch;
    Replica& replica = deployment().StartReplica({.node = WithCache()});
    const double seconds = watch.seconds();
    Check(replica.Compact());
    return seconds;
  });
}

double Subjects::LoadProxy() {
  LoadReplica();
  return Once("proxy", [&] {
    ProxyOptions options = WithoutWindow();
    options.upstreams = {deployment().root_address()};  // The source that the replica had.
    const Stopwatch watch;
    const auto proxy = deployment().OpenProxy("proxy", options);
    const double seconds = watch.seconds();
    Check(proxy->Compact());
    return seconds;
  });
}

double Subjects::LoadRocksDb() {
  return Once("rocksdb", [&] {
    fs::remove_all(dir_ / "rocksdb");
    RocksDb db(dir_ / "rocksdb", kCacheBytes);
    const double seconds = TimeBatches(data_, [&](const Batch& batch) { db.Write(batch); });
    db.Settle();
    return seconds;
  });
}

Node& Subjects::node(Role role) {
  if (proxy_ == nullptr) {
    LoadProxy();
    if (!deployment().has_replica()) deployment().StartReplica({.node = WithCache()});
    ProxyOptions options = WithoutWindow();
    options.node = WithCache();
    proxy_ = deployment().OpenProxy("proxy", options);
  }
  TurnTo(RoleName(role));
  if (role == Role::kProxy) return *proxy_;
  if (role == Role::kReplica) return deployment_->replica();
  return deployment_->root();
}

void Subjects::GiveProxy(std::initializer_list<std::span<const Probe>> probes) {
  Node& proxy = node(Role::kProxy);
  for (const std::span<const Probe> part : probes) Fetch(proxy, PresentKeys(part));
  if (Must(proxy.Stats()).fetched_keys > 0) Check(proxy.Compact());
  CloseNodes();
  node(Role::kProxy);
  AwaitIdle();
}

void Subjects::CloseNodes() {
  LoadProxy();
  proxy_.reset();
  deployment_.reset();
}

RocksDb& Subjects::rocksdb_as_loaded() {
  LoadRocksDb();
  if (!rocksdb_as_loaded_) rocksdb_as_loaded_.emplace(dir_ / "rocksdb", kCacheBytes);
  TurnTo("rocksdb");
  return *rocksdb_as_loaded_;
}

RocksDb& Subjects::rocksdb_compacted() {
  Once("compacted", [&] {
    fs::remove_all(dir_ / "compacted");
    rocksdb_as_loaded().CopyTo(dir_ / "compacted");
    RocksDb(dir_ / "compacted", kCacheBytes).Compact();
    return 0;
  });
  if (!rocksdb_compacted_) rocksdb_compacted_.emplace(dir_ / "compacted", kCacheBytes);
  TurnTo("compacted");
  return *rocksdb_compacted_;
}

RocksDb& Subjects::rocksdb_with_rows() {
  if (!rocksdb_with_rows_) {
    fs::remove_all(dir_ / "rows");
    rocksdb_compacted().CopyTo(dir_ / "rows");
    rocksdb_with_rows_.emplace(dir_ / "rows", kCacheBytes, kRowCacheBytes);
  }
  TurnTo("rows");
  return *rocksdb_with_rows_;
}

Lmdb& Subjects::lmdb() {
  Once("lmdb", [&] {
    fs::remove_all(dir_ / "lmdb");
    Lmdb(dir_ / "lmdb").Load(data_.keys, [&](size_t i) { return data_.At(i); });
    return 0;
  });
  if (!lmdb_) lmdb_.emplace(dir_ / "lmdb");
  if (TurnTo("lmdb")) lmdb_->MapEveryPage();
  return *lmdb_;
}

Redis& Subjects::redis() {
  if (redis_) return *redis_;
  fs::remove_all(dir_ / "redis");
  redis_.emplace(dir_ / "redis" / "primary");
  redis_replica_.emplace(dir_ / "redis" / "replica", &*redis_);
  TimeBatches(data_, [&](const Batch& batch) { redis_->Write(batch); });
  redis_->Write(Batch().Put("loaded", ""));
  Require(Eventually(600, [&] { return redis_replica_->Contains("loaded"); }),
          "Redis's replica did not catch up");
  return *redis_;
}

Redis& Subjects::redis_replica() {
  redis();
  return *redis_replica_;
}

Etcd& Subjects::etcd() {
  if (etcd_) return *etcd_;
  fs::remove_all(dir_ / "etcd");
  etcd_.emplace(dir_ / "etcd");
  Synthetic fewer = data_;
  fewer.keys = std::min<size_t>(data_.keys, 1'000'000);
  TimeBatches(fewer, etcd_->Connect());
  AwaitIdle(etcd_->pid());
  return *etcd_;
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

}  // namespace qs::bench
