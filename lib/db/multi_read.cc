// Reads of several keys at one index. Each tries memory first, at an index for which it needs no
// view. Only if memory lacks an answer does it take a view, and start again if that is at another.
#include <utility>

#include "lib/db/pending_items.h"
#include "lib/db/read_path.h"
#include "lib/db/spare_buffers.h"
#include "lib/memory/group_lookup.h"
#include "lib/util/status.h"
#include "lib/util/test_point.h"

namespace qs::internal {
namespace {

// An Output takes the answers of a MultiGet. A value is first put into Buffer(i), in kForm, and
// becomes the answer through SetFound.
class StoredOutput {
 public:
  static constexpr Form kForm = Form::kStored;

  explicit StoredOutput(std::vector<StoredItem>& items) : items_(items) {}

  std::string& Buffer(size_t i) { return items_[i].entry.emplace().bytes; }
  void SetFound(size_t i, const ValueId& id) {
    items_[i].entry = ToStoredEntry(std::move(items_[i].entry->bytes), id);
  }
  void Set(size_t i, StoredEntry entry) { items_[i].entry = std::move(entry); }
  void SetAbsent(size_t i) { items_[i].entry.reset(); }
  bool found(size_t i) const { return items_[i].entry.has_value(); }

 private:
  std::vector<StoredItem>& items_;
};

class DecodedOutput {
 public:
  static constexpr Form kForm = Form::kDecoded;

  // If the caller is going to `reuse` the entries, no buffer of theirs is freed.
  DecodedOutput(std::vector<std::optional<Entry>>& entries, size_t count, bool reuse)
      : entries_(entries), reuse_(reuse) {
    for (size_t i = count; i < entries.size(); ++i) SetAbsent(i);
    entries.resize(count);
  }

  std::string& Buffer(size_t i) {
    if (!entries_[i]) {
      entries_[i].emplace();
      if (reuse_) entries_[i]->value = TakeSpareBuffer();
    }
    return entries_[i]->value;
  }
  void SetFound(size_t i, const ValueId& id) { entries_[i]->index = id.index; }
  void Set(size_t i, StoredEntry entry) {
    entries_[i] = Entry{std::move(entry.bytes), entry.index};
  }
  void SetAbsent(size_t i) {
    if (entries_[i] && reuse_) KeepSpareBuffer(std::move(entries_[i]->value));
    entries_[i].reset();
  }
  bool found(size_t i) const { return entries_[i].has_value(); }

 private:
  std::vector<std::optional<Entry>>& entries_;
  const bool reuse_;
};

void ExpectUse(Core& core, uint64_t hash) {
  if (core.value_source() != nullptr) core.value_source()->Prefetch(hash);
}

// What memory made of the keys of a MultiGet.
struct Tally {
  uint64_t absent = 0;
  uint64_t found = 0;
  uint64_t value_bytes = 0;
  std::vector<size_t> cold;  // The positions of the others, ascending.
};

// Gives up once the answer is too large.
template <typename Key, typename Output>
[[gnu::flatten]] Tally RecallAll(Core& core, const ReadPoint& point, std::span<const Key> keys,
                                 const ReadOptions& options, Output& out) {
  const ReadCache& cache = core.cache();
  Tally tally;
  const auto absent = [&](size_t i) {
    out.SetAbsent(i);
    ++tally.absent;
  };
  const auto find = [&](size_t i, uint64_t hash) {
    ValueId id;
    if (!FindInTableAt(core, point, keys[i], hash, Output::kForm, options.fill_cache, out.Buffer(i),
                       id)) {
      out.SetAbsent(i);
      tally.cold.push_back(i);
      return true;
    }
    out.SetFound(i, id);
    NoteUse(core, hash, options);
    ++tally.found;
    return (tally.value_bytes += id.length) <= kMaxAnswerBytes;
  };
  const auto expect = [&core](uint64_t hash) { ExpectUse(core, hash); };
  const bool whole =
      LookUpEach(cache.filter().lookup(), cache.values(), keys, point.index, absent, expect, find);
  if (!whole || cache.StillIs(point.era)) return tally;
  QS_TEST_POINT("a resync overlaps a MultiGet");
  tally = {};
  for (size_t i = 0; i < keys.size(); ++i) {
    out.SetAbsent(i);
    tally.cold.push_back(i);
  }
  return tally;
}

template <typename Key, typename Output>
absl::Status ReadColdKeys(Core& core, SharedView& shared, const View& view,
                          std::span<const Key> keys, const Tally& tally, const ReadOptions& options,
                          Output& out) {
  AnswerSize size;
  QS_RETURN_IF_ERROR(size.Add(tally.value_bytes));
  PendingItems pending;
  pending.Reserve(tally.cold.size());
  for (const size_t i : tally.cold) {
    QS_ASSIGN_OR_RETURN(Lookup found,
                        FindOnDisk(core, *view.database, &view, keys[i], Hash(keys[i]), options));
    QS_RETURN_IF_ERROR(size.Add(found.id().value_or(ValueId()).length));
    QS_RETURN_IF_ERROR(CheckStillWanted());
    pending.Add(std::string(keys[i]), std::move(found));
  }
  QS_ASSIGN_OR_RETURN(std::vector<StoredItem> items,
                      pending.Complete(core, *view.database, FetchContext::Of(options),
                                       Deadline::After(options.timeout)));
  for (size_t n = 0; n < items.size(); ++n) {
    const std::string& key = items[n].key;
    std::optional<StoredEntry>& entry = items[n].entry;
    if (!entry) continue;
    QS_RETURN_IF_ERROR(
        Deliver(core, key, Hash(key), Output::kForm, options.fill_cache, shared.ticket(), *entry));
    out.Set(tally.cold[n], *std::move(entry));
  }
  return absl::OkStatus();
}

// Returns the index of the answers.
template <typename Key, typename Output>
absl::StatusOr<Index> ReadAll(Core& core, SharedView* view, std::span<const Key> keys,
                              const ReadOptions& options, Output out) {
  if (view == nullptr) QS_RETURN_IF_ERROR(CheckAge(core, options));
  QS_ASSIGN_OR_RETURN(ReadPoint point, view != nullptr ? view->point() : CurrentPoint(core));
  QS_TEST_POINT("a MultiGet has its index");
  Tally tally = RecallAll(core, point, keys, options, out);
  std::shared_ptr<SharedView> current;
  if (!tally.cold.empty() && view == nullptr) {
    QS_ASSIGN_OR_RETURN(current, SharedView::Current(core));
    view = current.get();
    // A view that is taken during a resync may show the new data under the old era.
    if (std::exchange(point, view->point()) != view->point() || !core.cache().StillIs(point.era)) {
      QS_TEST_POINT("a MultiGet starts again at a later index");
      tally = RecallAll(core, point, keys, options, out);
    }
  }
  if (tally.value_bytes > kMaxAnswerBytes) return AnswerSize().Add(tally.value_bytes);

  core.counters().Increment(Counter::kAbsentByFilter, tally.absent);
  core.counters().Increment(Counter::kHotHits, tally.found);
  if (core.options().on_access) {
    for (size_t i = 0; i < keys.size(); ++i) {
      if (out.found(i)) NoteAccess(core, keys[i], Hash(keys[i]));
    }
  }
  if (tally.cold.empty()) return point.index;
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<View> pinned, view->pinned().Use());
  QS_RETURN_IF_ERROR(ReadColdKeys(core, *view, *pinned, keys, tally, options, out));
  return point.index;
}

// The answer of a GetFirst, but for the value.
struct First {
  std::optional<size_t> position = {};
  ValueId id = {};
  bool fetched = false;
  Index index = 0;
};

template <typename Key>
[[gnu::noinline]] absl::StatusOr<First> FindFirstAtView(Core& core, std::span<const Key> keys,
                                                        const ReadOptions& options, Form form,
                                                        std::string& bytes) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<SharedView> view, SharedView::Current(core));
  const ReadPoint& point = view->point();
  for (size_t i = 0; i < keys.size(); ++i) {
    const uint64_t hash = Hash(keys[i]);
    ValueId id;
    const Recalled recalled =
        Recall(core, point, keys[i], hash, form, options.fill_cache, bytes, id);
    if (recalled == Recalled::kAbsent) continue;
    if (recalled == Recalled::kFound) {
      NoteFound(core, keys[i], hash, options);
      return First{i, id, false, point.index};
    }
    QS_ASSIGN_OR_RETURN(std::optional<StoredEntry> entry,
                        ReadCold(core, view.get(), keys[i], hash, options, form));
    if (!entry) continue;
    bytes = std::move(entry->bytes);
    return First{i, ValueId::Of(*entry), entry->fetched, point.index};
  }
  return First{.index = point.index};
}

template <typename Key>
absl::StatusOr<First> FindFirst(Core& core, std::span<const Key> keys, const ReadOptions& options,
                                Form form, std::string& bytes) {
  QS_RETURN_IF_ERROR(CheckAge(core, options));
  QS_ASSIGN_OR_RETURN(const ReadPoint point, CurrentPoint(core));
  QS_TEST_POINT("a GetFirst has its index");
  uint64_t hash = 0;
  const size_t position = FirstCandidate(core.cache().filter().lookup(), core.cache().values(),
                                         keys, 0, point.index, hash);
  const bool none = position == keys.size();
  if (!none) ExpectUse(core, hash);
  ValueId id;
  const bool known =
      none || FindInTableAt(core, point, keys[position], hash, form, options.fill_cache, bytes, id);
  if (!known || !core.cache().StillIs(point.era)) [[unlikely]] {
    return FindFirstAtView(core, keys, options, form, bytes);
  }
  core.counters().Increment(Counter::kAbsentByFilter, position);
  if (none) return First{.index = point.index};
  core.counters().Increment(Counter::kHotHits);
  NoteFound(core, keys[position], hash, options);
  return First{position, id, false, point.index};
}

}  // namespace

absl::StatusOr<StoredItems> ReadMany(Core& core, const std::vector<std::string>& keys,
                                     const ReadOptions& options, SharedView* view) {
  StoredItems answer{std::vector<StoredItem>(keys.size())};
  for (size_t i = 0; i < keys.size(); ++i) answer.items[i].key = keys[i];
  QS_ASSIGN_OR_RETURN(answer.index,
                      ReadAll(core, view, std::span(keys), options, StoredOutput(answer.items)));
  return answer;
}

absl::StatusOr<Entries> ReadManyDecoded(Core& core, const std::vector<std::string>& keys,
                                        const ReadOptions& options, SharedView* view) {
  Entries answer;
  const DecodedOutput out(answer.entries, keys.size(), /*reuse=*/false);
  QS_ASSIGN_OR_RETURN(answer.index, ReadAll(core, view, std::span(keys), options, out));
  return answer;
}

absl::Status ReadManyInto(Core& core, std::span<const std::string_view> keys,
                          const ReadOptions& options, Entries& out) {
  const DecodedOutput output(out.entries, keys.size(), /*reuse=*/true);
  QS_ASSIGN_OR_RETURN(out.index, ReadAll(core, nullptr, keys, options, output));
  return absl::OkStatus();
}

absl::StatusOr<StoredFirst> ReadFirst(Core& core, const std::vector<std::string>& keys,
                                      const ReadOptions& options) {
  std::string bytes;
  QS_ASSIGN_OR_RETURN(const First first,
                      FindFirst(core, std::span(keys), options, Form::kStored, bytes));
  StoredFirst answer{first.position, {}, first.index};
  if (first.position) answer.entry = ToStoredEntry(std::move(bytes), first.id);
  answer.entry.fetched = first.fetched;
  return answer;
}

[[gnu::flatten]] absl::StatusOr<std::optional<Match>> ReadFirstInto(
    Core& core, std::span<const std::string_view> keys, const ReadOptions& options,
    std::string& value) {
  QS_ASSIGN_OR_RETURN(const First first, FindFirst(core, keys, options, Form::kDecoded, value));
  if (!first.position) return std::nullopt;
  return Match{*first.position, first.id.index};
}

}  // namespace qs::internal
