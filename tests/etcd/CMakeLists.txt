# These start the etcd that QS_TEST_ETCD names, and are skipped without one.
qs_add_test(qs_etcd_test failover_test.cc root_test.cc servers.cc)
target_link_libraries(qs_etcd_test PRIVATE qs_internal)
