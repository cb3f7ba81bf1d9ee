"""A root serves only a database that exists, and qs init creates one."""

import pytest

SERVE = ("serve", "--listen", "unix:qs.sock")


def advice(message):
    """The arguments of the qs init that an error names."""
    return ("init", *message.split("qs init ")[1].split())


@pytest.mark.parametrize("made", [None, "data", "data/lost+found"])
def test_a_root_refuses_a_volume_that_did_not_mount(qs, made):
    if made:
        (qs.directory / made).mkdir(parents=True)
    before = sorted(qs.directory.rglob("*"))
    message = qs.error(*SERVE, "--role", "root", "--dir", "data")
    assert sorted(qs.directory.rglob("*")) == before
    assert advice(message) == ("init", "--dir", "data")
    qs(*advice(message))
    assert qs.serve("data").wait_until_ready().metric("qs_index") == 0


def test_the_advice_creates_each_missing_database_where_the_server_looks(qs):
    qs("put", "--dir", "data", "--db", "a", "k", "v")
    qs.file("qs.yaml", "dir: data\ndatabases: {a: , default: , own: {dir: elsewhere}, x/y: }")
    for flags in ("--dir data --db default", "--dir elsewhere", "--dir data --db x/y"):
        command = advice(qs.error(*SERVE, "--config", "qs.yaml"))
        assert command == ("init", *flags.split())
        qs(*command)
    server = qs.serve("data", config="qs.yaml", dir=None)
    assert qs("get", *server.target, "--db", "a", "k") == b"v"
    assert qs("put", *server.target, "--db", "x/y", "k", "v") == b"1\n"


def test_init_leaves_what_exists_alone(qs):
    qs("put", "--dir", "data", "k", "v")
    assert "already holds a database" in qs.error("init", "--dir", "data")
    assert qs.contents("--dir", "data") == {"k": "v"}
    assert "not a qs directory" in qs.error("init", "--dir", ".")
    assert "--dir" in qs.error("init", env={"QS_SERVER": "unix:qs.sock"})
