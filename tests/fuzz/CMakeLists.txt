option(QS_BUILD_FUZZERS "Build the libFuzzer targets; needs Clang and -fsanitize=address" OFF)

# Defined even without the option, so that clang-tidy finds how to compile them.
add_executable(qs_fuzz_seeds EXCLUDE_FROM_ALL seeds.cc)
target_link_libraries(qs_fuzz_seeds PRIVATE qs_test_support qs_internal)
add_custom_target(qs_fuzzers DEPENDS qs_fuzz_seeds)
foreach(name record log_entry snapshot)
  add_executable(qs_fuzz_${name} EXCLUDE_FROM_ALL ${name}_fuzzer.cc)
  target_link_libraries(qs_fuzz_${name} PRIVATE qs qs_internal)
  target_link_options(qs_fuzz_${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(qs_fuzzers qs_fuzz_${name})
endforeach()
target_link_libraries(qs_fuzz_snapshot PRIVATE qs_test_disk qs_test_support)

# These parts of the program need none of its dependencies.
set(program ${PROJECT_SOURCE_DIR}/tools/qs)
add_executable(qs_fuzz_resp EXCLUDE_FROM_ALL
  resp_fuzzer.cc ${program}/resp/glob.cc ${program}/resp/parser.cc)
target_include_directories(qs_fuzz_resp PRIVATE ${program} ${PROJECT_SOURCE_DIR})
target_compile_options(qs_fuzz_resp PRIVATE $<$<BOOL:${QS_BUILD_FUZZERS}>:-fsanitize=fuzzer-no-link>)
target_link_options(qs_fuzz_resp PRIVATE -fsanitize=fuzzer)
add_dependencies(qs_fuzzers qs_fuzz_resp)

if(QS_BUILD_FUZZERS)
  # Only the decoders report coverage, so that other tests can share the library at little cost.
  set(decoders base/compression.cc node/stored.cc replication/chunk.cc replication/intake.cc
               replication/snapshot.cc storage/lineage.cc storage/log_entry.cc storage/record.cc)
  list(TRANSFORM decoders PREPEND ${PROJECT_SOURCE_DIR}/lib/)
  set_source_files_properties(${decoders} TARGET_DIRECTORY qs
                              PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
endif()
