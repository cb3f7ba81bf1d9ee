#!/usr/bin/env bash
# Installs what is missing, builds everything and runs the tests. Arguments go to ctest.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

lists=()
for list in "$root"/third_party/packages/*.txt; do
  name=$(basename "$list" .txt)
  [[ $name == lint || $name == sanitize ]] || lists+=("$name")
done
install_packages "${lists[@]}"
find_test_servers

configure "$build" -DQS_WERROR="${QS_WERROR:-OFF}" -DQS_BUILD_TESTS=ON -DQS_BUILD_EXAMPLES=ON \
  -DQS_BUILD_BENCHMARKS=ON -DQS_BUILD_PROGRAM=ON
compile "$build"
ctest --test-dir "$build" --output-on-failure --no-tests=error -j "$(nproc)" "$@"
