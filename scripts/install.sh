#!/usr/bin/env bash
# Builds the qs program and the libraries, without tests or benchmarks, and installs them with their
# headers. Installs the Debian packages that are missing first.
#
# Usage: install.sh [PREFIX]
#   PREFIX  is /usr/local by default. If you may not write there, the last step uses sudo.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

if [[ $# -gt 1 || ${1:-} == -* ]]; then
  echo "usage: install.sh [PREFIX]" >&2
  exit 2
fi
prefix=$(realpath -m "${1:-/usr/local}")

install_packages library program
build=${QS_BUILD_DIR:-$root/build-install}
[[ -f $build/build.ninja ]] ||
  configure "$build" -DQS_WERROR="${QS_WERROR:-OFF}" -DQS_BUILD_TESTS=OFF \
    -DQS_BUILD_EXAMPLES=OFF -DQS_BUILD_BENCHMARKS=OFF
compile "$build"

install=(cmake --install "$build" --prefix "$prefix" --strip)
if mkdir -p "$prefix" 2>/dev/null && [[ -w $prefix ]]; then
  "${install[@]}" >/dev/null
else
  as_root "${install[@]}" >/dev/null
fi

if [[ $prefix == /usr/local || $prefix == /usr ]]; then
  # The loader finds libqs-attach.so only through its cache.
  as_root ldconfig
  echo "Installed qs in $prefix"
else
  libraries=$prefix/$(sed -n 's/^CMAKE_INSTALL_LIBDIR:PATH=//p' "$build/CMakeCache.txt")
  cat <<END
Installed qs in $prefix. To use it from there:
  export PATH="$prefix/bin:\$PATH"
  export CMAKE_PREFIX_PATH="$prefix" PKG_CONFIG_PATH="$libraries/pkgconfig"
  export LD_LIBRARY_PATH="$libraries"   # Only for a program that links libqs-attach.so.
END
fi
