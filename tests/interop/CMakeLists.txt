# Run by scripts/check-conda-forge.sh, which builds it twice.
add_executable(qs_interop interop.cc)
target_link_libraries(qs_interop PRIVATE qs_test_support)
