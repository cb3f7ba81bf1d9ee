#!/usr/bin/env bash
# Builds and tests the library against conda-forge's RocksDB, gRPC and Abseil. Then checks that a
# directory of each role written under those opens whole under Debian's, and the reverse. It needs
# micromamba. Remove the prefix below to move on to newer versions.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

prefix=$cache/conda-forge
conda_build=$root/build-conda-forge

if ! command -v micromamba >/dev/null; then
  echo "$0 needs micromamba on the PATH" >&2
  exit 1
fi
install_packages library tests
if [[ ! -d $prefix/lib/cmake/pugixml ]]; then
  micromamba create -y -q -p "$prefix" -c conda-forge \
    c-ares fmt gmock gtest libabseil libcurl libgrpc libprotobuf openssl pugixml rocksdb xxhash zstd
fi
micromamba list -p "$prefix" | grep -Ew 'rocksdb|libgrpc|libabseil'

# Their Abseil lacks the symbols that a build without NDEBUG calls, and they need their own, newer
# libstdc++.
configure "$conda_build" -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS="-O0 -DNDEBUG" -DCMAKE_EXE_LINKER_FLAGS="-L$prefix/lib -Wl,-rpath,$prefix/lib" \
  -DQS_WERROR=ON -DQS_BUILD_PROGRAM=OFF -DQS_BUILD_BENCHMARKS=OFF
compile "$conda_build" qs_api_test qs_internal_tests qs_table_tests qs_interop examples/all
export GRPC_VERBOSITY=NONE # A test requires silence, which this gRPC leaves to the host.
for tests in examples tests/api tests/internal; do
  ctest --test-dir "$conda_build/$tests" --output-on-failure --no-tests=error -j "$(nproc)"
done

[[ -f $build/build.ninja ]] || configure "$build" -DQS_BUILD_PROGRAM=OFF -DQS_BUILD_BENCHMARKS=OFF
compile "$build" qs_interop
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# take_turns NAME BUILD...: each build checks what those before it wrote, and adds to it.
take_turns() {
  local dir turn=0
  for dir in "${@:2}"; do
    "$dir/tests/interop/qs_interop" "$work/$1" $((turn++))
  done
}
take_turns debian "$build" "$conda_build" "$build"
take_turns conda-forge "$conda_build" "$build" "$conda_build"
echo "Each role's directory opens under both sets of libraries"
