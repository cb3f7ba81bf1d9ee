// Rule 16: a node never opens below what it has acknowledged or shown without saying so.
#include <filesystem>
#include <map>

#include "lib/api/common_parts.h"
#include "lib/db/self_repair.h"
#include "lib/storage/sync_record.h"
#include "qs/recovery.h"
#include "tests/internal/rig.h"

namespace qs::test {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using ::testing::HasSubstr;

constexpr int kWrites = 20;

// The largest file of the data directory whose name has `part`.
std::string FileOf(const std::string& dir, std::string_view part) {
  std::map<uint64_t, std::string> by_size;
  for (const auto& file : fs::recursive_directory_iterator(dir)) {
    if (file.path().filename().native().find(part) != std::string::npos) {
      by_size[file.file_size()] = file.path();
    }
  }
  return by_size.rbegin()->second;
}

// Where the records of a short write-ahead log or MANIFEST start.
std::vector<size_t> RecordsOf(const std::string& bytes) {
  std::vector<size_t> starts;
  for (size_t at = 0; at < bytes.size();
       at += 7 + static_cast<uint8_t>(bytes[at + 4]) + 256 * static_cast<uint8_t>(bytes[at + 5])) {
    starts.push_back(at);
  }
  return starts;
}

// Makes a record seem to reach beyond the file's end, which RocksDB takes for a torn write.
void FlipLength(const std::string& path, size_t from_end) {
  std::string bytes = ReadFile(path);
  const std::vector<size_t> starts = RecordsOf(bytes);
  bytes[starts.at(starts.size() - from_end) + 5] ^= 0x40;
  WriteFile(path, bytes);
}

std::map<std::string, std::string> FilesOf(const std::string& dir) {
  std::map<std::string, std::string> files;
  for (const auto& file : fs::recursive_directory_iterator(dir)) {
    if (file.is_regular_file()) files[file.path()] = ReadFile(file.path());
  }
  return files;
}

class Rule16 : public Rig {
 protected:
  static void Fill(Store& root, const std::string& value = "first") {
    for (int i = 0; i < kWrites; ++i) Put(root, Key("key", i), value);
  }

  // By every way in, and without a change to any file.
  void ExpectRefused(const std::string& name) {
    const auto before = FilesOf(dir(name));
    EXPECT_THAT(Store::Open({.dir = dir(name)}), StatusIs(StatusCode::kDataLoss));
    EXPECT_THAT(Store::Open({.dir = dir(name), .node = {.read_only = true}}),
                StatusIs(StatusCode::kDataLoss));
    EXPECT_THAT(qs::Promote(dir(name)), StatusIs(StatusCode::kDataLoss));
    EXPECT_THAT(Restore(dir(name), dir("restored")), StatusIs(StatusCode::kDataLoss));
    EXPECT_TRUE(FilesOf(dir(name)) == before);
  }

  // Two flushes, the second of which only overwrites, and a write after them.
  void FillTables() {
    Store& root = OpenRoot();
    for (const char* value : {"first", "second"}) {
      Fill(root, value);
      Must(DatabaseOf(root)->Flush());
    }
    Put(root, "last", "");
    Close("root");
  }
};

TEST_F(Rule16, FlippedLengthInTheWriteAheadLogIsRefused) {
  Fill(OpenRoot());
  Close("root");
  FlipLength(FileOf(dir("root"), ".log"), /*from_end=*/1);
  ExpectRefused("root");
}

TEST_F(Rule16, FlippedLengthInTheManifestIsRefused) {
  FillTables();
  FlipLength(FileOf(dir("root"), "MANIFEST"), /*from_end=*/8);
  ExpectRefused("root");
}

TEST_F(Rule16, DataWithoutASyncRecordIsCheckedAgainstItself) {
  FillTables();
  fs::remove(FileOf(dir("root"), internal::SyncRecord::kFileName));
  fs::copy(dir("root"), dir("whole"), fs::copy_options::recursive);
  EXPECT_THAT(OpenRoot("whole").Get(Key("key", 0)), Holds("second"));
  FlipLength(FileOf(dir("root"), "MANIFEST"), /*from_end=*/8);
  ExpectRefused("root");
}

TEST_F(Rule16, TornWriteThatWasNeverAcknowledgedOpens) {
  Fill(OpenRoot());
  Close("root");
  // The start of one more record, whose later pages never reached the disk.
  const std::string log = FileOf(dir("root"), ".log");
  const std::string bytes = ReadFile(log);
  const std::string last = bytes.substr(RecordsOf(bytes).back());
  WriteFile(log, bytes + last.substr(0, 20) + std::string(last.size() + 4096, '\0'));
  EXPECT_EQ(Put(OpenRoot(), "next", ""), kWrites + 1);
}

TEST_F(Rule16, MarkerThatNamesReplacedDataIsRefused) {
  Store& root = OpenRoot();
  Replica& replica = OpenReplica();
  const std::string old_marker = ReadFile(dir("replica") + "/QS");
  const std::unique_ptr<Snapshot> keeps_old_data = Must(replica.GetSnapshot());
  Must(CoreOf(replica).db().Reopen(*DatabaseOf(replica)));
  Reach(replica, Put(root, "key", ""));

  fs::copy(dir("replica"), dir("killed"), fs::copy_options::recursive);
  WriteFile(dir("killed") + "/QS", old_marker);
  EXPECT_THAT(Replica::Open({.dir = dir("killed")}), StatusIs(StatusCode::kDataLoss));
}

TEST_F(Rule16, DamagedFollowerTakesNoSnapshotBehindWhatItShowed) {
  Store& root = OpenRoot();
  Reach(OpenReplica("behind"), Put(root, "early", ""));
  network_.SetConnected("behind", false);
  Fill(root);
  Reach(OpenReplica(), root.index());
  Close("replica");
  fs::remove(FileOf(dir("replica"), "CURRENT"));
  Close("behind");
  OpenReplica("behind", {});
  OpenRoot("other");
  network_.SetConnected("behind", true);

  for (const auto& [upstream, reason] :
       {std::pair("behind", "behind this node's 21"), std::pair("other", "another database")}) {
    const auto replica =
        Must(internal::OpenReplica({.dir = dir("replica"), .upstreams = {upstream}},
                                   {.dialer = network_.DialerFor("replica")}));
    EXPECT_TRUE(Eventually([&, reason = reason] {
      return replica->position().ready ||
             replica->Stats()->upstream_error.find(reason) != std::string::npos;
    }));
    EXPECT_THAT(replica->Get("early"), StatusIs(StatusCode::kDataLoss));
  }
  EXPECT_THAT(OpenReplica().Get(Key("key", kWrites - 1)), Holds("first"));
}

TEST_F(Rule16, OlderSyncRecordDoesNotLetInASnapshotBehindTheData) {
  Store& root = OpenRoot();
  Replica& healthy = OpenReplica();
  const Index early = Put(root, "key", "old");
  Reach(OpenReplica("behind"), early);
  Close("behind");
  Reach(healthy, early);
  const std::string record = FileOf(dir("replica"), "SYNCED");
  const std::string older = ReadFile(record);
  Reach(healthy, Put(root, "key", "new"));
  Must(healthy.Compact());  // It deletes the log that the older record names.
  Close("replica");
  WriteFile(record, older);
  OpenReplica("behind", {});

  const auto replica = Must(internal::OpenReplica({.dir = dir("replica"), .upstreams = {"behind"}},
                                                  {.dialer = network_.DialerFor("replica")}));
  EXPECT_TRUE(Eventually([&] {
    return replica->position().ready ||
           replica->Stats()->upstream_error.find("behind this node's") != std::string::npos;
  }));
  EXPECT_THAT(replica->Get("key"), StatusIs(StatusCode::kDataLoss));
}

TEST_F(Rule16, DamageThatWasFoundOutlastsTheLossOfTheSyncRecord) {
  Store& root = OpenRoot();
  Replica& healthy = OpenReplica();
  Reach(healthy, Put(root, "key", "old"));
  const std::string log = FileOf(dir("replica"), ".log");
  const uint64_t old_bytes = fs::file_size(log);
  Reach(healthy, Put(root, "key", "new"));
  Close("replica");
  fs::resize_file(log, old_bytes);

  for (int start = 0; start < 2; ++start) {
    const auto replica =
        Must(internal::OpenReplica({.dir = dir("replica"), .upstreams = {"nobody"}},
                                   {.dialer = network_.DialerFor("replica")}));
    EXPECT_THAT(replica->Get("key"), StatusIs(StatusCode::kDataLoss)) << "start " << start;
    replica->Close();
    fs::remove(fs::path(log).replace_filename("SYNCED"));
  }
}

TEST_F(Rule16, MissingKeyEndsEveryAnswerUntilAResync) {
  Store& root = OpenRoot();
  Fill(root);
  Replica& replica = OpenReplica();
  EXPECT_THAT(replica.Get(Key("key", 1)), Holds("first"));
  network_.SetConnected("replica", false);
  {
    const std::shared_ptr<internal::Database> database = DatabaseOf(replica);
    internal::Engine::WriteSet writes(database->engine());
    writes.Delete(internal::Column::kData, Key("key", 0));
    Must(database->WriteUnsynced(writes));
  }
  EXPECT_THAT(replica.GetDigest(), StatusIs(StatusCode::kDataLoss, HasSubstr("19 of 20 keys")));
  Must(internal::CommonParts::Of(replica).self_repair->Work(internal::MaintenanceMode::kDue));
  EXPECT_TRUE(host("replica").Logs("19 of 20 keys"));
  for (const std::string& key : {Key("key", 0), Key("key", 1), Key("absent", 0)}) {
    EXPECT_THAT(replica.Get(key), StatusIs(StatusCode::kDataLoss)) << key;
  }

  network_.SetConnected("replica", true);
  EXPECT_TRUE(Eventually([&] { return replica.Get(Key("key", 0)).ok(); }));
  EXPECT_THAT(replica.Get(Key("key", 0)), Holds("first"));
  EXPECT_TRUE(Eventually([&] { return replica.TryGet("absent").has_value(); }));
}

}  // namespace
}  // namespace qs::test
