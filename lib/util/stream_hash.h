// The same hash as Hash, of bytes that arrive in pieces.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

namespace qs::internal {

class StreamHash {
 public:
  StreamHash();
  ~StreamHash();

  void Add(std::string_view bytes);
  // Of all that was added so far.
  uint64_t value() const;

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

}  // namespace qs::internal
