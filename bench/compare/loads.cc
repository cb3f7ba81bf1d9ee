// Bulk writes: import, catching up through the log, and bootstrap from a snapshot.
#include <filesystem>
#include <string>

#include "bench/compare/compare.h"
#include "bench/support/measure.h"
#include "qs/recovery.h"

namespace qs::bench {
namespace {

struct Seconds {
  double load = 0;
  double overwrite = 0;
};

// New values for a tenth of the keys.
double TimeOverwrites(Synthetic data, const std::function<void(const Batch&)>& write) {
  data.version = 1;
  return TimeBatches(data, write, data.keys / 10);
}

Seconds RawRocksDb(const std::filesystem::path& dir, const Synthetic& data) {
  RocksDb db(dir, kCacheBytes);
  const double load =
      TimeBatches(data, [&](const Batch& batch) { db.WriteWithRecords(batch, false); });
  db.Settle();
  return {load,
          TimeOverwrites(data, [&](const Batch& batch) { db.WriteWithRecords(batch, true); })};
}

}  // namespace

void CompareLoads(Subjects& subjects, Goals& goals) {
  const Synthetic& data = subjects.data();
  subjects.Discard();
  const std::filesystem::path raw_dir = subjects.dir() / "raw";
  const Seconds raw = RawRocksDb(raw_dir, data);
  std::filesystem::remove_all(raw_dir);
  const double plain = subjects.LoadRocksDb();

  // This replica is away during the load, and afterwards stands in for the root.
  Deployment& nodes = subjects.deployment();
  const std::filesystem::path away_dir = subjects.dir() / "away";
  const auto catch_up = [&] { return nodes.OpenReplica("away", {.node = WithCache()}); };
  Must(nodes.root().Write(Batch().Put("started", "")));
  catch_up();
  Seconds own = {.load = subjects.LoadRoot()};
  double following = 0;
  {
    const Stopwatch watch;
    const auto replica = catch_up();
    following = watch.seconds();
    Require(Must(replica->Stats()).snapshots_loaded == 0, "the replica did not follow the log");
  }
  Must(Promote(away_dir));
  {
    const auto root = Must(Store::Open(
        {.dir = away_dir, .retention = {.log_bytes = UINT64_MAX}, .node = WithCache()}));
    AwaitIdle();
    own.overwrite = TimeOverwrites(data, [&](const Batch& batch) { Must(root->Write(batch)); });
  }
  std::filesystem::remove_all(away_dir);
  const double replica = subjects.LoadReplica();
  const double proxy = subjects.LoadProxy();

  Table table({"", "seconds", "keys a second"});
  const auto add = [&](const char* what, double seconds, size_t keys) {
    table.Add({what, Figure(seconds), Figure(Ratio(keys, seconds))});
  };
  add("RocksDB, data alone", plain, data.keys);
  add("RocksDB, with a log", raw.load, data.keys);
  add("import", own.load, data.keys);
  add("a replica catching up", following, data.keys);
  add("RocksDB overwriting a tenth, with log and history", raw.overwrite, data.keys / 10);
  add("import overwriting a tenth", own.overwrite, data.keys / 10);
  add("bootstrap of a replica", replica, data.keys);
  add("bootstrap of a proxy", proxy, data.keys);
  table.Print();
  goals.AtLeast("rate over RocksDB's with the same records: import, overwriting, catching up", 0.7,
                {raw.load / own.load, raw.overwrite / own.overwrite, raw.load / following});
  goals.AtLeast("bootstrap of a replica: times faster than writing to RocksDB", 3,
                {plain / replica});
  goals.AtLeast("bootstrap of a proxy: times faster than a replica's", 1, {replica / proxy});
}

}  // namespace qs::bench
