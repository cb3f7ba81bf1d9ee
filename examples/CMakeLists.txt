foreach(name root replica proxy watch live most_specific)
  add_executable(example_${name} ${name}.cc)
  target_link_libraries(example_${name} PRIVATE qs::qs)
  qs_enable_warnings(example_${name})
endforeach()

add_executable(example_prefork prefork.c)
target_link_libraries(example_prefork PRIVATE qs::attach)
target_compile_options(example_prefork PRIVATE
  -std=c99 -pedantic -Wall -Wextra $<$<BOOL:${QS_WERROR}>:-Werror>)

if(QS_BUILD_TESTS)
  enable_testing()
  add_test(NAME most_specific COMMAND example_most_specific most_specific-data
           www.example.com x.ADS.example.com. example.org
           10.1.32.1 10.1.31.255 11.0.0.1 2001:db8:1::1 2001:DB8:BAD:0::1)
  string(JOIN "\n" answers
         "www.example.com: allow by host/example.com"
         "x.ADS.example.com.: block by host/ads.example.com"
         "example.org: no rule"
         "10.1.32.1: allow by net/10.0.0.0/8"
         "10.1.31.255: block by net/10.1.16.0/20"
         "11.0.0.1: no rule"
         "2001:db8:1::1: allow by net/2001:db8::/32"
         "2001:DB8:BAD:0::1: block by net/2001:db8:bad::/48")
  set_tests_properties(most_specific PROPERTIES PASS_REGULAR_EXPRESSION "^${answers}\n$")
  add_test(NAME live COMMAND example_live live-data)
  string(JOIN "\n" answers
         "acme may make 100"
         "write [0-9]+ is ignored: limit/acme is not a number"
         "acme may make 100"
         "acme may make 250")
  set_tests_properties(live PROPERTIES PASS_REGULAR_EXPRESSION "^${answers}\n$")
  add_subdirectory(testing)
endif()
