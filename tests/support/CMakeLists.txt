# What several test programs share. Include its headers as "tests/support/NAME.h".
add_library(qs_test_support STATIC data.cc files.cc network.cc deployment.cc)
target_include_directories(qs_test_support PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(qs_test_support PUBLIC $<TARGET_NAME_IF_EXISTS:qs::qs> GTest::gmock
                      absl::statusor absl::strings absl::time)
