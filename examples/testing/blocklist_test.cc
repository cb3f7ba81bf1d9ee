// How a service tests its own code against lag, outages and eviction, with no ports or sleeps.
#include <memory>
#include <string>
#include <utility>

#include "gtest/gtest.h"
#include "qs/testing.h"

namespace {

// The code under test. It takes a qs::Reader, so any node will do. When it cannot know, or its
// view is over a minute old, it blocks.
bool Allows(qs::Reader& blocklist, const std::string& host) {
  const qs::Result entry = blocklist.Get(
      "hosts/" + host, {.timeout = absl::Milliseconds(200), .max_age = absl::Minutes(1)});
  return entry.ok() && (!entry->has_value() || (*entry)->value == "allow");
}

class BlocklistTest : public testing::Test {
 protected:
  void SetUp() override {
    auto cluster = qs::testing::Cluster::Create();
    ASSERT_EQ(cluster.status(), absl::OkStatus());
    cluster_ = *std::move(cluster);
    ASSERT_EQ(cluster_->AddReplica().status(), absl::OkStatus());
    const auto proxy = cluster_->AddProxy();
    ASSERT_EQ(proxy.status(), absl::OkStatus());
    proxy_ = *proxy;
  }

  void Set(const std::string& host, const std::string& verdict) {
    ASSERT_EQ(cluster_->root().Write(qs::Batch().Put("hosts/" + host, verdict)).status(),
              absl::OkStatus());
    ASSERT_EQ(cluster_->Settle(), absl::OkStatus());
  }

  std::unique_ptr<qs::testing::Cluster> cluster_;
  qs::Proxy* proxy_ = nullptr;
};

TEST_F(BlocklistTest, ABlockTakesEffectWhenItArrives) {
  cluster_->HoldAt(*proxy_, proxy_->index());
  Set("bad.example", "block");
  EXPECT_TRUE(Allows(*proxy_, "bad.example"));

  cluster_->Release(*proxy_);
  ASSERT_EQ(cluster_->Settle(), absl::OkStatus());
  EXPECT_FALSE(Allows(*proxy_, "bad.example"));
}

TEST_F(BlocklistTest, BlocksAHostWhoseValueCannotBeFetched) {
  Set("good.example", "allow");
  ASSERT_EQ(cluster_->EvictAll(*proxy_), absl::OkStatus());
  cluster_->Disconnect(*proxy_);
  EXPECT_FALSE(Allows(*proxy_, "good.example"));
  EXPECT_TRUE(Allows(*proxy_, "unlisted.example"));  // An absent key needs no network.
}

TEST_F(BlocklistTest, BlocksEverythingDuringALongOutage) {
  cluster_->Disconnect(*proxy_);
  ASSERT_EQ(cluster_->AdvanceTime(absl::Seconds(30)), absl::OkStatus());
  EXPECT_TRUE(Allows(*proxy_, "unlisted.example"));
  ASSERT_EQ(cluster_->AdvanceTime(absl::Minutes(1)), absl::OkStatus());
  EXPECT_FALSE(Allows(*proxy_, "unlisted.example"));

  cluster_->Reconnect(*proxy_);
  ASSERT_EQ(cluster_->Settle(), absl::OkStatus());
  EXPECT_TRUE(Allows(*proxy_, "unlisted.example"));
}

}  // namespace
