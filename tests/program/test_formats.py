"""What was stored in any format opens in every later release. See fixtures/README.md."""

import json
import tarfile
from contextlib import closing, suppress
from datetime import UTC, datetime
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
FILES = {1: ["format-1.tar.gz", "format-1-logs.tar.gz"], 2: ["format-2.tar.gz"]}
DIGESTS = {1: b"f2543b3819336862", 2: b"94dbaec63b4847b3"}
# A digest covers the times of expiry, and format 2's log in etcd was written at another time.
DIGESTS_IN_ETCD = DIGESTS | {2: b"ef073ca44f67dc33"}

each_format = pytest.mark.parametrize("version", FILES)
format_2 = pytest.mark.parametrize("version", [2])


@pytest.fixture
def version():
    return 1


@pytest.fixture(autouse=True)
def unpack(qs, version):
    for name in FILES[version]:
        with tarfile.open(FIXTURES / name) as fixture:
            fixture.extractall(qs.directory)


def format_of(qs, name):
    return (qs.directory / name / "QS").read_text().splitlines()[0]


def expiry_times(qs, *target):
    items = map(json.loads, qs("export", *target).splitlines())
    return {item["key"]: item["qs_expires"] for item in items if "qs_expires" in item}


def assert_whole(qs, digest, *target):
    assert qs.contents(*target) == CONTENTS
    assert qs("verify", *target).split()[:3] == [digest, b"index", b"7"]


@each_format
@pytest.mark.parametrize("role", ["root", "replica", "proxy"])
def test_each_role_opens_whole(qs, version, role):
    assert_whole(qs, DIGESTS[version], "--dir", role)


def origin_of(qs, version, source):
    if source == "archive":
        return f"file://{qs.directory}/archive"
    # A backup is a replica's directory, so format 1 has no fixture of its own for one.
    return "replica" if version == 1 else "backup"


@each_format
@pytest.mark.parametrize("source", ["backup", "archive"])
def test_a_backup_or_archive_is_restored_with_its_history(qs, version, source):
    qs("restore", origin_of(qs, version, source), "--dir", "restored")
    assert_whole(qs, DIGESTS[version], "--dir", "restored")
    assert "later" in qs("diff", "--dir", "restored", "6", "7", code=1).decode()
    assert format_of(qs, "restored") == f"format {version}"


@each_format
def test_a_log_in_etcd_is_replayed_and_continued(qs, version, etcd):  # noqa: F811
    def is_up():
        with suppress(ConnectionRefusedError):
            return request(etcd, "/health", {}).status == 200

    eventually(is_up)
    with closing(connect(etcd)) as connection:
        for pair in json.loads((qs.directory / "etcd.json").read_text()):
            connection.request("POST", "/v3/kv/put", json.dumps(pair))
            assert b"revision" in connection.getresponse().read()
    root = qs.serve("joined", "--insecure", etcd=etcd, **FOR_EVER).wait_until_ready()
    assert_whole(qs, DIGESTS_IN_ETCD[version], *root.target)
    assert qs("get", *root.target, "plain", "--at", "1") == b"one"
    assert qs("put", *root.target, "new", "value") == b"8\n"


@pytest.mark.parametrize(("version", "deleted", "index"), [(1, "gone", "5"), (2, "brief", "2")])
def test_history_is_kept_and_replication_goes_on_without_a_snapshot(qs, deleted, index):
    root = qs.serve("root", **FOR_EVER)
    assert qs("get", *root.target, "plain", "--at", "1") == b"one"
    assert qs("get", *root.target, deleted, "--at", index) == b"x"
    replica = qs.follow(root, "replica")
    proxy = qs.follow(replica, "proxy")

    assert qs("put", *root.target, "new", "value") == b"8\n"
    assert qs("get", *proxy.target, "new", "--wait-for", "8") == b"value"
    for follower in (replica, proxy):
        assert json.loads(qs("status", *follower.target, "--json"))["snapshots_loaded"] == 0


@format_2
@pytest.mark.parametrize("source", ["root", "replica", "proxy", "backup", "archive"])
def test_times_of_expiry_authors_and_messages_are_kept(qs, version, source):
    if source in ("backup", "archive"):
        qs("restore", origin_of(qs, version, source), "--dir", "restored")
        source = "restored"
    assert expiry_times(qs, "--dir", source) == {
        "large": "2126-12-09T11:52:10.471376Z",
        "later": "2126-12-09T11:52:15.920829Z",
    }
    if source != "proxy":  # A proxy lists no writes.
        writes = map(json.loads, qs("log", "--dir", source, "--json", "--limit", "2").splitlines())
        assert [(write["author"], write["message"]) for write in writes] == [
            ("alice", ""),
            ("alice", "a second version"),
        ]


@format_2
def test_a_key_that_expired_while_its_root_was_closed_is_deleted(qs):
    (due,) = expiry_times(qs, "--dir", "overdue").values()
    if datetime.fromisoformat(due) > datetime.now(UTC):
        pytest.skip("this machine's clock is earlier than the fixture")
    root = qs.serve("overdue")
    eventually(lambda: qs.contents(*root.target) == {"stays": "1"})


@format_2
def test_a_deposed_root_takes_no_write_until_it_is_promoted(qs, version):
    assert_whole(qs, DIGESTS[version], "--dir", "deposed")
    assert "deposed by generation 2" in qs.error("put", "--dir", "deposed", "new", "value")
    qs("promote", "--dir", "deposed")
    assert qs.status("--dir", "deposed")["generation"] == 3
    assert format_of(qs, "deposed") == "format 2"  # Its data still needs that.
    assert qs("put", "--dir", "deposed", "new", "value") == b"8\n"


def test_a_newer_format_is_refused_by_its_number_and_left_alone(qs):
    marker = qs.directory / "root/QS"
    marker.write_text(marker.read_text().replace("format 1", "format 3"))

    def files():
        return {path: path.read_bytes() for path in marker.parent.rglob("*") if path.is_file()}

    before = files()
    assert "format version 3, newer than the 2" in qs.error("put", "--dir", "root", "k", "v")
    assert files() == before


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
