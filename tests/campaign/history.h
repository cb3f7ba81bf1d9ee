// What the root holds at every index, known without asking the root.
//
// Each write is planned for one index and is conditional on the write before it, so it commits at
// that index or not at all, however often it is tried and whatever becomes of the replies. A write
// with a short time to live leaves the next index to the root's own delete, and the write after
// that is conditional on the delete too.
#pragma once

#include <compare>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "lib/util/runtime.h"
#include "qs/batch.h"
#include "qs/watch.h"
#include "tests/campaign/dice.h"
#include "tests/campaign/keys.h"

namespace qs::campaign {

// A place in the history. On one node it never falls, in this order.
struct Point {
  uint64_t generation = 1;
  Index index = 0;

  auto operator<=>(const Point&) const = default;
};
std::string ToString(Point point);

// On the clock by which the nodes reckon their ages.
inline absl::Duration Now() { return internal::Runtime::System().Uptime(); }

// What a node said of one key.
using Answer = Change;

struct WriteMix {
  size_t usual_value_bytes = 300;  // At most.
  size_t large_value_bytes = 20'000;
  uint64_t large_one_in = 40;
  // Times to live and deletes by prefix, which nodes of format 1 lack.
  bool format_2 = false;
};

// The first writes fill in all but the busy keys. Thread-safe.
class History {
 public:
  explicit History(uint64_t seed, const WriteMix& mix = {});

  struct Planned {
    Point point;
    Batch batch;
    bool expires = false;  // The root will soon follow it with a write of its own.
  };
  // The first write after committed() that is not the root's own, or the one `ahead` of that.
  Planned Plan(Index ahead = 0);
  // Fails if the write got another index, or had been acknowledged before.
  absl::Status Acknowledge(Point planned, Index index);
  // Some node has shown `point`, so the root of its generation has it for good.
  void NoteSeen(Point point);
  // Starts the next generation from `from`, as a promote does.
  void Branch(Point from);

  // The newest write known to have committed, in the newest generation.
  Point committed() const;
  Point AcknowledgedBefore(absl::Duration time) const;

  // Fails, naming the first difference, unless the root gave these answers at `point`.
  absl::Status Compare(Point point, std::span<const Answer> answers, bool keys_only) const;
  // The first index of the generation, from `from` on, at which the root gave this answer.
  std::optional<Index> FirstMatch(Point from, const Answer& answer) const;
  // What the write at `point` changed under `prefix`; none if there is no such write.
  std::optional<std::vector<Change>> Changes(Point point, std::string_view prefix,
                                             bool keys_only) const;
  // Whether `generation` passes through `point`.
  bool Contains(uint64_t generation, Point point) const;

 private:
  struct Version {
    Index index = 0;
    size_t key = 0;
    std::optional<std::string_view> value;  // Part of bytes_.
    absl::Duration ttl = absl::InfiniteDuration();
  };
  struct Write {
    std::string deleted_prefix;  // If not empty, it is deleted before the operations.
    std::vector<Version> operations;
    std::vector<Version> changes;  // Those of the operations that had an effect, by key.
    std::vector<size_t> expiring;  // The keys that the root deletes at the next index.
    bool acknowledged = false;
  };
  using Versions = std::vector<const Version*>;
  struct Timeline {
    std::vector<Write*> writes = {nullptr};  // By index.
    std::vector<Versions> keys = std::vector<Versions>(Keys().size());
  };

  static Versions::const_iterator After(const Versions& versions, Index index);
  static const Version* Current(const Versions& versions, Index index);
  static bool Matches(const Version* version, const Answer& answer, bool keys_only);
  const Timeline* Find(Point point) const;
  std::string_view PickBytes(size_t size);
  std::string_view PickValue();
  void AddFirstValues(Write& write, Index index);
  void AddTimesToLive(Write& write, Index index);
  static void Record(Timeline& timeline, Write& write);
  void Extend(Timeline& timeline);

  const WriteMix mix_;
  const std::string bytes_;
  mutable std::mutex mu_;
  Dice dice_;
  std::deque<Write> writes_;
  std::deque<Timeline> timelines_{1};  // By generation, from 1.
  Point committed_;
  std::vector<std::pair<absl::Duration, Point>> acknowledgements_;
};

}  // namespace qs::campaign
