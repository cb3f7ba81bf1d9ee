"""Roots on a real etcd, and commands with several servers."""

import json
import os
import socket
import subprocess
from contextlib import closing

import pytest
from harness import connect, eventually
from test_fleet import consul  # noqa: F401


@pytest.fixture
def etcd(qs):
    """The address of a running member."""
    binary = os.environ.get("QS_TEST_ETCD")
    if not binary:
        assert not os.environ.get("CI"), "QS_TEST_ETCD must name an etcd binary"
        pytest.skip("set QS_TEST_ETCD to an etcd binary, or run scripts/test.sh")
    # Bound but not listening, they keep the ports for etcd.
    with socket.socket() as client, socket.socket() as peer:
        for port in client, peer:
            port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            port.bind(("127.0.0.1", 0))
        url, peer_url = (f"http://127.0.0.1:{port.getsockname()[1]}" for port in (client, peer))
        command = [binary, "--heartbeat-interval=20", "--election-timeout=100"]
        command += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        command += [f"--listen-peer-urls={peer_url}", f"--initial-advertise-peer-urls={peer_url}"]
        command += [f"--initial-cluster=default={peer_url}"]
        qs.started.append(subprocess.Popen(command, cwd=qs.directory, stderr=subprocess.DEVNULL))
        yield url.removeprefix("http://")


def test_a_root_moves_onto_etcd_is_joined_and_is_outlived(qs, etcd):
    qs("put", "--dir", "a", "before", "1")
    a = qs.serve("a", "--insecure", etcd=f"{etcd},http://{etcd}")
    eventually(lambda: "in step with etcd" in a.log())
    b = qs.serve("b", "--insecure", etcd=etcd).wait_until_ready()
    eventually(lambda: b"etcd at" in qs("status", *b.target))
    assert "loaded a snapshot" in b.log()

    both = ("--server", a.address, "--server", b.address, "--token-file", "tokens")
    qs("put", *both, "during", "2")
    a.process.kill()
    a.process.wait()
    qs("put", *both, "after", "3")
    listed = ("--server", f"{a.address}, {b.address}", "--token-file", "tokens")
    assert qs.contents(*listed) == {"before": "1", "during": "2", "after": "3"}

    b.stop()
    assert json.loads(qs("status", "--dir", "b", "--json"))["index"] == 3
    assert "promote" in qs.error("put", "--dir", "b", "alone", "4")
    qs("promote", "--dir", "b")
    qs("put", "--dir", "b", "alone", "4")


def test_an_empty_root_starts_no_database_on_an_etcd_that_holds_none(qs, etcd):
    empty = qs.serve("empty", "--insecure", etcd=etcd)
    eventually(lambda: "qs init" in empty.log())
    assert empty.admin("/readyz").status == 503

    qs("init", "--dir", "first")
    qs.serve("first", "--insecure", etcd=etcd)
    empty.wait_until_ready()
    assert qs("put", *empty.target, "joined", "1").strip() == b"1"


def test_a_root_finds_etcd_in_consul_and_remembers_it(qs, etcd, consul):  # noqa: F811
    host, port = etcd.split(":")
    service = json.dumps({"Name": "etcd", "Address": host, "Port": int(port)})

    def send(path, body=None):
        try:
            with closing(connect(consul)) as agent:
                agent.request("PUT", f"/v1/agent/service/{path}", body)
                return agent.getresponse().status == 200
        except OSError:
            return False

    settings = {"etcd": "consul://etcd", "consul": f"http://{consul}"}
    qs("init", "--dir", "root")
    root = qs.serve("root", "--insecure", **settings)
    eventually(lambda: send("register", service))
    root.wait_until_ready()
    qs("put", *root.target, "found", "1")
    root.stop()

    def listed():
        with closing(connect(consul)) as agent:
            agent.request("GET", "/v1/health/service/etcd")
            return json.load(agent.getresponse())

    eventually(lambda: send("deregister/etcd"))
    eventually(lambda: listed() == [])
    root = qs.serve("root", "--insecure", **settings)
    eventually(lambda: "in step with etcd" in root.log())
    assert qs("put", *root.target, "remembered", "2").strip() == b"2"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--etcd", "127.0.0.1:2379"], "etcd needs etcd-ca"),
        (["--etcd", ",", "--insecure"], "etcd names no address"),
        (["--etcd", "consul://a/b", "--insecure"], "not a service name"),
        (["--etcd", "127.0.0.1", "--insecure"], "not an address"),
        (["--etcd", "127.0.0.1:1", "--insecure", "--etcd-server-name", "e"], "needs the authority"),
        (["--etcd-prefix", "/site"], "etcd-prefix needs etcd"),
    ],
)
def test_etcd_settings_that_cannot_work_are_refused(qs, flags, message):
    assert message in qs.error("serve", "--check", "--dir", "a", "--listen", "unix:s", *flags)
