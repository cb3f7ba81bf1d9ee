// The unit in which snapshots and the log are compressed and sent.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace qs::v1 {
class Piece;
}

namespace qs::internal {

// A chunk is closed once it has this much, so it may be larger by one record or entry.
inline constexpr size_t kChunkBytes = size_t{1} << 20;

class Chunk {
 public:
  explicit Chunk(std::string_view contents);

  // Fills `piece` from `offset` on, and returns the offset of the next piece.
  size_t CutPiece(size_t offset, v1::Piece& piece) const;
  size_t size() const { return data_.size(); }

 private:
  std::string data_;
  uint64_t decompressed_bytes_ = 0;
};

class ChunkAssembler {
 public:
  // Returns the chunk's contents with its last piece.
  absl::StatusOr<std::optional<std::string>> Add(const v1::Piece& piece);

 private:
  std::string data_;
};

}  // namespace qs::internal
