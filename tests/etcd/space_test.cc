// When roots compact etcd, and what they report of its room.
#include <mutex>

#include "lib/api/open.h"
#include "lib/ext/etcd/etcd_client.h"
#include "lib/ext/http/http_client.h"
#include "lib/testing/fake_clock.h"
#include "tests/etcd/servers.h"
#include "tests/support/data.h"

namespace qs::test {
namespace {

using internal::EtcdClient;
using ::testing::AllOf;
using ::testing::AnyOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

// Another program that uses the same etcd.
class Neighbour {
 public:
  explicit Neighbour(const EtcdCluster& etcd) : client_(Must(EtcdClient::Open(etcd.options()))) {}

  // These return a revision of the change.
  int64_t Put(const std::string& key) {
    etcd::Txn txn;
    txn.add_operations()->mutable_put()->set_key(key);
    return Run(txn);
  }
  int64_t Erase(const std::string& key) {
    etcd::Txn txn;
    txn.add_operations()->mutable_erase()->set_key(key);
    return Run(txn);
  }

  // The revision before which etcd has no history.
  int64_t Compacted() {
    constexpr std::string_view kGauge = "\netcd_debugging_mvcc_compact_revision ";
    absl::StatusOr<std::string> text;
    Eventually([&] {
      return (text = client_->MetricsOf(Must(client_->Choose(internal::Deadline::Now())))).ok();
    });
    return std::stoll(Must(text).substr(text->find(kGauge)).substr(kGauge.size()));
  }

 private:
  int64_t Run(const etcd::Txn& txn) {
    absl::StatusOr<etcd::TxnReply> reply;
    Eventually([&] { return (reply = client_->Run(txn, kPatience)).ok(); });
    return Must(reply).header().revision();
  }

  const std::unique_ptr<EtcdClient> client_;
};

// Two roots that trim after every write. Time leaps, so that each trim is followed by a look.
class Pair {
 public:
  explicit Pair(const EtcdCluster& etcd, bool compact = true) : etcd_(etcd) {
    EtcdOptions options = etcd.options();
    options.timeout = kPatience;
    options.max_log_bytes = 16 << 10;
    options.compact = compact;
    const auto log = [this](LogLevel /*level*/, std::string_view line) {
      const std::lock_guard lock(mu_);
      if (line.starts_with("not compacting")) warnings_.emplace_back(line);
    };
    const auto open = [&](const char* name) {
      return Must(internal::OpenStore({.dir = dir_ / name, .node = {.log = log}, .etcd = options},
                                      {&clock_}));
    };
    first_ = open("first");
    second_ = open("second");
    Must(second_->WaitUntilReady(kPatience));
  }

  void WriteAndTrim() {
    clock_.Advance(absl::Hours(1));
    const Index index = Put(*first_, "k", RandomBytes(2000, first_->index()));
    ASSERT_TRUE(Eventually([&] { return etcd_.State().trimmed.index == index; }));
  }
  bool TrimUntil(const std::function<bool()>& condition) {
    return Eventually([&] {
      WriteAndTrim();
      return condition();
    });
  }
  std::vector<std::string> warnings() {
    const std::lock_guard lock(mu_);
    return warnings_;
  }

  bool AwaitWarning() {
    return Eventually([&] {
      clock_.Advance(absl::Seconds(1));
      return !warnings().empty();
    });
  }

 private:
  internal::FakeClock clock_;
  const EtcdCluster& etcd_;
  TempDir dir_;
  std::mutex mu_;
  std::vector<std::string> warnings_;
  std::unique_ptr<Store> first_;
  std::unique_ptr<Store> second_;
};

template <typename Matcher>
auto AtMostOneFromEachRoot(Matcher warning) {
  return AllOf(SizeIs(AnyOf(1, 2)), Each(warning));
}

using Compaction = EtcdTest;

TEST_F(Compaction, GoesOnAmongDatabasesAndStopsWhileAnotherProgramHasKeys) {
  const EtcdCluster etcd(1);
  Neighbour neighbour(etcd);
  for (const char* prefix : {"/qs/default2", "/qs/d", "site"}) {
    Put(*AddRoot({.endpoints = etcd.options().endpoints,
                  .prefix = prefix,
                  .insecure = true,
                  .compact = false,
                  .create_database = true}),
        "k", "v");
  }
  Pair pair(etcd);
  ASSERT_TRUE(pair.TrimUntil([&] { return neighbour.Compacted() > 1; }));
  EXPECT_THAT(pair.warnings(), IsEmpty());

  const int64_t arrived = neighbour.Put("/registry/pods");
  ASSERT_TRUE(pair.TrimUntil([&] { return !pair.warnings().empty(); }));
  for (int look = 0; look < 3; ++look) pair.WriteAndTrim();
  EXPECT_LT(neighbour.Compacted(), arrived);
  EXPECT_THAT(pair.warnings(), AtMostOneFromEachRoot(AllOf(HasSubstr("/registry/pods"),
                                                           HasSubstr("--auto-compaction"))));

  const int64_t left = neighbour.Erase("/registry/pods");
  EXPECT_TRUE(pair.TrimUntil([&] { return neighbour.Compacted() > left; }));
}

TEST_F(Compaction, NoticesAKeyThatCameAndWent) {
  const EtcdCluster etcd(1);
  Neighbour neighbour(etcd);
  const int64_t arrived = neighbour.Put("/locks/before");
  neighbour.Erase("/locks/before");
  Pair pair(etcd);
  // Another trim would let the pause after the warning run out.
  ASSERT_TRUE(pair.AwaitWarning());
  EXPECT_THAT(pair.warnings(), Each(HasSubstr("/locks/before")));
  EXPECT_LT(neighbour.Compacted(), arrived);
  ASSERT_TRUE(pair.TrimUntil([&] { return neighbour.Compacted() > arrived; }));

  neighbour.Put("/locks/during");
  neighbour.Erase("/locks/during");
  EXPECT_TRUE(pair.TrimUntil([&] {
    return ::testing::Value(pair.warnings(), ::testing::Contains(HasSubstr("/locks/during")));
  }));
}

TEST_F(Compaction, TellsKeysThatResembleALogsFromThem) {
  const EtcdCluster etcd(1);
  Neighbour neighbour(etcd);
  for (const char* key : {"!", "app:head", "app:lineage", "/qs/default:a", "/qs/default:head2",
                          "/qs/default:log", "/qs/default:z", "/qs/default;"}) {
    neighbour.Put(key);
    Pair pair(etcd);
    ASSERT_TRUE(pair.AwaitWarning()) << key;
    EXPECT_THAT(pair.warnings(), AtMostOneFromEachRoot(HasSubstr(std::string("\"") + key + "\"")));
    neighbour.Erase(key);
  }
}

TEST_F(Compaction, IsLeftAloneInSilenceWhenTurnedOff) {
  const EtcdCluster etcd(1);
  Pair pair(etcd, /*compact=*/false);
  for (int i = 0; i < 3; ++i) pair.WriteAndTrim();
  EXPECT_LT(Neighbour(etcd).Compacted(), 2);
  EXPECT_THAT(pair.warnings(), IsEmpty());
}

TEST_F(Compaction, IsLeftAloneByAUserWithRightsOnlyToItsPrefix) {
  const EtcdCluster etcd(1, {}, Certificate(NewPath()));
  const TlsOptions& tls = etcd.options().tls;
  internal::HttpClient http({tls.ca_file, tls.cert_file, tls.key_file});
  const internal::CancellationToken halt;
  // The range is "/qs/" up to "/qs0".
  for (
      const auto& [path, body] : std::vector<std::pair<std::string, std::string>>{
          {"user/add", R"({"name": "root", "options": {"no_password": true}})"},
          {"user/grant", R"({"user": "root", "role": "root"})"},
          {"user/add", R"({"name": "etcd", "options": {"no_password": true}})"},
          {"role/add", R"({"name": "qs"})"},
          {"role/grant",
           R"({"name": "qs", "perm": {"permType": 2, "key": "L3FzLw==", "range_end": "L3FzMA=="}})"},
          {"user/grant", R"({"user": "etcd", "role": "qs"})"},
          {"enable", "{}"}}) {
    const std::string url = "https://" + etcd.options().endpoints[0] + "/v3/auth/" + path;
    const internal::HttpReply reply = Must(http.Send({"POST", url, {}, body}, {halt}));
    ASSERT_EQ(reply.status, 200) << path << ": " << reply.body;
  }

  Pair pair(etcd);
  for (int look = 0; look < 3; ++look) pair.WriteAndTrim();
  EXPECT_THAT(pair.warnings(), AtMostOneFromEachRoot(HasSubstr("may not see")));
  EXPECT_LT(Neighbour(etcd).Compacted(), 2);
}

using Room = EtcdTest;

TEST_F(Room, IsReportedAsEtcdFills) {
  constexpr uint64_t kQuota = 123'456'789;
  for (const TlsOptions& tls : {TlsOptions(), Certificate(NewPath())}) {
    const EtcdCluster etcd(1, {"--quota-backend-bytes=" + std::to_string(kQuota)}, tls);
    internal::FakeClock clock;
    const auto root =
        Must(internal::OpenStore({.dir = NewPath(), .etcd = etcd.options()}, {&clock}));
    const auto reports = [&](uint64_t least) {
      return Eventually([&] {
        clock.Advance(absl::Minutes(1));
        const NodeStats stats = Must(root->Stats());
        return stats.etcd_quota_bytes == kQuota && stats.etcd_used_bytes >= least;
      });
    };
    ASSERT_TRUE(reports(1));
    EXPECT_LT(Must(root->Stats()).etcd_used_bytes, 500'000);
    Put(*root, "k", RandomBytes(500'000, 1));
    EXPECT_TRUE(reports(500'000));
  }
}

}  // namespace
}  // namespace qs::test
