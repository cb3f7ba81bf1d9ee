# Turns on the project's warnings for one of its own targets.
function(qs_enable_warnings target)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra
    $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety>
    # GCC 12 reports overlapping copies in correct std::string code (GCC bug 105651).
    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>
    $<$<BOOL:${QS_WERROR}>:-Werror>)
endfunction()
