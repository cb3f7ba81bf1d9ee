#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <map>

#include <sys/inotify.h>
#include <array>
#include "absl/time/clock.h"
#include "lib/ext/archive/chunk_store.h"
#include "lib/util/files.h"
#include "qs/archive_cache.h"
#include "tests/archive/archive_fixture.h"

namespace qs::test {
namespace {

namespace fs = std::filesystem;
using enum absl::StatusCode;
using internal::Manifest;
using internal::ObjectId;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// Calls a hook after each delete.
class WatchedBucket final : public internal::Bucket {
 public:
  using RetryPolicy = internal::RetryPolicy;

  WatchedBucket(Bucket& real, std::function<void()> deleted)
      : real_(real), deleted_(std::move(deleted)) {}

  absl::StatusOr<Object> Get(const std::string& name, std::optional<Range> range,
                             const RetryPolicy& patience) override {
    return real_.Get(name, range, patience);
  }
  absl::Status Put(const std::string& name, std::string_view bytes,
                   const std::optional<std::string>& replaces,
                   const RetryPolicy& patience) override {
    return real_.Put(name, bytes, replaces, patience);
  }
  absl::Status Delete(const std::string& name, const RetryPolicy& patience) override {
    absl::Status status = real_.Delete(name, patience);
    deleted_();
    return status;
  }
  absl::StatusOr<std::vector<Listed>> List(const Names& names,
                                           const RetryPolicy& patience) override {
    return real_.List(names, patience);
  }

 private:
  Bucket& real_;
  const std::function<void()> deleted_;
};

TEST_F(Archive, RestoresAnyIndexAcrossPagesAndSnapshots) {
  auto root = OpenRoot("root");
  std::map<Index, Digest> digests = {{0, Must(root->GetDigest())}};
  ASSERT_TRUE(Eventually([&] { return fs::exists(folder_ + "CURRENT"); }));
  for (Index index = 1; index <= 70; ++index) digests[index] = Publish(*root);
  digests[71] = PublishSnapshot(*root);
  Delete(*root, Key("key", 1));
  Put(*root, "empty", "");
  digests[72] = Must(root->GetDigest(72));
  digests[73] = Must(root->GetDigest());
  root.reset();

  EXPECT_LT(fs::file_size(folder_ + "CURRENT"), 200);
  EXPECT_EQ(Restored(), digests[73]);
  for (const Index index : {0, 1, 64, 65, 71, 72}) EXPECT_EQ(Restored(index), digests[index]);
  EXPECT_THAT(RestoreTo("late", 74), StatusIs(kOutOfRange, HasSubstr("its newest is 73")));
  EXPECT_THAT(RestoreTo("late"), IsOkAndHolds(2)) << "the failure left the directory usable";
  EXPECT_THAT(RestoreTo("late"), StatusIs(kFailedPrecondition));
}

TEST_F(Archive, CloseUploadsTheFirstSnapshotAndTheLastEntries) {
  Put(*Must(Store::Open({.dir = dir_ / "root"})), "before", "the archive");
  for (int opening = 0; opening < 2; ++opening) {
    auto root = Must(
        Store::Open({.dir = dir_ / "root", .archive = {.url = url_, .interval = absl::Hours(1)}}));
    Put(*root, "largest", RandomBytes(kMaxValueBytes, opening));
    const Digest digest = Must(root->GetDigest());
    root->Close();
    EXPECT_EQ(Restored(), digest);
  }
}

TEST_F(Archive, ARestoreOutranksTheOldRootAndResyncsFollowers) {
  // Its successor must fit a whole round between two of its writes of CURRENT.
  auto old_root = Must(Store::Open(
      {.dir = dir_ / "old", .archive = {.url = url_, .interval = absl::Milliseconds(250)}}));
  const Digest first = Publish(*old_root);
  for (int i = 0; i < 4; ++i) Publish(*old_root);
  auto replica = Follow("replica");
  ASSERT_OK(replica->WaitFor(5, kPatience));

  ASSERT_THAT(RestoreTo("new", 2), IsOkAndHolds(2));
  ASSERT_THAT(RestoreTo("rival", 2), IsOkAndHolds(2));
  auto root = OpenRoot("new");
  const Digest digest = Publish(*root, "new");
  ASSERT_TRUE(Eventually([&] { return replica->position().generation == 2; }));
  ASSERT_OK(replica->WaitFor(digest.index, kPatience));
  EXPECT_THAT(replica->GetDigest(), IsOkAndHolds(digest));

  auto rival = OpenRoot("rival");
  for (int i = 0; i < 3; ++i) Put(*rival, "lost", "write");
  EXPECT_TRUE(Eventually([&] { return Must(old_root->Stats()).deposed_by == 2; }));
  for (Store* refused : {old_root.get(), rival.get()}) {
    EXPECT_TRUE(Eventually([&] { return Must(refused->Stats()).archive_failing == 1; }));
    refused->Close();
  }
  EXPECT_EQ(Restored(), digest);
  EXPECT_EQ(Restored(1), first);
  EXPECT_THAT(RestoreTo("again"), IsOkAndHolds(3));
}

TEST_F(Archive, RefusesAnotherDatabase) {
  const Digest digest = Publish(*OpenRoot("root"));
  auto stranger = OpenRoot("stranger");
  Put(*stranger, "a", "1");
  Put(*stranger, "b", "2");
  EXPECT_TRUE(Eventually([&] { return Must(stranger->Stats()).archive_failing == 1; }));
  stranger->Close();
  EXPECT_EQ(Restored(), digest);
}

TEST_F(Archive, SeveralPublishersNeverMoveItBack) {
  Deployment site({.archive = Publishing()});
  site.AddReplica({.archive = Publishing()});
  site.AddReplica({.archive = Publishing()});
  Publish(*site.root());
  auto follower = Follow("follower");
  auto last = Current().order();
  for (int i = 0; i < 300; ++i) {
    Put(*site.root(), Key("key", i % 50), RandomBytes(30'000, i));
    const auto order = Current().order();
    ASSERT_GE(order, std::exchange(last, order));
  }
  const Digest digest = Must(site.root()->GetDigest());
  ASSERT_OK(follower->WaitFor(digest.index, kPatience));
  EXPECT_THAT(follower->GetDigest(), IsOkAndHolds(digest));
  EXPECT_EQ(Restored(), digest);
  EXPECT_THAT(site.root()->GetDigest(150), IsOkAndHolds(Restored(150)));
}

TEST_F(Archive, AGapInTheLogIsBridgedByASnapshot) {
  const Digest before = Publish(*OpenRoot("root"));
  auto replica = Follow("replica");
  ASSERT_OK(replica->WaitFor(1, kPatience));
  {
    auto root = Must(Store::Open({.dir = dir_ / "root", .retention = {.log_bytes = 0}}));
    for (int i = 0; i < 3; ++i) Put(*root, "unpublished", Key("value", i));
    ASSERT_OK(root->Compact());
  }
  const Digest after = Publish(*OpenRoot("root"));
  ASSERT_OK(replica->WaitFor(after.index, kPatience));
  EXPECT_THAT(replica->GetDigest(), IsOkAndHolds(after));
  EXPECT_EQ(Must(replica->Stats()).snapshots_loaded, 2);
  EXPECT_EQ(Restored(1), before);
  EXPECT_THAT(RestoreTo("gap", 2), StatusIs(kOutOfRange, HasSubstr("never published")));
}

TEST_F(Archive, AFailingArchiveShowsAndCatchesUp) {
  WriteFile(dir_ / "archive", "a file in the way");
  auto root = OpenRoot("root");
  Put(*root, "a", "1");
  ASSERT_TRUE(Eventually([&] { return Must(root->Stats()).archive_failing == 1; }));
  EXPECT_EQ(Must(root->Stats()).archive_lag_entries, 1);
  fs::remove(dir_ / "archive");
  const Digest digest = Publish(*root);
  EXPECT_TRUE(Eventually([&] { return Must(root->Stats()).archive_failing == 0; }));
  EXPECT_EQ(Restored(), digest);
}

TEST_F(Archive, IsFollowedOnlyWhileNoLiveUpstreamAnswers) {
  Deployment site({.archive = Publishing()});
  RootHost& root = site.root();
  Publish(*root);
  ReplicaHost& replica = site.AddReplica({.upstreams = {url_, root.address()}});
  const auto converges_through = [&](const std::string& upstream) {
    const Digest digest = Publish(*root);
    return Eventually([&] {
      return replica.stats().upstream == upstream && Must(replica->GetDigest()) == digest;
    });
  };
  EXPECT_TRUE(converges_through(root.address()));
  root.StopServing();
  EXPECT_TRUE(converges_through(url_));
  root.StartServing();
  EXPECT_TRUE(converges_through(root.address()));
  EXPECT_EQ(replica.stats().snapshots_loaded, 1);
}

TEST_F(Archive, AProxyBootstrapsWithoutValues) {
  Deployment site({.archive = Publishing()});
  const Digest digest = PublishSnapshot(*site.root());
  for (const char* kind : {"values", "log"}) {
    for (const std::string& path : Objects(kind)) fs::remove(path);
  }
  ProxyHost& proxy = site.AddProxy({.upstreams = {url_}, .replicas = {site.root().address()}});
  EXPECT_THAT(proxy->GetDigest(), IsOkAndHolds(digest));
  EXPECT_EQ(proxy->Get(Key("key", 0)), site.root()->Get(Key("key", 0)));
  EXPECT_EQ(proxy.stats().fetched_keys, 1);
}

TEST_F(Archive, AnIdleRootKeepsFollowersFreshAndAClosedOneDoesNot) {
  auto root = OpenRoot("root");
  Publish(*root);
  auto replica = Follow("replica");
  ASSERT_OK(replica->WaitUntilReady(kPatience));
  const absl::Time idle_since = absl::Now();
  EXPECT_TRUE(Eventually([&] {
    const absl::Duration idle = absl::Now() - idle_since;
    return replica->position().age < idle;
  }));
  root.reset();
  const absl::Time closed_at = absl::Now();
  // Only the replica opens CURRENT now. Its third poll shows that it has acted on two.
  const internal::Descriptor opens(inotify_init1(IN_NONBLOCK));
  ASSERT_GE(inotify_add_watch(opens.get(), (folder_ + "CURRENT").c_str(), IN_OPEN), 0);
  int polls = 0;
  EXPECT_TRUE(Eventually([&] {
    const absl::Duration since = absl::Now() - closed_at;
    EXPECT_GE(replica->position().age, since);
    std::array<char, sizeof(inotify_event)> event{};
    if (read(opens.get(), event.data(), event.size()) > 0) ++polls;
    return polls == 3;
  }));
}

TEST_F(Archive, AgeCountsWhatEitherClockShows) {
  Publish(*OpenRoot("root"));
  const Manifest published = Current();
  const absl::Duration hours = absl::Hours(2);
  const absl::Time now = absl::Now();
  const struct {
    const char* name;
    absl::Time fresh_at;
    absl::Time written_at;
    bool old_file;
  } cases[] = {
      {"written long ago", now - hours, now - hours, false},
      {"a stale publisher", now - hours, now, false},
      {"a publisher's clock is ahead", now + 2 * hours, now + 2 * hours, false},
      {"the reader's clock has only just caught up with that", now, now, true},
  };
  for (const auto& c : cases) {
    Manifest manifest = published;
    manifest.fresh_at = c.fresh_at;
    manifest.written_at = c.written_at;
    WriteFile(folder_ + "CURRENT", manifest.Seal());
    if (c.old_file) MakeOld({folder_ + "CURRENT"});
    auto replica = Follow(c.name);
    ASSERT_OK(replica->WaitUntilReady(kPatience));
    EXPECT_GT(replica->position().age, absl::Minutes(119)) << c.name;
  }
}

TEST_F(Archive, DamageToAnyObjectIsNamedAndLeavesNothing) {
  Put(*Must(Store::Open({.dir = dir_ / "root"})), "text", Text(1000, 1));
  auto root = OpenRoot("root");
  ASSERT_TRUE(Eventually([&] { return fs::exists(folder_ + "CURRENT"); }));
  Publish(*root);
  const Digest digest = Publish(*root);
  root.reset();
  std::vector<std::string> paths = Objects();
  ASSERT_EQ(paths.size(), 5);
  paths.push_back(folder_ + "CURRENT");
  std::string other = ReadFile(paths.back());
  for (const std::string& path : paths) {
    const std::string intact = ReadFile(path);
    std::string flipped = intact;
    flipped[flipped.size() / 2] ^= 1;
    for (const std::string& damaged : {flipped, intact.substr(0, intact.size() - 1), other}) {
      WriteFile(path, damaged);
      EXPECT_THAT(RestoreTo("new"), StatusIs(kDataLoss, HasSubstr(fs::path(path).filename())));
    }
    WriteFile(path, intact);
    other = intact;
  }
  ASSERT_OK(RestoreTo("new"));
  EXPECT_EQ(Restored(), digest);
}

TEST_F(Archive, ExpiryKeepsWhatRetentionAndReadersNeed) {
  auto root = OpenRoot("root");
  Publish(*root);
  const Digest early = Publish(*root);
  const Digest floor = PublishSnapshot(*root);
  const Digest kept = Publish(*root);
  const std::vector<std::string> old = Objects();
  const Digest newest = PublishSnapshot(*root);
  root.reset();
  EXPECT_EQ(Expire(), 0);

  MakeOld(old);
  // A killed publisher's snapshot must not count, and what is not qs's must stay.
  const ObjectId orphan{internal::ObjectKind::kSnapshot, 1, kept.index, 1, 0};
  MakeOld({WriteFile(folder_ + orphan.Name(), ""), WriteFile(folder_ + "notes", "")});
  {
    const internal::Pin reader(bucket_, 0);
    ASSERT_EQ(Objects("pin").size(), 1);
    EXPECT_EQ(Expire(), 0);
    EXPECT_EQ(Restored(early.index), early);
  }
  EXPECT_THAT(Objects("pin"), IsEmpty());
  MakeOld({WriteFile(folder_ + ObjectId{internal::ObjectKind::kPin, 0, 0, 1, 0}.Name(), "")});
  EXPECT_GT(Expire(), 0) << "a killed reader's pin has lapsed";

  EXPECT_THAT(RestoreTo("expired", early.index), StatusIs(kOutOfRange, HasSubstr("try 3")));
  for (const Digest& digest : {floor, kept, newest}) EXPECT_EQ(Restored(digest.index), digest);
  EXPECT_TRUE(fs::exists(folder_ + "notes"));
}

TEST_F(Archive, ExpiryStopsForAReaderThatArrivesMeanwhile) {
  auto root = OpenRoot("root");
  for (int i = 0; i < 4; ++i) Publish(*root);
  PublishSnapshot(*root);
  root.reset();
  MakeOld(Objects());
  struct : internal::Runtime {
    absl::Duration Uptime() const override { return uptime; }
    absl::Duration uptime;
  } clock;
  std::optional<internal::Pin> reader;
  WatchedBucket slow(*bucket_, [&] {
    if (reader) return;
    reader.emplace(bucket_, 0);
    clock.uptime += absl::Seconds(1);  // The time that this delete takes.
  });
  EXPECT_THAT(internal::ExpireObjects(slow, absl::Hours(1), {internal::CancellationToken()}, clock),
              IsOkAndHolds(1));
  reader.reset();
  EXPECT_GT(Expire(), 0);
}

TEST_F(Archive, AStalePublisherDoesNotTakeOverTheTimeOfAFastClock) {
  Deployment site({.archive = Publishing()});
  Publish(*site.root());
  ReplicaHost& replica = site.AddReplica({});
  ASSERT_OK(replica->WaitFor(1, kPatience));
  site.root().Stop();
  Manifest ahead = Current();
  ahead.written_at = absl::Now() + absl::Seconds(50);
  ahead.fresh_at = ahead.written_at - absl::Seconds(5);
  WriteFile(folder_ + "CURRENT", ahead.Seal());
  replica.options.archive = Publishing();
  replica.Restart();
  ASSERT_TRUE(Eventually([&] { return Current().sequence > ahead.sequence; }));
  EXPECT_LT(Current().fresh_at, Current().written_at);
}

TEST_F(Archive, RoundsThatCannotWriteCurrentUploadNothingTwice) {
  auto root = OpenRoot("root");
  Publish(*root);
  const size_t before = Objects().size();
  {
    const internal::File lock = Must(internal::File::Open(folder_ + "+lock", O_RDWR));
    ASSERT_TRUE(Eventually([&] { return lock.TryLock().ok(); }));
    Put(*root, "backlog", "value");
    ASSERT_TRUE(Eventually([&] { return Must(root->Stats()).archive_failures >= 2; }));
  }
  const Digest digest = Must(root->GetDigest());
  root.reset();
  EXPECT_EQ(Objects().size(), before + 1);
  EXPECT_EQ(Restored(), digest);
}

TEST_F(Archive, ACurrentThatIsBegunAnewOutranksTheDeletedOne) {
  auto root = OpenRoot("root");
  for (int i = 0; i < 3; ++i) Publish(*root);
  root.reset();
  const Manifest deleted = Current();
  fs::remove(folder_ + "CURRENT");
  OpenRoot("root")->Close();
  EXPECT_EQ(Current().index, deleted.index);
  EXPECT_GT(Current().order(), deleted.order());
}

TEST_F(Archive, ACacheSavesANewSnapshotAndRetriesAFailedSave) {
  Publish(*OpenRoot("root"));
  const auto cache = Must(ArchiveCache::Open(
      {.dir = dir_ / "cache", .url = url_, .poll_interval = absl::Milliseconds(10)}));
  std::string saved;
  ASSERT_TRUE(Eventually([&] {
    for (const auto& file : fs::directory_iterator(dir_ / "cache")) {
      const fs::path name = file.path().filename();
      if (name.string().starts_with("CURRENT") && !name.has_extension()) saved = file.path();
    }
    return !saved.empty();
  }));
  fs::create_directory(saved + ".tmp");
  Manifest newer = Current();
  ++newer.sequence;
  ++newer.snapshot.nonce;
  ASSERT_OK(internal::ReplaceFile(folder_, "CURRENT", newer.Seal()));
  ASSERT_TRUE(Eventually([&] { return cache->Stats().bucket_failures > 0; }));
  fs::remove(saved + ".tmp");
  EXPECT_TRUE(Eventually([&] { return ReadFile(saved) == newer.Seal(); }));
}

TEST_F(Archive, BadOptionsAreRefused) {
  const struct {
    ArchiveOptions archive;
    const char* message;
  } cases[] = {
      {{"/a/dir"}, "file:///DIR"},
      {{"file://relative"}, "file:///DIR"},
      {{"s3://"}, "s3://BUCKET/PREFIX"},
      {{"s3://bucket/../other"}, "s3://BUCKET/PREFIX"},
      {{"s3://id:secret@bucket"}, "takes no credentials"},
      {{url_, "../other"}, "name"},
      {{url_, "a/CURRENT"}, "CURRENT"},
      {{.url = url_, .interval = absl::ZeroDuration()}, "archive.interval"},
      {{.url = url_, .retention = absl::ZeroDuration()}, "archive.retention"},
  };
  for (const auto& c : cases) {
    EXPECT_THAT(Store::Open({.dir = dir_ / "root", .archive = c.archive}),
                StatusIs(kInvalidArgument, HasSubstr(c.message)));
  }
  EXPECT_THAT(Replica::Open({.dir = dir_ / "a", .archive_caches = {"127.0.0.1:1"}}),
              FailsWith(HasSubstr("archive_caches")));
  EXPECT_THAT(Proxy::Open({.dir = dir_ / "a", .replicas = {url_}}),
              FailsWith(HasSubstr("answers no fetch")));
  EXPECT_THAT(RestoreTo("a"), FailsWith(HasSubstr("has no database \"default\"")));
}

TEST(ChunkStore, EvictsTheLeastRecentlyReadAndDropsDamage) {
  constexpr uint64_t kBlock = 4096;
  const TempDir dir;
  auto store = Must(internal::ChunkStore::Open(dir.path(), 2 * kBlock));
  EXPECT_THAT(internal::ChunkStore::Open(dir.path(), 0), FailsWith(HasSubstr("in use")));
  ASSERT_OK(store->Put("a", "1"));
  ASSERT_OK(store->Put("b", "2"));
  EXPECT_EQ(store->Get("a"), "1");
  ASSERT_OK(store->Put("c", "3"));
  ASSERT_OK(store->Put("too large", std::string(3 * kBlock, 'x')));
  EXPECT_EQ(store->Get("b"), std::nullopt);
  EXPECT_EQ(store->Get("a"), "1");
  EXPECT_EQ(store->used_bytes(), 2 * kBlock);

  for (const auto& file : fs::directory_iterator(dir.path())) {
    if (ReadFile(file.path()).ends_with('3')) fs::resize_file(file.path(), 8);
  }
  store.reset();
  store = Must(internal::ChunkStore::Open(dir.path(), 2 * kBlock));
  EXPECT_EQ(store->Get("a"), "1");
  EXPECT_EQ(store->Get("c"), std::nullopt);
  store.reset();
  EXPECT_EQ(Must(internal::ChunkStore::Open(dir.path(), 0))->used_bytes(), 0);

  const TempDir used;
  WriteFile(used / "notes", "");
  EXPECT_THAT(internal::ChunkStore::Open(used.path(), 0), FailsWith(HasSubstr("not a cache's")));
}

}  // namespace
}  // namespace qs::test
