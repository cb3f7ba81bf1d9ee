#!/usr/bin/env bash
# Builds with Clang, whose warnings check the lock annotations, and runs
#   - the white-box and attach tests, a short fault campaign and the fuzzers under ASan and UBSan;
#   - the tests of the lock-free tables under TSan.
# The fuzzers get the same inputs in every run. With --all they try new ones, each for 10 seconds or
# the time given, and the tests of the API, the archive and the program run under ASan and UBSan too.
#
# Usage: scripts/sanitize.sh [--all [SECONDS_PER_FUZZER]]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

all=${1:-}
fuzz_seconds=${2:-10}
if [[ $# -gt 2 || ! $all =~ ^(--all)?$ || ! $fuzz_seconds =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 [--all [SECONDS_PER_FUZZER]]" >&2
  exit 2
fi

asan=$root/build-asan
tsan=$root/build-tsan
export logs=$asan/logs

# sanitized DIR SANITIZERS MORE_FLAGS [CMAKE_OPTION...]
# Optimising would cost more time than these short runs could win back.
sanitized() {
  local flags="-O0 -gline-tables-only -DNDEBUG -DQS_ASSERTIONS -D_GLIBCXX_ASSERTIONS"
  configure "$1" -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="$flags -fsanitize=$2 -fno-sanitize-recover=all${3:+ $3}" \
    -DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld -DQS_WERROR=ON \
    -DQS_BUILD_EXAMPLES=OFF -DQS_BUILD_BENCHMARKS=OFF "${@:4}"
}

# part NAME COMMAND...: prints one line for run_part.
part() {
  printf '%q ' "$@"
  echo
}

# The sanitizers write their reports to files, so that a report from a server that a test has started
# fails the part even if the test passes.
run_part() {
  local log=$logs/$1.log report=$logs/$1.report
  export ASAN_OPTIONS="log_path='$report'" TSAN_OPTIONS="log_path='$report':halt_on_error=1"
  export UBSAN_OPTIONS="log_path='$report':print_stacktrace=1"
  shopt -s nullglob
  if "${@:2}" >"$log" 2>&1 && [[ -z $(echo "$report".*) ]]; then
    echo "passed in $SECONDS s: $1"
  else
    printf 'FAILED: %s\n%s\n' "$1" "$(tail -n 100 "$log" "$report".*)" >&2
    return 1
  fi
}
export -f run_part

# gtest_parts PROGRAM [FILTER]: one part for each core.
gtest_parts() {
  local shard
  for ((shard = 0; shard < $(nproc); ++shard)); do
    part "$(basename "$1")-$shard" env GTEST_TOTAL_SHARDS="$(nproc)" GTEST_SHARD_INDEX=$shard \
      "$1" --gtest_brief=1 --gtest_filter="${2:-*}"
  done
}

usual_parts() {
  local slow=(-E 'Sweep|PowerCuts') # These take minutes here.
  [[ -z $all ]] || slow=()
  part campaign ctest --test-dir "$asan/tests/campaign" -L campaign "${slow[@]}" -j "$(nproc)" \
    --no-tests=error --output-on-failure
  gtest_parts "$asan/tests/internal/qs_internal_tests"
  # ASan makes system calls of its own, which the test that is left out forbids.
  part attach "$asan/tests/attach/qs_attach_tests" --gtest_brief=1 --gtest_filter='-*NoSystemCall'
  part tables "$asan/tests/internal/qs_table_tests" --gtest_brief=1
  part tables-tsan "$tsan/tests/internal/qs_table_tests" --gtest_brief=1
}

longer_parts() {
  # UBSan opens a pipe to check an object's type, and calls the object invalid if it cannot. That
  # rules out the tests that leave a process no descriptor.
  gtest_parts "$asan/tests/api/qs_api_test" '-*ShortageOfDescriptors:Descriptors.RunningOut*'
  gtest_parts "$asan/tests/archive/archive_test" '-*WantOfDescriptors*'
  local file wanted="not shortage_of_descriptors and not during_a_shortage"
  # These two expect the libraries to need no sanitizer's runtime.
  wanted+=" and not against_an_installed_qs and not needs_only_libc"
  for file in "$root"/tests/program/test_*.py; do
    part "$(basename "$file" .py)" /usr/bin/python3 -B -m pytest -q -rs -p no:cacheprovider \
      "$file" --qs="$asan/tools/qs/qs" -k "$wanted"
  done
}

# A failing input is saved beside the logs. Leaks are looked for once, at the end, since a search
# after each input is slow.
fuzz_parts() {
  local fuzzers name kind corpus runs flags
  fuzzers=$("$asan/tests/fuzz/qs_fuzz" --list)
  while read -r name kind; do
    if [[ -n $all ]]; then
      corpus=$asan/corpus/$name # It stays, so each run goes on from the last.
      flags=(-max_total_time="$fuzz_seconds")
    else
      # Otherwise libFuzzer would learn from the addresses that the code compares, and reread the
      # corpus by the clock. A fuzzer whose inputs would vary all the same only gets its seeds.
      corpus=$logs/corpus/$name
      runs=5000
      [[ $name != import ]] || runs=400 # Each input goes through every reader.
      [[ $kind == repeatable ]] || runs=0
      flags=(-seed=1 -runs="$runs" -use_cmp=0 -use_memmem=0 -reload=0)
    fi
    part "fuzz-$name" "$asan/tests/fuzz/qs_fuzz" "--$name" "$corpus" "${flags[@]}" \
      -detect_leaks=0 -timeout=300 -artifact_prefix="$logs/fuzz-$name-"
  done <<<"$fuzzers"
}

install_packages library program tests program-tests sanitize
sanitized "$asan" address,undefined -DQS_TEST_POINTS -DQS_BUILD_PROGRAM=ON -DQS_BUILD_FUZZERS=ON
compile "$asan" qs_internal_tests qs_table_tests qs_attach_tests qs_campaign qs_fuzz
# RocksDB and gRPC are not built with TSan, which therefore reports races in correct uses of them.
sanitized "$tsan" thread "" -DQS_BUILD_PROGRAM=OFF
compile "$tsan" qs_table_tests
if [[ -n $all ]]; then
  find_test_servers
  compile "$asan" qs_api_test archive_test qs_program qs_python
fi

rm -rf "$logs"
mkdir -p "$logs"
{
  usual_parts
  if [[ -n $all ]]; then longer_parts; fi
  fuzz_parts
} >"$logs/parts"
# shellcheck disable=SC2016  # The inner shell expands it.
xargs -a "$logs/parts" -d '\n' -n 1 -P "$(nproc)" bash -c 'eval "run_part $0"'
echo "The sanitizers found nothing"
