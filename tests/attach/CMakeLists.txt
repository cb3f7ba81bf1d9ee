file(GLOB sources CONFIGURE_DEPENDS *.cc)
qs_add_test(qs_attach_tests ${sources})
target_link_libraries(qs_attach_tests PRIVATE qs::attach qs_internal)
