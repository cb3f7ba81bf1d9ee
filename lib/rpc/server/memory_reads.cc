#include "lib/rpc/server/memory_reads.h"

#include <memory>
#include <utility>

#include "lib/db/read_path.h"
#include "lib/util/hash.h"
#include "lib/util/read_limiter.h"

namespace qs::internal {
namespace {

constexpr size_t kMostKeys = 256;
// A ReadLimiter would let an answer of this size through without counting it.
constexpr size_t kMostBytes = ReadLimiter::kFreeBytes / 2;

// The key's current value, unless it is large. A large one is not even copied, since that would
// hold up the event loop.
std::optional<StoredEntry> FindSmall(Core& core, std::string_view key, uint64_t hash) {
  std::optional<StoredEntry> entry;
  const auto copy = [&](const hot::ItemHeader& header, const char* from, size_t size) {
    entry.reset();
    if (header.length > kMostBytes) return;
    entry = {std::string(ViewRacily(from, size)), header.index,
             header.compressed != 0 ? Encoding::kZstd : Encoding::kRaw,
             static_cast<uint32_t>(header.length), header.checksum};
  };
  if (core.cache().values().Lookup::Find(key, hash, Form::kStored, copy) != hot::Held::kYes) {
    entry.reset();
  }
  return entry;
}

}  // namespace

std::optional<StoredResult> ReadFromMemory(Core& core, std::string_view key,
                                           const ReadOptions& options) {
  if (!CheckAge(core, options).ok()) return std::nullopt;
  const uint64_t hash = Hash(key);
  if (IsFilteredOut(core, hash)) return StoredResult(std::nullopt);
  std::optional<StoredEntry> entry = FindSmall(core, key, hash);
  if (!entry) return std::nullopt;
  core.counters().Increment(Counter::kHotHits);
  NoteFound(core, key, hash, options);
  return StoredResult(std::move(entry));
}

std::optional<StoredItems> ReadFromMemory(Core& core, std::span<const std::string* const> keys,
                                          Wanted wanted, const ReadOptions& options) {
  if (keys.size() > kMostKeys || !CheckAge(core, options).ok()) return std::nullopt;
  const absl::StatusOr<ReadPoint> point = CurrentPoint(core);
  if (!point.ok()) return std::nullopt;
  StoredItems answer{{}, point->index};
  answer.items.reserve(keys.size());
  size_t answer_bytes = 0;
  for (const std::string* key : keys) {
    if ((answer_bytes += key->size()) > kMostBytes) return std::nullopt;
    StoredItem& item = answer.items.emplace_back(StoredItem{*key, std::nullopt});
    const uint64_t hash = Hash(*key);
    if (core.cache().filter().Excludes(hash, point->index)) continue;
    // A value that is current, and was written no later than the point, was current there too.
    item.entry = FindSmall(core, *key, hash);
    if (!item.entry || item.entry->index > point->index ||
        (answer_bytes += item.entry->length) > kMostBytes) {
      return std::nullopt;
    }
    if (wanted == Wanted::kUpToFirstFound) break;
  }
  if (!core.cache().StillIs(point->era)) return std::nullopt;
  for (const StoredItem& item : answer.items) {
    core.counters().Increment(item.entry ? Counter::kHotHits : Counter::kAbsentByFilter);
    if (item.entry) NoteFound(core, item.key, Hash(item.key), options);
  }
  return answer;
}

std::optional<v1::FetchReply> FetchFromMemory(Core& core, const v1::FetchRequest& request) {
  // A proxy keeps count of what it relays, and a traced fetch is logged.
  if (core.role() == Role::kProxy || !request.traceparent().empty() ||
      static_cast<size_t>(request.versions_size()) > kMostKeys) {
    return std::nullopt;
  }
  const uint64_t era = core.cache().era();
  const absl::StatusOr<std::shared_ptr<Database>> database = core.db().Readable();
  if (!database.ok()) return std::nullopt;
  const std::shared_ptr<const Lineage> lineage = (*database)->lineage();
  if (request.database() != lineage->database) return std::nullopt;
  v1::FetchReply reply;
  reply.set_index((*database)->index());
  size_t answer_bytes = 0;
  for (const v1::FetchRequest::Version& version : request.versions()) {
    const std::string& key = version.key();
    if ((answer_bytes += version.length()) > kMostBytes || version.index() > reply.index() ||
        version.epoch() != lineage->EpochAt(version.index())) {
      return std::nullopt;
    }
    std::optional<StoredEntry> entry = FindSmall(core, key, Hash(key));
    if (!entry || entry->index != version.index() || entry->length != version.length() ||
        entry->checksum != version.checksum()) {
      return std::nullopt;
    }
    reply.add_values()->set_data(std::move(entry->bytes));
  }
  if (!core.cache().StillIs(era)) return std::nullopt;
  return reply;
}

}  // namespace qs::internal
