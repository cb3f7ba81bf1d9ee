"""Trouble with certificates and tokens is named, counted and foreseen."""

import socket
import ssl
import subprocess
import time

import pytest
from harness import PATIENCE, READER, eventually

MUTUAL = {"tls_cert": "node.pem", "tls_key": "node.key", "tls_client_ca": "ca.pem"}


def issue(qs, name, authority, days=2, extension="basicConstraints=CA:FALSE"):
    """Writes NAME.pem and NAME.key. With -1 days, the certificate has expired."""
    qs.certificate(name)
    qs.file("extensions", f"{extension}\nsubjectAltName=IP:127.0.0.1\n")
    command = ["openssl", "x509", "-in", f"{name}.pem", "-days", str(days), "-clrext"]
    command += ["-CA", f"{authority}.pem", "-CAkey", f"{authority}.key", "-extfile", "extensions"]
    qs.file(f"{name}.pem", subprocess.check_output(command, cwd=qs.directory))


def read(qs, name):
    return (qs.directory / name).read_bytes()


def refused_credentials(server, listener):
    return server.metric(f'qs_refused_credentials_total{{listener="{listener}"}}', db=None)


def expiry(server, setting, file):
    labels = f'{{setting="{setting}",file="{file}"}}'
    return server.metric("qs_certificate_expiry_timestamp_seconds" + labels, db=None)


@pytest.fixture
def ca(qs):
    qs.certificate("ca")
    issue(qs, "node", "ca")


@pytest.mark.parametrize(
    ("client", "cause"),
    [
        ("expired", "certificate has expired"),
        ("foreign", "unable to get local issuer certificate"),
        ("server-only", "certificate purpose"),
        ("missing", "it presented no certificate"),
        ("plain", "it sent plain text"),
    ],
)
def test_the_server_names_why_a_handshake_failed(qs, ca, client, cause):
    qs.certificate("stranger")
    issue(qs, "expired", "ca", days=-1)
    issue(qs, "foreign", "stranger")
    issue(qs, "server-only", "ca", extension="extendedKeyUsage=serverAuth")
    root = qs.serve("root", token_file=None, **MUTUAL)
    flags, curl = [], [f"http://{root.http_address}/v1/current"]
    if client != "plain":
        flags = ["--tls-ca=ca.pem"]
        curl = ["--cacert", "ca.pem", f"https://{root.http_address}/v1/current"]
    if client not in ("plain", "missing"):
        flags += [f"--tls-cert={client}.pem", f"--tls-key={client}.key"]
        curl += ["--cert", f"{client}.pem", "--key", f"{client}.key"]
    for _ in range(3):
        qs.error("status", "--server", root.address, *flags)
        assert qs.curl(*curl).returncode != 0
    for listener, address in [("grpc", root.address), ("http", root.http_address)]:
        eventually(lambda listener=listener: refused_credentials(root, listener) >= 3)
        lines = [line for line in root.log().splitlines() if f"{address} refused" in line]
        assert lines and all(cause in line for line in lines), root.log()


def test_refused_tokens_are_counted_and_a_port_check_is_not(qs, ca):
    root = qs.serve("root", tls_cert="node.pem", tls_key="node.key")
    for address in (root.address, root.http_address):
        host, port = address.split(":")
        socket.create_connection((host, int(port))).close()
    wrong = "wrong-0123456789abcdef"
    qs.file("wrong", wrong)
    qs.error("get", "--server", root.address, "--tls-ca=ca.pem", "--token-file=wrong", "k")
    qs.curl("--cacert", "ca.pem", "--oauth2-bearer", wrong, f"https://{root.http_address}/v1/kv/k")
    assert [refused_credentials(root, listener) for listener in ("grpc", "http")] == [1, 1]
    assert root.log().count(" refused ") == 2
    assert wrong not in root.log()


def test_a_client_under_an_intermediate_authority_can_resume_its_session(qs, ca):
    issue(qs, "middle", "ca", extension="basicConstraints=CA:TRUE")
    issue(qs, "client", "middle")
    chain = qs.file("chain.pem", read(qs, "client.pem") + read(qs, "middle.pem"))
    root = qs.serve("root", token_file=None, **MUTUAL)
    context = ssl.create_default_context(cafile=qs.directory / "ca.pem")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_cert_chain(chain, qs.directory / "client.key")
    context.set_alpn_protocols(["h2"])
    host, port = root.address.split(":")
    session = None
    for _ in range(2):
        plain = socket.create_connection((host, int(port)), PATIENCE)
        with context.wrap_socket(plain, server_hostname=host, session=session) as connection:
            assert connection.recv(9), root.log()  # The server's first HTTP/2 frame.
            assert connection.session_reused == (session is not None)
            session = connection.session


def get_as(root, certificate, key):
    identity = (f"--tls-cert={certificate}.pem", f"--tls-key={key}.key", "--tls-ca=ca.pem")
    return ("get", "--server", root.address, *identity, "k")


def test_the_authority_for_clients_may_be_an_intermediate(qs, ca):
    issue(qs, "middle", "ca", extension="basicConstraints=CA:TRUE")
    issue(qs, "client", "middle")
    qs("put", "--dir=root", "k", "v")
    root = qs.serve("root", token_file=None, **MUTUAL | {"tls_client_ca": "middle.pem"})
    assert qs(*get_as(root, "client", "client")) == b"v"
    qs.error(*get_as(root, "node", "node"), "--timeout=2s")
    url = f"https://{root.http_address}/v1/kv/k"
    for name, answer in (("client", b"v"), ("node", b"")):
        mine = ("--cert", f"{name}.pem", "--key", f"{name}.key")
        assert qs.curl("--cacert", "ca.pem", *mine, url).stdout == answer


def test_a_client_cannot_borrow_the_chain_of_another(qs, ca):
    issue(qs, "middle", "ca", extension="basicConstraints=CA:TRUE")
    for name in ("client", "bare"):
        issue(qs, name, "middle")
    qs.file("chain.pem", read(qs, "client.pem") + read(qs, "middle.pem"))
    qs("put", "--dir=root", "k", "v")
    root = qs.serve("root", token_file=None, **MUTUAL)
    assert qs(*get_as(root, "chain", "client")) == b"v"
    qs.error(*get_as(root, "bare", "bare"), "--timeout=2s")
    eventually(lambda: '"/CN=bare": its certificate failed verification' in root.log())


@pytest.mark.parametrize(("setting", "file"), [("tls-cert", "node"), ("tls-client-ca", "ca")])
def test_an_expired_certificate_fails_the_check(qs, ca, setting, file):
    qs("put", "--dir=root", "k", "v")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in MUTUAL.items()]
    check = ("serve", "--check", "--dir=root", "--listen=127.0.0.1:0", *flags)
    qs(*check)
    qs.certificate("signer")
    issue(qs, file, "signer", days=-1)
    cause = f"{setting}: the certificate in {file}.pem expired at 20"
    assert cause in qs.error(*check)
    root = qs.serve("root", **MUTUAL)
    assert cause in root.log()
    assert expiry(root, setting, f"{file}.pem") < time.time()


@pytest.mark.parametrize("first", ["key", "pem"])
def test_half_a_renewal_takes_nothing_down(qs, ca, first):
    issue(qs, "renewed", "ca", days=30)
    root_settings = {"token_file": None, "tls_writer": "deployer", **MUTUAL}
    root = qs.serve("root", **root_settings)
    issue(qs, "deployer", "ca")
    issue(qs, "edge", "ca")
    edge = {"tls_cert": "edge.pem", "tls_key": "edge.key", "tls_client_ca": "ca.pem"}
    replica = qs.follow(root, "replica", tls_ca="ca.pem", token_file=None, **edge)
    identity = ("--tls-ca=ca.pem", "--tls-cert=deployer.pem", "--tls-key=deployer.key")
    before = expiry(replica, "tls-cert", "edge.pem")
    assert 86_400 < before - time.time() <= 2 * 86_400

    qs.file(f"edge.{first}", read(qs, f"renewed.{first}"))
    eventually(lambda: "keeping the old gRPC certificate" in replica.log())
    # Long enough for gRPC to have looked at its files again. The replica must then connect anew.
    qs.error("get", "--server", replica.address, *identity, "k", "--wait-for=1", "--timeout=2s")
    root.stop()
    qs.serve("root", listen=root.address, **root_settings)
    qs("put", "--server", root.address, *identity, "k", "v")
    assert qs("get", "--server", replica.address, *identity, "k", "--wait-for=1") == b"v"
    curl = ("--cacert", "ca.pem", "--cert", "deployer.pem", "--key", "deployer.key")
    assert qs.curl(*curl, f"https://{replica.http_address}/v1/kv/k").stdout == b"v"
    assert expiry(replica, "tls-cert", "edge.pem") == before

    for part in ("key", "pem"):
        qs.file(f"edge.{part}", read(qs, f"renewed.{part}"))
    eventually(lambda: "reloaded the gRPC certificate" in replica.log())
    assert expiry(replica, "tls-cert", "edge.pem") > before + 27 * 86_400


@pytest.mark.parametrize(
    ("line", "mode", "code", "message"),
    [
        (f"{READER} read,write", 0o640, 0, None),
        (f"{READER} read write", 0o600, 2, "line 1: join the rights with a comma"),
        ("abc", 0o600, 0, "line 1: a token of fewer than 16 characters"),
        (READER, 0o644, 0, "every user may read it"),
        (READER, 0o666, 0, "every user may change it"),
    ],
)
@pytest.mark.parametrize("setting", ["token-file", "upstream-token-file"])
def test_the_check_looks_at_token_files(qs, setting, line, mode, code, message):
    qs.file("file", line).chmod(mode)
    replica = ("--role=replica", "--dir=replica", "--upstream=unix:root", "--listen=unix:qs")
    said = qs.run("serve", "--check", *replica, f"--{setting}=file", code=code).stderr.decode()
    assert message in said if message else said == ""
    assert READER not in said


def test_a_running_server_logs_a_bad_line(qs, root):
    qs.file("tokens", f"{READER}\nsecond-0123456789abcdef read write\n")
    eventually(lambda: "line 2: join the rights" in root.log())
    assert root.get("/v1/current").status == 200
    assert "second-" not in root.log()
