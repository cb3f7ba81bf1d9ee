# Starts the etcd that QS_TEST_ETCD names. Without one, the tests that need it are skipped.
add_library(qs_test_etcd STATIC cluster.cc)
target_link_libraries(qs_test_etcd PUBLIC qs_test_support qs_internal)

qs_add_test(qs_etcd_test
  archive_test.cc batch_test.cc discovery_test.cc failover_test.cc founding_test.cc repair_test.cc
  root_test.cc servers.cc space_test.cc)
target_link_libraries(qs_etcd_test PRIVATE qs_test_consul qs_test_disk qs_test_etcd)
