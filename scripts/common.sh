# shellcheck shell=bash
# Sourced by the other scripts: installs packages and builds.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck disable=SC2034  # For the scripts that source this.
build=${QS_BUILD_DIR:-$root/build}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/qs
# Lets checkouts in different places share compiled objects.
export CCACHE_BASEDIR=$root

as_root() {
  if [[ $EUID -eq 0 ]]; then "$@"; else sudo "$@"; fi
}

# install_packages LIST...: installs what is missing from third_party/packages/LIST.txt.
install_packages() {
  local list package missing=()
  for list in "$@"; do
    while read -r package; do
      [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
        missing+=("$package")
    done < <(grep -Ev '^(#|$)' "$root/third_party/packages/$list.txt")
  done
  [[ ${#missing[@]} -gt 0 ]] || return 0
  echo "Installing ${missing[*]}" >&2
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# configure DIR [CMAKE_OPTION...]
configure() {
  local dir=$1
  shift
  cmake -S "$root" -B "$dir" -G Ninja --log-level=WARNING \
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache "$@" >&2
}

# compile DIR [TARGET...]
compile() {
  local dir=$1
  shift
  ninja -C "$dir" -j "$(nproc)" "$@" >&2
}

# conda_program PACKAGE PROGRAM: prints the path of a program that Debian lacks, installing it from
# conda-forge if need be. Prints nothing where that cannot be done.
conda_program() {
  local prefix=$cache/$2
  if [[ ! -x $prefix/bin/$2 ]] && command -v micromamba >/dev/null; then
    micromamba create -y -q -p "$prefix" -c conda-forge "$1" >&2 || true
  fi
  if [[ -x $prefix/bin/$2 ]]; then echo "$prefix/bin/$2"; fi
}

# unpacked_program PACKAGE PROGRAM [FOLDER]: prints the path of a program from a Debian package that
# is only unpacked, because installing it would start a system service.
unpacked_program() {
  local dir=$cache/$1
  local program=$dir/${3:-usr/bin}/$2
  if [[ ! -x $program ]]; then
    mkdir -p "$dir"
    (
      cd "$dir" && rm -f ./*.deb &&
        { apt-get download -qq "$1" || { as_root apt-get update -qq && apt-get download -qq "$1"; }; } &&
        dpkg -x ./*.deb . && rm ./*.deb
    ) >&2 || return
  fi
  echo "$program"
}

# node_modules PACKAGE...: prints a folder for NODE_PATH that has these packages, installing their
# current versions with npm if need be. Prints nothing where that cannot be done.
node_modules() {
  local prefix=$cache/node package
  for package in "$@"; do
    [[ -d $prefix/node_modules/$package ]] && continue
    command -v npm >/dev/null || return 0
    mkdir -p "$prefix"
    npm install --prefix "$prefix" --silent --no-audit --no-fund --ignore-scripts "$package" >&2 ||
      return 0
  done
  echo "$prefix/node_modules"
}

# Installs the other programs that tests start, and tells the tests where they are.
# Without Consul, MinIO or npm, the tests that need them report a skip, or fail under CI.
find_test_servers() {
  QS_TEST_CONSUL=${QS_TEST_CONSUL:-$(conda_program consul consul)}
  QS_TEST_MINIO=${QS_TEST_MINIO:-$(conda_program minio-server minio)}
  QS_TEST_NODE_MODULES=${QS_TEST_NODE_MODULES:-$(node_modules redis ioredis)}
  export QS_TEST_CONSUL QS_TEST_MINIO QS_TEST_NODE_MODULES MINIO_UPDATE=off
  QS_TEST_ETCD=${QS_TEST_ETCD:-$(unpacked_program etcd-server etcd)}
  PATH=$PATH:$(dirname "$(unpacked_program prometheus promtool)")
  export QS_TEST_ETCD
}
