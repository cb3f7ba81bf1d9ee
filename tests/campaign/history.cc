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

// Keys().size() for a key that is not one of them.
size_t NumberOf(std::string_view key) {
  const auto found = std::lower_bound(Keys().begin(), Keys().end(), key);
  return found != Keys().end() && *found == key ? found - Keys().begin() : Keys().size();
}

std::string Describe(Index index, std::optional<std::string_view> value) {
  if (!value) return "absent";
  return fmt::format("{} bytes (checksum {:08x}) written at {}", value->size(),
                     internal::Checksum(*value), index);
}

}  // namespace

std::string ToString(Point point) {
  return fmt::format("index {} of generation {}", point.index, point.generation);
}

const std::vector<std::string>& Keys() {
  static const std::vector<std::string> keys = [] {
    std::vector<std::string> all;
    for (const char* prefix : {"a/", "b/", "c/"}) {
      for (int i = 100; i < 200; ++i) {
        all.push_back(prefix + std::to_string(i));
        all.push_back(all.back() + '\0');
      }
    }
    all.emplace_back(kHeadKey);
    return all;
  }();
  return keys;
}

std::span<const std::string> KeysUnder(std::string_view prefix) {
  const auto first = std::lower_bound(Keys().begin(), Keys().end(), prefix);
  return {first, std::partition_point(first, Keys().end(), [&](const std::string& key) {
            return key.starts_with(prefix);
          })};
}

const std::string& PickKey(Dice& dice) {
  // The stride reaches every prefix and every kind of key, and starts at the head.
  return dice.OneIn(2) ? Keys()[Keys().size() - 1 - 37 * dice.Below(16)] : dice.Pick(Keys());
}

History::History(uint64_t seed)
    : bytes_(test::RandomBytes(kPoolBytes / 2, seed) + test::Text(kPoolBytes / 2, seed)),
      dice_(seed) {}

std::string_view History::PickValue() {
  // The root compresses the large ones, where it can.
  const size_t size = dice_.OneIn(20)   ? 0
                      : dice_.OneIn(40) ? dice_.Between(4000, 20'000)
                                        : dice_.Between(1, 300);
  return std::string_view(bytes_).substr(dice_.Below(kPoolBytes - size), size);
}

void History::Extend(Timeline& timeline) {
  const Index index = timeline.writes.size();
  const size_t head = NumberOf(kHeadKey);
  Write& write = *timeline.writes.emplace_back(&writes_.emplace_back());
  for (uint64_t left = dice_.OneIn(50) ? 100 : dice_.Between(1, 6); left > 0; --left) {
    const size_t key = NumberOf(PickKey(dice_));
    if (IsNeverWritten(key)) continue;
    const bool put = IsNeverDeleted(key) || !dice_.OneIn(4);
    write.operations.push_back({index, key, put ? std::optional(PickValue()) : std::nullopt});
  }
  write.operations.push_back({index, head, PickValue()});

  std::map<size_t, Version> last;
  for (const Version& operation : write.operations) last[operation.key] = operation;
  for (const auto& [key, version] : last) {
    const Version* old = Current(timeline.keys[key], index);
    const bool same = old != nullptr ? old->value == version.value : !version.value;
    if (!same || key == head) write.changes.push_back(version);
  }
  for (const Version& change : write.changes) timeline.keys[change.key].push_back(&change);
}

History::Planned History::Plan(Index ahead) {
  const std::lock_guard lock(mu_);
  Planned planned{{committed_.generation, committed_.index + 1 + ahead}, {}};
  Timeline& timeline = timelines_.back();
  while (timeline.writes.size() <= planned.point.index) Extend(timeline);
  planned.batch.RequireIndex(kHeadKey, planned.point.index - 1);
  for (const auto& [index, key, value] : timeline.writes[planned.point.index]->operations) {
    value ? planned.batch.Put(Keys()[key], *value) : planned.batch.Delete(Keys()[key]);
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
  branch.writes.resize(from.index + 1);
  for (Versions& versions : branch.keys)
    versions.erase(After(versions, from.index), versions.end());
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
  for (const auto& [index, key, value] : timeline->writes[point.index]->changes) {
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
