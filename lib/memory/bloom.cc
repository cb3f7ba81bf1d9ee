#include "lib/memory/bloom.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "lib/memory/shared_memory.h"
#include "lib/util/status.h"

namespace qs::internal {

BloomFilter::BloomFilter(AtomicWords memory, uint64_t blocks)
    : memory_(std::move(memory)), blocks_(blocks) {}

uint64_t BloomFilter::BlocksFor(uint64_t bits) {
  return std::clamp<uint64_t>(bits / kBlockBits, 1, bloom::kMostBlocks);
}

absl::StatusOr<std::unique_ptr<BloomFilter>> BloomFilter::Create(uint64_t bits,
                                                                 SharedMemory* shared) {
  const uint64_t blocks = BlocksFor(bits);
  const size_t words = bloom::kHeaderWords + std::bit_ceil(blocks) * bloom::kBlockWords;
  QS_ASSIGN_OR_RETURN(AtomicWords memory,
                      shared != nullptr ? shared->Allocate(words) : AtomicWords::Allocate(words));
  std::unique_ptr<BloomFilter> filter(new BloomFilter(std::move(memory), blocks));
  filter->Resize(bits);
  return filter;
}

bool BloomFilter::Resize(uint64_t bits) {
  const uint64_t blocks = BlocksFor(bits);
  if (std::bit_ceil(blocks) != std::bit_ceil(blocks_)) return false;
  blocks_ = blocks;
  if (memory_.shared() && words().size_bytes() > kHugePageBytes / 2) {
    FillWithHugePages(memory_.data(), words().size_bytes());
  }
  return true;
}

const void* BloomFilter::Publish() {
  memory_.data()->store(blocks_, std::memory_order_relaxed);
  return memory_.data();
}

bool BloomFilter::Add(uint64_t hash) {
  if (MayContain(hash)) return false;  // Leaves the line clean in readers' caches.
  AtomicWords::Word* block = Block(hash);
  for (size_t word = 0; word < bloom::kBlockWords; ++word) {
    block[word].fetch_or(bloom::WordMask(hash, word), std::memory_order_relaxed);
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

}  // namespace qs::internal
