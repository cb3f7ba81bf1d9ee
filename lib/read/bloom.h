// A split-block Bloom filter: each key sets one bit in each of the eight 32-bit lanes of one
// 32-byte block, so a probe costs one cache miss.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "lib/base/atomic_words.h"
#include "lib/base/hash.h"

namespace qs::internal {

// Add and MayContain are safe from any thread. Keys are given as Hash(key).
class BloomFilter {
 public:
  static absl::StatusOr<std::unique_ptr<BloomFilter>> Create(uint64_t bits);

  // Returns whether that set a new bit.
  bool Add(uint64_t hash);

  bool MayContain(uint64_t hash) const {
    return use_avx2_ ? ProbeAvx2(Block(hash), hash) : MayContainPortable(hash);
  }
  bool MayContainPortable(uint64_t hash) const;
  void Prefetch(uint64_t hash) const { __builtin_prefetch(Block(hash)); }

  // Empties the filter and frees its pages. Probes stay safe meanwhile, though not right.
  void Clear() { memory_.Zero(); }
  // Gives an empty filter another size, if that is in the same power of two as its own.
  bool Resize(uint64_t bits);

  uint64_t bits() const { return blocks_.load(std::memory_order_relaxed) * kBlockBits; }
  std::span<AtomicWords::Word> words() const { return {memory_.data(), bits() / 64}; }

 private:
  static constexpr uint64_t kBlockBits = 256;
  static constexpr uint64_t kBlockWords = kBlockBits / 64;

  BloomFilter(AtomicWords memory, uint64_t blocks);

  static uint64_t BlocksFor(uint64_t bits);
  static bool ProbeAvx2(const AtomicWords::Word* block, uint64_t hash);

  AtomicWords::Word* Block(uint64_t hash) const {
    return memory_.data() + Spread(hash, blocks_.load(std::memory_order_relaxed)) * kBlockWords;
  }

  AtomicWords memory_;
  std::atomic<uint64_t> blocks_;
  const bool use_avx2_;
};

}  // namespace qs::internal
