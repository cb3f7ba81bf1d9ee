# The program is tested from outside, with real clients. A Python earlier on the PATH may lack the
# distribution's packages, so the system's is tried first.
find_program(QS_TEST_PYTHON python3 HINTS /usr/bin REQUIRED DOC "A Python with pytest and grpcio")

set(Python3_EXECUTABLE ${QS_TEST_PYTHON})
add_subdirectory(${PROJECT_SOURCE_DIR}/python ${PROJECT_BINARY_DIR}/python)

file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
foreach(file ${files})
  string(REGEX REPLACE "^test_(.*)\\.py$" "\\1" subject ${file})
  add_test(NAME program.${subject}
    COMMAND ${QS_TEST_PYTHON} -B -m pytest -q -rs -p no:cacheprovider
            ${CMAKE_CURRENT_SOURCE_DIR}/test_${subject}.py
            --qs=$<TARGET_FILE:qs_program>
            --protoc=$<TARGET_FILE:protobuf::protoc>)
  set_tests_properties(program.${subject} PROPERTIES TIMEOUT 300 LABELS program)
endforeach()
# Without MinIO or npm. A failure elsewhere in the file still shows, since it changes the summary's start.
set_tests_properties(program.archive program.archive_cache program.aws program.resp_clients PROPERTIES
  SKIP_REGULAR_EXPRESSION "\n([0-9]+ passed, )?[0-9]+ skipped")
