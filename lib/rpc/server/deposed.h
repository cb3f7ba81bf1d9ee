// A deposed root's history is dead, so its server sends readers and followers elsewhere.
#pragma once

#include "lib/db/core.h"
#include "lib/util/status.h"

namespace qs::internal {

inline absl::Status CheckNotDeposed(const Core& core) {
  if (core.deposed_by() == 0 || core.role() != Role::kRoot) return absl::OkStatus();
  return absl::UnavailableError(Message(core.CheckLeads()));
}

}  // namespace qs::internal
