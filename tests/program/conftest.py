from pathlib import Path

import pytest
from harness import Program, eventually
from s3 import Bucket, Minio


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


@pytest.fixture(scope="session")
def minio(request, tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    request.addfinalizer(server.close)
    eventually(server.is_ready)
    return server


@pytest.fixture
def bucket(minio, qs):
    bucket = Bucket(minio, qs)
    yield bucket
    qs.close()  # Nothing may go on asking a port that another test could be given.
    bucket.close()


@pytest.fixture(params=["dir", "server"])
def target(request):
    """The flags that name a new database, embedded or served."""
    if request.param == "dir":
        return ("--dir", "data")
    return request.getfixturevalue("root").target
