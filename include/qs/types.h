// The values that every part of the API exchanges.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace qs {

// The root numbers its batches 1, 2, 3, ... without gaps. Index 0 is the empty database.
using Index = uint64_t;

// Keys and values are any bytes. A key has at least one. A batch's size is the sum of its keys,
// values and condition keys.
inline constexpr size_t kMaxKeyBytes = size_t{4} << 10;
inline constexpr size_t kMaxValueBytes = size_t{16} << 20;
inline constexpr size_t kMaxBatchBytes = size_t{64} << 20;
inline constexpr size_t kMaxMessageBytes = size_t{4} << 10;
inline constexpr size_t kMaxPrefixConditions = 64;
// The stored size of the values that one batch overwrites, deletes or has conditions on. Every
// node holds them in memory while it moves them into history.
inline constexpr size_t kMaxReplacedBytes = size_t{512} << 20;
// The most that one MultiGet or History returns, or Diff holds in keys; beyond it they fail with
// ResourceExhausted.
inline constexpr size_t kMaxAnswerBytes = size_t{1} << 30;

// The name of a server's database when none is given.
inline constexpr std::string_view kDefaultDatabase = "default";

enum class Role : uint8_t { kRoot, kReplica, kProxy };

// "root", "replica" or "proxy".
std::string_view RoleName(Role role);

// A place in the history, valid on every node of the database. Save it to resume a watch.
struct Cursor {
  uint64_t generation = 0;
  Index index = 0;
  // Tells this history from that of another database at the same generation and index. 0 skips
  // that check.
  uint64_t epoch = 0;

  bool operator==(const Cursor&) const = default;
};

struct Entry {
  std::string value;
  Index index = 0;  // The write that set the value.

  bool operator==(const Entry&) const = default;
};

// An error, absent (std::nullopt) or found. An error never stands for absent, nor the reverse.
using Result = absl::StatusOr<std::optional<Entry>>;

// Which of several keys was found.
struct Match {
  size_t position = 0;  // Among the keys that were asked for.
  Index index = 0;      // The write that set its value.

  bool operator==(const Match&) const = default;
};

struct ReadOptions {
  // The longest that the read may wait for the network. Then it fails with DeadlineExceeded.
  absl::Duration timeout = absl::Seconds(5);
  // Fail with Unavailable if the node's view of the root may be older than this.
  absl::Duration max_age = absl::InfiniteDuration();
  // Whether the value may be kept in memory and, on a proxy, on disk.
  bool fill_cache = true;
  // A W3C trace context. Each node that the read reaches names it in its debug log. It need live
  // only until the call returns, and a malformed one is ignored.
  std::string_view traceparent = {};
};

enum class Encoding : uint8_t { kRaw = 0, kZstd = 1 };

// A value as the root encoded it, for hosts that pass values on without decoding them.
struct StoredEntry {
  std::string bytes;  // One zstd frame if `encoding` is kZstd.
  Index index = 0;
  Encoding encoding = Encoding::kRaw;
  uint32_t length = 0;    // Of the decoded value.
  uint32_t checksum = 0;  // Of `bytes`.
  bool fetched = false;   // A proxy asked a replica for it during this read.
};
using StoredResult = absl::StatusOr<std::optional<StoredEntry>>;

// Returns DataLoss unless the bytes decode to exactly the recorded length.
absl::StatusOr<Entry> Decode(StoredEntry stored);

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };

// Receives one line at a time, from any thread. It must not call the library.
using Logger = std::function<void(LogLevel, std::string_view)>;

}  // namespace qs
