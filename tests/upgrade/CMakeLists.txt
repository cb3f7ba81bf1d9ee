# A project of its own, which test_old_programs.py builds against today's installed qs.
#   RELEASED_SOURCE  the released commit's files
#   SNIPPETS         a folder of programs made from the snippets in its docs
cmake_minimum_required(VERSION 3.25)
project(old_programs LANGUAGES CXX)

find_package(qs REQUIRED)

# The examples take these two from the project that they came with.
set(QS_BUILD_TESTS ON)
function(qs_enable_warnings target)
endfunction()

enable_testing()
add_subdirectory(${RELEASED_SOURCE}/examples examples)

foreach(name readme embedding testing)
  add_executable(snippet_${name} ${SNIPPETS}/${name}.cc)
endforeach()
target_link_libraries(snippet_readme PRIVATE qs::qs)
target_link_libraries(snippet_embedding PRIVATE qs::qs)
target_link_libraries(snippet_testing PRIVATE qs::testing)
