// Deleting a prefix, and requiring that one is unchanged.
#include <random>

#include "tests/api/common.h"

namespace qs::test {
namespace {

TEST(DeletePrefix, AgreesWithAMapWhateverTheOrderInTheBatch) {
  const auto cluster = Must(Cluster::Create());
  Store& root = cluster->root();
  std::mt19937 random(1);
  const auto word = [&](size_t length) {
    std::string text;
    while (text.size() < length) text += std::string_view("\0a\xff", 3)[random() % 3];
    return text;
  };
  std::map<std::string, std::string> model;
  for (int round = 0; round < 100; ++round) {
    Batch batch;
    for (int i = 0; i < 20; ++i) {
      const std::string key = word(1 + random() % 3);
      if (random() % 8 == 0) {
        const std::string prefix = random() % 20 == 0 ? "" : key;
        batch.DeletePrefix(prefix);
        std::erase_if(model, [&](const auto& item) { return item.first.starts_with(prefix); });
      } else if (random() % 8 == 0) {
        batch.Delete(key);
        model.erase(key);
      } else {
        batch.Put(key, model[key] = word(1));
      }
    }
    Must(root.Write(batch));
    std::map<std::string, std::string> found;
    for (const auto& [key, entry] : Must(ScanAll(root))) found[key] = entry.value;
    ASSERT_EQ(found, model) << "round " << round;
    ASSERT_EQ(StatsOf(root).keys, model.size());
  }
}

TEST(DeletePrefix, KeepsTheIndexOfAKeyThatIsPutBackAndCanBeReverted) {
  const auto cluster = Must(Cluster::Create());
  Store& root = cluster->root();
  Must(root.Write(Batch().Put("a/same", "v").Put("a/gone", "v").Put("a0", "v")));
  EXPECT_THAT(root.Write(Batch().DeletePrefix("a/").RequireAbsent("a/gone")), StatusIs(kAborted));
  Must(root.Write(Batch().DeletePrefix("a/").Put("a/same", "v")));
  EXPECT_EQ(Must(ScanAll(root)), (Contents{{"a/same", {"v", 1}}, {"a0", {"v", 1}}}));
  Must(root.Revert(2, 2));
  EXPECT_THAT(root.Get("a/gone"), Holds("v", 3));
}

TEST(DeletePrefix, IsRefusedWholeIfItsKeysTakeTheBatchBeyondItsLimit) {
  const auto cluster = Must(Cluster::Create());
  Store& root = cluster->root();
  Fill(root, "a/", 100, 1);
  Batch batch;
  const std::string large(kMaxValueBytes - 100, 'x');
  for (const char* key : {"1", "2", "3", "4"}) batch.Put(key, large);
  EXPECT_THAT(root.Write(batch.DeletePrefix("a/")),
              StatusIs(kInvalidArgument, HasSubstr("prefix \"a/\" holds more")));
  EXPECT_EQ(StatsOf(root).keys, 100);
}

TEST(Batch, ValidatesPrefixesAndNotes) {
  const std::string most(kMaxKeyBytes, 'x');
  EXPECT_OK(Batch().DeletePrefix(most).RequireUnchanged("", 0).SetMessage(most).Validate());
  const std::string more = most + "x";
  for (const Batch& batch : {Batch().DeletePrefix(more), Batch().RequireUnchanged(more, 0),
                             Batch().SetMessage(more), Batch().SetAuthor(more)}) {
    EXPECT_THAT(batch.Validate(), StatusIs(kInvalidArgument, HasSubstr("4097 bytes")));
  }
}

struct Evidence {
  const char* name;
  bool log;
  bool history;
};

void PrintTo(const Evidence& evidence, std::ostream* out) { *out << evidence.name; }

// The root has its log, its history or both.
class RequireUnchanged : public ::testing::TestWithParam<Evidence> {
 protected:
  absl::Status Check(std::string_view prefix, Index since) {
    Must(cluster_->AdvanceTime(Minutes(1)));
    return root_.Write(Batch().RequireUnchanged(prefix, since)).status();
  }

  std::unique_ptr<Cluster> cluster_ =
      Must(Cluster::Create({.retention = {.history = GetParam().history ? Hours(1) : Seconds(1),
                                          .log_age = GetParam().log ? Hours(1) : Seconds(1)}}));
  Store& root_ = cluster_->root();
};

INSTANTIATE_TEST_SUITE_P(, RequireUnchanged,
                         ::testing::Values(Evidence{"Both", true, true},
                                           Evidence{"Log", true, false},
                                           Evidence{"History", false, true}),
                         ::testing::PrintToStringParamName());

TEST_P(RequireUnchanged, SeesEveryKindOfChangeAndNoOther) {
  const std::string long_key = "a/" + std::string(200, 'x');
  const struct {
    const char* name;
    std::vector<Batch> writes;
    bool changes;
  } cases[] = {
      {"nothing", {}, false},
      {"new keys", {Batch().Put("a/1", "1").Put(long_key, "1")}, true},
      {"the same bytes", {Batch().Put("a/1", "1")}, false},
      {"neighbours", {Batch().Put("a", "").Put("a0", ""), Batch().Delete("a").Delete("a0")}, false},
      {"new bytes", {Batch().Put("a/1", "2")}, true},
      {"a delete", {Batch().Delete(long_key)}, true},
      {"a delete of nothing", {Batch().Delete("a/none")}, false},
      {"a key that came and went", {Batch().Put("a/", ""), Batch().Delete("a/")}, true},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    const Index since = root_.index();
    // More than the first budget of either way of telling.
    Put(root_, "elsewhere", RandomBytes(300 * kKiB, since));
    for (const Batch& batch : c.writes) Must(root_.Write(batch));
    if (c.changes) {
      EXPECT_THAT(Check("a/", since), StatusIs(kAborted, HasSubstr("\"a/\" has changed since")));
    } else {
      EXPECT_OK(Check("a/", since));
    }
  }
}

TEST_P(RequireUnchanged, FailsIfTheRootCannotTell) {
  Put(root_, "elsewhere", "1");
  const Index last = Put(root_, "elsewhere", "2");
  EXPECT_THAT(Check("a/", last + 1), StatusIs(kAborted, HasSubstr("cannot tell")));
  Must(cluster_->AdvanceTime(Hours(2)));
  EXPECT_THAT(Check("a/", last - 1), StatusIs(kAborted, HasSubstr("cannot tell")));
  EXPECT_OK(Check("", last));
}

}  // namespace
}  // namespace qs::test
