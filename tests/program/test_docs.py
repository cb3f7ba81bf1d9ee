"""The README and docs/ stay true: their commands run, their snippets compile and their links lead
somewhere. A new fenced block needs a test that `follows` it, or a reason in EXEMPT."""

import fnmatch
import functools
import grp
import json
import os
import random
import re
import shlex
import subprocess
import textwrap

import grpc
import pytest
import yaml
from google.protobuf import descriptor_pb2, json_format, message_factory
from harness import PATIENCE, REPOSITORY, WRITER, eventually, json_lines, request
from manual import (
    HEADING,
    PAGES,
    Terminal,
    anchor,
    commands,
    prose,
    read_blocks,
    resembles,
    shape,
    source_file,
)
from test_etcd import etcd  # noqa: F401
from test_fleet import consul  # noqa: F401

BLOCKS = read_blocks()
FOLLOWED = set()

# The shell blocks among these still have their syntax, scripts, flags and CMake options checked.
EXEMPT = {
    "README.md#qs sh": "builds qs; .ci/run and check-package.sh run these scripts",
    "embedding.md#installing sh": "packs a whole build, as check-package.sh does",
    "embedding.md#installing cmake 2": "builds qs again, as check-package.sh does",
    "embedding.md#newer-libraries sh": "downloads libraries, as check-conda-forge.sh does",
    "performance.md#* sh*": "a benchmark takes minutes and gigabytes",
    "testing.md#* sh*": "runs other tests, for minutes or hours",
    "architecture.md#* text*": "a diagram",
}


def follows(*names):
    """Gives a test these blocks as its `blocks`, and counts them as checked."""
    FOLLOWED.update(names)
    return pytest.mark.parametrize("blocks", [names], ids=[""], indirect=True)


@pytest.fixture
def blocks(request):
    return [BLOCKS[name].text for name in request.param]


@pytest.fixture
def terminal(qs):
    terminal = Terminal(qs)
    yield terminal
    terminal.close()


# Every page.


def test_every_block_is_checked_or_exempt():
    exempt = {pattern: fnmatch.filter(BLOCKS, pattern) for pattern in EXEMPT}
    assert [pattern for pattern, names in exempt.items() if not names] == []
    assert set(BLOCKS).difference(*exempt.values()) == FOLLOWED


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", prose(page)):
            file, _, heading = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (
                heading and heading not in map(anchor, HEADING.findall(prose(target)))
            ):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_shell_blocks_parse_and_name_only_what_exists():
    options = re.findall(r"option\((\w+)", (REPOSITORY / "CMakeLists.txt").read_text())
    for name, block in BLOCKS.items():
        if block.language == "sh":
            assert subprocess.run(["bash", "-n", "-c", block.text]).returncode == 0, name
            assert set(re.findall(r"-D(QS_\w+)", block.text)) <= set(options), name
            for script in re.findall(r"\b(?:scripts|examples)/\S+\.sh", block.text):
                assert os.access(REPOSITORY / script, os.X_OK), name


def test_every_command_in_a_block_or_a_sentence_has_the_flags_that_it_is_given(qs):
    @functools.cache
    def flags(command):
        return set(re.findall(r"--[\w-]+", qs(command, "--help").decode()))

    known = re.findall(r"(?m)^  ([a-z][\w-]*)  ", qs("--help").decode())
    shell = [block.text for block in BLOCKS.values() if block.language == "sh"]
    lines = [command for script in shell for command in commands(script)]
    lines += [span for page in PAGES for span in re.findall(r"`([^`]+)`", prose(page))]
    uses = [
        use for line in lines for use in re.findall(r"(?:^|\| )qs\s+([a-z][\w-]*)([^|]*)", line)
    ]
    assert len(uses) > 100
    for command, rest in uses:
        assert command in known
        assert set(re.findall(r"(?<!\S)--[\w-]+", rest)) <= flags(command), f"qs {command}{rest}"


# The README, and the library.


@follows(
    "README.md#examples sh",
    "README.md#examples sh 2",
    "README.md#examples python",
    "README.md#examples sh 3",
)
def test_the_readme(terminal, blocks):
    start, curl, python, redis = blocks
    terminal.run(start)
    assert terminal.run(curl) == "hello"
    terminal.python(python)
    assert terminal.run(redis) == "hello\n"


# Each C++ snippet, in the order in which it runs, with what must hold after it.
README_CPP = {"README.md#examples cpp": 'ready.ok() && greeting.value()->value == "hello"'}
ATTACH_CPP = {"attach.md#c-and-c cpp": "true"}
EMBEDDING_CPP = {
    "embedding.md#the-roles cpp": 'caught_up.ok() && flag.value()->value == "on"',
    "embedding.md#writing cpp": "index.ok()",
    "embedding.md#prefixes cpp": "replaced.ok()",
    "embedding.md#time-to-live cpp": "until > absl::Now() && until < absl::InfiniteFuture()",
    "embedding.md#reading cpp": "!scan->Next().value()",
    "embedding.md#a-parsed-object-that-stays-current cpp": "parsed.ok() && blocked->Get()",
    "embedding.md#metrics cpp": 'page.find("qs_serving 1") != page.npos',
    "embedding.md#who-wrote-what cpp": '!root->Get("flag/dark-mode").value()',
    "embedding.md#testing-your-code cpp": "moved.ok() && absl::IsUnavailable(stale.status())",
}
CPP_HEADER = """
#include <qs/attached_reader.h>
#include <iostream>
#include <unordered_set>
"""
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(manual C CXX)
add_executable(app app.cc)
{documented}
target_link_libraries(app PRIVATE qs::testing qs::attach)
add_executable(reader reader.c)
target_link_libraries(reader PRIVATE qs::attach)
# The flags of a sanitizer are among those for C++.
set_target_properties(reader PROPERTIES LINKER_LANGUAGE CXX)
"""


def cpp_program():
    """One main(), in which each snippet of a page sees the variables of those before it."""
    source = [CPP_HEADER, "int main() {"]
    for snippets in (README_CPP, ATTACH_CPP, EMBEDDING_CPP):
        for name, outcome in snippets.items():
            source += ["{", BLOCKS[name], f'if (!({outcome})) return std::cerr << "{name}", 1;']
        source.append("}" * len(snippets))
    return source_file([*source, "}"])


@follows(
    "embedding.md#installing cmake", "attach.md#c-and-c c", *README_CPP, *ATTACH_CPP, *EMBEDDING_CPP
)
def test_c_and_cpp_snippets_build_against_an_installed_qs_and_run(qs, terminal, blocks):
    build = qs.binary.parents[2]
    prefix = qs.directory / "prefix"
    terminal.execute("cmake", "--install", build, "--prefix", prefix)

    # The README's proxy and that of embedding.md follow different roots.
    cpp = terminal.confine(cpp_program()).replace('.dir = "proxy"', '.dir = "first"', 1)
    qs.file("app.cc", cpp.replace("absl::Seconds(10)", f"absl::Seconds({PATIENCE})"))
    c = ["#include <qs/attach.h>\n#include <stdio.h>\nint main(void) {"]
    c += [BLOCKS["attach.md#c-and-c c"], "qs_detach(reader); return code != QS_FOUND; }"]
    qs.file("reader.c", terminal.confine(source_file(c)))
    qs.file("CMakeLists.txt", PROJECT.format(documented=blocks[0]))
    # A host must be built as the libraries were, if that was with a sanitizer.
    tools = r"(?m)^CMAKE_(?:(?:C|CXX)_(?:COMPILER|FLAGS)|EXE_LINKER_FLAGS):.*"
    same = [f"-D{line}" for line in re.findall(tools, (build / "CMakeCache.txt").read_text())]
    terminal.execute("cmake", "-B", "build", "-G", "Ninja", f"-Dqs_ROOT={prefix}", *same)
    terminal.execute("cmake", "--build", "build")

    terminal.run(BLOCKS["README.md#examples sh"].text)
    assert terminal.execute("build/reader") == "hello\n"
    printed = terminal.execute("build/app")
    assert printed.split() == ["hello", "on", "since", "index", "1", "flag/dark-mode", "ann"]


@follows(
    "attach.md#reading-from-other-processes sh",
    "attach.md#python python",
    "attach.md#event-loops python",
    "attach.md#workers-and-access sh",
)
def test_attaching(qs, terminal, blocks):
    start, calls, event_loop, for_workers = blocks
    terminal.run("qs put --dir upstream greeting hello")
    terminal.run("qs serve --dir upstream --listen unix:replica.sock")
    terminal.run(start)
    assert terminal.run("qs get --server unix:qs.sock greeting --wait-for 1") == "hello"
    terminal.python(calls)
    terminal.python(
        "import asyncio, qs_attach\nasync def read(reader, key):\n"
        + textwrap.indent(event_loop + "return value\n", "    ")
        + 'assert asyncio.run(read(qs_attach.Reader("unix:attach.sock"), "greeting")) == b"hello"'
    )

    terminal.stop_last_server()
    terminal.run(in_own_group(for_workers).replace("qs serve ...", start.strip()))
    assert (qs.directory / "attach.sock").stat().st_mode & 0o777 == 0o660


def in_own_group(text):
    return text.replace("www-data", grp.getgrgid(os.getgid()).gr_name)


# The command line.


@follows("cli.md#the-command-line sh", "cli.md#who-changed-what sh", "cli.md#deleting-a-prefix sh")
def test_writes_and_their_log(qs, terminal, blocks):
    start, log, delete = blocks
    assert terminal.run(start) == "1\nhellogreeting\thello\n"
    assert "for the launch" in terminal.run(log)
    qs("put", "--dir=data", "old/key", "")
    assert "old/key" in terminal.run(delete)
    assert qs.contents("--dir=data") == {"greeting": "hello", "old/key": ""}


@follows("cli.md#backup-and-restore sh")
def test_backup_and_restore(qs, terminal, blocks):
    for database in ("dns", "flags"):
        qs("put", "--dir=served", "--db", database, "key", database)
    terminal.run("qs serve --dir served --db dns --db flags --listen unix:qs.sock")
    terminal.run(blocks[0])
    assert qs.contents("--dir=data", "--db=flags") == {"key": "flags"}
    assert qs.contents("--dir=data2", "--db=dns") == {"key": "dns"}


@follows("cli.md#import sh", "cli.md#export sh", "cli.md#import yaml", "cli.md#syncing-a-prefix sh")
def test_import_and_export(qs, terminal, blocks):
    imports, exports, settings, sync = blocks
    qs.file("users.csv", "id,name,email\nusers/1,Ann,ann@example.com\n")
    qs.file("blocklist.txt", "ads.example.com\n")
    qs.file("data.jsonl.zst", subprocess.check_output("zstd", input=json_lines({"a": "1"})))
    qs("init", "--dir=served")
    terminal.run("qs serve --dir served --listen unix:qs.sock")
    terminal.run(imports)
    assert qs.contents("--server=unix:qs.sock") == {"a": "1"}
    assert terminal.run(exports).splitlines() == ["key,value", "users/1,ann@example.com"]
    assert '"blocked/ads.example.com"' in (qs.directory / "data.jsonl").read_text()

    promised = dict(re.findall(r"(\S+) = (\w+)", settings))
    qs("import", "--dir=settings", qs.file("flags.yaml", settings))
    assert qs.contents("--dir=settings") == promised
    planned = terminal.run(sync)
    assert all(f"flags/{key}" in planned for key in promised)


@follows("cli.md#files-in-a-directory sh", "cli.md#sizing-a-cache sh")
def test_files_in_a_directory_and_sizing_a_cache(qs, terminal, blocks):
    export, sizing = blocks
    serve, working_set = commands(sizing)
    # Enough keys for a sample of 1% to have some.
    values = {f"key{number}": "" for number in range(2000)} | {"nginx/sites/shop": "listen 80;"}
    qs("import", "--dir=data", "-", stdin=json_lines(values))
    terminal.run(serve.replace("...", "--dir data --listen unix:qs.sock --resp-listen unix:r.sock"))

    # The stand-in comes first on the PATH, so that no real nginx is signalled.
    qs.file("bin/nginx", '#!/bin/sh\necho "stand-in $*"\n').chmod(0o755)
    watch = terminal.start(terminal.confine(export))
    eventually(lambda: "stand-in -s reload" in watch.log())
    assert (qs.directory / "conf/sites/shop").read_text() == "listen 80;"

    terminal.execute("redis-cli", "-s", "r.sock", "mget", *values)
    terminal.stop_last_server()
    assert "%" in terminal.run(working_set)


@follows("damage.md#a-damaged-root text")
def test_a_repair_reports_as_shown(qs, root, terminal, blocks):
    command, report = blocks[0].removeprefix("$ ").split("\n", 1)
    dice = random.Random(1)
    values = {f"key{number:06}": dice.randbytes(100).hex() for number in range(2000)}
    # A copy from a server has no log, from which the repair could make up the loss.
    qs("import", *root.target, "-", stdin=json_lines(values))
    qs("backup", *root.target, "copy")
    qs("restore", "copy", "--dir=qs")
    table = max(qs.directory.glob("qs/data.*/*.sst"), key=lambda path: path.stat().st_size)
    content = bytearray(table.read_bytes())
    content[len(content) // 3] ^= 0x40
    table.write_bytes(content)
    printed = terminal.run(f"{command} 2>&1", code=1).replace(f"{qs.directory}/", "")
    assert resembles(printed, terminal.confine(report)), printed


# Operating.


@follows("operating.md#operating sh", "operating.md#changing-the-root sh")
def test_three_roles_and_then_a_promotion(terminal, blocks):
    start, promote = blocks
    assert terminal.run(start) == "1\nhello"
    terminal.run("qs get --server 127.0.0.1:7410 --token-file read.token greeting --wait-for 1")
    for _ in ("proxy", "replica"):
        terminal.stop_last_server()
    terminal.run(promote)
    put = "qs put --token-file write.token greeting hi --server"
    assert terminal.run(f"{put} 127.0.0.1:7410") == "2\n"
    eventually(lambda: "deposed" in terminal.servers[0].log())
    eventually(lambda: not terminal.succeeds(f"{put} 127.0.0.1:7400"))


@follows("operating.md#tokens text")
def test_each_token_may_do_what_its_comment_says(qs, blocks):
    qs.file("tokens", blocks[0])
    reader, writer, ci = (line.split()[0] for line in commands(blocks[0]))
    root = qs.serve("root", "--db=dns", "--db=flags", "--db=other")
    for token, method, target, status in [
        (reader, "GET", "key?db=other", 404),
        (reader, "PUT", "key?db=dns", 403),
        (writer, "PUT", "key?db=dns", 200),
        (writer, "PUT", "key?db=flags", 200),
        (writer, "GET", "key?db=other", 403),
        (ci, "GET", "key?db=flags", 200),
        (ci, "GET", "key?db=dns", 403),
        (ci, "PUT", "key?db=flags", 403),
        (ci, "PUT", "app/key?db=flags", 200),
        (ci, "PUT", "job/key?db=flags", 200),
    ]:
        assert root.get(f"/v1/kv/{target}", token=token, method=method).status == status, target
    assert (
        json.loads(qs("log", *root.target, "--db=flags", "--limit=1", "--json"))["author"] == "ci"
    )


@follows("operating.md#certificates sh", "operating.md#certificates text")
def test_certificates_from_nothing(qs, terminal, blocks):
    start, refusals = blocks
    assert terminal.run(start).endswith("\n1\n")
    as_replica = "--tls-ca pki/ca.pem --tls-cert pki/replica.pem --tls-key pki/replica.key"
    read = f"qs get --server 127.0.0.1:7410 {as_replica} greeting --wait-for 1"
    assert terminal.run(read) == "hello"
    assert not terminal.succeeds(f"qs put --server 127.0.0.1:7400 {as_replica} greeting hi")

    qs.certificate("edge")
    expire = "-clrext -CA pki/ca.pem -CAkey pki/ca.key -days -1"
    terminal.run(f"openssl x509 -in edge.pem {expire} -out expired.pem")
    for flags in ("--tls-ca pki/ca.pem --tls-cert expired.pem --tls-key edge.key", ""):
        assert not terminal.succeeds(f"qs status --server 127.0.0.1:7400 {flags}")
    for line in terminal.confine(refusals).splitlines():
        eventually(lambda line=line: line in terminal.servers[0].log())


@follows("operating.md#rotating-an-authority sh")
def test_rotating_an_authority(terminal, blocks):
    start = BLOCKS["operating.md#certificates sh"].text
    create, trust_both, replace, trust_new = blocks[0].split("\n\n")
    root, replica = "127.0.0.1:7400", "127.0.0.1:7410"

    def client(server, trusts, presents):
        identity = f"--tls-cert {presents}/deploy.pem --tls-key {presents}/deploy.key"
        return f"--server {server} --tls-ca {trusts}/ca.pem {identity}"

    def await_on_both(trusts, presents, connects=True):
        for server in (root, replica):
            status = f"qs status {client(server, trusts, presents)}"
            eventually(lambda status=status: terminal.succeeds(status) == connects)

    def replicate(value):
        index = terminal.run(f"qs put {client(root, 'pki', 'pki')} key {value}").strip()
        read = f"qs get {client(replica, 'pki', 'pki')} key --wait-for {index}"
        assert terminal.run(read) == value

    terminal.run(start + create + "\ncp -r pki before\ncp -r new after")
    assert not terminal.succeeds(f"qs status {client(root, 'before', 'after')}")
    terminal.run(trust_both)
    await_on_both(trusts="before", presents="after")
    replicate("both")
    terminal.run(replace)
    await_on_both(trusts="after", presents="before")
    replicate("replaced")
    terminal.run(trust_new)
    await_on_both(trusts="after", presents="before", connects=False)
    # The replica's connection has outlasted every step, so have it make a new one.
    terminal.stop_last_server()
    terminal.run(next(command for command in commands(start) if "--role replica" in command))
    replicate("rotated")


@follows("settings.md#several-databases yaml", "settings.md#unix-sockets yaml")
def test_files_of_settings(qs, terminal, blocks):
    several, sockets = (terminal.confine(in_own_group(block)) for block in blocks)
    checked = yaml.safe_load(qs("serve", "--check", "--config", qs.file("several.yaml", several)))
    roles = {name: database["role"] for name, database in checked["databases"].items()}
    assert roles == {"dns": "replica", "assets": "proxy", "site/flags": "root"}

    qs.file("sockets.yaml", sockets)
    terminal.run("qs init --dir data\nqs serve --dir data --config sockets.yaml")
    modes = [(qs.directory / name).stat().st_mode & 0o777 for name in ("qs.sock", "attach.sock")]
    assert modes == [0o600, 0o660]


@follows("archive.md#the-archive-and-its-read-cache sh")
def test_an_archive_and_its_cache(qs, terminal, blocks):
    """A directory stands for the bucket. test_archive.py has the same against S3."""
    script = blocks[0].replace("s3://bucket/prefix", f"file://{qs.directory}/bucket")
    publish, *readers = commands(script)
    qs("put", "--dir=data", "greeting", "hello")
    terminal.run(publish)
    terminal.stop_last_server()  # It publishes all that it has before it exits.
    terminal.run("\n".join(readers))
    assert qs.contents("--dir=new-root") == {"greeting": "hello"}
    assert qs("get", "--server=unix:copy.sock", "greeting", "--wait-for=1") == b"hello"


@follows("fleet.md#running-a-fleet sh")
def test_a_fleet_finds_itself_in_consul(qs, terminal, blocks, consul):  # noqa: F811
    terminal.environment |= {"QS_CONSUL": f"http://{consul}", "QS_DISCOVERY_REFRESH": "100ms"}
    qs.file("security.yaml", "token-file: tokens\n")
    qs("put", "--dir=root", "greeting", "hello")
    qs.serve("root", register="qs", consul=f"http://{consul}")
    for host, command in enumerate(commands(blocks[0])):
        # Each of these runs on a host of its own.
        command = re.sub(r"(0\.0\.0\.0|\$HOST):", f"host{host}:", command)
        terminal.run(command.replace("--dir data", f"--dir data{host}"))
    read = "qs get --server unix:qs.sock --token-file tokens greeting --wait-for 1"
    assert terminal.run(read) == "hello"


@follows("fleet.md#parents text")
def test_the_topology_is_drawn_as_shown(terminal, blocks):
    command, tree = blocks[0].removeprefix("$ ").split("\n", 1)
    terminal.run("""
        qs put --dir root greeting hello
        qs serve --name root --dir root --listen unix:root.sock
        qs serve --name ams-1 --dir a --listen unix:a.sock --role replica --upstream unix:root.sock
        qs serve --name web-7 --dir w --listen unix:w.sock --role proxy --upstream unix:a.sock
    """)
    eventually(lambda: resembles(terminal.run(command), tree))


@follows("ha-root.md#a-highly-available-root sh")
def test_the_commands_for_several_roots_are_valid(qs, terminal, blocks):
    """The roots' settings are only checked. test_etcd.py runs such roots on a real etcd."""
    init, serve, put = commands(blocks[0].replace("0.0.0.0:", "root1:"))
    terminal.run("examples/deploy/certificates.sh . node 127.0.0.1\ncp ca.pem etcd-ca.pem")
    terminal.run(f"{init}\n{serve} --check\n{serve.partition(' --etcd ')[0]}")
    assert terminal.run(put) == "1\n"


def check_copy(terminal, script, prefix):
    """Follows migrating.md, from a store that holds PREFIXcolour."""
    terminal.run("qs init --dir data\nqs serve --dir data --listen unix:qs.sock")
    terminal.run(script)
    assert terminal.qs.contents("--server=unix:qs.sock") == {f"{prefix}colour": "blue"}
    again = terminal.run(f"{commands(script)[-1]} --dry-run 2>&1")
    assert "0 added, 0 changed, 0 deleted" in again


@follows("migrating.md#copying-the-data sh")
def test_moving_from_etcd(terminal, blocks, etcd):  # noqa: F811
    terminal.environment["ETCDCTL_ENDPOINTS"] = etcd
    eventually(lambda: terminal.succeeds("etcdctl put /app/colour blue"))
    check_copy(terminal, blocks[0], "/app/")


@follows("migrating.md#copying-the-data sh 2")
def test_moving_from_consul(qs, terminal, blocks, consul):  # noqa: F811
    (qs.directory / "bin/consul").symlink_to(os.environ["QS_TEST_CONSUL"])
    terminal.environment["CONSUL_HTTP_ADDR"] = consul
    eventually(lambda: terminal.succeeds("consul kv put app/colour blue"))
    check_copy(terminal, blocks[0], "app/")


# The protocols.


@follows("http.md#the-http-api sh")
def test_curl(terminal, blocks):
    assert terminal.run(blocks[0]).strip() == '1\nhello{"index":2}'


@follows("redis.md#the-redis-protocol sh")
def test_redis_cli(terminal, blocks):
    assert terminal.run(blocks[0]) == "1\nhello\n"


@follows(
    "http.md#scan json",
    "http.md#wait-for-a-write json",
    "http.md#watch-a-prefix json",
    "http.md#write-a-batch json",
)
def test_http_bodies(qs, root, blocks):
    scan, current, watch, batch = blocks

    def send(method, target, body="1"):
        headers = {"Authorization": f"Bearer {WRITER}", "Content-Type": "application/json"}
        return request(root.http_address, target, headers, method, body).json()

    def events(query):
        lines = root.get(f"/v1/watch?prefix=app/&timeout=0s{query}").body.splitlines()
        return [e for e in map(json.loads, lines) if e["event"] not in ("heartbeat", "end")]

    send("PUT", "/v1/kv/a")
    send("PUT", "/v1/kv/b")
    assert shape(root.get("/v1/scan?limit=1").json()) == shape(json.loads(scan))
    proxy = qs.follow(root, "proxy")
    eventually(lambda: shape(proxy.get("/v1/current").json()) == shape(json.loads(current)))

    send("PUT", "/v1/kv/app/a")
    seen = events("")
    send("DELETE", "/v1/kv/app/a", None)
    seen += events(f"&after={seen[-1]['cursor']}")
    assert shape(seen) == shape(list(map(json.loads, watch.splitlines())))

    # The batch's conditions name the writes 7 and 9.
    for key in ("a", "a", "app/version", "app/old", "lock"):
        send("PUT", f"/v1/kv/{key}")
    assert send("POST", "/v1/batch", batch) == {"index": 10}
    assert qs("scan", *root.target, "--keys-only").split() == b"a app/canary app/version b".split()


@follows("grpc.md#from-another-language sh")
def test_the_requests_given_to_grpcurl(request, qs, root, blocks):
    """Debian has no grpcurl, so Python's gRPC sends each command's header, method and JSON."""
    compiled = qs.directory / "data.pb"
    protoc = [request.config.getoption("--protoc"), f"-I{REPOSITORY / 'proto'}", f"-o{compiled}"]
    subprocess.run([*protoc, "--include_imports", "qs/v1/data.proto"], check=True)
    files = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    messages = message_factory.GetMessages(files)
    methods = {f"qs.v1.Data/{method.name}": method for method in files[-1].service[0].method}
    with grpc.insecure_channel(root.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for command in commands(blocks[0].replace("$TOKEN", WRITER)):
            words = shlex.split(command)
            header, body = (words[words.index(flag) + 1] for flag in ("-H", "-d"))
            sent = json_format.Parse(body, messages[methods[words[-1]].input_type[1:]]())
            reply = channel.unary_unary(f"/{words[-1]}")(
                sent.SerializeToString(), PATIENCE, [tuple(header.split(": "))]
            )
    assert b"bar" in reply
