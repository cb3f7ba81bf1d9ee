"""The command lines in the release's docs work with today's program.

Where one needs a step that CHANGELOG.md lists, the test takes that step and says so. Ports, hosts
and buckets are replaced with the test's own.
"""

import re
import socket
import subprocess
from contextlib import ExitStack

import pytest
from harness import PATIENCE, eventually, json_lines


class Shell:
    """Runs blocks of commands as someone would who types them, with today's qs on the PATH."""

    def __init__(self, program):
        self.program = program
        self.path = f"{program.binary.parent}:{program.environment['PATH']}"
        self.exports = ""
        self.servers = []

    def run(self, block):
        """Returns what the commands printed. A server is left running once it listens."""
        output = b""
        for line in commands(block):
            if line.startswith("export "):
                self.exports += line + "\n"
            elif line.startswith("qs serve") and "--check" not in line:
                self.serve(line.removesuffix("&"))
            elif not line.startswith("sleep "):
                shell = self.start(line, stdout=subprocess.PIPE)
                output += shell.communicate(timeout=PATIENCE * 2)[0]
                assert shell.returncode == 0, line
        return output

    def serve(self, line):
        log = self.program.directory / f"server-{len(self.servers)}.log"
        with log.open("wb") as file:
            server = self.start(f"exec {line}", stderr=file)
        self.servers.append(server)
        started = re.compile("gRPC listening|caching .* in ")
        eventually(lambda: started.search(log.read_text()) or server.poll() is not None)
        assert server.poll() is None, log.read_text()

    def start(self, line, **streams):
        process = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", self.exports + line],
            cwd=self.program.directory,
            env=self.program.environment | {"PATH": self.path, "no_proxy": "*"},
            **streams,
        )
        self.program.started.append(process)
        return process


def commands(block):
    lines = block.replace("\\\n", "").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


@pytest.fixture
def shell(new):
    return Shell(new)


@pytest.fixture
def free_address():
    """Makes addresses on loopback that are kept for this test's servers."""
    with ExitStack() as ports:

        def reserve():
            port = ports.enter_context(socket.socket())
            port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            port.bind(("127.0.0.1", 0))
            return f"127.0.0.1:{port.getsockname()[1]}"

        yield reserve


@pytest.fixture
def certificates(new):
    new.certificate("ca")
    new.certificate("node", authority="ca")


def test_readme(shell, release, new):
    _, block = release.blocks("README.md", "sh")  # The first one builds qs.
    assert shell.run(block) == b"1\nhello"
    assert new("get", "--server", "unix:qs.sock", "greeting") == b"hello"


def test_command_line(shell, release, new):
    basics, imports, sync, exports, sizing = release.blocks("docs/cli.md", "sh")
    assert shell.run(basics) == b"1\nhellogreeting\thello\n"

    served = new.serve("served", listen="unix:qs.sock", token_file=None, http_listen=None)
    new.file("users.csv", "id,name,email\nusers/1,Ann,ann@example.com\n")
    subprocess.run(
        ["zstd", "-q", "--rm", new.file("data.jsonl", json_lines({"a": "1"}))], check=True
    )
    shell.run(imports)
    assert new.contents("--server", served.address) == {"a": "1"}

    new.file("flags.jsonl", json_lines({"flags/new": "on"}))
    assert shell.run(sync).split() == [b"+", b"flags/new"]

    shell.run(exports)
    assert (new.directory / "data.jsonl").read_text().count("\n") == 2
    users = (new.directory / "users.csv").read_text()
    assert users.splitlines() == ["key,value", "users/1,ann@example.com"]

    serve, working_set = commands(sizing)
    shell.run(serve.replace("...", "--dir data --listen unix:logged.sock"))
    new.file("reads.log", "a\nb\na\n")
    assert b"%" in shell.run(working_set)


def test_operating(shell, release, new, free_address):
    (block,) = release.blocks("docs/operating.md", "sh")
    addresses = {address: free_address() for address in set(re.findall(r"127\S+", block))}
    block = re.sub(r"127\S+", lambda address: addresses[address[0]], block)
    new("init", "--dir", "root")  # The changelog's step for a new root.
    assert shell.run(block) == b"1\nhello"


def test_http(shell, release):
    (block,) = release.blocks("docs/http.md", "sh")
    assert shell.run(block) == b"1\nhello"


def test_archive(shell, release, new):
    (block,) = release.blocks("docs/archive.md", "sh")
    block = block.replace("s3://bucket/prefix", f"file://{new.directory}/bucket")
    publish, *read = commands(block)
    new("put", "--dir", "data", "greeting", "hello")
    shell.run(publish)
    eventually((new.directory / "bucket/default/CURRENT").exists)
    shell.run("\n".join(read))
    assert new.contents("--dir", "new-root") == {"greeting": "hello"}
    assert new("get", "--server", "unix:copy.sock", "greeting", "--wait-for", "1") == b"hello"


# These servers would listen on every interface and look for other machines, so only their settings
# are checked.
def test_fleet(shell, release, new, certificates):
    (block,) = release.blocks("docs/fleet.md", "sh")
    security = "token-file: tokens\ntls-cert: node.pem\ntls-key: node.key\ntls-ca: ca.pem\n"
    new.file("security.yaml", security)
    settings = shell.run("export HOST=here\n" + block.replace("qs serve", "qs serve --check"))
    assert re.findall(rb"^ +role: (\w+)", settings, re.MULTILINE) == [
        b"replica",
        b"proxy",
        b"proxy",
    ]


def test_highly_available_root(shell, release, new, certificates):
    (block,) = release.blocks("docs/ha-root.md", "sh")
    serve, put = commands(block.replace("/var/lib/qs", "data").replace("etcd-ca.pem", "ca.pem"))
    assert b"etcd1:2379" in shell.run(serve.replace("qs serve", "qs serve --check"))

    root = new.serve("root", tls_cert="node.pem", tls_key="node.key")
    assert shell.run(re.sub(r"root\d:7400", root.address, put)) == b"1\n"


def test_files_of_settings(release, new, certificates):
    (several,) = release.blocks("docs/settings.md", "yaml")
    deployed = (release.source / "examples/deploy/qs.yaml").read_text()
    new.file("upstream-token", (new.directory / "tokens").read_text())
    new("init", "--dir", "flags")  # The changelog's step for a new root.
    for text in several, deployed:
        new.file("qs.yaml", re.sub("/etc/qs/|/var/lib/|/srv/", "", text))
        assert b"upstream" in new("serve", "--check", "--config", "qs.yaml")


def test_every_command_flag_and_setting_is_still_there(old, new):
    names = re.findall(r"^  ([a-z][a-z-]+)  ", old("--help").decode(), re.MULTILINE)
    assert "serve" in names

    def flags(program, command):
        return set(re.findall(r"^ +(--[a-z-]+)", program(command, "--help").decode(), re.MULTILINE))

    for command in names:
        assert flags(old, command) - flags(new, command) == set(), command


def test_every_metric_and_field_of_status_is_still_there(old, new):
    def names(program, name):
        root = program.serve(f"{name}-root", archive=f"file://{program.directory}/{name}-bucket")
        proxy = program.follow(root, "proxy", dir=f"{name}-proxy")
        found = set()
        for node in root, proxy:
            node.get("/v1/kv/absent")
            found |= set(re.findall(rb"^# TYPE (.+)", node.admin("/metrics").body, re.MULTILINE))
            found |= set(program.status(*node.target))
        return found

    assert names(old, "old") - names(new, "new") == set()
