// What is listed while another site's Consul is down.
#include <cstdlib>

#include "lib/discovery/consul.h"
#include "tests/fleet/consul_agent.h"
#include "tests/fleet/fleet.h"

namespace qs::test {
namespace {

using Endpoints = std::vector<Endpoint>;

bool Lists(internal::Consul& consul, const Endpoints& expected) {
  const internal::Halt never{};
  return Eventually([&] { return consul.LookUp("qs", 8, never).value_or(Endpoints()) == expected; },
                    2 * kPatience);
}

TEST(ConsulOutage, ASiteKeepsItsEndpointsWhileItsConsulIsDown) {
  if (ConsulAgent::Program() == nullptr) {
    const char* ci = std::getenv("CI");  // NOLINT(concurrency-mt-unsafe)
    ASSERT_STRNE(ci, "true") << "CI must run this test, but QS_TEST_CONSUL names no program";
    GTEST_SKIP() << "QS_TEST_CONSUL names no Consul program";
  }
  const ConsulAgent here("a");
  ConsulAgent there("b", &here);
  const auto announce = [](const ConsulAgent& agent, const ReservedPort& port) {
    return Must(ConsulRegistration::Start(agent.discovery().consul, "qs", port.address(),
                                          [] { return true; }));
  };
  const ReservedPort near, replacement, far;
  auto local = announce(here, near);
  const auto remote = announce(there, far);
  const auto consul = Must(internal::Consul::Open(here.discovery().consul));
  ASSERT_TRUE(Lists(*consul, {{near.address()}, {far.address(), /*remote=*/true}}));

  there.Kill();
  local = announce(here, replacement);
  // One that never saw the site shows that Consul no longer answers for it.
  EXPECT_TRUE(
      Lists(*Must(internal::Consul::Open(here.discovery().consul)), {{replacement.address()}}));
  for (int look_ups = 0; look_ups < 2; ++look_ups) {
    EXPECT_TRUE(Lists(*consul, {{replacement.address()}, {far.address(), /*remote=*/true}}));
  }
}

}  // namespace
}  // namespace qs::test
