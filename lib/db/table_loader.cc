#include "lib/db/table_loader.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "lib/util/coding.h"
#include "lib/util/compression.h"
#include "lib/util/hash.h"
#include "lib/util/side_by_side.h"
#include "lib/util/status.h"
#include "lib/util/test_point.h"

namespace qs::internal {
namespace {

constexpr std::string_view kHintName = "hot";

// A page has one ticket and one iterator. The longer it takes, the more of its keys a commit makes
// it read again, and the longer it keeps files that a compaction has replaced.
constexpr size_t kPageKeys = 8192;
constexpr size_t kPageBytes = size_t{4} << 20;

}  // namespace

TableLoader::TableLoader(Core& core)
    : core_(core), column_(core.value_source() != nullptr ? Column::kValues : Column::kData) {}

// Values as they were read, each after its key.
struct TableLoader::Page {
  struct Item {
    uint64_t hash;
    ValueId id;
    size_t offset;
    size_t key_bytes;
    size_t value_bytes;
  };

  HotTable::Ticket ticket = {};
  std::string bytes;
  std::vector<Item> items;
};

// Two threads share the work. One page is read while the last goes into the table, in parts that
// need different shards, since most of that time is the kernel's, clearing memory under a shard's
// lock.
absl::Status TableLoader::LoadPrefix(const std::string& prefix, Demand demand) {
  const size_t parts = std::min<size_t>(core_.cache().table().shards(), 8);
  const std::string end = PrefixEnd(prefix);
  full_ = false;
  Page page;
  Page following;
  absl::StatusOr<std::string> next = ReadPage(prefix, end, page);
  for (bool last = false; next.ok() && !last && !full_; std::swap(page, following)) {
    QS_TEST_POINT("the loader has read a page");
    last = next->empty();
    std::vector<absl::Status> offered(parts);
    RunSideBySide(core_.runtime(), 1 + parts, [&](size_t task) {
      if (task > 0) {
        offered[task - 1] = OfferPart(page, task - 1, parts, demand);
      } else if (!last) {
        next = ReadPage(*next, end, following);
      }
    });
    for (const absl::Status& status : offered) QS_RETURN_IF_ERROR(status);
  }
  return next.status();
}

absl::StatusOr<std::string> TableLoader::ReadPage(const std::string& first, const std::string& end,
                                                  Page& page) {
  page.ticket = core_.cache().ticket();
  page.bytes.clear();
  page.items.clear();
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Readable());
  Engine::Iterator it = database->engine().NewIterator(column_, nullptr, /*bulk=*/true, end);
  size_t keys = 0;
  size_t bytes = 0;
  std::string_view key;
  std::string_view encoded;
  for (it.Seek(first); it.Read(key, encoded); it.Next()) {
    if (keys++ == kPageKeys || bytes >= kPageBytes) return std::string(key);
    QS_ASSIGN_OR_RETURN(const Record record, Record::Decode(encoded));
    bytes += record.id.length;
    if (!record.bytes) continue;
    page.items.push_back(
        {Hash(key), record.id, page.bytes.size(), key.size(), record.bytes->size()});
    page.bytes.append(key).append(*record.bytes);
  }
  QS_RETURN_IF_ERROR(it.status());
  return std::string();
}

absl::Status TableLoader::OfferPart(const Page& page, size_t part, size_t parts, Demand demand) {
  constexpr size_t kLookAhead = 8;
  std::vector<const Page::Item*> items;
  for (const Page::Item& item : page.items) {
    if ((item.hash & (parts - 1)) == part) items.push_back(&item);
  }
  std::vector<std::string> outdated;
  for (size_t i = 0; i < items.size() && !full_; ++i) {
    if (i + kLookAhead < items.size()) {
      core_.cache().values().PrefetchBucket(items[i + kLookAhead]->hash);
      PrefetchLine(page.bytes.data() + items[i + kLookAhead]->offset);
    }
    const Page::Item& item = *items[i];
    const char* const key = page.bytes.data() + item.offset;
    QS_RETURN_IF_ERROR(Offer({key, item.key_bytes}, item.hash, item.id,
                             {key + item.key_bytes, item.value_bytes}, page.ticket, demand,
                             outdated));
  }
  return LoadBetweenCommits(outdated, demand);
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
    return header.Varint() * saved_in->head().keys > core_.cache().table().limit_bytes() / 32 * 31;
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
  return Offer(key, Hash(key), ValueId::Of(*entry), entry->bytes, ticket, demand, outdated);
}

absl::Status TableLoader::LoadBetweenCommits(std::span<const std::string> keys, Demand demand) {
  constexpr size_t kKeysAtOnce = 256;  // Commits wait meanwhile.
  while (!keys.empty()) {
    const std::span<const std::string> some = keys.first(std::min(keys.size(), kKeysAtOnce));
    QS_TEST_POINT("a commit overtakes the loader");
    keys = keys.subspan(some.size());
    QS_RETURN_IF_ERROR(core_.db().BetweenCommits([&](const Database& database) -> absl::Status {
      std::vector<std::string> none;
      for (const std::string& key : some) {
        QS_RETURN_IF_ERROR(LoadKey(database, core_.cache().ticket(), key, demand, none));
      }
      return absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

absl::Status TableLoader::Offer(std::string_view key, uint64_t hash, const ValueId& id,
                                std::string_view bytes, HotTable::Ticket ticket, Demand demand,
                                std::vector<std::string>& outdated) {
  ReadCache& cache = core_.cache();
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
