#include "qs/qs.h"
#include "tests/support/data.h"
#include "tests/support/deployment.h"

namespace qs::test {
namespace {

using ::testing::HasSubstr;

TEST(DefaultMaxAge, HoldsForEveryReadThatSetsNone) {
  Deployment deployment;
  Put(*deployment.root(), "key", "value");
  ReplicaHost& replica = deployment.AddReplica({.node = {.max_age = absl::Seconds(1)}});
  const auto client = deployment.Connect(replica.address());
  EXPECT_TRUE(Eventually([&] { return replica->Get("key").ok(); }));
  deployment.root().Stop();
  ASSERT_TRUE(Eventually([&] { return replica->position().age > absl::Seconds(1); }));

  const auto stale = StatusIs(absl::StatusCode::kUnavailable, HasSubstr("max_age of 1s"));
  for (Reader* reader : std::initializer_list<Reader*>{&*replica, client.get()}) {
    EXPECT_THAT(reader->Get("key"), stale);
    EXPECT_THAT(reader->Get("absent"), stale);
    EXPECT_THAT(reader->MultiGet({"key"}), stale);
    EXPECT_THAT(ScanAll(*reader), stale);
    EXPECT_THAT(reader->GetSnapshot(), stale);
    EXPECT_THAT(reader->Get("key", {.max_age = absl::Hours(1)}), Holds("value"));
  }
}

}  // namespace
}  // namespace qs::test
