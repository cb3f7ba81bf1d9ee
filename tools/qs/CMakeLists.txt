include(${PROJECT_SOURCE_DIR}/third_party/program.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_executable(qs_program ${sources})
set_target_properties(qs_program PROPERTIES OUTPUT_NAME qs)
# The program uses only the public API, so lib/ is not on its include path.
target_include_directories(qs_program PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(qs_program PRIVATE QS_VERSION="${PROJECT_VERSION}")
target_link_libraries(qs_program PRIVATE
  qs::qs
  absl::cleanup
  absl::strings
  absl::synchronization
  Boost::headers
  CLI11::CLI11
  csv::csv
  fmt::fmt
  nlohmann_json::nlohmann_json
  OpenSSL::SSL
  spdlog::spdlog
  Threads::Threads
  yaml::yaml
  yaml-cpp::yaml-cpp)
qs_enable_warnings(qs_program)
# These run once, at the start, and optimising them takes longer than they will ever run.
set_source_files_properties(
  main.cc cli/command_flags.cc cli/command_line.cc cli/options.cc
  serve/resolve.cc serve/setting_sources.cc serve/setting_table.cc serve/settings.cc
  PROPERTIES COMPILE_OPTIONS -O0)

install(TARGETS qs_program)
