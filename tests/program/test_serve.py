"""qs serve as a process: probes, metrics, databases, reloading and shutdown."""

import signal
import subprocess

import pytest
from harness import PATIENCE, READER, WRITER, eventually, json_lines, receive


def test_readiness_waits_for_the_first_catch_up_but_ignores_an_outage(qs):
    follow = {"role": "replica", "upstream": "unix:root.sock"}
    replica = qs.serve("replica", **follow)
    assert (replica.admin("/healthz").status, replica.admin("/readyz").status) == (200, 503)
    assert replica.metric("qs_age_seconds") == float("inf")
    root = qs.serve("root", listen="unix:root.sock")
    qs("put", *root.target, "k", "v")
    assert qs("get", *replica.target, "k", "--wait-for", "1") == b"v"

    root.stop()
    eventually(lambda: replica.metric("qs_upstream_failing") == 1)
    assert replica.admin("/readyz").status == 200
    replica.stop()
    restarted = qs.serve("replica", **follow)
    assert restarted.admin("/readyz").status == 200
    assert restarted.get("/v1/kv/k").body == b"v"


def test_listeners_exist_only_when_configured(qs, root):
    assert root.admin_address.startswith("127.0.0.1:")
    assert root.admin("/v1/current").status == 404
    plain = qs.serve("plain", http_listen=None, admin_listen=None)
    assert (plain.http_address, plain.admin_address) == (None, None)


@pytest.mark.parametrize("setting", ["listen", "http-listen", "admin-listen"])
def test_a_port_in_use_is_an_error(qs, root, setting):
    listeners = {"listen": "127.0.0.1:0", setting: root.http_address}
    flags = [f"--{name}={address}" for name, address in listeners.items()]
    qs("init", "--dir=second")
    assert root.http_address in qs.error("serve", "--dir=second", "--insecure", *flags)


def test_promtool_accepts_the_metrics(qs, root):
    qs("put", *root.target, "k", "v" * 5000)
    proxy = qs.follow(root, "proxy")
    assert proxy.get("/v1/kv/k").status == 200
    text = proxy.admin("/metrics").body
    lint = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    assert lint.returncode == 0, lint.stdout + lint.stderr
    assert b'qs_http_request_duration_seconds_count{route="get",code="200"} 1\n' in text
    tiers = ("qs_hot_hits_total", "qs_disk_hits_total", "qs_misses_total")
    assert sum(map(proxy.metric, tiers)) == 1
    assert root.metric("qs_encode_input_bytes_total") == 5000


def test_five_replicas_and_five_proxies_share_a_port(qs):
    roles = {f"db/{n}": "replica" if n < 5 else "proxy" for n in range(10)}
    root = qs.serve("root", *(f"--db={name}" for name in roles))
    for name in roles:
        qs("put", *root.target, "--db", name, "k", name)
    flags = [f"--db={name}={role}" for name, role in roles.items()]
    edge = qs.serve("edge", *flags, upstream=root.address, memory="64MiB").wait_until_ready()
    for name, role in roles.items():
        assert edge.get(f"/v1/kv/k?db={name}").body == name.encode()
        assert edge.get(f"/v1/current?db={name}").json()["role"] == role
    assert "default" in qs.error("get", *edge.target, "k")
    edge.stop()


def test_one_database_that_cannot_serve_makes_the_process_not_ready(qs):
    server = qs.serve("data", "--db=default", "--db=cut-off=replica", upstream="unix:nobody.sock")
    reply = server.admin("/readyz")
    assert (reply.status, reply.body) == (503, b"the database cut-off has not caught up yet\n")
    assert server.get("/v1/kv/k").status == 404


def test_tokens_are_limited_and_reload(qs):
    server = qs.serve("data", "--db=a", "--db=b")
    assert server.get("/v1/kv/k?db=b").status == 404
    qs.file("tokens", f"{WRITER} write a\n{READER} read a\n")
    eventually(lambda: server.get("/v1/kv/k?db=b").status == 403)
    assert server.get("/v1/kv/k?db=a").status == 404
    assert server.get("/v1/kv/k?db=a", token=WRITER).status == 403

    qs.file("tokens", f"{WRITER} write a\n")
    eventually(lambda: server.get("/v1/kv/k?db=a").status == 401)
    qs("put", *server.target, "--db=a", "k", "v")
    qs("del", *server.target, "--db=a", "k")
    assert WRITER not in qs.error("put", *server.target, "--db=b", "k", "v") + server.log()


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_token_file_may_have_any_line_ends(qs, end):
    qs.file("tokens", end.join(["\ufeff# Tokens", f"{WRITER} write", READER, ""]))
    assert qs.serve("root").get("/v1/kv/k").status == 404


def test_certificates_reload(qs):
    for authority in ("old", "new"):
        qs.certificate(authority)
    qs.certificate("server", "old")
    server = qs.serve("root", tls_cert="server.pem", tls_key="server.key")
    qs("put", *server.target, "--tls-ca=old.pem", "k", "v")

    def https(authority):
        url = f"https://{server.http_address}/v1/kv/k"
        return qs.curl("--cacert", f"{authority}.pem", "--oauth2-bearer", READER, url).stdout

    assert (https("old"), https("new")) == (b"v", b"")
    qs.file("server.pem", "half written")
    eventually(lambda: https("old") == b"v" and "keeping the old" in server.log())
    qs.certificate("server", "new")
    eventually(lambda: https("new") == b"v")
    get = ("get", *server.target, "--tls-ca=new.pem", "k")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    eventually(lambda: qs.start(*get, **quiet).wait() == 0)


def test_client_certificates(qs):
    qs.certificate("ca")
    qs.certificate("stranger")
    for name in ("node", "deployer"):
        qs.certificate(name, "ca")
    tls = {"tls_cert": "node.pem", "tls_key": "node.key", "tls_client_ca": "ca.pem"}
    root = qs.serve("root", tls_writer="deployer", token_file=None, **tls)

    def put(name):
        identity = (f"--tls-cert={name}.pem", f"--tls-key={name}.key", "--tls-ca=ca.pem")
        return ("put", "--server", root.address, *identity, "k", name)

    qs(*put("deployer"))
    assert "write" in qs.error(*put("node"))
    replica = qs.follow(root, "replica", tls_ca="ca.pem", token_file=None, **tls)
    get = ("--cacert", "ca.pem", f"https://{replica.http_address}/v1/kv/k")
    assert qs.curl(*get, "--cert", "node.pem", "--key", "node.key").stdout == b"deployer"
    assert qs.curl(*get, "--cert", "stranger.pem", "--key", "stranger.key").returncode != 0
    assert qs.curl(*get).returncode != 0


def test_the_access_log_feeds_working_set(qs):
    keys = [f"key\n{n}" for n in range(200)]
    qs("import", "--dir", "root", "-", stdin=json_lines(dict.fromkeys(keys, "v")))
    server = qs.serve("root", access_log="reads.log", access_log_sample="0.25")
    for n in [*range(200), *range(300)]:
        server.get(f"/v1/kv/key%0A{n}")
    server.stop()
    lines = (qs.directory / "reads.log").read_text().splitlines()
    sampled = lines[: len(lines) // 2]
    assert lines == sampled * 2
    assert 20 < len(sampled) < 80
    assert f"{len(lines)} reads of {len(sampled)} keys".encode() in qs("working-set", "reads.log")


def test_a_full_access_log_stops_growing(qs):
    qs("put", "--dir", "root", "k", "v")
    log = qs.file("reads.log", "k\n")
    server = qs.serve("root", access_log="reads.log", access_log_limit="2B")
    assert server.get("/v1/kv/k").status == 200
    server.stop()
    assert log.read_text() == "k\n"
    assert server.log().count("reached access-log-limit") == 1


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_ends_long_polls_and_finishes_requests(qs, stop):
    value = b"x" * (16 << 20)  # More than the sockets buffer, so its response is still being sent.
    qs("put", "--dir", "root", "large", "-", stdin=value)
    server = qs.serve("root", shutdown_drain="100ms")
    poll = server.begin_get("/v1/current?after=1")
    download = server.begin_get("/v1/kv/large").getresponse()
    idle = server.begin_get("/v1/current")
    receive(idle)
    eventually(lambda: server.metric("qs_http_long_polls") == 1)

    server.process.send_signal(stop)
    assert receive(poll).json()["index"] == 1
    assert idle.sock.recv(1) == b""
    assert download.read() == value
    download.close()
    assert server.process.wait(PATIENCE) == 0


def test_the_grace_period_cuts_off_a_stuck_request(qs):
    qs("put", "--dir", "root", "large", "-", stdin=b"x" * (16 << 20))
    server = qs.serve("root", shutdown_grace="100ms")
    unread = server.begin_get("/v1/kv/large").getresponse()
    server.stop()
    assert unread.status == 200


def test_a_draining_server_is_not_ready_but_serves_until_a_second_signal(qs):
    server = qs.serve("root", shutdown_drain="1h").wait_until_ready()
    server.process.send_signal(signal.SIGTERM)
    eventually(lambda: server.admin("/readyz").status == 503)
    assert server.admin("/healthz").status == 200
    qs("put", *server.target, "k", "v")
    assert server.get("/v1/kv/k").body == b"v"
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(PATIENCE) == 2


def test_max_age_limits_the_reads_that_set_none(qs, root):
    qs("put", *root.target, "k", "v")
    replica = qs.follow(root, "replica", max_age="1s")
    eventually(lambda: replica.get("/v1/kv/k").status == 200)
    root.stop()
    eventually(lambda: replica.get("/v1/kv/k").status == 503)
    qs.error("get", *replica.target, "k")
    assert qs("get", *replica.target, "k", "--max-age", "1h") == b"v"
