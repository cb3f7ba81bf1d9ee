"""qs watch across restores and outages."""

import signal

import pytest
from harness import eventually, freeze


def events(qs, *args):
    return [line.split("\t")[1:3] for line in qs("watch", *args).decode().splitlines()]


def test_an_index_that_a_restore_has_reused_resets_the_watch(qs):
    qs("put", "--dir", "data", "kept", "1")
    qs("backup", "--dir", "data", "copy")
    qs("put", "--dir", "data", "lost", "2")
    qs("restore", "copy", "--dir", "new")
    for key in ("second", "third"):
        qs("put", "--dir", "new", key, "v")

    after = ("--dir", "new", "--after")
    contents = [["put", key] for key in ("kept", "second", "third")]
    assert events(qs, *after, "2") == [["reset"], *contents, ["synced"]]
    assert events(qs, *after, "1") == contents[1:]
    assert events(qs, *after, "now") == []


def test_two_restores_of_one_backup_are_told_apart(qs):
    qs("put", "--dir", "data", "kept", "1")
    qs("backup", "--dir", "data", "copy")
    for name in ("one", "two"):
        qs("restore", "copy", "--dir", name)
        qs("put", "--dir", name, name, "v")
    cursor = qs.run("watch", "--dir", "one").stderr.decode().split()[-1]
    assert cursor.startswith("2:2:")

    assert events(qs, "--dir", "one", "--after", cursor) == []
    by_id = qs.status("--dir", "one")["generation_id"] + ":2"
    assert events(qs, "--dir", "one", "--after", by_id) == []
    reset = [["reset"], ["put", "kept"], ["put", "two"], ["synced"]]
    for place in (cursor, by_id, "2:2", "2:2:0", "2"):
        assert events(qs, "--dir", "two", "--after", place) == reset


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_an_outage_is_reported_at_its_start_and_its_end(qs, fault):
    root = qs.serve("root", listen="unix:root.sock")
    output, errors = qs.directory / "output", qs.directory / "errors"
    with output.open("wb") as stdout, errors.open("wb") as stderr:
        qs.start("watch", *root.target, stdout=stdout, stderr=stderr)
    eventually(lambda: "synced" in output.read_text())

    if fault == "killed":
        root.process.kill()
        root.process.wait()
    else:
        freeze(root.process)
    eventually(lambda: "lost the server unix:root.sock" in errors.read_text())
    assert "resumed" not in errors.read_text()
    if fault == "killed":
        root = qs.serve("root", listen="unix:root.sock")
    else:
        root.process.send_signal(signal.SIGCONT)
    eventually(lambda: "resumed" in errors.read_text())
    qs("put", *root.target, "k", "v")
    eventually(lambda: output.read_text() == "0\tsynced\n1\tput\tk\tv\n")
