find_package(benchmark CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(peers REQUIRED IMPORTED_TARGET hiredis lmdb)

add_library(qs_bench_proto STATIC)
foreach(name empty_call etcd)
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/${name}.pb.cc
                ${CMAKE_CURRENT_BINARY_DIR}/${name}.grpc.pb.cc)
  add_custom_command(OUTPUT ${generated}
    COMMAND protobuf::protoc --cpp_out=. --grpc_out=. -I${CMAKE_CURRENT_SOURCE_DIR}/peers
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${name}.proto
    DEPENDS peers/${name}.proto)
  target_sources(qs_bench_proto PRIVATE ${generated})
endforeach()
target_include_directories(qs_bench_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(qs_bench_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)

add_executable(qs_bench main.cc
  support/data.cc support/deployment.cc support/measure.cc support/process.cc support/served.cc
  support/table.cc

  peers/empty_call.cc peers/etcd.cc peers/lmdb.cc peers/redis.cc peers/rocksdb.cc

  compare/chart.cc compare/fan_out.cc compare/loads.cc compare/lookups.cc
  compare/propagation.cc compare/subjects.cc compare/writes.cc
  compare/idle_calls.cc compare/served_reads.cc

  reads/arena.cc reads/data_set.cc reads/point_reads.cc reads/race.cc reads/range_reads.cc
  reads/reads.cc

  attach/attach.cc attach/child.cc attach/restarts.cc

  host/idle.cc host/live.cc

  fronts/http.cc fronts/load.cc fronts/resp.cc

  scale/commands.cc scale/deletes.cc scale/memory.cc scale/scale.cc scale/soak.cc

  proxy/relays.cc proxy/space.cc proxy/speed.cc)
target_link_libraries(qs_bench PRIVATE
  qs::attach qs::qs qs_internal qs_bench_proto
  absl::cleanup absl::flags absl::flags_parse benchmark::benchmark
  nlohmann_json::nlohmann_json PkgConfig::peers RocksDB::rocksdb-shared zstd::libzstd_shared)
set_source_files_properties(attach/attach.cc PROPERTIES
  COMPILE_DEFINITIONS QS_BENCH_SOURCE_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
qs_enable_warnings(qs_bench)
