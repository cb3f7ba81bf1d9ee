#!/usr/bin/env bash
# Checks today's qs against the last release, which it builds from git history once and then keeps.
# It needs the build that scripts/test.sh makes. Arguments, such as --seed=7, go to the campaign.
#
#  - The release's examples, snippets and command lines work with today's library and program.
#  - The two versions work together, as client and server and as root and follower.
#  - A fleet with an archive is upgraded node by node, under the fault campaign.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

commit=dbc1a00d1034ab83f33a69ab74b68448fad08b3b # 0.1.0
released=${XDG_CACHE_HOME:-$HOME/.cache}/qs/released-${commit:0:7}

build_release() {
  rm -rf "$released"
  mkdir -p "$released/source"
  git -C "$root" archive $commit | tar -x -C "$released/source"
  # These point the functions of common.sh at the release's files.
  local root=$released/source
  local -x CCACHE_BASEDIR=$root
  install_packages library program
  # Unoptimised, because compiling it takes longer than it will run.
  configure "$root/build" -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O0 -DNDEBUG" \
    -DQS_BUILD_TESTS=OFF -DQS_BUILD_EXAMPLES=OFF -DQS_BUILD_BENCHMARKS=OFF
  compile "$root/build" qs_program
  mv "$root/build/tools/qs/qs" "$released/qs"
  rm -rf "$root/build"
}

if ! git -C "$root" cat-file -e $commit; then
  echo "This clone lacks the released commit; run git fetch --unshallow" >&2
  exit 1
fi
# Running it also finds out whether the libraries that it was built with are still installed.
"$released/qs" --version &>/dev/null || build_release

prefix=$(mktemp -d)
trap 'rm -rf "$prefix"' EXIT
cmake --install "$build" --prefix "$prefix" >/dev/null

/usr/bin/python3 -B -m pytest -q -p no:cacheprovider "$root/tests/upgrade" --prefix="$prefix" \
  --released="$released/qs" --released-source="$released/source"

"$build/tests/campaign/qs_campaign" --gtest_filter='RollingUpgrade.*' \
  --released="$released/qs" --upgraded="$prefix/bin/qs" "$@"

echo "The upgrade works"
