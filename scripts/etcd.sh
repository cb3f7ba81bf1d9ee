# shellcheck shell=bash
# Sourced after common.sh: provides the etcd server that the tests start on loopback.

# provide_etcd: exports TEST_ETCD, the path of an etcd binary. Debian's package is unpacked into the
# build directory, because installing it would start a system service.
provide_etcd() {
  local dir=${build:?}/etcd
  export TEST_ETCD=${TEST_ETCD:-$dir/usr/bin/etcd}
  [[ ! -x $TEST_ETCD ]] || return 0
  mkdir -p "$dir"
  (
    cd "$dir" || exit
    rm -f ./*.deb
    apt-get download -qq etcd-server ||
      { as_root apt-get update -qq && apt-get download -qq etcd-server; } || exit
    dpkg -x etcd-server_*.deb . && rm ./*.deb
  ) >&2
}
