add_library(qs_test_consul STATIC consul_agent.cc)
target_link_libraries(qs_test_consul PUBLIC qs_test_support)

qs_add_test(qs_fleet_tests
  consul_load_test.cc consul_outage_test.cc consul_test.cc dns_test.cc
  parent_test.cc relay_test.cc resolver_test.cc
  ALONE "ThreeSites.*")
target_link_libraries(qs_fleet_tests PRIVATE qs_internal qs_test_consul)
