// How far a client has read, so that a change of server never takes it back.
#pragma once

#include <grpcpp/support/string_ref.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "qs/types.h"

namespace qs::internal {

// Travels in both directions; see data.proto.
struct Reached {
  static constexpr const char* kKey = "qs-reached";

  uint64_t generation = 0;
  Index index = 0;
  uint64_t generation_id = 0;  // 0 if unknown.

  static std::optional<Reached> Find(
      const std::multimap<grpc::string_ref, grpc::string_ref>& metadata) {
    const auto it = metadata.find(kKey);
    if (it == metadata.end()) return std::nullopt;
    return Decode({it->second.data(), it->second.size()});
  }
  static std::optional<Reached> Decode(absl::string_view text) {
    std::vector<absl::string_view> numbers = absl::StrSplit(text, absl::MaxSplits(' ', 3));
    numbers.resize(3, "0");
    Reached reached;
    const bool valid = absl::SimpleAtoi(numbers[0], &reached.generation) &&
                       absl::SimpleAtoi(numbers[1], &reached.index) &&
                       absl::SimpleAtoi(numbers[2], &reached.generation_id);
    return valid ? std::optional(reached) : std::nullopt;
  }
  std::string Encode() const {
    // Only promotes can make two generations with one number, so the first needs no id.
    if (generation <= 1 || generation_id == 0) return absl::StrCat(generation, " ", index);
    return absl::StrCat(generation, " ", index, " ", generation_id);
  }

  bool Below(const Reached& other) const {
    return std::pair(generation, index) < std::pair(other.generation, other.index);
  }
  bool ClashesWith(const Reached& other) const {
    return generation == other.generation && generation_id != 0 && other.generation_id != 0 &&
           generation_id != other.generation_id;
  }
};

}  // namespace qs::internal
