// A directory's hint files. Each is a run of pieces, of which the last is empty: a u32 length, the
// bytes, and their u64 hash, seeded with the hash of the piece before.
#include <rocksdb/env.h>

#include <memory>
#include <utility>

#include "lib/storage/directory.h"
#include "lib/storage/engine.h"
#include "lib/util/check.h"
#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

constexpr size_t kMaxPieceBytes = size_t{1} << 20;

absl::Status WritePieces(rocksdb::Env& env, const std::string& path,
                         absl::FunctionRef<std::string()> next) {
  std::unique_ptr<rocksdb::WritableFile> file;
  QS_RETURN_IF_ERROR(ToStatus(env.NewWritableFile(path, &file, {})));
  uint64_t hash = 0;
  for (bool more = true; more;) {
    const std::string piece = next();
    QS_DCHECK(piece.size() <= kMaxPieceBytes);
    more = !piece.empty();
    hash = Hash(piece, hash);
    std::string framed;
    PutFixed(framed, static_cast<uint32_t>(piece.size()));
    PutFixed(framed.append(piece), hash);
    QS_RETURN_IF_ERROR(ToStatus(file->Append(framed)));
  }
  QS_RETURN_IF_ERROR(ToStatus(file->Sync()));
  return ToStatus(file->Close());
}

// Fewer at the file's end, and none after a fault.
std::string ReadBytes(rocksdb::SequentialFile& file, size_t count) {
  std::string buffer(count, '\0');
  rocksdb::Slice read;
  return file.Read(count, &read, buffer.data()).ok() ? read.ToString() : "";
}

}  // namespace

absl::Status Directory::SaveHintInPieces(const std::string& file,
                                         absl::FunctionRef<std::string()> next) const {
  if (read_only_) return absl::OkStatus();
  const std::string temporary = file + ".tmp";
  absl::Status status = WritePieces(env_, temporary, next);
  if (status.ok()) status = ToStatus(env_.RenameFile(temporary, file));
  if (!status.ok()) env_.DeleteFile(temporary).PermitUncheckedError();
  return status;
}

bool Directory::LoadHintInPieces(const std::string& file,
                                 absl::FunctionRef<bool(std::string_view)> visit) const {
  std::unique_ptr<rocksdb::SequentialFile> input;
  if (!env_.NewSequentialFile(file, &input, {}).ok()) return false;
  for (uint64_t hash = 0;;) {
    const std::string header = ReadBytes(*input, sizeof(uint32_t));
    const auto length = ByteReader(header).Fixed<uint32_t>();
    if (length > kMaxPieceBytes) return false;
    const std::string piece = ReadBytes(*input, length);
    const std::string trailer = ReadBytes(*input, sizeof(hash));
    hash = Hash(piece, hash);
    if (trailer.size() != sizeof(hash) || ByteReader(trailer).Fixed<uint64_t>() != hash) {
      return false;
    }
    if (piece.empty()) return true;
    if (!visit(piece)) return false;
  }
}

absl::Status Directory::SaveHint(const std::string& file, std::string_view contents) const {
  return SaveHintInPieces(file, [&] {
    const std::string_view piece = contents.substr(0, kMaxPieceBytes);
    contents.remove_prefix(piece.size());
    return std::string(piece);
  });
}

void Directory::RemoveHint(const std::string& file) const {
  env_.DeleteFile(file).PermitUncheckedError();
}

std::optional<std::string> Directory::LoadHint(const std::string& file) const {
  std::string contents;
  const bool whole = LoadHintInPieces(file, [&](std::string_view piece) {
    contents += piece;
    return true;
  });
  return whole ? std::optional(std::move(contents)) : std::nullopt;
}

}  // namespace qs::internal
