"""Runs clang-tidy on each file, unless it has passed before with the very same inputs.

Usage: tidy.py BUILD_DIR CACHE_DIR FILE...

The inputs are clang-tidy's version and settings, the file's compile commands, and the contents of
all that it includes. A pass leaves an empty file in CACHE_DIR, named after their hash.
"""

import collections
import concurrent.futures
import functools
import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path


@functools.cache
def hash_of_file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def includes_by_source(database: Path) -> dict[Path, list[str]]:
    """Leaves out a source whose includes cannot be found, so that it is always checked."""
    scan = subprocess.run(
        ["clang-scan-deps-14", f"--compilation-database={database}", "--format=experimental-full"],
        capture_output=True,
        check=False,
    )
    includes: dict[Path, list[str]] = collections.defaultdict(list)
    for unit in json.loads(scan.stdout)["translation-units"]:
        includes[Path(unit["input-file"])] += unit["file-deps"]
    return includes


def main() -> int:
    start = time.time()
    build, cache, *sources = (Path(argument).absolute() for argument in sys.argv[1:])
    cache.mkdir(parents=True, exist_ok=True)
    database = build / "compile_commands.json"
    commands = json.loads(database.read_text())
    includes = includes_by_source(database)
    version = subprocess.check_output(["clang-tidy", "--version"], text=True).splitlines()[0]

    def passes(source: Path) -> bool:
        files = [".clang-tidy", *includes.get(source, [])]
        inputs = [version, *(f"{path} {hash_of_file(path)}" for path in files)]
        inputs += [entry["command"] for entry in commands if entry["file"] == str(source)]
        # Checkouts in different places share their passes.
        text = "\n".join(sorted(line.replace(str(Path.cwd()), "") for line in inputs))
        passed = cache / hashlib.sha256(text.encode()).hexdigest()
        if passed.exists():
            return True
        result = subprocess.run(
            ["clang-tidy", "-p", build, "--quiet", source],
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode != 0:
            print(result.stdout, result.stderr, sep="", end="", flush=True)
            return False
        # A file that was edited meanwhile may not be the one that was hashed.
        if source in includes and all(os.stat(path).st_mtime < start for path in files):
            passed.touch()
        return True

    # Largest first, so that no core is left with a long file at the end.
    sources.sort(key=lambda source: -source.stat().st_size)
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(passes, sources))) else 1


if __name__ == "__main__":
    sys.exit(main())
