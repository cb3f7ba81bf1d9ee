"""Reads of large values are not held up by a frozen upstream or by callers that pause."""

import base64
import random
import subprocess

import grpc
from harness import PATIENCE, eventually, freeze
from test_grpc import call  # noqa: F401 (a fixture)

LARGE = 16_000_000
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def put(qs, root, key, size=LARGE):
    value = base64.b64encode(random.Random(key).randbytes(size // 4 * 3))
    qs("put", *root.target, key, "-", stdin=value)
    return value


def test_a_proxy_serves_what_it_holds_while_large_misses_wait(qs):
    root = qs.serve("root")
    cached = put(qs, root, "cached", 2_000_000)
    put(qs, root, "missing")
    proxy = qs.follow(root, "proxy", cache_window="0s", fetch_timeout="1m")
    assert qs("get", *proxy.target, "cached") == cached
    eventually(lambda: proxy.metric("qs_value_bytes") > 0)
    freeze(root.process)
    connections = 'qs_connections{listener="grpc"}'
    for _ in range(6):
        qs.start("get", *proxy.target, "--timeout=1m", "missing", **QUIET)
    eventually(lambda: proxy.metric(connections, db=None) >= 6)
    eventually(lambda: proxy.metric("qs_fetch_bytes_in_flight") >= LARGE)
    assert qs("get", *proxy.target, "--timeout=10s", "cached") == cached


def test_paused_scans_give_way_and_then_go_on_at_their_index(qs):
    root = qs.serve("root")
    values = [put(qs, root, f"k{n}") for n in range(7)]
    scan = ("scan", *root.target, "--limit=6", "--timeout=30s")
    whole = qs(*scan)
    scans = [qs.start(*scan, stdout=subprocess.PIPE, bufsize=0) for _ in range(4)]
    beginnings = [paused.stdout.read(1) for paused in scans]
    assert qs("get", *root.target, "--timeout=10s", "k0") == values[0]
    eventually(lambda: "was not taking a reply" in root.log())
    qs("put", *root.target, "k5", "later")
    for paused, beginning in zip(scans, beginnings, strict=True):
        same = beginning + paused.stdout.read() == whole
        assert paused.wait(PATIENCE) == 0
        assert same


def test_a_stalled_caller_is_told_why_its_call_ended(qs, call):  # noqa: F811
    root = qs.serve("root")
    for n in range(7):
        put(qs, root, f"k{n}")
    scans = [call(root, "Scan") for _ in range(5)]
    eventually(lambda: "was not taking a reply" in root.log())
    errors = []
    for scan in scans:
        try:
            list(scan)
        except grpc.RpcError as error:
            errors.append(error.details())
    assert any("not taking a large reply while other reads waited" in e for e in errors), errors
