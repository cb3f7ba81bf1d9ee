// What damage costs a node, and what the operator's tools say about it.
#include <filesystem>
#include <fstream>

#include "lib/util/coding.h"
#include "qs/qs.h"
#include "tests/support/data.h"
#include "tests/support/deployment.h"

namespace qs::test {
namespace {

namespace fs = std::filesystem;
using enum absl::StatusCode;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

constexpr int kKeys = 2000;

// A table has its column's name near its end.
fs::path LargestTable(const std::string& dir, const std::string& column) {
  std::string largest;
  for (const auto& file : fs::recursive_directory_iterator(dir)) {
    if (file.path().extension() != ".sst") continue;
    const std::string bytes = ReadFile(file.path());
    if (bytes.find("name" + column, bytes.rfind("column.family")) != std::string::npos &&
        (largest.empty() || bytes.size() > fs::file_size(largest))) {
      largest = file.path();
    }
  }
  return largest;
}

// RocksDB parses a table's properties before it verifies them, and this bit trips an assertion.
void DamageProperties(const fs::path& table) {
  std::string bytes = ReadFile(table);
  // The footer's second field is where the next block starts, after a trailer of five bytes.
  const uint64_t next_block =
      internal::ByteReader(std::string_view(bytes).substr(bytes.size() - 52)).Varint();
  bytes[next_block - 6] = '\x80';
  std::ofstream(table, std::ios::binary) << bytes;
}

// Flips a bit a third of the way into the largest table of a column.
void DamageTable(const std::string& dir, const std::string& column) {
  const fs::path largest = LargestTable(dir, column);
  ASSERT_NE(largest, "");
  const std::string bytes = ReadFile(largest);
  std::fstream file(largest, std::ios::in | std::ios::out | std::ios::binary);
  file.seekp(static_cast<std::streamoff>(bytes.size() / 3));
  file.put(static_cast<char>(bytes[bytes.size() / 3] ^ 1));
}

class Damage : public ::testing::Test {
 protected:
  void Fill(int round) {
    for (int first = 0; first < kKeys; first += 100) {
      Batch batch;
      for (int i = first; i < first + 100; ++i) {
        batch.Put(Key("key", i), RandomBytes(200, round * kKeys + i));
      }
      Must(root_->Write(batch));
    }
  }

  // Damages a table that the host has not read since it started.
  template <typename HostType>
  static void Strike(HostType& host, const std::string& column) {
    Must(host->Compact());
    host.Stop();
    DamageTable(host.options.dir, column);
    host.Start();
  }

  Deployment deployment_;
  RootHost& root_ = deployment_.root();
};

TEST_F(Damage, ToARootsLogCostsOnlyTheLogBeforeIt) {
  ReplicaHost& far_behind = deployment_.AddReplica();
  far_behind.Stop();
  Fill(1);
  ReplicaHost& near = deployment_.AddReplica();
  near.Stop();
  Put(*root_, "last", "");
  const Contents contents = Must(ScanAll(*root_));
  Strike(root_, "log");

  far_behind.Start();
  deployment_.CatchUp(*far_behind);
  EXPECT_EQ(far_behind.stats().snapshots_loaded, 1);
  ASSERT_TRUE(Eventually([&] { return root_.stats().repairs == 1; }));
  near.Start();
  deployment_.CatchUp(*near);
  EXPECT_EQ(near.stats().snapshots_loaded, 0);
  EXPECT_EQ(Must(ScanAll(*root_)), contents);
  EXPECT_FALSE(root_->position().damaged);
  EXPECT_OK(root_->Write(Batch().Put("next", "")));
  EXPECT_OK(root_->Compact());
}

TEST_F(Damage, ToARootsHistoryIsFoundByVerifyAndCostsOnlyHistory) {
  Fill(1);
  Fill(2);
  Strike(root_, "mvcc");
  EXPECT_THAT(root_->GetDigest(), StatusIs(kDataLoss, HasSubstr("history")));
  ASSERT_TRUE(Eventually([&] { return root_.stats().repairs == 1; }));
  EXPECT_THAT(root_->GetAt(Key("key", 0), 1), StatusIs(kOutOfRange));
  EXPECT_EQ(Must(root_->GetDigest()).keys, kKeys);
  EXPECT_EQ(root_.stats().log_first_index, 1);
}

TEST_F(Damage, ToAStoppedRootsHistoryIsDroppedByRepair) {
  Fill(1);
  Fill(2);
  Strike(root_, "mvcc");
  root_.Stop();
  const RepairReport report = Must(Repair(root_.options.dir));
  EXPECT_THAT(report.dropped, ::testing::ElementsAre(HasSubstr("history")));
  EXPECT_EQ(report.cause, "");
  root_.Start();
  EXPECT_EQ(Must(root_->GetDigest()).keys, kKeys);
  EXPECT_EQ(root_->position().generation, 1);
}

TEST_F(Damage, ToARunningRootsWriteAheadLogIsSavedFromMemory) {
  Put(*root_, "before", "");
  for (const auto& file : fs::directory_iterator(root_.options.dir + "/data.1")) {
    if (file.path().extension() == ".log") fs::remove(file);
  }
  EXPECT_THAT(root_->GetDigest(), StatusIs(kDataLoss, HasSubstr("saved from memory")));
  Put(*root_, "after", "");
  root_.Restart();
  EXPECT_EQ(Must(root_->GetDigest()).keys, 2);
}

TEST_F(Damage, ToAReplicaIsRepairedOnlyAsTheLastCopy) {
  Fill(1);
  ReplicaHost& replica = deployment_.AddReplica();
  replica.Stop();
  fs::remove(replica.options.dir + "/data.2/CURRENT");
  EXPECT_THAT(Promote(replica.options.dir), StatusIs(kDataLoss, HasSubstr("mends itself")));
  EXPECT_THAT(Repair(replica.options.dir), StatusIs(kFailedPrecondition, HasSubstr("last copy")));
  EXPECT_EQ(Must(Repair(replica.options.dir, {.last_copy = true})).keys, kKeys);
  EXPECT_EQ(Must(ScanAll(*Must(Store::Open({.dir = replica.options.dir})))), Must(ScanAll(*root_)));
}

TEST_F(Damage, ToACachedValueIsOnlyAMiss) {
  ProxyHost& proxy = deployment_.AddProxy();
  Fill(1);
  deployment_.CatchUp(*proxy);
  Strike(proxy, "values");
  for (int i = 0; i < kKeys; ++i) {
    ASSERT_THAT(proxy->Get(Key("key", i), {.timeout = kPatience}),
                Holds(RandomBytes(200, kKeys + i)));
  }
  EXPECT_GT(proxy.stats().misses, 0);
  ASSERT_TRUE(Eventually([&] { return proxy.stats().repairs == 1; }));
  Fill(2);
  deployment_.CatchUp(*proxy);
  EXPECT_OK(proxy->Compact());
  EXPECT_EQ(proxy.stats().snapshots_loaded, 0);
}

TEST_F(Damage, ToARootsDataIsRepairedIntoAGenerationThatFollowersCopy) {
  root_.options.retention.log_age = absl::ZeroDuration();
  root_.Restart();
  Fill(1);
  Contents contents = Must(ScanAll(*root_));
  ReplicaHost& replica = deployment_.AddReplica();
  replica.Stop();
  ASSERT_TRUE(Eventually([&] { return root_.stats().children == 0; }));
  Strike(root_, "default");

  EXPECT_THAT(ScanAll(*root_),
              StatusIs(kDataLoss, AllOf(HasSubstr("a healthy replica"), HasSubstr("qs repair"))));
  EXPECT_TRUE(root_->position().damaged);
  EXPECT_THAT(root_->Backup(deployment_.NewPath()), StatusIs(kDataLoss));
  root_.Stop();
  EXPECT_THAT(Promote(root_.options.dir), StatusIs(kDataLoss));

  const RepairReport report = Must(Repair(root_.options.dir));
  EXPECT_THAT(report.cause, HasSubstr("checksum"));
  EXPECT_EQ(report.expected_keys, kKeys);
  EXPECT_THAT(report.lost_writes, IsEmpty());
  EXPECT_TRUE(fs::exists(report.set_aside));
  // One block is lost, and no more.
  ASSERT_THAT(report.doubtful_keys, SizeIs(1));
  EXPECT_LT(report.keys, kKeys);
  EXPECT_GT(report.keys, kKeys - 25);
  contents.erase(contents.lower_bound(report.doubtful_keys[0].begin),
                 contents.lower_bound(report.doubtful_keys[0].end));
  EXPECT_EQ(Must(Repair(root_.options.dir)).cause, "");

  root_.Start();
  replica.Start();
  EXPECT_EQ(Must(ScanAll(*root_)), contents);
  ASSERT_TRUE(Eventually([&] { return replica->position().generation == report.generation; }));
  EXPECT_EQ(Must(ScanAll(*replica)), contents);
}

TEST_F(Damage, ToATablesPropertiesIsAnErrorAndNoAbort) {
  Fill(1);
  const Contents contents = Must(ScanAll(*root_));
  Must(root_->Compact());
  root_.Stop();
  const fs::path table = LargestTable(root_.options.dir, "default");
  DamageProperties(table);

  EXPECT_THAT(Store::Open({.dir = root_.options.dir}),
              StatusIs(kDataLoss, HasSubstr("checksum mismatch in the properties")));
  Must(Repair(root_.options.dir));
  root_.Start();
  EXPECT_EQ(Must(ScanAll(*root_)), contents);
}

TEST_F(Damage, ToThePropertiesOfATableThatHasGrownIsAnErrorAndNoAbort) {
  Fill(1);
  Must(root_->Compact());
  root_.Stop();
  const fs::path table = LargestTable(root_.options.dir, "default");
  DamageProperties(table);
  std::ofstream(table, std::ios::binary | std::ios::app) << "more";
  EXPECT_THAT(Store::Open({.dir = root_.options.dir}),
              StatusIs(kDataLoss, HasSubstr("no table's footer")));
}

// The footer has no checksum, and RocksDB allocates whatever size it gives.
TEST_F(Damage, ToATablesFooterIsAnErrorAndNoHugeAllocation) {
  Fill(1);
  Must(root_->Compact());
  root_.Stop();
  const fs::path table = LargestTable(root_.options.dir, "default");
  std::string bytes = ReadFile(table);
  // A block at offset 1 of 2^48 bytes, and another of one byte.
  const std::string handles = "\x01\x80\x80\x80\x80\x80\x80\x40\x01\x01";
  bytes.replace(bytes.size() - 52, handles.size(), handles);
  std::ofstream(table, std::ios::binary) << bytes;
  EXPECT_THAT(Store::Open({.dir = root_.options.dir}), StatusIs(kDataLoss, HasSubstr("footer")));
}

TEST_F(Damage, ThatTheLogCoversIsRepairedWithoutLoss) {
  Fill(1);
  Delete(*root_, Key("key", kKeys / 3));
  const Contents contents = Must(ScanAll(*root_));
  Strike(root_, "default");
  root_.Stop();
  EXPECT_THAT(Must(Repair(root_.options.dir)).doubtful_keys, IsEmpty());
  root_.Start();
  EXPECT_EQ(Must(ScanAll(*root_)), contents);
}

}  // namespace
}  // namespace qs::test
