// A root by itself: writing, its directory, its options and what it reports.
#include <filesystem>
#include <future>
#include <set>

#include "tests/api/common.h"

namespace qs::test {
namespace {

class StoreTest : public ::testing::Test {
 protected:
  void Reopen() {
    store_.reset();
    store_ = Must(Store::Open(options_));
  }

  TempDir temp_;
  StoreOptions options_ = {.dir = temp_ / "root"};
  std::unique_ptr<Store> store_ = Must(Store::Open(options_));
};

// The same writes, made in this process and through a Client.
class Writing : public ::testing::TestWithParam<bool> {
 protected:
  Store& root() { return *deployment_.root(); }
  Writer& writer() { return GetParam() ? static_cast<Writer&>(*client_) : root(); }

 private:
  Deployment deployment_;
  std::unique_ptr<Client> client_ = deployment_.Connect(deployment_.root().address());
};

INSTANTIATE_TEST_SUITE_P(, Writing, ::testing::Bool(),
                         [](const auto& info) { return info.param ? "Client" : "Store"; });

TEST_P(Writing, ConditionsAreJudgedBeforeTheBatch) {
  Put(writer(), "k", "v");
  Put(writer(), "deleted", "v");
  Delete(writer(), "deleted");
  Put(writer(), "empty", "");
  const struct {
    const char* name;
    Batch batch;
    absl::StatusCode want;
  } cases[] = {
      {"right index", Batch().RequireIndex("k", 1), kOk},
      {"wrong index", Batch().RequireIndex("k", 2), kAborted},
      {"index of a deleted key", Batch().RequireIndex("deleted", 2), kAborted},
      {"index of its deletion", Batch().RequireIndex("deleted", 3), kAborted},
      {"never written", Batch().RequireAbsent("new"), kOk},
      {"deleted", Batch().RequireAbsent("deleted"), kOk},
      {"present", Batch().RequireAbsent("k"), kAborted},
      {"empty is not absent", Batch().RequireAbsent("empty"), kAborted},
      {"one of two fails", Batch().RequireIndex("k", 1).RequireAbsent("empty"), kAborted},
      {"deleted by the batch itself", Batch().Delete("k").RequireAbsent("k"), kAborted},
      {"put by the batch itself", Batch().Put("new", "v").RequireAbsent("new"), kOk},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    const Index before = root().index();
    EXPECT_THAT(writer().Write(Batch(c.batch).Put("witness", c.name)), StatusIs(c.want));
    EXPECT_EQ(root().index(), before + (c.want == kOk ? 1 : 0));
    EXPECT_EQ(::testing::Value(root().Get("witness"), Holds(c.name)), c.want == kOk);
  }
  EXPECT_THAT(root().Get("k"), Holds("v", 1));
  EXPECT_THAT(writer().Write(Batch().RequireAbsent("empty").Put("a", "b")),
              StatusIs(kAborted, HasSubstr("empty")));
}

TEST_P(Writing, TheLastChangeToAKeyWins) {
  Batch batch;
  batch.Put("twice", "1").Put("twice", "2");
  batch.Put("gone", "1").Delete("gone");
  batch.Delete("back").Put("back", "1");
  ASSERT_OK(writer().Write(batch));
  EXPECT_EQ(Must(ScanAll(root())), (Contents{{"back", {"1", 1}}, {"twice", {"2", 1}}}));
}

TEST_P(Writing, AnIdenticalPutKeepsTheIndexUnlessTheKeyHasACondition) {
  for (const std::string& value : {std::string(), std::string("v"), Text(64 * kKiB, 1)}) {
    SCOPED_TRACE(value.size());
    const Index first = Put(writer(), "k", value);
    EXPECT_EQ(Put(writer(), "k", value), first + 1);
    ASSERT_OK(writer().Write(Batch().Put("k", "between").Put("k", value)));
    ASSERT_OK(writer().Write(Batch().RequireAbsent("other").Put("k", value)));
    EXPECT_THAT(root().Get("k"), Holds(value, first));

    const Batch claim = Batch().RequireIndex("k", first).Put("k", value);
    const Index claimed = Must(writer().Write(claim));
    EXPECT_THAT(root().Get("k"), Holds(value, claimed));
    EXPECT_THAT(writer().Write(claim), StatusIs(kAborted));
  }
}

TEST_P(Writing, OneByteBeyondALimitIsRefused) {
  const std::string long_key(kMaxKeyBytes + 1, 'k');
  const std::string value(kMaxValueBytes - 1, 'v');
  const auto full = [&] {
    return Batch().Put("a", value).Put("b", value).Put("c", value).Put("d", value);
  };
  ASSERT_EQ(full().size_bytes(), kMaxBatchBytes);
  EXPECT_OK(full().Validate());
  const struct {
    const char* name;
    std::function<Batch()> make;
    const char* cause;
  } cases[] = {
      {"empty key", [] { return Batch().Put("", "v"); }, "key"},
      {"empty key deleted", [] { return Batch().Delete(""); }, "key"},
      {"long key", [&] { return Batch().Put("a", "v").Put(long_key, "v"); }, "4096|4 KiB"},
      {"long key deleted", [&] { return Batch().Delete(long_key); }, "4096|4 KiB"},
      {"long condition", [&] { return Batch().Put("a", "v").RequireAbsent(long_key); }, "key"},
      {"long value", [&] { return Batch().Put("culprit", value + "vv"); }, "culprit"},
      {"batch, by a delete", [&] { return full().Delete("e"); }, "batch"},
      {"batch, by a condition", [&] { return full().RequireAbsent("e"); }, "batch"},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    const Batch batch = c.make();
    EXPECT_THAT(batch.Validate(), StatusIs(kInvalidArgument, ContainsRegex(c.cause)));
    EXPECT_THAT(writer().Write(batch), StatusIs(kInvalidArgument, ContainsRegex(c.cause)));
  }
  EXPECT_EQ(root().index(), 0U);
}

TEST_P(Writing, RacingIncrementsLoseNothingAndLeaveNoGaps) {
  constexpr int kThreads = 4;
  constexpr int kEach = 25;
  Put(writer(), "count", "0");
  const auto increment = [&] {
    for (int done = 0; done < kEach;) {
      const Entry seen = Must(root().Get("count")).value();
      const auto written = writer().Write(
          Batch().RequireIndex("count", seen.index).Put("count", std::to_string(seen.index)));
      if (absl::IsAborted(written.status())) continue;
      EXPECT_EQ(Must(written), seen.index + 1);
      ++done;
    }
  };
  std::vector<std::future<void>> threads(kThreads);
  for (auto& thread : threads) thread = std::async(std::launch::async, increment);
  for (auto& thread : threads) thread.get();
  EXPECT_THAT(root().Get("count"), Holds(std::to_string(kThreads * kEach), kThreads * kEach + 1));
}

TEST_F(StoreTest, ConcurrentWritersShareCommits) {
  std::vector<std::future<Contents>> writers(16);
  for (size_t i = 0; i < writers.size(); ++i) {
    writers[i] = std::async(std::launch::async, [this, i] {
      Contents written;
      for (int n = 0; n < 50; ++n) {
        const std::string key = Key(std::to_string(i) + "/", n);
        written[key] = {key, Put(*store_, key, key)};
      }
      return written;
    });
  }
  Contents all;
  for (auto& writer : writers) all.merge(writer.get());
  std::set<Index> indexes;
  for (const auto& [key, entry] : all) indexes.insert(entry.index);
  EXPECT_EQ(indexes.size(), 800U);
  EXPECT_EQ(store_->index(), 800U);
  EXPECT_LT(StatsOf(*store_).commits, 800U);
  EXPECT_EQ(Must(ScanAll(*store_)), all);
}

TEST_F(StoreTest, ReopeningKeepsDataHistoryAndIdentity) {
  const Contents data = Fill(*store_, "k", 300, 100);
  const Index old = Put(*store_, "gone", "v");
  const Index last = Delete(*store_, "gone");
  const NodeStats before = StatsOf(*store_);
  Reopen();
  EXPECT_EQ(CountReadable(*store_, data), data.size());
  EXPECT_THAT(store_->Get("gone"), IsAbsent());
  EXPECT_THAT(store_->GetAt("gone", old), Holds("v"));
  EXPECT_EQ(StatsOf(*store_).database_id, before.database_id);
  EXPECT_EQ(StatsOf(*store_).keys, data.size());
  EXPECT_EQ(store_->position().generation, before.position.generation);
  EXPECT_EQ(Put(*store_, "next", "v"), last + 1);
}

TEST_F(StoreTest, HandlesMayOutliveTheStore) {
  Put(*store_, "k", "v");
  auto scanner = Must(store_->Scan());
  auto snapshot = Must(store_->GetSnapshot());
  const auto watcher = Must(store_->Watch());
  store_->Close();
  EXPECT_THAT(store_->Write(Batch().Put("k", "w")), StatusIs(kCancelled));
  EXPECT_THAT(store_->Compact(), StatusIs(kCancelled));
  EXPECT_OK(store_->Stats());
  store_.reset();
  EXPECT_THAT(scanner->Next(), StatusIs(kCancelled));
  EXPECT_THAT(snapshot->Get("k"), StatusIs(kCancelled));
  EXPECT_THAT(watcher->Next(kPatience), StatusIs(kCancelled));
  scanner.reset();
  snapshot.reset();
  Reopen();
  EXPECT_THAT(store_->Get("k"), Holds("v"));
}

TEST_F(StoreTest, ADirectoryInUseIsRefusedHoweverItIsSpelled) {
  std::filesystem::create_directory_symlink(options_.dir, temp_ / "link");
  for (const char* name : {"root", "root/", "root/../root", "link"}) {
    EXPECT_THAT(Store::Open({.dir = temp_ / name}),
                StatusIs(kFailedPrecondition, HasSubstr("in use")))
        << name;
  }
  EXPECT_THAT(Promote(options_.dir), StatusIs(kFailedPrecondition, HasSubstr("in use")));
  EXPECT_EQ(Put(*store_, "k", "v"), 1U);
  store_->Close();
  EXPECT_THAT(Must(Store::Open({.dir = temp_ / "link"}))->Get("k"), Holds("v"));
}

absl::Status OpenAs(Role role, const std::string& dir) {
  if (role == Role::kRoot) return Store::Open({.dir = dir}).status();
  if (role == Role::kReplica) return Replica::Open({.dir = dir}).status();
  return Proxy::Open({.dir = dir}).status();
}

constexpr Role kRoles[] = {Role::kRoot, Role::kReplica, Role::kProxy};

TEST(Directory, OfAnotherRoleIsRefusedByName) {
  const TempDir temp;
  for (const Role owner : kRoles) {
    const std::string name(RoleName(owner));
    const std::string dir = temp / std::to_string(static_cast<int>(owner));
    EXPECT_THAT(DirectoryRole(dir), StatusIs(kNotFound));
    ASSERT_OK(OpenAs(owner, dir));
    for (const Role other : kRoles) {
      if (other == owner) continue;
      EXPECT_THAT(OpenAs(other, dir), StatusIs(kFailedPrecondition, HasSubstr(name)));
    }
    EXPECT_THAT(DirectoryRole(dir), IsOkAndHolds(owner));
    EXPECT_OK(OpenAs(owner, dir));
  }
}

TEST(Directory, WithSomeoneElsesFilesIsRefusedAndLeftAlone) {
  for (const char* file : {"thesis.txt", "CURRENT"}) {
    for (const Role role : kRoles) {
      const TempDir temp;
      WriteFile(temp / file, "precious");
      EXPECT_THAT(OpenAs(role, temp.path()), StatusIs(kFailedPrecondition, HasSubstr(temp.path())));
      EXPECT_THAT(OpenAs(role, temp / file), FailsWith(HasSubstr(file)));
      EXPECT_THAT(ListFiles(temp.path()), ElementsAre(file));
      EXPECT_EQ(ReadFile(temp / file), "precious");
    }
  }
}

TEST(Directory, MayBeEmptyOrMissingWithItsParents) {
  const TempDir empty;
  const TempDir parent;
  EXPECT_THAT(DirectoryRole(empty.path()), StatusIs(kNotFound));
  EXPECT_OK(OpenAs(Role::kRoot, empty.path()));
  EXPECT_OK(OpenAs(Role::kRoot, parent / "a b/\xc3\xa9/db"));
}

TEST(Options, BadOnesAreRefusedByNameBeforeAnythingIsCreated) {
  const TempDir temp;
  const std::string dir = temp / "db";
  const auto store = [](const StoreOptions& options) { return Store::Open(options).status(); };
  const auto replica = [](const ReplicaOptions& o) { return Replica::Open(o).status(); };
  const auto proxy = [](const ProxyOptions& options) { return Proxy::Open(options).status(); };
  const std::pair<const char*, absl::Status> cases[] = {
      {"dir", store({})},
      {"level", store({.dir = dir, .compression = {.level = 0}})},
      {"level", store({.dir = dir, .compression = {.level = 20}})},
      {"history", store({.dir = dir, .retention = {.history = -Seconds(1)}})},
      {"access_sample", store({.dir = dir, .node = {.access_sample = 1.5}})},
      {"database", replica({.dir = dir, .database = "../up"})},
      {"address", replica({.dir = dir, .upstreams = {""}})},
      {"silence_timeout", replica({.dir = dir, .follow = {.silence_timeout = Seconds(0)}})},
      {"hard_limit", proxy({.dir = dir, .cache = {.soft_limit_bytes = 2, .hard_limit_bytes = 1}})},
      {"window", proxy({.dir = dir, .cache = {.window = -Seconds(1)}})},
      {"socket path", proxy({.dir = dir, .replicas = {"unix:"}})},
  };
  for (const auto& [cause, status] : cases) {
    EXPECT_THAT(status, StatusIs(kInvalidArgument, HasSubstr(cause)));
  }
  EXPECT_THAT(ListFiles(temp.path()), IsEmpty());
}

TEST_F(StoreTest, ReadsAreCountedByTier) {
  Put(*store_, "k", "v");
  options_.node.read_only = true;  // So that the value is not loaded ahead.
  Reopen();
  EXPECT_THAT(store_->Get("k", {.fill_cache = false}), Holds("v"));
  EXPECT_EQ(store_->TryGet("k"), std::nullopt);
  for (int i = 0; i < 10; ++i) EXPECT_THAT(store_->Get("k"), Holds("v"));
  EXPECT_THAT(store_->Get("none"), IsAbsent());

  const NodeStats stats = StatsOf(*store_);
  EXPECT_EQ(stats.disk_hits + stats.hot_hits, 11U);
  EXPECT_GE(stats.disk_hits, 2U);
  EXPECT_GE(stats.hot_hits, 5U);
  EXPECT_EQ(stats.absent_by_filter + stats.absent_by_disk, 1U);
  EXPECT_EQ(store_->TryGet("k"), Result(Entry{"v", 1}));

  options_.node.hot_table_bytes = 0;
  Reopen();
  for (int i = 0; i < 10; ++i) EXPECT_THAT(store_->Get("k"), Holds("v"));
  EXPECT_EQ(StatsOf(*store_).disk_hits, 10U);
}

TEST_F(StoreTest, TheFilterGrowsAndShedsDeletedKeysByItself) {
  constexpr int kKeys = 100'000;
  constexpr int kProbes = 2000;
  const auto write_all = [&](bool put) {
    Batch batch;
    for (int i = 0; i < kKeys; ++i) put ? batch.Put(Key("k", i), "") : batch.Delete(Key("k", i));
    Must(store_->Write(batch));
  };
  const auto filter_answers = [&](std::string_view prefix) {
    const uint64_t before = StatsOf(*store_).absent_by_filter;
    for (int i = 0; i < kProbes; ++i) EXPECT_EQ(Must(store_->Get(Key(prefix, i))), std::nullopt);
    return StatsOf(*store_).absent_by_filter - before >= kProbes * 995 / 1000;
  };
  write_all(true);
  EXPECT_TRUE(Eventually([&] { return filter_answers("absent"); }));
  ASSERT_OK(store_->Compact());
  EXPECT_LE(StatsOf(*store_).filter_bits, 20U * kKeys);
  write_all(false);
  EXPECT_TRUE(Eventually([&] { return filter_answers("k"); }));
}

TEST_F(StoreTest, OnAccessReportsEveryReadOfTheSampledKeys) {
  std::map<std::string, int> reads;
  options_.node.on_access = [&](std::string_view key) { ++reads[std::string(key)]; };
  options_.node.access_sample = 0.25;
  Reopen();
  const Contents data = Fill(*store_, "k", 1000, 10);
  for (int round = 0; round < 3; ++round) EXPECT_EQ(CountReadable(*store_, data), data.size());
  for (int i = 0; i < 100; ++i) EXPECT_THAT(store_->Get(Key("none", i)), IsAbsent());
  EXPECT_NEAR(reads.size(), 250, 80);
  for (const auto& [key, count] : reads) EXPECT_EQ(count, data.contains(key) ? 3 : 0) << key;
}

TEST(MemoryBudgetTest, NodesThatShareOneKeepTheirDataApart) {
  const TempDir temp;
  const NodeOptions node = {.hot_table_bytes = kMiB, .memory = MemoryBudget(16 * kMiB)};
  const auto a = Must(Store::Open({.dir = temp / "a", .node = node}));
  const auto b = Must(Store::Open({.dir = temp / "b", .node = node}));
  const Contents in_a = Fill(*a, "k", 1000, 8 * kKiB, 0);
  const Contents in_b = Fill(*b, "k", 1000, 8 * kKiB, 5000);
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(CountReadable(*a, in_a), in_a.size());
    EXPECT_EQ(CountReadable(*b, in_b), in_b.size());
  }
}

TEST(StatFieldsTest, DescribeEveryNumberOnce) {
  NodeStats stats;
  std::set<std::string_view> names;
  for (const StatField& field : StatFields()) {
    EXPECT_TRUE(names.insert(field.name).second) << field.name;
    EXPECT_EQ(++(stats.*field.member), 1U) << field.name;
    EXPECT_FALSE(field.help.empty()) << field.name;
  }
  const auto* first = reinterpret_cast<const char*>(&stats.absent_by_filter);
  const auto* end = reinterpret_cast<const char*>(&stats + 1);
  EXPECT_EQ(names.size(), (end - first) / sizeof(uint64_t));
}

TEST_F(StoreTest, ANewDirectoryIsItsOwnersAlone) {
  namespace fs = std::filesystem;
  ASSERT_OK(store_->Backup(temp_ / "backups/monday/"));
  for (const std::string& dir : {options_.dir, temp_ / "backups/monday"}) {
    EXPECT_EQ(fs::status(dir).permissions(), fs::perms::owner_all) << dir;
  }
}

TEST_F(StoreTest, ABatchMayReplaceOnlySoMuch) {
  options_.compression.min_bytes = kMaxValueBytes + 1;
  Reopen();
  const std::string largest(kMaxValueBytes, 'x');
  Batch batch;
  for (size_t i = 0; i < kMaxReplacedBytes / kMaxValueBytes; ++i) {
    const std::string key = std::to_string(i);
    batch.RequireIndex(key, Put(*store_, key, largest));
  }
  Put(*store_, "one more", "x");
  ASSERT_OK(store_->Write(batch));
  EXPECT_THAT(store_->Write(batch.Delete("one more")),
              StatusIs(kInvalidArgument, HasSubstr("split it")));
  EXPECT_EQ(Must(store_->Get("one more"))->value, "x");
}

TEST(Replicating, ShortEntriesThatReplaceLargeValuesDoNotShareOneCommit) {
  const auto cluster = Must(Cluster::Create({.compression = {.min_bytes = kMaxValueBytes + 1}}));
  Store& root = cluster->root();
  for (int i = 0; i < 5; ++i) Put(root, Key("k", i), std::string(12 * kMiB, 'x'));
  Replica& replica = *Must(cluster->AddReplica());
  cluster->Disconnect(replica);
  for (int i = 0; i < 5; ++i) Delete(root, Key("k", i));
  const uint64_t commits = StatsOf(replica).commits;
  cluster->Reconnect(replica);
  ASSERT_OK(cluster->Settle());
  EXPECT_EQ(replica.index(), root.index());
  EXPECT_EQ(StatsOf(replica).commits - commits, 2U);
}

}  // namespace
}  // namespace qs::test
