// A split-block Bloom filter: each key sets one bit in each of the eight 32-bit lanes of one
// 32-byte block, so a probe costs one cache miss.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "lib/memory/atomic_words.h"
#include "lib/util/hash.h"

namespace qs::internal {

// Add and MayContain are safe from any thread. Keys are given as Hash(key).
class BloomFilter {
 public:
  // Odd, one for each lane. The top five bits of a product pick the lane's bit.
  alignas(32) static constexpr std::array<uint32_t, 8> kMultipliers = {
      0x47b6137b, 0x44974d91, 0x8824ad5b, 0xa2b7289d,
      0x705495c7, 0x2df1424b, 0x9efc4947, 0x5c6bfb31};

  static absl::StatusOr<std::unique_ptr<BloomFilter>> Create(uint64_t bits);

  // Returns whether that set a new bit.
  bool Add(uint64_t hash);
  // Overlaps the cache misses. Returns how many of the keys set a new bit.
  uint64_t AddAll(std::span<const uint64_t> hashes);

  bool MayContain(uint64_t hash) const {
#ifdef __x86_64__
    if (use_avx2_) [[likely]] {
      return ProbeAvx2(Block(hash), hash);
    }
#endif
    return MayContainPortable(hash);
  }
  bool MayContainPortable(uint64_t hash) const;
  void Prefetch(uint64_t hash) const { PrefetchLine(Block(hash)); }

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

#ifdef __x86_64__
  // In assembly, because intrinsics cannot be inlined into code that is built for any x86-64.
  static bool ProbeAvx2(const AtomicWords::Word* block, uint64_t hash) {
    using Lanes = std::array<uint32_t, 8>;
    alignas(32) static constexpr Lanes kOnes = {1, 1, 1, 1, 1, 1, 1, 1};
    bool all_set = false;
    asm volatile(
        "vmovd %k[hash], %%xmm0\n"
        "vpbroadcastd %%xmm0, %%ymm0\n"
        "vpmulld %[multipliers], %%ymm0, %%ymm0\n"
        "vpsrld $27, %%ymm0, %%ymm0\n"
        "vmovdqa %[ones], %%ymm1\n"
        "vpsllvd %%ymm0, %%ymm1, %%ymm0\n"
        "vmovdqa %[block], %%ymm1\n"
        "vptest %%ymm0, %%ymm1\n"
        "vzeroupper"
        : "=@ccc"(all_set)
        : [hash] "r"(hash), [multipliers] "m"(kMultipliers), [ones] "m"(kOnes),
          [block] "m"(*reinterpret_cast<const Lanes*>(block))
        : "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
          "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
    return all_set;
  }
#endif

  AtomicWords::Word* Block(uint64_t hash) const {
    return memory_.data() + Spread(hash, blocks_.load(std::memory_order_relaxed)) * kBlockWords;
  }

  AtomicWords memory_;
  std::atomic<uint64_t> blocks_;
  const bool use_avx2_;
};

}  // namespace qs::internal
