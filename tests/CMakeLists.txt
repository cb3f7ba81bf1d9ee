find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Tests spend their time in the library and the kernel, so optimising them only slows the build.
add_compile_options(-O0)

# qs_add_test(NAME SOURCE...) builds one GoogleTest program and registers each of its cases.
function(qs_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE qs_test_support qs::testing GTest::gmock_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
endfunction()

add_subdirectory(support)
add_subdirectory(api)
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
