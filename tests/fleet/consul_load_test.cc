// What look-ups cost a real Consul server, and which of an instance's addresses they give.
#include "lib/ext/consul/consul.h"
#include "lib/ext/http/json.h"
#include "tests/fleet/consul_fixture.h"
#include "tests/support/data.h"

namespace qs::test {
namespace {

using Endpoints = std::vector<Endpoint>;

class ConsulLookUps : public ConsulTest {
 protected:
  static Endpoints Find(internal::Consul& consul) {
    return consul.LookUp("qs", 8, internal::CancellationToken()).value_or(Endpoints());
  }

  // In the agent's last whole interval of ten seconds, or its first so far.
  static double Counted(internal::Consul& consul, const std::string& name) {
    const internal::Json metrics = internal::ParseJson(
        Must(consul.Send({.url = "/v1/agent/metrics"}, internal::CancellationToken())).body);
    for (const internal::Json& counter :
         internal::Member(metrics, "Counters").list_value().values()) {
      if (internal::Member(counter, "Name").string_value() == name) {
        return internal::Member(counter, "Count").number_value();
      }
    }
    return 0;
  }
};

TEST_F(ConsulLookUps, AreAnsweredByTheAgentAlone) {
  const ConsulAgent agent("a");
  const ReservedPort port;
  const auto registration = Register(agent, "qs", port.address());
  const auto consul = Must(internal::Consul::Open(agent.discovery().consul));
  ASSERT_TRUE(Eventually([&] { return Find(*consul) == Endpoints{{port.address()}}; }));
  EXPECT_TRUE(Eventually([&] {
    // Reading the metrics is slow, and the hits must all fall within one of the agent's intervals.
    for (int i = 0; i < 50; ++i) Find(*consul);
    const double hits = Counted(*consul, "consul.consul.cache.health-services.hit") +
                        Counted(*consul, "consul.cache.health-services.hit");
    return hits >= 100 && Counted(*consul, "consul.rpc.query") < hits / 5;
  }));
}

TEST_F(ConsulLookUps, GiveTheWanAddressToOtherSitesOnly) {
  const ConsulAgent here("a");
  const ConsulAgent there("b", &here);
  const ReservedPort lan, wan;
  const std::string outside = "127.0.0.2:" + std::to_string(wan.port());
  const auto registration = Must(ConsulRegistration::Start(
      there.discovery().consul, "qs", lan.address(), [] { return true; }, outside));
  const auto near = Must(internal::Consul::Open(there.discovery().consul));
  const auto far = Must(internal::Consul::Open(here.discovery().consul));
  EXPECT_TRUE(Eventually([&] { return Find(*near) == Endpoints{{lan.address()}}; }));
  EXPECT_TRUE(Eventually(
      [&] {
        return Find(*far) == Endpoints{{outside, /*remote=*/true}};
      },
      2 * kPatience));
  EXPECT_THAT(ConsulRegistration::Start(
                  there.discovery().consul, "qs", lan.address(), [] { return true; }, "0.0.0.0:1"),
              StatusIs(absl::StatusCode::kInvalidArgument));
}

}  // namespace
}  // namespace qs::test
