// What is listed while another site's Consul is down.
#include <algorithm>

#include "lib/ext/consul/consul.h"
#include "tests/fleet/consul_fixture.h"
#include "tests/fleet/fleet.h"

namespace qs::test {
namespace {

using Endpoints = std::vector<Endpoint>;

bool Lists(internal::Consul& consul, const Endpoints& expected) {
  const internal::CancellationToken never{};
  return Eventually([&] { return consul.LookUp("qs", 8, never).value_or(Endpoints()) == expected; },
                    2 * kPatience);
}

using ConsulOutage = ConsulTest;

TEST_F(ConsulOutage, ASiteKeepsItsEndpointsWhileItsConsulIsDown) {
  const ConsulAgent here("a");
  ConsulAgent there("b", &here);
  const ReservedPort near, replacement, far;
  auto local = Register(here, "qs", near.address());
  const auto remote = Register(there, "qs", far.address());
  const auto consul = Must(internal::Consul::Open(here.discovery().consul));
  ASSERT_TRUE(Lists(*consul, {{near.address()}, {far.address(), /*remote=*/true}}));

  there.Kill();
  local = Register(here, "qs", replacement.address());
  // Past the agent's cache, Consul no longer answers for the site.
  EXPECT_TRUE(Eventually([&] {
    return !consul->Send({.url = "/v1/health/service/qs?dc=b"}, internal::CancellationToken()).ok();
  }));
  for (int look_ups = 0; look_ups < 2; ++look_ups) {
    EXPECT_TRUE(Lists(*consul, {{replacement.address()}, {far.address(), /*remote=*/true}}));
  }
}

TEST_F(ConsulOutage, ASiteThatIsDownMakesWayForTheNext) {
  const ConsulAgent here("a");
  ConsulAgent others[] = {ConsulAgent("b", &here), ConsulAgent("c", &here)};
  const ReservedPort ports[2];
  const std::unique_ptr<ConsulRegistration> registrations[] = {
      Register(others[0], "qs", ports[0].address()), Register(others[1], "qs", ports[1].address())};
  const auto consul = Must(internal::Consul::Open(here.discovery().consul));
  const internal::CancellationToken never{};
  Endpoints found;
  const auto find = [&](int max_sites) {
    return (found = consul->LookUp("qs", max_sites, never).value_or(Endpoints())).size();
  };
  ASSERT_TRUE(Eventually([&] { return find(2) == 2 && find(1) == 1; }, 2 * kPatience));

  const int nearest = found[0].address == ports[0].address() ? 0 : 1;
  others[nearest].Kill();
  EXPECT_TRUE(Eventually(
      [&] {
        find(1);
        return std::ranges::count(found, ports[1 - nearest].address(), &Endpoint::address) == 1;
      },
      2 * kPatience));
}

}  // namespace
}  // namespace qs::test
