#include "qs/metrics.h"

#include <cmath>
#include <limits>

#include "tests/api/certificates.h"
#include "tests/api/common.h"

namespace qs::test {
namespace {

// The sum of the samples of `name` that have all of `labels`.
double Sum(const Metrics& metrics, std::string_view name, const MetricLabels& labels = {}) {
  const auto family = std::ranges::find(metrics.families(), name, &MetricFamily::name);
  if (family == metrics.families().end()) throw std::runtime_error("no " + std::string(name));
  double sum = 0;
  for (const MetricSample& sample : family->samples) {
    if (::testing::Value(sample.labels, ::testing::IsSupersetOf(labels))) sum += sample.value;
  }
  return sum;
}

TEST(Metrics, GiveEachNodesReadinessIndexAndAge) {
  const auto cluster = Must(Cluster::Create());
  Put(cluster->root(), "k", "v");
  Proxy& proxy = *Must(cluster->AddProxy());
  cluster->Disconnect(proxy);
  Put(cluster->root(), "k", "w");
  Must(cluster->AdvanceTime(Minutes(2)));
  const TempDir dir;
  const auto empty = Must(Replica::Open({.dir = dir / "replica"}));

  Metrics metrics;
  metrics.AddNode("root", StatsOf(cluster->root()));
  metrics.AddNode("edge", StatsOf(proxy));
  metrics.AddNode("empty", StatsOf(*empty));
  EXPECT_EQ(Sum(metrics, "qs_index", {{"db", "root"}}), 2);
  EXPECT_EQ(Sum(metrics, "qs_index", {{"db", "edge"}}), 1);
  EXPECT_EQ(Sum(metrics, "qs_ready", {{"db", "edge"}}), 1);
  EXPECT_EQ(Sum(metrics, "qs_ready", {{"db", "empty"}}), 0);
  EXPECT_EQ(Sum(metrics, "qs_age_seconds", {{"db", "edge"}}), 120);
  EXPECT_TRUE(std::isinf(Sum(metrics, "qs_age_seconds", {{"db", "empty"}})));
  EXPECT_TRUE(std::isnan(Sum(metrics, "qs_lag_entries", {{"db", "edge"}})));
  EXPECT_EQ(Sum(metrics, "qs_info", {{"role", "proxy"}}), 1);

  EXPECT_OK(CheckReady({{"root", &cluster->root()}, {"edge", &proxy}}));
  EXPECT_THAT(CheckReady({{"root", &cluster->root()}, {"empty", empty.get()}}),
              StatusIs(kUnavailable, HasSubstr("empty")));
}

TEST(Metrics, CountAServersCallsByMethodAndCause) {
  Deployment deployment;
  RootHost& root = deployment.root();
  const auto client = deployment.Connect(root.address());
  Must(client->History("k"));
  EXPECT_THAT(client->GetDigest(100), StatusIs(kOutOfRange));

  // A call is counted when it ends, which may be just after its reply has arrived.
  const MetricLabels history = {{"listener", "main"}, {"method", "qs.v1.Data/History"}};
  const MetricLabels digest = {{"method", "qs.v1.Data/Digest"}};
  Metrics metrics;
  ASSERT_TRUE(Eventually([&] {
    metrics = Metrics();
    metrics.AddServer("main", root.server());
    return Sum(metrics, "qs_grpc_calls_total", history) == 1 &&
           Sum(metrics, "qs_grpc_calls_total", digest) == 1;
  }));
  EXPECT_EQ(Sum(metrics, "qs_connections"), 1);
  EXPECT_EQ(Sum(metrics, "qs_grpc_errors_total", history), 0);
  EXPECT_EQ(Sum(metrics, "qs_grpc_errors_total", {digest[0], {"code", "OUT_OF_RANGE"}}), 1);
  EXPECT_EQ(Sum(metrics, "qs_grpc_over_limit_total"), 0);
  EXPECT_THAT(metrics.ToPrometheusText(),
              HasSubstr("qs_grpc_call_duration_seconds_bucket{listener=\"main\","
                        "method=\"qs.v1.Data/History\",le=\"+Inf\"} 1\n"));
}

TEST(Metrics, TextGroupsEscapesAndAccumulates) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Metrics metrics;
  metrics.Add("g", "a \"b\"\\\n", MetricType::kGauge, {{{"k", "a \"b\"\\\n"}}, kInfinity});
  metrics.Add("c_total", "c", MetricType::kCounter, {{}, 123456789012});
  metrics.Add("g", "ignored", MetricType::kGauge, {{{"k", ""}}, std::nan("")});
  metrics.Add("h", "h", MetricType::kHistogram, {{{"k", "v"}}, 7.5, {{0.5, 2}, {kInfinity, 1}}});
  EXPECT_EQ(metrics.ToPrometheusText(), R"(# HELP g a "b"\\\n
# TYPE g gauge
g{k="a \"b\"\\\n"} +Inf
g{k=""} NaN
# HELP c_total c
# TYPE c_total counter
c_total 123456789012
# HELP h h
# TYPE h histogram
h_bucket{k="v",le="0.5"} 2
h_bucket{k="v",le="+Inf"} 3
h_sum{k="v"} 7.5
h_count{k="v"} 3
)");
}

TEST(Metrics, AChainExpiresWithItsFirstCertificateAndAuthoritiesWithTheirLast) {
  Authority authority;
  const std::string expired = authority.Issue("old", "", /*expired=*/true).cert_file;
  const TempDir dir;
  WriteFile(dir / "both", ReadFile(authority.ca_file()) + ReadFile(expired));
  EXPECT_LT(Must(CertificateExpiry(dir / "both")), absl::Now());
  EXPECT_GT(Must(CertificateExpiry(dir / "both", /*authorities=*/true)), absl::Now());
  EXPECT_THAT(CertificateExpiry(dir / "missing"), StatusIs(kInvalidArgument));
}

}  // namespace
}  // namespace qs::test
