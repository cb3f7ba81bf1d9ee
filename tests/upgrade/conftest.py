from pathlib import Path

import pytest
from harness import Program


def pytest_addoption(parser):
    parser.addoption("--prefix", required=True, help="where today's qs is installed")
    parser.addoption("--released", required=True, help="the released program")
    parser.addoption("--released-source", required=True, help="the released commit's files")


class ReleasedProgram(Program):
    def create_roots(self, flags):
        """The release has no `qs init`. Its server creates a missing database."""


class Release:
    """The released commit's files."""

    def __init__(self, source):
        self.source = source

    def blocks(self, page, language):
        """The code blocks of one language on a page, in order."""
        inside = (self.source / page).read_text().split("```")[1::2]
        fences = (block.split("\n", 1) for block in inside)
        return [code for name, code in fences if name == language]


@pytest.fixture(scope="session")
def prefix(pytestconfig):
    return Path(pytestconfig.getoption("--prefix")).resolve()


@pytest.fixture(scope="session")
def release(pytestconfig):
    return Release(Path(pytestconfig.getoption("--released-source")).resolve())


@pytest.fixture
def new(prefix, tmp_path):
    """Today's program."""
    program = Program(prefix / "bin/qs", tmp_path)
    yield program
    program.close()


@pytest.fixture
def old(pytestconfig, tmp_path):
    """The released program, in the same directory."""
    program = ReleasedProgram(Path(pytestconfig.getoption("--released")).resolve(), tmp_path)
    yield program
    program.close()
