"""A server that is short of descriptors or threads says so, and recovers by itself."""

import contextlib
import itertools
import os
import resource
import socket
import subprocess

from harness import PATIENCE, READER, eventually, freeze, receive
from test_grpc import NOT_SERVING, SERVING, channel, health

FILES = resource.RLIMIT_NOFILE
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


def open_socket(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), PATIENCE)


def is_refused(address):
    with open_socket(address) as connection:
        return connection.recv(1) == b""


def listener_metric(server, name, listener):
    return server.metric(f'{name}{{listener="{listener}"}}', db=None)


def why_not_ready(server):
    return eventually(lambda: (reply := server.admin("/readyz")).status == 503 and reply.body)


@contextlib.contextmanager
def file_limit(server, limit):
    before = resource.prlimit(server.process.pid, FILES)
    resource.prlimit(server.process.pid, FILES, (limit, before[1]))
    try:
        yield
    finally:
        resource.prlimit(server.process.pid, FILES, before)


def first_free_descriptor(server):
    used = set(map(int, os.listdir(f"/proc/{server.process.pid}/fd")))
    return next(number for number in itertools.count() if number not in used)


def test_the_soft_limit_on_files_is_raised(qs):
    before = resource.getrlimit(FILES)
    resource.setrlimit(FILES, (256, before[1]))
    try:
        server = qs.serve("root")
    finally:
        resource.setrlimit(FILES, before)
    assert resource.prlimit(server.process.pid, FILES) == (before[1], before[1])


def test_http_callers_leave_room_for_grpc(qs):
    root = qs.serve("root", http_request_timeout="1h")
    with file_limit(root, 256), contextlib.ExitStack() as flood:
        for _ in range(300):
            flood.enter_context(open_socket(root.http_address))
        eventually(lambda: listener_metric(root, "qs_refused_connections_total", "http") == 172)
        assert b"128 connections other than gRPC that its limit of 256" in why_not_ready(root)
        qs("put", *root.target, "k", "v")
        assert qs("get", *qs.follow(root, "replica").target, "k") == b"v"
        flood.close()
        root.wait_until_ready()


def test_connections_leave_room_for_storage_and_probes(qs):
    root = qs.serve("root", http_request_timeout="1h")
    addresses = {"grpc": root.address, "http": root.http_address}
    with file_limit(root, 256), channel(root) as early, contextlib.ExitStack() as flood:
        check = early.unary_unary("/grpc.health.v1.Health/Check")
        assert check(b"", timeout=PATIENCE) == SERVING
        for _ in range(300):
            connection = flood.enter_context(open_socket(root.address))
            with contextlib.suppress(ConnectionError):  # It soon drops a caller that says nothing.
                connection.sendall(HTTP2_GREETING)
        assert b"160 connections that its limit of 256 open files allows" in why_not_ready(root)
        eventually(lambda: check(b"", timeout=PATIENCE) == NOT_SERVING)
        assert root.admin("/healthz").status == 200
        assert root.metric("qs_serving", db=None) == 0
        eventually(lambda: listener_metric(root, "qs_refused_connections_total", "grpc") == 141)
        assert sum(listener_metric(root, "qs_connections", name) for name in addresses) == 160
        assert all(map(is_refused, addresses.values()))
        assert 1 <= root.log().count(f"{root.address} is refusing connections") < 10

        flood.close()
        root.wait_until_ready()
        eventually(lambda: health(root) == SERVING)
        qs("put", *root.target, "k", "v")
        assert root.get("/v1/kv/k").body == b"v"


def test_a_shortage_of_descriptors_passes(qs):
    root = qs.serve("root", http_request_timeout="1h")
    held = root.begin_get("/v1/current")
    assert receive(held).status == 200
    with file_limit(root, first_free_descriptor(root)):
        assert b"short of descriptors" in why_not_ready(root)
        assert root.admin("/healthz").status == 200
        assert is_refused(root.address)
        assert is_refused(root.http_address)
        # The poll outlasts what the server remembers of its token file.
        for target in ("/v1/current?after=0&timeout=1s", "/v1/current"):
            held.request("GET", target, headers={"Authorization": f"Bearer {READER}"})
            assert receive(held).status == 200
    root.wait_until_ready()
    qs("put", *root.target, "k", "v")
    assert root.get("/v1/kv/k").body == b"v"


def test_a_certificate_renewed_during_a_shortage_is_picked_up(qs):
    for authority in ("old", "new"):
        qs.certificate(authority)
    qs.certificate("server", "old")
    root = qs.serve("root", tls_cert="server.pem", tls_key="server.key")
    # With no descriptor at all, not even the listeners' spare ones are of use.
    with file_limit(root, 3), open_socket(root.address) as waiting:
        waiting.sendall(b"\x16")
        qs.certificate("server", "new")
        eventually(lambda: "cannot accept connections" in root.log())
        eventually(lambda: "keeping the old gRPC certificate" in root.log())
    put = ("put", *root.target, "--tls-ca=new.pem", "k", "v")
    eventually(lambda: qs.start(*put, stdout=subprocess.DEVNULL).wait() == 0)
    url = f"https://{root.http_address}/v1/kv/k"
    eventually(
        lambda: qs.curl("--cacert", "new.pem", "--oauth2-bearer", READER, url).stdout == b"v"
    )


def test_a_server_at_its_limit_of_calls_is_not_ready(qs):
    root = qs.serve("root")
    qs("put", *root.target, "k", "v")
    proxy = qs.follow(root, "proxy", cache_window="0s", max_calls="2")
    freeze(root.process)
    readers = []

    def is_full():
        # A miss gives up on the frozen root after a while.
        readers[:] = [reader for reader in readers if reader.poll() is None]
        while len(readers) < 2:
            get = ("get", *proxy.target, "--timeout=1m", "k")
            readers.append(qs.start(*get, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        return b"limit of 2 (max_calls)" in proxy.admin("/readyz").body

    eventually(is_full)
    eventually(lambda: is_full() and health(proxy) == NOT_SERVING and "max_calls" in proxy.log())
    assert proxy.admin("/healthz").status == 200
    readers[0].kill()
    proxy.wait_until_ready()
    eventually(lambda: health(proxy) == SERVING)


def test_a_full_http_listener_is_not_ready(qs):
    root = qs.serve("root", http_max_connections="1", http_request_timeout="1h")
    with open_socket(root.http_address):
        assert root.http_address.encode() in why_not_ready(root)
        eventually(lambda: health(root) == NOT_SERVING)
    root.wait_until_ready()


def test_a_node_that_cannot_write_stays_ready(qs):
    root = qs.serve("root")
    qs("put", *root.target, "k", "v")
    # With any room at all, the node would soon start new files and be able to write again.
    resource.prlimit(root.process.pid, resource.RLIMIT_FSIZE, (0, 0))
    qs.error("put", *root.target, "k", "refused")
    assert root.metric("qs_storage_failing") == 1
    assert root.admin("/readyz").status == 200
    assert health(root) == SERVING
    assert root.get("/v1/kv/k").body == b"v"
