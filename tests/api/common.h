// What the black-box tests share. They use the public API and nothing else.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "qs/qs.h"
#include "qs/testing.h"
#include "tests/support/data.h"
#include "tests/support/deployment.h"
#include "tests/support/status.h"

namespace qs::test {

using enum absl::StatusCode;
using absl::Hours;
using absl::Milliseconds;
using absl::Minutes;
using absl::Seconds;
using qs::testing::Cluster;
using ::testing::AnyOf;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

inline constexpr size_t kKiB = size_t{1} << 10;
inline constexpr size_t kMiB = size_t{1} << 20;

// The timeout for what must not happen.
inline constexpr absl::Duration kBriefly = Milliseconds(100);
inline constexpr ReadOptions kPatiently = {.timeout = kPatience};

// `options` for a proxy that keeps no value, so that it fetches for every read.
ProxyOptions Valueless(ProxyOptions options = {});

// Writes Key(prefix, i) = RandomBytes(value_bytes, seed + i) for each i below `count`, a hundred
// to a batch. Returns what it wrote.
Contents Fill(Writer& writer, std::string_view prefix, int count, size_t value_bytes,
              uint64_t seed = 0);

// How many of `expected` a Get finds as they are. Errors do not count, and a wrong answer fails
// the test.
size_t CountReadable(Reader& reader, const Contents& expected);
// The same for a proxy that is cut off. It asks for all at once, since each miss retries a while.
size_t CountHeld(Reader& reader, const Contents& expected);

// A node's Stats name its parent just after it has applied that parent's first data.
bool EventuallyFollows(Reader& follower, const std::string& upstream);

// A proxy sets a replica aside in an outage, and reconnects in the background after it.
bool EventuallyReachesItsReplicas(Reader& proxy);

// A fetch outlasts its readers, until its value is stored or it has run out of retries.
bool EventuallyFetchesNothing(Reader& proxy);

inline NodeStats StatsOf(Reader& reader) { return Must(reader.Stats()); }

// The files under `dir`, as sorted relative paths, and their size in all.
std::vector<std::string> ListFiles(const std::string& dir);
uint64_t DirectoryBytes(const std::string& dir);
void CopyDirectory(const std::string& from, const std::string& to);

// A map kept by a watcher, which checks the order of the events on the way.
class Mirror {
 public:
  explicit Mirror(Reader& reader, const WatchOptions& options = {}, Contents contents = {});

  // Takes events until the cursor has reached the position of `node`.
  void CatchUp(const Node& node);

  const Contents& contents() const { return contents_; }
  Cursor cursor() const { return watcher_->cursor().value_or(Cursor{}); }
  int resets() const { return resets_; }
  // The index of every batch so far.
  const std::vector<Index>& batches() const { return batches_; }

 private:
  void Apply(const WatchEvent& event);

  std::unique_ptr<Watcher> watcher_;
  Contents contents_;
  bool synced_;
  Index index_;
  int resets_ = 0;
  std::vector<Index> batches_;
};

// Collects the answers of GetAsync. Declare it before the reader. Thread-safe.
class Answers {
 public:
  std::function<void(Result)> Callback();
  std::vector<Result> received() const;
  // Waits until there are at least `count`.
  std::vector<Result> Await(size_t count) const;

 private:
  mutable std::mutex mutex_;
  std::vector<Result> received_;
};

}  // namespace qs::test
