#!/usr/bin/env bash
# Shows that the tests of the design's rules can fail. Makes each change of scripts/broken-rules.txt
# in a scratch copy, runs that rule's tests and prints those that catch it. Fails if none does, or
# if a change no longer applies.
#
# Usage: scripts/break-rules.sh [--check | RULE...]
#   --check  only checks that every change applies, which takes no build
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

die() {
  echo "break-rules: $*" >&2
  exit 1
}

# Break B has rules[B] and titles[B]. Edit E belongs to break owners[E], and turns olds[E] into
# news[E] in files[E].
rules=() titles=() owners=() files=() olds=() news=()
while IFS= read -r line; do
  if [[ $line =~ ^rule\ ([0-9]+):\ (.+) ]]; then
    rules+=("${BASH_REMATCH[1]}") titles+=("${BASH_REMATCH[2]}")
  elif [[ $line =~ ^in\ (lib/.+\.cc)$ ]]; then
    owners+=($((${#rules[@]} - 1))) files+=("${BASH_REMATCH[1]}") olds+=("") news+=("")
  elif [[ $line == '- '* ]]; then
    olds[-1]+=${olds[-1]:+$'\n'}${line:2}
  elif [[ $line == '+ '* ]]; then
    news[-1]+=${news[-1]:+$'\n'}${line:2}
  elif [[ -n $line && $line != '#'* ]]; then
    die "cannot read this line of broken-rules.txt: $line"
  fi
done <"$root/scripts/broken-rules.txt"

# Sets `broken` to the text of each file that break $1 changes.
declare -A broken
apply() {
  local edit file text old
  broken=()
  for edit in "${!files[@]}"; do
    [[ ${owners[edit]} -eq $1 ]] || continue
    file=${files[edit]} old=${olds[edit]}
    text=${broken[$file]:-$(<"$tree/$file")}
    [[ $text == *"$old"* && $text != *"$old"*"$old"* ]] ||
      die "rule ${rules[$1]}, \"${titles[$1]}\": $file must have exactly one of: $old"
    broken[$file]=${text/"$old"/"${news[edit]}"}
  done
}

tree=$root
for number in "${!rules[@]}"; do apply "$number"; done
if [[ $* == --check ]]; then
  echo "All ${#rules[@]} changes apply."
  exit
fi
for rule in "$@"; do
  [[ " ${rules[*]} " == *" $rule "* ]] || die "there is no rule $rule"
done

install_packages library tests
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
cp -r "$root"/{CMakeLists.txt,cmake,include,lib,proto,tests,third_party} "$tree"
export CCACHE_BASEDIR=$tree

# The broken files become sources of the test program, where the linker prefers them to the
# library's own. So they compile unoptimised, and nothing has to be mended or rebuilt. A file of
# the attach library, which is small and shared, is instead changed where it is.
slots=("$tree"/tests/internal/broken{0,1}.cc)
touch "${slots[@]}"
for suite in internal attach; do
  echo "target_sources(qs_${suite}_tests PRIVATE ${slots[*]})" >>"$tree/tests/$suite/CMakeLists.txt"
done
root=$tree configure "$tree/build" -DQS_WERROR=ON -DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=gold \
  -DQS_BUILD_PROGRAM=OFF -DQS_BUILD_EXAMPLES=OFF -DQS_BUILD_BENCHMARKS=OFF

quietly() {
  "$@" >"$tree/log" 2>&1 || die "$* failed:"$'\n'"$(tail -n 50 "$tree/log")"
}
for suite in internal attach; do
  quietly compile "$tree/build" "qs_${suite}_tests"
  quietly "$tree/build/tests/$suite/qs_${suite}_tests" --gtest_filter='Rule*'
done

missed=0
echo "| rule | broken so that | caught by |"
echo "|---|---|---|"
for number in "${!rules[@]}"; do
  rule=${rules[number]}
  [[ $# -eq 0 || " $* " == *" $rule "* ]] || continue
  apply "$number"
  texts=() in_place=()
  for file in "${!broken[@]}"; do
    if [[ $file == lib/attach/* ]]; then
      in_place+=("$file")
      echo "${broken[$file]}" >"$tree/$file"
    else
      texts+=("${broken[$file]}")
    fi
  done
  [[ ${#texts[@]} -le ${#slots[@]} ]] || die "\"${titles[number]}\" changes too many files"
  for slot in "${!slots[@]}"; do echo "${texts[slot]:-}" >"${slots[slot]}"; done
  suite=internal
  if grep -rqF "(Rule$rule," "$tree/tests/attach"; then suite=attach; fi
  tests=$tree/build/tests/$suite/qs_${suite}_tests
  quietly compile "$tree/build" "qs_${suite}_tests"
  for file in "${in_place[@]}"; do cp "$root/$file" "$tree/$file"; done

  # Only a failed expectation counts; a crash or a hang would not show that the test sees the fault.
  timeout 300 "$tests" --gtest_color=no --gtest_filter="Rule$rule.*:Rule${rule}After*" \
    >"$tree/log" 2>&1 || true
  caught=$(sed -n 's/^\[  FAILED  \] [^.]*\.\([A-Za-z]*\) (.*/\1/p' "$tree/log" | paste -sd ' ')
  [[ -n $caught ]] || missed=$((missed + 1))
  echo "| $rule | ${titles[number]} | ${caught:-NOTHING} |"
done
[[ $missed -eq 0 ]] || die "$missed changes were not caught"
