"""The Redis protocol, byte by byte. Where Redis has an answer, qs must give the same."""

import base64
import json
import random
import select
import signal
import threading

import pytest
from harness import PATIENCE, READER, WRITER, eventually, freeze, json_lines, request
from resp import Connection, Error, connect, encode, start_redis

DATA = {b"user:%d" % n: b"v%d" % n for n in range(60)} | {
    b"empty": b"",
    b"bin\0\xff\r\n": b"\r\n\0\xfe",
    b"a*b": b"star",
    b"a[b": b"bracket",
    b"a-b": b"dash",
    b"a\\": b"backslash",
    b"large": b"compressible " * 10_000,
    b"k" * 4096: b"longest",
}
KEYS = [*DATA, b"absent", b"", b"k" * 5000]


def serve(qs, name="root", *flags, **settings):
    return qs.serve(name, *flags, resp_listen="0", **settings)


def load(qs, server, data):
    def line(key, value):
        key, value = base64.b64encode(key).decode(), base64.b64encode(value).decode()
        return json.dumps({"key_base64": key, "value_base64": value}) + "\n"

    qs("import", *server.target, "-", stdin="".join(map(line, data, data.values())).encode())
    return server


def write(server, method, target, body):
    headers = {"Authorization": f"Bearer {WRITER}", "Content-Type": "application/json"}
    return request(server.http_address, target, headers, method, body).json()


def cold_proxy(qs, root, **settings):
    return qs.follow(root, "proxy", resp_listen="0", cache_window="0s", **settings)


@pytest.fixture
def root(qs):
    return load(qs, serve(qs), DATA)


@pytest.fixture
def redis(qs):
    return Connection(f"unix:{start_redis(qs, DATA)}")


@pytest.mark.parametrize(("role", "version"), [("root", 2), ("proxy", 3)])
def test_replies_are_those_of_redis(qs, root, redis, role, version):
    server = root if role == "root" else cold_proxy(qs, root)
    verbs = ("EXISTS", "TYPE", "TTL", "pttl", "get", "StrLen", "GET")
    commands = [(verb, key) for verb in verbs for key in KEYS]
    commands += [("MGET", *KEYS), ("EXISTS", *KEYS, *KEYS), ("MGET", "user:1", "absent", "user:1")]
    commands += [("PING",), ("PING", "hi"), ("ECHO", b"\0"), ("DBSIZE",), ("SELECT", 0)]
    commands += [("SELECT", 99), ("GET",), ("GET", "a", "b"), ("MGET",), ("DBSIZE", 1)]
    commands += [("SCAN", "x"), ("SCAN", 0, "COUNT", 0), ("SCAN", 0, "COUNT", "x"), ("HELLO", 4)]
    commands += [("SCAN", 0, "MATCH"), ("SCAN", 0, "NO", 1), ("AUTH", "wrong"), ("EXEC",)]
    commands += [("CLIENT", "GETNAME"), ("CLIENT", "SETNAME", "a b"), ("CLIENT", "SETNAME", "me")]
    commands += [("CLIENT", "GETNAME"), ("DISCARD",), ("MULTI",), ("EXEC",)]
    for ending in [[], [("DBSIZE",), ("TTL", "empty"), ("SCAN", "x")], [("MULTI",)], [("GET",)]]:
        commands += [("MULTI",), ("GET", "user:1"), ("MGET", "no", "large"), ("PING",), *ending]
        commands += [("EXEC",)]
    commands += [("MULTI",), ("GET", "empty"), ("DISCARD",), ("GET", "empty"), ("QUIT",)]

    def transcript(connection):
        assert connection("GET", "empty") == Error("NOAUTH Authentication required.")
        connection("HELLO", version, "AUTH", "default", READER)
        connection.received.clear()
        connection.pipeline(*commands)
        assert connection.is_closed()
        return connection.received

    assert transcript(Connection(server.resp_address)) == transcript(redis)


def test_hello_and_info_describe_the_node(root, redis):
    ours = connect(root)
    hello = ours("HELLO", 3)
    assert hello.keys() == redis("HELLO", 3, "AUTH", "default", READER).keys()
    assert (hello[b"proto"], hello[b"role"]) == (3, b"master")
    assert ours("INFO", "replication").startswith(b"txt:# Replication\r\nrole:master\r\n")
    assert ours("HELLO", 2)[:2] == [b"server", b"qs"]
    assert {b"loading:0", b"qs_index:1"} <= set(ours("INFO").split())


def test_every_write_of_redis_is_refused(root, redis):
    redis("AUTH", READER)
    writes = [info[0] for info in redis("COMMAND") if "write" in info[2]]
    assert len(writes) > 90
    ours = connect(root, WRITER)
    assert {reply.code for reply in ours.pipeline(*((w, "k", "v") for w in writes))} == {"READONLY"}
    replies = ours.pipeline(("MULTI",), ("SET", "k", "v"), ("EXEC",), ("KEYS", "*\r\n"))
    assert [reply.code for reply in replies[1:]] == ["READONLY", "EXECABORT", "ERR"]


def test_scan_matches_as_redis_does(root, redis):
    redis("AUTH", READER)
    ours = connect(root)
    patterns = [b"*", b"", b"user:?", b"*:[1-3]5", b"user:[^0-4]*", b"a\\*b", b"bin\0*", b"a\\"]
    dice = random.Random(1)
    patterns += [
        b"a" + bytes(dice.choices(b"ab*?[]^-\\", k=dice.randint(1, 5))) for _ in range(200)
    ]
    for pattern in patterns:
        options = ("MATCH", pattern, "COUNT", 25)
        assert ours.scan(*options) == sorted(redis.scan(*options)), pattern
    assert ours.scan("TYPE", "string") == sorted(DATA)
    assert ours.scan("TYPE", "hash") == []
    assert ours.scan("MATCH", "*k" * 100 + "x") == []


def test_a_cursor_that_is_not_held_is_an_error(qs, root):
    ours = connect(root)
    cursors = [0]
    for _ in range(3):
        cursors.append(ours("SCAN", cursors[-1], "COUNT", 1)[0])
    other = connect(root)
    assert other("SCAN", cursors[2], "COUNT", 1)[1] == [sorted(DATA)[2]]
    assert "expired" in other("SCAN", cursors[1]).line
    assert "expired" in connect(cold_proxy(qs, root))("SCAN", cursors[3]).line
    for _ in range(16):
        ours.pipeline(*[("SCAN", 0, "COUNT", 1)] * 1024)
    assert "expired" in ours("SCAN", cursors[3]).line


def test_ttl_is_reported_without_a_fetch(qs, root):
    write(root, "PUT", "/v1/kv/lease?ttl=1h", b"v")
    proxy = cold_proxy(qs, root)
    ours = connect(proxy)
    assert 3000 < ours("TTL", "lease") <= 3600
    assert 3_000_000 < ours("PTTL", "lease") <= 3_600_000
    assert (ours("EXISTS", "lease"), ours("TYPE", "lease")) == (1, "string")
    assert qs.status(*proxy.target)["fetched_keys"] == 0


def test_select_and_tokens(qs):
    qs.file("tokens", f"{WRITER} read,write\n{READER} read dns 7\n")
    names = ("dns", "site/flags", "7")
    server = serve(
        qs, "data", *(f"--db={n}" for n in names), "--resp-db=site/flags", "--resp-db=dns"
    )
    for name in names:
        qs("put", *server.target, "--db", name, "k", name)
    anyone = connect(server, WRITER)
    assert anyone("GET", "k") == b"site/flags"
    for choice, name in [(1, b"dns"), (7, b"7"), ("site/flags", b"site/flags"), (0, b"site/flags")]:
        assert anyone.pipeline(("SELECT", choice), ("GET", "k")) == ["OK", name]
    assert anyone("SELECT", 2).code == "ERR"

    limited = connect(server)
    refused = limited.pipeline(("GET", "k"), ("DBSIZE",), ("SELECT", 0), ("SELECT", "missing"))
    assert [reply.code for reply in refused] == ["NOPERM"] * 4
    assert b"qs_index" not in limited("INFO")
    assert limited.pipeline(("SELECT", 1), ("GET", "k"), ("MULTI",), ("GET", "k"))[1] == b"dns"
    qs.file("tokens", f"{WRITER} read,write\n")
    eventually(lambda: Connection(server.resp_address)("AUTH", READER) != "OK")
    assert [reply.code for reply in limited.pipeline(("EXEC",), ("GET", "k"))] == ["NOAUTH"] * 2
    assert 'qs_refused_credentials_total{listener="resp"}' in server.admin("/metrics").body.decode()


def test_database_0_is_never_a_guess(qs):
    ours = connect(serve(qs, "data", "--db=a", "--db=b"))
    assert "SELECT" in ours("GET", "k").line
    assert ours.pipeline(("PING",), ("SELECT", "b"), ("GET", "k")) == ["PONG", "OK", None]
    assert connect(serve(qs, "one", "--db=only"))("GET", "k") is None


def test_a_transaction_and_an_mget_each_read_one_index(root):
    def flip(n):
        operations = [{"op": "put", "key": key, "value": str(n)} for key in "ab"]
        operations.append({"op": "put", "key": f"n{n}", "value": ""})
        write(root, "POST", "/v1/batch", json.dumps({"operations": operations}))

    flip(0)
    writer = threading.Thread(target=lambda: [flip(n) for n in range(1, 100)])
    writer.start()
    ours, seen = connect(root), 0
    while seen < 99:
        both = [("MULTI",), ("GET", "a"), ("GET", "b")]
        replies = ours.pipeline(("MGET", "a", "b"), *both, ("EXEC",), *both, ("DBSIZE",), ("EXEC",))
        for a, b, *_ in (replies[0], replies[4], replies[9]):
            assert a == b and int(a) >= seen
            seen = int(a)
        count = replies[9][2]
        assert count == len(DATA) + 3 + seen or "try again" in count.line
    writer.join()


def test_a_miss_holds_up_only_its_connection_and_fails_as_an_error(qs, root):
    proxy = cold_proxy(qs, root, resp_read_timeout=f"{PATIENCE}s", fetch_timeout=f"{PATIENCE}s")
    ours = connect(proxy)
    assert ours("GET", "user:0") == b"v0"
    freeze(root.process)
    waiting = [connect(proxy) for _ in range(40)]
    for n, connection in enumerate(waiting, 1):
        connection.send(("GET", f"user:{n}"), ("GET", "user:0"), ("MGET", "no", f"user:{n}"))
    assert ours.pipeline(("GET", "user:0"), ("GET", "no"), ("TTL", "user:1")) == [b"v0", None, -1]
    assert select.select([connection.socket for connection in waiting], [], [], 0)[0] == []
    root.process.kill()
    for connection in waiting:
        miss, hit, both = (connection.read() for _ in range(3))
        assert (miss.code, hit, both.code) == ("ERR", b"v0", "ERR")


def test_a_node_that_has_never_caught_up_gives_errors(qs):
    ours = connect(serve(qs, "new", role="replica", upstream="unix:nobody.sock"))
    reads = [(verb, "k") for verb in ("GET", "MGET", "EXISTS", "STRLEN", "TYPE", "TTL")]
    assert {reply.code for reply in ours.pipeline(*reads, ("DBSIZE",), ("SCAN", 0))} == {"ERR"}
    assert ours.pipeline(("MULTI",), ("GET", "k"), ("EXEC",))[2][0].code == "ERR"


def test_a_stale_replica_and_a_deposed_root_give_errors(qs, root):
    replica = qs.follow(root, "replica", resp_listen="0", max_age="1s")
    stale, deposed = connect(replica), connect(root)
    eventually(lambda: stale("GET", "user:1") == b"v1")
    freeze(root.process)
    eventually(lambda: isinstance(stale("GET", "absent"), Error))
    root.process.send_signal(signal.SIGCONT)
    assert deposed("GET", "user:1") == b"v1"
    qs("promote", *replica.target)
    eventually(lambda: isinstance(deposed("GET", "user:1"), Error))
    assert "deposed" in deposed("GET", "absent").line


def test_commands_may_arrive_in_any_pieces(root):
    ours = connect(root)
    for byte in b"\r\n*0\r\nget user:1\r\n" + encode("MGET", "empty", "no") + b"PING\n":
        ours.socket.sendall(bytes([byte]))
    assert [ours.read() for _ in range(3)] == [b"v1", [b"", None], "PONG"]
    many = [b"%0100d" % n for n in range(3000)]
    fresh = Connection(root.resp_address)
    assert fresh.pipeline(("AUTH", READER), ("MGET", *many)) == ["OK", [None] * 3000]
    assert ours.pipeline(*[("GET", "large")] * 200) == [DATA[b"large"]] * 200


def test_a_client_may_send_more_than_the_sockets_hold_before_it_reads(root):
    ours = connect(root)
    commands = [("ECHO", b"%020000d" % n) for n in range(1400)]
    assert ours.pipeline(*commands) == [text for _, text in commands]


def test_bad_input_closes_the_connection(qs):
    server = serve(qs, resp_request_timeout="3s")
    dribbler = connect(server)
    dribbler.socket.sendall(b"*2\r\n$3\r\nGET")
    bad = [b"*x\r\n", b"*1\r\n+a\r\n", b"*1\r\n$1\r\nabc\r\n", b"*1\r\n$-1\r\n", b'GET "a"\r\n']
    bad += [b"*999999999\r\n", b"*1\r\n$2000000\r\n", b"x" * 20_000, b"*" + b"9" * 30]
    for data in bad:
        ours = connect(server)
        ours.socket.sendall(data)
        assert "Protocol error" in ours.read().line and ours.is_closed(), data
    assert "too long" in Connection(server.resp_address)("ECHO", "x" * 20_000).line
    assert dribbler.is_closed()


def test_clients_hold_only_so_much_memory(qs):
    qs("put", "--dir", "root", "large", "-", stdin=b"x" * (16 << 20))
    server = serve(qs, resp_unsent_limit="1MiB")
    ours = connect(server)
    assert "fewer keys" in ours("MGET", *["large"] * 6).line
    queued = ours.pipeline(("MULTI",), *[("ECHO", "x" * 30_000)] * 300, ("EXEC",))
    assert [reply.code for reply in queued[-2:]] == ["ERR", "EXECABORT"]

    slow = connect(server)
    slow.send(*[("GET", "large")] * 1000)
    assert select.select([slow.socket], [], [], PATIENCE)[0]
    assert "unsent" in ours("GET", "large").line
    assert ours("STRLEN", "large") == 16 << 20
    slow.stream.close()
    slow.socket.close()
    eventually(lambda: ours("GET", "large") == b"x" * (16 << 20))


def test_shutdown_closes_idle_connections_and_finishes_commands(qs):
    qs("import", "--dir", "root", "-", stdin=json_lines({"k": "v"}))
    server = serve(qs, resp_request_timeout="1h")
    idle, busy = connect(server), connect(server)
    busy.socket.sendall(encode("PING") + encode("GET", "k")[:-1])
    assert busy.read() == "PONG"
    server.process.send_signal(signal.SIGTERM)
    assert idle.is_closed()
    busy.socket.sendall(b"\n")
    assert busy.read() == b"v" and busy.is_closed()
    assert server.process.wait(PATIENCE) == 0


def test_a_full_listener_is_not_ready(qs):
    server = serve(qs, resp_max_connections="1")
    held = connect(server)
    assert Connection(server.resp_address).is_closed()
    assert server.resp_address.encode() in server.admin("/readyz").body
    assert held("PING") == "PONG"
