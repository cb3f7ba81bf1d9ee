#!/usr/bin/env bash
# Builds with Clang, whose warnings check the lock annotations, and runs
#   - the white-box and attach tests, a short fault campaign and the fuzzers under ASan and UBSan;
#   - the tests of the lock-free tables under TSan.
#
# Usage: scripts/sanitize.sh [SECONDS_PER_FUZZER]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

fuzz_seconds=${1:-5}
if [[ ! $fuzz_seconds =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 [SECONDS_PER_FUZZER]" >&2
  exit 2
fi

# sanitized DIR SANITIZERS. Optimising would cost more time than these short runs could win back.
sanitized() {
  local flags="-O0 -gline-tables-only -DNDEBUG -DQS_ASSERTIONS -D_GLIBCXX_ASSERTIONS"
  configure "$1" -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="$flags -fsanitize=$2 -fno-sanitize-recover=all" \
    -DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld -DQS_WERROR=ON \
    -DQS_BUILD_PROGRAM=OFF -DQS_BUILD_EXAMPLES=OFF -DQS_BUILD_BENCHMARKS=OFF "${@:3}"
}

install_packages library program tests sanitize
export UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1

asan=$root/build-asan
sanitized "$asan" address,undefined -DQS_BUILD_FUZZERS=ON
compile "$asan" qs_internal_tests qs_table_tests qs_attach_tests qs_campaign qs_fuzzers
"$asan/tests/internal/qs_internal_tests" --gtest_brief=1
"$asan/tests/internal/qs_table_tests" --gtest_brief=1
# ASan makes system calls of its own, which the test that is left out forbids.
"$asan/tests/attach/qs_attach_tests" --gtest_brief=1 --gtest_filter='-*NoSystemCall'
ctest --test-dir "$asan/tests/campaign" -L campaign -j "$(nproc)" --no-tests=error \
  --output-on-failure

# The corpora stay, so each run goes on from the last. A failing input is saved beside them.
fuzz=$asan/tests/fuzz
"$fuzz/qs_fuzz_seeds" "$fuzz/corpus"
for corpus in "$fuzz"/corpus/*; do
  name=$(basename "$corpus")
  if ! "$fuzz/qs_fuzz_$name" "$corpus" -max_total_time="$fuzz_seconds" -timeout=60 \
    -artifact_prefix="$fuzz/$name-" 2>"$fuzz/$name.log"; then
    tail -n 100 "$fuzz/$name.log" >&2
    exit 1
  fi
  echo "fuzz $name: $(tail -n 1 "$fuzz/$name.log")"
done

# RocksDB and gRPC are not built with TSan, which therefore reports races in correct uses of them.
tsan=$root/build-tsan
sanitized "$tsan" thread
compile "$tsan" qs_table_tests
"$tsan/tests/internal/qs_table_tests" --gtest_brief=1
