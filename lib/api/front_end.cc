#include "qs/front_end.h"

#include <algorithm>
#include <array>
#include <utility>

#include "lib/db/node_access.h"
#include "lib/db/read_path.h"
#include "lib/db/root_writer.h"
#include "lib/util/hash.h"
#include "lib/util/process.h"
#include "lib/util/status.h"

namespace qs {

using internal::NodeAccess;

MemoryReader::MemoryReader(Node& node, const ReadOptions& options)
    : core_(*NodeAccess::CoreOf(node)),
      options_(options),
      usable_(internal::CheckProcess().ok() && internal::CheckAge(core_, options).ok()) {}

void MemoryReader::Prefetch(std::span<const std::string_view> keys) const {
  if (!usable_) return;
  const internal::ReadCache& cache = core_.cache();
  std::array<uint64_t, 32> hashes;
  while (!keys.empty()) {
    const size_t count = std::min(keys.size(), hashes.size());
    for (size_t i = 0; i < count; ++i) {
      hashes[i] = internal::Hash(keys[i]);
      cache.filter().lookup().Prefetch(hashes[i]);
      cache.values().PrefetchBucket(hashes[i]);
    }
    for (size_t i = 0; i < count; ++i) cache.values().PrefetchItem(hashes[i]);
    keys = keys.subspan(count);
  }
}

void MemoryReader::PinIndex() {
  // During a commit only the disk knows the current index.
  usable_ = usable_ && core_.cache().commit_sequence() % 2 == 0;
  if (!usable_) return;
  const absl::StatusOr<internal::ReadPoint> point = internal::CurrentPoint(core_);
  usable_ = point.ok();
  if (!usable_) return;
  pinned_ = point->index;
  era_ = point->era;
}

MemoryReader::Answer MemoryReader::Find(std::string_view key, bool decoded, StoredEntry& entry) {
  if (!usable_) return Answer::kUnknown;
  const internal::Form form = decoded ? internal::Form::kDecoded : internal::Form::kStored;
  const uint64_t hash = internal::Hash(key);
  internal::ValueId id;
  if (pinned_) {
    const internal::Recalled recalled = internal::Recall(core_, {*pinned_, era_}, key, hash, form,
                                                         options_.fill_cache, entry.bytes, id);
    if (recalled == internal::Recalled::kAbsent) return Answer::kAbsent;
    if (recalled == internal::Recalled::kUnknown) return Answer::kUnknown;
    internal::NoteFound(core_, key, hash, options_);
  } else {
    if (internal::IsFilteredOut(core_, hash)) return Answer::kAbsent;
    if (!internal::FindHot(core_, key, hash, options_, form, entry.bytes, id)) {
      return Answer::kUnknown;
    }
  }
  entry = internal::ToStoredEntry(std::move(entry.bytes), id);
  return Answer::kFound;
}

absl::StatusOr<Index> WriteTo(Node& node, const Batch& batch) {
  QS_RETURN_IF_ERROR(internal::CheckProcess());
  QS_ASSIGN_OR_RETURN(internal::RootWriter* const root,
                      internal::RootWriter::Of(*NodeAccess::CoreOf(node)));
  return root->Write(batch);
}

}  // namespace qs
