// What deleted keys cost the scans around them, and how soon their disk is given back.
#include <memory>
#include <string>

#include "bench/scale/scale.h"
#include "bench/support/deployment.h"
#include "bench/support/measure.h"
#include "bench/support/process.h"
#include "bench/support/table.h"

namespace qs::bench {
namespace {

constexpr size_t kScanKeys = 10;

// The median time of a scan that starts at `begin`.
std::string ScanMicroseconds(Store& root, const std::string& begin) {
  Samples samples;
  for (int run = 0; run < 3; ++run) {
    samples.Time([&] {
      const std::unique_ptr<Scanner> scanner =
          Must(root.Scan({.begin = begin, .limit = kScanKeys}));
      for (size_t i = 0; i < kScanKeys; ++i)
        Require(Must(scanner->Next()).has_value(), "a key is missing");
    });
  }
  return Figure(samples.Summarize().p50 / 1000);
}

// Deletes all the keys but the first and the last few.
Table::Row DeleteMost(size_t deleted) {
  const ScratchDir dir;
  const Synthetic data = {.keys = deleted + 2 * kScanKeys, .value_bytes = 290};
  const auto root =
      Must(Store::Open({.dir = dir.path(),
                        .retention = {.history = absl::Seconds(1), .log_age = absl::Seconds(1)}}));
  Load(*root, data);
  Check(root->Compact());
  const uint64_t full_bytes = DirectoryBytes(dir.path());
  const std::string beside = data.Key(0);
  const std::string among = data.Key(kScanKeys);
  Table::Row row = {Figure(static_cast<double>(deleted)), ScanMicroseconds(*root, among)};

  Batch batch;
  for (size_t i = 0; i < deleted; ++i) batch.Delete(data.Key(kScanKeys + i));
  Must(root->Write(batch));
  const Stopwatch watch;
  row.push_back(ScanMicroseconds(*root, beside));
  row.push_back(ScanMicroseconds(*root, among));
  Require(Eventually(600, [&] { return DirectoryBytes(dir.path()) < full_bytes / 4; }),
          "the disk was not given back");
  row.push_back(Figure(watch.seconds()));
  AwaitIdle();
  row.push_back(ScanMicroseconds(*root, among));
  return row;
}

}  // namespace

void MeasureDeletes() {
  Table table({"keys deleted", "a scan of 10 keys before, µs", "beside the deleted keys",
               "across them", "seconds until 3/4 of the disk is back", "across them then, µs"});
  for (const size_t deleted : {100'000, 1'000'000}) table.Add(DeleteMost(deleted));
  table.Print();
}

}  // namespace qs::bench
