# The relocatable package that find_package(qs) reads.
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/qs)

install(EXPORT qsTargets NAMESPACE qs:: DESTINATION ${package_dir})
install(EXPORT qsAttachTargets NAMESPACE qs:: DESTINATION ${package_dir})
install(DIRECTORY include/qs TYPE INCLUDE)
install(DIRECTORY proto/qs DESTINATION ${CMAKE_INSTALL_DATADIR}/qs/proto)
install(FILES LICENSE TYPE DOC)

write_basic_package_version_file(${PROJECT_BINARY_DIR}/qsConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES cmake/qsConfig.cmake third_party/library.cmake
              ${PROJECT_BINARY_DIR}/qsConfigVersion.cmake
        DESTINATION ${package_dir})
