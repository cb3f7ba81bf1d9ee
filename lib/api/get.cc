// Node::Get, arranged for absent keys. A processor overlaps the cache misses of as many lookups as
// fit in its window of instructions, so each instruction on their path costs far more than a cycle.
#include <utility>

#include "lib/db/read_path.h"
#include "lib/util/inline_hash.h"
#include "lib/util/process.h"
#include "lib/util/status.h"
#include "qs/node.h"

namespace qs {
namespace {

using internal::Core;

[[gnu::noinline]] Result GetPastFilter(Core& core, std::string_view key, const ReadOptions& options,
                                       uint64_t hash) {
  StoredEntry hot;
  if (!internal::FindHot(core, key, hash, options, hot)) {
    return DecoderFor(core)(internal::ReadCold(core, key, hash, options));
  }
  if (hot.encoding != Encoding::kRaw) return DecoderFor(core)(StoredResult(std::move(hot)));
  return Entry{std::move(hot.bytes), hot.index};
}

[[gnu::noinline]] Result GetSlowPath(Core& core, std::string_view key, const ReadOptions& options) {
  QS_RETURN_IF_ERROR(internal::CheckProcess());  // No thread of a forked child owns a slot.
  QS_RETURN_IF_ERROR(internal::CheckAge(core, options));
  const uint64_t hash = internal::Hash(key);
  if (internal::IsFilteredOut(core, hash)) return std::nullopt;
  return GetPastFilter(core, key, options, hash);
}

}  // namespace

// GetAnyhow, with no call on the way to "absent".
[[gnu::flatten]] Result Node::Get(std::string_view key, const ReadOptions& options) {
  Core& core = *core_;
  if (core.LimitsAge(options) || key.size() > internal::kMaxInlineHashBytes ||
      !internal::OwnsThreadSlot()) [[unlikely]] {
    return GetSlowPath(core, key, options);
  }
  const uint64_t hash = internal::InlineHash(key);
  if (!core.cache().Excludes(hash)) return GetPastFilter(core, key, options, hash);
  core.counters().IncrementOwn(internal::Counter::kAbsentByFilter);
  return std::nullopt;
}

}  // namespace qs
