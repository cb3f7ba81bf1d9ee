#!/usr/bin/env bash
# The checks that are too slow for .ci/run, which should have passed first. Run them before a release.
#
# Usage: scripts/check-long.sh [STEP...]
#   The steps are campaign, processes, etcd, rules, sanitize, upgrade and conda-forge.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
cd "$root"

campaign=$build/tests/campaign/qs_campaign
[[ $# -gt 0 ]] || set -- campaign processes etcd rules sanitize upgrade conda-forge
for step in "$@"; do
  echo "== $step" >&2
  case $step in
    campaign) scripts/campaign.sh ;;
    processes) "$campaign" --gtest_filter=Campaigns.RealProcesses --seed=3 --kills=100 ;;
    etcd)
      QS_TEST_ETCD=${QS_TEST_ETCD:-$(unpacked_program etcd-server etcd)} \
        "$campaign" --gtest_filter=OnEtcd.Campaign --seed=3 --etcd_faults=300
      ;;
    rules) scripts/break-rules.sh ;;
    sanitize) scripts/sanitize.sh --all ;;
    upgrade) scripts/check-upgrade.sh ;;
    conda-forge) scripts/check-conda-forge.sh ;;
    *) echo "$0: there is no step called $step" >&2 && exit 2 ;;
  esac
done
