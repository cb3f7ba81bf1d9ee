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

# The tests that need one of these servers report a skip without it, and fail under CI.
QS_TEST_CONSUL=$(conda_program consul consul)
export QS_TEST_CONSUL

configure "$build" -DQS_WERROR="${QS_WERROR:-OFF}" -DQS_BUILD_TESTS=ON -DQS_BUILD_EXAMPLES=ON \
  -DQS_BUILD_BENCHMARKS=ON -DQS_BUILD_PROGRAM=ON
compile "$build"
# Tests mostly wait, so two fit on a core.
ctest --test-dir "$build" --output-on-failure --no-tests=error -j "$((2 * $(nproc)))" "$@"
