// What a node keeps on its disk and holds open follows its data, and not the way that it got there.
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <map>

#include "qs/qs.h"
#include "tests/support/data.h"
#include "tests/support/deployment.h"

namespace qs::test {
namespace {

namespace fs = std::filesystem;
using enum absl::StatusCode;
using ::testing::HasSubstr;

int CountTables(const std::string& dir) {
  return std::ranges::count_if(fs::recursive_directory_iterator(dir),
                               [](const auto& file) { return file.path().extension() == ".sst"; });
}

TEST(SmallTables, AreMergedEvenIfEachWriterExitsAtOnce) {
  constexpr int kWrites = 70;
  const TempDir dir;
  for (int i = 0; i < kWrites; ++i) {
    Put(*Must(Store::Open({.dir = dir.path(), .node = {.hot_table_bytes = 0}})), Key("event/", i),
        "");
  }
  // Left apart, there would be one of data and one of log for each write.
  EXPECT_LT(CountTables(dir.path()), kWrites);
  EXPECT_EQ(Must(Must(Store::Open({.dir = dir.path()}))->GetDigest()).keys, kWrites);
}

TEST(DeletedKeys, GiveTheirDiskBack) {
  constexpr int kKeys = 20'000;
  const TempDir dir;
  const auto root = Must(Store::Open(
      {.dir = dir.path(),
       .retention = {.history = absl::ZeroDuration(), .log_age = absl::ZeroDuration()}}));
  Batch puts, deletes;
  for (int i = 0; i < kKeys; ++i) {
    puts.Put(Key("b/", i), RandomBytes(100, i));
    deletes.Delete(Key("b/", i));
  }
  Must(root->Write(puts.Put("a", "").Put("c", "")));
  Must(root->Compact());
  Must(root->Write(deletes));
  EXPECT_TRUE(Eventually([&] { return Must(root->Stats()).disk_bytes < kKeys * 10; }));
  EXPECT_EQ(Must(ScanAll(*root)).size(), 2);
}

TEST(HistoryLimit, ExpiresTheOldestVersionsEarly) {
  constexpr uint64_t kLimit = 1 << 20;
  const TempDir dir;
  const auto root = Must(Store::Open({.dir = dir.path(), .retention = {.history_bytes = kLimit}}));
  for (int i = 1; i <= 40; ++i) Put(*root, "key", RandomBytes(100'000, i));
  ASSERT_TRUE(Eventually([&] {
    const NodeStats stats = Must(root->Stats());
    return stats.history_horizon > 0 && stats.history_bytes <= kLimit;
  }));
  EXPECT_THAT(root->GetAt("key", 20), StatusIs(kOutOfRange));
  EXPECT_THAT(root->GetAt("key", 35), Holds(RandomBytes(100'000, 35)));
}

TEST(Follower, AsksOtherUpstreamsForTheLogBeforeItCopies) {
  Deployment deployment;
  ReplicaHost& forgetful = deployment.AddReplica({.retention = {.log_age = absl::ZeroDuration()}});
  ReplicaHost& replica =
      deployment.AddReplica({.upstreams = {forgetful.address(), deployment.root().address()}});
  replica.Stop();
  Put(*deployment.root(), "key", "");
  deployment.CatchUp(*forgetful);
  forgetful.Restart();  // Ends its hold on the log for the replica.
  ASSERT_TRUE(Eventually([&] { return forgetful.stats().log_first_index > 1; }));
  replica.Start();
  deployment.CatchUp(*replica);
  EXPECT_EQ(replica.stats().snapshots_loaded, 0);
}

std::map<std::string, fs::file_time_type> Listing(const std::string& dir) {
  std::map<std::string, fs::file_time_type> times = {{dir, fs::last_write_time(dir)}};
  for (const auto& file : fs::recursive_directory_iterator(dir)) {
    times[file.path()] = file.last_write_time();
  }
  return times;
}

TEST(ReadOnly, ChangesNoFileOfAnyRole) {
  Deployment deployment;
  RootHost& root = deployment.root();
  ReplicaHost& replica = deployment.AddReplica();
  ProxyHost& proxy = deployment.AddProxy();
  Put(*root, "key", "value");
  deployment.CatchUp(*replica);
  deployment.CatchUp(*proxy);
  proxy.Stop();
  replica.Stop();
  root.Stop();

  const NodeOptions node{.read_only = true};
  const auto look = [&](const std::string& dir, auto open) {
    const auto before = Listing(dir);
    {
      const auto reader = Must(open({.dir = dir, .node = node}));
      EXPECT_THAT(reader->Get("key"), Holds("value"));
      EXPECT_OK(reader->GetDigest());
      EXPECT_EQ(Must(reader->Stats()).storage_error, "");
    }
    EXPECT_TRUE(Listing(dir) == before) << dir;
  };
  look(root.options.dir, Store::Open);
  look(replica.options.dir, Replica::Open);
  look(proxy.options.dir, Proxy::Open);

  const auto store = Must(Store::Open({.dir = root.options.dir, .node = node}));
  EXPECT_THAT(store->Write(Batch().Put("key", "")), StatusIs(kFailedPrecondition));
  const std::string backup = deployment.NewPath();
  Must(store->Backup(backup));
  EXPECT_THAT(Must(Replica::Open({.dir = backup}))->Get("key"), Holds("value"));
  EXPECT_THAT(Store::Open({.dir = deployment.NewPath(), .node = node}), StatusIs(kNotFound));
}

TEST(AnotherUser, MayReadADirectoryButNotWriteIt) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can give files away";
  const TempDir dir;
  Put(*Must(Store::Open({.dir = dir.path()})), "key", "value");
  ASSERT_EQ(chown((dir / "QS").c_str(), 12345, 12345), 0);
  EXPECT_THAT(Store::Open({.dir = dir.path()}), StatusIs(kFailedPrecondition, HasSubstr("12345")));
  EXPECT_THAT(Promote(dir.path()), StatusIs(kFailedPrecondition, HasSubstr("12345")));
  EXPECT_THAT(Must(Store::Open({.dir = dir.path(), .node = {.read_only = true}}))->Get("key"),
              Holds("value"));
}

TEST(DirectoryRetention, IsTheLastWritersOrElseKeepsEverything) {
  const TempDir dir;
  Must(Store::Open({.dir = dir.path(), .retention = {.history = absl::Hours(720)}}));
  Must(Store::Open({.dir = dir.path(), .node = {.read_only = true}}));
  EXPECT_EQ(Must(DirectoryRetention(dir.path())).history, absl::Hours(720));
  fs::remove(dir / "retention.hint");
  EXPECT_EQ(Must(DirectoryRetention(dir.path())).history, absl::InfiniteDuration());
}

// Lowers the process's limit on descriptors for as long as it lives.
class DescriptorLimit {
 public:
  explicit DescriptorLimit(rlim_t most) {
    getrlimit(RLIMIT_NOFILE, &before_);
    const rlimit lower{most, before_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &lower);
  }
  ~DescriptorLimit() { setrlimit(RLIMIT_NOFILE, &before_); }

 private:
  rlimit before_{};
};

int CountOpenTables() {
  return std::ranges::count_if(fs::directory_iterator("/proc/self/fd"), [](const auto& link) {
    std::error_code closed;
    return fs::read_symlink(link, closed).extension() == ".sst";
  });
}

TEST(Descriptors, OfTablesStayWithinAQuarterOfTheLimit) {
  constexpr int kLimit = 128;
  Deployment deployment;
  // Its small files hold many tables' worth of values.
  ProxyHost& proxy =
      deployment.AddProxy({.cache = {.soft_limit_bytes = 2 << 20, .hard_limit_bytes = 2 << 20}});
  Batch batch;
  for (int i = 0; i < 150; ++i) batch.Put(Key("key", i), RandomBytes(10'000, i));
  Must(deployment.root()->Write(batch));
  deployment.CatchUp(*proxy);
  Must(proxy->Compact());
  Must(proxy->Compact());
  proxy.Stop();
  deployment.root().Stop();
  const std::string twin = deployment.NewPath();
  fs::copy(proxy.options.dir, twin, fs::copy_options::recursive);
  ASSERT_GT(2 * CountTables(twin), kLimit / 4);

  const DescriptorLimit limit(kLimit);
  const auto first = Must(Proxy::Open({.dir = twin, .node = {.read_only = true}}));
  const auto second = Must(Proxy::Open({.dir = proxy.options.dir, .node = {.read_only = true}}));
  EXPECT_LE(CountOpenTables(), kLimit / 4);
  EXPECT_EQ(Must(ScanAll(*second)).size(), 150);
}

TEST(Descriptors, RunningOutStopsWritesOnlyWhileItLasts) {
  const TempDir dir;
  const auto root = Must(Store::Open({.dir = dir.path()}));
  Put(*root, "before", "");
  {
    const DescriptorLimit none(0);
    EXPECT_FALSE(root->Compact().ok());
    EXPECT_FALSE(root->Write(Batch().Put("during", "")).ok());
    EXPECT_THAT(root->Get("before"), Holds(""));
  }
  EXPECT_TRUE(Eventually([&] { return root->Write(Batch().Put("after", "")).ok(); }));
  EXPECT_EQ(Must(root->GetDigest()).keys, 2);
}

}  // namespace
}  // namespace qs::test
