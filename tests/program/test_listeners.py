"""The modes of unix sockets, and one qs serve taking over from another."""

import os
import signal
import socket

import pytest
from harness import PATIENCE, eventually

LISTENERS = ("listen", "http_listen", "resp_listen", "attach_listen", "admin_listen")
SOCKETS = {name: f"unix:{name}.sock" for name in LISTENERS}


def test_each_socket_has_its_own_mode_and_group(qs):
    def access():
        files = [(qs.directory / f"{name}.sock").stat() for name in LISTENERS]
        return [(file.st_mode & 0o777, file.st_gid) for file in files]

    server = qs.serve("root", **SOCKETS)
    assert {mode for mode, _ in access()} == {0o600}
    server.stop()
    group = 4242 if os.geteuid() == 0 else os.getegid()
    modes = dict(zip(LISTENERS, (0o640, 0o666, 0o606, 0o620, 0o662), strict=True))
    groups = {f"{name}_group": str(group) for name in LISTENERS}
    server = qs.serve("root", **SOCKETS, **groups)
    assert set(access()) == {(0o660, group)}
    server.stop()
    qs.serve("root", **SOCKETS, **{f"{name}_mode": f"{mode:o}" for name, mode in modes.items()})
    assert [mode for mode, _ in access()] == list(modes.values())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--listen-mode=0888"], "not a mode"),
        (["--http-listen-group=staff"], "http-listen-group needs http-listen to be unix:PATH"),
        (["--attach-listen=7400"], "attach-listen must be unix:PATH"),
        (["--resp-listen=unix:qs.sock"], "listen and resp-listen"),
        (["--resp-listen=6379"], "resp-listen: refusing"),
        (["--resp-db=default"], "resp-db needs resp-listen"),
        (["--resp-listen=unix:r.sock", "--resp-db=dns"], 'no database "dns"'),
    ],
)
def test_a_bad_listener_setting_fails_by_name(qs, flags, cause):
    assert cause in qs.error("serve", "--check", "--dir=data", "--listen=unix:qs.sock", *flags)


@pytest.mark.parametrize("role", ["replica", "proxy"])
def test_any_role_serves_attached_readers(qs, root, role):
    server = qs.follow(root, role, attach_listen="unix:attach.sock")
    with socket.socket(socket.AF_UNIX) as reader:
        reader.connect(str(qs.directory / "attach.sock"))
        eventually(lambda: b'qs_connections{listener="attach"} 1' in server.admin("/metrics").body)
    server.stop()
    assert not (qs.directory / "attach.sock").exists()


def start_successor(qs, name):
    flags = [f"--{name.replace('_', '-')}={address}" for name, address in SOCKETS.items()]
    log = qs.directory / f"{name}.log"
    with log.open("wb") as stderr:
        process = qs.start("serve", "--dir=root", "--lock-timeout=1h", *flags, stderr=stderr)
    eventually(lambda: "waiting for another process" in log.read_text())
    return process, log


def test_a_successor_waits_for_the_directory_before_it_binds(qs):
    qs("put", "--dir", "root", "k", "v")
    old = qs.serve("root", **SOCKETS)
    impatient = ("serve", "--dir=root", "--listen=unix:other.sock", "--lock-timeout=50ms")
    assert "still in use" in qs.error(*impatient)

    interrupted, log = start_successor(qs, "interrupted")
    interrupted.send_signal(signal.SIGTERM)
    assert interrupted.wait(PATIENCE) == 0 and "listening" not in log.read_text()

    new, log = start_successor(qs, "new")
    old.stop()
    eventually(lambda: "gRPC listening" in log.read_text() or new.poll() is not None)
    assert qs("get", "--server=unix:listen.sock", "k") == b"v", log.read_text()
    assert qs.curl("--unix-socket", "http_listen.sock", "http://qs/v1/kv/k").stdout == b"v"
