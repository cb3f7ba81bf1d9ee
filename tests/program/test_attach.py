"""Processes that read the memory of `qs serve --attach-listen`, through the Python package."""

import contextlib
import grp
import importlib
import math
import multiprocessing
import os
import pickle
import re
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller
from pathlib import Path

import pytest
from harness import PATIENCE, eventually, freeze, json_lines

FORK = multiprocessing.get_context("fork")
# The nodes have so little memory that such a value is never in it.
LARGE = "x" * 3_900_000
SMALL_NODE = {"memory": "16MiB"}


@pytest.fixture
def build(qs):
    return qs.binary.parents[2]


@pytest.fixture
def package(build, monkeypatch):
    monkeypatch.syspath_prepend(build / "python")
    return importlib.import_module("qs_attach")


@pytest.fixture
def address():
    """In a directory that other users can enter, unlike pytest's."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield f"unix:{directory}/attach.sock"


@pytest.fixture
def serve(qs, address):
    def start(role="root", upstream=None, **settings):
        settings |= SMALL_NODE | {"attach_listen": address}
        if upstream:
            return qs.follow(upstream, role, **settings)
        return qs.serve(role, **settings).wait_until_ready()

    return start


def write(qs, root, records):
    qs("import", "-", *root.target, stdin=json_lines(records))


@pytest.fixture
def node(qs, serve):
    root = serve()
    write(qs, root, {"a": "1", "é": "2", "empty": "", "large": LARGE})
    return root


@pytest.fixture
def reader(package, address, node):
    with package.Reader(address, timeout=PATIENCE) as reader:
        assert reader["a"] == b"1"
        yield reader


def raises(error, call, *arguments):
    try:
        call(*arguments)
    except error:
        return True
    return False


def in_child(function):
    child = FORK.Process(target=function, daemon=True)
    child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0


def kill(process):
    process.kill()
    process.wait()


def open_sockets():
    return sum(path.is_socket() for path in Path("/proc/self/fd").iterdir())


@pytest.mark.parametrize("role", ["root", "replica", "proxy"])
def test_every_role_shares_its_data(qs, package, serve, address, role):
    root = serve() if role == "root" else qs.serve("root")
    write(qs, root, {"a": "1", "large": LARGE})
    if role != "root":
        serve(role, root, **({"cache_window": "0s"} if role == "proxy" else {}))
    with package.Reader(address, timeout=PATIENCE) as reader:
        assert reader.get_many(["a", "b", "large"]) == [b"1", None, LARGE.encode()]
        reader.wait_for(int(qs("put", *root.target, "a", "2")), PATIENCE)
        assert reader["a"] == b"2"
        eventually(lambda: reader["a"] and not raises(package.WouldBlockError, reader.try_get, "a"))
        at = reader.position()
        assert (at.generation, at.index, at.ready, at.in_memory) == (1, 2, True, True)


def test_a_reader_is_a_read_only_mapping(package, reader):
    assert reader["é"] == reader["é".encode()] == reader.get("é") == b"2"
    assert reader["empty"] == b""
    assert reader["large"] == LARGE.encode()
    assert [key in reader for key in ("a", "empty", "large", "b")] == [True, True, True, False]
    assert (reader.get("b"), reader.get("b", 7), reader.try_get("b", 7)) == (None, 7, 7)
    with pytest.raises(KeyError, match="'b'"):
        reader["b"]
    with pytest.raises(package.WouldBlockError):
        reader.try_get("large")

    assert reader.get_many([]) == []
    assert reader.get_many(iter(["empty", b"b", "a"])) == [b"", None, b"1"]
    assert reader.get_many(["a", "b"] * 2048) == [b"1", None] * 2048
    assert reader.get_first(["b", b"a", "empty"]) == (b"a", b"1")
    assert reader.get_first(["b", "large", "a"]) == ("large", LARGE.encode())
    assert reader.get_first(["b"]) is None
    assert reader.get_first([]) is None


def test_mistakes_raise(package, address, reader):
    mistakes = [
        (TypeError, "bytes or str", lambda: reader.get(1)),
        (TypeError, "bytes or str", lambda: reader.get_many(["a", bytearray(b"a")])),
        (TypeError, "not one key", lambda: reader.get_first("abc")),
        (TypeError, "1 or 2 arguments", reader.get),
        (TypeError, "not iterable", lambda: list(reader)),
        (TypeError, "no len", lambda: len(reader)),
        (UnicodeEncodeError, "surrogates", lambda: "\ud800" in reader),
        (OverflowError, "negative", lambda: reader.wait_for(-1)),
        (package.InvalidError, "4096", lambda: reader.get_many(["a"] * 4097)),
        (package.InvalidError, "unix:PATH", lambda: package.Reader("localhost")),
        (package.InvalidError, "other", lambda: package.Reader(address, "other")),
        (package.InvalidError, "timeout", lambda: package.Reader(address, timeout=-1)),
        (package.InvalidError, "max_age", lambda: package.Reader(address, max_age=math.nan)),
        (package.UnavailableError, "connect", lambda: package.Reader(address + ".not")),
        (package.TimedOutError, "is at 1", lambda: reader.wait_for(2, timeout=0)),
    ]
    for error, text, call in mistakes:
        with pytest.raises(error, match=text):
            call()
    reader.close()
    for call in (reader.get, reader.try_get, reader.__contains__):
        assert raises(package.ClosedError, call, "a")
    assert raises(package.ClosedError, reader.get_many, [])
    assert raises(package.ClosedError, reader.position)
    assert raises(package.ClosedError, pickle.dumps, reader)


def test_children_inherit_a_reader_or_unpickle_one(reader):
    def read():
        assert reader.get_many(["a", "large"]) == [b"1", LARGE.encode()]

    read()  # It leaves a connection, which the child must not use.
    in_child(read)
    read()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(methodcaller("get", "a"), [reader]).get(PATIENCE) == b"1"


def test_closing_lets_another_threads_read_finish(package, node, reader):
    freeze(node.process)
    before = open_sockets()
    with ThreadPoolExecutor() as threads:
        read = threads.submit(reader.get, "large")
        # This thread could not run if the read kept the interpreter lock.
        eventually(lambda: open_sockets() > before)
        reader.close()
        assert raises(package.ClosedError, reader.get, "a")
        node.process.send_signal(signal.SIGCONT)
        assert read.result(PATIENCE) == LARGE.encode()
    assert open_sockets() == before


def test_a_signal_handler_can_end_any_wait(package, address, node):
    reader = package.Reader(address, timeout=None)

    def interrupt(call, argument):
        ticks = []

        def handle(*_):
            ticks.append(reader["a"])
            if len(ticks) == 3:  # Those that return must leave the wait alone.
                raise KeyboardInterrupt

        def tick():
            signal.signal(signal.SIGALRM, handle)
            signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
            assert raises(KeyboardInterrupt, call, argument)
            signal.setitimer(signal.ITIMER_REAL, 0)

        in_child(tick)

    assert reader["a"] == b"1"
    interrupt(reader.wait_for, 2)
    freeze(node.process)
    interrupt(reader.get, "large")
    kill(node.process)
    interrupt(reader.get, "large")


@pytest.mark.parametrize("fault", [freeze, kill])
def test_memory_answers_with_a_growing_age_while_a_root_is_away(package, address, node, fault):
    hasty = package.Reader(address, timeout=0.05)
    strict = pickle.loads(pickle.dumps(package.Reader(address, max_age=0.3, timeout=0.2)))
    assert eventually(lambda: not raises(package.Error, strict.get, "a"))
    fault(node.process)
    eventually(lambda: hasty.position().age > 0.3)
    assert hasty.get_many(["a", "b"]) == [b"1", None]
    assert raises(package.TimedOutError, hasty.get, "large")
    assert raises(package.StaleError, strict.get, "a")
    assert raises(package.StaleError, strict.__contains__, "b")
    if node.process.returncode is None:
        node.process.send_signal(signal.SIGCONT)
        eventually(lambda: not raises(package.Error, strict.get, "large"))


def test_a_root_that_starts_afresh_replaces_the_old_data(qs, serve, node, reader):
    node.stop()
    shutil.rmtree(qs.directory / "root")
    write(qs, serve(), {"b": "new"})
    eventually(lambda: "b" in reader)
    assert reader.get_many(["a", "b"]) == [None, b"new"]


def test_a_reader_without_address_space_uses_the_socket(package, address, node):
    def read():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20),) * 2)
        reader = package.Reader(address, timeout=PATIENCE)
        assert not reader.position().in_memory
        assert reader.get_many(["a", "b"]) == [b"1", None]

    in_child(read)


class Workers:
    """Four forked processes that check every answer. Write N sets every key to the number N."""

    def __init__(self, qs, package, address, root):
        self.qs = qs
        self.written = FORK.RawValue("q")
        self.seen = FORK.RawArray("q", 4)
        self.reader = package.Reader(address, timeout=PATIENCE)
        self.processes = {}
        self.advance(root)
        self.reader.wait_for(1, PATIENCE)
        for slot in range(len(self.seen)):
            self.processes[slot] = FORK.Process(target=self.work, args=[slot], daemon=True)
            self.processes[slot].start()

    def work(self, slot):
        """A wrong read or a failed one ends the process."""
        least = 0
        deadline = time.monotonic() + 4 * PATIENCE
        while time.monotonic() < deadline:
            # Two of the workers never ask the node, so they must notice a successor by themselves.
            for keys in [["a"], ["b", "a"], ["a", "large"] if slot % 2 else ["b"]]:
                least = max(least, self.reader.position().index)
                *values, absent = self.reader.get_many([*keys, "absent"])
                (number,) = {int(value[:8]) for value in values}
                assert absent is None and least <= number <= self.written.value
                least = number
            self.seen[slot] = least
            time.sleep(0.08 if slot % 2 else 0.002)

    def advance(self, root):
        """Makes a write, and waits until every worker has read it."""
        self.written.value += 1
        number = f"{self.written.value:8}"
        write(self.qs, root, {"a": number, "b": number, "large": number + LARGE})
        for slot, process in self.processes.items():
            eventually(lambda s=slot, p=process: self.seen[s] == int(number) or not p.is_alive())
            assert process.is_alive()

    def await_age(self):
        eventually(lambda: self.reader.position().age > 0.3)

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.join()


@pytest.fixture
def workers(qs, package, address):
    with contextlib.ExitStack() as stack:

        def start(root):
            started = stack.enter_context(contextlib.closing(Workers(qs, package, address, root)))
            started.advance(root)
            return started

        yield start


def test_no_read_fails_while_a_root_is_restarted_or_killed(qs, serve, workers):
    root = serve()
    readers = workers(root)

    log = qs.directory / "successor.log"
    with ThreadPoolExecutor() as threads:
        successor = threads.submit(serve, "successor", dir="root", lock_timeout="1m")
        eventually(lambda: log.exists() and "waiting for another process" in log.read_text())
        readers.advance(root)
        waiting = qs.started[1 + qs.started.index(root.process)]
        freeze(waiting)  # So that the workers read while neither node serves.
        root.stop()
        readers.await_age()
        waiting.send_signal(signal.SIGCONT)
        root = successor.result()
    readers.advance(root)

    kill(root.process)
    readers.await_age()
    readers.advance(serve())


def test_no_read_is_wrong_while_a_replica_is_frozen_wiped_and_promoted(qs, root, serve, workers):
    replica = serve("replica", root)
    readers = workers(root)

    freeze(replica.process)
    readers.await_age()
    replica.process.send_signal(signal.SIGCONT)
    readers.advance(root)

    kill(replica.process)
    shutil.rmtree(qs.directory / "replica")
    replica = serve("replica", root)
    readers.advance(root)

    root.stop()
    qs("promote", *replica.target)
    readers.advance(replica)
    assert readers.reader.position().generation == 2


def test_a_stopped_or_killed_reader_holds_up_nobody(serve, workers):
    root = serve()
    readers = workers(root)
    stopped = readers.processes.pop(1)
    os.kill(stopped.pid, signal.SIGSTOP)
    readers.processes.pop(3).kill()
    try:
        readers.advance(root)
        root.stop()
        root = serve()
        readers.advance(root)
    finally:
        readers.processes[1] = stopped
        os.kill(stopped.pid, signal.SIGCONT)
    readers.advance(root)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_needs_the_sockets_mode_and_group(package, serve, address):
    nobody, outsider = 65534, 65533

    def check(group, admitted):
        def attach():
            os.setgroups([])
            os.setgid(group)
            os.setuid(nobody)
            if admitted:
                reader = package.Reader(address, timeout=PATIENCE)
                assert reader.position().in_memory and "a" not in reader
            else:
                assert raises(package.DeniedError, package.Reader, address)

        in_child(attach)

    root = serve()
    check(nobody, admitted=False)
    root.stop()
    serve(attach_listen_mode="0660", attach_listen_group=grp.getgrgid(nobody).gr_name)
    check(nobody, admitted=True)
    check(outsider, admitted=False)


def test_the_c_library_is_small_and_needs_only_libc(build):
    library = build / "lib/attach/libqs-attach.so"
    dynamic = subprocess.check_output(["readelf", "--dynamic", library], text=True)
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    # The loader is part of the C library, and finds thread-local variables.
    assert [name for name in needed if not name.startswith("ld-")] == ["libc.so.6"]
    if "CMAKE_BUILD_TYPE:STRING=Release\n" in (build / "CMakeCache.txt").read_text():
        assert library.stat().st_size < 200_000
