#!/usr/bin/env bash
# Installs what is missing, builds the benchmarks and runs one. docs/performance.md explains them.
#
#   scripts/bench.sh reads [--keys=COUNT] [--dir=DIR] [--benchmark_filter=REGEX]
#   scripts/bench.sh COMMAND [FILE]    a benchmark of the proxy; without arguments, lists them
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

program=bench_proxy
if [[ ${1:-} == reads ]]; then
  program=bench_reads
  shift
fi

install_packages library bench
# A build directory of its own needs none of the packages of the tests and the program.
build=${QS_BUILD_DIR:-$root/build-bench}
[[ -f $build/build.ninja ]] || configure "$build" -DQS_BUILD_TESTS=OFF -DQS_BUILD_PROGRAM=OFF
compile "$build" "$program"
exec "$build/bench/$program" "$@"
