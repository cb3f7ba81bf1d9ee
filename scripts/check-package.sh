#!/usr/bin/env bash
# Installs the build that scripts/test.sh made, moves the installation, and builds and tests a
# project outside the tree against it. Then checks that add_subdirectory configures.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake --install "$build" --prefix "$work/installed" >/dev/null
mv "$work/installed" "$work/moved"
cp -r "$root/examples/testing" "$work/consumer"
cmake -S "$work/consumer" -B "$work/build" -G Ninja --log-level=WARNING \
  -DCMAKE_PREFIX_PATH="$work/moved" >/dev/null
compile "$work/build"
ctest --test-dir "$work/build" --output-on-failure --no-tests=error
"$work/moved/bin/qs" --version

mkdir "$work/host"
cat >"$work/host/CMakeLists.txt" <<END
cmake_minimum_required(VERSION 3.25)
project(host CXX)
add_subdirectory("$root" qs)
add_executable(hello "$work/consumer/hello.cc")
target_link_libraries(hello PRIVATE qs::qs)
END
cmake -S "$work/host" -B "$work/host/build" -G Ninja --log-level=WARNING >/dev/null
compile "$work/host/build" "CMakeFiles/hello.dir$work/consumer/hello.cc.o"
echo "The package works"
