"""A real S3 server on loopback, and a forwarder that records and spoils HTTP requests."""

import hashlib
import http.client
import http.server
import os
import random
import secrets
import socket
import subprocess
import threading
from dataclasses import dataclass, field

import pytest
from harness import PATIENCE, eventually, json_lines, request

KIB = 1 << 10
MIB = 1 << 20


class Minio:
    def __init__(self, directory):
        binary = os.environ.get("QS_TEST_MINIO")
        if not binary:
            stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            stop("no MinIO: install micromamba, or set QS_TEST_MINIO")
        self.user, self.password = secrets.token_hex(8), secrets.token_hex(16)
        # Bound but not listening, which keeps the port from anybody but MinIO.
        self.reserved = socket.socket()
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            self.reserved.setsockopt(socket.SOL_SOCKET, option, 1)
        self.reserved.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.reserved.getsockname()[1]}"
        environment = {"MINIO_ROOT_USER": self.user, "MINIO_ROOT_PASSWORD": self.password}
        environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(directory)}
        command = [binary, "server", "--quiet", "--address", self.address, directory / "data"]
        self.process = subprocess.Popen(command, env=environment)

    def is_ready(self):
        assert self.process.poll() is None
        try:
            return request(self.address, "/minio/health/cluster", {}).status == 200
        except ConnectionError:
            return False

    def curl(self, path, *args, stdin=b""):
        command = ["curl", "-q", "-fsS", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3"]
        command += ["-H", f"x-amz-content-sha256: {hashlib.sha256(stdin).hexdigest()}"]
        command += ["--user", f"{self.user}:{self.password}", *args, f"http://{self.address}{path}"]
        return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout

    def put(self, path, content=b""):
        kind = "Content-Type: application/octet-stream"
        self.curl(path, "-X", "PUT", "-H", kind, "--data-binary", "@-", stdin=content)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.reserved.close()


@dataclass
class Exchange:
    """A request and its reply. A forwarder's hooks may change `status` and `body`."""

    method: str
    path: str
    range: str | None
    status: int | None = None  # If set before forwarding, the request is not forwarded.
    body: bytes = b""
    truncated: bool = False
    headers: dict = field(default_factory=dict)  # Of the request, as is `content`.
    content: bytes = b""

    @property
    def name(self):
        return self.path.partition("?")[0].rpartition("/")[2]

    def refuse(self, status, code):
        self.status, self.body = status, f"<Error><Code>{code}</Code></Error>".encode()

    def flip(self):
        self.body = self.body[:-1] + bytes([self.body[-1] ^ 1])


class Forwarder(http.server.ThreadingHTTPServer):
    """Calls `before` and `after` with each Exchange, and keeps them all in `log`."""

    request_queue_size = 256

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Relay)
        self.target = target
        self.address = f"127.0.0.1:{self.server_port}"
        self.log = []
        self.mend()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def mend(self):
        self.before = self.after = lambda exchange: None

    def fail_with(self, status):
        self.before = lambda exchange: setattr(exchange, "status", status)

    def hold(self, matches):
        """Keeps matching requests waiting until the gate is set. Returns it and their list."""
        gate, held = threading.Event(), []

        def wait(exchange):
            if matches(exchange):
                held.append(exchange)
                gate.wait(PATIENCE)

        self.before = wait
        return gate, held

    def handle_error(self, *_):
        """Clients hang up all the time."""

    def close(self):
        self.shutdown()
        self.server_close()


class Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        length = int(self.headers.get("Content-Length", 0))
        content = self.rfile.read(length)
        if len(content) < length:
            # The client was killed. MinIO would keep the object locked, waiting for the rest.
            self.close_connection = True
            return
        exchange = Exchange(self.command, self.path, self.headers.get("Range"))
        exchange.headers, exchange.content = dict(self.headers), content
        self.server.before(exchange)
        headers = []
        if exchange.status is None:
            connection = http.client.HTTPConnection(self.server.target, timeout=PATIENCE)
            connection.request(self.command, self.path, content or None, dict(self.headers))
            reply = connection.getresponse()
            exchange.status, exchange.body = reply.status, reply.read()
            headers = reply.getheaders()
            connection.close()
            self.server.after(exchange)
        self.server.log.append(exchange)
        self.send_response_only(exchange.status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(exchange.body)))
        self.end_headers()
        self.wfile.write(exchange.body[: len(exchange.body) // 2 if exchange.truncated else None])
        self.close_connection = exchange.truncated

    do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class Bucket(Forwarder):
    """A new bucket, which the program reaches through this forwarder and no other endpoint."""

    def __init__(self, minio, qs):
        super().__init__(minio.address)
        self.minio, self.qs = minio, qs
        self.name = secrets.token_hex(8)
        self.url = f"s3://{self.name}/a prefix&more"
        self.folder = f"/{self.name}/a%20prefix%26more"
        minio.curl(f"/{self.name}", "-X", "PUT")
        qs.environment = {
            name: value
            for name, value in qs.environment.items()
            if not name.startswith("AWS_") and not name.lower().endswith("_proxy")
        }
        qs.environment |= {
            "AWS_ACCESS_KEY_ID": minio.user,
            "AWS_SECRET_ACCESS_KEY": minio.password,
            "AWS_ENDPOINT_URL": f"http://{self.address}",  # For STS too.
            "HOME": str(qs.directory),  # No test may read the machine's own ~/.aws.
            # It refuses connections, so a request that used it would fail.
            "http_proxy": f"http://127.0.0.1:{self.refusing_port()}",
        }

    def refusing_port(self):
        self.refusing = socket.socket()
        self.refusing.bind(("127.0.0.1", 0))
        return self.refusing.getsockname()[1]

    def publisher(self, name="root", *flags, **settings):
        return self.qs.serve(name, *flags, archive=self.url, archive_interval="50ms", **settings)

    def follower(self, name, *flags, **settings):
        return self.qs.serve(name, *flags, role="replica", upstream=self.url, **settings)

    def cache(self, name="cache", *flags, **settings):
        settings = {"role": "cache", "http_listen": None, "archive_poll": "50ms"} | settings
        return self.qs.serve(name, *flags, archive=self.url, **settings)

    def fill(self, megabytes, dir="root"):
        """Publishes a new database as one snapshot and a little log. Returns its digest."""
        load(self.qs, ("--dir", dir), megabytes)
        root = self.publisher(dir)
        eventually(lambda: root.metric("qs_archive_index") > 0)
        self.qs("put", *root.target, "after", "the snapshot")
        held = digest(self.qs, *root.target)
        root.stop()
        # The publisher's checks for damage are not what tests count.
        self.log[:] = [exchange for exchange in self.log if exchange.method != "GET"]
        return held

    def object_reads(self):
        return [e for e in self.log if e.method == "GET" and e.name not in ("CURRENT", "")]

    def bytes_served(self):
        return sum(len(exchange.body) for exchange in self.log)

    def close(self):
        self.refusing.close()
        super().close()


def load(qs, target, megabytes, seed=0):
    """Imports about so many MiB of values that compress to half."""
    rng = random.Random(seed)
    records = {f"key{i:06}": rng.randbytes(512).hex() for i in range(int(megabytes * KIB))}
    qs("import", *target, qs.file("records.jsonl", json_lines(records)))


def digest(qs, *target):
    """The hash, the index and the number of keys."""
    return qs("verify", *target).split()[:4]
