"""Discovery, relays and the topology, as an operator uses them."""

import itertools
import json
import os
import signal
import socket
import subprocess
from contextlib import ExitStack

import pytest
from harness import eventually, request
from s3 import Forwarder

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture
def consul(qs):
    """The HTTP address of a real Consul server."""
    program = os.environ.get("QS_TEST_CONSUL")
    if not program:
        assert os.environ.get("CI") != "true", "CI must run this test"
        pytest.skip("QS_TEST_CONSUL names no Consul program")
    with ExitStack() as reserved:
        ports = {"grpc": -1, "dns": -1, "serf_wan": -1}
        for name in ("http", "server", "serf_lan"):
            # Bound but not listening, which keeps the port for Consul alone.
            holder = reserved.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            ports[name] = holder.getsockname()[1]
        config = {"ports": ports, "bind_addr": "127.0.0.1", "disable_update_check": True}
        command = [
            program,
            "agent",
            "-dev",
            "-config-file",
            qs.file("consul.json", json.dumps(config)),
        ]
        qs.started.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        yield f"127.0.0.1:{ports['http']}"


def test_servers_register_are_found_and_deregister_when_draining(qs, consul):
    url = f"http://{consul}"
    root = qs.serve("root", register="qs", consul=url)
    replica = qs.serve(
        "replica",
        role="replica",
        upstream="consul://qs",
        register="qs",
        consul=url,
        shutdown_drain="1h",
    ).wait_until_ready()

    def instances(query=""):
        found = request(consul, f"/v1/health/service/qs{query}", {}).json()
        return {f"127.0.0.1:{instance['Service']['Port']}" for instance in found}

    eventually(lambda: instances("?passing=1") == {root.address, replica.address})
    anywhere = ("--server", "consul://qs", "--consul", url, "--token-file", "tokens")
    index = qs("put", *anywhere, "key", "value").decode().strip()
    assert qs("get", *replica.target, "key", "--wait-for", index) == b"value"

    replica.process.send_signal(signal.SIGTERM)
    eventually(lambda: instances() == {root.address})
    assert replica.process.poll() is None


def test_a_wan_address_is_registered(qs, consul):
    root = qs.serve("root", register="qs", consul=f"http://{consul}", advertise_wan="127.0.0.2:7")
    eventually(lambda: "registered with Consul" in root.log())
    (service,) = request(consul, "/v1/agent/services", {}).json().values()
    for tag in ("wan", "wan_ipv4"):
        assert service["TaggedAddresses"][tag] == {"Address": "127.0.0.2", "Port": 7}


def test_a_hundred_datacenters_cost_a_few_cached_requests(qs, root, request):
    host, port = root.address.split(":")
    # As an agent with translate_wan_addrs shows an instance that has its remote node's address.
    instance = {
        "Node": {"Address": host, "TaggedAddresses": {"lan": "127.0.0.9", "wan": host}},
        "Service": {"Address": "127.0.0.9", "Port": int(port)},
        "Checks": [{"Status": "passing"}],
    }

    def answer(exchange):
        found = [instance] if exchange.path.endswith("dc=dc99") else []
        sites = [f"dc{i}" for i in range(100)]
        exchange.status = 200
        exchange.body = json.dumps(sites if exchange.name == "datacenters" else found).encode()

    agent = Forwarder(None)
    request.addfinalizer(agent.close)
    agent.before = answer
    proxy = qs.serve(
        "proxy",
        role="proxy",
        upstream="consul://qs",
        consul=f"http://{agent.address}",
        discovery_refresh="100ms",
    ).wait_until_ready()
    eventually(lambda: sum(e.name == "datacenters" for e in agent.log) > 16)
    proxy.stop()
    assert all("?cached" in exchange.path for exchange in agent.log)
    starts = [i for i, exchange in enumerate(agent.log) if exchange.name == "datacenters"]
    assert starts[1] == 101
    assert max(b - a for a, b in itertools.pairwise(starts[1:])) <= 11
    assert len({exchange.path for exchange in agent.log[starts[1] :]}) == 101


def test_checking_the_settings_asks_consul_nothing(qs, request):
    agent = Forwarder(None)
    request.addfinalizer(agent.close)
    agent.fail_with(503)
    flags = ["--dir=proxy", "--listen=unix:qs.sock", "--role=proxy"]
    flags += [f"--consul=http://{agent.address}"]
    # A look-up would race with the end of its check, so it is given many chances.
    flags += [f"--upstream=consul://qs{n}" for n in range(200)]
    qs("serve", "--check", *flags)
    assert agent.log == []


def test_topology_draws_the_tree_and_keeps_names_as_text(qs):
    root = qs.serve("root", "--name", "top")
    replica = qs.follow(root, "replica", "--name", "middle")
    qs.follow(replica, "proxy", "--name", 'leaf"\x1b[31m')
    eventually(lambda: b"leaf" in qs("topology", *root.target))

    lines = qs("topology", *root.target).decode().splitlines()
    assert lines[0] == "top  root, index 0"
    assert lines[1].startswith("└─ middle  replica, index 0, lag 0, age ")
    assert lines[2].startswith('   └─ leaf"\\x1b[31m  proxy, index 0, lag 0, age ')
    assert "round trip" in lines[2]

    command = ["dot", "-Tjson"]
    drawn = subprocess.run(
        command, input=qs("topology", *root.target, "--dot"), capture_output=True, check=True
    )
    graph = json.loads(drawn.stdout)
    names = [
        next(op["text"] for op in node["_ldraw_"] if "text" in op) for node in graph["objects"]
    ]
    assert names == ["top", "middle", 'leaf"\\x1b[31m']
    assert [(edge["tail"], edge["head"]) for edge in graph["edges"]] == [(0, 1), (1, 2)]


def test_a_traced_miss_goes_through_a_relay_and_into_each_log(qs):
    root = qs.serve("root", log_level="debug")
    qs("put", *root.target, "key", "value")
    cold = {"role": "proxy", "upstream": root.address, "cache_window": "0s", "log_level": "debug"}
    relay = qs.serve("relay", **cold).wait_until_ready()
    # With no replica, it cannot go round a relay that the machine has slowed.
    leaf = qs.serve("leaf", relay=relay.address, replica="unix:nobody.sock", **cold)
    leaf.wait_until_ready()

    assert leaf.get("/v1/kv/key", {"traceparent": TRACE}).body == b"value"
    assert json.loads(qs("status", *leaf.target, "--json"))["fetched_from_relays"] == 1
    for server in (leaf, relay, root):
        assert f"traceparent={TRACE}" in server.log()
