// A split-block Bloom filter: each key sets one bit in each of the eight 32-bit lanes of one
// 32-byte block, so a probe costs one cache miss. Any change to it needs a new kSharedLayout.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "lib/memory/racy.h"
#include "lib/util/hash.h"

namespace qs::internal::bloom {

using Word = std::atomic<uint64_t>;

inline constexpr uint64_t kBlockWords = 4;
inline constexpr uint64_t kMostBlocks = uint64_t{1} << 32;
// A filter's memory starts with a line whose first word is the number of blocks.
inline constexpr uint64_t kHeaderWords = kLineBytes / sizeof(Word);

// Odd, one for each lane. The top five bits of a product pick the lane's bit.
alignas(32) inline constexpr std::array<uint32_t, 8> kMultipliers = {
    0x47b6137b, 0x44974d91, 0x8824ad5b, 0xa2b7289d, 0x705495c7, 0x2df1424b, 0x9efc4947, 0x5c6bfb31};

// In words from the start of the filter's memory.
inline uint64_t BlockOf(uint64_t hash, uint64_t blocks) {
  return kHeaderWords + Spread(hash, blocks) * kBlockWords;
}

// The bits of the two lanes that share a word.
inline uint64_t WordMask(uint64_t hash, size_t word) {
  const auto low = static_cast<uint32_t>(hash);
  return uint64_t{1} << (low * kMultipliers[2 * word] >> 27) |
         uint64_t{1} << (32 + (low * kMultipliers[2 * word + 1] >> 27));
}

[[gnu::noinline]] inline bool ProbePortably(const Word* block, uint64_t hash) {
  uint64_t missing = 0;
  for (size_t word = 0; word < kBlockWords; ++word) {
    missing |= WordMask(hash, word) & ~block[word].load(std::memory_order_relaxed);
  }
  return missing == 0;
}

// ThreadSanitizer cannot know that each lane of an aligned vector load is read atomically.
#if defined(__x86_64__) && !defined(QS_THREAD_SANITIZER)
inline bool CpuHasAvx2() { return __builtin_cpu_supports("avx2"); }

// In assembly, because intrinsics cannot be inlined into code that is built for any x86-64.
inline bool ProbeAvx2(const Word* block, uint64_t hash) {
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
#else
inline bool CpuHasAvx2() { return false; }
inline bool ProbeAvx2(const Word* block, uint64_t hash) { return ProbePortably(block, hash); }
#endif

// Whether the block has all the bits of the key.
inline bool Probe(const Word* block, uint64_t hash, bool use_avx2) {
  if (use_avx2) [[likely]] {
    return ProbeAvx2(block, hash);
  }
  return ProbePortably(block, hash);
}

}  // namespace qs::internal::bloom
