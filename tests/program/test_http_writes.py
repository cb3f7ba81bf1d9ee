"""Writing and watching over HTTP, and the bounds of a scan's cursor."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import PATIENCE, READER, WRITER, eventually, freeze, json_lines, request

SCOPED = "scoped-0123456789abcdef"
JSON = {"Content-Type": "application/json"}


def send(server, method, target, body=None, headers=None, token=WRITER):
    authorization = {"Authorization": f"Bearer {token}"} if token else {}
    return request(server.http_address, target, authorization | (headers or {}), method, body)


def put(server, key, value=b"v", headers=None, **options):
    return send(server, "PUT", f"/v1/kv/{key}", value, headers, **options)


def batch(server, *operations, token=WRITER, **rest):
    body = json.dumps({"operations": operations} | rest)
    return send(server, "POST", "/v1/batch", body, JSON, token)


def putting(key, value="v", **rest):
    return {"op": "put", "key": key, "value": value} | rest


def watch(server, query):
    """Yields the events but heartbeats. The watch has begun when this returns."""
    response = server.begin_get(f"/v1/watch?{query}").getresponse()
    assert response.status == 200
    return (event for event in map(json.loads, response) if event["event"] != "heartbeat")


def test_put_and_delete(qs, root):
    largest = os.urandom(16 << 20)
    assert put(root, "a%2Fb", largest).json() == {"index": 1}
    assert root.get("/v1/kv?key=a/b").body == largest
    assert put(root, "chunked", iter([b"one", b"x" * 100_000])).status == 200
    assert root.get("/v1/kv/chunked").body == b"one" + b"x" * 100_000
    assert put(root, "empty", b"").status == 200
    assert send(root, "DELETE", "/v1/kv/a/b").json() == {"index": 4}
    assert qs.contents(*root.target).keys() == {"chunked", "empty"}
    qs.file("upload", b"u" * (2 << 20))  # At this size curl asks for a 100 Continue.
    url = f"http://{root.http_address}/v1/kv/upload"
    sent = qs.curl("-i", "-T", "upload", "--oauth2-bearer", WRITER, url).stdout
    assert sent.startswith(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK")


def test_a_time_to_live(root):
    assert put(root, "kept?ttl=1h").status == put(root, "brief?ttl=10ms").status == 200
    assert batch(root, putting("also", ttl="10ms")).status == 200
    eventually(lambda: root.get("/v1/kv/brief").status == root.get("/v1/kv/also").status == 404)
    assert root.get("/v1/kv/kept").status == 200


def test_conditions_on_a_key(root):
    assert put(root, "k", headers={"If-Match": "*"}).status == 412
    assert put(root, "k", b"z" * 10_000, {"If-None-Match": "*"}).status == 200
    assert put(root, "k", headers={"If-None-Match": "*"}).status == 412
    etag = root.get("/v1/kv/k", {"Accept-Encoding": "zstd"}).headers["ETag"]
    for wrong in ('"1-00000000"', f"W/{etag}", ""):
        assert put(root, "k", headers={"If-Match": wrong}).status == 412
    assert put(root, "k", b"0", {"If-Match": f'"a", {etag}'}).status == 200
    assert send(root, "DELETE", "/v1/kv/k", headers={"If-Match": etag}).status == 412

    def increment(_):
        while True:
            old = root.get("/v1/kv/k")
            status = put(root, "k", b"%d" % (int(old.body) + 1), {"If-Match": old.headers["ETag"]})
            if status.status != 412:
                return status.status

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(increment, range(20))) == {200}
    assert root.get("/v1/kv/k").body == b"20"


def test_a_batch_is_one_conditional_write(root):
    assert batch(root, putting("app/a"), putting("app/b"), putting("lock")).json() == {"index": 1}
    operations = [{"op": "delete_prefix", "prefix": "app/"}, putting("app/b", "2")]
    operations += [{"op": "delete", "key": "lock"}]
    operations += [{"op": "put", "key_base64": "/w==", "value_base64": "AA=="}]
    for condition in ({"prefix": "app/", "unchanged_since": 0}, {"key": "lock", "index": 0}):
        assert batch(root, *operations, conditions=[condition]).status == 412
    conditions = [{"prefix": "app/", "unchanged_since": 1}, {"key": "lock", "index": 1}]
    assert batch(root, *operations, conditions=conditions).json() == {"index": 2}
    assert root.get("/v1/scan").json()["items"] == [
        {"key": "app/b", "value": "2", "index": 2},
        {"key_base64": "/w==", "value_base64": "AA==", "index": 2},
    ]


def test_a_bad_write_writes_nothing(qs, root):
    good = json.dumps(putting("k"))
    bodies = ["", "[]", "{}", "[" * 100_000, f'{{"operations": [{good}]', f'{{"ops": [{good}]}}']
    bodies += [f'{{"operations": [{good}], "operations": []}}', '{"operations": {}}']
    assert {send(root, "POST", "/v1/batch", body, JSON).status for body in bodies} == {400}
    bad = [putting("k", 1), putting("k", None), putting(""), putting("k", tll="1s"), {"key": "k"}]
    bad += [putting("k", ttl="0s"), putting("k", value_base64="AA=="), {"op": "put", "key": "k"}]
    bad += [{"op": "delete_prefix", "prefix": ""}, {"op": "delete", "key_base64": "%"}, []]
    assert {batch(root, putting("k"), operation).status for operation in bad} == {400}
    assert b"conditions[0]" in batch(root, putting("k"), conditions=[{"key": "k"}]).body
    targets = ("", "k?ttl=", "k?ttl=5", "k?ttl=0s", "k?tll=1s", "k?db=other", "k" * 4097)
    assert {put(root, target).status for target in targets} == {400}
    assert put(root, "k", b"x" * ((16 << 20) + 1)).status == 400
    assert put(root, "k", None, {"Content-Length": str(1 << 30)}).status == 413
    assert put(root, "k", headers={"Content-Encoding": "gzip"}).status == 415
    assert put(root, "k", None, {"Transfer-Encoding": "gzip"}).status == 400
    assert (root.get("/v1/batch").status, send(root, "POST", "/v1/kv/k").status) == (405, 405)
    assert qs.status(*root.target)["index"] == 0


def test_only_a_root_takes_writes_and_a_promoted_replica_is_one(qs, root):
    replica = qs.follow(root, "replica")
    assert put(replica, "k").status == put(replica, "k", headers={"If-Match": "*"}).status == 409
    qs("promote", *replica.target)
    assert put(replica, "k").status == 200


def test_tokens_scope_and_sign_writes(qs):
    qs.file("tokens", f"{WRITER} read,write\n{READER}\n{SCOPED} write name=ci prefix=app/\n")
    root = qs.serve("root")
    assert [put(root, "app/k", token=token).status for token in (None, READER)] == [401, 403]
    outside = [
        put(root, "other", token=SCOPED),
        put(root, "other", headers={"If-Match": "*"}, token=SCOPED),
        batch(root, {"op": "delete_prefix", "prefix": "a"}, token=SCOPED),
        batch(root, putting("app/k"), conditions=[{"key": "x", "index": 0}], token=SCOPED),
    ]
    assert [reply.status for reply in outside] == [403] * 4
    assert put(root, "app/k?message=first+try", token=SCOPED).json() == {"index": 1}
    assert batch(root, putting("app/k", "2"), message="second", token=SCOPED).status == 200
    versions = map(json.loads, qs("history", *root.target, "app/k", "--json").splitlines())
    signed = {(version["author"], version["message"]) for version in versions}
    assert signed == {("ci", "first try"), ("ci", "second")}


def test_a_browser_page_on_another_origin_cannot_write(qs, root):
    own = {"Origin": f"http://{root.http_address}"}
    assert put(root, "k", headers=own).status == 200
    for origin in ("http://evil.test", "null", own["Origin"] + ".evil.test"):
        assert put(root, "k", headers={"Origin": origin}).status == 403

    trusting = qs.serve("open", "--insecure", token_file=None)
    rebound = {"Host": "evil.test:80", "Origin": "http://evil.test:80"}
    for headers in (rebound, {"Host": "evil.test"}, {"Sec-Fetch-Site": "none"}, {"Via": "1.1 a"}):
        assert put(trusting, "k", headers=headers, token=None).status == 403
    body = json.dumps({"operations": [putting("k")]})
    for form in ("text/plain", "application/x-www-form-urlencoded", "text/plain;application/json"):
        assert send(trusting, "POST", "/v1/batch", body, {"Content-Type": form}).status == 415
    preflight = send(trusting, "OPTIONS", "/v1/kv/k", headers={"Origin": "http://evil.test"})
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (405, None)
    assert put(trusting, "k", token=None).json() == {"index": 1}


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({}, b"200"),
        ({"http_writes": "off"}, b"403"),
        ({"http_listen": "0"}, b"403"),
        ({"http_listen": "0", "http_writes": "on"}, b"200"),
        ({"http_listen_mode": "0660"}, b"403"),
        ({"http_listen_mode": "0660", "listen_mode": "0660"}, b"200"),
        ({"http_listen_mode": "0666", "listen_mode": "0660"}, b"403"),
    ],
)
def test_without_credentials_http_lets_no_more_callers_write_than_grpc(qs, settings, status):
    sockets = {"listen": "unix:qs.sock", "http_listen": "unix:http.sock", "token_file": None}
    server = qs.serve("root", "--insecure", **sockets | settings)
    where = ("--unix-socket", "http.sock", "http://qs/v1/kv/k")
    if "http_listen" in settings:
        where = (f"http://{server.http_address}/v1/kv/k",)
    assert (
        qs.curl("-X", "PUT", "-d", "v", "-o", "out", "-w", "%{http_code}", *where).stdout == status
    )


def test_uploads_hold_only_so_much_memory(qs):
    server = qs.serve("root", http_unsent_limit="1MiB", http_request_timeout="1h")
    host, port = server.http_address.split(":")
    with socket.create_connection((host, int(port)), PATIENCE) as stalled:
        head = f"PUT /v1/kv/a HTTP/1.1\r\nAuthorization: Bearer {WRITER}\r\n"
        stalled.sendall(f"{head}Content-Length: 3000000\r\nExpect: 100-continue\r\n\r\n".encode())
        assert stalled.recv(100).startswith(b"HTTP/1.1 100")
        assert put(server, "b", b"x" * 40_000).status == 503
        assert put(server, "b", iter([b"x" * 40_000])).status == 503
        assert put(server, "small").status == 200
    eventually(lambda: put(server, "b", b"x" * 40_000).status == 200)
    assert server.get("/v1/kv/a").status == 404


def test_a_watch_streams_contents_and_changes_and_resumes_on_any_node(qs, root):
    data = {f"app/{n:04}": "v" * 100 for n in range(2000)}
    qs("import", *root.target, "-", stdin=json_lines(data | {"other": ""}))
    proxy = qs.follow(root, "proxy", cache_window="0s")
    events, contents = watch(proxy, "prefix=app/"), {}
    while (event := next(events))["event"] == "contents":
        contents |= {change["key"]: change["value"] for change in event["changes"]}
    assert (contents, event["event"], event["index"]) == (data, "synced", 1)

    put(root, "other")
    batch(root, putting("app/new"), {"op": "delete", "key": "app/0000"}, putting("outside"))
    change = next(events)
    assert change["changes"] == [
        {"key": "app/0000", "deleted": True},
        {"key": "app/new", "value": "v", "index": 3},
    ]
    put(root, "app/last")
    resumed = list(watch(root, f"prefix=app/&keys_only&timeout=0s&after={change['cursor']}"))
    assert [(event["event"], event["index"]) for event in resumed] == [("batch", 4), ("end", 4)]
    assert resumed[0]["changes"] == [{"key": "app/last", "index": 4}]
    assert next(watch(root, "after=1:1:12345"))["event"] == "reset"
    assert root.get("/v1/watch?after=7").status == 400


def test_a_watch_without_a_timeout_reads_past_large_writes_elsewhere(root):
    cursor = list(watch(root, "prefix=z/&timeout=0s"))[-1]["cursor"]
    for name in "abc":
        put(root, f"other/{name}", os.urandom(5_000_000))
    put(root, "z/1")
    events = list(watch(root, f"prefix=z/&timeout=0s&after={cursor}"))
    assert [event["event"] for event in events] == ["batch", "end"]


def test_watches_take_no_threads_and_end_with_their_cursor(qs, root):
    def threads():
        return len(os.listdir(f"/proc/{root.process.pid}/task"))

    before = threads()
    watches = [watch(root, "prefix=k&after=now") for _ in range(200)]
    assert threads() < before + 50  # On a busy machine the pools grow a little.
    put(root, "k")
    assert {next(events)["index"] for events in watches} == {1}
    root.process.send_signal(signal.SIGTERM)
    assert {(e["event"], e["index"]) for events in watches for e in events} == {("end", 1)}
    assert root.process.wait(PATIENCE) == 0


def test_a_watch_ends_when_its_token_is_revoked_or_its_node_is_stale(qs, root):
    replica = qs.follow(root, "replica")
    events = watch(root, "after=now")
    stale = watch(replica, "after=now&max_age=1s")
    freeze(root.process)
    assert [event["event"] for event in stale] == ["error"]
    root.process.send_signal(signal.SIGCONT)
    qs.file("tokens", f"{WRITER} read,write\n")
    eventually(lambda: root.get("/v1/current").status == 401)
    put(root, "secret")
    assert [event["event"] for event in events] == ["error"]


def test_a_scan_cursor_expires_when_it_is_left_unused(qs):
    server = qs.serve("root", http_cursor_timeout="100ms")
    batch(server, putting("a"), putting("b"))
    last_page = server.get("/v1/scan?limit=1").json()["next"]
    put(server, "b", b"new")
    eventually(lambda: server.get(last_page).status == 410)  # A last page renews nothing.


def test_only_the_newest_1024_scan_cursors_are_held(qs):
    server = qs.serve("root", http_cursor_timeout="1h")
    put(server, "a")
    pages = []
    for n in range(1025):
        put(server, "b", b"%d" % n)
        pages.append(server.get("/v1/scan?limit=1").json()["next"])
    assert server.get(pages[0]).status == 410
    assert server.get(pages[1]).json()["items"][0]["value"] == "1"
