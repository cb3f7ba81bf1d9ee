// How qs keeps an idle host quiet.
#include <rocksdb/env.h>

#include <atomic>
#include <memory>
#include <utility>

#include "lib/storage/rocksdb_globals.h"
#include "lib/util/shared_threads.h"
#include "lib/util/tasks.h"
#include "qs/store.h"
#include "tests/support/data.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace qs::test {
namespace {

using internal::PeriodicTask;
using internal::Runtime;

TEST(Ticks, ABlockedPeriodicTaskHoldsUpNoOther) {
  std::atomic<bool> blocked = true;
  std::atomic<int> blocker_runs = 0;
  std::atomic<int> runs = 0;
  // The first run is a requested one, and only the second is on a tick.
  PeriodicTask blocker(Runtime::System(), absl::Milliseconds(500), [&] {
    if (++blocker_runs == 2) blocked.wait(true);
  });
  PeriodicTask other(Runtime::System(), absl::Milliseconds(500), [&] {
    if (blocker_runs >= 2) ++runs;
  });
  blocker.Request();
  EXPECT_TRUE(Eventually([&] { return blocker_runs > 0; }));
  other.Request();
  EXPECT_TRUE(Eventually([&] { return runs >= 2; }));
  EXPECT_EQ(blocker_runs, 2);
  blocked = false;
  blocked.notify_all();
}

TEST(StoragePool, ANodeLeavesRocksDbsOwnPoolsToTheHost) {
  rocksdb::Env& hosts = *rocksdb::Env::Default();
  const auto sizes = [&] {
    return std::pair(hosts.GetBackgroundThreads(rocksdb::Env::HIGH),
                     hosts.GetBackgroundThreads(rocksdb::Env::LOW));
  };
  const auto before = sizes();
  const TempDir dir;
  const auto root = Must(Store::Open({.dir = dir / "root"}));
  Put(*root, "k", "v");
  EXPECT_OK(root->Compact());
  EXPECT_EQ(sizes(), before);
}

TEST(StoragePool, FlushesPassCompactionsAndWaitingJobsCanBeCancelled) {
  struct Jobs {
    std::atomic<int> started = 0;
    std::atomic<int> cancelled = 0;
    std::atomic<int> ended = 0;
    std::atomic<bool> flushed = false;
  };
  constexpr int kCompactions = internal::kStorageThreads - 1;
  static Jobs jobs;  // They may outlive a failing test.
  std::construct_at(&jobs);
  const auto compact = [](void* /*nothing*/) {
    ++jobs.started;
    jobs.flushed.wait(false);
    ++jobs.ended;
  };
  const auto cancel = [](void* /*nothing*/) { ++jobs.cancelled; };
  const auto flush = [](void* /*nothing*/) {
    jobs.flushed = true;
    jobs.flushed.notify_all();
  };
  const auto env =
      internal::WithStoragePool(rocksdb::NewCompositeEnv(rocksdb::Env::Default()->GetFileSystem()));
  for (int i = 0; i < kCompactions + 2; ++i) {
    env->Schedule(compact, nullptr, rocksdb::Env::LOW, &jobs, cancel);
  }
  env->Schedule(compact, nullptr, rocksdb::Env::LOW, /*tag=*/nullptr, cancel);
  EXPECT_TRUE(Eventually([] { return jobs.started == kCompactions; }));
  EXPECT_EQ(env->UnSchedule(&jobs, rocksdb::Env::LOW), 2);
  EXPECT_EQ(jobs.cancelled, 2);

  env->Schedule(flush, nullptr, rocksdb::Env::HIGH);
  EXPECT_TRUE(Eventually([] { return jobs.ended == kCompactions + 1; }));
}

}  // namespace
}  // namespace qs::test
