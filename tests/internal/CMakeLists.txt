# Tests that include the headers under lib/.
add_library(qs_test_disk STATIC disk.cc)
target_link_libraries(qs_test_disk PUBLIC qs qs_internal RocksDB::rocksdb-shared)

file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
list(FILTER tests EXCLUDE REGEX /tables_test.cc$)
qs_add_test(qs_internal_tests rig.cc ${tests})
target_link_libraries(qs_internal_tests PRIVATE qs_test_disk)

# Built from the tables' own sources, without RocksDB or gRPC, so that TSan can judge it.
set(tables util/hash.cc memory/*.cc proxy/recency_tracker.cc)
list(TRANSFORM tables PREPEND ${PROJECT_SOURCE_DIR}/lib/)
file(GLOB tables CONFIGURE_DEPENDS ${tables})
add_executable(qs_table_tests tables_test.cc ${tables})
target_include_directories(qs_table_tests PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(qs_table_tests SYSTEM PRIVATE ${QS_XXHASH_INCLUDE_DIR})
target_link_libraries(qs_table_tests PRIVATE absl::statusor absl::strings absl::time fmt::fmt
                      GTest::gtest_main Threads::Threads)
gtest_discover_tests(qs_table_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
