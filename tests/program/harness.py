"""Runs the qs program and talks to its servers."""

import http.client
import json
import os
import re
import signal
import subprocess
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
PATIENCE = 30  # Seconds. Only a failing test waits this long.

WRITER = "writer-0123456789abcdef"
READER = "reader-0123456789abcdef"


def eventually(condition):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def freeze(process):
    """Returns once every thread has stopped, or the process has ended."""
    process.send_signal(signal.SIGSTOP)
    if process.returncode is None:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def json_lines(records):
    return "".join(json.dumps({"key": k, "value": v}) + "\n" for k, v in records.items()).encode()


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)


def connect(address):
    return http.client.HTTPConnection(address, timeout=PATIENCE)


def receive(connection):
    response = connection.getresponse()
    return Reply(response.status, response.headers, response.read())


def request(address, target, headers, method="GET", body=None):
    connection = connect(address)
    try:
        connection.request(method, target, body, headers)
        return receive(connection)
    finally:
        connection.close()


class Program:
    """The program, run in a scratch directory."""

    def __init__(self, binary, directory):
        self.binary = binary
        self.directory = directory
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("QS_")}
        self.started = []
        self.file("tokens", f"{WRITER} read,write\n{READER}\n")

    def file(self, name, content):
        path = self.directory / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def run(self, *args, code=0, stdin=b"", env=None):
        result = subprocess.run(
            [self.binary, *args],
            input=stdin,
            capture_output=True,
            cwd=self.directory,
            env=self.environment | (env or {}),
            timeout=PATIENCE * 2,
        )
        assert code in (None, result.returncode), result.stderr.decode(errors="replace")
        return result

    def __call__(self, *args, **options):
        """Returns standard output."""
        return self.run(*args, **options).stdout

    def error(self, *args, **options):
        """Returns the message of a command that must fail."""
        result = self.run(*args, code=2, **options)
        assert result.stdout == b""
        return result.stderr.decode()

    def contents(self, *target):
        lines = map(json.loads, self("export", *target).splitlines())
        return {line["key"]: line["value"] for line in lines}

    def status(self, *target):
        return json.loads(self("status", *target, "--json"))

    def start(self, *args, **streams):
        process = subprocess.Popen(
            [self.binary, *args], cwd=self.directory, env=self.environment, **streams
        )
        self.started.append(process)
        return process

    def serve(self, name, *flags, **settings):
        """Starts a server, after creating the databases that its flags say it is the root of."""
        return Server(self, name, flags, settings)

    def create_roots(self, flags):
        """Runs `qs init` for `qs serve FLAGS`. It fails harmlessly where a database exists."""
        words = [w for f in map(str, flags) for w in (f.split("=", 1) if f[:2] == "--" else [f])]

        def values(flag):
            return [value for word, value in pairwise(words) if word == flag]

        if values("--etcd") or values("--config") or not values("--dir"):
            return
        for database in values("--db") or ["default"]:
            name, *role = database.split("=")
            if (role or values("--role") or ["root"]) == ["root"]:
                self.run("init", "--dir", values("--dir")[0], "--db", name, code=None)

    def follow(self, upstream, role, *flags, **settings):
        server = self.serve(role, *flags, role=role, upstream=upstream.address, **settings)
        return server.wait_until_ready()

    def certificate(self, name, authority=None):
        """Writes NAME.pem and NAME.key, for loopback, signed by `authority` or by itself."""
        command = ["openssl", "req", "-x509", "-nodes", "-subj", f"/CN={name}", "-days", "2"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        if authority:
            command += ["-CA", f"{authority}.pem", "-CAkey", f"{authority}.key"]
            command += ["-addext", "subjectAltName=IP:127.0.0.1"]
            command += ["-addext", "basicConstraints=CA:FALSE"]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)

    def curl(self, *args):
        command = ["curl", "-q", "-sS", "--noproxy", "*", "--max-time", str(PATIENCE), *args]
        return subprocess.run(command, cwd=self.directory, capture_output=True)

    def close(self):
        while self.started:
            process = self.started.pop()
            process.kill()
            process.communicate()


class Server:
    """`qs serve` on loopback, with all three listeners. A setting of None is left out."""

    def __init__(self, program, name, flags, settings):
        any_port = "127.0.0.1:0"
        defaults = {"listen": any_port, "http_listen": any_port, "admin_listen": "0"}
        defaults |= {"dir": name, "token_file": "tokens", "shutdown_drain": "0s"}
        for setting, value in (defaults | settings).items():
            if value is not None:
                flags += ("--" + setting.replace("_", "-"), value)
        program.create_roots(flags)
        self.log_file = program.directory / f"{name}.log"
        with self.log_file.open("wb") as log:
            self.process = program.start("serve", *flags, stderr=log)
        started = re.compile("gRPC listening|caching .* in ")
        eventually(lambda: started.search(self.log()) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()
        bound = dict(re.findall(r"(\w+) listening on (\S+)", self.log()))
        self.address = bound.get("gRPC") or bound["HTTP"]
        self.http_address = bound.get("HTTP")
        self.resp_address = bound.get("RESP")
        self.admin_address = bound.get("admin")
        self.target = ("--server", self.address, "--token-file", "tokens")

    def log(self):
        return self.log_file.read_text()

    def get(self, target, headers=None, token=READER, method="GET"):
        authorization = {"Authorization": f"Bearer {token}"} if token else {}
        return request(self.http_address, target, authorization | (headers or {}), method)

    def begin_get(self, target, headers=None):
        connection = connect(self.http_address)
        connection.request(
            "GET", target, headers={"Authorization": f"Bearer {READER}"} | (headers or {})
        )
        return connection

    def admin(self, path):
        return request(self.admin_address, path, {})

    def metric(self, name, db="default"):
        text = self.admin("/metrics").body.decode()
        labels = f'{{db="{db}"}}' if db else ""
        return float(re.search(rf"^{name}{labels} (\S+)$", text, re.MULTILINE)[1])

    def wait_until_ready(self):
        eventually(lambda: self.admin("/readyz").status == 200)
        return self

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(PATIENCE) == 0, self.log()
