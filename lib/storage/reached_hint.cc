#include "lib/storage/reached_hint.h"

#include <optional>
#include <string>

#include "lib/storage/files.h"
#include "lib/util/coding.h"

namespace qs::internal {
namespace {

std::string PathOf(const Directory& directory, uint64_t number) {
  return directory.DataPath(number) + "/reached.hint";
}

}  // namespace

void SaveReachedHint(const Directory& directory, const Directory::Newest& damaged) {
  const auto& [database, generation, index, epoch] = damaged.reached_position;
  std::string hint;
  for (const uint64_t field : {database, generation, index, epoch}) PutFixed(hint, field);
  if (index > 0 && directory.SaveHint(PathOf(directory, damaged.number), hint).ok()) {
    SyncPath(directory.DataPath(damaged.number)).IgnoreError();
  }
}

ReachedPosition LoadReachedHint(const Directory& directory, uint64_t number) {
  const std::optional<std::string> hint = directory.LoadHint(PathOf(directory, number));
  if (!hint) return {};
  ByteReader in(*hint);
  return {in.Fixed<uint64_t>(), in.Fixed<uint64_t>(), in.Fixed<uint64_t>(), in.Fixed<uint64_t>()};
}

}  // namespace qs::internal
