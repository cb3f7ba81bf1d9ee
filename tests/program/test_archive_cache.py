"""qs serve --role cache, and the followers that read through it."""

import time
from urllib.parse import quote

import pytest
from harness import READER, eventually, receive
from s3 import KIB, MIB, Forwarder, digest

CURRENT = "/v1/archive/CURRENT"


def warm(cache):
    eventually(lambda: cache.get(CURRENT).status == 200)
    return cache


def add_object(bucket, size, db="default", claimed=None):
    """Returns the cache's path of an object that is too large to be verified, and its bytes."""
    content = bytes(range(251)) * (size // 251 + 1)
    name = f"log-1-000000000001-00000000000000aa-{claimed or size}"
    bucket.minio.put(f"{bucket.folder}/{db}/{name}", content[:size])
    return f"/v1/archive/{name}", content[:size]


def part(cache, path, first, last, **headers):
    return cache.get(path, {"Range": f"bytes={first}-{last}"} | headers)


def test_eight_replicas_cost_the_bucket_one_and_a_restart_nothing(qs, bucket):
    expected = bucket.fill(20)
    bucket.log.clear()
    bucket.follower("alone").wait_until_ready().stop()
    alone = bucket.bytes_served()

    bucket.log.clear()
    cache = warm(bucket.cache(archive_poll=None))
    replicas = [bucket.follower(f"replica{i}", archive_cache=cache.address) for i in range(8)]
    for replica in replicas:
        assert digest(qs, *replica.wait_until_ready().target) == expected
        replica.stop()
    print(f"one replica: {alone} B; eight through a cache: {bucket.bytes_served()} B")
    assert bucket.bytes_served() <= 1.1 * alone

    cache.process.kill()
    cache.process.wait()
    bucket.log.clear()
    late = bucket.follower("late", archive_cache=warm(bucket.cache()).address)
    assert digest(qs, *late.wait_until_ready().target) == expected
    assert bucket.object_reads() == []


@pytest.mark.parametrize("fault", ["dies", "lies", "truncates", "errs", "forgets", "hangs"])
def test_followers_survive_a_cache_that(qs, bucket, request, fault):
    bucket.fill(7)
    cache = warm(bucket.cache())
    faulty = Forwarder(cache.address)
    request.addfinalizer(faulty.close)

    def spoil(exchange):
        # The fault begins in the middle of the snapshot.
        if not any(e.name.startswith("keys") for e in faulty.log):
            return
        if fault == "dies":
            cache.process.kill()
        exchange.truncated = fault in ("dies", "truncates")
        exchange.status = {"errs": 500, "forgets": 404}.get(fault, exchange.status)
        if fault == "lies":
            exchange.flip()

    faulty.after = spoil
    if fault == "hangs":
        request.addfinalizer(faulty.hold(lambda exchange: True)[0].set)
    replica = bucket.follower("replica", archive_cache=faulty.address).wait_until_ready()
    root = bucket.publisher()
    qs("put", *root.target, "later", "write")
    eventually(lambda: replica.metric("qs_index") == root.metric("qs_index"))
    assert qs.contents(*replica.target) == qs.contents(*root.target)
    assert "going round the archive cache" in replica.log()


def test_followers_go_round_a_cache_that_is_old_behind_or_of_another_archive(qs, bucket, request):
    root = bucket.publisher()
    qs("put", *root.target, "a", "1")
    eventually(lambda: root.metric("qs_archive_index") == 1)
    cache = warm(bucket.cache(archive_poll="1h"))
    waiting = bucket.follower("waiting", archive_cache=cache.address).wait_until_ready()
    eventually(lambda: cache.metric("qs_cache_long_polls", None) == 1)
    qs("put", *root.target, "b", "2")
    eventually(lambda: waiting.metric("qs_index") == 2)
    assert int(cache.get(CURRENT).headers["Qs-Age-Ms"]) > 5000

    # These two have a CURRENT that is young.
    other = qs.serve("other", archive=f"file://{qs.directory}/elsewhere", archive_interval="50ms")
    for _ in range(9):
        qs("put", *other.target, "other", "data")
    foreign = qs.serve("foreign", role="cache", archive=f"file://{qs.directory}/elsewhere")
    stuck = Forwarder(warm(bucket.cache("young")).address)
    request.addfinalizer(stuck.close)
    old = cache.get(CURRENT).body
    stuck.after = lambda e: e.name == "CURRENT" and setattr(e, "body", old)
    for index, address in [(3, stuck.address), (4, warm(foreign).address)]:
        waiting.stop()
        waiting = bucket.follower("waiting", archive_cache=address)
        eventually(lambda server=waiting: "following" in server.log())
        qs("put", *root.target, "c", str(index))
        eventually(lambda server=waiting, index=index: server.metric("qs_index") == index)
    assert digest(qs, *waiting.target) == digest(qs, *root.target)


def test_an_empty_follower_takes_nothing_from_a_cache_of_another_archive(qs, bucket):
    expected = bucket.fill(0.1)
    elsewhere = f"file://{qs.directory}/elsewhere"
    qs.serve("other", archive=elsewhere, archive_interval="50ms")
    foreign = warm(qs.serve("foreign", role="cache", archive=elsewhere))
    assert foreign.get(f"{CURRENT}?archive={quote(elsewhere)}/").status == 200
    bucket.fail_with(503)
    replica = bucket.follower("replica", archive_cache=foreign.address)
    eventually(lambda: "serves another archive" in replica.log())
    bucket.mend()
    assert digest(qs, *replica.wait_until_ready().target) == expected


def test_a_cache_does_not_bring_back_a_deleted_archive(qs, bucket):
    bucket.fill(0.1)
    cache = warm(bucket.cache(archive_poll="1h"))
    bucket.minio.curl(f"{bucket.folder}/default/CURRENT", "-X", "DELETE")
    bucket.log.clear()
    replica = bucket.follower("replica", archive_cache=cache.address)
    eventually(lambda: sum(e.name == "CURRENT" for e in bucket.log) >= 3)
    eventually(lambda: "has no database" in replica.log())
    assert bucket.object_reads() == []


def test_a_distant_follower_goes_round_a_stale_cache(qs, bucket):
    bucket.fill(0.1)
    cache = warm(bucket.cache(archive_poll="1h"))
    qs("put", "--dir", "root", "new", "write")
    bucket.publisher().stop()
    bucket.before = lambda e: e.name == "CURRENT" and time.sleep(1.2)  # The distance.
    replica = bucket.follower("replica", archive_cache=cache.address)
    newest = int(digest(qs, "--dir", "root")[2])
    eventually(lambda: replica.metric("qs_index") == newest)


def test_followers_spread_objects_and_authenticate(qs, bucket):
    expected = bucket.fill(30)
    qs.certificate("ca")
    qs.certificate("node", "ca")
    tls = {"tls_cert": "node.pem", "tls_key": "node.key"}
    secure = bucket.cache("secure", tls_client_ca="ca.pem", **tls)
    local = bucket.cache("local", listen="unix:cache.sock", tls_client_ca="ca.pem", **tls)
    caches = ("--archive-cache", secure.address, "--archive-cache", local.address)
    replica = bucket.follower(
        "replica", *caches, tls_ca="ca.pem", tls_server_name="127.0.0.1", **tls
    )
    replica.wait_until_ready().stop()
    assert digest(qs, "--dir", "replica") == expected
    misses = [cache.metric("qs_cache_misses_total", None) for cache in (secure, local)]
    assert min(misses) > 0
    assert sum(misses) == len(bucket.object_reads())


def test_long_polls_wake_and_the_copy_survives_an_outage(qs, bucket):
    bucket.fill(0.1)
    first = bucket.minio.curl(f"{bucket.folder}/default/CURRENT")
    cache = warm(bucket.cache())
    reply = cache.get(CURRENT)
    assert reply.body == first
    known = f"{CURRENT}?known={reply.headers['Qs-Version']}"
    assert cache.get(f"{known}&timeout=10ms").body == first
    polls = [cache.begin_get(known) for _ in range(20)]
    eventually(lambda: cache.metric("qs_cache_long_polls", None) == 20)
    qs("put", "--dir", "root", "new", "write")
    bucket.publisher().stop()
    assert all(receive(poll).body != first for poll in polls)

    newest = bucket.minio.curl(f"{bucket.folder}/default/CURRENT")
    eventually(lambda: cache.get(CURRENT).body == newest)
    replica = bucket.follower("a", archive_cache=cache.address).wait_until_ready()
    bucket.minio.put(f"{bucket.folder}/default/CURRENT", first)
    eventually(lambda: "moved back" in cache.log())
    eventually(lambda: int(cache.get(CURRENT).headers["Qs-Age-Ms"]) > 500)
    assert cache.get(CURRENT).body == newest

    bucket.fail_with(503)
    cache.stop()
    cache = bucket.cache()
    reply = cache.get(CURRENT)
    assert (reply.body, reply.headers["Qs-Age-Ms"]) == (newest, None)
    late = bucket.follower("b", archive_cache=cache.address).wait_until_ready()
    assert digest(qs, *late.target) == digest(qs, *replica.target)
    assert late.metric("qs_age_seconds") > 0.5


def test_ranges_come_from_chunks_and_neighbours_are_read_together(bucket):
    path, content = add_object(bucket, 9 * MIB + 5)
    cache = bucket.cache()
    for headers, outcome in [({"Cache-Control": "no-store"}, "miss"), ({}, "miss"), ({}, "hit")]:
        reply = part(cache, path, 130 * KIB, 131 * KIB, **headers)
        assert (reply.status, reply.headers["Qs-Cache"]) == (206, outcome)
        assert reply.body == content[130 * KIB : 131 * KIB + 1]
    assert [e.range for e in bucket.object_reads()] == 2 * [f"bytes={128 * KIB}-{256 * KIB - 1}"]

    bucket.log.clear()
    assert cache.get(path).body == content
    sizes = sorted(len(exchange.body) for exchange in bucket.object_reads())
    assert sizes == [128 * KIB, 768 * KIB + 5, 4 * MIB, 4 * MIB]
    assert part(cache, path, "", 7).body == content[-7:]
    assert part(cache, path, len(content), "").status == 416


def test_a_read_is_shared_outlives_its_client_and_holds_up_no_hit(bucket):
    path, content = add_object(bucket, 9 * MIB)
    cache = bucket.cache()
    part(cache, path, 0, 0)
    gate, held = bucket.hold(lambda exchange: exchange.range)

    def miss(chunk):
        return cache.begin_get(path, {"Range": f"bytes={chunk * 128 * KIB}-{chunk * 128 * KIB}"})

    leaver = miss(1)
    eventually(lambda: held)
    leaver.close()
    waiting = {chunk: [miss(chunk), miss(chunk)] for chunk in range(1, 41)}
    eventually(lambda: cache.metric("qs_cache_misses_total", None) == 82 and len(held) == 16)
    assert part(cache, path, 0, 0).headers["Qs-Cache"] == "hit"
    gate.set()
    for chunk, clients in waiting.items():
        assert [receive(client).body[0] for client in clients] == 2 * [content[chunk * 128 * KIB]]
    assert len(held) == 40


def test_a_wrong_size_stores_nothing_and_the_budget_holds(qs, bucket):
    cache = bucket.cache(cache_limit="1MiB")
    for claimed in (MIB - 1, MIB + 1, MIB):  # The last has the right size but no checksum.
        path, _ = add_object(bucket, MIB, claimed=claimed)
        assert (cache.get(path) if claimed == MIB else part(cache, path, 0, 0)).status == 503
    assert cache.metric("qs_cache_disk_bytes", None) == 0

    path, content = add_object(bucket, 5 * MIB)
    assert cache.get(path).body == content
    assert MIB / 2 < sum(file.stat().st_size for file in (qs.directory / "cache").iterdir()) <= MIB
    flags = ("--role", "cache", "--archive", bucket.url, "--listen", "unix:second.sock")
    assert "in use" in qs.error("serve", "--dir", "cache", *flags)


def test_only_the_objects_of_its_databases_are_served(qs, bucket):
    path, _ = add_object(bucket, 5 * MIB, "a")
    name = path.rpartition("/")[2]
    for db in ("a/nested", "b"):
        add_object(bucket, 5 * MIB, db)
    bucket.minio.put(f"{bucket.folder}/a/notes", b"private")
    qs.file("tokens", f"{READER}\nonly-b-0123456789abcdef read b\n")
    cache = bucket.cache("cache", "--db", "a")
    for target in (
        f"{name}?db=b",
        f"{name}?db=a/nested",
        f"nested/{name}?db=a",
        f"..%2Fb%2F{name}?db=a",
        "CURRENT?db=a/nested",
        "notes?db=a",
        "?db=a",
    ):
        assert cache.get(f"/v1/archive/{target}").status == 404, target
    assert cache.get(f"{path}?db=a", token=None).status == 401
    assert cache.get(f"{path}?db=a", token="only-b-0123456789abcdef").status == 403
    assert bucket.object_reads() == []
    assert cache.get(f"{path}?db=a").status == 200
