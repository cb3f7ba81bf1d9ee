#!/usr/bin/env bash
# Uses qs outside the checkout in three ways: from the .deb and from the tarball, both packed from
# the build that scripts/test.sh made, and from a git URL. With each, a root writes, a replica
# follows and a proxy reads, for programs in C++, C and Python. A host of qs::core is also built as
# if libcurl and pugixml were not installed.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
install_packages package program-tests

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
  mkdir -p "$2"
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

# prefork_target ADDRESS: prints the CMake for a C program, and a test that it reads that node.
prefork_target() {
  cat <<END
add_executable(prefork "$root/examples/prefork.c")
target_link_libraries(prefork PRIVATE qs::attach)
add_test(NAME prefork COMMAND prefork "$1" greeting)
set_tests_properties(prefork PROPERTIES PASS_REGULAR_EXPRESSION "greeting is present")
END
}

# check_c DIR PREFIX ADDRESS: a C program builds with CMake and with pkg-config, and reads.
check_c() {
  mkdir "$1"
  cat >"$1/CMakeLists.txt" <<END
cmake_minimum_required(VERSION 3.25)
project(workers C)
find_package(qs REQUIRED COMPONENTS attach)
enable_testing()
$(prefork_target "$3")
END
  check_project "$1" -Dqs_ROOT="$2"

  local directory flags
  directory=$(dirname "$(find "$2" -name qs-attach.pc)")
  read -ra flags < <(PKG_CONFIG_LIBDIR=$directory pkg-config --cflags --libs qs-attach)
  cc -std=c99 -pedantic -Werror "$root/examples/prefork.c" "${flags[@]}" -o "$1/prefork"
  LD_LIBRARY_PATH=$directory/.. "$1/prefork" "$3" greeting >"$1/output"
  grep -q "greeting is present" "$1/output"
}

# install_python DIR SOURCE: pip installs the package from SOURCE into a new environment.
install_python() {
  # The system's setuptools builds it, so that nothing is downloaded.
  /usr/bin/python3 -m venv --system-site-packages "$1"
  "$1/bin/pip" install -q --no-build-isolation --no-index --no-cache-dir "$2"
}

# check_python ENVIRONMENT PREFIX DIR: Python writes to the root in DIR, with a client made from the
# installed .proto files, and reads the proxy's memory.
check_python() {
  protoc -I "$2/share/qs/proto" --python_out="$3" "$2"/share/qs/proto/qs/v1/*.proto
  "$1/bin/python" -I - "$3" <<'END'
import importlib.resources, sys, grpc, qs_attach
nodes = sys.argv[1]
sys.path.append(nodes)
from qs.v1 import data_pb2

with grpc.insecure_channel(f"unix:{nodes}/root.sock", [("grpc.enable_http_proxy", 0)]) as root:
    batch = data_pb2.WriteRequest(operations=[{"key": b"language", "value": b"python"}])
    reply = root.unary_unary("/qs.v1.Data/Commit")(batch.SerializeToString(), timeout=60)
reader = qs_attach.Reader(f"unix:{nodes}/proxy.attach", timeout=60)
reader.wait_for(data_pb2.IndexReply.FromString(reply).index, timeout=60)
assert reader.get_many(["greeting", "language", "missing"]) == [b"hello", b"python", None]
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

# check_installed NAME PREFIX ENVIRONMENT: runs each language, and leaves the servers running.
check_installed() {
  local host=$work/$1-host
  cp -r "$root/examples/testing" "$host"
  check_project "$host" -Dqs_ROOT="$2"
  check_program "$2/bin/qs" "$host"
  check_c "$work/$1-c" "$2" "unix:$host/proxy.attach"
  check_python "$3" "$2" "$host"
}

# A repository of the tracked files as they are now, committed or not.
url=file://$work/qs.git
snapshot=(git -C "$root" --git-dir="$work/qs.git" --work-tree="$root")
git init -q --bare -b main "$work/qs.git"
git -C "$root" ls-files -z | "${snapshot[@]}" update-index --add --remove -z --stdin
"${snapshot[@]}" -c user.name=qs -c user.email=qs@localhost \
  commit -q --no-verify --no-gpg-sign -m "The working tree"
git clone -q "$url" "$work/checkout"

echo "With pip, from the git URL and from a checkout"
install_python "$work/from-git" "git+$url"
install_python "$work/from-checkout" "$work/checkout"
litter=$(git -C "$work/checkout" status --porcelain --ignored)
[[ -z $litter ]] || { echo "pip left files in the checkout: $litter" >&2 && exit 1; }

cpack --config "$build/CPackConfig.cmake" -B "$work" >/dev/null

echo "From the .deb"
deb=("$work"/qs_*.deb)
# Fails for a dependency that is misspelt, or that the build did not have.
dpkg-checkbuilddeps -I -d "$(dpkg-deb -f "${deb[0]}" Depends)" /dev/null
dpkg -x "${deb[0]}" "$work/deb"
check_installed deb "$work/deb/usr" "$work/from-checkout"
stop_servers

echo "From the tarball"
mkdir "$work/tarball"
tar -xzf "$work"/qs-*.tar.gz -C "$work/tarball" --strip-components=1
check_installed tarball "$work/tarball" "$work/from-checkout"
stop_servers
check_core "$work/core-host" "$work/tarball"

# Both clones are laid out and compiled as the checkout was, so ccache has every object of qs.
mapfile -t same_settings < <(sed -En 's/^(CMAKE_BUILD_TYPE|QS_WERROR):[A-Z]+=/\1=/p' \
  "$build/CMakeCache.txt")

echo "From the git URL, with scripts/install.sh"
env -u QS_BUILD_DIR "${same_settings[@]}" "$work/checkout/scripts/install.sh" "$work/installed"
rm -rf "$work/checkout" # What was installed must not need it.
check_program "$work/installed/bin/qs" "$work/git-nodes"
proxy=unix:$work/git-nodes/proxy.attach
check_c "$work/git-c" "$work/installed" "$proxy"
check_python "$work/from-git" "$work/installed" "$work/git-nodes"

echo "From the git URL, through FetchContent"
mkdir "$work/host"
cp -r "$root/examples/testing" "$work/host"
cat >"$work/host/CMakeLists.txt" <<END
cmake_minimum_required(VERSION 3.25)
project(host C CXX)
include(FetchContent)
FetchContent_Declare(qs GIT_REPOSITORY "$url" GIT_TAG main
                     SOURCE_DIR "$work/qs" BINARY_DIR "$work/qs/build"
                     PATCH_COMMAND mkdir build)
set(CMAKE_CXX_COMPILER_LAUNCHER env -C "$work/qs/build" "CCACHE_BASEDIR=$work/qs" ccache)
FetchContent_MakeAvailable(qs)
unset(CMAKE_CXX_COMPILER_LAUNCHER)
enable_testing()
add_subdirectory(testing)
$(prefork_target "$proxy")
END
check_project "$work/host" "${same_settings[@]/#/-D}"

echo "The packages work"
