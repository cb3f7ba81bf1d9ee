# What qs does to the process that hosts it. Most of these tests start a process of their own.
add_library(qs_test_plugin MODULE plugin.cc)
target_link_libraries(qs_test_plugin PRIVATE qs::qs)
target_link_options(qs_test_plugin PRIVATE LINKER:--as-needed,--gc-sections)
add_executable(qs_load_plugin load_plugin.cc)
target_link_libraries(qs_load_plugin PRIVATE ${CMAKE_DL_LIBS})

file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
qs_add_test(qs_host_test fresh_process.cc thread_limit.cc ${tests})
target_link_libraries(qs_host_test PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(qs_host_test qs_test_plugin qs_load_plugin)
set_property(SOURCE exit_test.cc PROPERTY COMPILE_DEFINITIONS
  QS_PLUGIN="$<TARGET_FILE:qs_test_plugin>" QS_LOAD_PLUGIN="$<TARGET_FILE:qs_load_plugin>")

# Not through qs_add_test, whose support library links qs::qs.
add_executable(qs_core_only_test core_only.cc)
target_link_libraries(qs_core_only_test PRIVATE qs::core qs::testing GTest::gmock_main)
gtest_discover_tests(qs_core_only_test DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
