#include "lib/read/bloom.h"

#include <algorithm>
#include <array>
#include <bit>

#include "absl/base/config.h"
#include "lib/base/status.h"

// ThreadSanitizer cannot know that each lane of an aligned vector load is read atomically.
#if defined(__x86_64__) && !defined(ABSL_HAVE_THREAD_SANITIZER)
#define QS_HAVE_AVX2_PROBE
#include <immintrin.h>
#endif

namespace qs::internal {
namespace {

// Odd multipliers, one for each lane. The top five bits of a product pick the lane's bit.
alignas(32) constexpr std::array<uint32_t, 8> kMultipliers = {
    0x47b6137b, 0x44974d91, 0x8824ad5b, 0xa2b7289d, 0x705495c7, 0x2df1424b, 0x9efc4947, 0x5c6bfb31};

// The bits of the two lanes that share a word.
uint64_t WordMask(uint64_t hash, size_t word) {
  const auto low = static_cast<uint32_t>(hash);
  return uint64_t{1} << (low * kMultipliers[2 * word] >> 27) |
         uint64_t{1} << (32 + (low * kMultipliers[2 * word + 1] >> 27));
}

}  // namespace

#ifdef QS_HAVE_AVX2_PROBE
static bool CpuHasAvx2() { return __builtin_cpu_supports("avx2"); }

__attribute__((target("avx2"))) bool BloomFilter::ProbeAvx2(const AtomicWords::Word* block,
                                                            uint64_t hash) {
  const __m256i products =
      _mm256_mullo_epi32(_mm256_set1_epi32(static_cast<int>(hash)),
                         _mm256_load_si256(reinterpret_cast<const __m256i*>(kMultipliers.data())));
  const __m256i mask = _mm256_sllv_epi32(_mm256_set1_epi32(1), _mm256_srli_epi32(products, 27));
  return _mm256_testc_si256(_mm256_load_si256(reinterpret_cast<const __m256i*>(block)), mask) != 0;
}
#else
static bool CpuHasAvx2() { return false; }

bool BloomFilter::ProbeAvx2(const AtomicWords::Word* /*block*/, uint64_t /*hash*/) { return true; }
#endif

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

bool BloomFilter::MayContainPortable(uint64_t hash) const {
  const AtomicWords::Word* block = Block(hash);
  uint64_t missing = 0;
  for (size_t word = 0; word < kBlockWords; ++word) {
    missing |= WordMask(hash, word) & ~block[word].load(std::memory_order_relaxed);
  }
  return missing == 0;
}

}  // namespace qs::internal
