"""Python's runners for `qs_bench attach`, which speaks to it as bench/attach/child.h describes.

Arguments: the node's address, LMDB's directory, Redis's socket, and files of keys with one a line:
absent ones, present ones, and the present ones that Redis holds.
"""

import socket
import struct
import sys
from collections.abc import Callable
from pathlib import Path

import lmdb
import qs_attach
import redis

Get = Callable[[bytes], bytes | None]
TURN = struct.Struct("QQQ")


def run(get: Get, keys: list[bytes], first: int, count: int) -> None:
    while count > 0:
        start = first % len(keys)
        part = keys[start : start + count]
        for key in part:
            get(key)
        first += len(part)
        count -= len(part)


def main() -> None:
    address, lmdb_dir, redis_socket, *files = sys.argv[1:]
    absent, present, few = (Path(file).read_bytes().splitlines() for file in files)
    from_qs = qs_attach.Reader(address).get
    # One read transaction serves all lookups, which is py-lmdb's fastest way.
    from_lmdb = lmdb.open(lmdb_dir, readonly=True).begin().get
    from_redis = redis.Redis(unix_socket_path=redis_socket, single_connection_client=True).get

    # The check also maps the pages that the turns will read.
    if not (
        all(from_qs(key) is None and from_lmdb(key) is None for key in absent)
        and all((value := from_qs(key)) is not None and value == from_lmdb(key) for key in present)
        and all(from_redis(key) == from_qs(key) for key in few[:1000] + absent[:1000])
    ):
        sys.exit("a wrong answer")

    runners: list[tuple[Get, list[bytes]]] = [
        (from_qs, absent),
        (from_lmdb, absent),
        (from_redis, absent),
        (from_qs, present),
        (from_lmdb, present),
        (from_redis, few),
    ]
    line = socket.socket(fileno=sys.stdin.fileno())
    while request := line.recv(TURN.size, socket.MSG_WAITALL):
        number, first, count = TURN.unpack(request)
        run(*runners[number], first, count)
        line.send(b".")


if __name__ == "__main__":
    main()
