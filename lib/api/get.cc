// Node's reads of one key, written so that the path to "absent" has as few instructions as
// possible. That path is one cache miss in the key filter. A processor overlaps the misses of as
// many consecutive lookups as fit in its window of instructions, so each extra instruction means
// less overlap, and costs far more than a cycle.
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "lib/db/read_path.h"
#include "lib/util/inline_hash.h"
#include "lib/util/process.h"
#include "lib/util/status.h"
#include "qs/node.h"

namespace qs {
namespace {

using internal::Core;
using internal::Form;
using internal::ValueId;

// Get, TryGet and GetInto share the templates further down, and each has a struct here for what
// differs: the type of its Answer, the Answer for an absent key, and how it reads a key that the
// filter has not ruled out. GetInto's buffer is passed along as `Extra`.

struct GetCall {
  using Answer = Result;
  static Answer Absent() { return std::nullopt; }

  [[gnu::noinline, gnu::flatten]] static Answer PastFilter(Core& core, std::string_view key,
                                                           const ReadOptions& options,
                                                           uint64_t hash) {
    Result result = Entry();
    if (ValueId id; FindHot(core, key, hash, options, Form::kDecoded, (*result)->value, id)) {
      (*result)->index = id.index;
    } else {
      result = ReadColdDecoded(core, nullptr, key, hash, options);
    }
    return result;
  }
};

struct TryGetCall {
  using Answer = std::optional<Result>;
  static Answer Absent() { return Answer(std::in_place, std::nullopt); }

  [[gnu::noinline, gnu::flatten]] static Answer PastFilter(Core& core, std::string_view key,
                                                           const ReadOptions& options,
                                                           uint64_t hash) {
    std::string value;
    if (ValueId id; FindHot(core, key, hash, options, Form::kDecoded, value, id)) {
      return Answer(std::in_place, Entry{std::move(value), id.index});
    }
    if (!core.ready() || core.closed()) {
      QS_RETURN_IF_ERROR(CountIfFails(core, [&] { return core.db().Readable().status(); }));
    }
    return std::nullopt;
  }
};

struct GetIntoCall {
  using Answer = absl::StatusOr<std::optional<Index>>;
  static Answer Absent() { return std::nullopt; }

  [[gnu::noinline, gnu::flatten]] static Answer PastFilter(Core& core, std::string_view key,
                                                           const ReadOptions& options,
                                                           uint64_t hash, std::string& value) {
    // The key may point into `value`, if the caller looks up what its last read returned. It is
    // then copied, since the read overwrites `value`.
    std::string own_key;
    if (std::less_equal<>()(value.data(), key.data()) &&
        std::less<>()(key.data(), value.data() + value.size())) [[unlikely]] {
      key = own_key.assign(key);
    }
    if (ValueId id; FindHot(core, key, hash, options, Form::kDecoded, value, id)) return id.index;
    QS_ASSIGN_OR_RETURN(std::optional<Entry> entry,
                        ReadColdDecoded(core, nullptr, key, hash, options));
    if (!entry) return std::nullopt;
    // The larger buffer is kept, or a later answer from memory might have to allocate.
    if (value.capacity() < entry->value.size()) {
      value = std::move(entry->value);
    } else {
      value = entry->value;
    }
    return entry->index;
  }
};

template <typename Call, typename... Extra>
[[gnu::noinline]] typename Call::Answer ReadWithAllChecks(Core& core, std::string_view key,
                                                          const ReadOptions& options,
                                                          Extra&... extra) {
  QS_RETURN_IF_ERROR(internal::CheckProcess());
  QS_RETURN_IF_ERROR(CountIfFails(core, [&] { return CheckAge(core, options); }));
  const uint64_t hash = internal::Hash(key);
  if (internal::IsFilteredOut(core, hash)) return Call::Absent();
  return Call::PastFilter(core, key, options, hash, extra...);
}

// Whether the key can be hashed inline, and this thread has counters of its own. No thread of a
// forked child has, so this also stands in for CheckProcess.
bool NeedsNoCheck(std::string_view key) {
  return key.size() <= internal::kMaxInlineHashBytes && internal::OwnsThreadSlot();
}

// The fast path, for a read that is known to pass those checks. It reaches "absent" without a call.
template <typename Call, typename... Extra>
typename Call::Answer ReadChecked(Core& core, std::string_view key, const ReadOptions& options,
                                  Extra&... extra) {
  const uint64_t hash = internal::InlineHash(key);
  if (!core.cache().Excludes(hash)) return Call::PastFilter(core, key, options, hash, extra...);
  core.counters().IncrementOwn(internal::Counter::kAbsentByFilter);
  return Call::Absent();
}

template <typename Call, typename... Extra>
[[gnu::noinline, gnu::flatten]] typename Call::Answer ReadWithMaxAge(Core& core,
                                                                     std::string_view key,
                                                                     const ReadOptions& options,
                                                                     Extra&... extra) {
  if (NeedsNoCheck(key) && internal::IsSurelyFresh(core, options)) [[likely]] {
    return ReadChecked<Call>(core, key, options, extra...);
  }
  return ReadWithAllChecks<Call>(core, key, options, extra...);
}

template <typename Call, typename... Extra>
typename Call::Answer ReadOne(Core& core, std::string_view key, const ReadOptions& options,
                              Extra&... extra) {
  if (core.LimitsAge(options) || !NeedsNoCheck(key)) [[unlikely]] {
    return ReadWithMaxAge<Call>(core, key, options, extra...);
  }
  return ReadChecked<Call>(core, key, options, extra...);
}

}  // namespace

[[gnu::flatten]] Result Node::Get(std::string_view key, const ReadOptions& options) {
  return ReadOne<GetCall>(*core_, key, options);
}

[[gnu::flatten]] std::optional<Result> Node::TryGet(std::string_view key,
                                                    const ReadOptions& options) {
  return ReadOne<TryGetCall>(*core_, key, options);
}

[[gnu::flatten]] absl::StatusOr<std::optional<Index>> Node::GetInto(std::string_view key,
                                                                    std::string& value,
                                                                    const ReadOptions& options) {
  return ReadOne<GetIntoCall>(*core_, key, options, value);
}

}  // namespace qs
