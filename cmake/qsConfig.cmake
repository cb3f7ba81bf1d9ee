include(${CMAKE_CURRENT_LIST_DIR}/qsAttachTargets.cmake)
# find_package(qs COMPONENTS attach) needs neither C++ nor the libraries that a node does.
if(NOT "${qs_FIND_COMPONENTS}" STREQUAL "attach")
  include(${CMAKE_CURRENT_LIST_DIR}/library.cmake)
  include(${CMAKE_CURRENT_LIST_DIR}/qsTargets.cmake)
endif()
