// Node's reads of one key, arranged for absent keys. A processor overlaps the cache misses of as
// many lookups as fit in its window of instructions, so each instruction on their path costs far
// more than a cycle.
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

// Each call has an Answer type, the Answer for an absent key, and a way to go on past the filter.
// Those that need a buffer get it in `Extra`.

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
    std::string own_key;  // If it lies in `value`, as when a caller follows an alias.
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

// No thread of a forked child owns a slot.
bool NeedsNoCheck(std::string_view key) {
  return key.size() <= internal::kMaxInlineHashBytes && internal::OwnsThreadSlot();
}

// ReadWithAllChecks once they have been made, with no call on the way to "absent".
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
