// Small steps that several commands share.
#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "cli/commands.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {

inline absl::Status PrintIndex(const absl::StatusOr<Index>& index) {
  QS_RETURN_IF_ERROR(index.status());
  return Print(fmt::format("{}\n", *index));
}

inline Exit NoteAbsent(std::string_view key) {
  Note(fmt::format("qs: the key {} is absent", Quote(key)));
  return Exit::kAbsentOrDifferent;
}

inline absl::Status ForEach(Scanner& scanner,
                            const std::function<absl::Status(const Item&)>& visit) {
  while (true) {
    QS_RETURN_IF_ERROR(CheckInterrupt());
    QS_ASSIGN_OR_RETURN(const std::optional<Item> item, scanner.Next());
    if (!item) return absl::OkStatus();
    QS_RETURN_IF_ERROR(visit(*item));
  }
}

}  // namespace qs::program
