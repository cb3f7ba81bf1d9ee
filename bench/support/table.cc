#include "bench/support/table.h"

#include <cmath>
#include <cstdio>

#include "absl/strings/str_join.h"
#include "fmt/core.h"

namespace qs::bench {

void Table::Print() const {
  std::string rule = "|---|";
  for (size_t i = 1; i < rows_.front().size(); ++i) rule += "--:|";
  for (const Row& row : rows_) {
    fmt::print("| {} |\n", absl::StrJoin(row, " | "));
    if (&row == &rows_.front()) fmt::print("{}\n", rule);
  }
  fmt::print("\n");
  std::fflush(stdout);
}

std::string Figure(double value) {
  if (value < 10) return fmt::format("{:.2f}", value);
  if (value < 100) return fmt::format("{:.1f}", value);
  std::string digits = std::to_string(std::llround(value));
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return digits;
}

}  // namespace qs::bench
