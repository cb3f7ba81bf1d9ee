#include "lib/memory/bloom.h"

#include <algorithm>
#include <bit>

#include "absl/base/config.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// ThreadSanitizer cannot know that each lane of an aligned vector load is read atomically.
bool CpuHasAvx2() {
#if defined(__x86_64__) && !defined(ABSL_HAVE_THREAD_SANITIZER)
  return __builtin_cpu_supports("avx2");
#else
  return false;
#endif
}

// The bits of the two lanes that share a word.
uint64_t WordMask(uint64_t hash, size_t word) {
  const auto& multipliers = BloomFilter::kMultipliers;
  const auto low = static_cast<uint32_t>(hash);
  return uint64_t{1} << (low * multipliers[2 * word] >> 27) |
         uint64_t{1} << (32 + (low * multipliers[2 * word + 1] >> 27));
}

}  // namespace

BloomFilter::BloomFilter(AtomicWords memory, uint64_t blocks)
    : memory_(std::move(memory)), blocks_(blocks), use_avx2_(CpuHasAvx2()) {}

uint64_t BloomFilter::BlocksFor(uint64_t bits) {
  return std::clamp<uint64_t>(bits / kBlockBits, 1, uint64_t{1} << 32);
}

absl::StatusOr<std::unique_ptr<BloomFilter>> BloomFilter::Create(uint64_t bits) {
  const uint64_t blocks = BlocksFor(bits);
  QS_ASSIGN_OR_RETURN(AtomicWords memory,
                      AtomicWords::Allocate(std::bit_ceil(blocks) * kBlockWords));
  return std::unique_ptr<BloomFilter>(new BloomFilter(std::move(memory), blocks));
}

bool BloomFilter::Resize(uint64_t bits) {
  const uint64_t blocks = BlocksFor(bits);
  if (std::bit_ceil(blocks) * kBlockWords != memory_.size()) return false;
  blocks_.store(blocks, std::memory_order_relaxed);
  return true;
}

bool BloomFilter::Add(uint64_t hash) {
  if (MayContain(hash)) return false;  // Leaves the line clean in readers' caches.
  AtomicWords::Word* block = Block(hash);
  for (size_t word = 0; word < kBlockWords; ++word) {
    block[word].fetch_or(WordMask(hash, word), std::memory_order_relaxed);
  }
  return true;
}

uint64_t BloomFilter::AddAll(std::span<const uint64_t> hashes) {
  constexpr size_t kLookAhead = 8;
  uint64_t added = 0;
  for (size_t i = 0; i < hashes.size(); ++i) {
    if (i + kLookAhead < hashes.size()) __builtin_prefetch(Block(hashes[i + kLookAhead]));
    added += Add(hashes[i]) ? 1 : 0;
  }
  return added;
}

bool BloomFilter::MayContainPortable(uint64_t hash) const {
  const AtomicWords::Word* block = Block(hash);
  uint64_t missing = 0;
  for (size_t word = 0; word < kBlockWords; ++word) {
    missing |= WordMask(hash, word) & ~block[word].load(std::memory_order_relaxed);
  }
  return missing == 0;
}

}  // namespace qs::internal
