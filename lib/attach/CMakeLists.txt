# The library is written in C++, so that it shares the node's lookups, but it uses only what is in
# headers. A test checks that it needs no C++ runtime.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(qs_attach SHARED ${sources})
add_library(qs::attach ALIAS qs_attach)
set_target_properties(qs_attach PROPERTIES
  EXPORT_NAME attach OUTPUT_NAME qs-attach SOVERSION 1 VERSION 1.0.0 LINKER_LANGUAGE C
  CXX_VISIBILITY_PRESET hidden LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(qs_attach
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(qs_attach SYSTEM PRIVATE ${QS_XXHASH_INCLUDE_DIR})
target_compile_options(qs_attach PRIVATE -fno-exceptions -fno-rtti -U_GLIBCXX_ASSERTIONS)
target_link_options(qs_attach PRIVATE
  LINKER:--as-needed LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(qs_attach PRIVATE Threads::Threads)
qs_enable_warnings(qs_attach)

# Its own export set lets a program that only attaches do without the node's dependencies.
install(TARGETS qs_attach EXPORT qsAttachTargets)
file(RELATIVE_PATH prefix_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
  ${CMAKE_INSTALL_PREFIX})
configure_file(qs-attach.pc.in qs-attach.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/qs-attach.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
