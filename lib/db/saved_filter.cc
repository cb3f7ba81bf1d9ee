#include "lib/db/saved_filter.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "lib/util/coding.h"

namespace qs::internal {
namespace {

constexpr std::string_view kName = "filter";
constexpr size_t kPieceWords = size_t{1} << 16;

using Words = std::span<AtomicWords::Word>;

}  // namespace

// The first piece is a header, and the others are the filter's words.
absl::Status SavedFilter::Save(const Database& database) const {
  std::string header;
  PutVarint(header, index);
  PutFixed(header, database.lineage()->EpochAt(index));
  PutVarint(header, contents.keys);
  PutVarint(header, contents.filter->bits());
  Words rest = contents.filter->words();
  return database.directory().SaveHintInPieces(database.HintPath(kName), [&] {
    if (!header.empty()) return std::exchange(header, {});
    const Words words = rest.first(std::min(rest.size(), kPieceWords));
    rest = rest.subspan(words.size());
    std::string piece;
    for (const AtomicWords::Word& word : words) PutFixed(piece, word.load());
    return piece;
  });
}

std::optional<SavedFilter> SavedFilter::Load(const Database& database, ReadCache& cache) {
  SavedFilter saved;
  KeyFilter::Draft& filter = saved.contents.filter;
  Words rest;
  const auto read_header = [&](ByteReader reader) {
    saved.index = reader.Varint();
    const auto epoch = reader.Fixed<uint64_t>();
    saved.contents.keys = reader.Varint();
    const uint64_t bits = reader.Varint();
    if (!reader.finished() || saved.index > database.index() ||
        saved.index < database.watermarks().log_trimmed ||
        epoch != database.lineage()->EpochAt(saved.index)) {
      return false;
    }
    filter = cache.NewFilterOfBits(bits).value_or(nullptr);
    if (filter == nullptr || filter->bits() != bits) return false;
    rest = filter->words();
    return true;
  };
  const auto read_words = [&](ByteReader reader) {
    for (; !reader.empty() && !rest.empty(); rest = rest.subspan(1)) {
      rest.front().store(reader.Fixed<uint64_t>(), std::memory_order_relaxed);
    }
    return reader.finished();
  };
  const bool whole =
      database.directory().LoadHintInPieces(database.HintPath(kName), [&](std::string_view piece) {
        return filter == nullptr ? read_header(ByteReader(piece)) : read_words(ByteReader(piece));
      });
  return whole && filter != nullptr && rest.empty() ? std::optional(saved) : std::nullopt;
}

}  // namespace qs::internal
