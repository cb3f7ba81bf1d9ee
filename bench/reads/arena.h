// The stores that the read benchmark compares, and the table of its results.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <regex>
#include <string>
#include <vector>

#include "bench/peers/lmdb.h"
#include "bench/peers/rocksdb.h"
#include "bench/reads/data_set.h"
#include "bench/reads/race.h"
#include "bench/support/deployment.h"
#include "bench/support/table.h"

namespace qs::bench {

struct Row {
  std::string name;
  // How many times the peer's speed qs aims for; 0 for no goal.
  double goal = 0;
  const char* peer = "LMDB";
  RaceRules rules = {};
};

class Arena {
 public:
  // Up to this size the nodes have default settings. Beyond it their budget is 1.25 times LMDB's
  // file.
  static constexpr size_t kMostKeysByDefault = 1'000'000;

  Arena(const DataSet& data, std::filesystem::path dir, const std::string& rows);

  const DataSet& data() const { return data_; }
  bool large() const { return data_.size > kMostKeysByDefault; }
  Deployment& deployment() { return deployment_; }
  Lmdb& lmdb() { return lmdb_; }
  // Compacted, with as much cache as a node has in all.
  RocksDb& rocksdb();
  // The replica, then the proxy.
  const std::vector<std::unique_ptr<Node>>& nodes() const { return nodes_; }

  // The options of a node that is to hold every value in memory.
  NodeOptions RoomForAll();
  // Opens the nodes again, and returns the seconds until each had every value in memory.
  std::vector<double> OpenWithRoomForAll();
  // Opens the nodes and RocksDB again with `budget_bytes`.
  void OpenWith(size_t budget_bytes);
  // Has the next run in this directory load the nodes anew.
  void NoteOverwritten() const { std::filesystem::remove(dir_ / "root.done"); }
  // Whether a node has every value in memory.
  bool HoldsAll(Node& node) const;
  // What the process grew by for each record, beyond its bytes, when the replica was opened.
  double overhead_bytes() const { return overhead_bytes_; }

  bool Wants(const std::string& name) const { return std::regex_search(name, rows_); }
  // Races the runner that `of_node` makes for each node against `peer`, and adds the row.
  void Time(const Row& row, const std::function<Runner(Node&)>& of_node, const Runner& peer);
  void Print() const { table_.Print(); }

 private:
  std::unique_ptr<Node> Open(Role role, const NodeOptions& options);
  void ForEachBatch(const std::function<void(const Batch&)>& write) const;
  // Runs `load` unless an earlier run has finished it.
  void Once(const std::string& name, const std::function<void()>& load) const;

  const DataSet& data_;
  const std::filesystem::path dir_;
  const std::regex rows_;
  Deployment deployment_;
  Lmdb lmdb_;
  size_t data_bytes_ = 0;
  size_t budget_bytes_ = 0;
  double overhead_bytes_ = 0;
  std::optional<RocksDb> rocksdb_;
  std::vector<std::unique_ptr<Node>> nodes_;
  Table table_{{"", "replica, ns", "proxy, ns", "peer", "its ns", "times its speed", "goal"}};
};

}  // namespace qs::bench
