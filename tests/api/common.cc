#include "tests/api/common.h"

#include <algorithm>
#include <filesystem>
#include <utility>

namespace qs::test {

namespace fs = std::filesystem;

ProxyOptions Valueless(ProxyOptions options) {
  options.cache = {.soft_limit_bytes = 0, .hard_limit_bytes = 0, .window = absl::ZeroDuration()};
  options.node.hot_table_bytes = 0;
  return options;
}

Contents Fill(Writer& writer, std::string_view prefix, int count, size_t value_bytes,
              uint64_t seed) {
  constexpr int kBatchKeys = 100;
  Contents written;
  for (int first = 0; first < count; first += kBatchKeys) {
    Batch batch;
    for (int i = first; i < std::min(count, first + kBatchKeys); ++i) {
      batch.Put(Key(prefix, i), RandomBytes(value_bytes, seed + i));
    }
    const Index index = Must(writer.Write(batch));
    for (const auto& [key, value] : batch.operations()) written[key] = {*value, index};
  }
  return written;
}

size_t CountReadable(Reader& reader, const Contents& expected) {
  size_t readable = 0;
  for (const auto& [key, entry] : expected) {
    const Result result = reader.Get(key, kPatiently);
    if (!result.ok()) continue;
    EXPECT_THAT(result, Holds(entry.value, entry.index)) << key;
    ++readable;
  }
  return readable;
}

size_t CountHeld(Reader& reader, const Contents& expected) {
  std::map<std::string, Answers> answers;
  for (const auto& [key, entry] : expected) {
    reader.GetAsync(key, {.timeout = kPatience, .fill_cache = false}, answers[key].Callback());
  }
  size_t held = 0;
  for (const auto& [key, entry] : expected) {
    const Result result = answers[key].Await(1).at(0);
    EXPECT_THAT(result, AnyOf(Holds(entry.value, entry.index), StatusIs(kUnavailable))) << key;
    held += result.ok() ? 1 : 0;
  }
  return held;
}

bool EventuallyFollows(Reader& follower, const std::string& upstream) {
  return Eventually([&] {
    const NodeStats stats = StatsOf(follower);
    return stats.upstream == upstream && stats.upstream_error.empty();
  });
}

bool EventuallyReachesItsReplicas(Reader& proxy) {
  return Eventually(
      [&] { return std::ranges::all_of(StatsOf(proxy).replicas, &ReplicaHealth::healthy); });
}

bool EventuallyFetchesNothing(Reader& proxy) {
  return Eventually([&] { return StatsOf(proxy).fetch_bytes_in_flight == 0; });
}

std::vector<std::string> ListFiles(const std::string& dir) {
  std::vector<std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(dir)) {
    if (entry.is_regular_file()) files.push_back(entry.path().lexically_relative(dir));
  }
  std::sort(files.begin(), files.end());
  return files;
}

uint64_t DirectoryBytes(const std::string& dir) {
  uint64_t bytes = 0;
  for (const std::string& file : ListFiles(dir)) {
    std::error_code removed_meanwhile;
    const uint64_t size = fs::file_size(fs::path(dir) / file, removed_meanwhile);
    if (!removed_meanwhile) bytes += size;
  }
  return bytes;
}

void CopyDirectory(const std::string& from, const std::string& to) {
  fs::copy(from, to, fs::copy_options::recursive);
}

Mirror::Mirror(Reader& reader, const WatchOptions& options, Contents contents)
    : watcher_(Must(reader.Watch(options))),
      contents_(std::move(contents)),
      synced_(options.after.has_value()),
      index_(options.after.value_or(Cursor{}).index) {}

void Mirror::CatchUp(const Node& node) {
  const Position goal = node.position();
  const absl::Time deadline = absl::Now() + kPatience;
  while (!synced_ || cursor().generation != goal.generation || cursor().index < goal.index) {
    const absl::StatusOr<WatchEvent> event = watcher_->Next(Milliseconds(20));
    if (event.ok()) {
      Apply(*event);
    } else if (!absl::IsDeadlineExceeded(event.status()) || absl::Now() > deadline) {
      Must(event.status());
    }
  }
}

void Mirror::Apply(const WatchEvent& event) {
  switch (event.kind) {
    case WatchEvent::Kind::kReset:
      contents_.clear();
      synced_ = false;
      ++resets_;
      break;
    case WatchEvent::Kind::kContents:
      EXPECT_FALSE(synced_) << "contents without a reset";
      break;
    case WatchEvent::Kind::kSynced:
      EXPECT_FALSE(synced_) << "synced twice";
      synced_ = true;
      index_ = event.cursor.index;
      break;
    case WatchEvent::Kind::kBatch:
      EXPECT_TRUE(synced_) << "a batch among the contents";
      EXPECT_GT(event.cursor.index, index_);
      EXPECT_FALSE(event.changes.empty());
      index_ = event.cursor.index;
      batches_.push_back(index_);
      break;
  }
  std::string previous;
  for (const auto& [key, entry] : event.changes) {
    EXPECT_LT(std::exchange(previous, key), key);
    if (entry) {
      contents_[key] = *entry;
    } else {
      contents_.erase(key);
    }
  }
}

std::function<void(Result)> Answers::Callback() {
  return [this](Result result) {
    const std::lock_guard lock(mutex_);
    received_.push_back(std::move(result));
  };
}

std::vector<Result> Answers::received() const {
  const std::lock_guard lock(mutex_);
  return received_;
}

std::vector<Result> Answers::Await(size_t count) const {
  EXPECT_TRUE(Eventually([&] { return received().size() >= count; }));
  return received();
}

}  // namespace qs::test
