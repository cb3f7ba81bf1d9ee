// Faults aimed at moments that a random run would rarely hit, or could not judge.
#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <filesystem>
#include <future>
#include <map>
#include <set>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "lib/api/common_parts.h"
#include "lib/db/core.h"
#include "lib/db/maintenance_task.h"
#include "lib/db/node_access.h"
#include "lib/db/self_repair.h"
#include "lib/replication/follower.h"
#include "lib/testing/fake_clock.h"
#include "lib/util/status.h"
#include "tests/campaign/damage.h"
#include "tests/campaign/local_host.h"
#include "tests/support/data.h"
#include "tests/support/deployment.h"

namespace qs::campaign {
namespace {

using test::Contents;
using test::Eventually;
using test::Holds;
using test::Key;
using test::kPatience;
using test::Must;
using test::Put;
using test::RandomBytes;
using test::ScanAll;
using test::StatusIs;
using ::testing::AnyOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// Replaces `count` keys with new values of `bytes` each, and adds and removes one.
void Rewrite(Writer& root, int round, int count = 20, size_t bytes = 1000) {
  Batch batch;
  for (int i = 0; i < count; ++i) batch.Put(Key("key", i), RandomBytes(bytes, 1000 * round + i));
  Must(root.Write(batch.Put(Key("round", round), "").Delete(Key("round", round - 1))));
}

// Every key and its index, which a proxy knows with no replica.
Contents KeysOf(Reader& reader) { return Must(ScanAll(reader, {.keys_only = true})); }

// A root and, unless the role under test is the root, one follower.
class RoleTest : public ::testing::TestWithParam<Role> {
 protected:
  static std::vector<NodeSpec> Nodes() {
    std::vector<NodeSpec> nodes = {{"root"}};
    if (GetParam() != Role::kRoot) nodes.push_back({"follower", GetParam(), {"root"}});
    return nodes;
  }

  RoleTest() {
    Rewrite(root(), ++round_);
    CatchUp();
  }

  Store& root() { return static_cast<Store&>(fleet_.host("root").node()); }
  NodeStats stats() { return Must(host_.node().Stats()); }
  void SetConnected(bool connected) {
    fleet_.wires().network().SetConnected("follower", connected);
    if (const auto& follower = internal::CommonParts::Of(host_.node()).follower) {
      follower->RetryNow();
    }
  }
  void CatchUp() { Must(host_.node().WaitFor(root().index(), kPatience)); }

  // Leaves the follower cut off, and behind the root's log.
  void FallBehind() {
    SetConnected(false);
    ASSERT_TRUE(Eventually([&] { return Must(root().Stats()).children == 0; }));
    Rewrite(root(), ++round_);
    Must(fleet_.host("root").Expire());
  }

  void ExpectWholeAndTidy() {
    EXPECT_EQ(Must(ScanAll(host_.node())), Must(ScanAll(root())));
    EXPECT_TRUE(Must(Verify(root(), host_.node())).equal());
    EXPECT_THAT(LastingStrayFiles(host_.dir()), IsEmpty());
  }

  History history_{1};
  LocalFleet fleet_{history_, Nodes()};
  LocalHost& host_ = fleet_.host(Nodes().back().name);
  int round_ = 0;
};

std::string NameOf(const ::testing::TestParamInfo<Role>& info) {
  return std::string(RoleName(info.param));
}

using FullDisk = RoleTest;
INSTANTIATE_TEST_SUITE_P(As, FullDisk, ::testing::Values(Role::kRoot, Role::kReplica, Role::kProxy),
                         NameOf);

TEST_P(FullDisk, FailsWritesServesReadsAndResumes) {
  const struct {
    const char* name;
    uint64_t room_bytes;
    bool strict;
    bool flush_before;
    bool flush_during;
  } cases[] = {
      {"in the middle of a record", 100, false, false, false},
      {"with empty write buffers", 100, false, true, false},
      {"where no new log file can be made", 0, true, false, true},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    Rewrite(root(), ++round_);
    CatchUp();
    if (c.flush_before) Must(host_.node().Compact());
    const Contents before = Must(ScanAll(host_.node()));
    host_.disk().Fill(c.room_bytes, c.strict);
    if (c.flush_during) EXPECT_FALSE(host_.node().Compact().ok());
    for (int attempt = 0; attempt < 3; ++attempt) {
      const absl::StatusOr<Index> written =
          root().Write(Batch().Put("large", RandomBytes(5000, ++round_)));
      if (GetParam() == Role::kRoot) {
        EXPECT_THAT(written, StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("full")));
      }
    }
    ASSERT_TRUE(Eventually([&] { return !stats().storage_error.empty(); }));
    EXPECT_THAT(stats().storage_error, HasSubstr("the disk is full"));
    EXPECT_THAT(host_.node().Compact(), StatusIs(absl::StatusCode::kResourceExhausted));
    EXPECT_EQ(Must(ScanAll(host_.node())), before);

    host_.disk().Free();
    ASSERT_TRUE(
        Eventually([&] { return root().Write(Batch().Put("after", Key("", round_))).ok(); }));
    CatchUp();
    EXPECT_EQ(stats().storage_error, "");
    ExpectWholeAndTidy();

    // The half-written record must not cost the writes that came after it.
    const Contents after = Must(ScanAll(host_.node()));
    Dice dice(1);
    host_.Crash(/*power_cut=*/true, dice);
    host_.Start();
    EXPECT_EQ(Must(ScanAll(host_.node())), after);
  }
}

TEST_P(FullDisk, ClosesAndReopensWithAllItHad) {
  const Contents before = KeysOf(host_.node());
  host_.disk().Fill(/*room_bytes=*/100, /*strict=*/false);
  root().Write(Batch().Put("large", RandomBytes(5000, 1))).IgnoreError();
  ASSERT_TRUE(Eventually([&] { return !stats().storage_error.empty(); }));
  host_.Stop();
  host_.disk().Free();
  EXPECT_EQ(KeysOf(*Must(OpenNode({"alone", GetParam()}, host_.dir(), {}))), before);
}

TEST_P(FullDisk, OpensForReadingAndResumes) {
  const Contents before = KeysOf(host_.node());
  host_.Stop();
  host_.disk().Fill(/*room_bytes=*/0, /*strict=*/true);
  host_.Start();
  EXPECT_EQ(KeysOf(host_.node()), before);
  EXPECT_TRUE(host_.node().position().ready);
  EXPECT_THAT(stats().storage_error, HasSubstr("the disk is full"));

  host_.disk().Free();
  ASSERT_TRUE(Eventually([&] { return root().Write(Batch().Put("after", "")).ok(); }));
  CatchUp();
  ExpectWholeAndTidy();
}

TEST(DiskFullOfHistory, FreesItselfAlsoAfterARestart) {
  for (const bool restart : {false, true}) {
    SCOPED_TRACE(restart);
    History history(1);
    LocalFleet fleet(history, {{"root"}});
    LocalHost& host = fleet.host("root");
    const auto root = [&]() -> Store& { return static_cast<Store&>(host.node()); };
    for (int i = 0; i < 12; ++i) Put(root(), "key", RandomBytes(1 << 20, i));
    Must(root().Compact());
    if (restart) host.Stop();
    host.disk().Limit(20 << 20);
    if (restart) host.Start();

    ASSERT_TRUE(Eventually([&] { return root().Write(Batch().Put("after", "")).ok(); }));
    EXPECT_GT(host.disk().refusals(), 0);
    EXPECT_THAT(root().Get("key"), Holds(RandomBytes(1 << 20, 11)));
    EXPECT_THAT(root().GetAt("key", 1), StatusIs(absl::StatusCode::kOutOfRange));
    EXPECT_EQ(Must(root().Stats()).log_first_index, 1);  // History alone was enough.
    EXPECT_OK(root().GetDigest());
  }
}

TEST(DiskTooFullToCompact, TakesWritesAndReopensOnceThereIsRoomOrItHasWaited) {
  for (const bool room : {true, false}) {
    SCOPED_TRACE(room);
    const test::TempDir dir;
    Disk disk(dir.path());
    internal::FakeClock clock;
    const auto node = Must(OpenNode({"root"}, dir.path(), {.runtime = &clock, .env = disk.env()}));
    auto& root = static_cast<Store&>(*node);
    const auto data_after_repair = [&] {
      Must(internal::CommonParts::Of(root).self_repair->Work(internal::MaintenanceMode::kDue));
      return Must(internal::Directory::ReadMarker(dir.path())).data;
    };
    Rewrite(root, 1, /*count=*/100, /*bytes=*/50'000);
    Must(root.Compact());
    const uint64_t before = data_after_repair();

    // This is room enough to reopen, but not to compact.
    const uint64_t used = Must(root.Stats()).disk_bytes;
    disk.Limit(used + (3 << 20));
    EXPECT_THAT(root.Compact(), StatusIs(absl::StatusCode::kResourceExhausted));
    ASSERT_TRUE(Eventually([&] { return Must(root.Stats()).disk_bytes < used + (256 << 10); }));
    EXPECT_OK(root.Write(Batch().Put("during", "")));
    EXPECT_EQ(data_after_repair(), before);

    if (room) disk.Free();
    if (!room) clock.Advance(internal::SelfRepair::kWaitForRoom);
    EXPECT_NE(data_after_repair(), before);
    disk.Free();
    EXPECT_OK(root.Compact());
    EXPECT_THAT(root.Get("during"), Holds(""));
    EXPECT_THAT(LastingStrayFiles(dir.path()), IsEmpty());
  }
}

using FailingDisk = RoleTest;
INSTANTIATE_TEST_SUITE_P(As, FailingDisk,
                         ::testing::Values(Role::kRoot, Role::kReplica, Role::kProxy), NameOf);

TEST_P(FailingDisk, ResumesWritingByItself) {
  for (const int error : {EMFILE, EIO}) {
    SCOPED_TRACE(error);
    Rewrite(root(), ++round_);
    CatchUp();
    host_.disk().Fail(error);
    EXPECT_FALSE(host_.node().Compact().ok());
    root().Write(Batch().Put("during", Key("", error))).IgnoreError();
    ASSERT_TRUE(Eventually([&] { return !stats().storage_error.empty(); }));
    EXPECT_THAT(stats().storage_error, HasSubstr(std::generic_category().message(error)));
    EXPECT_FALSE(stats().position.damaged);

    host_.disk().Free();
    ASSERT_TRUE(Eventually([&] { return root().Write(Batch().Put("after", "")).ok(); }));
    CatchUp();
    EXPECT_EQ(stats().storage_error, "");
    EXPECT_EQ(stats().repairs, 0);
    ExpectWholeAndTidy();
  }
}

using Resync = RoleTest;
INSTANTIATE_TEST_SUITE_P(As, Resync, ::testing::Values(Role::kReplica, Role::kProxy), NameOf);

// The names and sizes of all that a restart can see. It deletes the other data directories unread.
std::map<std::string, uint64_t> Outline(const std::string& dir) {
  const uint64_t current = Must(internal::Directory::ReadMarker(dir)).data;
  std::map<std::string, uint64_t> outline;
  for (const auto& file : std::filesystem::recursive_directory_iterator(dir)) {
    const std::string name = file.path().string().substr(dir.size() + 1);
    if (name.find('/') == std::string::npos || name.starts_with(fmt::format("data.{}/", current))) {
      outline[name] = file.is_directory() ? 0 : file.file_size();
    }
  }
  return outline;
}

TEST_P(Resync, KilledBeforeAnyChangeToAFileLeavesTheOldStateOrTheNew) {
  FallBehind();
  const Contents old_state = KeysOf(host_.node());
  const Contents new_state = KeysOf(root());
  const test::TempDir scratch;
  std::vector<std::string> images;
  std::set<std::map<std::string, uint64_t>> seen;
  Dice dice(1);
  host_.disk().BeforeEachChange([&] {
    for (const bool power_cut : {false, true}) {
      const std::string image = scratch / std::to_string(dice.Next());
      host_.disk().Capture(image, power_cut, dice);
      if (seen.insert(Outline(image)).second) images.push_back(image);
    }
  });
  absl::Cleanup unhook = [&] { host_.disk().BeforeEachChange(nullptr); };
  SetConnected(true);
  CatchUp();
  ExpectWholeAndTidy();
  std::move(unhook).Invoke();

  std::set<Index> indexes;
  for (const std::string& image : images) {
    SCOPED_TRACE(image);
    const Disk disk(image);
    const auto node = Must(OpenNode({"alone", GetParam()}, image, {.env = disk.env()}));
    EXPECT_THAT(KeysOf(*node), AnyOf(old_state, new_state));
    EXPECT_OK(node->GetDigest());
    indexes.insert(node->index());
    node->Close();
    EXPECT_THAT(StrayFiles(image), IsEmpty());
  }
  EXPECT_EQ(indexes.size(), 2);
}

TEST_P(Resync, SurvivesADiskThatFillsBeforeAnyChangeToAFile) {
  // Until a resync is over before the disk fills. The two roles share the work.
  for (int changes = GetParam() == Role::kProxy ? 0 : 1;; changes += 2) {
    SCOPED_TRACE(changes);
    FallBehind();
    const Contents old_state = KeysOf(host_.node());
    const uint64_t refusals = host_.disk().refusals();
    std::atomic<int> left = changes;
    host_.disk().BeforeEachChange([&] {
      if (left-- == 0) host_.disk().Fill(/*room_bytes=*/0, /*strict=*/true);
    });
    SetConnected(true);
    Eventually([&] {
      return host_.disk().refusals() > refusals || host_.node().index() == root().index();
    });
    host_.disk().BeforeEachChange(nullptr);
    EXPECT_THAT(KeysOf(host_.node()), AnyOf(old_state, KeysOf(root())));
    host_.disk().Free();
    SetConnected(true);
    CatchUp();
    ExpectWholeAndTidy();
    if (left >= 0 || HasFailure()) break;
  }
}

TEST(Reopening, NeverSkipsAWriteAheadLogThatItFailsToOpen) {
  // Each of two logs is opened to check it, and again to replay it.
  for (int skipped = 0; skipped < 4; ++skipped) {
    SCOPED_TRACE(skipped);
    History history(1);
    LocalFleet fleet(history, {{"root"}});
    LocalHost& host = fleet.host("root");
    auto& root = static_cast<Store&>(host.node());
    internal::Core& core = *internal::NodeAccess::CoreOf(root);
    Put(root, "key", "old");
    Must(root.Compact());
    Put(root, "key", "new");
    // Flushing one column starts a second log, while the first still has the other columns.
    Must(Must(core.db().Current())->engine().Compact(internal::Column::kMeta));
    Put(root, "other", "");

    host.disk().FailLogOpen(skipped);
    EXPECT_THAT(core.db().Reopen(*Must(core.db().Current())),
                StatusIs(absl::StatusCode::kInternal, HasSubstr("open files")));
    ASSERT_TRUE(Eventually([&] { return root.Write(Batch().Put("after", "")).ok(); }));
    EXPECT_THAT(root.Get("key"), Holds("new"));
  }
}

TEST(BadSector, CountsAsDamageOnlyOnceItHasLasted) {
  const test::TempDir dir;
  Disk disk(dir.path());
  internal::FakeClock clock;
  const auto root = Must(OpenNode({"root"}, dir.path(), {.runtime = &clock, .env = disk.env()}));
  Rewrite(static_cast<Store&>(*root), 1);
  Must(root->Compact());
  Dice dice(1);
  // By its name alone, since a bad sector follows the table when a reopening links it elsewhere.
  disk.Spoil(std::filesystem::path(FilesByKind(dir.path(), dice).at("table of log")).filename());
  auto& repair = *internal::CommonParts::Of(*root).self_repair;

  EXPECT_THAT(root->GetDigest(), StatusIs(absl::StatusCode::kInternal));
  // This fails if a compaction has met the sector too, and the files cannot be opened again yet.
  repair.Work(internal::MaintenanceMode::kDue).IgnoreError();
  EXPECT_EQ(Must(root->Stats()).repairs, 0);
  clock.Advance(internal::SelfRepair::kUnreadableFor);
  Must(repair.Work(internal::MaintenanceMode::kDue));
  EXPECT_EQ(Must(root->Stats()).repairs, 1);
  EXPECT_OK(root->GetDigest());
}

TEST(Reopening, AcknowledgesNothingUntilItsMarkerIsDurable) {
  const test::TempDir dir;
  const test::TempDir images;
  Disk disk(dir.path());
  const auto node = Must(OpenNode({"root"}, dir.path(), {.env = disk.env()}));
  auto& root = static_cast<Store&>(*node);
  disk.Fail(EIO);
  ASSERT_FALSE(root.Write(Batch().Put("key", "refused")).ok());
  disk.FailMarkerSync();
  disk.Free();
  ASSERT_TRUE(Eventually([&] { return root.Write(Batch().Put("key", "acknowledged")).ok(); }));

  Dice dice(1);
  for (int cut = 0; cut < 12; ++cut) {
    const std::string image = disk.Capture(images / Key("", cut), /*power_cut=*/true, dice).path;
    EXPECT_THAT(Must(OpenNode({"root"}, image, {}))->Get("key"), Holds("acknowledged"));
  }
}

// Fails one of the first changes of a flush, while a commit is waiting.
void FailAChangeOfAFlush(int skipped) {
  const test::TempDir dir;
  Disk disk(dir.path());
  const auto node = Must(OpenNode({"root"}, dir.path(), {.env = disk.env()}));
  auto& root = static_cast<Store&>(*node);
  const auto db = Must(internal::NodeAccess::CoreOf(root)->db().Current());
  internal::Engine::WriteSet unsynced(db->engine());
  unsynced.Delete(internal::Column::kMeta, "unused");
  Must(db->WriteUnsynced(unsynced));

  std::atomic<pid_t> writer_id = 0;
  std::future<bool> written;
  disk.BeforeEachChange([&] {
    if (disk.refusals() > 0) return disk.Free();
    if (skipped-- != 0) return;
    written = std::async(std::launch::async, [&] {
      writer_id = gettid();
      return Eventually([&] { return root.Write(Batch().Put("key", "value")).ok(); });
    });
    EXPECT_TRUE(Eventually([&] {
      return ContentsOf(fmt::format("/proc/self/task/{}/stat", writer_id.load())).find(") S ") !=
             std::string::npos;
    }));
    disk.Fail(EIO);
  });
  db->Flush().IgnoreError();
  EXPECT_TRUE(Eventually([&] { return disk.refusals() > 0; }));
  disk.BeforeEachChange(nullptr);
  disk.Free();
  ASSERT_TRUE(written.valid());
  EXPECT_TRUE(written.get());
  EXPECT_THAT(root.Get("key"), Holds("value"));
}

// RocksDB 7.8 aborts if a commit syncs a replaced log whose sync has just failed in a flush. Only a
// log with unsynced writes, such as a proxy's fetched values, is synced there. The first changes
// are that sync, its record, the new log and the directory's sync.
TEST(Flushing, ASyncThatFailsWhileACommitWaitsAbortsNothing) {
  for (int skipped = 0; skipped < 6; ++skipped) {
    SCOPED_TRACE(skipped);
    FailAChangeOfAFlush(skipped);
  }
}

TEST(Maintenance, ACallerGetsItsTurnAmongRunsThatNeverRest) {
  const test::TempDir dir;
  const auto root = Must(OpenNode({"root"}, dir.path(), {}));
  const internal::Deadline give_up = internal::Deadline::After(kPatience);
  std::atomic<int> background_runs = 0;
  internal::MaintenanceTask task(
      *internal::NodeAccess::CoreOf(*root), "testing", [&](internal::MaintenanceMode mode) {
        if (mode == internal::MaintenanceMode::kPaced) ++background_runs;
        // Busy, as an eviction is.
        for (auto end = internal::Deadline::After(absl::Milliseconds(1)); !end.passed();) {
        }
        if (!give_up.passed()) task.Request();
        return absl::OkStatus();
      });
  task.Request();
  for (int turn = 0; turn < 50; ++turn) {
    const int before = background_runs;
    Eventually([&] { return background_runs > before; });
    EXPECT_OK(task.Run(internal::MaintenanceMode::kDue));
  }
  EXPECT_FALSE(give_up.passed());
  task.Stop();
}

// A copy is loaded as whole tables, of which RocksDB reads both ends.
TEST(FailingReads, NeitherAbortNorHideKeysWhileATableIsLoaded) {
  constexpr int kRounds = 40;
  constexpr int kKeys = 50;
  const std::string value = test::RandomBytes(5000, 1);  // So that each is a block of its own.
  int loaded = 0;
  for (int round = 0; round < kRounds; ++round) {
    const test::TempDir dir;
    Disk disk(dir.path());
    const auto root = Must(OpenNode({"root"}, dir.path(), {.env = disk.env()}));
    const auto database = Must(internal::NodeAccess::CoreOf(*root)->db().Current());
    internal::Engine& engine = database->engine();
    internal::Engine::TableWriter table(engine, internal::Column::kData);
    for (int i = 0; i < kKeys; ++i) Must(table.Add(Key("k", i), value));
    disk.FailTableRead(/*skipped=*/round);
    const absl::Status status = table.Finish();
    disk.Free();
    if (!status.ok()) continue;
    ++loaded;
    bool found = false;
    Must(
        engine.Get(internal::Column::kData, Key("k", 0), nullptr, [&](std::string_view /*record*/) {
          found = true;
          return absl::OkStatus();
        }));
    EXPECT_TRUE(found) << "with read " << round << " failing";
  }
  // The rounds cover every read only if the last ones were too late to meet any.
  EXPECT_GT(loaded, 5);
  EXPECT_LT(loaded, kRounds);
}

StoreOptions ShortLog() { return {.retention = {.log_age = absl::ZeroDuration()}}; }

TEST(SlowCopy, CutAnywhereLeavesTheOldStateAndNoFiles) {
  constexpr int kValues = 30;
  constexpr size_t kValueBytes = 100'000;
  test::Deployment deployment(ShortLog());
  test::RootHost& root = deployment.root();
  test::Forwarder wire(root.port());
  Rewrite(*root, 1);
  test::ReplicaHost& replica = deployment.AddReplica({.upstreams = {wire.address()}});
  const Contents old_state = Must(ScanAll(*replica));
  wire.Cut();
  ASSERT_TRUE(Eventually([&] { return root.stats().children == 0; }));
  Rewrite(*root, 2, kValues, kValueBytes);
  Must(root->Compact());

  for (const uint64_t percent : {10, 50, 90}) {
    SCOPED_TRACE(percent);
    root.StopServing();
    wire.Restore();
    wire.FreezeAfter(kValues * kValueBytes * percent / 100);
    root.StartServing();
    ASSERT_TRUE(
        Eventually([&] { return wire.frozen() && !StrayFiles(replica.options.dir).empty(); }));
    wire.Cut();
    EXPECT_THAT(LastingStrayFiles(replica.options.dir), IsEmpty());
    EXPECT_TRUE(Eventually([&] { return root.stats().children == 0; }));
    EXPECT_THAT(LastingStrayFiles(root.options.dir), IsEmpty());
    EXPECT_TRUE(Must(ScanAll(*replica)) == old_state);
  }
  wire.Restore();
  deployment.CatchUp(*replica);
  EXPECT_TRUE(Must(Verify(*root, *replica)).equal());
}

TEST(SlowCopy, IsNotRepeatedBecauseOfAWriteBurst) {
  test::Deployment deployment({.retention = {.log_age = absl::ZeroDuration(), .log_bytes = 1000}});
  test::RootHost& root = deployment.root();
  Rewrite(*root, 1, 100, 10'000);

  // On a slow machine a copy may end before the burst has begun; then a slower one is made.
  int round = 1;
  for (int bytes_per_second = 1 << 20, trims = 0; trims < 2; bytes_per_second /= 4) {
    ASSERT_GE(bytes_per_second, 1 << 16);
    root.server_options.snapshot_bytes_per_second = bytes_per_second;
    root.Restart();
    // The root trims all the log that it may, again and again, until the copy is in.
    test::ReplicaHost& replica =
        deployment.LaunchReplica({.follow = {.silence_timeout = absl::Hours(1)}});
    trims = 0;
    ASSERT_TRUE(Eventually([&] {
      Rewrite(*root, ++round);
      Must(root->Compact());
      ++trims;
      return replica->position().ready;
    }));
    deployment.CatchUp(*replica);
    EXPECT_EQ(replica.stats().snapshots_loaded, 1);
    EXPECT_TRUE(Must(Verify(*root, *replica)).equal());
    replica.Stop();
  }
}

// Zero under AddressSanitizer, which has an allocator of its own.
int64_t HeapBytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

TEST(StalledChild, DelaysNobodyAndCostsBoundedMemory) {
  constexpr int kMegabytes = 64;
  // Small caches, so that the nodes' own memory does not drown the measurement.
  const NodeOptions node{.hot_table_bytes = 0, .memory = MemoryBudget(1 << 20)};
  test::Deployment deployment({.node = node});
  test::RootHost& root = deployment.root();
  test::Forwarder wire(root.port());
  test::ReplicaHost& healthy = deployment.AddReplica({.node = node});
  test::ReplicaHost& stalled = deployment.AddReplica(
      {.upstreams = {wire.address()}, .follow = {.silence_timeout = absl::Hours(1)}, .node = node});
  const int64_t heap_before = HeapBytes();
  wire.Freeze();

  // Far more than the sockets hold, so a parent that waited for this child would stop.
  const std::string bytes = RandomBytes((1 << 20) + kMegabytes, 1);
  for (int i = 0; i < kMegabytes; ++i) Put(*root, "key", bytes.substr(i, 1 << 20));
  deployment.CatchUp(*healthy);
  EXPECT_EQ(stalled->index(), 0);
  healthy.Stop();
  Must(root->Compact());
  // On a slow machine, the parent's keepalive may have ended the stalled stream too.
  ASSERT_TRUE(Eventually([&] { return root.stats().children <= 1; }));
  // The parent also keeps the last 16 chunks that it sent to anyone.
  EXPECT_LT(HeapBytes() - heap_before, (kMegabytes / 2) << 20);

  wire.Restore();
  deployment.CatchUp(*stalled);
  EXPECT_THAT(stalled->Get("key"), Holds(bytes.substr(kMegabytes - 1, 1 << 20)));
}

}  // namespace
}  // namespace qs::campaign
