from pathlib import Path

import pytest
from harness import Program


def pytest_addoption(parser):
    parser.addoption("--qs", required=True, help="the program to test")
    parser.addoption("--protoc", default="protoc", help="the Protocol Buffers compiler")


@pytest.fixture
def qs(request, tmp_path):
    program = Program(Path(request.config.getoption("--qs")).resolve(), tmp_path)
    yield program
    program.close()


@pytest.fixture
def root(qs):
    return qs.serve("root")


@pytest.fixture(params=["dir", "server"])
def target(request):
    """The flags that name a new database, embedded or served."""
    if request.param == "dir":
        return ("--dir", "data")
    return request.getfixturevalue("root").target
