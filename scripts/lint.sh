#!/usr/bin/env bash
# Checks the given files, or all, with clang-format, clang-tidy, shellcheck, ruff and mypy. It needs
# the build that scripts/test.sh makes.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
install_packages lint
cd "$root"

files() { git ls-files -- "${paths[@]}" | grep -E "$1" || true; }
paths=("$@")

files '\.(h|c|cc)$' | xargs -r clang-format --dry-run --Werror
files '(\.sh|^\.ci/run)$' | xargs -r shellcheck -x

ruff=$(conda_program ruff ruff)
if [[ -n $ruff ]]; then
  files '\.pyi?$' | xargs -r "$ruff" check --quiet --no-cache
elif [[ ${CI:-} == true ]]; then
  echo "ruff is missing, and micromamba could not install it" >&2
  exit 1
else
  echo "Skipping ruff, which needs micromamba" >&2
fi

files '^scripts/.*\.py$' |
  xargs -r /usr/bin/python3 -B -m mypy --strict --no-error-summary --cache-dir=/dev/null
if [[ -n $(files '^python/') ]]; then
  /usr/bin/python3 -B -m mypy --strict --no-error-summary --cache-dir=/dev/null python/qs_attach
  # Compares the stub with the extension itself.
  (cd "$build/python" && /usr/bin/python3 -B -m mypy.stubtest --concise qs_attach)
fi

files '\.cc?$' | xargs -r /usr/bin/python3 -B scripts/tidy.py "$build" "$cache/tidy"
echo "Lint passed"
