"""Finds the fenced blocks of the README and docs/, and follows them as a reader would."""

import ast
import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass

from harness import PATIENCE, REPOSITORY, eventually

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.*)$", re.MULTILINE)
# An address or URL that leads off the scratch directory, unless it is one of our own ports.
ENDPOINT = re.compile(r"\b[a-z][a-z0-9]*://[^\s'\"]*|[\w.$-]+:\d{4,5}\b|unix:/\S*")


def prose(page):
    """The page without its blocks."""
    return FENCE.sub(lambda block: "\n" * block[0].count("\n"), page.read_text())


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def commands(script):
    """Each command of a shell script, on one line and without its comment."""
    lines = re.sub(r"\\\n\s*", "", script).splitlines()
    return [command for line in lines if (command := re.sub(r"(^|\s)# .*", "", line).strip())]


@dataclass
class Block:
    page: str
    line: int
    language: str
    text: str


def read_blocks():
    """Names each block as in "cli.md#import sh". A second such block is "cli.md#import sh 2"."""
    blocks, seen = {}, Counter()
    for page in PAGES:
        text, outside = page.read_text(), prose(page)
        assert not re.search("```|~~~", outside), f"{page.name} has a fence of an unknown form"
        for fence in FENCE.finditer(text):
            line = text.count("\n", 0, fence.start()) + 1
            heading = HEADING.findall("\n".join(outside.splitlines()[:line]))[-1]
            name = f"{page.name}#{anchor(heading)} {fence[1] or 'text'}"
            seen[name] += 1
            name += f" {seen[name]}" if seen[name] > 1 else ""
            blocks[name] = Block(page.name, line + 1, fence[1], fence[2])
    return blocks


def resembles(text, sample):
    """Whether `text` is the sample, apart from its numbers and what it leaves out with "..."."""
    pattern = re.escape(sample.strip()).replace(re.escape(" ..."), ".*")
    pattern = re.sub(r"\d+(\\\.\d+)?(us|ms|s)\b", r"[#.a-z]+", pattern)
    pattern = re.sub(r"\d+", "#+", pattern).replace("#", r"\d")
    return re.search(pattern, text) is not None


def shape(value):
    """Parsed JSON without its numbers, so that a sample can be compared with a real answer."""
    if isinstance(value, dict):
        return {name: shape(member) for name, member in value.items()}
    if isinstance(value, list):
        return list(map(shape, value))
    if isinstance(value, str):
        return re.sub(r"\d+", "0", value)
    return 0 if type(value) in (int, float) else value


def with_assertions(source):
    """Python in which `call()  # VALUE, and so on` asserts that the call returns that value."""

    def assertion(line):
        parts = line["comment"].split(",")
        for count in range(1, len(parts) + 1):
            with contextlib.suppress(SyntaxError, ValueError):
                value = ast.literal_eval(",".join(parts[:count]))
                return f"{line['indent']}assert {line['call']} == {value!r}"
        return line[0]

    return re.sub(
        r"(?m)^(?P<indent> *)(?P<call>\w+[.\[].*?) +# (?P<comment>.*)$", assertion, source
    )


def source_file(parts):
    """C or C++ from a list of text and blocks. The compiler's errors point into the manual."""
    includes, lines = [], []
    for part in parts:
        if isinstance(part, Block):
            includes += re.findall(r"(?m)^#include .*", part.text)
            body = re.sub(r"(?m)^#include .*", "", part.text)
            part = f'#line {part.line} "{part.page}"\n{body}'
        lines.append(part)
    return "\n".join(includes + lines) + "\n"


class Terminal:
    """A shell in the scratch directory, in which the manual's commands reach nothing outside it."""

    def __init__(self, qs):
        self.qs = qs
        self.directory = qs.directory
        (self.directory / "examples").symlink_to(REPOSITORY / "examples")
        (self.directory / "bin").mkdir()
        (self.directory / "bin/qs").symlink_to(qs.binary)
        self.environment = {k: v for k, v in qs.environment.items() if "proxy" not in k.lower()}
        self.environment |= {
            "HOME": str(self.directory),
            "PATH": f"{self.directory / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": str(qs.binary.parents[2] / "python"),
            "QS_SHUTDOWN_DRAIN": "0s",
        }
        self.preamble = "set -euo pipefail\n"
        self.ports = {}
        self.servers = []

    def address(self, documented):
        """The free loopback address that stands for one in the manual."""
        if documented not in self.ports:
            # Bound but not listening, which keeps the port for the server.
            reserved = self.ports[documented] = socket.socket()
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{self.ports[documented].getsockname()[1]}"

    def confine(self, text):
        """Moves the text's hosts onto free loopback ports, and its paths into the directory."""

        def local(endpoint):
            found = endpoint[0]
            if "/" not in found:
                return self.address(found)
            over_socket = found.startswith("http://") and "--unix-socket" in text
            own_archive = found.startswith(f"file://{self.directory}/")
            own_consul = found.startswith("consul://") and "QS_CONSUL" in self.environment
            assert over_socket or own_archive or own_consul, f"{found} is not the test's own"
            return found

        return ENDPOINT.sub(local, re.sub(r"/run/qs/|/var/lib/|/srv/", "", text))

    def run(self, script, code=0):
        """Runs each command in turn, and returns all their output.

        A server stays in the background, and the next command waits until it listens. That
        replaces the manual's pauses.
        """
        output = ""
        for command in map(self.confine, commands(script)):
            if command.startswith("umask "):
                self.preamble += command + "\n"
            elif command.startswith("qs serve ") and "--check" not in command:
                self.serve(command.removesuffix("&"))
            elif not command.startswith("sleep "):
                result = self.attempt(["bash", "-c", self.preamble + command])
                assert result.returncode == code, f"{command}\n{result.stdout}{result.stderr}"
                output += result.stdout
        return output

    def succeeds(self, command):
        return self.attempt(shlex.split(self.confine(command))).returncode == 0

    def attempt(self, arguments):
        return subprocess.run(
            arguments,
            cwd=self.directory,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE * 8,  # Enough for a compiler on a busy machine.
        )

    def execute(self, *arguments):
        """Runs a program with exactly these arguments, and returns its output."""
        result = self.attempt(arguments)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def python(self, source):
        return self.execute(sys.executable, "-B", "-c", with_assertions(self.confine(source)))

    def start(self, command):
        """Leaves a confined command running. Its `log()` is what it has printed."""
        path = self.directory / f"{len(self.qs.started)}.log"
        with path.open("wb") as log:
            process = subprocess.Popen(
                ["bash", "-c", f"{self.preamble}exec {command}"],
                cwd=self.directory,
                env=self.environment,
                stdout=log,
                stderr=log,
            )
        self.qs.started.append(process)
        process.log = path.read_text
        return process

    def serve(self, command):
        server = self.start(command)
        started = re.compile("gRPC listening|caching .* in ")
        eventually(lambda: started.search(server.log()) or server.poll() is not None)
        assert server.poll() is None, f"{command}\n{server.log()}"
        self.servers.append(server)

    def stop_last_server(self):
        server = self.servers.pop()
        server.terminate()
        assert server.wait(PATIENCE) == 0, server.log()

    def close(self):
        self.qs.close()  # Nothing may go on asking a port that another test could be given.
        for reserved in self.ports.values():
            reserved.close()
