// Lookups in the key filter. They need nothing but its memory, so attached processes run them too.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "lib/memory/bloom_probe.h"
#include "lib/memory/racy.h"

namespace qs::internal {

// Which Bloom filter is being served. A replaced one is emptied but never unmapped, so a late probe
// is harmless, and the version tells the reader to discard its result.
struct FilterState {
  std::atomic<uint64_t> version = 0;
  std::atomic<uint64_t> offset = 0;  // In bytes from this struct, modulo 2^64; 0 for none.
  std::atomic<uint64_t> built_at = 0;
};

// Takes no lock and writes nothing. Thread-safe.
template <Bounds kBounds>
class FilterLookup {
 public:
  static constexpr uint64_t kNow = UINT64_MAX;

  FilterLookup() = default;
  // With Bounds::kChecked, it reads only the `bytes` that start at `state`.
  explicit FilterLookup(const FilterState& state, size_t bytes = 0)
      : state_(&state), bytes_(bytes), use_avx2_(bloom::CpuHasAvx2()) {}

  // True only if no key with this hash exists, or existed at index `at`. False whenever no filter
  // is being served, and if it was built after `at`, since it then lacks the keys deleted between.
  bool Excludes(uint64_t hash, uint64_t at = kNow) const {
    const FilterState& state = *state_;
    const uint64_t version = state.version.load(std::memory_order_acquire);
    const bloom::Word* const block = Block(state, hash);
    if (block == nullptr || bloom::Probe(block, hash, use_avx2_)) return false;
    if (at != kNow && state.built_at.load(std::memory_order_relaxed) > at) return false;
    std::atomic_thread_fence(std::memory_order_acquire);
    return state.version.load(std::memory_order_relaxed) == version;
  }

  void Prefetch(uint64_t hash) const {
    if (const bloom::Word* const block = Block(*state_, hash)) PrefetchLine(block);
  }

 private:
  static constexpr bool kChecked = kBounds == Bounds::kChecked;

  // Null if there is no filter, or none within bounds.
  const bloom::Word* Block(const FilterState& state, uint64_t hash) const {
    const uint64_t offset = state.offset.load(std::memory_order_acquire);
    if (offset == 0 || (kChecked && (offset >= bytes_ || offset % kLineBytes != 0))) return nullptr;
    const uintptr_t address = reinterpret_cast<uintptr_t>(&state) + offset;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* const filter = reinterpret_cast<const bloom::Word*>(address);
    const uint64_t word = bloom::BlockOf(hash, filter->load(std::memory_order_relaxed));
    if (kChecked && offset + word * sizeof(bloom::Word) >= bytes_) return nullptr;
    const bloom::Word* const block = filter + word;
    if (block == nullptr) __builtin_unreachable();  // Spares the caller a test.
    return block;
  }

  const FilterState* state_ = nullptr;
  size_t bytes_ = 0;
  bool use_avx2_ = false;
};

}  // namespace qs::internal
