// The checker accepts what a real root says, and rejects each way of getting it wrong.
#include "tests/campaign/checker.h"

#include <algorithm>
#include <functional>

#include "tests/campaign/workload.h"
#include "tests/support/data.h"
#include "tests/support/status.h"

namespace qs::campaign {
namespace {

using test::FailsWith;
using test::IsOkAndHolds;
using test::Must;
using ::testing::HasSubstr;
using Kind = WatchEvent::Kind;

class CheckerTest : public ::testing::Test {
 protected:
  static constexpr Index kLast = 40;

  CheckerTest() {
    for (Index i = 1; i <= kLast; ++i) {
      const History::Planned write = history_.Plan();
      Must(history_.Acknowledge(write.point, Must(root_->Write(write.batch))));
    }
  }

  Answer At(std::string_view key, Index index) {
    return {std::string(key), Must(root_->GetAt(key, index))};
  }

  std::vector<Item> Items() {
    std::vector<Item> items;
    for (const auto& [key, entry] : Must(test::ScanAll(*root_))) items.push_back({key, entry});
    return items;
  }

  absl::Status CheckScan(std::vector<Item> items) {
    const auto answers = ClaimsOfScan("", std::move(items), /*complete=*/true);
    return answers.ok() ? ExplainCurrent(history_, {}, kLast, *answers).status() : answers.status();
  }

  std::vector<WatchEvent> Watched(const WatchOptions& options) {
    const std::unique_ptr<Watcher> watcher = Must(root_->Watch(options));
    std::vector<WatchEvent> events;
    while (events.empty() || events.back().cursor.index < kLast) {
      events.push_back(Must(watcher->Next(test::kPatience)));
    }
    return events;
  }

  absl::Status CheckWatch(const WatchOptions& options, const std::vector<WatchEvent>& events) {
    WatchChecker checker(history_, options);
    absl::Status status;
    for (const WatchEvent& event : events) status.Update(checker.Accept(event));
    return status;
  }

  test::TempDir dir_;
  History history_{1};
  const std::unique_ptr<Store> root_ = Must(Store::Open({.dir = dir_.path()}));
};

TEST_F(CheckerTest, RejectsWrongGets) {
  const Answer right = At(kHeadKey, 20);
  EXPECT_THAT(ExplainGet(history_, {1, 5}, right), IsOkAndHolds(Point{1, 20}));
  EXPECT_THAT(ExplainGet(history_, {1, 20}, right), IsOkAndHolds(Point{1, 20}));
  const struct {
    const char* name;
    Index floor;
    std::optional<Entry> entry;
  } cases[] = {
      {"stale", 21, right.entry},
      {"falsely absent", 5, std::nullopt},
      {"other bytes", 5, Entry{right.entry->value + "x", 20}},
      {"never written", 5, Entry{right.entry->value, kLast + 1}},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    EXPECT_THAT(ExplainGet(history_, {1, c.floor}, {right.key, c.entry}),
                FailsWith(HasSubstr("no point from the floor on fits")));
  }
}

TEST_F(CheckerTest, RejectsATornBatchAndAFallingIndex) {
  const std::string key = history_.Changes({1, kLast}, "", false).value().front().key;
  ASSERT_NE(key, kHeadKey);
  const std::vector whole = {At(key, kLast), At(kHeadKey, kLast)};
  const std::vector before = {At(key, kLast - 1), At(kHeadKey, kLast - 1)};
  const std::vector torn = {before[0], whole[1]};
  EXPECT_OK(ExplainCurrent(history_, {}, kLast, whole));
  EXPECT_OK(ExplainPast(history_, {1, kLast}, kLast - 1, before));
  EXPECT_THAT(ExplainCurrent(history_, {}, kLast, torn), FailsWith(HasSubstr("was answered as")));
  EXPECT_THAT(ExplainCurrent(history_, {1, kLast}, kLast - 1, before),
              FailsWith(HasSubstr("fell")));
  EXPECT_THAT(ExplainPast(history_, {}, kLast + 1, whole), FailsWith(HasSubstr("never written")));
}

TEST_F(CheckerTest, RejectsAnswersThatNeverHeldTogether) {
  const std::string key = history_.Changes({1, kLast}, "", false).value().front().key;
  const std::vector whole = {At(key, kLast), At(kHeadKey, kLast)};
  const std::vector torn = {At(key, kLast - 1), whole[1]};
  EXPECT_THAT(ExplainTogether(history_, {}, whole), IsOkAndHolds(Point{1, kLast}));
  EXPECT_THAT(ExplainTogether(history_, {}, torn), FailsWith(HasSubstr("no point")));
}

TEST_F(CheckerTest, RejectsAScanThatIgnoresItsDirectionOrItsSeek) {
  const std::vector<Item> up = Items();
  const std::vector<Item> down(up.rbegin(), up.rend());
  EXPECT_OK(ClaimsOfScan("", down, true, {.reverse = true}));
  EXPECT_THAT(ClaimsOfScan("", up, true, {.reverse = true}), FailsWith(HasSubstr("out of order")));
  EXPECT_OK(ClaimsOfScan("", {up.begin() + 1, up.end()}, true, {.sought = up[1].key}));
  EXPECT_THAT(ClaimsOfScan("", up, true, {.sought = up[1].key}),
              FailsWith(HasSubstr("out of order")));
}

TEST_F(CheckerTest, RejectsAnAgeThatHidesAWrite) {
  const auto explain = [&](Index index, absl::Duration age) {
    return ExplainAge(history_, Now(), {Role::kReplica, true, 1, index, age});
  };
  EXPECT_THAT(explain(kLast, absl::ZeroDuration()), IsOkAndHolds(Point{1, kLast}));
  EXPECT_OK(explain(0, absl::Hours(1)));
  EXPECT_THAT(explain(kLast - 1, absl::ZeroDuration()), FailsWith(HasSubstr("hides index 40")));
}

TEST_F(CheckerTest, RejectsWrongScans) {
  using Scan = std::vector<Item>;
  EXPECT_OK(CheckScan(Items()));
  const std::pair<const char*, std::function<void(Scan&)>> cases[] = {
      {"ends early", [](Scan& s) { s.pop_back(); }},
      {"skips a key", [](Scan& s) { s.erase(s.begin() + 3); }},
      {"repeats a key", [](Scan& s) { s.push_back(s.back()); }},
      {"out of order", [](Scan& s) { std::swap(s[1], s[2]); }},
      {"invents a key",
       [](Scan& s) {
         s.push_back({"z", {}});
       }},
      {"other index", [](Scan& s) { ++s[3].entry.index; }},
  };
  for (const auto& [name, spoil] : cases) {
    Scan items = Items();
    spoil(items);
    EXPECT_FALSE(CheckScan(items).ok()) << name;
  }
}

TEST_F(CheckerTest, RejectsWrongWatches) {
  using Events = std::vector<WatchEvent>;
  const WatchOptions resumed{.after = Cursor{1, 10}};
  const Events batches = Watched(resumed);
  const Events contents = Watched({});
  EXPECT_OK(CheckWatch(resumed, batches));
  EXPECT_OK(CheckWatch({}, contents));
  const std::pair<const char*, std::function<void(Events&)>> cases[] = {
      {"skipped", [](Events& e) { e.erase(e.begin() + 5); }},
      {"went back", [](Events& e) { e.push_back(e.back()); }},
      {"is not the write", [](Events& e) { e[5].changes.pop_back(); }},
      {"contents with no reset", [&](Events& e) { e = contents; }},
      {"before it was synced",
       [](Events& e) {
         e[5] = {Kind::kReset, {}, {}};
       }},
  };
  for (const auto& [message, spoil] : cases) {
    Events events = batches;
    spoil(events);
    EXPECT_THAT(CheckWatch(resumed, events), FailsWith(HasSubstr(message)));
  }
  Events incomplete = contents;
  incomplete.front().changes.pop_back();
  EXPECT_THAT(CheckWatch({}, incomplete), FailsWith(HasSubstr("answered as absent")));
  EXPECT_THAT(WatchChecker(history_, resumed).AcceptCursor(Cursor{1, 11}),
              FailsWith(HasSubstr("skipped")));
}

TEST_F(CheckerTest, RejectsLostWrites) {
  // The root's floor covers every acknowledgement, whether or not anyone has read it.
  const Floor root(history_, Role::kRoot);
  EXPECT_FALSE(ExplainGet(history_, root.Get(), At(kHeadKey, kLast - 1)).ok());
  EXPECT_THAT(history_.Acknowledge({1, kLast}, kLast), FailsWith(HasSubstr("twice")));
  EXPECT_THAT(history_.Acknowledge(history_.Plan().point, kLast), FailsWith(HasSubstr("given")));
}

TEST_F(CheckerTest, LetsOnlyANewGenerationGoBack) {
  history_.Branch({1, 30});
  history_.Plan(/*ahead=*/5);
  EXPECT_THAT(ExplainGet(history_, {1, kLast}, At(kHeadKey, 30)), IsOkAndHolds(Point{2, 30}));
  EXPECT_FALSE(ExplainGet(history_, {2, 30}, At(kHeadKey, 31)).ok());
  EXPECT_OK(WatchChecker(history_, {.after = Cursor{1, 30}}).AcceptCursor(Cursor{2, 30}));
  EXPECT_THAT(WatchChecker(history_, {.after = Cursor{1, 31}}).AcceptCursor(Cursor{2, 31}),
              FailsWith(HasSubstr("no reset")));
}

TEST(Checker, DoesNotPassOnErrors) {
  EXPECT_OK(CheckError(absl::UnavailableError("")));
  EXPECT_FALSE(CheckError(absl::DataLossError("")).ok());
  const Tally healthy{{{"node", {100, 5}}}, {{"Get", {100, 5}}}, 100, 100, 100};
  EXPECT_OK(healthy.CheckEnough());
  const std::function<void(Tally&)> cases[] = {
      [](Tally& t) { t.by_host["other"] = {}; },
      [](Tally& t) { t.by_host["node"].failed = 500; },
      [](Tally& t) { t.by_call["Scan"].failed = 1; },
      [](Tally& t) { t.writes = 0; },
      [](Tally& t) { t.watch_batches = 0; },
  };
  for (const auto& spoil : cases) {
    Tally tally = healthy;
    spoil(tally);
    EXPECT_FALSE(tally.CheckEnough().ok()) << &spoil - cases;
  }
}

}  // namespace
}  // namespace qs::campaign
