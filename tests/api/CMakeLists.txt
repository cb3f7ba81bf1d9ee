# Black-box tests: they include only <qs/...>.
find_package(OpenSSL 3 REQUIRED)

qs_add_test(qs_api_test
  certificates.cc
  cluster_test.cc
  common.cc
  compression_test.cc
  contract_test.cc
  eviction_test.cc
  following_test.cc
  history_test.cc
  miss_test.cc
  recovery_test.cc
  replication_test.cc
  restart_test.cc
  security_test.cc
  server_test.cc
  store_test.cc
  watch_test.cc)
target_link_libraries(qs_api_test PRIVATE OpenSSL::Crypto)
