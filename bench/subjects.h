// The same generated data in every store that the read benchmarks compare.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bench/data.h"
#include "bench/deployment.h"
#include "bench/peers.h"

namespace qs::bench {

// Each store is loaded when first asked for, and kept in its directory for later runs. Each has
// 1 GiB for its caches. Not thread-safe.
class Subjects {
 public:
  // The proxy is given the values of `working_set()`.
  Subjects(std::filesystem::path dir, Synthetic data,
           std::function<std::vector<std::string>()> working_set);

  // The root is as its load left it. The replica and the proxy are compacted, and all three are
  // connected.
  Node& node(Role role);
  // The same directory without the other nodes. node() is closed until it is next asked for.
  void CloseNodes();
  std::unique_ptr<Node> OpenAlone(Role role) const;

  RocksDb& rocksdb_as_loaded();
  RocksDb& rocksdb_compacted();
  Lmdb& lmdb();

 private:
  void OpenNodes();
  // Reads a store's files, which may have left the page cache while the others were measured. Does
  // nothing, and returns false, if it was the last one used.
  bool TurnTo(std::string_view folder);
  // Calls `load` with an empty folder, unless an earlier call got to its end.
  std::filesystem::path LoadOnce(const std::string& folder,
                                 const std::function<void(const std::string&)>& load) const;

  std::filesystem::path dir_;
  std::string current_folder_;
  Synthetic data_;
  std::function<std::vector<std::string>()> working_set_;
  std::optional<Deployment> deployment_;
  std::unique_ptr<Proxy> proxy_;
  std::unique_ptr<RocksDb> rocksdb_as_loaded_;
  std::unique_ptr<RocksDb> rocksdb_compacted_;
  std::unique_ptr<Lmdb> lmdb_;
};

}  // namespace qs::bench
