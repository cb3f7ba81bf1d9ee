#include "resp/scan_cursors.h"

#include <random>
#include <utility>

#include "util/status.h"

namespace qs::program {

// The start is random, so that another process's cursor is not taken for one of these. JavaScript
// clients need them all to be below 2^53.
ScanCursors::ScanCursors() {
  std::random_device random;
  last_ = std::uniform_int_distribution<uint64_t>(uint64_t{1} << 40, uint64_t{1} << 52)(random);
}

absl::StatusOr<std::string> ScanCursors::Find(const Node& node, uint64_t cursor) {
  if (cursor == 0) return std::string();
  const std::lock_guard lock(mu_);
  const auto found = places_.find(cursor);
  if (found != places_.end() && found->second.node == &node) return found->second.key;
  return Invalid(
      "the cursor has expired, or is of another server or database; start the scan again at 0");
}

uint64_t ScanCursors::Add(const Node& node, uint64_t previous, std::string key) {
  const std::lock_guard lock(mu_);
  if (const auto found = places_.find(previous); found != places_.end()) {
    places_.erase(found->second.previous);
  }
  places_.emplace(++last_, Place{&node, previous, std::move(key)});
  if (places_.size() > kMostCursors) places_.erase(places_.begin());
  return last_;
}

}  // namespace qs::program
