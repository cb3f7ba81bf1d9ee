"""Changes that are whole, expire, and say who made them."""

import contextlib
import json
import os
import pwd
import re
import signal
import subprocess
from datetime import UTC, datetime, timedelta, timezone

import pytest
from harness import PATIENCE, WRITER, eventually, json_lines

DIR = ("--dir", "data")
# Five of these are more than one write holds.
LARGE = "x" * (13 << 20)


def numbered(count, prefix="k", value="v"):
    return {f"{prefix}{number:05}": value for number in range(count)}


def rows(output):
    return [line.split("\t") for line in output.decode().splitlines()]


def objects(output):
    return [json.loads(line) for line in output.splitlines()]


def expiries(qs, *target):
    return {line["key"]: line.get("qs_expires") for line in objects(qs("export", *target))}


def in_hours(hours):
    return (datetime.now(UTC) + timedelta(hours=hours)).isoformat()


def apart(a, b):
    return abs(datetime.fromisoformat(a) - datetime.fromisoformat(b))


def test_an_import_and_a_sync_are_one_write_each(qs, target):
    load = ("import", *target, "-", "--format", "list")
    imported = qs.run(*load, stdin="\n".join(numbered(20_001)).encode())
    assert b"20001 records at index 1" in imported.stderr
    synced = qs.run("import", *target, "-", "--sync", "k", stdin=json_lines(numbered(20_002)))
    assert b"20002 changes at index 2" in synced.stderr


def test_a_sync_beyond_one_write_needs_a_flag(qs):
    (qs.directory / "tree").mkdir()
    for name in "abcde":
        qs.file(f"tree/{name}", LARGE)
    sync = ("import", *DIR, "tree", "--sync=")
    assert re.search("--allow-parts.*nothing was written", qs.error(*sync))
    assert b"5 changes at indexes 1 to 5" in qs.run(*sync, "--allow-parts").stderr


def test_a_pipe_beyond_one_write_goes_in_parts_and_says_how_far_it_got(qs, root):
    process = qs.start("import", *root.target, "-", stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdin.write(json_lines(numbered(5, value=LARGE)))
    process.stdin.flush()
    eventually(lambda: root.metric("qs_index") == 5)
    process.send_signal(signal.SIGINT)
    message = process.communicate(timeout=PATIENCE)[1].decode()
    assert process.returncode == 2
    assert (
        "interrupted; committed 5 records at indexes 1 to 5, through the one on line 5" in message
    )


def test_deleting_a_prefix_is_one_guarded_write(qs, target):
    kept = numbered(30, "kept/")
    qs("import", *target, "-", stdin=json_lines(kept | numbered(2, "a/") | numbered(11, "b/")))
    delete = ("del", *target, "--prefix")
    assert "delete 43 of the 43 keys" in qs.error(*delete, "")
    assert "--max-delete 11" in qs.error(*delete, "b/")
    assert qs(*delete, "a/", "--dry-run") == b"-\ta/00000\n-\ta/00001\n"
    assert qs(*delete, "a/") == b"2\n"
    assert qs(*delete, "a/", code=1) == b""
    assert qs(*delete, "b/", "--max-delete", "11") == b"3\n"
    assert qs.contents(*target) == kept
    assert qs(*delete, "", "--max-delete", "100%") == b"4\n"
    assert qs.contents(*target) == {}


def test_a_key_with_a_time_to_live_is_deleted(qs, root):
    assert "--ttl" in qs.error("put", *root.target, "k", "v", "--ttl", "0s")
    qs("put", *root.target, "k", "v", "--ttl", "50ms")
    eventually(lambda: qs.run("get", *root.target, "k", code=None).returncode == 1)
    assert qs("get", *root.target, "k", "--at", "1") == b"v"


def test_an_export_carries_expiries_or_says_that_it_cannot(qs, target):
    qs("put", *target, "lease", "v", "--ttl", "1d12h")
    qs("put", *target, "plain", "v")
    past = b'{"key":"past","value":"v","qs_expires":"2001-01-01T00:00:00Z"}\n'
    notes = qs.run("import", "--dir", "copy", "-", stdin=qs("export", *target) + past).stderr
    assert b"left out 1 expired record" in notes
    copied = expiries(qs, "--dir", "copy")
    assert copied == {"lease": copied["lease"], "plain": None}
    assert apart(copied["lease"], in_hours(36)) < timedelta(hours=1)

    assert re.search('"lease".*--drop-ttl', qs.error("export", *target, "--output", "a.csv"))
    assert qs("export", *target, "--format=csv", "--drop-ttl") == b"key,value\nlease,v\nplain,v\n"
    assert b"1 key will outlast" in qs.run("export", *target, "--to-dir", "out").stderr
    assert "qs_expires" in qs.error("import", *target, "-", stdin=past.replace(b"Z", b""))


def test_a_sync_notices_a_changed_or_missing_expiry(qs):
    def file(**expires):
        lines = [{"key": k, "value": "v", "qs_expires": when} for k, when in expires.items()]
        return "".join(json.dumps(line) + "\n" for line in lines).encode()

    soon, later = in_hours(5), in_hours(10)
    qs("import", *DIR, "-", stdin=file(same=soon, moved=soon, cleared=soon, set=None, past=None))
    same = expiries(qs, *DIR)["same"]
    wanted = file(same=same, moved=later, cleared=None, set=later, past=in_hours(-1))
    sync = ("import", *DIR, "-", "--sync=")
    assert qs(*sync, "--dry-run", stdin=wanted) == b"~\tcleared\n~\tmoved\n-\tpast\n~\tset\n"
    qs(*sync, stdin=wanted)
    now = expiries(qs, *DIR)
    assert (now.pop("same"), now.pop("cleared"), sorted(now)) == (same, None, ["moved", "set"])
    assert all(apart(when, later) < timedelta(hours=1) for when in now.values())


def test_every_write_has_its_message_and_the_login_name(qs):
    login = pwd.getpwuid(os.getuid()).pw_name
    with contextlib.suppress(OSError):
        login = os.getlogin()
    commands = [
        ("put", "a", "1"),
        ("import", qs.file("a.env", "b=1\nc=1\nd=1\n")),
        ("import", qs.file("b.env", "b=2\n"), "--sync", "b"),
        ("del", "a"),
        ("del", "--prefix", "c"),
        ("revert", "5"),
    ]
    for number, command in enumerate(commands):
        qs(*command, *DIR, "--message", f"why {number}")
    log = objects(qs("log", *DIR, "--json"))
    assert [(w["author"], w["message"]) for w in log[::-1]] == [
        (login, f"why {n}") for n in range(6)
    ]
    assert "--message" in qs.error("put", *DIR, "a", "1", "--message", "x" * 4097)


@pytest.fixture
def named(qs):
    """A root whose token has a name."""
    qs.file("tokens", f"{WRITER} read,write name=ci\n")
    return qs.serve("root").target


def test_history_and_log_show_who_wrote_and_keep_their_text_as_text(qs, named):
    message = "one\ttwo\n\x1b[2J"
    qs(
        "import",
        *named,
        "-",
        "--message",
        message,
        stdin=json_lines({"p/a": "1", "p/\n": "", "q": ""}),
    )
    qs("del", *named, "p/a")
    first, second = objects(qs("log", *named, "p/", "--json"))[::-1]
    assert first == {"index": 1, "time": first["time"], "author": "ci", "message": message} | {
        "puts": 2,
        "deletes": 0,
        "keys": [{"key": "p/\n"}, {"key": "p/a"}],
    }
    assert apart(first["time"], in_hours(0)) < timedelta(hours=1)
    escaped = r"one\ttwo\n\x1b[2J"
    assert rows(qs("log", *named, "p/")) == [
        ["2", second["time"], "ci", "", "+0 -1", "p/a"],
        ["1", first["time"], "ci", escaped, "+2 -0", r"p/\n", "p/a"],
    ]
    assert rows(qs("history", *named, "p/a")) == [
        ["2", "del", "p/a", "", second["time"], "ci", ""],
        ["1", "put", "p/a", "1", first["time"], "ci", escaped],
    ]
    assert objects(qs("history", *named, "p/a", "--json"))[1]["message"] == message


def test_the_log_selects_by_prefix_author_and_time(qs, named):
    def listed(*flags):
        return [int(row[0]) for row in rows(qs("log", *named, *flags))]

    for key in ("a", "b", "a", "b"):
        qs("put", *named, key, str(len(listed())))
    times = [row[1] for row in rows(qs("log", *named))][::-1]
    assert listed("a") == [3, 1]
    assert listed("--author", "ci", "--since", "1d", "--limit", "0") == [4, 3, 2, 1]
    assert listed("--author", "other") == listed("--until", "2001-01-01") == []
    assert listed("--since", times[1], "--until", times[2]) == [3, 2]
    assert listed("--since", "2", "--until", "3") == [3, 2]
    limited = qs.run("log", *named, "--limit", "1")
    assert (len(rows(limited.stdout)), b"--until 3" in limited.stderr) == (1, True)


def test_a_time_stands_for_an_index(qs, target):
    for value in "1234":
        qs("put", *target, "k", value)
    times = [row[1] for row in rows(qs("log", *target))][::-1]
    east = datetime.fromisoformat(times[1]).astimezone(timezone(timedelta(hours=5))).isoformat(" ")
    get = ("get", *target, "k", "--at")
    assert [qs(*get, when) for when in (times[1], east, "0s ago")] == [b"2", b"2", b"4"]
    assert "no time zone" in qs.error(*get, times[1][:-1])
    assert "future" in qs.error(*get, "2999-01-01")
    assert "not an index" in qs.error(*get, "01/02/2030")
    assert qs("diff", *target, times[0], times[2], code=1) == b"-\tk\t1\n+\tk\t3\n"
    assert b"undid the writes 3 to 4" in qs.run("revert", *target, times[2]).stderr
    assert qs("get", *target, "k") == b"2"
    assert "nothing was written" in qs.error("revert", *target, "0s")


@pytest.mark.parametrize("lost", ["root", "replica"])
def test_a_watch_with_a_max_age_ends_when_its_view_is_old(qs, root, lost):
    replica = qs.follow(root, "replica")
    command = ("watch", *replica.target, "--max-age", "3s")
    watch = qs.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert watch.stdout.readline() == b"0\tsynced\n"
    (root if lost == "root" else replica).stop()
    assert watch.wait(PATIENCE) == 2
    assert b"resume with --after" in watch.stderr.read()
