# What qs does to the process that hosts it. Most of these tests start a process of their own.
add_library(qs_test_plugin MODULE plugin.cc)
target_link_libraries(qs_test_plugin PRIVATE qs::qs)
add_executable(qs_load_plugin load_plugin.cc)
target_link_libraries(qs_load_plugin PRIVATE ${CMAKE_DL_LIBS})

file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
qs_add_test(qs_host_test fresh_process.cc thread_limit.cc ${tests})
target_link_libraries(qs_host_test PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(qs_host_test qs_test_plugin qs_load_plugin)
set_property(SOURCE exit_test.cc PROPERTY COMPILE_DEFINITIONS
  QS_PLUGIN="$<TARGET_FILE:qs_test_plugin>" QS_LOAD_PLUGIN="$<TARGET_FILE:qs_load_plugin>")
