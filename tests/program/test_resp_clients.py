"""Real Redis clients read the same from qs as from a Redis that holds the same data."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import redis
from harness import PATIENCE, READER, json_lines
from resp import start_redis

DATA = {f"user:{n}": f"välue {n}" for n in range(30)}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, timeout=PATIENCE * 2, **options)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


@pytest.fixture
def sockets(qs):
    """Those of qs and of Redis."""
    qs("import", "--dir", "root", "-", stdin=json_lines(DATA))
    qs.serve("root", resp_listen="unix:q.sock")
    return str(qs.directory / "q.sock"), str(start_redis(qs, DATA))


@pytest.mark.parametrize("version", ["-2", "-3"])
def test_redis_cli(sockets, version):
    def read(path):
        cli = ("redis-cli", version, "--no-raw", "-s", path)
        script = b"get user:1\nmget user:2 no\nttl user:1\nmulti\nget user:3\ndbsize\nexec\n"
        env = os.environ | {"REDISCLI_AUTH": READER}
        keys = run(*cli, "--scan", "--pattern", "user:2*", env=env)
        return run(*cli, input=script, env=env), sorted(keys.split())

    ours, theirs = map(read, sockets)
    assert ours == theirs and b"(integer) 30" in ours[0] and len(ours[1]) == 11


def test_redis_py(sockets):
    def read(client):
        replies = [client.ping(), client.get("user:1"), client.mget("user:2", "no")]
        replies += [sorted(client.scan_iter("user:1*")), client.info()["loading"]]
        for transaction in (True, False):
            pipeline = client.pipeline(transaction).get("no").exists("user:1").ttl("user:1")
            replies += pipeline.strlen("user:1").type("user:1").dbsize().execute()
        return replies

    ours, theirs = (redis.Redis(unix_socket_path=path, password=READER) for path in sockets)
    assert read(ours) == read(theirs)
    with pytest.raises(redis.ReadOnlyError):
        ours.set("k", "v")
    with pytest.raises(redis.AuthenticationError):
        redis.Redis(unix_socket_path=sockets[0]).get("user:1")


def test_node_redis_and_ioredis(sockets):
    modules = os.environ.get("QS_TEST_NODE_MODULES")
    if not modules:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("no Redis clients for Node.js: install npm, or set QS_TEST_NODE_MODULES")
    script = Path(__file__).with_name("redis_clients.js")
    env = os.environ | {"NODE_PATH": modules}
    ours, theirs = (json.loads(run("node", script, READER, path, env=env)) for path in sockets)
    assert ours == theirs and ours[0][1] == DATA["user:1"]


def test_tls_with_client_certificates(qs):
    qs.certificate("ca")
    qs.certificate("node", "ca")
    value = os.urandom(5 << 20)
    qs("put", "--dir", "root", "k", "-", stdin=value)
    tls = {"tls_cert": "node.pem", "tls_key": "node.key", "tls_client_ca": "ca.pem"}
    host, port = qs.serve("root", resp_listen="0", token_file=None, **tls).resp_address.split(":")

    def client(**options):
        return redis.Redis(
            host, int(port), ssl=True, ssl_ca_certs=qs.directory / "ca.pem", **options
        )

    known = client(ssl_certfile=qs.directory / "node.pem", ssl_keyfile=qs.directory / "node.key")
    assert known.mget("k", *["x" * 100] * 1000) == [value] + [None] * 1000
    for stranger in (client(), redis.Redis(host, int(port))):
        with pytest.raises(redis.ConnectionError):
            stranger.get("k")
