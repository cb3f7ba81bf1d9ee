#include "lib/util/hash.h"

#include "lib/util/inline_hash.h"

namespace qs::internal {

uint64_t Hash(std::string_view bytes) { return InlineHash(bytes); }

uint64_t Hash(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

struct StreamHash::State : XXH3_state_t {};

StreamHash::StreamHash() : state_(std::make_unique<State>()) { XXH3_64bits_reset(state_.get()); }
StreamHash::~StreamHash() = default;

void StreamHash::Add(std::string_view bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

uint64_t StreamHash::value() const { return XXH3_64bits_digest(state_.get()); }

}  // namespace qs::internal
