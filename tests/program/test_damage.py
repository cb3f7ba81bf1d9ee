"""Damage, offline writes and lost followers, as an operator meets them."""

import json
import math
import random
import signal

from harness import eventually, freeze, json_lines


def flip(path, share):
    content = bytearray(path.read_bytes())
    content[int(len(content) * share)] ^= 0x40
    path.write_bytes(content)


def largest(directory, pattern):
    return max(directory.glob(f"data.*/{pattern}"), key=lambda path: path.stat().st_size)


def test_a_root_that_lost_writes_is_refused_by_every_command_until_it_is_repaired(qs):
    root = qs.serve("root")
    for number in range(1, 11):
        qs("put", *root.target, f"key{number}", "value")
    root.stop()
    log = largest(qs.directory / "root", "*.log")
    log.write_bytes(log.read_bytes()[:-50])

    for command in (["get", "key10"], ["verify"], ["export"], ["backup", "copy"], ["promote"]):
        message = qs.error(*command, "--dir=root")
        assert "is damaged" in message and "qs repair" in message, command
    assert "qs repair" in qs.error("serve", "--dir=root", "--listen=unix:root.sock")

    report = qs("repair", "--dir=root", code=1).decode()
    assert "saved 9 keys" in report and "may be missing: writes 10 to 10" in report
    assert len(qs.contents("--dir=root")) == 9
    assert qs("put", "--dir=root", "next", "") == b"11\n"
    assert qs("repair", "--dir=root") == b""


def test_a_damaged_replica_is_not_ready_until_it_has_mended_itself(qs):
    dice = random.Random(1)
    records = {f"key{i}": dice.randbytes(100).hex() for i in range(500)}
    root = qs.serve("root")
    qs("import", *root.target, "-", stdin=json_lines(records))
    qs.follow(root, "replica").stop()
    flip(largest(qs.directory / "replica", "*.sst"), 0.3)

    freeze(root.process)
    replica = qs.serve("replica", role="replica", upstream=root.address)
    assert "damaged" in qs.error("verify", *replica.target)
    assert b"is damaged" in replica.admin("/readyz").body
    assert replica.metric("qs_damaged") == 1 and replica.admin("/healthz").status == 200
    assert "checksum" in qs.status(*replica.target)["damage"]

    root.process.send_signal(signal.SIGCONT)
    replica.wait_until_ready()
    assert replica.metric("qs_repairs_total") == 1
    assert qs.contents(*replica.target) == records


def test_an_offline_write_keeps_the_last_servers_retention(qs):
    for name, retention, kept in (("long", "720h", True), ("short", "0s", False)):
        qs.serve(name, history_retention=retention).stop()
        for value in ("old", "new"):
            qs("put", f"--dir={name}", "key", value)

        def horizon_after_a_write(name=name):
            qs("import", f"--dir={name}", "-", stdin=json_lines({f"k{i}": "" for i in range(999)}))
            return qs.status(f"--dir={name}")["history_horizon"]

        assert horizon_after_a_write() == 0 if kept else eventually(horizon_after_a_write) > 0


def test_a_frozen_follower_falls_behind_and_is_listed_as_lost(qs):
    root = qs.serve("root")
    replica = qs.follow(root, "replica", "--name=frozen")

    def nodes():
        return list(map(json.loads, qs("topology", *root.target, "--json").splitlines()))

    eventually(lambda: len(nodes()) == 2)
    freeze(replica.process)
    qs("put", *root.target, "key", "value")
    assert nodes()[1]["lag_entries"] == 1
    eventually(lambda: nodes()[1]["lost"] and 'lost the follower "frozen"' in root.log())
    assert nodes()[1]["age_seconds"] > 5 and nodes()[1]["parent"] == nodes()[0]["id"]
    assert b"frozen  LOST replica, index 0, lag 1" in qs("topology", *root.target)

    root.process.kill()
    replica.process.send_signal(signal.SIGCONT)
    eventually(lambda: qs.status(*replica.target)["lag_entries"] is None)
    assert math.isnan(replica.metric("qs_lag_entries"))
    assert b"lag            unknown" in qs("status", *replica.target)
