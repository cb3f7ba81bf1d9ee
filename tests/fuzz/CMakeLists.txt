option(QS_BUILD_FUZZERS "Build the libFuzzer targets; needs Clang and -fsanitize=address" OFF)
if(NOT QS_BUILD_PROGRAM)
  return()
endif()

include(${PROJECT_SOURCE_DIR}/third_party/program.cmake)

# The library for attached readers exports only its C functions, so its parts are compiled again.
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/lib/attach/*.cc)
add_library(qs_fuzz_attach OBJECT EXCLUDE_FROM_ALL ${sources})
set_target_properties(qs_fuzz_attach PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(qs_fuzz_attach PRIVATE qs_internal)
target_include_directories(qs_fuzz_attach PRIVATE ${PROJECT_SOURCE_DIR}/include)

# One program holds every fuzzer, since linking is slow. It is defined even without the option, so
# that clang-tidy finds how to compile it.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(qs_fuzz EXCLUDE_FROM_ALL ${sources}
  $<FILTER:$<TARGET_OBJECTS:qs_program>,EXCLUDE,/main\\.cc>)
target_include_directories(qs_fuzz PRIVATE ${PROJECT_SOURCE_DIR}/tools/qs)
target_link_libraries(qs_fuzz PRIVATE
  qs_fuzz_attach qs_test_disk qs_test_support gRPC::grpc++
  $<TARGET_PROPERTY:qs_program,LINK_LIBRARIES>)
target_link_options(qs_fuzz PRIVATE -fsanitize=fuzzer)

# Only the parsers report coverage, so that other tests can share the build at little cost.
function(report_coverage target folder)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/${folder}/)
  file(GLOB files ${ARGN})
  set_property(SOURCE ${files} TARGET_DIRECTORY ${target}
               APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
endfunction()

if(QS_BUILD_FUZZERS)
  report_coverage(qs_fuzz_attach lib attach/*.cc)
  report_coverage(qs lib
    db/saved_filter.cc db/stored.cc
    ext/archive/aws_config.cc ext/archive/aws_profile.cc ext/archive/format.cc
    ext/archive/s3_bucket.cc ext/consul/consul_search.cc ext/etcd/etcd_log.cc ext/http/xml.cc
    replication/chunk.cc replication/frame_applier.cc replication/snapshot.cc
    rpc/attach/answers.cc rpc/messages.cc rpc/server/token_file.cc
    storage/hints.cc storage/lineage.cc storage/log_entry.cc storage/marker.cc storage/meta.cc
    storage/record.cc storage/sync_record.cc storage/table_properties.cc
    util/address.cc util/compression.cc util/names.cc)
  report_coverage(qs_program tools/qs
    cli/moment.cc cli/watch.cc formats/*.cc http/*.cc resp/*.cc serve/batch_json.cc
    serve/data_routes.cc serve/read_routes.cc serve/resolve.cc serve/scan_route.cc serve/setting*.cc
    serve/watch_streams.cc serve/write_*.cc util/io.cc util/text.cc)
endif()
