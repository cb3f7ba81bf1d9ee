#!/usr/bin/env bash
# Installs what is missing, builds the benchmarks and runs one. docs/performance.md explains them.
#
#   scripts/bench.sh COMMAND [ARGUMENT...]    without arguments, lists the commands
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install_packages library program bench
# A build directory of its own needs none of the packages of the tests.
build=${QS_BUILD_DIR:-$root/build-bench}
[[ -f $build/build.ninja ]] || configure "$build" -DQS_BUILD_TESTS=OFF
compile "$build" qs_bench qs_program

# Debian's redis-server is only this link and a system service.
ln -sf /usr/bin/redis-check-rdb "$build/bench/redis-server"
etcd=$(unpacked_program etcd-server etcd)
nginx=$(unpacked_program nginx nginx usr/sbin)
PATH=$build/tools/qs:$build/bench:$(dirname "$etcd"):$(dirname "$nginx"):$PATH
if [[ ${1:-} == attach ]]; then
  # Debian's Python has the peers' packages. Ours is installed beside the build.
  ln -sf /usr/bin/python3 "$build/bench/python3"
  /usr/bin/python3 -m pip install --quiet --no-index --no-build-isolation --upgrade \
    --target "$build/bench/python" "$root"
  export PYTHONPATH=$build/bench/python
fi
exec "$build/bench/qs_bench" "$@"
