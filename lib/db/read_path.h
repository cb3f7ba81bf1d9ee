// Point reads: key filter, hot table, disk and, on a proxy, fetch. `hash` is always Hash(key).
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/db/core.h"
#include "lib/db/read_errors.h"
#include "lib/db/shared_view.h"
#include "lib/db/stored.h"
#include "lib/util/read_meter.h"

namespace qs::internal {

// Whatever it decodes for must keep the core alive.
inline Decoder DecoderFor(Core& core) {
  return Decoder([&core] { core.counters().Increment(Counter::kDecodes); },
                 [&core](const absl::Status& error) { CountReadError(core, error).IgnoreError(); });
}

// Unavailable if `age` is above the max_age of the read.
absl::Status CheckMaxAge(const Core& core, const ReadOptions& options, absl::Duration age);
// A max_age that sets even the node's default aside.
inline constexpr absl::Duration kAgeJudgedByCaller = absl::Seconds(INT64_MAX);
inline absl::Duration MaxAgeOf(const Core& core, const ReadOptions& options) {
  return options.max_age != absl::InfiniteDuration() ? options.max_age : core.options().max_age;
}
// True only if CheckAge would succeed.
inline bool IsSurelyFresh(const Core& core, const ReadOptions& options) {
  return !core.LimitsAge(options) || core.freshness().IsSurelyWithin(MaxAgeOf(core, options));
}
// CheckMaxAge for the node's present age, and with the node's max_age if the read has none.
inline absl::Status CheckAge(const Core& core, const ReadOptions& options) {
  if (IsSurelyFresh(core, options) || options.max_age == kAgeJudgedByCaller)
    return absl::OkStatus();
  return CheckMaxAge(core, {.max_age = MaxAgeOf(core, options)}, core.freshness().age());
}

inline StoredEntry ToStoredEntry(std::string bytes, const ValueId& id) {
  return {std::move(bytes), id.index, id.encoding, id.length, id.checksum};
}

// The steps of a read from memory.

// Decodes a value of which the table has only the frame and, if `fill`, has it keep the result.
bool DecodeFromTable(Core& core, std::string_view key, uint64_t hash, bool fill, std::string& value,
                     ValueId& id);

// Waits until the thread's ReadMeter has room for a copy of the key's value.
void AwaitRoomForCopy(Core& core, std::string_view key, uint64_t hash, Form form);

// The key's current value in that form. After a miss, `bytes` and `id` may hold anything.
inline bool FindInTable(Core& core, std::string_view key, uint64_t hash, Form form, bool fill,
                        std::string& bytes, ValueId& id) {
  // A server's reads that waited only after copying would each hold a copy meanwhile.
  if (ReadMeter::Current() != nullptr) [[unlikely]] {
    AwaitRoomForCopy(core, key, hash, form);
  }
  const HotReader::Held held = core.cache().values().Find(key, hash, form, bytes, id);
  if (held != HotReader::Held::kYes) [[unlikely]] {
    if (held == HotReader::Held::kNo || form == Form::kStored ||
        !DecodeFromTable(core, key, hash, fill, bytes, id)) {
      return false;
    }
  }
  // A server limits the memory of its replies. Small values are not worth the cost of counting.
  if (id.length > 1024) ReadMeter::ChargeAnswer(id.length);
  return true;
}

// The same at `point`. A value that is current, and was written no later than `point`, was current
// there too. Afterwards the caller must check with ReadCache::StillIs(point.era) that no resync has
// replaced the data meanwhile.
inline bool FindInTableAt(Core& core, const ReadPoint& point, std::string_view key, uint64_t hash,
                          Form form, bool fill, std::string& bytes, ValueId& id) {
  return FindInTable(core, key, hash, form, fill, bytes, id) && id.index <= point.index;
}

enum class Recalled : uint8_t { kAbsent, kFound, kUnknown };

// What the key filter and the hot table know of a key at `point`, which the node must have reached.
// Unless the result is kUnknown, the read is counted in the node's statistics.
Recalled Recall(Core& core, const ReadPoint& point, std::string_view key, uint64_t hash, Form form,
                bool fill, std::string& bytes, ValueId& id);

// These tell a proxy's eviction, and the host, that a read has found the key.
inline void NoteUse(Core& core, uint64_t hash, const ReadOptions& options) {
  if (core.value_source() != nullptr && options.fill_cache) core.value_source()->NoteRead(hash);
}
inline void NoteAccess(Core& core, std::string_view key, uint64_t hash) {
  const NodeOptions& node = core.options();
  if (node.on_access && static_cast<double>(hash >> 32) < node.access_sample * 0x1p32) {
    node.on_access(key);
  }
}
inline void NoteFound(Core& core, std::string_view key, uint64_t hash, const ReadOptions& options) {
  NoteUse(core, hash, options);
  NoteAccess(core, key, hash);
}

// The two steps of a read of the present, each of which counts and notes its answer.
inline bool IsFilteredOut(Core& core, uint64_t hash) {
  if (!core.cache().Excludes(hash)) return false;
  core.counters().Increment(Counter::kAbsentByFilter);
  return true;
}
inline bool FindHot(Core& core, std::string_view key, uint64_t hash, const ReadOptions& options,
                    Form form, std::string& bytes, ValueId& id) {
  if (core.value_source() != nullptr) core.value_source()->Prefetch(hash);
  if (!FindInTable(core, key, hash, form, options.fill_cache, bytes, id)) return false;
  core.counters().Increment(Counter::kHotHits);
  NoteFound(core, key, hash, options);
  return true;
}

// The steps of a read from disk. In their results, `bytes` is in the form that was asked for.

// A fetch, if one is needed, is counted when it ends.
absl::StatusOr<Lookup> FindOnDisk(Core& core, const Database& database, const View* view,
                                  std::string_view key, uint64_t hash, const ReadOptions& options);
// Brings a value from disk into `form` and, if `fill`, offers it to the table.
absl::Status Deliver(Core& core, std::string_view key, uint64_t hash, Form form, bool fill,
                     HotTable::Ticket ticket, StoredEntry& entry);
// At `view`, or in the present if that is null.
StoredResult ReadCold(Core& core, SharedView* view, std::string_view key, uint64_t hash,
                      const ReadOptions& options, Form form);
// This and the next are for the public calls, so they count their errors.
Result ReadColdDecoded(Core& core, SharedView* view, std::string_view key, uint64_t hash,
                       const ReadOptions& options);
// Calls `done` once, on a callback thread, or at once if the node cannot serve.
void ReadColdAsync(Core& core, std::string_view key, uint64_t hash, const ReadOptions& options,
                   std::function<void(Result)> done);

// Whole reads. Those of several keys are in multi_read.cc.

// The result's `bytes` are in `form`.
StoredResult Read(Core& core, std::string_view key, const ReadOptions& options,
                  Form form = Form::kStored);

// These read at `view`, and then leave the age unchecked, or in the present if it is null. The
// items' keys are the ones asked for.
absl::StatusOr<StoredItems> ReadMany(Core& core, const std::vector<std::string>& keys,
                                     const ReadOptions& options, SharedView* view = nullptr);
absl::StatusOr<Entries> ReadManyDecoded(Core& core, const std::vector<std::string>& keys,
                                        const ReadOptions& options, SharedView* view = nullptr);
absl::Status ReadManyInto(Core& core, std::span<const std::string_view> keys,
                          const ReadOptions& options, Entries& out);

struct StoredFirst {
  std::optional<size_t> position;  // None if every key is absent.
  StoredEntry entry;
  Index index = 0;  // At which all the keys were judged.
};
absl::StatusOr<StoredFirst> ReadFirst(Core& core, const std::vector<std::string>& keys,
                                      const ReadOptions& options);
absl::StatusOr<std::optional<Match>> ReadFirstInto(Core& core,
                                                   std::span<const std::string_view> keys,
                                                   const ReadOptions& options, std::string& value);

}  // namespace qs::internal
