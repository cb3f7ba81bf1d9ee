#!/usr/bin/env bash
# The long fault campaign, in an optimised build that has the library's test points. It runs several
# seeds at a time and prints the sums of what they counted. It fails if a seed does, or if no seed
# reached one of the rare paths. Each seed's output is kept in build-campaign/seeds.
#
# Usage: scripts/campaign.sh [FIRST_SEED LAST_SEED [QS_CAMPAIGN_FLAG...]]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

first=${1:-1} last=${2:-60}
build=$root/build-campaign
install_packages library program tests
configure "$build" -DCMAKE_CXX_FLAGS=-DQS_TEST_POINTS -DQS_WERROR=ON -DQS_BUILD_EXAMPLES=OFF \
  -DQS_BUILD_BENCHMARKS=OFF
compile "$build" qs_campaign
rm -rf "$build/seeds"
mkdir "$build/seeds"

run_seed() {
  local output=$build/seeds/$1
  if "$build/tests/campaign/qs_campaign" --gtest_filter=Campaigns.InProcess --trace \
    --faults=600 --seed="$1" "${@:2}" &>"$output" &&
    grep -q $'^total\treads checked\t' "$output"; then
    echo "seed $1 passed" >&2
  else
    echo "seed $1 FAILED; see $output" | tee -a "$build/seeds/failures" >&2
  fi
}

# More would be slower, since the workload of each runs on while its nodes wait for a core.
for seed in $(seq "$first" "$last"); do
  while (($(jobs -rp | wc -l) >= $(nproc))); do wait -n; done
  run_seed "$seed" "${@:3}" &
done
wait

cat "$build"/seeds/[0-9]* |
  awk -F '\t' 'NF == 3 { sum[$1 FS $2] += $3 } END { for (n in sum) printf "%s\t%.0f\n", n, sum[n] }' |
  sort | tee "$build/seeds/sums"
if [[ -f $build/seeds/failures ]]; then
  cat "$build/seeds/failures" >&2
  exit 1
fi
if grep $'\t0$' "$build/seeds/sums" >&2; then
  echo "No seed reached the paths above" >&2
  exit 1
fi
