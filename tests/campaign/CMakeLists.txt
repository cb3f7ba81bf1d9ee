file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(qs_campaign ${sources})
target_link_libraries(qs_campaign PRIVATE qs_test_etcd qs_internal qs::attach qs::testing
                      GTest::gmock absl::flags absl::flags_parse RocksDB::rocksdb-shared)
# These run for every read, and would otherwise take longer than the reads themselves.
set_source_files_properties(checker.cc history.cc keys.cc read_loop.cc PROPERTIES COMPILE_OPTIONS -O2)
set(program "")
if(QS_BUILD_PROGRAM)
  add_dependencies(qs_campaign qs_program)
  set(program $<TARGET_FILE:qs_program>)
endif()
set_source_files_properties(scenario_fleet.cc PROPERTIES COMPILE_DEFINITIONS QS_PROGRAM="${program}")
gtest_discover_tests(qs_campaign DISCOVERY_MODE PRE_TEST TEST_FILTER "-OnEtcd.*"
                     PROPERTIES TIMEOUT 300 LABELS campaign)
# Labelled apart, so that the rest can be run where there is no etcd.
gtest_discover_tests(qs_campaign DISCOVERY_MODE PRE_TEST TEST_FILTER "OnEtcd.*"
                     PROPERTIES TIMEOUT 300 LABELS etcd)
