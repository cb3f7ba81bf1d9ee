#!/usr/bin/env bash
# Runs the root, replica and proxy of examples/ as three processes on loopback, with the Public
# Suffix List as their data, and C workers that read the proxy's memory. Installs what is missing
# and builds first.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install_packages library demo
# A build directory of its own needs none of the packages of the tests, benchmarks and program.
build=${QS_BUILD_DIR:-$root/build-demo}
[[ -f $build/build.ninja ]] ||
  configure "$build" -DQS_BUILD_TESTS=OFF -DQS_BUILD_BENCHMARKS=OFF -DQS_BUILD_PROGRAM=OFF
compile "$build" example_root example_replica example_proxy example_prefork

work=$(mktemp -d)
declare -A pid input output

stop() {
  kill "${pid[$1]}" 2>/dev/null || true
  wait "${pid[$1]}" 2>/dev/null || true
  unset "pid[$1]"
}

clean_up() {
  local role
  for role in "${!pid[@]}"; do stop "$role"; done
  rm -rf "$work"
}
trap clean_up EXIT

fail() {
  echo "The demo failed: $*" >&2
  exit 1
}

tell() { echo "$2" >&"${input[$1]}"; }

# hear ROLE: reads its next line into $reply.
hear() { IFS= read -r -t 60 -u "${output[$1]}" reply || fail "the $1 did not answer"; }

# start ROLE ARGUMENT...: runs the example, and returns once it is ready.
start() {
  local role=$1 fd
  shift
  mkfifo "$work/$role.in" "$work/$role.out"
  "$build/examples/example_$role" "$work/$role" "$@" <"$work/$role.in" >"$work/$role.out" &
  pid[$role]=$!
  exec {fd}>"$work/$role.in"
  input[$role]=$fd
  exec {fd}<"$work/$role.out"
  output[$role]=$fd
  hear "$role"
  printf '  %-8s %s\n' "$role" "$reply"
}

# domain HOST EXPECTED
domain() {
  local answer detail
  tell proxy "domain $1"
  hear proxy
  IFS=$'\t' read -r answer detail <<<"$reply"
  printf '  %-26s %-22s %s\n' "$1" "$answer" "$detail"
  [[ $answer == "$2" ]] || fail "expected $2 for $1"
}

# latency LABEL KEY
latency() {
  tell proxy "time $2"
  hear proxy
  [[ $reply == *' ns' ]] || fail "$reply"
  printf '  %-8s %s\n' "$1" "$reply"
}

echo "Three processes on loopback, with a generated token:"
(umask 077 && od -An -N24 -tx1 -w24 /dev/urandom | tr -d ' ' >"$work/token")
start root 127.0.0.1:0 "$work/token" /usr/share/publicsuffix/public_suffix_list.dat
start replica 127.0.0.1:0 "$work/token" "${reply%% *}"
start proxy "$work/token" "${reply%% *}" "unix:$work/attach.sock"
index=${reply##* }

printf '\nDisk, every file counted. The proxy has all the keys, and no value yet:\n'
for role in replica proxy; do
  printf '  %-8s %s KiB\n' "$role" "$(du -sk "$work/$role" | cut -f1)"
done

printf '\nRegistrable domains through the proxy. It fetches a rule once, then has it:\n'
domain www.example.co.uk example.co.uk
domain news.bbc.co.uk bbc.co.uk
domain docs.alice.github.io alice.github.io
domain www.city.kobe.jp city.kobe.jp
domain shop.tenant.example.com example.com

printf '\nThe root adds the rule example.com:\n'
tell proxy "wait $((index + 1))"
tell root example.com
hear root
begun_us=${reply##* }
hear proxy
[[ $reply == readable* ]] || fail "$reply"
echo "  readable on the proxy after $((${reply##* } - begun_us)) us, three disk syncs included"
domain shop.tenant.example.com tenant.example.com

printf '\nThe replica stops. Absent and cached keys still answer; the rest fail, and say so:\n'
stop replica
domain printer.office.invalid office.invalid
domain www.example.co.uk example.co.uk
domain www.example.com.au error

printf '\nA Get on the proxy, as the mean of a million of one key:\n'
latency absent no-such-rule
latency cached co.uk

printf "\nA C master attaches to the proxy and forks. Its workers read the proxy's memory:\n"
"$build/examples/example_prefork" "unix:$work/attach.sock" no-such-rule co.uk >"$work/workers" ||
  fail "a worker could not read"
sort "$work/workers" | sed 's/^/  /'
[[ $(grep -Ec 'no-such-rule is absent|co.uk is present' "$work/workers") == 8 ]] ||
  fail "expected each of four workers to find only co.uk"
