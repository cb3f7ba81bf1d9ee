// Clients and followers while roots and etcd members lag, freeze and die.
#include <algorithm>
#include <atomic>
#include <future>
#include <iostream>
#include <map>
#include <mutex>
#include <random>

#include "absl/time/clock.h"
#include "tests/etcd/servers.h"
#include "tests/support/data.h"

namespace qs::test {
namespace {

using enum absl::StatusCode;
using ::testing::AllOf;
using ::testing::HasSubstr;
using Failover = EtcdTest;

EtcdOptions Through(const Forwarder& link) {
  return {.endpoints = {link.address()}, .insecure = true, .create_database = true};
}

Result GetAsync(Reader& reader, std::string_view key) {
  const auto result = std::make_shared<std::promise<Result>>();
  reader.GetAsync(key, {}, [result](Result answer) { result->set_value(std::move(answer)); });
  return result->get_future().get();
}

TEST_F(Failover, NobodyGoesBackToARootThatLags) {
  const EtcdCluster etcd(1);
  Forwarder link(etcd.port(0));
  RootHost& ahead = AddRoot(etcd.options());
  RootHost& behind = AddRoot(Through(link));
  Must(behind->WaitFor(Put(*ahead, "k", "old"), kPatience));
  ReplicaHost& replica = AddReplica({ahead.address()});
  link.Cut();
  Must(replica->WaitFor(Put(*ahead, "k", "new"), kPatience));
  const auto client = Connect({ahead.address(), behind.address()});
  EXPECT_THAT(client->Get("k"), Holds("new"));
  const auto watcher = Must(client->Watch());
  while (Must(watcher->Next(kPatience)).kind != WatchEvent::Kind::kSynced) {
  }

  ahead.StopServing();
  EXPECT_THAT(behind->Get("k"), Holds("old"));
  EXPECT_THAT(client->Get("k"), StatusIs(kUnavailable));
  EXPECT_THAT(GetAsync(*client, "k"), StatusIs(kUnavailable));
  EXPECT_THAT(client->MultiGet({"k"}), StatusIs(kUnavailable));
  EXPECT_THAT(client->History("k"), StatusIs(kUnavailable));
  EXPECT_THAT(client->Scan(), StatusIs(kUnavailable));
  EXPECT_THAT(client->GetSnapshot(), StatusIs(kUnavailable));
  // The follower waits for it, and does not take it for a directory that was put back.
  replica.options.upstreams = {behind.address()};
  replica.Restart();
  ASSERT_TRUE(Eventually([&] { return replica.stats().upstream == behind.address(); }));

  link.Restore();
  const Index index = Put(*ahead, "k", "newest");
  Must(client->WaitFor(index, kPatience));
  EXPECT_THAT(GetAsync(*client, "k"), Holds("newest"));
  const WatchEvent event = Must(watcher->Next(kPatience));
  EXPECT_EQ(event.kind, WatchEvent::Kind::kBatch);
  EXPECT_EQ(event.cursor.index, index);
  Must(replica->WaitFor(index, kPatience));
  EXPECT_EQ(replica.stats().snapshots_loaded, 0);
}

TEST_F(Failover, AWriteThatIsOvertakenByItsRetryCommitsOnce) {
  const EtcdCluster etcd(1);
  Forwarder link(etcd.port(0));
  EtcdOptions patient = Through(link);
  patient.timeout = kPatience;
  RootHost& slow = AddRoot(patient);
  RootHost& quick = AddRoot(etcd.options());
  const auto client = Connect({slow.address(), quick.address()});
  EXPECT_EQ(Put(*client, "k", "first"), 1);

  link.Freeze();
  EXPECT_EQ(Put(*client, "k", "retried"), 2);
  EXPECT_EQ(Put(*client, "k", "last"), 3);
  link.Restore();
  EXPECT_EQ(Put(*slow, "behind it in the queue", "v"), 4);
  EXPECT_THAT(slow->Get("k"), Holds("last", 3));
}

TEST_F(Failover, AClientFindsASoleRootAndFollowsAPromote) {
  RootHost& root = AddRoot({});
  Put(*root, "k", "kept");
  ReplicaHost& replica = AddReplica({root.address()});
  const ReservedPort dead;
  const auto client = Connect({dead.address(), replica.address(), root.address()});
  EXPECT_THAT(GetAsync(*client, "k"), Holds("kept"));
  EXPECT_THAT(Connect({replica.address(), replica.address()})->Write(Batch().Put("k", "v")),
              StatusIs(kFailedPrecondition, HasSubstr("only the root")));
  replica.Stop();
  EXPECT_EQ(Put(*client, "k", "lost"), 2);

  root.Stop();
  EXPECT_THAT(Connect({dead.address(), root.address()}, absl::Milliseconds(200))
                  ->Write(Batch().Put("k", "v")),
              StatusIs(kUnavailable, HasSubstr("nothing was written")));
  Must(Promote(replica.options.dir));
  root.options.dir = replica.options.dir;
  root.Start();
  Must(client->WaitUntilReady(kPatience));
  EXPECT_THAT(client->Get("k"), Holds("kept"));
  EXPECT_EQ(client->index(), 1);
}

TEST_F(Failover, WithoutAQuorumWritesFailAndReadsGoOn) {
  EtcdCluster etcd(3);
  EtcdOptions options = etcd.options();
  options.timeout = absl::Seconds(1);
  RootHost& a = AddRoot(etcd.options());
  RootHost& b = AddRoot(options);
  const auto client = Connect({a.address(), b.address()}, absl::Seconds(1));
  Must(b->WaitFor(Put(*a, "k", "v"), kPatience));

  etcd.member(0).Kill();
  etcd.member(1).Kill();
  EXPECT_THAT(b->Write(Batch().Put("k", "no")),
              StatusIs(kUnavailable, AllOf(HasSubstr("cannot write"), HasSubstr("no quorum"))));
  ASSERT_TRUE(Eventually([&] { return !a.stats().upstream_error.empty(); }));
  EXPECT_THAT(client->Write(Batch().Put("k", "no")), StatusIs(kUnavailable, HasSubstr("etcd")));
  EXPECT_THAT(client->Get("k"), Holds("v"));
  b.Restart();
  EXPECT_THAT(b->Get("k"), Holds("v"));
  EXPECT_THAT(b->Get("k", {.max_age = absl::Seconds(1)}),
              StatusIs(kUnavailable, HasSubstr("stale")));

  etcd.member(0).Start();
  ASSERT_TRUE(Eventually([&] { return b->Get("k", {.max_age = absl::Seconds(1)}).ok(); }));
  EXPECT_OK(Connect({a.address(), b.address()})->Write(Batch().Put("k", "again")));
}

// Writers whose batches have no conditions, so that one applied twice takes a second index. Each
// reads its write back, through whichever root its client has come to.
class Writers {
 public:
  explicit Writers(std::vector<std::unique_ptr<Client>> clients) : counts_(clients.size()) {
    for (size_t i = 0; i < clients.size(); ++i) {
      threads_.push_back(std::async(
          std::launch::async, [this, i, client = std::move(clients[i])] { Run(i, *client); }));
    }
  }
  ~Writers() { stopping_ = true; }

  // Waits until each has made two writes, the second of which began after this call.
  bool Progress() const {
    const std::vector<int> before(counts_.begin(), counts_.end());
    return Eventually([&] {
      return std::ranges::equal(counts_, before, [](int now, int then) { return now >= then + 2; });
    });
  }
  // Since the last call.
  absl::Duration TakeSlowest() {
    const std::lock_guard lock(mu_);
    return std::exchange(slowest_, {});
  }
  // Returns every acknowledged write.
  Contents Stop() {
    stopping_ = true;
    for (std::future<void>& thread : threads_) thread.get();
    return acknowledged_;
  }

 private:
  void Run(size_t writer, Client& client) {
    while (!stopping_) {
      const std::string key = Key(std::to_string(writer) + "/", counts_[writer]);
      const std::string value = RandomBytes(1000, counts_[writer]);
      const absl::Time start = absl::Now();
      const absl::StatusOr<Index> index = client.Write(Batch().Put(key, value));
      ASSERT_OK(index);
      {
        const std::lock_guard lock(mu_);
        slowest_ = std::max(slowest_, absl::Now() - start);
        acknowledged_[key] = {value, *index};
      }
      if (const Result read = client.Get(key); read.ok()) {
        ASSERT_THAT(read, Holds(value, *index));
      }
      ++counts_[writer];
    }
  }

  std::atomic<bool> stopping_ = false;
  std::vector<std::atomic<int>> counts_;
  std::mutex mu_;
  absl::Duration slowest_;
  Contents acknowledged_;
  std::vector<std::future<void>> threads_;
};

// --gtest_random_seed chooses the faults after the first two.
TEST_F(Failover, NothingIsLostOrDoubledWhileRootsAndMembersDie) {
  const int seed = GTEST_FLAG_GET(random_seed);
  SCOPED_TRACE("seed " + std::to_string(seed));
  std::mt19937 random(seed);
  EtcdCluster etcd(3);
  const ReservedPort ports[3];
  std::vector<Process*> roots;
  for (const ReservedPort& port : ports) {
    roots.emplace_back(&NewRootProcess(etcd, port.address()))->Start();
  }
  const auto from = [&](size_t first) {
    return std::vector{ports[first % 3].address(), ports[(first + 1) % 3].address(),
                       ports[(first + 2) % 3].address()};
  };
  const auto await_roots = [&](Index index) {
    for (const ReservedPort& port : ports)
      Must(Connect({port.address()})->WaitFor(index, kPatience));
  };
  await_roots(0);
  ReplicaHost* const replicas[] = {&AddReplica(from(0)), &AddReplica(from(1))};
  std::vector<std::unique_ptr<Client>> clients(6);
  for (size_t i = 0; i < clients.size(); ++i) clients[i] = Connect(from(i));
  Writers writers(std::move(clients));

  const auto survive = [&](const std::string& fault) {
    ASSERT_TRUE(writers.Progress()) << fault;
    std::cout << fault << ": the slowest write took " << writers.TakeSlowest() << "\n";
  };
  const auto write_on = [&](Index writes) {
    await_roots((*replicas[0])->index() + writes);
    writers.TakeSlowest();
  };
  write_on(100);
  roots[0]->Kill();
  survive("root killed");
  Process& leader = etcd.member(etcd.Leader());
  leader.Kill();
  survive("then etcd's leader killed");
  roots[0]->Start();
  leader.Start();

  for (int i = 0; i < 6 && !HasFailure(); ++i) {
    write_on(20 + random() % 50);
    const bool of_root = random() % 3 != 0;
    const bool kill = random() % 3 != 0;
    Process& victim = of_root ? *roots[random() % 3] : etcd.member(etcd.Leader());
    kill ? victim.Kill() : victim.Freeze();
    survive(std::string(of_root ? "root" : "etcd's leader") + (kill ? " killed" : " frozen"));
    kill ? victim.Start() : victim.Thaw();
  }
  write_on(20);

  const Contents acknowledged = writers.Stop();
  await_roots(acknowledged.size());
  EXPECT_EQ(etcd.State().head.index, acknowledged.size());
  EXPECT_GT(etcd.State().trimmed.index, 0);
  for (const ReservedPort& port : ports) {
    EXPECT_TRUE(Must(ScanAll(*Connect({port.address()}))) == acknowledged);
  }
  for (ReplicaHost* replica : replicas) {
    Must((*replica)->WaitFor(acknowledged.size(), kPatience));
    EXPECT_TRUE(Must(ScanAll(**replica)) == acknowledged);
    EXPECT_EQ(replica->stats().snapshots_loaded, 1);  // Its first.
  }
  std::cout << acknowledged.size() << " writes\n";
}

}  // namespace
}  // namespace qs::test
