# What cpack makes of the installed files: a Debian package and a tarball.
set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "The qs maintainers")
set(CPACK_PACKAGE_DESCRIPTION
  "The static C++20 library with its headers and CMake package, and the qs program.")
string(TOLOWER qs-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}
  CPACK_PACKAGE_FILE_NAME)
set(CPACK_STRIP_FILES ON)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION database)

# dpkg-shlibdeps finds what the program needs. A host of the library needs all that
# third_party/library.cmake finds, which is what built it, less the tools and the inlined xxHash.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(package_list ${PROJECT_SOURCE_DIR}/third_party/packages/library.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${package_list})
file(STRINGS ${package_list} depends REGEX "^[^#]")
list(REMOVE_ITEM depends ccache cmake g++ libxxhash-dev ninja-build)
list(JOIN depends ", " CPACK_DEBIAN_PACKAGE_DEPENDS)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "cmake (>= 3.25), g++")

include(CPack)
