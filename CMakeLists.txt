cmake_minimum_required(VERSION 3.25)
project(qs VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "A replicated, read-mostly key-value store that lives in your process")

option(QS_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(QS_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(QS_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(QS_BUILD_PROGRAM "Build the qs program" ${PROJECT_IS_TOP_LEVEL})
option(QS_WERROR "Treat warnings in the library and program as errors" OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)

include(GNUInstallDirs)
include(cmake/Warnings.cmake)
include(third_party/library.cmake)

add_subdirectory(proto)
add_subdirectory(lib)
include(cmake/Install.cmake)

if(QS_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
