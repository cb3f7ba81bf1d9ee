// Roots on etcd: sharing the log, trimming it, joining and leaving.
#include <atomic>
#include <future>
#include <set>

#include "lib/api/open.h"
#include "lib/api/store.h"
#include "lib/db/node_access.h"
#include "lib/db/root_writer.h"
#include "lib/db/succession.h"
#include "lib/ext/etcd/etcd_root.h"
#include "lib/storage/transaction.h"
#include "lib/testing/fake_clock.h"
#include "tests/etcd/servers.h"
#include "tests/support/data.h"

namespace qs::test {
namespace {

using enum absl::StatusCode;
using ::testing::HasSubstr;
using Roots = EtcdTest;

constexpr size_t kMiB = size_t{1} << 20;

void ExpectSame(Node& a, Node& b) {
  Must(b.WaitFor(a.index(), kPatience));
  EXPECT_EQ(Must(a.GetDigest()), Must(b.GetDigest()));
}

// For large writes, during which a busy disk can keep etcd from answering for seconds.
EtcdOptions Patient(const EtcdCluster& etcd) {
  EtcdOptions options = etcd.options();
  options.timeout = kPatience;
  return options;
}

internal::RootWriter& WriterOf(const Store& store) {
  return *Must(internal::RootWriter::Of(*internal::NodeAccess::CoreOf(store)));
}

// Compare-and-swap, until it succeeds.
absl::StatusOr<Index> Increment(Store& root) {
  while (true) {
    const Entry old = Must(root.Get("count")).value_or(Entry{"0", 0});
    absl::StatusOr<Index> index =
        root.Write(Batch()
                       .RequireIndex("count", old.index)
                       .Put("count", std::to_string(std::stoi(old.value) + 1)));
    if (!absl::IsAborted(index.status())) return index;
  }
}

TEST_F(Roots, StartedTogetherDecideEachConditionOnce) {
  const EtcdCluster etcd(1);
  std::vector<RootHost*> roots = {&LaunchRoot(etcd.options()), &LaunchRoot(etcd.options()),
                                  &LaunchRoot(etcd.options())};
  for (RootHost* root : roots) Must((*root)->WaitUntilReady(kPatience));
  std::vector<std::future<Index>> writes(30);
  for (size_t i = 0; i < writes.size(); ++i) {
    writes[i] = std::async(std::launch::async, [&, i] { return Must(Increment(**roots[i % 3])); });
  }
  std::set<Index> indexes;
  for (std::future<Index>& write : writes) indexes.insert(write.get());

  EXPECT_EQ(indexes.size(), 30);
  for (RootHost* root : roots) {
    Must((*root)->WaitFor(30, kPatience));
    EXPECT_THAT((*root)->Get("count"), Holds("30", 30));
    ExpectSame(**roots[0], **root);
  }
  const Index last = Put(**roots[0], "count", "wrong");
  EXPECT_THAT((*roots[1])->Revert(last, last), IsOkAndHolds(last + 1));
  EXPECT_THAT((*roots[1])->Get("count"), Holds("30"));
}

TEST_F(Roots, ShareARoundAmongConcurrentWriters) {
  EtcdCluster etcd(1);
  RootHost& root = AddRoot(etcd.options());
  // More than fit in one of etcd's transactions.
  constexpr int kWriters = 300;
  std::atomic<int> started = 0;
  std::vector<std::future<Index>> writes(kWriters);
  etcd.member(0).Freeze();
  for (int i = 0; i < kWriters; ++i) {
    writes[i] = std::async(std::launch::async, [&, i] {
      ++started;
      return Put(*root, Key("k", i), "v");
    });
  }
  ASSERT_TRUE(Eventually([&] { return started == kWriters; }));
  etcd.member(0).Thaw();
  for (int i = 0; i < kWriters; ++i) {
    const Index index = writes[i].get();
    EXPECT_THAT(root->Get(Key("k", i)), Holds("v", index));
  }
  EXPECT_EQ(root->index(), kWriters);
  EXPECT_LT(root.stats().commits, kWriters / 10);
}

TEST_F(Roots, CommitTheLargestBatchWhileAnotherKeepsWriting) {
  const EtcdCluster etcd(1);
  RootHost& a = AddRoot(Patient(etcd));
  RootHost& b = AddRoot(Patient(etcd));
  Batch batch;
  for (const char* key : {"1", "2", "3", "4"}) batch.Put(key, RandomBytes(16 * kMiB - 1, *key));
  ASSERT_EQ(batch.size_bytes(), kMaxBatchBytes);

  std::atomic<bool> done = false;
  auto small = std::async(std::launch::async, [&] {
    for (int i = 0; !done; ++i) Put(*b, "small", std::to_string(i));
  });
  EXPECT_OK(a->WaitFor(3, kPatience));
  const absl::StatusOr<Index> index = a->Write(batch);
  done = true;
  small.get();
  Must(b->WaitFor(Must(index), kPatience));
  EXPECT_THAT(b->Get("4"), Holds(*batch.operations()[3].value, *index));
  ExpectSame(*b, *a);
}

TEST_F(Roots, HoldFarMoreThanEtcdsQuotaAndLetOthersJoin) {
  // Quick commits of etcd's own, since only they free its pages.
  const EtcdCluster etcd(1, {"--quota-backend-bytes=16777216", "--backend-batch-interval=10ms"});
  const EtcdOptions options = Patient(etcd);
  RootHost& a = AddRoot(options);
  RootHost& b = AddRoot(options);
  RootHost& lagging = AddRoot(options);
  Must(lagging->WaitFor(Put(*a, "first", "v"), kPatience));
  lagging.Stop();
  ASSERT_TRUE(Eventually([&] { return a.stats().etcd_quota_bytes && b.stats().etcd_quota_bytes; }));
  for (int i = 0; i < 40; ++i) Put(*a, Key("k", i), RandomBytes(kMiB, i));
  ASSERT_GT(etcd.State().trimmed.index, 30);

  lagging.Start();
  ExpectSame(*a, *lagging);
  EXPECT_EQ(lagging.stats().snapshots_loaded, 0);
  RootHost& joined = AddRoot(options);
  EXPECT_EQ(joined.stats().snapshots_loaded, 1);
  EXPECT_EQ(Put(*joined, "last", "v"), 42);
  ExpectSame(*joined, *b);

  joined.Stop();
  EXPECT_THAT(Store::Open({joined.options.dir}), FailsWith(HasSubstr("on etcd")));
  EXPECT_THAT(Must(Replica::Open({joined.options.dir}))->Get("last"), Holds("v", 42));
}

TEST_F(Roots, TrimNothingThatOnlyOneHolds) {
  const EtcdCluster etcd(1);
  EtcdOptions options = etcd.options();
  options.max_log_bytes = 1000;
  RootHost& only = AddRoot(options);
  Put(*only, "k", RandomBytes(2000, 1));
  // A restart must not make it count twice.
  ASSERT_TRUE(Eventually([&] { return etcd.State().roots.at(0).held.index == 1; }));
  only.options.etcd.timeout = absl::Seconds(1);
  only.Restart();
  ASSERT_TRUE(Eventually([&] { return !only.stats().upstream.empty(); }));
  EXPECT_THAT(only->Write(Batch().Put("k", "v")),
              StatusIs(kResourceExhausted, HasSubstr("start another root")));
  EXPECT_EQ(etcd.State().trimmed.index, 0);

  only.Stop();
  RootHost& second = AddRoot(options);
  EXPECT_THAT(second->Get("k"), Holds(RandomBytes(2000, 1), 1));
  ASSERT_TRUE(Eventually([&] { return etcd.State().trimmed.index == 1; }));
  EXPECT_EQ(Put(*second, "k", "v"), 2);
}

TEST_F(Roots, MoveOntoEtcdAndLeaveOnlyByPromote) {
  const EtcdCluster etcd(1);
  RootHost& root = AddRoot({});
  Put(*root, "before", "v");
  const ReservedPort nowhere;
  root.options.etcd = {.endpoints = {nowhere.address()}, .insecure = true};
  root.Restart();
  root.options.etcd.endpoints.clear();
  root.Restart();  // Mistyped endpoints have bound it to nothing.
  ReplicaHost& replica = AddReplica({root.address()});

  root.options.etcd = etcd.options();
  root.Restart();
  EXPECT_EQ(Put(*root, "moved", "v"), 2);
  RootHost& second = AddRoot(etcd.options());
  EXPECT_EQ(Put(*second, "second", "v"), 3);
  ExpectSame(*second, *replica);
  EXPECT_EQ(replica.stats().snapshots_loaded, 1);  // Its first.
  EXPECT_EQ(replica->position().generation, 1);

  root.Stop();
  Put(*second, "lost", "v");
  second.Stop();
  EXPECT_THAT(Store::Open({root.options.dir}), StatusIs(kFailedPrecondition, HasSubstr("promote")));
  EXPECT_THAT(Promote(root.options.dir), IsOkAndHolds(2));
  EXPECT_EQ(Put(*Must(Store::Open({root.options.dir})), "alone", "v"), 4);

  // The new generation starts a log of its own, and the root that went further resyncs.
  root.options.etcd.prefix = second.options.etcd.prefix = "/again";
  root.Start();
  EXPECT_EQ(Put(*root, "again", "v"), 5);
  second.Start();
  ExpectSame(*root, *second);
  EXPECT_THAT(second->Get("lost"), IsAbsent());
}

TEST_F(Roots, RefuseAnEtcdWithAnotherHistoryAndKeepTheirData) {
  const EtcdCluster etcd(1);
  EtcdOptions options = etcd.options();
  RootHost& member = AddRoot(options);
  RootHost& stranger = AddRoot({});
  Put(*member, "k", "member");
  Put(*stranger, "k", "stranger");
  options.timeout = absl::Milliseconds(100);
  stranger.options.etcd = member.options.etcd = options;
  member.options.etcd.prefix = "/wiped";

  const struct {
    RootHost& root;
    const char* value;
    const char* error;
  } cases[] = {{stranger, "stranger", "another database"}, {member, "member", "holds no log"}};
  for (const auto& c : cases) {
    SCOPED_TRACE(c.error);
    c.root.Restart();
    ASSERT_TRUE(Eventually(
        [&] { return c.root.stats().upstream_error.find(c.error) != std::string::npos; }));
    EXPECT_THAT(c.root->Write(Batch().Put("k", "v")), StatusIs(kUnavailable, HasSubstr(c.error)));
    EXPECT_THAT(c.root->Get("k"), Holds(c.value, 1));
  }
}

// Ledger repeats no call, and a busy disk can make etcd miss one.
template <typename Call>
auto Patiently(Call call) {
  decltype(call()) result;
  Eventually([&] { return !absl::IsUnavailable(StatusOf(result = call())); });
  return Must(result);
}

// A root gives none while etcd is slow to answer.
internal::RequestId RequestIdFrom(Store& root) {
  return Patiently([&] { return WriterOf(root).NewRequestId(); });
}

TEST_F(Roots, AnswerATicketAlikeEverywhereUntilItExpires) {
  const EtcdCluster etcd(1);
  internal::FakeClock clock;
  const auto a = Must(internal::OpenStore({.dir = NewPath(), .etcd = etcd.options()}, {&clock}));
  Put(*a, "first", "v");
  const Batch put = Batch().Put("k", "v");
  const Batch guarded = Batch().RequireAbsent("k").Put("guarded", "v");
  RootHost& b = AddRoot(etcd.options());
  const internal::RequestId accepted = RequestIdFrom(*b);
  const internal::RequestId refused = RequestIdFrom(*b);
  EXPECT_THAT(WriterOf(*a).Write(put, accepted), IsOkAndHolds(2));
  const absl::Status refusal = WriterOf(*a).Write(guarded, refused).status();
  EXPECT_THAT(refusal, StatusIs(kAborted, HasSubstr("\"k\"")));
  Delete(*a, "k");

  EXPECT_THAT(WriterOf(*b).Write(put, accepted), IsOkAndHolds(2));
  EXPECT_EQ(WriterOf(*b).Write(guarded, refused).status(), refusal);
  EXPECT_EQ(etcd.State().head.index, 3);

  ASSERT_TRUE(Eventually([&] {
    clock.Advance(absl::Minutes(3));
    return etcd.State().oldest_request > accepted.after;
  }));
  EXPECT_THAT(WriterOf(*b).Write(put, accepted), StatusIs(kOutOfRange, HasSubstr("expired")));
  EXPECT_EQ(Put(*b, "k", "v"), 4);
}

TEST_F(Roots, AnswerARevertThatIsSentAgainAsTheFirstTime) {
  const EtcdCluster etcd(1);
  RootHost& root = AddRoot(etcd.options());
  Put(*root, "k", "right");
  const Index wrong = Put(*root, "k", "wrong");
  internal::RootWriter& writer = WriterOf(*root);
  const internal::RequestId ticket = RequestIdFrom(*root);
  for (int call = 0; call < 2; ++call) {
    EXPECT_EQ(Patiently([&] { return writer.Revert(wrong, wrong, ticket); }), wrong + 1);
  }
  EXPECT_TRUE(Eventually(
      [&] { return absl::IsAborted(writer.Revert(wrong, wrong, RequestIdFrom(*root)).status()); }));
  EXPECT_EQ(root->index(), wrong + 1);
}

TEST_F(Roots, RefuseAWriteBeyondALimitAlone) {
  const EtcdCluster etcd(1);
  RootHost& root = AddRoot(etcd.options());
  Put(*root, "k", "v");
  internal::SharedLog& log = *internal::StoreParts::Of(*root).shared_log;
  const std::vector tickets = {RequestIdFrom(*root), RequestIdFrom(*root)};
  bool decided = false;
  const auto refuse = [&](size_t i, internal::Transaction&, uint64_t,
                          std::string&) -> absl::StatusOr<Index> {
    EXPECT_FALSE(decided) << "the receipts should have answered";
    return i == 0 ? absl::InvalidArgumentError("too large") : absl::AbortedError("its own fate");
  };
  for (int call = 0; call < 2; ++call, decided = true) {
    EXPECT_THAT(log.Commit(tickets, refuse),
                ::testing::ElementsAre(StatusIs(kInvalidArgument, "too large"),
                                       StatusIs(kAborted, "its own fate")));
  }
}

TEST_F(Roots, ReadTheLogFromInsideARoundAndWriteToNoOtherLog) {
  const EtcdCluster etcd(1);
  const auto etcd_log = Must(internal::EtcdLog::Open(etcd.options()));
  Patiently([&] { return etcd_log->CreateLog(internal::Lineage{7, {}}.Branch(0, 1), {}); });
  const auto read = [&] { return Patiently([&] { return etcd_log->Read(); }); };
  const auto append = [&](const internal::EtcdLog::State& state, const char* entries, Index last) {
    Patiently([&] { return etcd_log->Append(state, entries, last, 0, {}, 0); });
  };
  append(read(), "\1a\1b", 2);
  append(read(), "\1c\1d\1e", 5);
  const std::string log = "\1a\1b\1c\1d\1e";
  for (Index after = 0; after < 5; ++after) {
    EXPECT_EQ(Patiently([&] { return etcd_log->ReadLog(read(), after); }), log.substr(2 * after));
  }

  internal::EtcdLog::State elsewhere = read();
  elsewhere.lineage->database = 8;
  append(elsewhere, "\1f", 6);
  Patiently([&] { return etcd_log->Report(elsewhere, {1, elsewhere.head, "", ""}); });
  Patiently([&] { return etcd_log->Trim(elsewhere, elsewhere.head, 0); });
  const internal::EtcdLog::State state = read();
  EXPECT_EQ(state.head.index, 5);
  EXPECT_EQ(state.trimmed.index, 0);
  EXPECT_TRUE(state.roots.empty());
}

TEST_F(Roots, ForgetRefusalsWhileTheIndexStandsStill) {
  const EtcdCluster etcd(1);
  internal::FakeClock clock;
  const auto root = Must(internal::OpenStore({.dir = NewPath(), .etcd = etcd.options()}, {&clock}));
  Put(*root, "lock", "held");
  const Batch take = Batch().RequireAbsent("lock").Put("lock", "mine");
  const internal::RequestId ticket = RequestIdFrom(*root);
  EXPECT_THAT(WriterOf(*root).Write(take, ticket), StatusIs(kAborted));
  const auto etcd_log = Must(internal::EtcdLog::Open(etcd.options()));
  ASSERT_EQ(Patiently([&] { return etcd_log->Read({ticket}); }).outcomes.size(), 1);
  ASSERT_TRUE(Eventually([&] {
    const internal::EtcdLog::State state = etcd.State();
    return !state.roots.empty() && state.roots[0].held == state.head;
  }));

  ASSERT_TRUE(Eventually([&] {
    clock.Advance(absl::Minutes(3));
    return Patiently([&] { return etcd_log->Read({ticket}); }).outcomes.empty();
  }));
  for (const internal::RequestId& bad : {ticket, internal::RequestId{1, UINT64_MAX}}) {
    EXPECT_THAT(WriterOf(*root).Write(take, bad), StatusIs(kOutOfRange));
  }
  EXPECT_THAT(root->Write(take), StatusIs(kAborted));
}

TEST_F(Roots, FoundTheLogAfterDyingOnTheWay) {
  const EtcdCluster etcd(1);
  RootHost& root = AddRoot({});
  Put(*root, "before", "v");
  const auto etcd_log = Must(internal::EtcdLog::Open(etcd.options()));
  internal::Lineage lineage;
  internal::EtcdLog::Point head;
  {
    const auto& core = internal::NodeAccess::CoreOf(*root);
    const auto database = Must(core->db().Current());
    lineage = *database->lineage();
    head = {database->head().index, database->head().hash};
    ASSERT_OK(etcd_log->Announce(lineage, head));
    ASSERT_OK(BindToEtcd(*core));
  }
  root.options.etcd = etcd.options();
  root.Restart();
  EXPECT_EQ(Put(*root, "moved", "v"), 2);
  EXPECT_THAT(etcd_log->IsAnnounced(lineage, head), IsOkAndHolds(false));
}

TEST_F(Roots, OutlastOneThatDiedInTheQueue) {
  const EtcdCluster etcd(1);
  RootHost& root = AddRoot(etcd.options());
  ASSERT_EQ(Must(Must(internal::EtcdLog::Open(etcd.options()))->Read({}, /*writer=*/7))
                .writer_queue.size(),
            1);
  EXPECT_EQ(Put(*root, "k", "v"), 1);
  EXPECT_THAT(etcd.State().writer_queue, ::testing::IsEmpty());
}

TEST_F(Roots, ReachEtcdOverMutualTls) {
  const EtcdCluster etcd(1, {}, Certificate(NewPath()));
  EtcdOptions options = etcd.options();
  options.endpoints[0] = "https://" + options.endpoints[0];
  EXPECT_EQ(Put(*AddRoot(options), "k", "v"), 1);

  options.timeout = absl::Milliseconds(500);
  options.tls.ca_file = Certificate(NewPath()).ca_file;
  EXPECT_THAT(LaunchRoot(options)->Write(Batch().Put("k", "v")), StatusIs(kUnavailable));
  EXPECT_EQ(etcd.State().head.index, 1);
}

TEST(EtcdOptions, AreCheckedBeforeTheDirectoryIsTouched) {
  const TempDir dir;
  const ReservedPort port;
  const std::vector<std::string> local = {port.address()};
  const DiscoveryOptions dns{.dns_server = port.address()};
  const struct {
    EtcdOptions options;
    const char* error;
  } cases[] = {
      {{.endpoints = local}, "set insecure"},
      {{.endpoints = {"https://" + port.address()}, .insecure = true}, "no CA file"},
      {{.endpoints = {"127.0.0.1"}, .insecure = true}, "not an address"},
      {{.endpoints = local, .tls = {.ca_file = dir / "missing"}}, "certificate authority"},
      {{.endpoints = local, .prefix = "", .insecure = true}, "etcd.prefix"},
      {{.endpoints = local, .prefix = "/qs:log", .insecure = true}, "etcd.prefix"},
      {{.endpoints = local, .insecure = true, .advertise = "root"}, "etcd.advertise"},
      {{.endpoints = local, .insecure = true, .timeout = absl::ZeroDuration()}, "etcd.timeout"},
      {{.endpoints = local, .insecure = true, .max_log_bytes = 0}, "etcd.max_log_bytes"},
      {{.endpoints = {"resolver://etcd"}, .insecure = true}, "needs discovery.resolver"},
      {{.endpoints = {"consul://"}, .insecure = true}, "not a service name"},
      {{.endpoints = {"gopher://etcd"}, .insecure = true}, "not an address"},
      {{.endpoints = {"etcd.invalid:0"}, .insecure = true, .discovery = dns}, "port 0"},
      {{.endpoints = {"srv://etcd.invalid"}, .discovery = dns}, "set insecure"},
      {{.endpoints = {"srv://etcd.invalid"}, .tls = {.ca_file = dir / "none"}, .discovery = dns},
       "certificate authority"},
  };
  for (const auto& c : cases) {
    EXPECT_THAT(Store::Open({.dir = dir / "root", .etcd = c.options}),
                FailsWith(HasSubstr(c.error)));
    EXPECT_THAT(DirectoryRole(dir / "root"), StatusIs(kNotFound));
  }
}

}  // namespace
}  // namespace qs::test
