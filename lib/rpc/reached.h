// How far a client has read, so that a change of server never takes it back.
#pragma once

#include <grpcpp/support/string_ref.h>

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "qs/types.h"

namespace qs::internal {

// Travels as metadata, in both directions; see data.proto.
struct Reached {
  static constexpr const char* kKey = "qs-reached";

  uint64_t generation = 0;
  Index index = 0;

  static std::optional<Reached> Find(
      const std::multimap<grpc::string_ref, grpc::string_ref>& metadata) {
    const auto it = metadata.find(kKey);
    if (it == metadata.end()) return std::nullopt;
    const std::pair<absl::string_view, absl::string_view> numbers =
        absl::StrSplit(absl::string_view(it->second.data(), it->second.size()), ' ');
    Reached reached;
    const bool valid = absl::SimpleAtoi(numbers.first, &reached.generation) &&
                       absl::SimpleAtoi(numbers.second, &reached.index);
    return valid ? std::optional(reached) : std::nullopt;
  }
  std::string Encode() const { return absl::StrCat(generation, " ", index); }

  auto operator<=>(const Reached&) const = default;
};

}  // namespace qs::internal
