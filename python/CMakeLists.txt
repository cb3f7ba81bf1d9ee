# Builds the package in place for the tests and for clang-tidy. Users install it with pip, which
# follows setup.py.
find_package(Python3 REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB library_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/lib/attach/*.cc)
add_library(qs_python_library OBJECT ${library_sources})
set_target_properties(qs_python_library PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_library(qs_python MODULE reader.cc)
target_link_libraries(qs_python PRIVATE qs_python_library Python3::Module)
target_link_options(qs_python PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(qs_python PROPERTIES PREFIX "" OUTPUT_NAME _reader SUFFIX .abi3.so
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/qs_attach)
foreach(target qs_python qs_python_library)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(${target} SYSTEM PRIVATE ${QS_XXHASH_INCLUDE_DIR})
  target_compile_options(${target} PRIVATE -fno-exceptions -fno-rtti)
  # The interpreter has no sanitizer's runtime, and so could not load code that needs one.
  target_compile_options(${target} PRIVATE -fno-sanitize=all)
  target_link_options(${target} PRIVATE -fno-sanitize=all)
  qs_enable_warnings(${target})
endforeach()
foreach(file __init__.py _reader.pyi py.typed)
  configure_file(qs_attach/${file} qs_attach/${file} COPYONLY)
endforeach()
