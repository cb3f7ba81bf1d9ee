// The working-set command.
#include "qs/working_set.h"

#include <algorithm>
#include <array>
#include <functional>
#include <future>
#include <span>
#include <vector>

#include "absl/strings/str_join.h"
#include "cli/commands.h"
#include "formats/json.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr std::array<uint64_t, 9> kPercentages = {1, 2, 5, 10, 20, 30, 50, 75, 100};

// A hash stands for each key, so memory does not depend on the keys' length.
absl::StatusOr<std::vector<uint64_t>> ReadAccesses(const std::string& path) {
  QS_ASSIGN_OR_RETURN(const auto input, Input::Open(path));
  Progress progress("reading", input->size_bytes());
  std::vector<uint64_t> accesses;
  while (true) {
    QS_ASSIGN_OR_RETURN(const std::string_view line, input->ReadLine(size_t{64} << 10));
    if (line.empty()) break;
    const std::string_view key = Trim(line);
    if (key.empty()) continue;
    accesses.push_back(std::hash<std::string_view>()(key));
    progress.Advance(input->bytes_read());
  }
  if (accesses.empty()) return Invalid("{} is empty; expected one key a line", input->name());
  return accesses;
}

uint64_t CountDistinct(std::vector<uint64_t> keys) {
  std::sort(keys.begin(), keys.end());
  return std::unique(keys.begin(), keys.end()) - keys.begin();
}

}  // namespace

Outcome RunWorkingSet(const WorkingSetArgs& args) {
  QS_ASSIGN_OR_RETURN(const std::vector<uint64_t> accesses, ReadAccesses(args.file));
  const uint64_t distinct = CountDistinct(accesses);
  if (!args.json) {
    QS_RETURN_IF_ERROR(
        Print(fmt::format("{} of {}\n\n{:>6} {:>10} {:>10}\n", Counted(accesses.size(), "read"),
                          Counted(distinct, "key"), "cache", "keys", "hit ratio")));
  }
  std::vector<std::future<double>> replays;
  replays.reserve(kPercentages.size());
  for (const uint64_t percentage : kPercentages) {
    replays.push_back(std::async(std::launch::async, SimulateHitRatio, std::span(accesses),
                                 distinct * percentage / 100));
  }
  std::vector<std::string> points;
  for (size_t i = 0; i < kPercentages.size(); ++i) {
    const uint64_t percentage = kPercentages[i];
    const uint64_t capacity = distinct * percentage / 100;
    const double ratio = replays[i].get();
    if (args.json) {
      const double share = static_cast<double>(percentage) / 100;
      points.push_back(JsonObject().Real("share", share).Real("hit_ratio", ratio).ToString());
    } else {
      QS_RETURN_IF_ERROR(Print(fmt::format("{:>5}% {:>10} {:>9.1f}%  |{}|\n", percentage, capacity,
                                           ratio * 100, Bar(ratio, 45, ' '))));
    }
  }
  if (args.json) QS_RETURN_IF_ERROR(Print(fmt::format("[{}]\n", absl::StrJoin(points, ","))));
  return Exit::kSuccess;
}

}  // namespace qs::program
