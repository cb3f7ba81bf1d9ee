// A time to live outlasts every way in which a root's data is moved or rebuilt.
#include <filesystem>

#include "lib/storage/log_entry.h"
#include "qs/recovery.h"
#include "tests/internal/rig.h"

namespace qs::test {
namespace {

using absl::Hours;
using absl::Minutes;
using internal::kFirstFormat;
using internal::kNewestFormat;
using ::testing::HasSubstr;
using ::testing::StartsWith;

class LeasedKeys : public Rig {
 protected:
  static void WriteLeases(Store& root) {
    Must(root.Write(
        Batch().Put("early", "v", Minutes(1)).Put("late", "v", Hours(1)).Put("plain", "v")));
  }

  // Only the clock moves, so the root must notice by itself.
  void ExpectExpiries(Node& root) {
    const Index index = root.index();
    EXPECT_EQ(Must(ScanAll(root)).size(), 3);
    clock_.Advance(Minutes(1));
    Reach(root, index + 1);
    EXPECT_THAT(root.Get("early"), IsAbsent());
    EXPECT_THAT(root.Get("late"), Holds("v"));
    EXPECT_THAT(root.Get("plain"), Holds("v"));
  }

  std::string MarkerOf(const std::string& name) const { return ReadFile(dir(name) + "/QS"); }
};

TEST_F(LeasedKeys, SurviveARestart) {
  WriteLeases(OpenRoot());
  ExpectExpiries(OpenRoot());
}

TEST_F(LeasedKeys, ThatAreOverdueAreGoneWhenOpenReturnsUnlessItOnlyReads) {
  WriteLeases(OpenRoot());
  Close("root");
  clock_.Advance(Minutes(2));
  for (const bool read_only : {true, false}) {
    const auto root = Must(
        internal::OpenStore({.dir = dir("root"), .node = {.read_only = read_only}}, {&clock_}));
    EXPECT_EQ(root->index(), read_only ? 1 : 2);
    EXPECT_EQ(Must(root->Get("early")).has_value(), read_only);
  }
}

TEST_F(LeasedKeys, SurviveThePromoteOfAStoppedReplicaThatHadASnapshot) {
  WriteLeases(OpenRoot());
  EXPECT_EQ(Must(OpenReplica().Stats()).snapshots_loaded, 1);
  ExpectExpiries(Promote("replica"));
}

TEST_F(LeasedKeys, AreLeftAloneByAReplicaUntilItIsPromotedWhileRunning) {
  Store& root = OpenRoot();
  Replica& replica = OpenReplica();
  WriteLeases(root);
  Reach(replica, 1);
  Close("root");
  clock_.Advance(Minutes(1));
  Must(replica.Compact());
  EXPECT_THAT(replica.Get("early"), Holds("v"));
  Must(CoreOf(replica).parts().Promote(0));
  Reach(replica, 2);
  EXPECT_THAT(replica.Get("early"), IsAbsent());
  EXPECT_THAT(replica.Get("late"), Holds("v"));
}

TEST_F(LeasedKeys, SurviveABackupAndARestore) {
  Store& root = OpenRoot();
  WriteLeases(root);
  Must(root.Backup(dir("backup")));
  Must(Restore(dir("backup"), dir("restored")));
  for (const char* name : {"backup", "restored"})
    EXPECT_THAT(MarkerOf(name), StartsWith("format 2"));
  ExpectExpiries(OpenRoot("restored"));
}

TEST_F(LeasedKeys, SurviveARepairThatSalvagesTheRecords) {
  WriteLeases(OpenRoot());
  Close("root");
  std::filesystem::remove(dir("root") + "/QS");
  std::filesystem::remove(dir("root") + "/data.1/CURRENT");
  EXPECT_EQ(Must(Repair(dir("root"))).keys, 3);
  EXPECT_THAT(MarkerOf("root"), StartsWith("format 2"));
  ExpectExpiries(OpenRoot());
}

TEST_F(LeasedKeys, SurviveTheLossOfTheColumnThatIndexesThem) {
  Store& root = OpenRoot();
  WriteLeases(root);
  DatabaseOf(root)
      ->engine()
      .health()
      .Note(internal::Column::kMeta, absl::DataLossError("a bad block"))
      .IgnoreError();
  ASSERT_TRUE(host("root").Logs("dropped the commit times"));
  ExpectExpiries(root);
}

TEST_F(LeasedKeys, KeepTheirTimeWhenTheyAreSetAside) {
  Store& root = OpenRoot();
  OpenReplica("ahead");
  OpenReplica("behind");
  Close("behind");
  WriteLeases(root);
  Reach(OpenReplica("ahead"), 1);
  Promote("behind");
  ASSERT_TRUE(host("ahead").Logs("set aside"));
  EXPECT_THAT(ReadFile(dir("ahead") + "/set-aside.replica/puts.jsonl"),
              HasSubstr(R"("key":"early","value":"v","qs_expires":"2023-11-14T22:14:20.000000Z")"));
}

using Format = LeasedKeys;

TEST_F(Format, RisesOnEveryNodeWithTheFirstWriteThatNeedsIt) {
  Store& root = OpenRoot();
  Replica& replica = OpenReplica();
  Proxy& proxy = OpenProxy();
  const auto expect = [&](const char* format) {
    Reach(replica, root.index());
    Reach(proxy, root.index());
    for (const char* name : {"root", "replica", "proxy"}) {
      EXPECT_THAT(MarkerOf(name), StartsWith(format)) << name;
    }
  };
  Put(root, "a/1", "v");
  Must(root.Write(Batch().RequireUnchanged("a/", 1).DeletePrefix("a/")));
  expect("format 1");
  Must(root.Write(Batch().SetMessage("why")));
  expect("format 2");
  Promote("replica");
  EXPECT_THAT(MarkerOf("replica"), StartsWith("format 2"));
}

TEST_F(Format, OfAnEntryOrASnapshotIsTheOldestThatHoldsIt) {
  Store& root = OpenRoot();
  const struct {
    Batch batch;
    uint32_t entry;
    uint32_t snapshot;
  } cases[] = {
      {Batch().Put("k", "1"), kFirstFormat, kFirstFormat},
      {Batch().Put("k", "2").SetAuthor("ci"), kNewestFormat, kFirstFormat},
      {Batch().Put("k", "3", Hours(1)), kNewestFormat, kNewestFormat},
      {Batch().Put("other", ""), kFirstFormat, kNewestFormat},
      {Batch().Delete("k"), kFirstFormat, kFirstFormat},
  };
  for (const auto& c : cases) {
    const Index index = Must(root.Write(c.batch));
    SCOPED_TRACE(index);
    Must(DatabaseOf(root)->ReadLog(index, index, [&](std::string_view encoded) {
      EXPECT_EQ(internal::FormatOfEntry(encoded), c.entry);
      return true;
    }));
    EXPECT_EQ(Must(Must(internal::View::Of(DatabaseOf(root))).SnapshotFormat()), c.snapshot);
  }
}

TEST_F(Format, OfAProxyRisesWithASnapshot) {
  WriteLeases(OpenRoot());
  OpenProxy();
  EXPECT_THAT(MarkerOf("proxy"), StartsWith("format 2"));
}

TEST(MarkerFormat, IsKeptApartFromADeposal) {
  for (const uint32_t format : {kFirstFormat, kNewestFormat}) {
    const std::string text =
        internal::Marker{.data = 1, .deposed_by = 3, .format = format}.Encode();
    EXPECT_THAT(text, StartsWith("format 2"));
    EXPECT_EQ(Must(internal::Marker::Decode(text)).format, format);
  }
}

}  // namespace
}  // namespace qs::test
