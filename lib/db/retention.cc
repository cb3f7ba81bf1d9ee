#include "lib/db/retention.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "lib/util/coding.h"
#include "lib/util/status.h"
#include "qs/store.h"

namespace qs::internal {
namespace {

std::string HintPath(const Directory& directory) { return directory.path() + "/retention.hint"; }

}  // namespace

std::optional<RetentionOptions> RetentionUnderDiskPressure(const RetentionOptions& retention,
                                                           const Database& database) {
  // The floor for both limits. With less, followers that are a moment behind would have to resync,
  // and proxies' fetches of recent versions would fail.
  constexpr uint64_t kMinBytes = uint64_t{16} << 20;
  const absl::StatusOr<Directory::Space> space = database.directory().space();
  if (!space.ok()) return std::nullopt;
  // Room for the write-ahead log, its flush and a compaction.
  const uint64_t reserve = std::min(space->capacity_bytes / 2, 4 * kMaxWriteAheadBytes);
  if (space->free_bytes >= reserve) return std::nullopt;

  const Engine& engine = database.engine();
  const uint64_t held = engine.TableBytes(Column::kHistory) + engine.TableBytes(Column::kLog);
  const uint64_t room = held - std::min(held, reserve - space->free_bytes);
  const uint64_t share = std::max(room / 2, kMinBytes);
  RetentionOptions tight = retention;
  tight.history_bytes = std::min(tight.history_bytes, share);
  tight.log_bytes = std::min(tight.log_bytes, share);
  tight.log_hold_bytes = std::min(tight.log_hold_bytes, share - tight.log_bytes);
  return tight;
}

absl::StatusOr<Index> HistoryStartLeaving(uint64_t bytes, const Database& database,
                                          const Core& core) {
  constexpr uint64_t kBuckets = 4096;
  const Index last = database.index();
  const Index start = std::min(database.history_start(), last);
  const uint64_t width = (last - start) / kBuckets + 1;
  // A histogram of the versions' bytes by the index that superseded them, newest first.
  std::vector<uint64_t> sizes(kBuckets);
  uint64_t total = 0;
  Engine::Iterator it = database.engine().NewIterator(Column::kHistory, nullptr, /*bulk=*/true);
  for (it.Seek(""); it.valid(); it.Next()) {
    if (core.closed()) return ClosedError();
    const Index superseded = std::min(TrailingIndex(it.key()), last);
    const uint64_t size = it.key().size() + it.value().size();
    total += size;
    if (superseded > start) sizes[(last - superseded) / width] += size;
  }
  QS_RETURN_IF_ERROR(it.status());

  // The histogram is of uncompressed sizes, so the target is scaled by the compression ratio.
  const auto on_disk = static_cast<double>(database.engine().TableBytes(Column::kHistory));
  const auto most = static_cast<uint64_t>(
      static_cast<double>(total) * std::min(static_cast<double>(bytes) / (on_disk + 1), 1.0));
  std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
  const uint64_t kept = std::ranges::upper_bound(sizes, most) - sizes.begin();
  return last - std::min(kept * width, last - start);
}

RetentionOptions RetentionOncePromoted(RetentionOptions retention) {
  for (const auto age : {&RetentionOptions::history, &RetentionOptions::log_age}) {
    if (retention.*age == RetentionOptions().*age) retention.*age = StoreOptions().retention.*age;
  }
  return retention;
}

void RememberRetention(const Directory& directory, const RetentionOptions& retention) {
  // The conversion saturates, so an infinite age survives.
  const auto micros = [](absl::Duration age) -> uint64_t { return absl::ToInt64Microseconds(age); };
  const std::string encoded =
      Varints({micros(retention.history), micros(retention.log_age), retention.log_bytes,
               retention.log_hold_bytes, retention.history_bytes});
  if (directory.LoadHint(HintPath(directory)) == encoded) return;
  if (!directory.SaveHint(HintPath(directory), encoded).ok())
    directory.RemoveHint(HintPath(directory));
}

std::optional<RetentionOptions> RecallRetention(const Directory& directory) {
  const std::string encoded = directory.LoadHint(HintPath(directory)).value_or("");
  ByteReader in(encoded);
  const auto age = [&] { return absl::Microseconds(static_cast<int64_t>(in.Varint())); };
  const RetentionOptions retention{age(), age(), in.Varint(), in.Varint(), in.Varint()};
  return in.finished() ? std::optional(retention) : std::nullopt;
}

}  // namespace qs::internal
