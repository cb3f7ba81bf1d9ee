// The records of the meta column, and the keys of the log and history columns.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/types.h"

namespace qs::internal {

// Rewritten by every commit.
struct Head {
  static constexpr std::string_view kKey = "head";

  Index index = 0;
  uint64_t hash = 0;  // Of the entry at `index`.
  uint64_t keys = 0;
  uint64_t logged_bytes = 0;  // Ever appended to this node's log.
  bool ready = false;
  // The time of the entry at `index`. It is not stored, so it is none until the first commit.
  std::optional<int64_t> unix_micros = {};

  static absl::StatusOr<Head> Decode(std::string_view encoded);
  std::string Encode() const;
};

// How far history and log have expired. Compactions drop them only once this record is durable.
struct Watermarks {
  static constexpr std::string_view kKey = "bounds";

  // Commits up to this index are older than the node's retention. What that lets go of depends on
  // the layout: see Database::history_start and Database::window_start.
  Index expired = 0;
  Index log_trimmed = 0;  // Log entries up to it may be gone.

  static absl::StatusOr<Watermarks> Decode(std::string_view encoded);
  std::string Encode() const;

  Watermarks AtLeast(const Watermarks& other) const {
    return {std::max(expired, other.expired), std::max(log_trimmed, other.log_trimmed)};
  }
  bool operator==(const Watermarks&) const = default;
};

// The time of the newest entry that has been trimmed. In a database that is seldom written, that
// entry is still the answer to which index was current yesterday.
struct LogStart {
  static constexpr std::string_view kKey = "start";

  Index trimmed = 0;
  int64_t unix_micros = 0;

  static absl::StatusOr<LogStart> Decode(std::string_view encoded);
  std::string Encode() const;
};

// The last moment at which a follower is known to have had every write, on both of its clocks.
struct SavedFreshness {
  static constexpr std::string_view kKey = "fresh";

  absl::Time wall;
  absl::Duration uptime;

  static absl::StatusOr<SavedFreshness> Decode(std::string_view encoded);
  std::string Encode() const;

  // The age of that moment now. When in doubt it gives the greater age, since the wall clock may
  // have been set and the machine restarted.
  absl::Duration AgeAt(absl::Time wall_now, absl::Duration uptime_now) const;
};

// Dates one commit, by this node's own clock. Retention and the window walk these.
struct CommitTime {
  static constexpr char kPrefix = 't';

  Index index = 0;  // The commit's last entry.
  Index after = 0;  // The last entry before the commit.
  absl::Time time;
  uint64_t logged_before = 0;  // Head::logged_bytes before the commit.

  static std::string Key(Index index);
  static absl::StatusOr<CommitTime> Decode(std::string_view key, std::string_view value);
  std::string Encode() const;

  // A time far in the future counts as old too, or a clock that was once wrong would stop expiry.
  bool OlderThan(absl::Duration age, absl::Time now) const {
    return absl::AbsDuration(now - time) >= age;
  }
  // Whether a compaction may drop it.
  bool Expendable(const Watermarks& watermarks) const;
};

// An entry of the expiry index, which lists the keys that have a time to live in the order in which
// they expire. Roots and replicas keep it, in the same commits as the records.
struct Expiry {
  static constexpr char kPrefix = 'e';
  // The index lies between these two keys.
  static constexpr std::string_view kBegin = "e";
  static constexpr std::string_view kEnd = "f";
  static constexpr int64_t kNever = INT64_MAX;

  int64_t unix_micros = 0;
  std::string_view key;

  static Expiry OfKey(std::string_view meta_key);
  std::string Key() const;
};

// Marks a log entry whose time is earlier than that of the one before, because the root's clock was
// set back. Between two marks the times are in order, so they can be searched by bisection.
struct ClockStep {
  static constexpr char kPrefix = 'c';

  static std::string Key(Index index);
};

inline constexpr std::string_view kLineageKey = "lineage";

std::string LogKey(Index index);
// Starts with the key's length, so that no key's versions lie among another's.
std::string HistoryKey(std::string_view key, Index superseded);
bool IsVersionOf(std::string_view history_key, std::string_view key);
// The key inside a history key.
std::string_view KeyOfVersion(std::string_view history_key);
// The index that ends the key of a commit time, a log entry or a version in history.
Index TrailingIndex(std::string_view key);

}  // namespace qs::internal
