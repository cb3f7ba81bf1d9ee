"""Today's program beside the released one: as client and server, and as root and follower."""

import pytest
from harness import eventually, json_lines

# Each has its exit code. They run in this order, on one database.
COMMANDS = [
    (0, "put a 1"),
    (0, "put b 2 --if-index 0"),
    (2, "put b 3 --if-index 0"),
    (0, "put a 4"),
    (0, "get a"),
    (0, "get a --at 1"),
    (0, "get a --wait-for 3 --max-age 1h"),
    (1, "get absent"),
    (0, "del b"),
    (1, "del b"),
    (1, "diff 1 3"),
    (0, "revert 4"),
    (0, "import flags.jsonl"),
    (0, "import changed.jsonl --sync flags/ --dry-run"),
    (0, "import changed.jsonl --sync flags/"),
    (0, "scan"),
    (0, "scan flags/ --begin flags/2 --limit 2 --keys-only"),
    (0, "scan --end flags/ --json"),
    (0, "export"),
    (0, "export flags/ --format csv"),
]


def transcript(client, *target):
    client.file("flags.jsonl", json_lines({f"flags/{n}": "on" for n in range(5)}))
    client.file("changed.jsonl", json_lines({f"flags/{n}": "off" for n in range(1, 6)}))
    printed = {line: client(*line.split(), *target, code=code) for code, line in COMMANDS}
    return printed, client("verify", *target).split()[:5]


@pytest.mark.parametrize(("client", "server"), [("old", "new"), ("new", "old"), ("new", "new")])
def test_commands_print_what_they_did_in_the_release(request, old, client, server):
    expected = transcript(old, *old.serve("released").target)
    root = request.getfixturevalue(server).serve("root")
    assert transcript(request.getfixturevalue(client), *root.target) == expected


def test_http_answers_as_it_did_in_the_release(old, new):
    def answers(program, name):
        root = program.serve(name)
        program("import", *root.target, "-", stdin=json_lines({"a": "1", "b": "text " * 1000}))
        headers = "Content-Type", "Content-Encoding", "Qs-Index", "Qs-Write-Index", "Qs-Cache"
        replies = [
            root.get("/v1/kv/a"),
            root.get("/v1/kv?key=a&max_age=1h"),
            root.get("/v1/kv/b", {"Range": "bytes=2-6"}),
            root.get("/v1/kv/b", {"Accept-Encoding": "zstd"}),
            root.get("/v1/scan?prefix=a"),
            root.get("/v1/scan?keys_only=1"),
        ]
        errors = [root.get("/v1/kv/absent"), root.get("/v1/other"), root.get("/v1/kv/a", token="")]
        found = [(reply.status, reply.body, *map(reply.headers.get, headers)) for reply in replies]
        return found, [reply.status for reply in errors]

    assert answers(new, "new") == answers(old, "old")


@pytest.mark.parametrize(
    "line",
    [
        "put a 2 --ttl 1h",
        "del --prefix a --max-delete 1",
        "scan --reverse",
        "log",
        "backup copy",
        "promote",
    ],
)
def test_what_an_old_server_cannot_do_is_refused_and_changes_nothing(old, new, line):
    root = old.serve("root")
    old("put", *root.target, "a", "1")
    assert "too old" in new.error(*line.split(), *root.target)
    status = old.status(*root.target)
    assert (status["index"], status["generation"]) == (1, 1)


def test_newer_commands_that_can_do_without_a_new_server(old, new):
    root = old.serve("root")
    assert new("put", *root.target, "b", "1", "--message", "not recorded") == b"1\n"
    assert new("first", *root.target, "a", "b", "c").split() == [b"b", b"1"]
    assert new("history", *root.target, "b").startswith(b"1\t")
    new("backup", *root.target, "--db", "default", "copy")
    assert new.contents("--dir", "copy") == {"b": "1"}

    file = new.file("b.jsonl", json_lines({"b": "2"}))
    assert b"too old to check" in new.run("import", *root.target, file, "--sync", "b").stderr
    assert old.contents(*root.target) == {"b": "2"}


@pytest.mark.parametrize("role", ["replica", "proxy"])
@pytest.mark.parametrize("source", ["root", "archive"])
def test_an_old_follower_stops_at_format_2_and_goes_on_once_upgraded(old, new, role, source):
    archive = f"file://{old.directory}/bucket"
    old("put", "--dir", "root", "a", "1")
    root = new.serve("root", archive=archive)
    settings = {"role": role, "upstream": root.address if source == "root" else archive}
    if role == "proxy":
        settings["replica"] = root.address
    follower = old.serve("follower", **settings).wait_until_ready()
    assert old("get", *follower.target, "a", "--wait-for", "1") == b"1"

    new("put", *root.target, "a", "2")  # A write with a token has an author.
    eventually(lambda: "format" in (old.status(*follower.target)["upstream_error"] or ""))
    assert old("get", *follower.target, "a") == b"1"

    follower.stop()
    follower = new.serve("follower", **settings)
    assert new("get", *follower.target, "a", "--wait-for", "2") == b"2"
    assert new.status(*follower.target)["snapshots_loaded"] == 0


def test_a_directory_goes_back_to_the_release_until_it_has_format_2(old, new):
    old("put", "--dir", "data", "a", "1")
    new("put", "--dir", "data", "b", "2")
    old("put", "--dir", "data", "c", "3")
    assert new.contents("--dir", "data") == {"a": "1", "b": "2", "c": "3"}

    new("put", "--dir", "data", "d", "4", "--ttl", "1h")
    assert "format version 2" in old.error("get", "--dir", "data", "a")
    assert new("get", "--dir", "data", "d") == b"4"
