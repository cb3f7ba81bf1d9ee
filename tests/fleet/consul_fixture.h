// For tests that need Consul. Without it they are skipped, except under CI.
#pragma once

#include <cstdlib>
#include <functional>
#include <memory>
#include <string>

#include "tests/fleet/consul_agent.h"
#include "tests/support/status.h"

namespace qs::test {

class ConsulTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (ConsulAgent::Program() != nullptr) return;
    const char* ci = std::getenv("CI");  // NOLINT(concurrency-mt-unsafe)
    ASSERT_STRNE(ci, "true") << "CI must run these tests, but QS_TEST_CONSUL names no program";
    GTEST_SKIP() << "QS_TEST_CONSUL names no Consul program";
  }

  static std::unique_ptr<ConsulRegistration> Register(
      const ConsulAgent& agent, const std::string& service, const std::string& address,
      std::function<bool()> healthy = [] { return true; }) {
    return Must(
        ConsulRegistration::Start(agent.discovery().consul, service, address, std::move(healthy)));
  }
};

}  // namespace qs::test
