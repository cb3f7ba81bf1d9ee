"""The release's examples and C++ snippets build against today's library, unchanged, and run."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import Program, eventually


def as_program(snippets, check):
    """Puts the snippets in one main function, which fails unless `check` holds after them."""
    lines = "".join(snippets).splitlines()
    includes = [line for line in lines if line.startswith("#include")]
    body = [line for line in lines if line not in includes]
    main = ["int main() {", *body, f"return {check} ? 0 : 1;", "}\n"]
    return "\n".join(["#include <iostream>", *includes, *main])


@pytest.fixture(scope="module")
def build(prefix, release, tmp_path_factory):
    *embedding, testing = release.blocks("docs/embedding.md", "cpp")
    programs = {
        "readme": as_program(
            release.blocks("README.md", "cpp"), 'ready.ok() && greeting.value()->value == "hello"'
        ),
        "embedding": as_program(embedding, "caught_up.ok() && index.value() == 2"),
        "testing": as_program([testing], "moved.ok() && absl::IsUnavailable(stale.status())"),
    }
    snippets = tmp_path_factory.mktemp("snippets")
    for name, text in programs.items():
        (snippets / f"{name}.cc").write_text(text)

    build = tmp_path_factory.mktemp("build")
    configure = ["cmake", "-S", Path(__file__).parent, "-B", build, "-G", "Ninja"]
    configure += [f"-Dqs_ROOT={prefix}", f"-DRELEASED_SOURCE={release.source}"]
    subprocess.run([*configure, f"-DSNIPPETS={snippets}"], check=True)
    subprocess.run(["ninja", "-C", build, "-j", str(os.cpu_count())], check=True)
    return build


def test_the_demo_runs_on_its_root_replica_and_proxy(build, release):
    environment = os.environ | {"QS_BUILD_DIR": str(build)}
    subprocess.run(["bash", release.source / "scripts/demo.sh"], env=environment, check=True)


def test_the_examples_that_are_tests_pass(build):
    ctest = ["ctest", "--test-dir", build, "--output-on-failure", "--no-tests=error"]
    subprocess.run(ctest, check=True)


def test_the_watching_example_follows_a_prefix(build, new):
    root = new.serve("root")
    new("put", *root.target, "flag/a", "1")
    output = new.directory / "output"
    with output.open("wb") as file:
        command = [build / "examples/example_watch", root.address, "tokens", "flag/"]
        new.started.append(subprocess.Popen(command, cwd=new.directory, stdout=file))
    eventually(lambda: output.read_text() == "1 keys at index 1\n")
    new("put", *root.target, "flag/b", "2")
    eventually(lambda: output.read_text().endswith("2 keys at index 2\n"))


def test_the_snippet_of_the_readme_reads_from_a_root(build, new):
    new("put", "--dir", "data", "greeting", "hello")
    new.serve("data", listen="unix:qs.sock", token_file=None, http_listen=None)
    Program(build / "snippet_readme", new.directory)()


def test_the_snippets_on_embedding_write_read_and_scan(build, tmp_path):
    output = Program(build / "snippet_embedding", tmp_path)()
    assert output == b"on since index 1\nflag/dark-mode\n"


def test_the_snippet_on_testing_sees_a_stale_proxy(build, tmp_path):
    Program(build / "snippet_testing", tmp_path)()
