// The hash function, which is part of the stored and wire formats.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

namespace qs::internal {

// XXH3, 64 bits.
uint64_t Hash(std::string_view bytes);
uint64_t Hash(std::string_view bytes, uint64_t seed);

inline uint32_t Checksum(std::string_view bytes) { return static_cast<uint32_t>(Hash(bytes)); }

// Maps the upper half of `hash` evenly onto [0, count) without dividing.
inline uint64_t Spread(uint64_t hash, uint64_t count) { return ((hash >> 32) * count) >> 32; }

// Computes Hash over bytes that arrive in pieces.
class StreamHash {
 public:
  StreamHash();
  ~StreamHash();

  void Add(std::string_view bytes);
  uint64_t value() const;

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

}  // namespace qs::internal
