find_package(benchmark CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(lmdb REQUIRED IMPORTED_TARGET lmdb)

add_library(bench_support STATIC data.cc deployment.cc measure.cc)
target_include_directories(bench_support PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(bench_support
  PUBLIC qs::qs fmt::fmt zstd::libzstd_shared
  PRIVATE nlohmann_json::nlohmann_json)

add_executable(bench_reads peers.cc reads.cc subjects.cc)
target_link_libraries(bench_reads PRIVATE
  bench_support absl::flags absl::flags_parse benchmark::benchmark PkgConfig::lmdb
  RocksDB::rocksdb-shared)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/empty_call.pb.cc
              ${CMAKE_CURRENT_BINARY_DIR}/empty_call.grpc.pb.cc)
add_custom_command(OUTPUT ${generated}
  COMMAND protobuf::protoc --cpp_out=. --grpc_out=. -I${CMAKE_CURRENT_SOURCE_DIR}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> empty_call.proto
  DEPENDS empty_call.proto)
add_library(bench_empty_call_proto STATIC ${generated})
target_include_directories(bench_empty_call_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(bench_empty_call_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)

add_executable(bench_proxy empty_call.cc proxy_main.cc proxy_relays.cc proxy_space.cc proxy_speed.cc)
target_link_libraries(bench_proxy PRIVATE bench_support bench_empty_call_proto)

foreach(target bench_support bench_reads bench_proxy)
  qs_enable_warnings(${target})
endforeach()
