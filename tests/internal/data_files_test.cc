#include "lib/storage/data_files.h"

#include <gtest/gtest.h>
#include <rocksdb/env.h>
#include <rocksdb/listener.h>
#include <rocksdb/options.h>

#include "tests/support/files.h"

namespace qs::internal {
namespace {

// Each of these keeps a race inside RocksDB from making a close hang.
class SupervisedRocksDb : public ::testing::Test {
 protected:
  bool MayAwaitRecovery() {
    bool recover = true;
    for (const auto& listener : options_.listeners) {
      listener->OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason::kFlush,
                                     rocksdb::Status::NoSpace(), &recover);
    }
    return recover;
  }

  Health health_{""};
  rocksdb::DBOptions options_;
  const std::unique_ptr<rocksdb::Env> env_ = Supervise(options_, health_, nullptr, {});
};

TEST_F(SupervisedRocksDb, NeverSeesTheFreeSpaceThatWouldStartItsRecovery) {
  const test::TempDir dir;
  uint64_t bytes = 0;
  ASSERT_TRUE(rocksdb::Env::Default()->GetFreeSpace(dir.path(), &bytes).ok());
  EXPECT_TRUE(env_->GetFreeSpace(dir.path(), &bytes).IsNoSpace());
}

TEST_F(SupervisedRocksDb, AwaitsNoRecoveryOnceItIsClosing) {
  EXPECT_FALSE(health_.BeginClosing());
  EXPECT_FALSE(MayAwaitRecovery());
}

TEST_F(SupervisedRocksDb, IsWaitedForAtClosingIfItMayAwaitRecovery) {
  EXPECT_TRUE(MayAwaitRecovery());
  EXPECT_TRUE(health_.BeginClosing());
}

}  // namespace
}  // namespace qs::internal
