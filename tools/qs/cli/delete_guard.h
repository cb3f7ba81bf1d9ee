// The guard against deleting much by mistake: a file that was cut short looks like a wish to delete
// the rest, and an unset shell variable like the prefix of every key.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {

class DeleteGuard {
 public:
  // A count or a percentage. Empty gives the default.
  static absl::StatusOr<DeleteGuard> Parse(std::string_view text) {
    DeleteGuard guard;
    if (text.ends_with('%')) {
      QS_ASSIGN_OR_RETURN(guard.share_, ParseShare(text));
    } else if (!text.empty()) {
      QS_ASSIGN_OR_RETURN(guard.count_, ParseCount(text));
    }
    return guard;
  }

  // `place` says where the `held` keys are, as in "in the database".
  absl::Status Check(uint64_t deleted, uint64_t held, std::string_view place) const {
    if (allows_all() || deleted <= Limit(held)) return absl::OkStatus();
    return Invalid(
        "this would delete {0} of the {1} {2}, and the limit is {3}; if that is meant, add "
        "--max-delete {0}",
        deleted, Counted(held, "key"), place, Limit(held));
  }

  bool allows_all() const { return share_.value_or(0) >= 1; }

 private:
  uint64_t Limit(uint64_t held) const {
    if (share_) return static_cast<uint64_t>(*share_ * static_cast<double>(held));
    return count_.value_or(std::max(held / 10, std::min<uint64_t>(10, held / 2)));
  }

  std::optional<uint64_t> count_;
  std::optional<double> share_;
};

}  // namespace qs::program
