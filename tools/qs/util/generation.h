// A generation as users see it and pass it back.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "qs/stats.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {

// Two restores of one source get the same number, but not the same id.
struct Generation {
  uint64_t number = 0;
  uint64_t id = 0;  // 0 matches any.

  static Generation Of(const Position& position) {
    return {position.generation, position.generation_id};
  }

  // Takes NUMBER or NUMBER-ID.
  static absl::StatusOr<Generation> Parse(std::string_view text) {
    const size_t dash = text.find('-', 1);
    Generation generation;
    QS_ASSIGN_OR_RETURN(generation.number, ParseCount(text.substr(0, dash)));
    if (dash == std::string_view::npos) return generation;
    QS_ASSIGN_OR_RETURN(generation.id, ParseCount(text.substr(dash + 1)));
    return generation;
  }

  std::string ToString() const { return fmt::format("{}-{}", number, id); }

  bool Matches(const Position& position) const {
    return number == position.generation && (id == 0 || id == position.generation_id);
  }
};

}  // namespace qs::program
