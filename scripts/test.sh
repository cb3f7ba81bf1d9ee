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

# Without Consul, MinIO or npm, the tests that need them report a skip, or fail under CI.
QS_TEST_CONSUL=${QS_TEST_CONSUL:-$(conda_program consul consul)}
QS_TEST_MINIO=${QS_TEST_MINIO:-$(conda_program minio-server minio)}
QS_TEST_NODE_MODULES=${QS_TEST_NODE_MODULES:-$(node_modules redis ioredis)}
export QS_TEST_CONSUL QS_TEST_MINIO QS_TEST_NODE_MODULES MINIO_UPDATE=off
QS_TEST_ETCD=${QS_TEST_ETCD:-$(unpacked_program etcd-server etcd)}
PATH=$PATH:$(dirname "$(unpacked_program prometheus promtool)")
export QS_TEST_ETCD

configure "$build" -DQS_WERROR="${QS_WERROR:-OFF}" -DQS_BUILD_TESTS=ON -DQS_BUILD_EXAMPLES=ON \
  -DQS_BUILD_BENCHMARKS=ON -DQS_BUILD_PROGRAM=ON
compile "$build"
ctest --test-dir "$build" --output-on-failure --no-tests=error -j "$(nproc)" "$@"
