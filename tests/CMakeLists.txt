find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Tests spend their time in the library and the kernel, so optimising them only slows the build.
add_compile_options(-O0)

# qs_add_test(NAME SOURCE... [ALONE FILTER]) builds one GoogleTest program and registers each of its
# cases. Those that match FILTER need the whole machine, so no other test runs beside them.
function(qs_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" ALONE "")
  add_executable(${name} ${test_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE qs_test_support qs::testing GTest::gmock_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST TEST_FILTER "*-${test_ALONE}"
    PROPERTIES TIMEOUT 300)
  if(test_ALONE)
    gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST TEST_FILTER ${test_ALONE}
      PROPERTIES TIMEOUT 600 RUN_SERIAL ON)
  endif()
endfunction()

add_subdirectory(support)
add_subdirectory(api)
add_subdirectory(attach)
add_subdirectory(host)
add_subdirectory(internal)
add_subdirectory(fuzz)
add_subdirectory(interop)
add_subdirectory(archive)
add_subdirectory(campaign)
add_subdirectory(fleet)
add_subdirectory(etcd)
if(QS_BUILD_PROGRAM)
  add_subdirectory(program)
endif()
