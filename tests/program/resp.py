"""A bare Redis client that keeps the types on the wire, and a real Redis to compare with."""

import shutil
import socket
import subprocess
from dataclasses import dataclass

from harness import PATIENCE, READER, eventually


@dataclass(frozen=True)
class Error:
    line: str

    @property
    def code(self):
        return self.line.split()[0]


def encode(*words):
    words = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in words)


class Connection:
    def __init__(self, address):
        if address.startswith("unix:"):
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.settimeout(PATIENCE)
            self.socket.connect(address.removeprefix("unix:"))
        else:
            host, port = address.split(":")
            self.socket = socket.create_connection((host, int(port)), PATIENCE)
        self.stream = self.socket.makefile("rb")
        self.received = []  # Every byte of every reply.

    def send(self, *commands):
        self.socket.sendall(b"".join(encode(*command) for command in commands))

    def read(self):
        line = self.stream.readline()
        self.received.append(line)
        kind, text = line[:1], line[1:-2].decode()
        if kind in (b"$", b"=") and text != "-1":
            self.received.append(self.stream.read(int(text) + 2))
            return self.received[-1][:-2]
        if kind == b"*":
            return [self.read() for _ in range(int(text))]
        if kind == b"%":
            return {self.read(): self.read() for _ in range(int(text))}
        scalars = {b"+": str, b"-": Error, b":": int, b"$": lambda _: None, b"_": lambda _: None}
        return scalars[kind](text)

    def __call__(self, *words):
        return self.pipeline(words)[0]

    def pipeline(self, *commands):
        self.send(*commands)
        return [self.read() for _ in commands]

    def scan(self, *options):
        keys, cursor = [], None
        while cursor != b"0":
            cursor, page = self("SCAN", cursor or 0, *options)
            assert int(cursor) < 2**53
            keys += page
        return keys

    def is_closed(self):
        return self.stream.read() == b""


def connect(server, token=READER):
    connection = Connection(server.resp_address)
    assert connection("AUTH", token) == "OK"
    return connection


def start_redis(qs, data):
    """Returns the path of the socket of a Redis that holds `data`, with READER as its password."""
    path = qs.directory / "r.sock"
    # Debian's redis-server is a link to this program, which goes by the name that it is run under.
    command = ["redis-server", "--port", "0", "--unixsocket", path.name, "--save", ""]
    qs.started.append(
        subprocess.Popen(
            [*command, "--requirepass", READER],
            executable=shutil.which("redis-check-rdb"),
            cwd=qs.directory,
            stdout=subprocess.DEVNULL,
        )
    )

    def listens():
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(path)) == 0

    eventually(listens)
    sets = [("SET", key, value) for key, value in data.items()]
    assert set(Connection(f"unix:{path}").pipeline(("AUTH", READER), *sets)) == {"OK"}
    return path
