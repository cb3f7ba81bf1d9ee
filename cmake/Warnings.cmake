# Turns on the project's warnings for one of its own targets.
function(qs_enable_warnings target)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra
    $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety>
    # GCC 12 raises these two in correct uses of std::string and std::optional.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-maybe-uninitialized>
    $<$<BOOL:${QS_WERROR}>:-Werror>)
endfunction()
