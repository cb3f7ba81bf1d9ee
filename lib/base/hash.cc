#include "lib/base/hash.h"

#include <random>

#include "lib/base/inline_hash.h"

namespace qs::internal {

uint64_t Hash(std::string_view bytes) { return InlineHash(bytes); }

uint64_t Hash(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

uint64_t RandomId() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

}  // namespace qs::internal
