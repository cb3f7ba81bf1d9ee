"""A change of root, as an operator makes it."""

from harness import eventually


def test_a_root_is_replaced_and_rejoins(qs):
    old = qs.serve("old").wait_until_ready()
    qs("put", *old.target, "k", "shared")
    heir = qs.follow(old, "replica")
    old.stop()
    qs("put", "--dir", "old", "only", "here")
    qs("promote", *heir.target)
    assert qs.status(*heir.target)["role"] == "root"

    old = qs.serve("old").wait_until_ready()
    both = ("--server", f"{old.address},{heir.address}", "--token-file", "tokens")
    qs("put", *both, "k", "new")
    assert qs("get", *heir.target, "k") == b"new"
    assert "deposed by generation 2" in qs.error("put", *old.target, "k", "lost")
    assert old.metric("qs_deposed_by") == 2
    assert b"deposed" in qs("status", *old.target)
    assert "deposed" in old.log()
    old.stop()
    assert "deposed" in qs.error("put", "--dir", "old", "k", "lost")

    old = qs.serve("old", role="replica", upstream=heir.address)
    eventually(lambda: qs.status(*old.target)["generation"] == 2)
    assert "set-aside.1.2" in old.log()
    qs("import", *heir.target, "old/set-aside.1.2/puts.jsonl")
    assert qs("get", *old.target, "--wait-for", "3", "only") == b"here"

    heir.stop()
    flags = ("--dir", "replica", "--listen", "unix:qs.sock", "--token-file", "tokens")
    assert "promoted" in qs.error("serve", *flags, "--role", "replica", "--upstream", old.address)


def test_a_long_poll_tells_two_restores_apart(qs):
    qs("put", "--dir", "data", "k", "v")
    qs("backup", "--dir", "data", "copy")
    for name in ("one", "two"):
        qs("restore", "copy", "--dir", name)
    other = qs.status("--dir", "one")["generation_id"]
    two = qs.serve("two").wait_until_ready()
    own = qs.status(*two.target)["generation_id"]
    assert own != other

    held = two.begin_get(f"/v1/current?after=1&generation={own}")
    eventually(lambda: two.metric("qs_http_long_polls") == 1)
    assert two.get(f"/v1/current?after=1&generation={other}").json()["generation_id"] == own
    assert two.metric("qs_http_long_polls") == 1
    held.close()


def test_the_deletes_that_are_set_aside_are_not_those_of_expired_keys(qs):
    for key in "lease", "doomed":
        qs("put", "--dir", "old", key, "v")
    qs("backup", "--dir", "old", "backup")
    qs("restore", "backup", "--dir", "heir")
    qs("put", "--dir", "old", "lease", "v", "--ttl", "1ms")
    qs("del", "--dir", "old", "doomed")
    assert qs.contents("--dir", "old") == {}

    heir = qs.serve("heir").wait_until_ready()
    old = qs.serve("old", role="replica", upstream=heir.address)
    eventually(lambda: "set-aside.1.5" in old.log())
    deletes = (qs.directory / "old/set-aside.1.5/deletes.jsonl").read_text()
    assert deletes == '{"index":5,"key":"doomed"}\n'
