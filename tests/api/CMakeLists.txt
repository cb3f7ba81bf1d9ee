# Black-box tests: they include only <qs/...>.
find_package(OpenSSL 3 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
qs_add_test(qs_api_test ${sources})
target_link_libraries(qs_api_test PRIVATE OpenSSL::Crypto)
