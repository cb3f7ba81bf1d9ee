qs_add_test(qs_fleet_tests consul_agent.cc consul_test.cc relay_test.cc resolver_test.cc)
