"""Backup and restore of several databases."""

import os
import subprocess

import pytest
from harness import READER, eventually

NAMES = ("default", "dns", "team/flags")
DIR = ("--dir", "data")


def fill(qs, names=NAMES):
    for name in names:
        qs("put", *DIR, "--db", name, "k", name)


def serve(qs, *flags, names=NAMES, **settings):
    return qs.serve("data", *(f"--db={name}" for name in names), *flags, **settings)


def assert_holds(qs, directory, names):
    assert len(os.listdir(qs.directory / directory / "databases")) == len(names)
    for name in names:
        assert qs.contents("--dir", directory, "--db", name) == {"k": name}


@pytest.mark.parametrize("names", [NAMES, NAMES[::-1], ("dns",)], ids=",".join)
@pytest.mark.parametrize("source", ["dir", "server"])
def test_every_database_is_backed_up_and_restored(qs, source, names):
    fill(qs, names)
    target = DIR if source == "dir" else serve(qs, names=names).target
    assert ", ".join(sorted(names)) in qs.run("backup", *target, "copy").stderr.decode()
    qs("verify", *target, "--db", "dns", "--against-dir", "copy")
    (qs.directory / "new/lost+found").mkdir(parents=True)
    qs("restore", "copy", "--dir", "new")
    assert_holds(qs, "new", names)
    for name in names:
        assert qs("put", "--dir", "new", "--db", name, "k", "newer") == b"2\n"


@pytest.mark.parametrize("kind", ["file", "s3"])
def test_every_database_of_an_archive_is_restored(qs, request, kind):
    url = request.getfixturevalue("bucket").url if kind == "s3" else f"file://{qs.directory}/a"
    names = (*NAMES, "team")
    fill(qs, names)
    server = serve(qs, names=names, archive=url, archive_interval="50ms")
    eventually(lambda: all(server.metric("qs_archive_index", name) for name in names))
    server.stop()
    assert "--db" in qs.error("restore", url, "--dir", "new", "--at", "1")
    qs("restore", url, "--dir", "new")
    assert_holds(qs, "new", names)


@pytest.mark.parametrize("source", ["dir", "server"])
def test_verify_checks_every_database(qs, source):
    fill(qs)
    qs("backup", *DIR, "copy")
    qs("restore", "copy", "--dir", "other")
    qs("put", *DIR, "--db", "dns", "k", "ours")
    qs("put", "--dir", "other", "--db", "dns", "k", "theirs")
    qs("backup", *DIR, "--db", "default", "lone")
    target = DIR if source == "dir" else serve(qs).target
    assert tuple(line.split()[-1] for line in qs("verify", *target).decode().splitlines()) == NAMES
    assert len(qs("verify", *target, "--db", "dns").splitlines()) == 1
    notes = qs.run("verify", *target, "--against-dir", "other", code=1).stderr.decode()
    assert "differ on dns" in notes and "agree on team/flags" in notes
    qs("verify", *target, "--against-dir", "other", "--db", "default")
    notes = qs.run("verify", *target, "--against-dir", "lone", code=2).stderr.decode()
    assert "the database dns" in notes


def test_db_chooses_one(qs):
    fill(qs)
    qs("backup", *DIR, "all")
    qs("restore", "all", "--dir", "one", "--db", "team/flags")
    assert_holds(qs, "one", ["team/flags"])
    assert "missing" in qs.error("restore", "all", "--dir", "one", "--db", "missing")
    for name in ("default", "dns"):
        qs("backup", *DIR, "--db", name, name)
        assert qs.contents("--dir", name) == {"k": name}
        qs("restore", name, "--dir", "one", "--db", name)
    assert_holds(qs, "one", NAMES)


def test_a_server_lists_only_what_the_token_may_read(qs):
    fill(qs)
    qs.file("tokens", f"{READER} read dns team/flags\n").chmod(0o600)
    server = serve(qs)
    assert b"default" not in qs.run("backup", *server.target, "copy").stderr
    assert_holds(qs, "copy", NAMES[1:])
    assert "refused" not in server.log()
    assert "needs a token" in qs.error("backup", "--server", server.address, "other")


def test_a_failure_keeps_nothing(qs):
    fill(qs)
    server = serve(qs, "--db=zone=proxy", upstream="unix:nobody.sock")
    assert "zone failed: a proxy" in qs.error("backup", *server.target, "copy")
    server.stop()
    assert "zone failed: a proxy" in qs.error("backup", *DIR, "copy")
    assert "zone failed" in qs.error("restore", "data", "--dir", "new")
    assert os.listdir(qs.directory / "copy") == os.listdir(qs.directory / "new") == []
    assert "not empty" in qs.error("backup", *DIR, "data")


def test_a_backup_that_is_killed_cannot_be_restored(qs):
    fill(qs)
    # The last database never catches up, so the backup waits there.
    server = serve(qs, "--db=zone=replica", upstream="unix:nobody.sock")
    backup = qs.start("backup", *server.target, "copy", stderr=subprocess.DEVNULL)
    eventually(lambda: list(qs.directory.glob("copy/*/zone")))
    backup.kill()
    backup.wait()
    for choice in ((), ("--db", "dns")):
        assert "partial" in qs.error("restore", "copy", "--dir", "new", *choice)


def test_a_backup_and_other_reads_change_no_file(qs):
    def files():
        return {path: path.stat().st_mtime_ns for path in (qs.directory / "data").rglob("*")}

    fill(qs)
    before = files()
    for command in ("backup copy", "get k", "scan", "export", "status", "verify", "watch"):
        qs(*command.split(), *DIR)
        assert files() == before, command
