# A project of its own, which uses an installed qs:
#
#   cmake -S examples/testing -B build-consumer -DCMAKE_PREFIX_PATH=PREFIX
#   cmake --build build-consumer && ctest --test-dir build-consumer
cmake_minimum_required(VERSION 3.25)
project(qs_consumer LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(qs REQUIRED)
endif()
find_package(GTest CONFIG REQUIRED)

enable_testing()

foreach(name hello three_roles)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE qs::qs)
  add_test(NAME ${name} COMMAND ${name} ${name}-data)
endforeach()

add_executable(blocklist_test blocklist_test.cc)
target_link_libraries(blocklist_test PRIVATE qs::testing GTest::gtest_main)
add_test(NAME blocklist_test COMMAND blocklist_test)
