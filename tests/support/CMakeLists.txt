# What several test programs share. Include its headers as "tests/support/NAME.h".
add_library(qs_test_support STATIC data.cc deployment.cc files.cc network.cc)
target_include_directories(qs_test_support PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(qs_test_support PUBLIC qs::qs GTest::gmock)
