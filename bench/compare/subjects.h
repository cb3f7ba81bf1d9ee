// The same generated data in every store that is compared.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bench/peers/etcd.h"
#include "bench/peers/lmdb.h"
#include "bench/peers/redis.h"
#include "bench/peers/rocksdb.h"
#include "bench/support/data.h"
#include "bench/support/deployment.h"

namespace qs::bench {

// For the caches of qs and of RocksDB alike.
inline constexpr size_t kCacheBytes = size_t{1} << 30;
inline constexpr size_t kRowCacheBytes = kCacheBytes / 4;  // Of those.
NodeOptions WithCache();

// Each store is loaded when first asked for. The embedded ones stay in their folders for later
// runs. Not thread-safe.
class Subjects {
 public:
  Subjects(std::filesystem::path dir, size_t keys);

  const std::filesystem::path& dir() const { return dir_; }
  const Synthetic& data() const { return data_; }
  // Closes every store and removes its files.
  void Discard();

  // Each returns the seconds that it took, or 0 if it had been done. Only the root's writes and the
  // followers' copying are timed.
  double LoadRoot();
  double LoadReplica();
  double LoadProxy();
  double LoadRocksDb();

  // Its root may still be empty.
  Deployment& deployment();
  // The root is as its load left it. The replica and the proxy are compacted, and all three are
  // connected.
  Node& node(Role role);
  // Has the proxy hold the values that these probes ask for on disk, and empties the nodes' caches.
  void GiveProxy(std::initializer_list<std::span<const Probe>> probes);
  // Frees the loaded folders for other processes, until a node is next asked for.
  void CloseNodes();

  RocksDb& rocksdb_as_loaded();
  RocksDb& rocksdb_compacted();
  // Compacted too, with a row cache.
  RocksDb& rocksdb_with_rows();
  Lmdb& lmdb();
  Redis& redis();
  Redis& redis_replica();
  // With a million keys at most, which stay within its default quota of 2 GiB.
  Etcd& etcd();

 private:
  double Once(const std::string& folder, const std::function<double()>& load) const;
  // Reads a store's files, which may have left the page cache while the others were measured. Does
  // nothing, and returns false, if it was the last one used.
  bool TurnTo(std::string_view folder);

  std::filesystem::path dir_;
  Synthetic data_;
  std::string current_folder_;
  std::optional<Deployment> deployment_;
  std::unique_ptr<Proxy> proxy_;
  std::optional<RocksDb> rocksdb_as_loaded_;
  std::optional<RocksDb> rocksdb_compacted_;
  std::optional<RocksDb> rocksdb_with_rows_;
  std::optional<Lmdb> lmdb_;
  std::optional<Redis> redis_;
  std::optional<Redis> redis_replica_;
  std::optional<Etcd> etcd_;
};

}  // namespace qs::bench
