#include "lib/storage/data_files.h"

#include <gtest/gtest.h>
#include <rocksdb/db.h>
#include <rocksdb/env.h>
#include <rocksdb/listener.h>
#include <rocksdb/options.h>

#include <string>
#include <utility>
#include <vector>

#include "lib/storage/memory_pool.h"
#include "lib/storage/opened_db.h"
#include "lib/storage/tables.h"
#include "lib/storage/tuning.h"
#include "tests/internal/disk.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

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

// RocksDB with two columns. The Engine is left out, because it would refuse what only a race lets
// past it.
struct BareDatabase {
  BareDatabase(const std::string& dir, rocksdb::Env& real)
      : record(test::Must(SyncRecord::Open(real, dir, {}))) {
    rocksdb::DBOptions options;
    options.env = &real;
    options.create_if_missing = options.create_missing_column_families = true;
    env = Supervise(options, health, record.get(), {});
    const rocksdb::ColumnFamilyOptions column =
        TuneColumn(Column::kData, {.memory = std::make_shared<MemoryPool>(1 << 20)});
    OpenedDb opened = nullptr;
    status = rocksdb::DB::Open(options, dir, {{"default", column}, {"other", column}}, &columns,
                               &opened);
    db = std::unique_ptr<rocksdb::DB>(std::exchange(opened, nullptr));
  }
  BareDatabase(const BareDatabase&) = delete;
  ~BareDatabase() {
    for (rocksdb::ColumnFamilyHandle* column : columns) delete column;
  }

  bool PutInBoth(const std::string& value, bool sync) {
    rocksdb::WriteBatch batch;
    for (rocksdb::ColumnFamilyHandle* column : columns) {
      EXPECT_TRUE(batch.Put(column, "key", value).ok());
    }
    rocksdb::WriteOptions options;
    options.sync = sync;
    return db->Write(options, &batch).ok();
  }
  std::string ValueIn(size_t column) {
    std::string value;
    EXPECT_TRUE(db->Get({}, columns.at(column), "key", &value).ok());
    return value;
  }

  Health health{""};
  std::unique_ptr<SyncRecord> record;
  std::unique_ptr<rocksdb::Env> env;
  std::vector<rocksdb::ColumnFamilyHandle*> columns;
  std::unique_ptr<rocksdb::DB> db;
  rocksdb::Status status;
};

class RocksDbOnAFaultyDisk : public ::testing::Test {
 protected:
  const test::TempDir dir_;
  test::Disk disk_;
};

TEST_F(RocksDbOnAFaultyDisk, RecoversAFailedWriteWholeOrNotAtAllDespiteAFlush) {
  {
    BareDatabase failing(dir_.path(), *disk_.env());
    ASSERT_TRUE(failing.status.ok());
    ASSERT_TRUE(failing.PutInBoth("old", /*sync=*/false));
    disk_.fail_next_directory_sync = true;
    ASSERT_FALSE(failing.PutInBoth("new", /*sync=*/true));
    EXPECT_FALSE(failing.db->Flush({}, failing.columns[0]).ok());
    ASSERT_TRUE(failing.db->PauseBackgroundWork().ok());  // It waits for a flush that has begun.
  }
  BareDatabase recovered(dir_.path(), *disk_.env());
  ASSERT_TRUE(recovered.status.ok());
  EXPECT_EQ(recovered.ValueIn(0), recovered.ValueIn(1));
}

TEST_F(RocksDbOnAFaultyDisk, DoesNotTakeAShortageOfDescriptorsForAnInvalidDatabase) {
  ASSERT_TRUE(BareDatabase(dir_.path(), *disk_.env()).status.ok());
  disk_.fail_next_random_access_open = true;
  EXPECT_EQ(BareDatabase(dir_.path(), *disk_.env()).status.ToString(), "OK");
}

TEST_F(RocksDbOnAFaultyDisk, DoesNotTakeATableWhoseSizeCannotBeReadForDamaged) {
  ASSERT_TRUE(BareDatabase(dir_.path(), *disk_.env()).PutInBoth("value", /*sync=*/true));
  // Reopening moves the log into tables.
  ASSERT_TRUE(BareDatabase(dir_.path(), *disk_.env()).status.ok());
  int refusals = 0;
  for (int skipped = 0; skipped < 8; ++skipped) {
    disk_.table_sizes_left = skipped;
    const absl::Status status = ReadStatus(BareDatabase(dir_.path(), *disk_.env()).status);
    EXPECT_FALSE(absl::IsDataLoss(status)) << status;
    refusals += status.ok() ? 0 : 1;
  }
  EXPECT_GT(refusals, 0);
}

}  // namespace
}  // namespace qs::internal
