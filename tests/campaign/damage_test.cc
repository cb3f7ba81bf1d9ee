// The sweep: every kind of file of each role, damaged in each way, while stopped, killed or
// running.
#include "tests/campaign/damage.h"

#include <filesystem>
#include <fstream>
#include <set>
#include <tuple>

#include "absl/flags/declare.h"
#include "absl/flags/flag.h"
#include "lib/api/common_parts.h"
#include "lib/db/node_access.h"
#include "lib/db/self_repair.h"
#include "lib/replication/follower.h"
#include "lib/util/status.h"
#include "qs/recovery.h"
#include "tests/campaign/local_host.h"
#include "tests/support/data.h"
#include "tests/support/status.h"

ABSL_DECLARE_FLAG(uint64_t, seed);

namespace qs::campaign {
namespace {

namespace fs = std::filesystem;
using test::Contents;
using test::Eventually;
using test::Key;
using test::kPatience;
using test::Must;
using test::ScanAll;
using test::StatusIs;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::IsSupersetOf;

constexpr int kKeys = 120;

enum class State : uint8_t { kStopped, kKilled, kRunning };

// Overwrites some keys and deletes some, in several commits.
void WriteRound(Writer& root, int round) {
  for (int part = 0; part < 4; ++part) {
    Batch batch;
    for (int i = part; i < kKeys; i += 4) {
      if (round > 0 && i % 3 != round % 3) continue;
      if (round > 0 && i % 7 == round) {
        batch.Delete(Key("key", i));
      } else {
        batch.Put(Key("key", i), test::RandomBytes(150, round * kKeys + i));
      }
    }
    Must(root.Write(batch));
  }
}

std::optional<Entry> Lookup(const Contents& contents, const std::string& key) {
  const auto it = contents.find(key);
  return it == contents.end() ? std::nullopt : std::optional(it->second);
}

class Sweep : public ::testing::TestWithParam<std::tuple<Role, State>> {
 protected:
  static Role role() { return std::get<Role>(GetParam()); }
  static State state() { return std::get<State>(GetParam()); }
  static std::vector<NodeSpec> Nodes() {
    std::vector<NodeSpec> nodes = {{"root"}};
    if (role() != Role::kRoot) nodes.push_back({"follower", role(), {"root"}});
    return nodes;
  }

  // Leaves an image with several tables in each column and writes in its write-ahead log, and two
  // older ones.
  Sweep() {
    for (int round = 0; round < 4; ++round) {
      WriteRound(root(), round);
      Must(host_.node().WaitFor(root().index(), kPatience));
      if (round < 3)
        Must(Must(internal::NodeAccess::CoreOf(host_.node())->db().Current())->Flush());
      if (round == 1 || round == 2) {
        test::Put(root(), "between", std::to_string(round));
        Must(host_.node().WaitFor(root().index(), kPatience));
        host_.disk().Capture(scratch_ / Key("older", round), /*power_cut=*/false, dice_);
      }
    }
    expected_ = Must(ScanAll(root()));
    index_ = root().index();
    state() == State::kKilled ? host_.Kill() : host_.Stop();
    fs::rename(host_.dir(), scratch_ / "image");
    if (state() != State::kRunning) return;
    // A running node makes one more round, so that it has files that are its own.
    if (role() != Role::kRoot) WriteRound(root(), 4);
    Reset();
    StartAndAdvance();
    expected_ = Must(ScanAll(*node_));
    index_ = node_->index();
  }

  Store& root() { return static_cast<Store&>(fleet_.host("root").node()); }

  void Reset() {
    node_.reset();
    fs::remove_all(host_.dir());
    fs::copy(scratch_ / "image", host_.dir(), fs::copy_options::recursive);
    host_.disk().ForgetUnsynced();
  }

  absl::Status Start(bool connected) {
    node_.reset();
    fleet_.wires().network().SetConnected(host_.name(), connected);
    QS_ASSIGN_OR_RETURN(node_, OpenNode(host_.spec(), host_.dir(),
                                        {.env = host_.disk().env(),
                                         .dialer = fleet_.wires().DialerFor(host_.name())}));
    return absl::OkStatus();
  }

  void StartAndAdvance() {
    Must(Start(/*connected=*/true));
    if (role() == Role::kRoot) {
      WriteRound(static_cast<Store&>(*node_), 4);
    } else {
      Must(node_->WaitFor(root().index(), kPatience));
    }
  }

  // The newest older copy of that kind of file that differs from the one at `path`.
  std::string OlderCopy(const std::string& kind, const std::string& path) {
    if (kind == "QS") return "format 1\nrole " + std::string(RoleName(role())) + "\ndata 0\n";
    for (const int round : {2, 1}) {
      const std::string dir = scratch_ / Key("older", round);
      std::string older = ContentsOf(dir + "/" + FilesByKind(dir, dice_)[kind]);
      if (older != ContentsOf(path)) return older;
    }
    return "";
  }

  // Returns whether every read was answered.
  bool ExpectNoWrongAnswer() {
    const ReadOptions quick{.timeout = absl::Milliseconds(role() == Role::kProxy ? 1 : 30'000)};
    if (node_->position().ready) EXPECT_EQ(node_->index(), index_);
    bool answered = true;
    for (int i = 0; i <= kKeys; ++i) {
      const Result got = node_->Get(Key("key", i), quick);
      answered &= got.ok();
      if (got.ok()) EXPECT_EQ(*got, Lookup(expected_, Key("key", i))) << i;
      if (!got.ok() && role() != Role::kProxy) {
        EXPECT_THAT(got, StatusIs(absl::StatusCode::kDataLoss));
      }
    }
    const absl::StatusOr<Contents> all = ScanAll(*node_, {.read = quick});
    if (all.ok()) EXPECT_TRUE(*all == expected_);
    return answered && all.ok();
  }

  // Verifying finds what reads have not, and the rest would happen within half a second.
  bool IsSoundAfterMending() {
    const internal::CommonParts& parts = internal::CommonParts::Of(*node_);
    if (parts.follower != nullptr) parts.follower->RetryNow();
    node_->GetDigest().IgnoreError();
    parts.self_repair->Work(internal::MaintenanceMode::kDue).IgnoreError();
    return node_->GetDigest().ok() && !node_->position().damaged;
  }

  void ExpectFollowerHeals() {
    ExpectNoWrongAnswer();
    fleet_.wires().network().SetConnected(host_.name(), true);
    ASSERT_TRUE(Eventually([&] { return IsSoundAfterMending(); }))
        << node_->GetDigest().status() << "; " << Must(node_->Stats()).upstream_error;
    EXPECT_TRUE(Eventually([&] { return ScanAll(*node_).value_or(Contents()) == expected_; }));
    EXPECT_TRUE(Must(Verify(root(), *node_)).equal());
    outcomes_.insert(Must(node_->Stats()).repairs > 0 ? "mended" : "unharmed");
  }

  void ExpectRootWholeOrRepairable(const std::string& kind, absl::Status status) {
    if (status.ok()) {
      ExpectNoWrongAnswer();
      if (IsSoundAfterMending()) {
        EXPECT_TRUE(ExpectNoWrongAnswer());
        outcomes_.insert(Must(node_->Stats()).repairs > 0 ? "mended" : "unharmed");
        EXPECT_EQ(test::Put(static_cast<Store&>(*node_), "next", ""), index_ + 1);
        return;
      }
      status = node_->GetDigest().status();
      node_.reset();
    }
    outcomes_.insert("refused");
    EXPECT_FALSE(IsExpendable(kind)) << status;
    EXPECT_THAT(status, StatusIs(absl::StatusCode::kDataLoss,
                                 AllOf(HasSubstr("a healthy replica"), HasSubstr("qs repair"))));
    ExpectRepairSaysWhatIsLost();
  }

  void ExpectRepairSaysWhatIsLost() {
    const RepairReport report = Must(Repair(host_.dir()));
    Must(Start(/*connected=*/true));
    const Contents saved = Must(ScanAll(*node_));
    if (report.cause.empty()) {
      EXPECT_TRUE(saved == expected_);
      return;
    }
    EXPECT_EQ(node_->position().generation, 2);
    EXPECT_EQ(node_->index(), index_);
    EXPECT_EQ(Must(node_->GetDigest()).keys, report.keys);
    for (int i = 0; i < kKeys; ++i) {
      const std::string key = Key("key", i);
      const std::optional<Entry> entry = Lookup(expected_, key);
      const bool doubtful = std::ranges::any_of(report.doubtful_keys, [&](const auto& range) {
        return range.begin <= key && (range.end.empty() || key < range.end);
      });
      const bool lost = std::ranges::any_of(report.lost_writes, [&](const auto& range) {
        return !entry || (range.first <= entry->index && entry->index <= range.last);
      });
      if (!doubtful && !lost) EXPECT_EQ(Lookup(saved, key), entry) << key << ": " << report.cause;
    }
  }

  void Try(const std::string& kind, Harm harm) {
    Reset();
    if (state() == State::kRunning) StartAndAdvance();
    // A running node's compaction may remove a table just as it is chosen.
    std::string path;
    bool damaged = false;
    for (int tries = state() == State::kRunning ? 20 : 1; tries > 0 && !damaged; --tries) {
      path = host_.dir() + "/" + FilesByKind(host_.dir(), dice_)[kind];
      damaged = fs::is_regular_file(path) && Damage(path, harm, dice_, OlderCopy(kind, path));
    }
    if (!damaged) return;
    damaged_.insert(kind);
    SCOPED_TRACE(fmt::format("--seed={}: {} of {}", absl::GetFlag(FLAGS_seed), NameOf(harm), path));

    if (state() == State::kRunning) {
      role() == Role::kRoot ? void(ExpectNoWrongAnswer()) : ExpectFollowerHeals();
      if (role() == Role::kRoot && dice_.OneIn(2)) IsSoundAfterMending();
    }
    const absl::Status opened = Start(/*connected=*/role() == Role::kRoot);
    if (role() == Role::kRoot) return ExpectRootWholeOrRepairable(kind, opened);
    ASSERT_OK(opened);
    ExpectFollowerHeals();
    EXPECT_THAT(LastingStrayFiles(host_.dir()), IsEmpty());
  }

  Dice dice_{absl::GetFlag(FLAGS_seed)};
  test::TempDir scratch_;
  History history_{1};
  LocalFleet fleet_{history_, Nodes()};
  LocalHost& host_ = fleet_.host(Nodes().back().name);
  std::unique_ptr<Node> node_;
  Contents expected_;
  Index index_ = 0;
  std::set<std::string> damaged_;
  std::set<std::string> outcomes_;
};

std::string NameOfCase(const ::testing::TestParamInfo<Sweep::ParamType>& info) {
  const auto [role, state] = info.param;
  return fmt::format("{}_{}", RoleName(role),
                     std::array{"stopped", "killed", "running"}[static_cast<size_t>(state)]);
}

INSTANTIATE_TEST_SUITE_P(
    Damage, Sweep,
    ::testing::Combine(::testing::Values(Role::kRoot, Role::kReplica, Role::kProxy),
                       ::testing::Values(State::kStopped, State::kKilled, State::kRunning)),
    NameOfCase);

TEST_P(Sweep, GivesNoWrongAnswerAndEveryFollowerHeals) {
  for (const auto& [kind, path] : FilesByKind(scratch_ / "image", dice_)) {
    for (const Harm harm : kHarms) {
      Try(kind, harm);
      if (HasFailure()) return;
    }
  }
  EXPECT_THAT(damaged_,
              IsSupersetOf({"QS", "SYNCED", "CURRENT", "MANIFEST", "write-ahead log",
                            "table of default", "table of log", "table of meta",
                            role() == Role::kProxy ? "table of values" : "table of mvcc"}));
  EXPECT_THAT(outcomes_, IsSupersetOf({"unharmed", "mended"}));
  EXPECT_EQ(outcomes_.contains("refused"), role() == Role::kRoot);
}

TEST(MisplacedLogRecords, AreATornEndUnlessTheyCouldHideALostWrite) {
  History history(1);
  LocalFleet fleet(history, {{"root"}});
  LocalHost& host = fleet.host("root");
  Dice dice(1);
  Contents expected;
  int round = 0;
  // Returns the write-ahead log. A flush just before the crash would leave it empty.
  const auto write_and_crash = [&] {
    fs::path log;
    EXPECT_TRUE(Eventually([&] {
      if (round > 0) host.Start();
      WriteRound(static_cast<Store&>(host.node()), round++);
      expected = Must(ScanAll(host.node()));
      host.Kill();
      log = FilesByKind(host.dir(), dice)["write-ahead log"];
      return fs::file_size(host.dir() / log) > 1000;
    }));
    return log;
  };
  const std::string flushed = ContentsOf(host.dir() / write_and_crash());
  const fs::path log = write_and_crash();
  const auto contents_of = [](const std::string& dir) -> absl::StatusOr<Contents> {
    QS_ASSIGN_OR_RETURN(const auto root, Store::Open({.dir = dir}));
    return ScanAll(*root);
  };

  for (const std::string& misplaced : {flushed, ContentsOf(host.dir() / log)}) {
    const test::TempDir scratch;
    const std::string known = scratch / "known";
    const std::string unknown = scratch / "unknown";
    for (const std::string& dir : {known, unknown}) {
      fs::copy(host.dir(), dir, fs::copy_options::recursive);
      std::ofstream(dir / log.parent_path() / "000900.log") << misplaced;
    }
    EXPECT_TRUE(Must(contents_of(known)) == expected);

    ASSERT_TRUE(fs::remove(unknown / log.parent_path() / "SYNCED"));
    EXPECT_THAT(contents_of(unknown).status(), StatusIs(absl::StatusCode::kDataLoss));
    Must(Repair(unknown));
    EXPECT_TRUE(Must(contents_of(unknown)) == expected);
  }
}

TEST(MisplacedLogRecords, AtTheStartOfALogNeverUndoAWrite) {
  const test::TempDir scratch;
  const std::string dir = scratch / "root";
  const auto open = [&] { return Store::Open({.dir = dir}); };
  Dice dice(1);
  const auto log = [&] { return dir + "/" + FilesByKind(dir, dice)["write-ahead log"]; };
  std::string stale;
  // A flush may take the write out of the log before it is copied.
  ASSERT_TRUE(Eventually([&] {
    const std::unique_ptr<Store> root = Must(open());
    test::Put(*root, "key", "old");
    stale = ContentsOf(log());
    return stale.find("old") != std::string::npos;
  }));
  test::Put(*Must(open()), "key", "new");
  ASSERT_TRUE(Eventually([&] { return open().ok() && ContentsOf(log()).empty(); }));
  std::ofstream(log()) << stale;

  // The first refusal must not hide the damage from the second.
  for (int i = 0; i < 2; ++i) EXPECT_THAT(open().status(), StatusIs(absl::StatusCode::kDataLoss));
  EXPECT_EQ(ContentsOf(log()), stale);
  Must(Repair(dir));
  EXPECT_THAT(Must(open())->Get("key"), test::Holds("new"));
}

}  // namespace
}  // namespace qs::campaign
