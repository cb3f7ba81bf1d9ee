#!/usr/bin/env bash
# Packs the build that scripts/test.sh made, and uses qs outside the tree in three ways: from the
# .deb, from the tarball and through FetchContent. In each, a root writes, a replica follows and a
# proxy reads. A host of qs::core is also built as if libcurl and pugixml were not installed.
# Programs in C and Python attach to the proxy, using the installed library or what pip builds.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
install_packages package

work=$(realpath "$(mktemp -d)")
servers=()
stop_servers() {
  if [[ ${#servers[@]} -gt 0 ]]; then kill "${servers[@]}" 2>/dev/null || true; fi
  wait
  servers=()
}
trap 'stop_servers; rm -rf "$work"' EXIT

# check_project DIR [CMAKE_OPTION...]: builds the project in DIR and runs its tests.
check_project() {
  cmake -S "$1" -B "$1/build" -G Ninja --log-level=WARNING "${@:2}" >/dev/null
  compile "$1/build"
  ctest --test-dir "$1/build" --output-on-failure --no-tests=error
}

# check_program QS DIR: runs the three roles as processes, and leaves them running.
check_program() {
  local qs=$1 role upstream=()
  "$qs" init --dir "$2/root"
  for role in root replica proxy; do
    "$qs" serve --role $role --dir "$2/$role" --listen "unix:$2/$role.sock" "${upstream[@]}" \
      --attach-listen "unix:$2/$role.attach" --shutdown-drain 0s --log-level error &
    servers+=($!)
    upstream=(--upstream "unix:$2/$role.sock")
    # A client does not wait for a server that has yet to listen.
    local deadline=$((SECONDS + 60))
    until "$qs" status --server "unix:$2/$role.sock" &>"$2/status"; do
      ((SECONDS < deadline)) || { cat "$2/status" >&2 && exit 1; }
      sleep 0.1
    done
  done
  local index value
  index=$("$qs" put --server "unix:$2/root.sock" greeting hello)
  value=$("$qs" get --server "unix:$2/proxy.sock" greeting --wait-for "$index" --timeout 60s)
  [[ $value == hello ]] || { echo "the proxy read '$value'" >&2 && exit 1; }
}

# check_c DIR PREFIX ADDRESS: a C program builds with CMake and with pkg-config, and reads.
check_c() {
  mkdir "$1"
  cat >"$1/CMakeLists.txt" <<END
cmake_minimum_required(VERSION 3.25)
project(workers C)
find_package(qs REQUIRED COMPONENTS attach)
add_executable(prefork "$root/examples/prefork.c")
target_link_libraries(prefork PRIVATE qs::attach)
enable_testing()
add_test(NAME prefork COMMAND prefork "$3" greeting)
set_tests_properties(prefork PROPERTIES PASS_REGULAR_EXPRESSION "greeting is present")
END
  check_project "$1" -Dqs_ROOT="$2"

  local directory flags
  directory=$(dirname "$(find "$2" -name qs-attach.pc)")
  read -ra flags < <(PKG_CONFIG_LIBDIR=$directory pkg-config --cflags --libs qs-attach)
  cc -std=c99 -pedantic -Werror "$root/examples/prefork.c" "${flags[@]}" -o "$1/prefork"
  LD_LIBRARY_PATH=$directory/.. "$1/prefork" "$3" greeting >"$1/output"
  grep -q "greeting is present" "$1/output"
}

# check_python DIR SOURCE ADDRESS: pip installs the package from SOURCE, and it reads.
check_python() {
  # The system's setuptools builds it, so that nothing is downloaded.
  /usr/bin/python3 -m venv --system-site-packages "$1"
  "$1/bin/pip" install -q --no-build-isolation --no-index --no-cache-dir "$2"
  "$1/bin/python" -I - "$3" <<'END'
import importlib.resources, sys, qs_attach
assert qs_attach.Reader(sys.argv[1])["greeting"] == b"hello"
files = {file.name for file in importlib.resources.files(qs_attach).iterdir()}
assert {"_reader.abi3.so", "_reader.pyi", "py.typed"} <= files, files
END
}

# check_core DIR PREFIX: a host of qs::core and qs::testing neither looks for nor loads the rest.
check_core() {
  mkdir "$1"
  cat >"$1/CMakeLists.txt" <<END
cmake_minimum_required(VERSION 3.25)
project(host CXX)
find_package(qs REQUIRED)
find_package(GTest CONFIG REQUIRED)
add_executable(core_only "$root/tests/host/core_only.cc")
target_link_libraries(core_only PRIVATE qs::core qs::testing GTest::gmock_main)
enable_testing()
add_test(NAME core_only COMMAND core_only)
END
  check_project "$1" -Dqs_ROOT="$2" -DCMAKE_DISABLE_FIND_PACKAGE_CURL=ON \
    -DCMAKE_DISABLE_FIND_PACKAGE_pugixml=ON
}

# check_installed NAME PREFIX
check_installed() {
  cp -r "$root/examples/testing" "$work/$1-host"
  check_project "$work/$1-host" -Dqs_ROOT="$2"
  check_program "$2/bin/qs" "$work/$1-host"
  check_c "$work/$1-c" "$2" "unix:$work/$1-host/proxy.attach"
}

cpack --config "$build/CPackConfig.cmake" -B "$work" >/dev/null

echo "From the .deb"
deb=("$work"/qs_*.deb)
# Fails for a dependency that is misspelt, or that the build did not have.
dpkg-checkbuilddeps -I -d "$(dpkg-deb -f "${deb[0]}" Depends)" /dev/null
dpkg -x "${deb[0]}" "$work/deb"
check_installed deb "$work/deb/usr"
stop_servers

echo "From the tarball"
mkdir "$work/tarball"
tar -xzf "$work"/qs-*.tar.gz -C "$work/tarball" --strip-components=1
check_installed tarball "$work/tarball"
check_core "$work/core-host" "$work/tarball"

# A repository of the tracked files as they are now, committed or not.
snapshot=(git -C "$root" --git-dir="$work/qs.git" --work-tree="$root")
git init -q --bare -b main "$work/qs.git"
git -C "$root" ls-files -z | "${snapshot[@]}" update-index --add --remove -z --stdin
"${snapshot[@]}" -c user.name=qs -c user.email=qs@localhost \
  commit -q --no-verify --no-gpg-sign -m "The working tree"

echo "With pip"
proxy=unix:$work/tarball-host/proxy.attach
check_python "$work/from-git" "git+file://$work/qs.git" "$proxy"
git clone -q "$work/qs.git" "$work/checkout"
check_python "$work/from-checkout" "$work/checkout" "$proxy"
litter=$(git -C "$work/checkout" status --porcelain --ignored)
[[ -z $litter ]] || { echo "pip left files in the checkout: $litter" >&2 && exit 1; }
stop_servers

echo "Through FetchContent"
# The clone is laid out and compiled as the checkout was, so ccache has every object of the library.
mkdir "$work/host"
cp -r "$root/examples/testing" "$work/host"
cat >"$work/host/CMakeLists.txt" <<END
cmake_minimum_required(VERSION 3.25)
project(host CXX)
include(FetchContent)
FetchContent_Declare(qs GIT_REPOSITORY "file://$work/qs.git" GIT_TAG main
                     SOURCE_DIR "$work/qs" BINARY_DIR "$work/qs/build"
                     PATCH_COMMAND mkdir build)
set(CMAKE_CXX_COMPILER_LAUNCHER env -C "$work/qs/build" "CCACHE_BASEDIR=$work/qs" ccache)
FetchContent_MakeAvailable(qs)
unset(CMAKE_CXX_COMPILER_LAUNCHER)
enable_testing()
add_subdirectory(testing)
END
mapfile -t same_flags < <(sed -En 's/^(CMAKE_BUILD_TYPE|QS_WERROR):/-D&/p' "$build/CMakeCache.txt")
check_project "$work/host" "${same_flags[@]}"

echo "The packages work"
