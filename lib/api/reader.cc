// The calls that any Reader can answer through its others.
#include "qs/reader.h"

#include <utility>

#include "lib/util/status.h"

namespace qs {

absl::StatusOr<std::optional<Index>> Reader::GetInto(std::string_view key, std::string& value,
                                                     const ReadOptions& options) {
  QS_ASSIGN_OR_RETURN(std::optional<Entry> entry, Get(key, options));
  if (!entry) return std::nullopt;
  value = std::move(entry->value);
  return entry->index;
}

absl::Status Reader::MultiGetInto(std::span<const std::string_view> keys, Entries& out,
                                  const ReadOptions& options) {
  QS_ASSIGN_OR_RETURN(out, MultiGet({keys.begin(), keys.end()}, options));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Match>> Reader::GetFirst(std::span<const std::string_view> keys,
                                                      std::string& value,
                                                      const ReadOptions& options) {
  QS_ASSIGN_OR_RETURN(Entries found, MultiGet({keys.begin(), keys.end()}, options));
  for (size_t i = 0; i < found.entries.size(); ++i) {
    if (!found.entries[i]) continue;
    value = std::move(found.entries[i]->value);
    return Match{i, found.entries[i]->index};
  }
  return std::nullopt;
}

}  // namespace qs
