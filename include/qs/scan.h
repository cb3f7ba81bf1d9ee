// Reading many keys at one index: scans and snapshots.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/types.h"

namespace qs {

// Selects the keys that start with `prefix` and lie in [begin, end), in byte order.
struct ScanOptions {
  std::string prefix = {};
  std::string begin = {};
  std::string end = {};    // Empty for no upper bound.
  uint64_t limit = 0;      // The most keys to return; 0 for all.
  bool keys_only = false;  // Values come back empty, and a proxy fetches nothing.
  // The timeout applies to each call of Scanner::Next. Set `fill_cache` for short scans that are
  // repeated, which are several times faster with it.
  ReadOptions read = {.fill_cache = false};
  bool reverse = false;  // The same range, from its last key down.
};

struct Item {
  std::string key;
  Entry entry;

  bool operator==(const Item&) const = default;
};

// A scan in progress. It shows one index throughout, in bounded memory, and may be paused for as
// long as a Snapshot may be left unused. It reads ahead in proportion to what has been taken from
// it, so it is cheap to stop early. Not thread-safe.
//
// A Client's scanner is one of the server's `max_open_snapshots` until it is destroyed, and needs
// its connection to last. A server keeps at most 1,024 paused scans of large values.
class Scanner {
 public:
  virtual ~Scanner() = default;

  // The next item, or std::nullopt after the last. A scan that cannot finish returns an error,
  // from then on; it never ends early.
  virtual absl::StatusOr<std::optional<Item>> Next() = 0;

  // Next into the caller's item, whose buffers it reuses. It is the faster of the two. After the
  // last item it returns false; then, and after an error, the contents of `item` are unspecified.
  virtual absl::StatusOr<bool> NextInto(Item& item) {
    absl::StatusOr<std::optional<Item>> next = Next();
    if (!next.ok()) return next.status();
    if (!next->has_value()) return false;
    item = **std::move(next);
    return true;
  }

  // Makes the scan go on from the first key of its range at or after `key`, or in reverse from the
  // last at or before it. It may move either way, also after the end. The index stays the same, and
  // `limit` goes on counting. Unimplemented, which leaves the scan where it was, if this scanner or
  // its server cannot seek.
  virtual absl::Status Seek(std::string_view /*key*/) {
    return absl::UnimplementedError("this scanner cannot seek");
  }

  // When the root will delete the key that Next last returned; the infinite future if it has no
  // time to live.
  virtual absl::Time expires() const { return absl::InfiniteFuture(); }

  virtual Index index() const = 0;
};

// One answer for each key asked, in the order asked, all as of `index`.
struct Entries {
  std::vector<std::optional<Entry>> entries;
  Index index = 0;
};

// The data at one index, whatever is written later. Thread-safe.
//
// A snapshot keeps replaced data on disk. So it ends, with OutOfRange, if it is left unused for 30
// s once 256 MiB has been overwritten or deleted since it began, or a quarter of the data if that
// is more. On a proxy, a value that is no longer held locally comes from a replica's history, and
// is OutOfRange once that has expired.
class Snapshot {
 public:
  virtual ~Snapshot() = default;

  virtual Index index() const = 0;
  virtual Result Get(std::string_view key, const ReadOptions& options = {}) = 0;
  virtual absl::StatusOr<Entries> MultiGet(const std::vector<std::string>& keys,
                                           const ReadOptions& options = {}) = 0;
  virtual absl::StatusOr<std::unique_ptr<Scanner>> Scan(const ScanOptions& options = {}) = 0;
};

}  // namespace qs
