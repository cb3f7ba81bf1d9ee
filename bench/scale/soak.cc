#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "bench/scale/scale.h"
#include "bench/support/deployment.h"
#include "bench/support/measure.h"
#include "bench/support/served.h"
#include "bench/support/table.h"
#include "fmt/core.h"

namespace qs::bench {
namespace {

constexpr size_t kLiveKeys = 200'000;
constexpr int kStepsPerSecond = 10;
constexpr size_t kPeriods = 4;

// A fixed number of live keys, of which the oldest keep making way for new ones.
class Churn {
 public:
  Batch Fill() {
    Batch batch;
    while (next_ < kLiveKeys && batch.size_bytes() < (1 << 20)) Put(batch, next_++);
    return batch;
  }

  // 20 deletes, 20 new keys and 160 overwrites.
  Batch Step() {
    Batch batch;
    for (int i = 0; i < 20; ++i) {
      batch.Delete(At(next_ - kLiveKeys).key);
      Put(batch, next_++);
    }
    for (int i = 0; i < 160; ++i) Put(batch, next_ - 1 - random_() % kLiveKeys);
    return batch;
  }

  // Reads 100 keys, the newer the likelier, and some that have been deleted.
  void CheckReads(Reader& reader) {
    std::vector<std::string> keys;
    std::vector<std::optional<std::string>> values;
    for (int i = 0; i < 100; ++i) {
      const auto age = static_cast<size_t>(std::exponential_distribution(3.0 / kLiveKeys)(random_));
      Record record = At(next_ - 1 - std::min(age, next_ - 1));
      keys.push_back(std::move(record.key));
      values.emplace_back();
      if (std::min(age, next_ - 1) < kLiveKeys) values.back() = std::move(record.value);
    }
    const Entries found = Must(reader.MultiGet(keys, {.timeout = absl::Seconds(30)}));
    for (size_t i = 0; i < keys.size(); ++i) {
      const std::optional<Entry>& entry = found.entries[i];
      Require(entry ? entry->value == values[i] : !values[i], "a wrong answer for " + keys[i]);
    }
  }

 private:
  Record At(size_t serial) const {
    constexpr size_t kNames = size_t{1} << 40;
    constexpr size_t kStride = 0x9e3779b97f;  // Odd, so that no name comes twice.
    return Synthetic{.keys = kNames, .value_bytes = 500, .version = versions_[serial % kLiveKeys]}
        .At(serial * kStride % kNames);
  }

  void Put(Batch& batch, size_t serial) {
    ++versions_[serial % kLiveKeys];
    const Record record = At(serial);
    batch.Put(record.key, record.value);
  }

  std::mt19937_64 random_{0};
  std::vector<uint64_t> versions_ = std::vector<uint64_t>(kLiveKeys);
  size_t next_ = 0;
};

// The most that was seen in each period.
struct Peaks {
  std::array<uint64_t, kPeriods> resident_mib{};
  std::array<uint64_t, kPeriods> disk_mib{};
  std::array<uint64_t, kPeriods> open_files{};
};

}  // namespace

void Soak(double minutes) {
  const ScratchDir dir;
  std::optional<Served> nodes[std::size(kRoles)];
  for (size_t i = 0; i < std::size(kRoles); ++i) {
    std::vector<std::string> flags = {"--memory", "128MiB"};
    if (i > 0) flags.insert(flags.end(), {"--upstream", nodes[i - 1]->address()});
    if (kRoles[i] == Role::kProxy) {
      flags.insert(flags.end(), {"--cache-soft-limit", "16MiB", "--cache-window", "5s"});
    } else {
      flags.insert(flags.end(), {"--history-retention", "30s", "--log-retention", "30s"});
    }
    nodes[i].emplace(dir.path(), kRoles[i], flags);
  }
  Client& root = nodes[0]->client();
  Churn churn;
  for (Batch batch; !(batch = churn.Fill()).operations().empty();) Must(root.Write(batch));

  Peaks peaks[std::size(kRoles)];
  const Stopwatch watch;
  Pace pace(kStepsPerSecond);
  size_t steps = 0;
  for (size_t period = 0; period < kPeriods; pace.Wait()) {
    const Index index = Must(root.Write(churn.Step()));
    for (std::optional<Served>& node : nodes) {
      Check(node->client().WaitFor(index, absl::Minutes(1)));
      churn.CheckReads(node->client());
    }
    for (size_t i = 0; steps % kStepsPerSecond == 0 && i < std::size(kRoles); ++i) {
      const auto note = [&](auto& peak, uint64_t value) {
        peak[period] = std::max(peak[period], value);
      };
      const Usage usage = nodes[i]->usage();
      note(peaks[i].resident_mib, usage.resident_bytes >> 20);
      note(peaks[i].disk_mib, DirectoryBytes(dir.path() / RoleName(kRoles[i])) >> 20);
      note(peaks[i].open_files, usage.open_files);
    }
    ++steps;
    period = static_cast<size_t>(kPeriods * watch.seconds() / 60 / minutes);
  }

  Table table({"peak in each quarter", "resident, MiB", "disk, MiB", "open files"});
  for (size_t i = 0; i < std::size(kRoles); ++i) {
    const auto list = [](const auto& values) { return absl::StrJoin(values, ", "); };
    table.Add({std::string(RoleName(kRoles[i])), list(peaks[i].resident_mib),
               list(peaks[i].disk_mib), list(peaks[i].open_files)});
  }
  table.Print();
  const NodeStats proxy = Must(nodes[2]->client().Stats());
  Require(proxy.evictions > 0, "the proxy never evicted");
  fmt::print("{} batches, each checked on every node; the proxy evicted {} values in {} passes\n",
             steps, proxy.evictions, proxy.eviction_passes);
}

}  // namespace qs::bench
