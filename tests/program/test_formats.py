"""What was stored in an earlier format opens in every later release. Never regenerate a fixture."""

import json
import tarfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
from harness import connect, eventually, request
from test_etcd import etcd  # noqa: F401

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
    for name in "format-1.tar.gz", "format-1-logs.tar.gz":
        with tarfile.open(FIXTURES / name) as fixture:
            fixture.extractall(qs.directory)


def assert_whole(qs, *target):
    assert qs.contents(*target) == CONTENTS
    assert qs("verify", *target).split()[:3] == [b"f2543b3819336862", b"index", b"7"]


@pytest.mark.parametrize("role", ["root", "replica", "proxy"])
def test_each_role_opens_whole(qs, role):
    assert_whole(qs, "--dir", role)


@pytest.mark.parametrize("source", ["backup", "archive"])
def test_a_backup_or_archive_is_restored_with_its_history(qs, source):
    # A backup is a replica's directory.
    origin = "replica" if source == "backup" else f"file://{qs.directory}/archive"
    qs("restore", origin, "--dir", "restored")
    assert_whole(qs, "--dir", "restored")
    assert "later" in qs("diff", "--dir", "restored", "6", "7", code=1).decode()
    assert (qs.directory / "restored/QS").read_text().startswith("format 1")


def test_a_log_in_etcd_is_replayed_and_continued(qs, etcd):  # noqa: F811
    def is_up():
        with suppress(ConnectionRefusedError):
            return request(etcd, "/health", {}).status == 200

    eventually(is_up)
    with closing(connect(etcd)) as connection:
        for pair in json.loads((qs.directory / "etcd.json").read_text()):
            connection.request("POST", "/v3/kv/put", json.dumps(pair))
            assert b"revision" in connection.getresponse().read()
    root = qs.serve("joined", "--insecure", etcd=etcd).wait_until_ready()
    assert_whole(qs, *root.target)
    assert qs("get", *root.target, "plain", "--at", "1") == b"one"
    assert qs("put", *root.target, "new", "value") == b"8\n"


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
    marker.write_text(marker.read_text().replace("format 1", "format 3"))

    def files():
        return {path: path.read_bytes() for path in marker.parent.rglob("*") if path.is_file()}

    before = files()
    assert "format version 3, newer than the 2" in qs.error("put", "--dir", "root", "k", "v")
    assert files() == before


def format_of(qs, name):
    return (qs.directory / name / "QS").read_text().splitlines()[0]


@pytest.mark.parametrize("flag", ["--message=why", "--ttl=1h"])
def test_the_login_name_alone_does_not_raise_the_format(qs, flag):
    def last_author(name):
        return json.loads(qs("log", "--dir", name, "--json", "--limit", "1"))["author"]

    file = qs.file("a.env", "b=1\nc=1\n")
    for command in (
        ("put", "a", "1"),
        ("import", file),
        ("import", qs.file("b.env", "b=2\n"), "--sync", "b"),
        ("del", "a"),
        ("del", "--prefix", "c"),
        ("revert", "12"),
    ):
        qs(*command, "--dir", "root")
    assert format_of(qs, "root") == "format 1"
    qs("put", "--dir", "root", "a", "2", flag)
    assert last_author("root")
    qs("put", "--dir", "root", "a", "3")
    assert last_author("root")

    qs("init", "--dir", "new")
    qs("put", "--dir", "new", "a", "1")
    assert last_author("new")


@pytest.mark.parametrize("flag", ["--message=why", "--ttl=1ms"])
def test_an_old_marker_that_was_put_back_is_raised_again(qs, flag):
    marker = qs.directory / "root/QS"
    old = marker.read_bytes()
    qs("put", "--dir", "root", "new", "v", flag)
    marker.write_bytes(old)
    qs("scan", "--dir", "root")
    assert marker.read_bytes() == old
    root = qs.serve("root", **FOR_EVER).wait_until_ready()
    assert format_of(qs, "root") == "format 2"
    assert ("new" in qs.contents(*root.target)) == flag.startswith("--message")
