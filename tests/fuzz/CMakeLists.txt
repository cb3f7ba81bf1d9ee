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

# The program's readers are compiled again here, so that they can be fuzzed without the program.
if(QS_BUILD_FUZZERS OR QS_BUILD_PROGRAM)
  include(${PROJECT_SOURCE_DIR}/third_party/program.cmake)
  set(readers cli/moment.cc formats/csv.cc formats/document.cc formats/format.cc formats/json.cc
              formats/json_document.cc formats/lines.cc formats/yaml.cc util/io.cc util/text.cc)
  list(TRANSFORM readers PREPEND ${program}/)
  add_executable(qs_fuzz_import EXCLUDE_FROM_ALL import_fuzzer.cc ${readers})
  target_include_directories(qs_fuzz_import PRIVATE ${program} ${PROJECT_SOURCE_DIR})
  target_link_libraries(qs_fuzz_import PRIVATE
    qs absl::cleanup absl::strings Boost::headers csv::csv fmt::fmt
    nlohmann_json::nlohmann_json yaml::yaml)
  target_link_options(qs_fuzz_import PRIVATE -fsanitize=fuzzer)
  add_dependencies(qs_fuzzers qs_fuzz_import)
endif()

if(QS_BUILD_FUZZERS)
  target_compile_options(qs_fuzz_import PRIVATE -fsanitize=fuzzer-no-link)
  # Only the decoders report coverage, so that other tests can share the library at little cost.
  set(decoders db/stored.cc replication/chunk.cc replication/frame_applier.cc replication/snapshot.cc
               storage/lineage.cc storage/log_entry.cc storage/record.cc util/compression.cc)
  list(TRANSFORM decoders PREPEND ${PROJECT_SOURCE_DIR}/lib/)
  set_source_files_properties(${decoders} TARGET_DIRECTORY qs
                              PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
endif()
