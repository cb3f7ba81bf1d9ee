"""Directories that a release wrote open in every later one. Never regenerate a fixture."""

import json
import tarfile
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent / "fixtures"
CONTENTS = {
    "empty": "",
    "large": "compressible " * 1000,
    "later": "through the log",
    "plain": "two",
}
FOR_EVER = {"history_retention": "876000h", "log_retention": "876000h"}


@pytest.fixture(autouse=True)
def format_1(qs):
    with tarfile.open(FIXTURES / "format-1.tar.gz") as fixture:
        fixture.extractall(qs.directory)


@pytest.mark.parametrize("role", ["root", "replica", "proxy"])
def test_each_role_opens_whole(qs, role):
    assert qs.contents("--dir", role) == CONTENTS
    assert qs("verify", "--dir", role).split()[:3] == [b"f2543b3819336862", b"index", b"7"]


def test_history_is_kept_and_replication_goes_on_without_a_snapshot(qs):
    root = qs.serve("root", **FOR_EVER)
    assert qs("get", *root.target, "plain", "--at", "1") == b"one"
    assert qs("get", *root.target, "gone", "--at", "5") == b"x"
    replica = qs.follow(root, "replica")
    proxy = qs.follow(replica, "proxy")

    assert qs("put", *root.target, "new", "value") == b"8\n"
    assert qs("get", *proxy.target, "new", "--wait-for", "8") == b"value"
    for follower in (replica, proxy):
        assert json.loads(qs("status", *follower.target, "--json"))["snapshots_loaded"] == 0


def test_a_newer_format_is_refused_by_its_number_and_left_alone(qs):
    marker = qs.directory / "root/QS"
    marker.write_text(marker.read_text().replace("format 1", "format 2"))

    def files():
        return {path: path.read_bytes() for path in marker.parent.rglob("*") if path.is_file()}

    before = files()
    assert "format version 2, newer than the 1" in qs.error("put", "--dir", "root", "k", "v")
    assert files() == before
