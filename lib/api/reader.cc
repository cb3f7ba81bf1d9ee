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

absl::StatusOr<std::optional<absl::Time>> Reader::GetExpiry(std::string_view key,
                                                            const ReadOptions& options) {
  if (key.empty()) return std::nullopt;
  QS_ASSIGN_OR_RETURN(const std::unique_ptr<Scanner> scanner, Scan({.begin = std::string(key),
                                                                    .end = std::string(key) + '\0',
                                                                    .limit = 1,
                                                                    .keys_only = true,
                                                                    .read = options}));
  QS_ASSIGN_OR_RETURN(const std::optional<Item> item, scanner->Next());
  if (!item) return std::nullopt;
  return scanner->expires();
}

absl::StatusOr<Index> Reader::IndexAt(absl::Time time) {
  QS_ASSIGN_OR_RETURN(const WriteList list, ListWrites({.until = time, .limit = 1, .max_keys = 0}));
  if (!list.writes.empty()) return list.writes.front().index;
  if (list.first_index <= 1) return 0;
  if (list.starts_after <= time) return list.first_index - 1;
  return absl::OutOfRangeError(
      fmt::format("the log no longer reaches back to {}; it starts at index {}",
                  absl::FormatTime(time, absl::UTCTimeZone()), list.first_index));
}

}  // namespace qs
