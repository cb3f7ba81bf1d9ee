// Who wrote what and when, and where a token may write.
#include "absl/strings/str_replace.h"
#include "tests/api/common.h"

namespace qs::test {
namespace {

class ListWrites : public ::testing::Test {
 protected:
  // Writes 1 to 4, a minute apart.
  ListWrites() {
    for (const Batch& batch :
         {Batch().Put("a/1", "").Put("a/2", "").Put("b", "").SetAuthor("ann").SetMessage("first"),
          Batch().Put("b", "2").SetAuthor("bob"), Batch(),
          Batch().Delete("a/1").Put("a/3", "").SetAuthor("ann")}) {
      Must(root_.Write(batch));
      Must(cluster_->AdvanceTime(Minutes(1)));
    }
    start_ = Must(root_.ListWrites({.last = 1})).writes.at(0).time;
  }

  std::unique_ptr<Cluster> cluster_ = Must(Cluster::Create());
  Store& root_ = cluster_->root();
  absl::Time start_;
};

TEST_F(ListWrites, SelectsByEveryPartOfTheQuery) {
  const struct {
    WriteQuery query;
    std::vector<Index> want;
  } cases[] = {
      {{}, {4, 3, 2, 1}},
      {{.limit = 0}, {4, 3, 2, 1}},
      {{.limit = 2}, {4, 3}},
      {{.prefix = "a/"}, {4, 1}},
      {{.prefix = "b", .limit = 1}, {2}},
      {{.prefix = "a/2/"}, {}},
      {{.author = "ann"}, {4, 1}},
      {{.author = ""}, {3}},
      {{.prefix = "b", .author = "ann"}, {1}},
      {{.since = start_ + Minutes(1), .until = start_ + Minutes(2)}, {3, 2}},
      {{.since = start_ + Seconds(61), .until = start_ + Seconds(119)}, {}},
      {{.until = start_ - Seconds(1)}, {}},
      {{.first = 2, .last = 3}, {3, 2}},
      {{.first = 4, .last = 9}, {4}},
      {{.first = 5}, {}},
      {{.last = 0}, {}},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(&c - cases);
    std::vector<Index> found;
    for (const WriteRecord& write : Must(root_.ListWrites(c.query)).writes) {
      found.push_back(write.index);
    }
    EXPECT_EQ(found, c.want);
  }
}

TEST_F(ListWrites, CountsAndNamesOnlyTheKeysUnderThePrefix) {
  EXPECT_THAT(Must(root_.ListWrites({.prefix = "a/", .max_keys = 1})).writes,
              ElementsAre(WriteRecord{4, start_ + Minutes(3), "ann", "", 1, 1, {"a/1"}},
                          WriteRecord{1, start_, "ann", "first", 2, 0, {"a/1"}}));
}

TEST_F(ListWrites, ReachesBackAWeekOnARootAndTwoHoursOnAReplica) {
  Replica& replica = *Must(cluster_->AddReplica());
  Put(root_, "b", "5");
  Must(cluster_->AdvanceTime(Hours(6 * 24)));
  EXPECT_THAT(root_.IndexAt(start_ - Seconds(1)), IsOkAndHolds(0));
  EXPECT_THAT(root_.IndexAt(start_ + Seconds(90)), IsOkAndHolds(2));
  EXPECT_THAT(root_.GetAt("b", 2), Holds("2"));
  EXPECT_THAT(replica.IndexAt(start_ + Seconds(90)), StatusIs(kOutOfRange));
  EXPECT_EQ(Must(replica.ListWrites({})).first_index, 6);

  Must(cluster_->AdvanceTime(Hours(25)));
  EXPECT_THAT(Must(root_.ListWrites({})).writes, IsEmpty());
  EXPECT_THAT(root_.IndexAt(start_ + Seconds(90)), StatusIs(kOutOfRange));
}

TEST_F(ListWrites, KnowsYesterdaysIndexAfterALongSilence) {
  Must(cluster_->AdvanceTime(Hours(30 * 24)));
  Must(root_.Compact());
  Put(root_, "b", "wrong");
  EXPECT_THAT(root_.IndexAt(start_ + Hours(29 * 24)), IsOkAndHolds(4));
  EXPECT_THAT(root_.GetAt("b", 4), Holds("2"));
}

TEST_F(ListWrites, ShowsARevertWhichStaysWithinItsPrefixes) {
  EXPECT_THAT(root_.RevertWith(2, 4, {.allowed_prefixes = {"a/"}}), StatusIs(kPermissionDenied));
  Must(root_.RevertWith(3, 4, {.message = "oops", .author = "bob", .allowed_prefixes = {"a/"}}));
  EXPECT_THAT(
      Must(root_.ListWrites({.first = 5})).writes,
      ElementsAre(WriteRecord{5, start_ + Minutes(4), "bob", "oops", 1, 1, {"a/1", "a/3"}}));
}

class ScopedToken : public ::testing::Test {
 protected:
  // Each TOKEN in `lines` stands for the token.
  absl::StatusOr<std::unique_ptr<AccessPolicy>> Open(const std::string& lines) {
    WriteFile(path_, absl::StrReplaceAll(lines, {{"TOKEN", token_}}));
    return AccessPolicy::Open("unix:unused", {.token_file = path_});
  }

  TempDir dir_;
  const std::string path_ = dir_ / "tokens";
  const std::string token_ = GenerateToken();
  const std::string header_ = "Bearer " + token_;
};

TEST_F(ScopedToken, GrantsItsNameAndPrefixes) {
  const struct {
    const char* lines;
    std::vector<std::string> certificate;
    const char* name;
    std::vector<std::string> prefixes;
  } cases[] = {
      {"# A comment.\nTOKEN write", {}, "token-line-2", {}},
      {"TOKEN write", {"edge", "other"}, "edge", {}},
      {"TOKEN write name=ci", {"edge"}, "ci", {}},
      {"TOKEN write prefix=a/ dns name=ci prefix=b=c#d", {}, "ci", {"a/", "b=c#d"}},
      {R"(TOKEN write name=ci prefix=my\040app\\)", {}, "ci", {R"(my app\)"}},
      {"TOKEN write name=ci prefix=a/\nTOKEN write prefix=b/\nTOKEN read", {}, "ci", {"a/", "b/"}},
      {"TOKEN write name=ci prefix=a/\nTOKEN write flags name=other", {}, "ci", {"a/"}},
      {"TOKEN write name=ci prefix=a/\nTOKEN write", {}, "ci", {}},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.lines);
    const auto policy = Must(Open(c.lines));
    const Grant grant = Must(policy->CheckWriter(header_, c.certificate, "dns"));
    EXPECT_EQ(grant.name, c.name);
    EXPECT_EQ(grant.prefixes, c.prefixes);
    EXPECT_THAT(policy->Check(header_, c.certificate, "dns", Right::kWrite),
                StatusIs(c.prefixes.empty() ? kOk : kPermissionDenied));
  }
}

TEST_F(ScopedToken, ReadsItsWholeDatabaseAndWritesNoOther) {
  const auto policy = Must(Open("TOKEN read,write dns prefix=a/"));
  EXPECT_OK(policy->Check(header_, {}, "dns", Right::kRead));
  EXPECT_THAT(policy->CheckWriter(header_, {}, "flags"), StatusIs(kPermissionDenied));
  EXPECT_THAT(policy->CheckWriter("Bearer other", {}, "dns"), StatusIs(kUnauthenticated));
}

TEST_F(ScopedToken, OnABadLineGetsNothingAndIsNotQuoted) {
  const std::pair<const char*, const char*> cases[] = {
      {"TOKEN write prefix=", "prefix= takes"},
      {"TOKEN write prefix= a/", "no space after"},
      {"TOKEN write prefix = a/", "expected database names"},
      {"TOKEN write prefixes=a/", "expected database names"},
      {R"(TOKEN write prefix=a\q)", "bad escape"},
      {"TOKEN prefix=a/", "expected read, write"},
      {"TOKEN read prefix=a/", "reading is granted by database"},
      {"TOKEN write name=", "name= takes"},
      {"TOKEN write name=a name=b", "only one name"},
      {"TOKEN write name=ci,prefix=a/", "by spaces"},
      {"TOKEN write name=TOKEN", "must not hold the token"},
  };
  for (const auto& [line, fault] : cases) {
    SCOPED_TRACE(line);
    EXPECT_THAT(Open(line), FailsWith(HasSubstr(fault)));
    EXPECT_THAT(TokenFileWarnings(path_),
                ElementsAre(::testing::AllOf(HasSubstr("line 1"), Not(HasSubstr(token_)))));
  }
}

TEST_F(ScopedToken, BindsAClient) {
  Must(Open("TOKEN read,write name=ci prefix=a/"));
  const auto root = Must(Store::Open({.dir = dir_ / "root"}));
  const std::string address = "unix:" + (dir_ / "root.sock");
  const Security security{.token_file = path_};
  const auto server = Must(Server::Start({.listen = address, .security = security}, *root));
  const auto client = Must(Client::Connect({.address = address, .security = security}));

  const Index foreign = Put(*root, "b", "v");
  const Index own = Must(client->Write(Batch().Put("a/1", "v").SetAuthor("forged")));
  EXPECT_THAT(client->Get("b"), Holds("v"));
  EXPECT_THAT(client->Write(Batch().Put("a/2", "v").DeletePrefix("")), StatusIs(kPermissionDenied));
  EXPECT_THAT(client->Revert(foreign, own), StatusIs(kPermissionDenied));
  EXPECT_THAT(client->RevertWith(own, own, {.author = "forged"}), IsOkAndHolds(own + 1));
  EXPECT_EQ(Must(root->ListWrites({.author = "ci"})).writes.size(), 2);
}

TEST(Grant, CoversEveryPartOfABatch) {
  const Grant grant{"ci", {"a/", "b/"}};
  EXPECT_OK(grant.Check(
      Batch().Put("a/", "").Delete("b/1").DeletePrefix("a/").RequireUnchanged("b/x", 1)));
  for (const Batch& batch :
       {Batch().Put("a", ""), Batch().Put("c", "", Hours(1)), Batch().Delete("c"),
        Batch().RequireAbsent("c"), Batch().DeletePrefix("a"), Batch().DeletePrefix(""),
        Batch().RequireUnchanged("", 1)}) {
    EXPECT_THAT(grant.Check(batch), StatusIs(kPermissionDenied));
    EXPECT_OK(Grant().Check(batch));
  }
}

}  // namespace
}  // namespace qs::test
