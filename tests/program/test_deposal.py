"""Who may depose a root, and what a deposed root still does."""

import json

import pytest
from harness import READER, WRITER, eventually, json_lines


@pytest.fixture
def old(qs):
    qs.file("read.token", f"{READER}\n")
    qs.file("write.token", f"{WRITER} read,write\n")
    server = qs.serve("old").wait_until_ready()
    qs("put", *server.target, "k", "shared")
    return server


def restored(qs, old, name, *flags, **settings):
    """A root of a later generation, which knows nothing of `old`."""
    qs("backup", *old.target, f"{name}.backup")
    qs("restore", f"{name}.backup", "--dir", name, *flags)
    return qs.serve(name, **settings).wait_until_ready()


def at(*servers, token="tokens"):
    return ("--server", ",".join(server.address for server in servers), "--token-file", token)


def depose(qs, old, new):
    eventually(lambda: qs.run("put", *at(old, new), "k", "new") and old.metric("qs_deposed_by"))


def refusals(server):
    lines = server.admin("/metrics").body.decode().splitlines()
    return sum(float(x.split()[-1]) for x in lines if x.startswith("qs_refused_credentials"))


def test_a_deposed_root_serves_only_its_status(qs, old):
    follower = qs.follow(old, "replica")
    new = restored(qs, old, "new")
    depose(qs, old, new)
    assert old.admin("/readyz").status == 503
    assert b"deposed" in old.admin("/readyz").body
    for path in ("/v1/kv/k", "/v1/scan", "/v1/current"):
        assert old.get(path).status == 503
    for command in (["get", "k"], ["export"], ["backup", "copy", "--timeout", "1s"]):
        assert "deposed by generation 2" in qs.error(*command, *old.target)
    eventually(lambda: "deposed" in follower.log())
    assert qs.status(*old.target)["generation"] == 1
    qs("import", *at(old, new), "-", "--sync", "k", stdin=json_lines({"k": "shared"}))
    assert qs("get", *new.target, "k") == b"shared"

    old.stop()
    assert qs("get", "--dir", "old", "k") == b"shared"
    qs("backup", "--dir", "old", "dead")
    qs("restore", "dead", "--dir", "again")
    assert qs.status("--dir", "again")["generation"] == 3
    qs("put", "--dir", "again", "k", "leads")


def test_a_reader_passes_over_a_root_that_nobody_has_told(qs, old):
    new = restored(qs, old, "new")
    qs("put", *new.target, "k", "new")
    both = at(old, new, token="read.token")
    # A survey that is slow under load is not waited for.
    eventually(lambda: qs("get", *both, "k") == b"new")
    copies = (f"copy{i}" for i in range(1000))

    def backup_is_new():
        qs("backup", *both, copy := next(copies))
        return qs.contents("--dir", copy) == {"k": "new"}

    eventually(backup_is_new)
    assert old.metric("qs_deposed_by") == 0
    assert refusals(old) == refusals(new) == 0


def test_a_root_is_deposed_by_its_archive(qs):
    url = f"file://{qs.directory}/archive"
    old = qs.serve("old", archive=url).wait_until_ready()
    qs("put", *old.target, "k", "shared")
    eventually(lambda: list((qs.directory / "archive").rglob("CURRENT")))
    qs("restore", url, "--dir", "new")
    qs.serve("new", archive=url)
    eventually(lambda: old.metric("qs_deposed_by") == 2)
    eventually(lambda: "told by its archive" in old.log())


def test_an_implausible_generation_is_refused(qs, old):
    step = str(2**32 + 1)
    qs("backup", *old.target, "backup")
    greatest = ("--min-generation", str(2**64 - 1))
    assert "implausible" in qs.error("restore", "backup", "--dir", "far", *greatest)
    assert "implausible" in qs.error("promote", *old.target, *greatest)

    far = restored(qs, old, "far", "--min-generation", step)
    qs("promote", *far.target, "--min-generation", str(2**33))
    qs("put", *at(old, far), "k", "ours")
    assert qs("get", *old.target, "k") == b"ours"
    qs.follow(old, "replica").stop()
    replica = qs.serve("replica", role="replica", upstream=far.address)
    eventually(lambda: "implausible" in replica.log())

    # The largest step that deposes can be undone.
    replica.stop()
    depose(qs, old, restored(qs, old, "near", "--min-generation", step))
    qs("promote", *old.target)
    replica = qs.follow(old, "replica")
    eventually(lambda: qs.status(*replica.target)["generation"] == 2**32 + 2)


def test_a_node_that_grants_only_reading_is_believed_but_deposes_nobody(qs, old):
    qs.file("weak.tokens", f"{WRITER}\n")
    follower = qs.follow(old, "replica")
    follower.stop()
    copy = restored(qs, old, "copy", token_file="weak.tokens")
    eventually(lambda: qs.run("put", *at(old, copy), "k", "lost", code=None).returncode == 2)
    witness = qs.serve("witness", role="replica", upstream=copy.address, token_file="weak.tokens")
    witness.wait_until_ready()
    qs("get", *at(old, witness), "k")
    assert refusals(witness) == 0
    eventually(lambda: qs.run("put", *at(old, witness), "k", "lost", code=None).returncode == 2)

    flags = ("--upstream", old.address)
    follower = qs.serve("replica", *flags, role="replica", upstream=copy.address)
    eventually(lambda: qs.status(*follower.target)["generation"] == 2)
    copy.stop()
    eventually(lambda: "has replaced" in follower.log())
    assert old.metric("qs_deposed_by") == 0


def test_a_follower_that_may_write_at_both_deposes(qs, old):
    new = restored(qs, old, "new")
    qs.serve("replica", "--upstream", old.address, role="replica", upstream=new.address)
    eventually(lambda: old.metric("qs_deposed_by") == 2)


def test_a_promoted_node_sends_only_its_upstream_token(qs, old):
    qs.file("upstream.token", f"{READER}\n")
    heir = qs.follow(old, "replica", upstream_token_file="upstream.token")
    qs("promote", *heir.target)
    eventually(lambda: refusals(old) >= 3)
    assert old.metric("qs_deposed_by") == 0
    assert heir.log().count("write there, or stop the old root") == 1
    qs.file("upstream.token", f"{WRITER}\n")
    eventually(lambda: old.metric("qs_deposed_by") == 2)


def test_the_manual_recovers_the_quick_start(qs, old):
    heir = qs.follow(old, "replica", token_file="read.token")
    old.stop()
    qs.error("promote", *at(heir, token="write.token"))
    heir.stop()
    heir = qs.follow(old, "replica", upstream_token_file="write.token")
    writer = at(heir, token="write.token")
    qs("promote", *writer)
    qs("put", *writer, "k", "new")
    old = qs.serve("old", listen=old.address)
    eventually(lambda: old.metric("qs_deposed_by") == 2)


def test_news_from_a_second_level_reaches_the_root(qs, old):
    qs.file("upstream.token", f"{READER}\n")
    middle = qs.follow(old, "replica", upstream_token_file="upstream.token")
    leaf = qs.serve("leaf", role="replica", upstream=middle.address).wait_until_ready()
    qs("promote", *leaf.target)
    eventually(lambda: "it is not a root" in leaf.log())
    assert "told the former parent" not in leaf.log()
    qs.file("upstream.token", f"{WRITER}\n")
    eventually(lambda: old.metric("qs_deposed_by") == 2)
    eventually(lambda: "told the former parent" in leaf.log())


def test_promote_takes_every_database_once(qs):
    flags = ("--db", "default", "--db", "x")
    heir = qs.follow(qs.serve("old", *flags).wait_until_ready(), "replica", *flags)

    def generations(*target):
        return [qs.status(*target, "--db", name)["generation"] for name in ("default", "x")]

    environment = {"QS_SERVER": heir.address, "QS_TOKEN_FILE": "tokens"}
    assert "--server" in qs.error("promote", env=environment)
    qs("promote", *heir.target, "--db", "x")
    assert generations(*heir.target) == [1, 2]
    qs("promote", *heir.target)
    assert generations(*heir.target) == [2, 2]
    heir.stop()
    qs("promote", "--dir", "replica", env=environment)
    assert generations("--dir", "replica") == [3, 3]


def test_a_replica_keeps_the_writes_that_the_new_root_lacks(qs, old):
    new = restored(qs, old, "new")
    replica = qs.follow(old, "replica")
    qs("put", *old.target, "only", "old")
    qs("get", *replica.target, "only", "--wait-for", "2")
    replica.stop()
    replica = qs.follow(new, "replica")
    eventually(lambda: qs.status(*replica.target)["generation"] == 2)
    kept = (qs.directory / "replica/set-aside.replica/puts.jsonl").read_text()
    assert json.loads(kept) == {"index": 2, "key": "only", "value": "old"}

    newer = restored(qs, new, "newer")
    qs("put", *new.target, "only", "new")
    qs("get", *replica.target, "only", "--wait-for", "2")
    replica.stop()
    replica = qs.follow(newer, "replica")
    eventually(lambda: qs.status(*replica.target)["generation"] == 3)
    assert (qs.directory / "replica/set-aside.replica/puts.jsonl").read_text() == kept
    assert '"new"' in (qs.directory / "replica/set-aside.replica-2/puts.jsonl").read_text()
