// Archive objects and a read cache's files that are flipped, cut, deleted or put back.
#include <fcntl.h>

#include <atomic>
#include <map>
#include <random>

#include "lib/util/files.h"
#include "tests/archive/archive_fixture.h"

namespace qs::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AnyOf;
using ::testing::HasSubstr;

enum class Harm : uint8_t { kFlip, kCut, kDelete, kOlderCopy };
constexpr Harm kHarms[] = {Harm::kFlip, Harm::kCut, Harm::kDelete, Harm::kOlderCopy};

class ArchiveDamage : public Archive {
 protected:
  // The file keeps its time, as it would if the disk had done this.
  void Inflict(Harm harm, const std::string& path, const std::string& older) {
    std::string bytes = harm == Harm::kOlderCopy ? older : ReadFile(path);
    if (harm == Harm::kDelete) return static_cast<void>(fs::remove(path));
    if (harm == Harm::kFlip && !bytes.empty()) {
      char& byte = bytes[random_() % bytes.size()];
      byte = static_cast<char>(byte ^ (1 << random_() % 8));
    }
    if (harm == Harm::kCut && !bytes.empty()) bytes.resize(random_() % bytes.size());
    const std::string draft = WriteFile(dir_ / "draft", bytes);
    fs::last_write_time(draft, fs::last_write_time(path));
    fs::rename(draft, path);
  }

  // It checks the archive every 120 ms.
  std::unique_ptr<Store> OpenWatchfulRoot(const std::string& name = "root") {
    const auto log = [this](LogLevel /*level*/, std::string_view line) {
      if (line.starts_with("restoring from") && line.ends_with("works again")) ++mended_;
    };
    return Must(Store::Open({.dir = dir_ / name,
                             .node = {.log = log},
                             .archive = {.url = url_, .interval = absl::Milliseconds(2)}}));
  }

  // As a publisher holds it to replace CURRENT.
  internal::File LockCurrent() const {
    internal::File lock = Must(internal::File::Open(folder_ + "+lock", O_RDWR));
    EXPECT_TRUE(Eventually([&] { return lock.TryLock().ok(); }));
    return lock;
  }

  // The object of this kind that the newest index needs.
  std::string Needed(const std::string& kind) const {
    const internal::Manifest current = Current();
    if (kind == "CURRENT") return kind;
    if (kind == "log") return current.log.back().Name();
    if (kind == "page") return current.previous.value_or(internal::ObjectId()).Name();
    if (kind == "snapshot") return current.snapshot.Name();
    const auto part = Must(internal::SnapshotIndex::Decode(Must(internal::ReadObject(
                               *bucket_, current.snapshot, {internal::CancellationToken()}))))
                          .parts.at(0);
    return (kind == "keys" ? part.keys : part.values).Name();
  }

  static bool Failing(Store& root) { return Must(root.Stats()).archive_failing == 1; }

  // Change it with --gtest_random_seed=N.
  std::mt19937_64 random_{static_cast<uint64_t>(GTEST_FLAG_GET(random_seed))};
  std::atomic<int> mended_ = 0;
};

class ArchiveSweep : public ArchiveDamage, public ::testing::WithParamInterface<const char*> {};

TEST_P(ArchiveSweep, NoAnswerIsWrongAndAnIdlePublisherMendsIt) {
  const std::string kind = GetParam();
  Put(*Must(Store::Open({.dir = dir_ / "root"})), "text", Text(1000, 1));
  auto root = OpenWatchfulRoot();
  std::map<Index, Digest> digests;
  const auto write = [&] {
    const Digest digest = Publish(*root, Text(100, random_()));
    return digests[digest.index] = digest;
  };
  write();
  const auto follower = Follow("follower");
  for (const bool running : {true, false}) {
    for (const Harm harm : kHarms) {
      SCOPED_TRACE(::testing::Message() << "running " << running << ", harm " << int(harm));
      // An immutable object has no older copy, so it gets the bytes of an earlier CURRENT.
      const std::string older = ReadFile(folder_ + "CURRENT");
      Digest newest = write();
      if (kind == "page") {
        // Turns the page as a full CURRENT does, which would take 64 writes.
        const internal::File lock = LockCurrent();
        internal::Manifest current = Current();
        current.previous =
            Must(internal::WriteObject(*bucket_, {internal::ObjectKind::kPage, 1, current.index},
                                       current.Encode(), {internal::CancellationToken()}));
        current.continues = true;
        current.after = current.index;
        current.log.clear();
        ++current.sequence;
        WriteFile(folder_ + "CURRENT", current.Seal());
      }
      if (!running) root.reset();
      const int mended = mended_;
      const std::string name = Needed(kind);
      {
        // Until this ends nothing can be mended, so the restore meets the damage.
        const internal::File lock = LockCurrent();
        Inflict(harm, folder_ + name, older);
        if (kind == "CURRENT" && harm == Harm::kOlderCopy) {
          EXPECT_EQ(Restored(), newest);
        } else {
          EXPECT_THAT(RestoreTo("failed"),
                      FailsWith(AnyOf(HasSubstr(name), HasSubstr("has no database"))));
        }
      }
      if (!running) root = OpenWatchfulRoot();
      // A node that has just started simply publishes what such a CURRENT lacks.
      const bool seen = running || kind != "CURRENT" || harm == Harm::kFlip || harm == Harm::kCut;
      ASSERT_TRUE(Eventually([&] {
        return (!seen || mended_ > mended) && !Failing(*root) &&
               Must(root->Stats()).archive_index == newest.index;
      }));
      EXPECT_EQ(Restored(), newest);
      const absl::StatusOr<Digest> followed = follower->GetDigest();
      if (followed.ok()) {
        EXPECT_EQ(*followed, digests[followed->index]);
      }
    }
  }
  const Digest last = write();
  ASSERT_OK(follower->WaitFor(last.index, kPatience));
  EXPECT_THAT(follower->GetDigest(), IsOkAndHolds(last));
}

INSTANTIATE_TEST_SUITE_P(Kinds, ArchiveSweep,
                         ::testing::Values("CURRENT", "snapshot", "keys", "values", "log", "page"),
                         [](const auto& test) { return std::string(test.param); });

TEST_F(ArchiveDamage, IsLookedForAtTheStart) {
  auto root = OpenWatchfulRoot();
  const Digest digest = Publish(*root);
  root.reset();
  fs::remove(folder_ + Needed("snapshot"));
  // An hour between rounds: only the check itself can bring the mending about.
  root = Must(
      Store::Open({.dir = dir_ / "root", .archive = {.url = url_, .interval = absl::Hours(1)}}));
  ASSERT_TRUE(Eventually([&] { return fs::exists(folder_ + Needed("snapshot")); }));
  ASSERT_TRUE(Eventually([&] { return !Failing(*root); }));
  EXPECT_GT(Must(root->Stats()).archive_failures, 0);
  EXPECT_EQ(Restored(), digest);
}

TEST_F(ArchiveDamage, AFolderThatIsRemovedIsFilledAgain) {
  auto root = OpenWatchfulRoot();
  const Digest digest = Publish(*root);
  fs::rename(dir_ / "archive", dir_ / "gone");
  ASSERT_TRUE(Eventually([&] { return mended_ > 0 && !Failing(*root); }));
  EXPECT_EQ(Restored(), digest);
}

TEST_F(ArchiveDamage, ALostCurrentCostsNoEarlierIndexWhileThePublisherRuns) {
  auto root = OpenWatchfulRoot();
  Publish(*root);
  const Digest early = Publish(*root);
  Publish(*root);
  {
    const internal::File lock = LockCurrent();
    fs::remove(folder_ + "CURRENT");
  }
  ASSERT_TRUE(Eventually([&] { return mended_ > 0; }));
  EXPECT_EQ(Restored(early.index), early);
}

TEST_F(ArchiveDamage, ARestoreReadsTheLogBeyondACurrentThatWasPutBack) {
  const Digest early = Publish(*OpenRoot("root"));
  const std::string older = ReadFile(folder_ + "CURRENT");
  // Each start of the root begins an epoch that the older CURRENT does not know.
  const Digest middle = Publish(*OpenRoot("root"));
  const std::string last_but_one = Needed("log");
  const Digest newest = Publish(*OpenRoot("root"));
  WriteFile(folder_ + "CURRENT", older);
  EXPECT_EQ(Restored(), newest);
  for (const Digest& digest : {early, middle}) EXPECT_EQ(Restored(digest.index), digest);

  fs::remove(folder_ + last_but_one);
  EXPECT_THAT(RestoreTo("new"), FailsWith(HasSubstr("--at 1")));
  EXPECT_EQ(Restored(early.index), early);
}

TEST_F(ArchiveDamage, ARestoreRefusesTheCurrentOfAnEarlierGeneration) {
  const Digest early = Publish(*OpenRoot("old"));
  const std::string older = ReadFile(folder_ + "CURRENT");
  ASSERT_OK(RestoreTo("root"));
  Publish(*OpenRoot("root"));
  WriteFile(folder_ + "CURRENT", older);
  EXPECT_THAT(RestoreTo("new"), FailsWith(HasSubstr("has index 2 of generation 2")));
  EXPECT_EQ(Restored(early.index), early);
}

TEST_F(ArchiveDamage, GivesTheArchiveToNoDeposedRootAndNoStranger) {
  auto deposed = OpenWatchfulRoot("deposed");
  Publish(*deposed);
  const std::string older = ReadFile(folder_ + "CURRENT");
  ASSERT_THAT(RestoreTo("root"), IsOkAndHolds(2));
  const Digest digest = Publish(*OpenWatchfulRoot());
  ASSERT_TRUE(Eventually([&] { return Failing(*deposed); }));
  const auto is_refused = [&](Store& node) {
    const uint64_t before = Must(node.Stats()).archive_failures;
    return Eventually([&] { return Must(node.Stats()).archive_failures >= before + 3; });
  };
  WriteFile(folder_ + "CURRENT", older);
  EXPECT_TRUE(is_refused(*deposed));
  EXPECT_EQ(ReadFile(folder_ + "CURRENT"), older);
  fs::remove(folder_ + "CURRENT");
  EXPECT_TRUE(is_refused(*deposed));
  EXPECT_FALSE(fs::exists(folder_ + "CURRENT"));
  WriteFile(folder_ + "CURRENT", "damaged");
  deposed.reset();

  // Neither of these has seen a whole CURRENT, and the stranger is ahead of the archive.
  Must(Store::Open({.dir = dir_ / "first"}))->Close();
  Must(Restore(dir_ / "first", dir_ / "stranger", 9));
  for (const char* name : {"deposed", "stranger"}) {
    const auto node = OpenWatchfulRoot(name);
    const bool writes = Must(node->Stats()).deposed_by == 0;
    for (int i = 0; writes && i < 3; ++i) Put(*node, "other", "data");
    EXPECT_TRUE(is_refused(*node));
    EXPECT_EQ(ReadFile(folder_ + "CURRENT"), "damaged") << name;
  }
  OpenWatchfulRoot()->Close();
  EXPECT_EQ(Restored(), digest);
}

TEST_F(ArchiveDamage, ACacheServesOnlyRightBytes) {
  auto root = OpenRoot("root");
  Publish(*root, RandomBytes(300'000, 1));
  const std::string older_current = ReadFile(folder_ + "CURRENT");
  Publish(*root);
  root.reset();
  const ArchiveCacheOptions options{
      .dir = dir_ / "cache", .url = url_, .poll_interval = absl::Milliseconds(10)};
  auto cache = Must(ArchiveCache::Open(options));
  const auto check = [&] {
    for (const std::string& path : Objects()) {
      EXPECT_TRUE(Must(ReadThrough(*cache, path)).bytes == ReadFile(path)) << path;
    }
    EXPECT_TRUE(Eventually([&] {
      absl::StatusOr<ArchiveCache::Current> copy;
      cache->GetCurrent("default", 0, absl::ZeroDuration(), [&](auto got) { copy = got; });
      if (!copy.ok()) return false;
      if (copy->bytes == ReadFile(folder_ + "CURRENT")) return copy->age < kPatience;
      EXPECT_EQ(copy->bytes, older_current);
      EXPECT_EQ(copy->age, absl::InfiniteDuration());
      return false;
    }));
  };
  check();
  cache.reset();  // While it runs, files come and go.
  std::vector<fs::path> files(fs::directory_iterator(options.dir), {});
  std::ranges::sort(files);
  ASSERT_GE(files.size(), 7);
  const std::vector<std::string> others = {ReadFile(files[0]), ReadFile(files[1]),
                                           ReadFile(files[2])};
  cache = Must(ArchiveCache::Open(options));
  for (const bool running : {true, false}) {
    for (const Harm harm : kHarms) {
      for (const fs::path& file : files) {
        SCOPED_TRACE(::testing::Message() << file << running << int(harm));
        if (!fs::exists(file)) continue;  // Only a start brings back the marker.
        if (!running) cache.reset();
        const bool current = file.filename().string().starts_with("CURRENT");
        Inflict(harm, file, current ? older_current : others[random_() % 3]);
        if (!running) cache = Must(ArchiveCache::Open(options));
        check();
        if (current) {
          ASSERT_TRUE(Eventually(
              [&] { return fs::exists(file) && ReadFile(file) == ReadFile(folder_ + "CURRENT"); }));
        }
      }
    }
  }
}

}  // namespace
}  // namespace qs::test
