"""The commands other than import, export and serve."""

import json
import re
import shlex
import signal
import subprocess
import time

import pytest
from harness import PATIENCE, freeze, json_lines

DIR = ("--dir", "data")


def test_get_returns_the_exact_bytes(qs, target):
    every_byte = bytes(range(256)) + b"\r\n"
    assert qs("put", *target, "binary", "-", stdin=every_byte) == b"1\n"
    assert qs("get", *target, "binary") == every_byte


@pytest.mark.parametrize(
    "text", ["", "[a,b]", "{}", "-5", "-h", "--db=", "++", "%%", "get", '"q"', "a=b"]
)
def test_an_argument_is_only_text(qs, text):
    key = text or "empty"
    qs("put", *DIR, "--", key, text)
    assert qs.contents(*DIR) == {key: text}


def test_absent_is_1_and_an_error_is_2(qs, target):
    qs("put", *target, "k", "v")
    assert qs("del", *target, "k") == b"2\n"
    assert qs("get", *target, "k", code=1) == b""
    assert qs("history", *target, "never", code=1) == b""
    qs("del", *target, "k", code=1)
    assert "99" in qs.error("get", *target, "k", "--at", "99")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("get", "k"), "--dir DIR or --server ADDR"),
        (("get", "k", *DIR), "data"),
        (("revert", "1", *DIR), "data"),
        (("get", "k", *DIR, "--server", "127.0.0.1:1"), "excludes"),
        (("get", "k", *DIR, "--at", "-1"), "--at"),
        (("put", "k", *DIR), "VALUE is required"),
        (("put", "k", "-x", *DIR), 'did not expect "-x"'),
        (("put", *DIR, "k", "-hello"), 'did not expect "-hello"'),
        (("put", *DIR, "k", "-h"), 'did not expect "-h"'),
        (("get", *DIR, "-host"), 'did not expect "-host"'),
        (("del", "k", *DIR), "data"),
        (("put", "k", "v", *DIR, "--if-index", "3"), "data"),
        (("verify", *DIR, "--against", ""), "--against: it is empty"),
        (("verify", *DIR, "--against-dir="), "--against-dir: it is empty"),
        (("put", "", "v", *DIR), "key"),
        (("put", "k" * 4097, "v", *DIR), "4097"),
        (("put", "k", "v", *DIR, "--db", "a/../b"), "--db"),
        (("restore", "copy", "--server", "127.0.0.1:1"), "--dir"),
        (("frobnicate",), "frobnicate"),
    ],
)
def test_a_refused_command_names_the_cause_and_creates_nothing(qs, args, cause):
    assert cause in qs.error(*args)
    assert not (qs.directory / "data").exists()


def test_the_largest_value_fits_and_one_byte_more_does_not(qs):
    largest = b"x" * (16 << 20)
    qs("put", *DIR, "k", "-", stdin=largest)
    assert "16MiB" in qs.error("put", *DIR, "k", "-", stdin=largest + b"x")
    assert qs("get", *DIR, "k") == largest


def test_a_full_disk_under_standard_output_is_an_error(qs):
    qs("put", *DIR, "k", "v")
    with open("/dev/full", "wb") as full:
        process = qs.start("export", *DIR, stdout=full, stderr=subprocess.PIPE)
    assert process.wait(PATIENCE) == 2
    assert b"No space left" in process.stderr.read()


def test_a_conditional_write(qs, target):
    qs("put", *target, "k", "first", "--if-index", "0")
    qs.error("put", *target, "k", "second", "--if-index", "0")
    qs.error("del", *target, "k", "--if-index", "7")
    qs("put", *target, "k", "third", "--if-index", "1")
    assert qs.contents(*target) == {"k": "third"}


def test_scan_selects_keys_and_keeps_each_on_one_line(qs, target):
    qs("import", *target, "-", stdin=json_lines({"a": "1", "b/1": "x\n\x1b[2J\\", "b/2": "é"}))
    assert qs("scan", *target, "b/").decode() == "b/1\tx\\n\\x1b[2J\\\\\nb/2\té\n"
    assert qs("scan", *target, "--keys-only", "--limit", "2") == b"a\nb/1\n"
    line = qs("scan", *target, "--json", "--begin", "a", "--end", "b")
    assert json.loads(line) == {"key": "a", "value": "1", "index": 1}
    assert qs("scan", *target, "--keys-only", "--reverse", "--end", "b/2") == b"b/1\na\n"


def test_first_prints_the_earliest_key_that_exists(qs, target):
    qs("import", *target, "-", stdin=json_lines({"a": "1", "b": "x\n", "[a,b]": "list"}))
    assert qs("first", *target, "none", "b", "a") == b"b\tx\\n\n"
    assert qs("first", "none", "[a,b]", *target) == b"[a,b]\tlist\n"
    line = qs("first", *target, "--json", "--", "-x", "a")
    assert json.loads(line) == {"key": "a", "value": "1", "index": 1}
    assert qs("first", *target, "none", "other", code=1) == b""
    qs("first", *target, code=2)
    qs("put", *target, "--", "++", "plus")
    assert qs("first", *target, "--", "none", "++") == b"++\tplus\n"
    qs("first", *target, "none", "++", code=2)


def test_history_diff_and_revert(qs, target):
    qs("put", *target, "k", "good")
    qs("put", *target, "k", "bad")
    qs("del", *target, "k")
    assert qs("get", *target, "k", "--at", "1") == b"good"
    versions = [b" ".join(v.split(b"\t")[:4]) for v in qs("history", *target, "k").splitlines()]
    assert versions == [b"3 del k ", b"2 put k bad", b"1 put k good"]
    assert qs("diff", *target, "1", "2", code=1) == b"-\tk\tgood\n+\tk\tbad\n"
    assert json.loads(qs("diff", *target, "1", "--json", code=1)) == {"key": "k", "before": "good"}
    assert qs("revert", *target, "2", "3") == b"4\n"
    assert qs("diff", *target, "1") == b""


def test_watch_follows_and_resumes_from_its_cursor(qs, root):
    qs("put", *root.target, "p/a", "1")
    watch = qs.start("watch", *root.target, "p/", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert [watch.stdout.readline() for _ in range(2)] == [b"1\tput\tp/a\t1\n", b"1\tsynced\n"]
    qs("put", *root.target, "other", "x")
    qs("del", *root.target, "p/a")
    assert watch.stdout.readline() == b"3\tdel\tp/a\n"
    watch.send_signal(signal.SIGINT)
    assert watch.wait(PATIENCE) == 0
    cursor = re.search(r"--after (\S+)", watch.stderr.read().decode())[1]

    qs("put", *root.target, "p/b", "2")
    root.stop()
    resumed = qs("watch", "--dir", "root", "p/", "--after", cursor, "--json")
    assert json.loads(resumed) == {"index": 4, "event": "put", "key": "p/b", "value": "2"}


def test_watching_a_directory_outlasts_a_slow_run_of_other_writes(qs):
    qs("put", *DIR, "p/first", "1")
    for part in range(10):
        qs("import", *DIR, "-", stdin=json_lines({f"{part}{n:099}": "" for n in range(20_000)}))
    qs("put", *DIR, "p/last", "2")
    watch = qs.start("watch", *DIR, "p/", "--after", "0", stdout=subprocess.PIPE)
    assert b"p/first" in watch.stdout.readline()
    for _ in range(3):  # The pauses stand in for a slow disk.
        freeze(watch)
        time.sleep(0.3)
        watch.send_signal(signal.SIGCONT)
        time.sleep(0.002)
    assert watch.wait(PATIENCE) == 0
    assert b"p/last" in watch.stdout.read()


def test_watching_a_directory_that_never_caught_up_is_an_error(qs):
    qs.serve("replica", role="replica", upstream="unix:nobody.sock").stop()
    assert "not ready" in qs.error("watch", "--dir", "replica")


def test_status_is_one_flat_object(qs, target):
    qs("put", *target, "k", "v")
    status = json.loads(qs("status", *target, "--json"))
    wanted = {"role": "root", "index": 1, "ready": True, "age_seconds": 0, "keys": 1}
    assert wanted.items() <= status.items()
    assert {"generation", "disk_bytes", "upstream", "replicas", "children"} <= status.keys()
    assert not any(isinstance(value, dict | list) for value in status.values())
    assert re.search(rb"^index +1$", qs("status", *target), re.MULTILINE)


def test_backup_restore_and_verify(qs, target):
    qs("put", *target, "k", "v")
    generation = json.loads(qs("status", *target, "--json"))["generation"]
    qs("backup", *target, "copy")
    qs("verify", *target, "--against-dir", "copy")
    qs("put", *target, "later", "v")
    qs("restore", "copy", "--dir", "restored")
    assert qs.contents("--dir", "restored") == {"k": "v"}
    assert json.loads(qs("status", "--dir", "restored", "--json"))["generation"] == generation + 1
    assert "restored" in qs.error("restore", "copy", "--dir", "restored")


def test_verify_tells_different_data_apart(qs):
    qs("put", *DIR, "k", "one")
    qs("put", "--dir", "other", "k", "two")
    first, second = qs("verify", *DIR, "--against-dir", "other", code=1).splitlines()
    assert first.split()[0] != second.split()[0]
    assert qs("verify", *DIR).splitlines() == [first]


def test_verify_finds_a_named_database_in_a_shared_directory_or_a_backup(qs):
    named = (*DIR, "--db", "dns")
    qs("put", *named, "k", "v")
    qs("backup", *named, "copy")
    qs("verify", *named, "--against-dir", "copy")
    qs("put", "--dir", "other", "k", "default")
    qs("put", "--dir", "other", "--db", "flags", "k", "flags")
    assert "dns" in qs.error("verify", *named, "--against-dir", "other")
    qs("backup", *named, "other/databases/dns")
    qs("verify", *named, "--against-dir", "other")


def test_a_promoted_replica_takes_writes(qs, root):
    qs("put", *root.target, "k", "v")
    replica = qs.follow(root, "replica")
    qs("verify", *root.target, "--against", replica.address)
    assert "root" in qs.error("put", *replica.target, "k", "refused")
    replica.stop()
    assert qs("get", "--dir", "replica", "k") == b"v"
    assert "replica" in qs.error("put", "--dir", "replica", "k", "refused")
    qs("promote", "--dir", "replica")
    assert qs("put", "--dir", "replica", "k", "accepted") == b"2\n"


@pytest.mark.parametrize("order", [["default", "a", "a/b"], ["a/b", "a", "default"]])
def test_named_databases_share_a_directory(qs, order):
    for name in order:
        qs("put", *DIR, "--db", name, "k", name)
    assert qs("get", *DIR, "k") == b"default"
    server = qs.serve("data", *(f"--db={name}" for name in order))
    for name in order:
        assert qs("get", *server.target, "--db", name, "k") == name.encode()


def test_a_flag_overrides_both_target_variables(qs, root):
    qs("put", "k", "embedded", env={"QS_DIR": "data"})
    served = {"QS_SERVER": root.address, "QS_TOKEN_FILE": "tokens"}
    qs("put", "k", "served", env=served)
    assert qs("get", *DIR, "k", env=served) == b"embedded"
    assert qs("get", *root.target, "k", env={"QS_DIR": "data"}) == b"served"


def test_working_set(qs):
    # Each of 1,000 keys is read three times running, so any cache at all hits twice in three.
    keys = [f"key {number}" for number in range(1000) for _ in range(3)]
    qs.file("clean.log", "\n".join(keys))
    qs.file("windows.log", "\ufeff" + "\r\n".join(keys) + "\r\n\r\n")
    curve = json.loads(qs("working-set", "clean.log", "--json"))
    assert json.loads(qs("working-set", "windows.log", "--json")) == curve
    ratios = {point["share"]: point["hit_ratio"] for point in curve}
    assert {0.01, 0.05, 0.2} <= ratios.keys()
    assert ratios[1] == pytest.approx(2 / 3)
    table = qs("working-set", "clean.log").decode()
    assert "3000 reads of 1000 keys" in table
    assert re.search(r"100% +1000 +66.7%  \|#{30} {15}\|", table)
    assert "empty" in qs.error("working-set", "-")


def test_every_help_has_an_example_of_its_own_flags(qs):
    overview = qs("--help").decode()
    assert "Example:" in overview
    assert qs("-h").decode() == overview
    assert qs("put", "-h") == qs("put", "--help")
    commands = re.findall(r"^  ([a-z-]+)  ", overview.split("Subcommands:")[1], re.MULTILINE)
    assert {"init", "put", "serve"} <= set(commands)
    for command in commands:
        options, examples = qs(command, "--help").decode().split("Example:\n")
        words = shlex.split(examples.split("\n\n")[0])
        assert words[:2] == ["qs", command]
        assert all(word in options for word in words if word.startswith("--"))
