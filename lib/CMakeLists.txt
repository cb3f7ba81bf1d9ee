# Each folder includes only those listed before it, which tests/program/test_layout.py checks.
set(folders util storage memory db discovery replication proxy rpc api)
list(TRANSFORM folders APPEND /*.cc OUTPUT_VARIABLE patterns)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
add_library(qs_core STATIC ${sources} $<TARGET_OBJECTS:qs_proto>)
add_library(qs::core ALIAS qs_core)
# Clang 14 cannot compile the server's coroutines with this one of UBSan's checks.
list(FILTER sources INCLUDE REGEX /lib/rpc/server/)
set_source_files_properties(${sources} PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
set_target_properties(qs_core PROPERTIES EXPORT_NAME core)
target_compile_features(qs_core PUBLIC cxx_std_20)
target_include_directories(qs_core PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(qs_core
  PUBLIC absl::status absl::statusor absl::strings absl::time Threads::Threads
  PRIVATE absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::synchronization fmt::fmt
          gRPC::grpc++ c-ares::cares OpenSSL::SSL protobuf::libprotobuf RocksDB::rocksdb-shared
          zstd::libzstd_shared ${CMAKE_DL_LIBS})
set_property(SOURCE api/metrics.cc PROPERTY COMPILE_DEFINITIONS QS_VERSION="${PROJECT_VERSION}")

add_library(qs_testing STATIC testing/cluster.cc testing/network.cc)
add_library(qs::testing ALIAS qs_testing)
set_target_properties(qs_testing PROPERTIES EXPORT_NAME testing)
target_link_libraries(qs_testing PUBLIC qs_core PRIVATE fmt::fmt protobuf::libprotobuf)

set(libraries qs_core qs_testing)
if(TARGET CURL::libcurl AND TARGET pugixml::pugixml)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ext/*.cc)
  add_library(qs STATIC ${sources})
  add_library(qs::qs ALIAS qs)
  # The core refers to QsLinkedExtensions weakly, which alone would not draw it out of libqs.a. As
  # a link option, the flag would not pass through a host's static library under older policies.
  target_link_libraries(qs PUBLIC qs_core INTERFACE -Wl,--undefined=QsLinkedExtensions
    PRIVATE CURL::libcurl fmt::fmt gRPC::grpc++ OpenSSL::SSL pugixml::pugixml)
  list(APPEND libraries qs)
elseif(PROJECT_IS_TOP_LEVEL)
  message(FATAL_ERROR "qs::qs needs libcurl 7.75 and pugixml 1.11, or later")
endif()
install(TARGETS ${libraries} EXPORT qsTargets)

# What a target needs to include the headers under lib/.
find_path(QS_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
add_library(qs_internal INTERFACE)
add_dependencies(qs_internal qs_proto_sources)
target_include_directories(qs_internal INTERFACE ${PROJECT_SOURCE_DIR})
target_include_directories(qs_internal SYSTEM INTERFACE
  ${PROJECT_BINARY_DIR}/proto ${QS_XXHASH_INCLUDE_DIR})
target_link_libraries(qs_internal INTERFACE absl::flat_hash_map fmt::fmt protobuf::libprotobuf)

foreach(target ${libraries})
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:qs_internal>)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # Position-independent code would otherwise forgo inlining.
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
  qs_enable_warnings(${target})
endforeach()

add_subdirectory(attach)
