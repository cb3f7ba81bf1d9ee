set(generated)
foreach(name data replication tree)
  set(outputs)
  foreach(suffix pb.h pb.cc grpc.pb.h grpc.pb.cc)
    list(APPEND outputs ${CMAKE_CURRENT_BINARY_DIR}/qs/v1/${name}.${suffix})
  endforeach()
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc --proto_path=${CMAKE_CURRENT_SOURCE_DIR}
            --cpp_out=${CMAKE_CURRENT_BINARY_DIR} --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
            ${CMAKE_CURRENT_SOURCE_DIR}/qs/v1/${name}.proto
    DEPENDS qs/v1/${name}.proto
    VERBATIM)
  list(APPEND generated ${outputs})
endforeach()

# Others' messages alone: their services are called or served by name.
foreach(name etcd/qs_etcd standard/qs_standard)
  set(outputs ${CMAKE_CURRENT_BINARY_DIR}/${name}.pb.h ${CMAKE_CURRENT_BINARY_DIR}/${name}.pb.cc)
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc --proto_path=${CMAKE_CURRENT_SOURCE_DIR}
            --cpp_out=${CMAKE_CURRENT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${name}.proto
    DEPENDS ${name}.proto
    VERBATIM)
  list(APPEND generated ${outputs})
endforeach()
add_custom_target(qs_proto_sources DEPENDS ${generated})

add_library(qs_proto OBJECT ${generated})
add_dependencies(qs_proto qs_proto_sources)
set_target_properties(qs_proto PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(qs_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(qs_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
