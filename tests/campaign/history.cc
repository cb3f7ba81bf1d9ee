#include "tests/campaign/history.h"

#include <algorithm>
#include <map>

#include "lib/util/hash.h"
#include "lib/util/status.h"
#include "tests/support/data.h"

namespace qs::campaign {
namespace {

constexpr size_t kPoolBytes = size_t{1} << 20;

bool IsNeverWritten(size_t key) { return key % 5 == 4; }
bool IsNeverDeleted(size_t key) { return key % 5 == 0; }

std::string Describe(Index index, std::optional<std::string_view> value) {
  if (!value) return "absent";
  return fmt::format("{} bytes (checksum {:08x}) written at {}", value->size(),
                     internal::Checksum(*value), index);
}

}  // namespace

std::string ToString(Point point) {
  return fmt::format("index {} of generation {}", point.index, point.generation);
}

History::History(uint64_t seed, const WriteMix& mix)
    : mix_(mix),
      bytes_(test::RandomBytes(kPoolBytes / 2, seed) + test::Text(kPoolBytes / 2, seed)),
      dice_(seed) {}

std::string_view History::PickBytes(size_t size) {
  return std::string_view(bytes_).substr(dice_.Below(kPoolBytes - size), size);
}

std::string_view History::PickValue() {
  // The root compresses the large ones, where it can.
  return PickBytes(dice_.OneIn(20)                  ? 0
                   : dice_.OneIn(mix_.large_one_in) ? dice_.Between(4000, mix_.large_value_bytes)
                                                    : dice_.Between(1, mix_.usual_value_bytes));
}

void History::AddFirstValues(Write& write, Index index) {
  constexpr size_t kKeysPerWrite = 10'000;
  constexpr size_t kMostBytes = size_t{8} << 20;  // On average, so that resyncs stay frequent.
  const size_t longest = std::min(mix_.usual_value_bytes, 2 * kMostBytes / Keys().size());
  const size_t end = std::min(Keys().size(), kBusyKeys + index * kKeysPerWrite);
  for (size_t key = kBusyKeys + (index - 1) * kKeysPerWrite; key < end; ++key) {
    if (IsNeverWritten(key)) continue;
    write.operations.push_back({index, key, PickBytes(dice_.Below(longest))});
  }
}

// The values are too long to equal the old ones by chance.
void History::AddTimesToLive(Write& write, Index index) {
  const absl::Duration soon = dice_.Milliseconds(1, 30);
  const absl::Duration never = absl::Hours(1'000'000);
  for (uint64_t left = dice_.Between(1, 4); left > 0; --left) {
    const size_t key = NumberOf(PickKey(dice_));
    if (IsNeverWritten(key) || IsNeverDeleted(key)) continue;
    std::erase(write.expiring, key);
    write.operations.push_back({index, key, PickBytes(64), soon});
    if (dice_.OneIn(2)) {
      write.expiring.push_back(key);
    } else {
      // A later put replaces the time to live, or clears it.
      const absl::Duration ttl = dice_.OneIn(2) ? never : absl::InfiniteDuration();
      write.operations.push_back({index, key, PickBytes(64), ttl});
    }
  }
}

void History::Record(Timeline& timeline, Write& write) {
  const Index index = timeline.writes.size();
  timeline.writes.push_back(&write);
  std::map<size_t, Version> last;
  if (!write.deleted_prefix.empty()) {
    for (const std::string& key : KeysUnder(write.deleted_prefix)) {
      last[NumberOf(key)] = {index, NumberOf(key), std::nullopt};
    }
  }
  for (const Version& operation : write.operations) last[operation.key] = operation;
  for (const auto& [key, version] : last) {
    const Version* old = Current(timeline.keys[key], index);
    const bool same = old != nullptr ? old->value == version.value : !version.value;
    if (!same || Keys()[key] == kHeadKey) write.changes.push_back(version);
  }
  for (const Version& change : write.changes) timeline.keys[change.key].push_back(&change);
}

void History::Extend(Timeline& timeline) {
  const Index index = timeline.writes.size();
  Write& write = writes_.emplace_back();
  AddFirstValues(write, index);
  if (mix_.format_2 && dice_.OneIn(100)) write.deleted_prefix = PickPrefix(dice_);
  for (uint64_t left = dice_.OneIn(50) ? 100 : dice_.Between(1, 6); left > 0; --left) {
    const size_t key = NumberOf(PickKey(dice_));
    if (IsNeverWritten(key)) continue;
    const bool put = IsNeverDeleted(key) || !dice_.OneIn(4);
    write.operations.push_back({index, key, put ? std::optional(PickValue()) : std::nullopt});
  }
  if (mix_.format_2 && dice_.OneIn(100)) AddTimesToLive(write, index);
  write.operations.push_back({index, NumberOf(kHeadKey), PickValue()});
  Record(timeline, write);
  if (write.expiring.empty()) return;

  Write& expiry = writes_.emplace_back();
  for (const size_t key : write.expiring)
    expiry.operations.push_back({index + 1, key, std::nullopt});
  Record(timeline, expiry);
}

History::Planned History::Plan(Index ahead) {
  const std::lock_guard lock(mu_);
  Timeline& timeline = timelines_.back();
  const auto expiring_at = [&](Index index) {
    return index > 0 && !timeline.writes[index]->expiring.empty();
  };
  Index before = 0;  // The last write of the head.
  Index index = committed_.index - (committed_.index > 0 && expiring_at(committed_.index - 1));
  for (Index left = ahead + 1; left > 0; --left) {
    before = index;
    index += expiring_at(before) ? 2 : 1;
    while (timeline.writes.size() <= index) Extend(timeline);
  }
  const Write& write = *timeline.writes[index];
  Planned planned{{committed_.generation, index}, {}, expiring_at(index)};
  planned.batch.RequireIndex(kHeadKey, before);
  if (expiring_at(before))
    planned.batch.RequireAbsent(Keys()[timeline.writes[before]->expiring[0]]);
  if (!write.deleted_prefix.empty()) planned.batch.DeletePrefix(write.deleted_prefix);
  for (const auto& [at, key, value, ttl] : write.operations) {
    value ? planned.batch.Put(Keys()[key], *value, ttl) : planned.batch.Delete(Keys()[key]);
  }
  return planned;
}

absl::Status History::Acknowledge(Point planned, Index index) {
  const std::lock_guard lock(mu_);
  if (index != planned.index) {
    return absl::InternalError(
        fmt::format("the write for {} was given index {}", ToString(planned), index));
  }
  if (std::exchange(Find(planned)->writes[index]->acknowledged, true)) {
    return absl::InternalError(ToString(planned) + " committed twice, so it was lost once");
  }
  committed_ = std::max(committed_, planned);
  if (acknowledgements_.empty() || acknowledgements_.back().second < planned) {
    acknowledgements_.emplace_back(Now(), planned);
  }
  return absl::OkStatus();
}

void History::NoteSeen(Point point) {
  const std::lock_guard lock(mu_);
  if (Find(point) != nullptr) committed_ = std::max(committed_, point);
}

void History::Branch(Point from) {
  const std::lock_guard lock(mu_);
  Timeline& branch = timelines_.emplace_back(timelines_[from.generation - 1]);
  // The new root deletes the same expired keys at the same index.
  const Index last = from.index + (from.index > 0 && !branch.writes[from.index]->expiring.empty());
  branch.writes.resize(last + 1);
  for (Versions& versions : branch.keys) versions.erase(After(versions, last), versions.end());
  committed_ = {timelines_.size(), from.index};
}

Point History::committed() const {
  const std::lock_guard lock(mu_);
  return committed_;
}

Point History::AcknowledgedBefore(absl::Duration time) const {
  const std::lock_guard lock(mu_);
  const auto after = std::partition_point(acknowledgements_.begin(), acknowledgements_.end(),
                                          [&](const auto& ack) { return ack.first < time; });
  return after == acknowledgements_.begin() ? Point() : std::prev(after)->second;
}

const History::Timeline* History::Find(Point point) const {
  if (point.generation == 0 || point.generation > timelines_.size()) return nullptr;
  const Timeline& timeline = timelines_[point.generation - 1];
  return point.index < timeline.writes.size() ? &timeline : nullptr;
}

History::Versions::const_iterator History::After(const Versions& versions, Index index) {
  if (versions.empty() || versions.back()->index <= index) return versions.end();
  return std::partition_point(versions.begin(), versions.end(),
                              [&](const Version* version) { return version->index <= index; });
}

const History::Version* History::Current(const Versions& versions, Index index) {
  const auto after = After(versions, index);
  return after == versions.begin() ? nullptr : *std::prev(after);
}

bool History::Matches(const Version* version, const Answer& answer, bool keys_only) {
  if (version == nullptr || !version->value) return !answer.entry;
  return answer.entry && answer.entry->index == version->index &&
         answer.entry->value == (keys_only ? "" : *version->value);
}

absl::Status History::Compare(Point point, std::span<const Answer> answers, bool keys_only) const {
  const std::lock_guard lock(mu_);
  const Timeline* timeline = Find(point);
  if (timeline == nullptr) return absl::InternalError(ToString(point) + " was never written");
  for (const Answer& answer : answers) {
    const size_t key = NumberOf(answer.key);
    const Version* held = key < Keys().size() ? Current(timeline->keys[key], point.index) : nullptr;
    if (Matches(held, answer, keys_only)) continue;
    return absl::InternalError(fmt::format(
        "key {} was answered as {}, but at {} it is {}", internal::Quote(answer.key),
        answer.entry ? Describe(answer.entry->index, answer.entry->value) : "absent",
        ToString(point), held != nullptr ? Describe(held->index, held->value) : "absent"));
  }
  return absl::OkStatus();
}

std::optional<Index> History::FirstMatch(Point from, const Answer& answer) const {
  const size_t key = NumberOf(answer.key);
  const std::lock_guard lock(mu_);
  const Timeline* timeline = Find(from);
  if (timeline == nullptr) return std::nullopt;
  const Versions& versions = timeline->keys.at(key);
  if (Matches(Current(versions, from.index), answer, false)) return from.index;
  for (auto it = After(versions, from.index); it != versions.end(); ++it) {
    if (Matches(*it, answer, false)) return (*it)->index;
  }
  return std::nullopt;
}

std::optional<std::vector<Change>> History::Changes(Point point, std::string_view prefix,
                                                    bool keys_only) const {
  const std::lock_guard lock(mu_);
  const Timeline* timeline = Find(point);
  if (timeline == nullptr || point.index == 0) return std::nullopt;
  std::vector<Change> changes;
  for (const auto& [index, key, value, ttl] : timeline->writes[point.index]->changes) {
    if (!Keys()[key].starts_with(prefix)) continue;
    changes.push_back({Keys()[key], std::nullopt});
    if (value) changes.back().entry = Entry{std::string(keys_only ? "" : *value), index};
  }
  return changes;
}

bool History::Contains(uint64_t generation, Point point) const {
  const std::lock_guard lock(mu_);
  const Timeline* ours = Find({generation, point.index});
  const Timeline* theirs = Find(point);
  return ours != nullptr && theirs != nullptr &&
         ours->writes[point.index] == theirs->writes[point.index];
}

}  // namespace qs::campaign
