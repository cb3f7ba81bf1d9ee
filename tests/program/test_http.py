"""The HTTP API."""

import json
import select
import socket
import subprocess
from urllib.parse import quote

import pytest
from harness import PATIENCE, READER, eventually, freeze, json_lines, receive

PAGE = b"<script>alert(1)</script>" * 1000
BEARER = f"Authorization: Bearer {READER}"


def open_socket(server):
    host, port = server.http_address.split(":")
    return socket.create_connection((host, int(port)), PATIENCE)


def exchange(server, data):
    """Returns all that the server says before it closes the connection."""
    with open_socket(server) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


@pytest.fixture
def page(qs, root):
    qs("put", *root.target, "page", "-", stdin=PAGE)
    return "/v1/kv/page"


def cold_proxy(qs, root, timeout=f"{PATIENCE}s"):
    """A proxy that started from a snapshot, and so holds no values."""
    qs("import", *root.target, "-", stdin=json_lines({f"k{n}": "v" * 500 for n in range(50)}))
    waits = {"http_read_timeout": timeout, "fetch_timeout": f"{PATIENCE}s"}
    return qs.follow(root, "proxy", cache_window="0s", **waits)


def test_a_value_is_opaque_bytes_with_its_position(qs, root, page):
    qs("put", *root.target, "later", "")
    reply = root.get(page)
    assert (reply.status, reply.body) == (200, PAGE)
    wanted = {
        "Content-Type": "application/octet-stream",
        "X-Content-Type-Options": "nosniff",
        "Qs-Index": "2",
        "Qs-Write-Index": "1",
        "Qs-Age-Ms": "0",
        "Qs-Cache": "hit",
    }
    assert wanted.items() <= dict(reply.headers).items()
    head = root.get(page, method="HEAD")
    assert (head.headers["Content-Length"], head.body) == (str(len(PAGE)), b"")
    empty = root.get("/v1/kv/later")
    assert (empty.status, empty.body) == (200, b"")


def test_any_key_can_be_named(qs, root):
    keys = ["a/../b", "a+b c", "?&=%#", "é\r\nX: y", "\0", "\x01" * 4096]
    qs("import", *root.target, "-", stdin=json_lines({key: key for key in keys}))
    for key in keys:
        assert root.get("/v1/kv/" + quote(key, safe="+")).body == key.encode()
        assert root.get("/v1/kv?key=" + quote(key)).body == key.encode()


def test_only_an_absent_key_is_404(qs, root, page):
    wanted = {
        "/v1/kv/absent": 404,
        "/v1/kv/page?db=other": 400,
        "/v1/kv/page?bd=other": 400,
        "/v1/kv/page?db=a&db=b": 400,
        "/v1/kv/%zz": 400,
        "/v1/kv/": 400,
        "/v2/kv/page": 400,
        "/v1/scan?limit=many": 400,
        "/v1/current?after=-1": 400,
    }
    assert {target: root.get(target).status for target in wanted} == wanted
    assert root.get(page, method="PATCH").status == 405
    never_caught_up = qs.serve("new", role="replica", upstream="unix:nobody.sock")
    assert never_caught_up.get("/v1/kv/absent").status == 503


def test_a_token_is_required(root, page):
    for target in (page, "/v1/scan", "/v1/current", "/v1/kv/page?db=other"):
        for token in (None, "wrong-0123456789abcdef"):
            reply = root.get(target, token=token)
            assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, 'Bearer realm="qs"')


def test_etag(qs, root, page):
    etag = root.get(page).headers["ETag"]
    for condition in (etag, f'"other", W/{etag}', "*"):
        reply = root.get(page, {"If-None-Match": condition})
        assert (reply.status, reply.headers["ETag"]) == (304, etag)
    assert root.get(page, {"If-Range": etag, "Range": "bytes=0-0"}).status == 206
    qs("put", *root.target, "page", "new")
    assert root.get(page, {"If-None-Match": etag}).body == b"new"
    assert root.get(page, {"If-Range": etag, "Range": "bytes=0-0"}).body == b"new"


def test_if_match_keeps_a_resumed_download_to_one_value(qs, root, page):
    etag = root.get(page).headers["ETag"]
    for condition, status in [(etag, 206), (f'"a", {etag}', 206), ("*", 206), (f"W/{etag}", 412)]:
        assert root.get(page, {"If-Match": condition, "Range": "bytes=5-"}).status == status
    qs("put", *root.target, "page", "-", stdin=PAGE.upper())
    for headers in [{"Range": "bytes=5-"}, {"If-None-Match": "*"}, {"Accept-Encoding": "zstd"}]:
        reply = root.get(page, {"If-Match": etag} | headers)
        assert (reply.status, reply.headers["Content-Encoding"]) == (412, None)
        assert b"If-Match" in reply.body


def test_a_target_may_be_a_whole_url(root, page):
    for target in (f"http://qs.test{page}", "HTTPS://[::1]:7401/v1/kv?key=page"):
        assert root.get(target).body == PAGE
    assert root.get(f"http://qs.test?key={page}").status == 400
    assert root.admin("http://qs.test/healthz").status == 200


def test_range(root, page):
    for header, status, content_range, body in [
        ("bytes=1-6", 206, "bytes 1-6/25000", b"script"),
        ("bytes=24998-", 206, "bytes 24998-24999/25000", b"t>"),
        ("bytes=-2", 206, "bytes 24998-24999/25000", b"t>"),
        ("bytes=0-18446744073709551615", 206, "bytes 0-24999/25000", PAGE),
        ("bytes=25000-", 416, "bytes */25000", b""),
        ("bytes=-0", 416, "bytes */25000", b""),
        ("bytes=6-1", 200, None, PAGE),
        ("bytes=0-1,5-6", 200, None, PAGE),
    ]:
        reply = root.get(page, {"Range": header, "Accept-Encoding": "zstd"})
        got = (reply.status, reply.headers["Content-Range"], reply.body)
        assert got == (status, content_range, body), header


def test_a_client_that_accepts_zstd_gets_the_stored_bytes(qs, root, page):
    decodes = root.metric("qs_decodes_total")
    stored = root.get(page, {"Accept-Encoding": "gzip, zstd;q=0.5"})
    assert stored.headers["Content-Encoding"] == "zstd"
    assert subprocess.check_output(["zstd", "-d"], input=stored.body) == PAGE
    assert qs.curl("--compressed", "-H", BEARER, root.http_address + page).stdout == PAGE
    assert root.metric("qs_decodes_total") == decodes
    plain = root.get(page, {"Accept-Encoding": "zstd;q=0"})
    assert plain.body == PAGE
    assert plain.headers["ETag"] != stored.headers["ETag"]


def test_scan_pages(qs, root):
    data = {f"p &/{n}": str(n) for n in range(5)}
    qs("import", *root.target, "-", stdin=json_lines(data | {"q": "outside"}))
    pages, target = [], "/v1/scan?prefix=p+%26&limit=2"
    while target:
        pages.append(root.get(target).json())
        target = pages[-1]["next"]
    assert [len(page["items"]) for page in pages] == [2, 2, 1]
    assert {item["key"]: item["value"] for page in pages for item in page["items"]} == data
    keys = root.get("/v1/scan?begin=q&keys_only").json()
    assert keys == {"index": 1, "items": [{"key": "q", "index": 1}], "next": None}


@pytest.mark.parametrize("reverse", [False, True])
def test_the_pages_of_a_scan_show_one_index(qs, root, reverse):
    keys = ["a", "b", "b0", "c", "d"]
    qs("import", *root.target, "-", stdin=json_lines(dict.fromkeys(keys, "old")))
    items, target = [], f"/v1/scan?limit=2&reverse={int(reverse)}&max_age=1s"
    while target:
        reply = root.get(target)
        assert (reply.json()["index"], reply.headers["Qs-Index"]) == (1, "1")
        items += [(item["key"], item["value"]) for item in reply.json()["items"]]
        target = reply.json()["next"]
        qs("import", *root.target, "-", stdin=json_lines(dict.fromkeys([*keys, "bb"], str(target))))
    assert items == [(key, "old") for key in sorted(keys, reverse=reverse)]


def test_a_cursor_is_gone_on_a_server_that_neither_holds_its_index_nor_is_at_it(qs, root):
    qs("import", *root.target, "-", stdin=json_lines({"a": "1", "b": "1"}))
    replica = qs.follow(root, "replica")
    target = root.get("/v1/scan?limit=1").json()["next"]
    assert replica.get(target).json()["items"] == [{"key": "b", "value": "1", "index": 1}]
    qs("put", *root.target, "b", "2")
    qs("get", *replica.target, "b", "--wait-for=2")
    gone = replica.get(target)
    assert gone.status == 410
    assert b"start it again" in gone.body
    assert root.get(target).json()["items"][0]["value"] == "1"
    assert root.get("/v1/scan?cursor=2:1").status == 410
    assert root.get("/v1/scan?cursor=1").status == 400


def test_first_fetches_only_the_match(qs, root):
    proxy = cold_proxy(qs, root)
    absent = "&".join(f"key{n}=no%26{n}" for n in range(11))
    reply = proxy.get(f"/v1/first?key12=k2&key11=k1&{absent}")
    assert (reply.status, reply.body) == (200, b"v" * 500)
    assert (reply.headers["Qs-Match"], reply.headers["Qs-Write-Index"]) == ("11", "1")
    assert json.loads(qs("status", *proxy.target, "--json"))["fetched_keys"] == 1
    assert proxy.get(f"/v1/first?{absent}").status == 404
    for malformed in ("", "key1=k1", "key0=a&key2=k1", "key=k1"):
        assert proxy.get(f"/v1/first?{malformed}").status == 400


def test_a_proxy_reports_hits_and_obeys_no_store(qs, root):
    proxy = cold_proxy(qs, root)

    def outcome(headers=None):
        return proxy.get("/v1/kv/k1", headers).headers["Qs-Cache"]

    assert [outcome({"Cache-Control": "no-store"}) for _ in range(3)] == ["miss"] * 3
    assert outcome() == "miss"
    eventually(lambda: outcome() == "hit")


def test_a_failed_fetch_is_503_and_delays_no_hit(qs, root):
    proxy = cold_proxy(qs, root)
    eventually(lambda: proxy.get("/v1/kv/k0").headers["Qs-Cache"] == "hit")
    freeze(root.process)
    misses = [proxy.begin_get(f"/v1/kv/k{n}") for n in range(1, 50)]
    misses.append(proxy.begin_get("/v1/scan"))
    assert proxy.get("/v1/kv/k0").status == 200
    assert proxy.get("/v1/kv/absent").status == 404
    assert select.select([miss.sock for miss in misses], [], [], 0)[0] == []
    root.process.kill()
    assert {receive(miss).status for miss in misses} == {503}


def test_a_read_that_times_out_or_is_too_old_is_503(qs, root):
    proxy = cold_proxy(qs, root, timeout="200ms")
    eventually(lambda: proxy.get("/v1/kv/absent?max_age=1h").status == 404)
    freeze(root.process)
    assert [proxy.get(target).status for target in ("/v1/kv/k0", "/v1/scan")] == [503, 503]
    assert proxy.metric("qs_fetch_failures_total") == 0  # The fetches outlive the reads.
    assert proxy.get("/v1/kv/absent?max_age=200ms").status == 503


def test_a_long_poll_returns_when_the_index_passes_or_time_is_up(qs, root, page):
    now = root.get("/v1/current").json()
    assert now["index"] == 1
    for query in ("after=0", "after=1&timeout=50ms", f"after=9&generation={now['generation'] + 1}"):
        assert root.get(f"/v1/current?db=&{query}").json() == now
    near, far = root.begin_get("/v1/current?after=1"), root.begin_get("/v1/current?after=2")
    eventually(lambda: root.metric("qs_http_long_polls") == 2)
    qs("put", *root.target, "k", "2")
    assert receive(near).json()["index"] == 2
    eventually(lambda: root.metric("qs_http_long_polls") == 1)
    qs("put", *root.target, "k", "3")
    assert receive(far).json()["index"] == 3


def test_long_polls_take_no_threads(qs, root):
    def threads():
        with open(f"/proc/{root.process.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("Threads:"))

    before = threads()
    polls = [root.begin_get("/v1/current?after=0") for _ in range(500)]
    eventually(lambda: root.metric("qs_http_long_polls") == 500)
    assert threads() < before + 50  # On a busy machine the pools grow a little.
    qs("put", *root.target, "k", "v")
    assert {receive(poll).json()["index"] for poll in polls} == {1}


def test_pipelined_requests_are_answered_in_order(root, page):
    first = f"HEAD {page} HTTP/1.1\r\n{BEARER}\r\n\r\n"
    second = f"GET /v1/current HTTP/1.1\r\n{BEARER}\r\nConnection: close\r\n\r\n"
    head, next_head, body = exchange(root, (first + second).encode()).split(b"\r\n\r\n")
    assert b"Content-Length: 25000" in head
    assert next_head.startswith(b"HTTP/1.1 200")
    assert json.loads(body)["index"] == 1


def test_oversized_and_malformed_requests_are_cut_off(root):
    for data, status in [
        (b"GET /" + b"x" * 100_000, 431),
        (b"GET / HTTP/1.1\r\n" + b"X: y\r\n" * 20_000, 431),
        (b"GET / HTTP/1.1\r\nContent-Length: 5\r\n\r\n", 413),
        (b"GET / HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
        (b"GET / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", 413),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
    ]:
        assert exchange(root, data).startswith(b"HTTP/1.1 %d" % status), data[:60]


@pytest.mark.parametrize("before", [b"", b"GET / HTTP/1.1\r\n\r\n"], ids=["first", "second"])
def test_a_dribbled_request_is_cut_off(qs, before):
    # A whole request must arrive within the timeout, also on a busy machine.
    server = qs.serve("root", http_request_timeout="3s" if before else "300ms")
    with open_socket(server) as connection:
        if before:
            connection.sendall(before)
            assert connection.recv(4096).startswith(b"HTTP/1.1 401")
        connection.sendall(b"GET /")

        def closed():
            try:
                connection.sendall(b"x")
            except ConnectionError:
                return True

        eventually(closed)


def test_connections_beyond_the_limit_are_closed(qs):
    server = qs.serve("root", http_max_connections="1")
    held = server.begin_get("/v1/current?after=0")
    eventually(lambda: server.metric("qs_http_long_polls") == 1)
    assert exchange(server, b"") == b""
    eventually(lambda: "refusing connections" in server.log())
    qs("put", *server.target, "k", "v")
    assert receive(held).status == 200


@pytest.mark.parametrize(("limit", "held"), [("32MiB", 2), ("1MiB", 1)])
@pytest.mark.parametrize("leave", ["read", "close"])
def test_slow_clients_hold_only_so_much_memory(qs, limit, held, leave):
    large = b"x" * (16 << 20)
    qs("put", "--dir", "root", "large", "-", stdin=large)
    qs("put", "--dir", "root", "small", "v")
    server = qs.serve("root", http_unsent_limit=limit)
    clients = [server.begin_get("/v1/kv/large") for _ in range(held)]
    slow = [client.getresponse() for client in clients]
    assert [response.status for response in slow] == [200] * held

    refused = server.get("/v1/kv/large")
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
    assert server.get("/v1/kv/small").body == b"v"
    assert server.get("/v1/kv/large", method="HEAD").status == 200
    assert server.get("/v1/kv/large", {"Range": "bytes=0-1"}).body == b"xx"

    if leave == "read":
        assert slow[0].read() == large
    else:
        slow[0].close()
        clients[0].close()
    eventually(lambda: server.get("/v1/kv/large").body == large)


def test_a_unix_socket_is_private_and_survives_a_crash(qs):
    qs("put", "--dir", "root", "k", "v")
    qs("init", "--dir=rival")
    sockets = {"listen": "unix:qs.sock", "http_listen": "unix:http.sock", "token_file": None}
    for _ in range(2):
        server = qs.serve("root", **sockets)
        assert (qs.directory / "http.sock").stat().st_mode & 0o077 == 0
        rival = ("serve", "--dir=rival", "--listen=unix:rival.sock", "--http-listen=unix:http.sock")
        assert "in use" in qs.error(*rival)
        assert qs.curl("--unix-socket", "http.sock", "http://qs/v1/kv/k").stdout == b"v"
        server.process.kill()
        server.process.wait()
