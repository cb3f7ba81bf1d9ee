#include "lib/replication/chunk.h"

#include <algorithm>
#include <utility>

#include "lib/util/compression.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

constexpr size_t kPieceBytes = size_t{256} << 10;
constexpr size_t kSmallestCompressed = 1200;  // Less fits in one packet anyway.
constexpr int kLevel = 1;
// The largest entry is a full batch of three-byte keys, each with a record's header.
constexpr size_t kMaxChunkBytes = size_t{512} << 20;

}  // namespace

Chunk::Chunk(std::string_view contents) {
  std::optional<std::string> frame;
  if (contents.size() >= kSmallestCompressed) frame = Compress(contents, kLevel);
  if (frame) decompressed_bytes_ = contents.size();
  data_ = frame ? *std::move(frame) : std::string(contents);
}

size_t Chunk::CutPiece(size_t offset, v1::Piece& piece) const {
  const size_t size = std::min(kPieceBytes, data_.size() - offset);
  piece.set_data(data_.data() + offset, size);
  piece.set_more(offset + size < data_.size());
  piece.set_decompressed_bytes(decompressed_bytes_);
  return offset + size;
}

absl::StatusOr<std::optional<std::string>> ChunkAssembler::Add(const v1::Piece& piece) {
  if (data_.size() + piece.data().size() > kMaxChunkBytes ||
      piece.decompressed_bytes() > kMaxChunkBytes) {
    return absl::DataLossError("the upstream sent a chunk larger than any batch");
  }
  data_ += piece.data();
  if (piece.more()) return std::nullopt;
  std::string data = std::exchange(data_, {});
  if (piece.decompressed_bytes() == 0) return data;
  return Decompress(data, piece.decompressed_bytes());
}

}  // namespace qs::internal
