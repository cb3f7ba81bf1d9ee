#include "lib/memory/hot_shard.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <string>

#include "lib/util/check.h"

namespace qs::internal::hot {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr size_t kUnlimited = SIZE_MAX;
// Moving a large item counts as several moves, so that making room for one item copies at most a
// fixed multiple of its size.
constexpr size_t kBytesPerMove = 1024;

size_t MaxItemBytes(size_t capacity) {
  return std::min(capacity / 4, 2 * (kMaxValueBytes + kMaxKeyBytes));
}
size_t LastCommitCount(size_t capacity) {
  return std::bit_floor(std::clamp<size_t>(capacity / 1024, 16, 16384));
}
size_t MissedCount(size_t capacity) { return std::max<size_t>(capacity / 2048, 64); }

// What only writers use lies after the two indexes.
char* NotesOf(char* ring, const Geometry& geometry) {
  return ring + geometry.ring_bytes + 2 * geometry.index_bytes;
}
char* RingOf(char* mapping, const Geometry& geometry, size_t number) {
  return mapping + geometry.first_shard + number * geometry.shard_bytes;
}

ItemHeader HeaderFor(std::string_view key, const HotValue& value) {
  ItemHeader header{};
  header.index = value.id.index;
  header.key_bytes = key.size();
  header.length = value.id.length;
  header.frame_bytes = value.frame.size();
  header.decoded = value.decoded ? 1 : 0;
  header.compressed = value.id.encoding != Encoding::kRaw ? 1 : 0;
  header.checksum = value.id.checksum;
  return header;
}

size_t PayloadBytes(std::string_view key, const HotValue& value) {
  return key.size() + value.decoded.value_or("").size() + value.frame.size();
}

// Whether the header's fields can describe the item.
bool IsWellFormed(std::string_view key, const HotValue& value) {
  return key.size() <= kMaxKeyBytes && value.id.length <= kMaxValueBytes &&
         value.frame.size() < kMaxValueBytes &&
         (value.decoded ? value.decoded->size() == value.id.length : !value.frame.empty());
}

}  // namespace

Geometry Shard::Plan(size_t shards, size_t capacity) {
  const size_t alignment = Ring::AlignmentFor(capacity);
  const auto aligned = [&](size_t bytes) { return (bytes / alignment + 1) * alignment; };
  Geometry geometry{.shards = shards,
                    .first_shard = aligned(shards * sizeof(uint64_t)),
                    .ring_bytes = Ring::BytesFor(capacity, MaxItemBytes(capacity)),
                    .index_bytes = aligned(capacity / 3)};
  geometry.shard_bytes = geometry.ring_bytes + 2 * geometry.index_bytes +
                         aligned(LastCommitCount(capacity) * sizeof(uint64_t) +
                                 MissedCount(capacity) * sizeof(uint64_t));
  QS_DCHECK(geometry.ring_bytes <= kItemAlignment << kOffsetBits);
  return geometry;
}

Shard::Shard(char* mapping, const Geometry& geometry, size_t number, size_t capacity,
             SharedHeader* header)
    : header_(header),
      max_item_bytes_(MaxItemBytes(capacity)),
      missed_(reinterpret_cast<std::atomic<uint64_t>*>(
                  NotesOf(RingOf(mapping, geometry, number), geometry) +
                  LastCommitCount(capacity) * sizeof(uint64_t)),
              MissedCount(capacity)),
      limit_(capacity),
      index_(reinterpret_cast<std::atomic<uint64_t>*>(mapping)[number],
             RingOf(mapping, geometry, number) + geometry.ring_bytes, geometry.index_bytes,
             header != nullptr),
      ring_((header != nullptr ? Ring::Recycling : Ring::Releasing)(
          RingOf(mapping, geometry, number), geometry.ring_bytes, capacity)),
      last_commits_(
          reinterpret_cast<uint64_t*>(NotesOf(RingOf(mapping, geometry, number), geometry)),
          LastCommitCount(capacity)) {}

size_t Shard::size() const {
  MutexLock lock(mu_);
  return index_.size();
}

ItemHeader Shard::HeaderAt(size_t offset) const {
  ItemHeader header{};
  std::memcpy(&header, ring_->at(offset), ItemHeader::kBytes);
  return header;
}

std::string_view Shard::KeyAt(size_t offset) const {
  return {ring_->at(offset + ItemHeader::kBytes), HeaderAt(offset).key_bytes};
}

HashIndex::Cell Shard::Locate(std::string_view key, uint64_t hash) const {
  return index_.Find(
      hash, [&](size_t offset) ABSL_NO_THREAD_SAFETY_ANALYSIS { return KeyAt(offset) == key; });
}

uint64_t& Shard::LastCommitOf(uint64_t hash) {
  return last_commits_[hash >> 8 & (last_commits_.size() - 1)];
}

// Whether the key has missed recently. If not, its fingerprint replaces a random one of the four in
// its group. Replacing the oldest would fail for keys that are read in a cycle: each could push out
// the fingerprint of the next, and none would ever be admitted.
bool Shard::MissedBefore(uint64_t hash) {
  std::atomic<uint64_t>& note = missed_[Spread(hash, missed_.size())];
  auto fingerprints = std::bit_cast<std::array<uint16_t, 4>>(note.load(kRelaxed));
  const auto fingerprint = static_cast<uint16_t>(hash >> 8);
  if (std::ranges::count(fingerprints, fingerprint) != 0) return true;
  static constinit thread_local uint64_t random = 0;
  random = random * 6364136223846793005 + 1442695040888963407;
  fingerprints[random >> 62] = fingerprint;
  note.store(std::bit_cast<uint64_t>(fingerprints), kRelaxed);
  return false;
}

Offered Shard::Offer(std::string_view key, uint64_t hash, const HotValue& value, uint64_t ticket,
                     Demand demand) {
  if (!CanHold(PayloadBytes(key, value)) || !IsWellFormed(key, value)) return Offered::kTooLarge;
  bool missed_before = false;
  if (demand == Demand::kRead && overfull()) {
    // Most reads end here, so a full table neither slows them nor makes them wait for each other.
    missed_before = MissedBefore(hash);
    if (!missed_before && unasked_bytes_.load(kRelaxed) == 0) return Offered::kNoRoom;
    if (!mu_.TryLock()) return Offered::kNoRoom;
  } else {
    mu_.Lock();
  }
  const Offered offered = OfferLocked(key, hash, value, ticket, demand, missed_before);
  NoteSize();
  mu_.Unlock();
  return offered;
}

Offered Shard::OfferLocked(std::string_view key, uint64_t hash, const HotValue& value,
                           uint64_t ticket, Demand demand, bool missed_before) {
  const bool outdated = std::max(cleared_by_, LastCommitOf(hash)) > ticket;
  if (const HashIndex::Cell cell = Locate(key, hash)) {
    if (!outdated && demand == Demand::kRead) AddForm(cell, key, hash, value);
    return Offered::kHeld;
  }
  if (outdated) return Offered::kOutdated;
  if (demand == Demand::kNone) {
    return AddUnasked(key, hash, value) ? Offered::kHeld : Offered::kNoRoom;
  }
  const size_t bytes = HeaderFor(key, value).item_bytes();
  const bool warm = missed_before || demand == Demand::kExpected;
  const Effort effort{missed_before ? Sweep::kCoolWarm : Sweep::kKeepWarm,
                      (demand == Demand::kExpected ? 4096 : 16) + bytes / kLineBytes};
  return MakeRoom(bytes, effort) && Add(key, hash, value, warm ? 1 : 0) ? Offered::kHeld
                                                                        : Offered::kNoRoom;
}

// Adds the form of a compressed value that its item lacks. A commit stores only the zstd frame, and
// the first Get replaces that with the decoded value. If a reader then asks for the frame, the item
// holds both.
void Shard::AddForm(HashIndex::Cell cell, std::string_view key, uint64_t hash, HotValue value) {
  const size_t offset = OffsetOf(cell.slot().load(kRelaxed));
  const ItemHeader held = HeaderAt(offset);
  if (value.decoded ? held.decoded != 0 : held.frame_bytes != 0) return;
  std::string decoded;  // A copy, since making room may move the item.
  if (!value.decoded) {
    if (!CanHold(PayloadBytes(key, value) + held.length)) return;
    value.decoded = decoded.assign(KeyAt(offset).end(), held.length);
  }
  const size_t bytes = HeaderFor(key, value).item_bytes();
  if (!MakeRoom(bytes, {Sweep::kKeepWarm, 16 + bytes / kLineBytes})) return;
  if (cell = Locate(key, hash); !cell) {
    Add(key, hash, value, 1);
    return;
  }
  const uint64_t slot = Append(key, hash, value);
  if (slot == 0) return;
  live_bytes_ += bytes - held.item_bytes();
  cell.slot().store(slot, std::memory_order_release);
}

bool Shard::AddUnasked(std::string_view key, uint64_t hash, const HotValue& value) {
  const size_t bytes = HeaderFor(key, value).item_bytes();
  // Two laps of the tail round the ring drop every replaced item, so more effort would free
  // nothing. Without this bound, making room would never end if the memory limit has fallen
  // meanwhile.
  const size_t lap = index_.size() + live_bytes_ / kBytesPerMove + 1;
  if (overfull() || !Fits(bytes) || !MakeRoom(bytes, {Sweep::kKeepWarm, 2 * lap}) ||
      !Add(key, hash, value, 0)) {
    return false;
  }
  unasked_bytes_.store(std::min(unasked_bytes_.load(kRelaxed) + bytes, ring_->used_bytes()),
                       kRelaxed);
  return true;
}

std::optional<uint8_t> Shard::Invalidate(uint64_t hash, uint64_t commit) {
  MutexLock lock(mu_);
  LastCommitOf(hash) = commit;
  const auto has_hash = [&](size_t offset)
                            ABSL_NO_THREAD_SAFETY_ANALYSIS { return Hash(KeyAt(offset)) == hash; };
  std::optional<uint8_t> heat;
  while (const HashIndex::Cell cell = index_.Find(hash, has_hash)) {
    heat = cell.heat().load(kRelaxed);
    Remove(cell);
  }
  return heat;
}

void Shard::Update(std::string_view key, uint64_t hash, const HotValue& value,
                   std::optional<uint8_t> heat) {
  if (!CanHold(PayloadBytes(key, value)) || !IsWellFormed(key, value)) return;
  MutexLock lock(mu_);
  QS_DCHECK(!Locate(key, hash));
  if (heat) {
    const size_t bytes = HeaderFor(key, value).item_bytes();
    // While all current items fit, room is made only by moving them, however many that takes.
    const size_t moves = Fits(bytes) && !overfull() ? kUnlimited : 256 + bytes / kLineBytes;
    if (MakeRoom(bytes, {Sweep::kCoolWarm, moves}) ||
        MakeRoom(bytes, {Sweep::kKeepNone, kUnlimited})) {
      Add(key, hash, value, *heat);
    }
  } else {
    AddUnasked(key, hash, value);
  }
  NoteSize();
}

void Shard::Clear(uint64_t commit) {
  MutexLock lock(mu_);
  cleared_by_ = commit;
  NoteLoss();
  index_.Clear();
  ring_->Clear();
  live_bytes_ = 0;
  unasked_bytes_.store(0, kRelaxed);
  NoteSize();
}

void Shard::Abandon(uint64_t commit) {
  MutexLock lock(mu_);
  cleared_by_ = std::max(cleared_by_, commit);
  index_.Forget();
  ring_->Clear();
  live_bytes_ = 0;
}

uint64_t Shard::Append(std::string_view key, uint64_t hash, const HotValue& value) {
  const ItemHeader header = HeaderFor(key, value);
  const std::optional<size_t> place = ring_->Append(header.item_bytes());
  if (!place) return 0;
  const size_t offset = *place;
  CopyRacily(ring_->at(offset), &header, ItemHeader::kBytes);
  char* to = ring_->at(offset + ItemHeader::kBytes);
  for (const std::string_view part : {key, value.decoded.value_or(""), value.frame}) {
    if (!part.empty()) CopyRacily(to, part.data(), part.size());
    to += part.size();
  }
  return MakeSlot(hash, offset, header.item_bytes());
}

bool Shard::Add(std::string_view key, uint64_t hash, const HotValue& value, uint8_t heat) {
  const uint64_t slot = Append(key, hash, value);
  if (slot == 0 || !index_.Add(slot, heat)) return false;
  live_bytes_ += HeaderFor(key, value).item_bytes();
  return true;
}

void Shard::NoteLoss() {
  if (header_ != nullptr) ++header_->losses;
}

void Shard::Remove(HashIndex::Cell cell) {
  NoteLoss();
  live_bytes_ -= HeaderAt(OffsetOf(cell.slot().load(kRelaxed))).item_bytes();
  index_.Remove(cell);
}

size_t Shard::usable_bytes() const {
  const size_t limit = limit_.load(kRelaxed);
  const size_t overhead = ring_->slack_bytes() + missed_.size_bytes() + last_commits_.size_bytes();
  return limit - std::min(limit / 8, overhead) - std::min(limit / 4, index_.idle_bytes());
}

// The part that is kept free bounds how many items must move in order to reclaim one.
bool Shard::Fits(size_t bytes) {
  const size_t usable = usable_bytes();
  const size_t index_bytes = index_.bytes_after_add();
  if (live_bytes_ + bytes + index_bytes <= usable - usable / 32 &&
      index_bytes <= index_.max_bytes()) {
    return true;
  }
  overfull_.store(true, kRelaxed);
  return false;
}

bool Shard::MakeRoom(size_t bytes, Effort effort) {
  if (bytes > usable_bytes() / 2) return false;
  while (!Fits(bytes) || ring_->used_bytes() + bytes + index_.bytes_after_add() > usable_bytes()) {
    if (ring_->used_bytes() == 0) return false;
    const size_t moves = 1 + HeaderAt(ring_->tail()).item_bytes() / kBytesPerMove;
    if (!AdvanceTail(overfull() ? effort.sweep : Sweep::kKeepAll)) continue;
    if (effort.moves <= moves) return false;
    effort.moves -= moves;
  }
  return true;
}

bool Shard::AdvanceTail(Sweep sweep) {
  const size_t offset = ring_->tail();
  const size_t bytes = HeaderAt(offset).item_bytes();
  __builtin_prefetch(ring_->at(offset + bytes));
  const uint64_t hash = Hash(KeyAt(offset));
  bool moved = false;
  if (const HashIndex::Cell cell = index_.Find(hash, [&](size_t at) { return at == offset; })) {
    const uint8_t heat = cell.heat().load(kRelaxed);
    const bool keep = sweep == Sweep::kKeepAll || (heat > 0 && sweep != Sweep::kKeepNone);
    if (const std::optional<size_t> copy = keep ? ring_->Append(bytes) : std::nullopt) {
      moved = true;
      if (sweep == Sweep::kCoolWarm) cell.heat().store(heat - 1, kRelaxed);
      CopyRacily(ring_->at(*copy), ring_->at(offset), bytes);
      cell.slot().store(MakeSlot(hash, *copy, bytes), std::memory_order_release);
    } else {
      Remove(cell);
    }
  }
  ring_->DropFromTail(bytes, [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { index_.AdvanceVersion(); });
  if (const size_t unasked = unasked_bytes_.load(kRelaxed); unasked != 0) {
    unasked_bytes_.store(unasked - std::min(unasked, bytes), kRelaxed);
  }
  return moved;
}

void Shard::NoteSize() {
  if (overfull() && live_bytes_ + index_.bytes_after_add() < usable_bytes() / 8 * 7 &&
      index_.bytes_after_add() <= index_.max_bytes()) {
    overfull_.store(false, kRelaxed);
  }
  const size_t touched = ring_->touched_bytes() + index_.bytes() + index_.idle_bytes() +
                         (overfull() ? missed_.size_bytes() : 0);
  if (touched != touched_bytes()) touched_bytes_.store(touched, kRelaxed);
}

bool Shard::Tidy() {
  constexpr size_t kSteps = 256;
  MutexLock lock(mu_);
  index_.ShrinkIfSparse();
  size_t steps = 0;
  for (; steps < kSteps && ring_->used_bytes() != 0; ++steps) {
    const size_t usable = usable_bytes();
    const size_t needed = live_bytes_ + index_.bytes();
    const size_t wasted = ring_->used_bytes() - live_bytes_;
    if (needed + wasted > usable) {  // The limit has fallen.
      AdvanceTail(Fits(0)              ? Sweep::kKeepAll
                  : steps < kSteps / 2 ? Sweep::kCoolWarm
                                       : Sweep::kKeepNone);
    } else if (!overfull() && wasted > std::min(live_bytes_ / 16 + ring_->slack_bytes() / 2,
                                                (usable - needed) / 2)) {
      AdvanceTail(Sweep::kKeepAll);  // Before a commit has to.
    } else {
      break;
    }
  }
  NoteSize();
  return steps == kSteps;
}

size_t Shard::VisitKeys(uint8_t heat, size_t first,
                        absl::FunctionRef<void(std::string_view)> visit) {
  constexpr size_t kRunBuckets = 16;  // Their keys are under half a mebibyte.
  MutexLock lock(mu_);
  const std::span<Bucket> buckets = index_.buckets();
  const size_t end = std::min(first + kRunBuckets, buckets.size());
  for (size_t at = first; at < end; ++at) {
    for (size_t i = 0; i < Bucket::kSlots; ++i) {
      const uint64_t slot = buckets[at].slots[i].load(kRelaxed);
      if (slot != 0 && buckets[at].heat[i].load(kRelaxed) == heat) visit(KeyAt(OffsetOf(slot)));
    }
  }
  return end == buckets.size() ? 0 : end;
}

}  // namespace qs::internal::hot
