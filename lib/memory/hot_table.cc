#include "lib/memory/hot_table.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "lib/util/hash.h"
#include "lib/util/read_meter.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

using Word = AtomicWords::Word;
constexpr auto kRelaxed = std::memory_order_relaxed;

// A bucket is seven slots, then the number of the last commit that invalidated one of its keys.
constexpr size_t kSlots = 7;
constexpr size_t kBucketWords = 8;

// A slot is a tag from the hash and a ring position, or 0. Positions never wrap in practice.
constexpr int kPositionBits = 52;
uint64_t Tag(uint64_t hash) { return (hash >> 4 & 0xfff) | 1; }
bool HasTag(uint64_t slot, uint64_t hash) { return slot >> kPositionBits == Tag(hash); }
uint64_t PositionOf(uint64_t slot) { return slot & ((uint64_t{1} << kPositionBits) - 1); }

// An item is three words (sizes and encoding, index, length and checksum), the key and the value.
constexpr size_t kHeaderWords = 3;
size_t WordsFor(size_t bytes) { return (bytes + 7) / 8; }
size_t ItemWords(size_t key_bytes, size_t value_bytes) {
  return kHeaderWords + WordsFor(key_bytes) + WordsFor(value_bytes);
}

// Calls `visit(i, word)` for each word of `bytes`. The last overlaps the one before it, or is
// padded if there is none, so that nothing needs a copy of variable length.
template <typename Visit>
void ForEachWord(std::string_view bytes, Visit visit) {
  uint64_t word = 0;
  if (bytes.size() < 8) {
    for (size_t i = 0; i < bytes.size(); ++i) {
      word |= uint64_t{static_cast<uint8_t>(bytes[i])} << 8 * i;
    }
    if (!bytes.empty()) visit(0, word);
    return;
  }
  for (size_t i = 0; i < WordsFor(bytes.size()); ++i) {
    std::memcpy(&word, bytes.data() + std::min(8 * i, bytes.size() - 8), 8);
    visit(i, word);
  }
}

void StoreBytes(Word* to, std::string_view bytes) {
  ForEachWord(bytes, [to](size_t i, uint64_t word) { to[i].store(word, kRelaxed); });
}

bool HoldsBytes(const Word* words, std::string_view bytes) {
  uint64_t difference = 0;
  ForEachWord(bytes,
              [&](size_t i, uint64_t word) { difference |= word ^ words[i].load(kRelaxed); });
  return difference == 0;
}

void LoadBytes(const Word* from, size_t size, std::string& bytes) {
  bytes.resize(size);
  char* to = bytes.data();
  if (size < 8) {
    for (size_t i = 0; i < size; ++i) to[i] = static_cast<char>(from->load(kRelaxed) >> 8 * i);
    return;
  }
  const size_t last = WordsFor(size) - 1;
  for (size_t i = 0; i < last; ++i) {
    const uint64_t word = from[i].load(kRelaxed);
    std::memcpy(to + 8 * i, &word, 8);
  }
  const uint64_t word = from[last].load(kRelaxed);
  std::memcpy(to + size - 8, &word, 8);
}

}  // namespace

absl::StatusOr<std::unique_ptr<HotTable>> HotTable::Create(size_t bytes) {
  constexpr size_t kSmallestShardBytes = size_t{4} << 20;
  QS_ASSIGN_OR_RETURN(AtomicWords memory, AtomicWords::Allocate(bytes / sizeof(Word)));
  const size_t shards = std::clamp<size_t>(bytes / kSmallestShardBytes, 1, kMaxShards);
  return std::unique_ptr<HotTable>(new HotTable(std::move(memory), std::bit_floor(shards)));
}

// A sixteenth of the memory is buckets. They lie together, so a table that is only ever
// invalidated leaves the rest untouched.
HotTable::HotTable(AtomicWords memory, size_t shards)
    : memory_(std::move(memory)),
      shard_mask_(shards - 1),
      bucket_count_(memory_.size() / shards / 16 / kBucketWords),
      ring_words_(memory_.size() / shards - bucket_count_ * kBucketWords) {
  const size_t bucket_words = bucket_count_ * kBucketWords;
  for (size_t i = 0; i < shards; ++i) {
    shards_[i].buckets = memory_.data() + i * bucket_words;
    shards_[i].ring = memory_.data() + shards * bucket_words + i * ring_words_;
  }
}

Word* HotTable::BucketOf(const Shard& shard, uint64_t hash) const {
  return shard.buckets + Spread(hash, bucket_count_) * kBucketWords;
}

bool HotTable::Read(const Shard& shard, uint64_t position, std::string_view key,
                    StoredEntry& entry) const {
  const size_t offset = position % ring_words_;
  const Word* item = shard.ring + offset;
  // Most items span several lines, and their size is not known until the first has arrived.
  for (size_t line = 1; line <= 5; ++line) __builtin_prefetch(item + 8 * line);
  const uint64_t sizes = item[0].load(kRelaxed);
  const size_t value_bytes = sizes >> 32;
  // The words may be torn; this keeps the copy inside the ring.
  if ((sizes & 0xffff) != key.size() || ItemWords(key.size(), value_bytes) > ring_words_ - offset ||
      !HoldsBytes(item + kHeaderWords, key)) {
    return false;
  }
  const uint64_t identity = item[2].load(kRelaxed);
  entry.index = item[1].load(kRelaxed);
  entry.encoding = static_cast<Encoding>(sizes >> 16 & 0xff);
  entry.length = identity >> 32;
  entry.checksum = static_cast<uint32_t>(identity);
  LoadBytes(item + kHeaderWords + WordsFor(key.size()), value_bytes, entry.bytes);
  return true;
}

bool HotTable::Find(std::string_view key, uint64_t hash, StoredEntry& entry) {
  if (bucket_count_ == 0) return false;
  Shard& shard = ShardOf(hash);
  Word* bucket = BucketOf(shard, hash);
  // Finds the slot without a branch: which one it is cannot be predicted. Tags are unique in a
  // bucket.
  size_t found = kSlots;
  for (size_t i = 0; i < kSlots; ++i) found = HasTag(bucket[i].load(kRelaxed), hash) ? i : found;
  if (found == kSlots) return false;

  const uint64_t slot = bucket[found].load(std::memory_order_acquire);
  if (!HasTag(slot, hash) || !Read(shard, PositionOf(slot), key, entry)) return false;
  std::atomic_thread_fence(std::memory_order_acquire);
  const uint64_t distance = shard.head.load(kRelaxed) - PositionOf(slot);
  if (distance > ring_words_) return false;

  if (distance > ring_words_ - ring_words_ / 4 && shard.mu.TryLock()) {
    if (bucket[found].load(kRelaxed) == slot &&
        shard.head.load(kRelaxed) - PositionOf(slot) <= ring_words_) {
      bucket[found].store(Append(shard, key, hash, entry), std::memory_order_release);
    }
    shard.mu.Unlock();
  }
  // Small values are not worth the look at the thread's meter.
  if (entry.length > 1024) ReadMeter::ChargeAnswer(entry.length);
  return true;
}

uint64_t HotTable::Append(Shard& shard, std::string_view key, uint64_t hash,
                          const StoredEntry& entry) const {
  const size_t words = ItemWords(key.size(), entry.bytes.size());
  uint64_t position = shard.head.load(kRelaxed);
  const size_t left = ring_words_ - position % ring_words_;
  if (words > left) position += left;  // Items do not wrap.
  // Readers of the items about to be overwritten must see the new head if they see a new word.
  shard.head.store(position + words, kRelaxed);
  std::atomic_thread_fence(std::memory_order_release);

  Word* item = shard.ring + position % ring_words_;
  item[0].store(uint64_t{entry.bytes.size()} << 32 |
                    uint64_t{static_cast<uint8_t>(entry.encoding)} << 16 | key.size(),
                kRelaxed);
  item[1].store(entry.index, kRelaxed);
  item[2].store(uint64_t{entry.length} << 32 | entry.checksum, kRelaxed);
  StoreBytes(item + kHeaderWords, key);
  StoreBytes(item + kHeaderWords + WordsFor(key.size()), entry.bytes);
  return Tag(hash) << kPositionBits | position;
}

void HotTable::Insert(std::string_view key, uint64_t hash, const StoredEntry& entry,
                      Ticket ticket) {
  if (bucket_count_ == 0 || ItemWords(key.size(), entry.bytes.size()) > ring_words_ / 4) return;
  Shard& shard = ShardOf(hash);
  Word* bucket = BucketOf(shard, hash);
  MutexLock lock(shard.mu);
  if (std::max(shard.cleared_by, bucket[kSlots].load(kRelaxed)) > static_cast<uint64_t>(ticket)) {
    return;
  }
  Word* victim = std::min_element(bucket, bucket + kSlots, [hash](const Word& a, const Word& b) {
    const auto order = [hash](uint64_t slot) {
      return std::pair(!HasTag(slot, hash), PositionOf(slot));
    };
    return order(a.load(kRelaxed)) < order(b.load(kRelaxed));
  });
  victim->store(Append(shard, key, hash, entry), std::memory_order_release);
}

void HotTable::Invalidate(std::span<const uint64_t> hashes) {
  if (bucket_count_ == 0) return;
  const uint64_t commit = commits_ended_.load(kRelaxed) + 1;
  for (const uint64_t hash : hashes) {
    Shard& shard = ShardOf(hash);
    Word* bucket = BucketOf(shard, hash);
    MutexLock lock(shard.mu);
    bucket[kSlots].store(commit, kRelaxed);
    for (size_t i = 0; i < kSlots; ++i) {
      if (HasTag(bucket[i].load(kRelaxed), hash)) bucket[i].store(0, kRelaxed);
    }
  }
}

void HotTable::InvalidateAll() {
  for (Shard& shard : shards_) {
    MutexLock lock(shard.mu);
    shard.cleared_by = commits_ended_.load(kRelaxed) + 1;
    shard.head.fetch_add(ring_words_, kRelaxed);  // As if every item had been overwritten.
  }
}

}  // namespace qs::internal
