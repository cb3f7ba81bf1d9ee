// One Bloom filter's memory, and adding to it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "lib/memory/atomic_words.h"
#include "lib/memory/bloom_probe.h"

namespace qs::internal {

class SharedMemory;

// Add and MayContain are safe from any thread. Keys are given as Hash(key).
class BloomFilter {
 public:
  // In `shared` memory, if that is not null.
  static absl::StatusOr<std::unique_ptr<BloomFilter>> Create(uint64_t bits,
                                                             SharedMemory* shared = nullptr);

  // Returns whether that set a new bit.
  bool Add(uint64_t hash);
  // Overlaps the cache misses. Returns how many of the keys set a new bit.
  uint64_t AddAll(std::span<const uint64_t> hashes);

  bool MayContain(uint64_t hash) const { return bloom::Probe(Block(hash), hash, use_avx2_); }
  bool MayContainPortable(uint64_t hash) const { return bloom::ProbePortably(Block(hash), hash); }

  // Makes the filter's memory describe itself, for a FilterLookup, and returns its address.
  const void* Publish();
  // Empties the filter and frees its pages if it can. Probes stay safe meanwhile, though not right.
  void Clear() { memory_.Zero(bloom::kHeaderWords + words().size()); }
  // Gives an empty filter another size, if that is in the same power of two as its own.
  bool Resize(uint64_t bits);

  uint64_t bits() const { return blocks_ * kBlockBits; }
  std::span<AtomicWords::Word> words() const {
    return {memory_.data() + bloom::kHeaderWords, blocks_ * bloom::kBlockWords};
  }

 private:
  static constexpr uint64_t kBlockBits = 64 * bloom::kBlockWords;

  BloomFilter(AtomicWords memory, uint64_t blocks);

  static uint64_t BlocksFor(uint64_t bits);
  AtomicWords::Word* Block(uint64_t hash) const {
    return memory_.data() + bloom::BlockOf(hash, blocks_);
  }

  AtomicWords memory_;
  uint64_t blocks_;
  const bool use_avx2_ = bloom::CpuHasAvx2();
};

}  // namespace qs::internal
