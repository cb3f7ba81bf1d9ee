#include "lib/db/table_loader.h"

#include <memory>
#include <utility>

#include "lib/util/coding.h"
#include "lib/util/compression.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr std::string_view kHintName = "hot";

// A page has one ticket and one iterator. The longer it takes, the more of its keys a commit makes
// it read again, and the longer it keeps files that a compaction has replaced.
constexpr size_t kPageKeys = 2048;
constexpr size_t kPageBytes = size_t{4} << 20;

}  // namespace

TableLoader::TableLoader(Core& core)
    : core_(core), column_(core.value_source() != nullptr ? Column::kValues : Column::kData) {}

absl::Status TableLoader::LoadPrefix(const std::string& prefix, Demand demand) {
  const std::string end = PrefixEnd(prefix);
  std::string next = prefix;
  full_ = false;
  do {
    QS_ASSIGN_OR_RETURN(next, LoadPage(next, end, demand));
  } while (!next.empty() && !full_);
  return absl::OkStatus();
}

absl::StatusOr<std::string> TableLoader::LoadPage(const std::string& first, const std::string& end,
                                                  Demand demand) {
  const HotTable::Ticket ticket = core_.cache().ticket();
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Readable());
  Engine::Iterator it = database->engine().NewIterator(column_, nullptr, /*bulk=*/true, end);
  std::vector<std::string> outdated;
  size_t keys = 0;
  size_t bytes = 0;
  for (it.Seek(first); it.valid() && keys < kPageKeys && bytes < kPageBytes && !full_; it.Next()) {
    QS_ASSIGN_OR_RETURN(const Record record, Record::Decode(it.value()));
    if (record.bytes) {
      QS_RETURN_IF_ERROR(Offer(it.key(), record.id, *record.bytes, ticket, demand, outdated));
    }
    ++keys;
    bytes += record.id.length;
  }
  QS_RETURN_IF_ERROR(it.status());
  QS_RETURN_IF_ERROR(LoadBetweenCommits(outdated, demand));
  return it.valid() ? std::string(it.key()) : std::string();
}

// The first piece is the memory that a key took on average. The others hold whole keys, each after
// its length.
absl::Status TableLoader::LoadHotKeys() {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> saved_in, core_.db().Readable());
  const auto load_piece = [&](ByteReader reader) -> absl::Status {
    std::vector<std::string> outdated;
    while (!reader.empty() && !full_) {
      const HotTable::Ticket ticket = core_.cache().ticket();
      QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Readable());
      QS_RETURN_IF_ERROR(LoadKey(*database, ticket, reader.Bytes(), Demand::kExpected, outdated));
      QS_RETURN_IF_ERROR(LoadBetweenCommits(std::exchange(outdated, {}), Demand::kExpected));
    }
    return absl::OkStatus();
  };
  // If all the values fit now, reading them in order is quicker and leaves the block cache alone.
  const auto is_needed = [&](ByteReader header) {
    return header.Varint() * saved_in->head().keys > core_.cache().table().limit_bytes() / 8 * 7;
  };
  absl::Status status;
  bool first = true;
  full_ = false;
  saved_in->directory().LoadHintInPieces(saved_in->HintPath(kHintName),
                                         [&](std::string_view piece) {
                                           if (std::exchange(first, false))
                                             return is_needed(ByteReader(piece));
                                           status = load_piece(ByteReader(piece));
                                           return status.ok() && !full_;
                                         });
  return status;
}

absl::Status TableLoader::LoadKey(const Database& database, HotTable::Ticket ticket,
                                  std::string_view key, Demand demand,
                                  std::vector<std::string>& outdated) {
  QS_ASSIGN_OR_RETURN(Lookup found, database.Read(column_, key));
  const StoredEntry* const entry = found.value();
  if (entry == nullptr) return absl::OkStatus();
  return Offer(key, ValueId::Of(*entry), entry->bytes, ticket, demand, outdated);
}

absl::Status TableLoader::LoadBetweenCommits(std::span<const std::string> keys, Demand demand) {
  if (keys.empty()) return absl::OkStatus();
  return core_.db().BetweenCommits([&](const Database& database) -> absl::Status {
    std::vector<std::string> none;
    for (const std::string& key : keys) {
      QS_RETURN_IF_ERROR(LoadKey(database, core_.cache().ticket(), key, demand, none));
    }
    return absl::OkStatus();
  });
}

absl::Status TableLoader::Offer(std::string_view key, const ValueId& id, std::string_view bytes,
                                HotTable::Ticket ticket, Demand demand,
                                std::vector<std::string>& outdated) {
  ReadCache& cache = core_.cache();
  const uint64_t hash = Hash(key);
  HotValue value = HotValue::Stored(id, bytes);
  std::string decoded;
  if (id.encoding != Encoding::kRaw && cache.table().CanHold(key.size() + id.length)) {
    QS_ASSIGN_OR_RETURN(decoded, Decompress(bytes, id.length));
    value = {id, decoded, {}};
  }
  const Offered offered = cache.Offer(key, hash, value, ticket, demand);
  if (offered == Offered::kOutdated) outdated.emplace_back(key);
  if (offered == Offered::kNoRoom && cache.table().overfull(hash)) full_ = true;
  return absl::OkStatus();
}

absl::Status SaveHotKeys(Core& core) {
  constexpr size_t kPieceBytes = size_t{64} << 10;
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core.db().Current());
  const HotTable& table = core.cache().table();
  std::string header;
  PutVarint(header, table.used_bytes() / (table.size() + 1));
  HotTable::KeyCursor cursor;
  return database->directory().SaveHintInPieces(database->HintPath(kHintName), [&] {
    if (!header.empty()) return std::exchange(header, {});
    std::string piece;
    while (piece.size() < kPieceBytes &&
           table.NextHotKeys(cursor, [&](std::string_view key) { PutBytes(piece, key); })) {
    }
    return piece;
  });
}

void RemoveHotKeys(Core& core) {
  const absl::StatusOr<std::shared_ptr<Database>> database = core.db().Current();
  if (database.ok()) (*database)->directory().RemoveHint((*database)->HintPath(kHintName));
}

}  // namespace qs::internal
