// A Redis client takes a SCAN cursor for an integer, so the server remembers the key behind it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "qs/node.h"

namespace qs::program {

// Each scan keeps its last two cursors, so that a call can be repeated and one long scan does not
// push out the others. Beyond kMostCursors the oldest goes. Thread-safe.
class ScanCursors {
 public:
  static constexpr size_t kMostCursors = 16384;

  ScanCursors();

  // The key to go on from, which for 0 is empty.
  absl::StatusOr<std::string> Find(const Node& node, uint64_t cursor);
  // Returns the cursor that follows `previous`.
  uint64_t Add(const Node& node, uint64_t previous, std::string key);

 private:
  struct Place {
    const Node* node;
    uint64_t previous;
    std::string key;
  };

  std::mutex mu_;
  std::map<uint64_t, Place> places_;
  uint64_t last_;
};

}  // namespace qs::program
