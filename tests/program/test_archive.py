"""Publishing to S3, restoring from it and following it."""

import itertools
import random
import re
import shutil

import pytest
from harness import eventually
from s3 import digest, load


def archived(server, index):
    eventually(lambda: server.metric("qs_archive_index") >= index)


def restored(qs, bucket, *flags, dir="restored"):
    qs("restore", bucket.url, "--dir", dir, *flags)
    return digest(qs, "--dir", dir)


def test_the_data_outlives_every_node(qs, bucket):
    root = bucket.publisher("root", "--db", "team/dns")
    target = (*root.target, "--db", "team/dns")
    eventually(lambda: root.metric("qs_archive_snapshots_total", "team/dns") > 0)
    load(qs, target, 10)
    earlier = digest(qs, *target)
    qs("del", *target, "key000001")
    newest = digest(qs, *target)
    root.stop()
    shutil.rmtree(qs.directory / "root")

    for name, flags, expected in [("a", (), newest), ("b", ("--at", earlier[2]), earlier)]:
        result = qs.run("restore", bucket.url, "--dir", name, "--db", "team/dns", *flags)
        assert b"generation 2" in result.stderr
        assert digest(qs, "--dir", name, "--db", "team/dns") == expected
    assert "has no database" in qs.error("restore", bucket.url, "--dir", "c", "--db", "team")
    assert "--at is for an archive" in qs.error("restore", "a", "--dir", "c", "--at", "1")


def test_errors_throttling_lost_replies_and_truncation_are_survived(qs, bucket):
    rng = random.Random(1)

    tries = {}

    def refuse(exchange):
        # Every third try at an object is spared, so that chance cannot outlast the retries.
        key = (exchange.method, exchange.name)
        tries[key] = tries.get(key, 0) + 1
        if tries[key] % 3:
            exchange.status = rng.choice([500, 503, 429] + 9 * [None])

    def spoil(exchange):
        if tries.get((exchange.method, exchange.name), 0) % 3 and rng.random() < 0.2:
            if exchange.method == "GET":
                exchange.truncated = True
            else:
                exchange.status = 500  # Although the write took effect.

    bucket.before, bucket.after = refuse, spoil
    root = bucket.publisher()
    replica = bucket.follower("replica")
    for seed in range(6):
        load(qs, root.target, 1, seed)
    expected = digest(qs, *root.target)
    eventually(lambda: replica.metric("qs_index") == int(expected[2]))
    assert digest(qs, *replica.wait_until_ready().target) == expected
    eventually(lambda: {500, 503, 429} <= {exchange.status for exchange in bucket.log})
    eventually(lambda: any(exchange.truncated for exchange in bucket.log))
    # Their polls would take the spared tries at CURRENT from the restore.
    replica.stop()
    root.stop()
    assert restored(qs, bucket) == expected


def test_a_bucket_that_hangs_or_fails_delays_no_write(qs, bucket):
    root = bucket.publisher()
    qs("put", *root.target, "a", "1")
    archived(root, 1)
    gate, held = bucket.hold(lambda exchange: True)
    eventually(lambda: held)
    qs("put", *root.target, "b", "2")
    assert root.metric("qs_archive_lag_entries") == 1

    bucket.fail_with(503)
    gate.set()
    eventually(lambda: root.metric("qs_archive_failing") == 1)
    assert root.metric("qs_archive_failures_total") > 0
    assert b"failing" in qs("status", *root.target)
    bucket.mend()
    archived(root, 2)
    assert "503" in root.log()
    assert bucket.minio.password not in root.log()


@pytest.mark.parametrize("victim", ["values", "log", "CURRENT"])
def test_a_publisher_killed_halfway_leaves_a_whole_archive(qs, bucket, victim):
    before = bucket.fill(1)
    load(qs, ("--dir", "root"), 9, seed=1)
    gate, held = bucket.hold(lambda e: e.method == "PUT" and e.name.startswith(victim))
    root = bucket.publisher()
    eventually(lambda: held)
    root.process.kill()
    root.process.wait()
    for exchange in held:
        exchange.status = 500
    bucket.mend()
    gate.set()

    after = digest(qs, "--dir", "root")
    # A snapshot is uploaded only after the log that made it due, and a restore finds a log that
    # no CURRENT names yet.
    assert restored(qs, bucket, dir="a") == (before if victim == "log" else after)
    bucket.publisher().stop()
    assert restored(qs, bucket, dir="b") == after


def test_shutdown_outlasts_a_failed_round(qs, bucket):
    bucket.fill(0.1)
    root = qs.serve("root", archive=bucket.url, archive_interval="1h")
    eventually(lambda: root.metric("qs_archive_index") > 0)
    qs("put", *root.target, "last", "write")
    expected = digest(qs, *root.target)
    count = itertools.count()
    # A round tries a request four times.
    bucket.before = lambda e: setattr(e, "status", 503 if next(count) < 9 else None)
    root.stop()
    assert restored(qs, bucket) == expected


def test_a_late_write_of_current_is_refused(qs, bucket):
    root = qs.serve("root")
    publishing = {"role": "replica", "upstream": root.address}
    qs("put", *root.target, "a", "1")
    slow = bucket.publisher("slow", **publishing)
    archived(slow, 1)
    count = itertools.count()
    gate, held = bucket.hold(lambda e: (e.method, e.name) == ("PUT", "CURRENT") and not next(count))
    eventually(lambda: held)
    qs("put", *root.target, "b", "2")
    quick = bucket.publisher("quick", **publishing)
    archived(quick, 2)
    gate.set()
    assert eventually(lambda: held[0].status) == 412
    assert restored(qs, bucket) == digest(qs, *root.target)


def test_the_second_of_two_restores_is_refused_until_it_is_promoted(qs, bucket):
    bucket.fill(0.1)
    for name in ("a", "b"):
        assert b"generation 2" in qs.run("restore", bucket.url, "--dir", name).stderr
        qs("put", "--dir", name, "from", name)
    first = bucket.publisher("a")
    archived(first, 3)
    first.stop()
    second = bucket.publisher("b")
    eventually(lambda: "two promotes both made generation 2" in second.log())
    second.stop()
    qs("promote", "--dir", "b")
    second = bucket.publisher("b")
    archived(second, 3)
    second.stop()
    assert restored(qs, bucket) == digest(qs, "--dir", "b")


@pytest.mark.parametrize("cached", [False, True])
def test_an_age_allows_for_the_whole_seconds_of_a_buckets_clock(qs, bucket, cached):
    bucket.publisher()
    cache = bucket.cache().address if cached else None
    replica = bucket.follower("replica", archive_cache=cache).wait_until_ready()
    bucket.log.clear()

    def outlasts_twenty_rounds():
        # However close the wall clocks show the write to be, the bucket's cannot confirm it.
        assert replica.metric("qs_age_seconds") >= 1
        return sum(exchange.method == "PUT" for exchange in bucket.log) >= 20

    eventually(outlasts_twenty_rounds)


def test_damaged_objects_are_named(qs, bucket):
    expected = bucket.fill(1)
    path = next(exchange.path for exchange in bucket.log if exchange.name.startswith("values"))
    intact = bucket.minio.curl(path)
    for damaged in (intact[:-1], intact[::-1], b""):
        bucket.minio.put(path, damaged)
        assert path.rpartition("/")[2] in qs.error("restore", bucket.url, "--dir", "restored")
    bucket.minio.put(path, intact)
    assert restored(qs, bucket) == expected


@pytest.mark.parametrize("victim", ["values", "log", "CURRENT"])
def test_an_idle_publisher_mends_what_is_lost_or_cut(qs, bucket, victim):
    expected = bucket.fill(0.1)
    root = qs.serve("root", archive=bucket.url, archive_interval="10ms")
    archived(root, int(expected[2]))
    for mended, damage in enumerate((("-X", "DELETE"), ("-X", "PUT", "--data-binary", "")), 1):
        if victim == "log":
            archived(root, int(qs("put", *root.target, "after", "the snapshot")))
        written = [e.path for e in bucket.log if e.method == "PUT" and e.name.startswith(victim)]
        # MinIO lets If-Match write a deleted object, which would undo the damage unseen.
        paused, rewrites = bucket.hold(lambda e: (e.method, e.name) == ("PUT", "CURRENT"))
        eventually(lambda rewrites=rewrites: rewrites)[0].status = 412
        gate, held = bucket.hold(lambda e: e.method == "PUT" and e.name.startswith("snapshot"))
        bucket.minio.curl(written[-1], *damage)
        paused.set()
        eventually(lambda held=held: held)
        assert root.metric("qs_archive_failing") == 1
        assert written[-1].rpartition("/")[2] in root.log()
        gate.set()
        eventually(lambda n=mended: len(re.findall("restoring from .* again", root.log())) == n)
        assert restored(qs, bucket, dir=f"restored{mended}") == digest(qs, *root.target)


def test_a_check_for_damage_takes_a_few_requests(qs, bucket):
    bucket.fill(7)
    root = qs.serve("root", archive=bucket.url, archive_interval="10ms")
    for _ in range(20):
        archived(root, int(qs("put", *root.target, "key", "value")))
    bucket.log.clear()
    eventually(lambda: sum("%2Fkeys-" in e.path for e in bucket.log) >= 5)
    root.stop()
    checks = sum("%2Fkeys-" in e.path for e in bucket.log) + 1
    assert sum("list-type" in e.path for e in bucket.log) <= 5 * checks
    assert 0 < len(bucket.object_reads()) <= 4 * checks
    assert root.log().count("restoring from") == 0


def test_expiry_pages_through_listings_and_spares_a_reader(qs, bucket):
    bucket.fill(1)
    old = {e.name for e in bucket.log if e.name.startswith(("keys", "values", "snapshot"))}
    # These are listed first, so all of the archive's own are on the second page.
    bucket.minio.curl(
        f"{bucket.folder}/default/A[1-1000]", "-X", "PUT", "-Z", "--no-progress-meter"
    )
    # The reader is held each time that it tries. Its region tells it from the publisher's checks.
    gate, held = bucket.hold(
        lambda e: e.name.startswith("values") and "/eu-reader-1/" in e.headers["Authorization"]
    )
    qs.environment["AWS_REGION"] = "eu-reader-1"
    reader = bucket.follower("reader")
    del qs.environment["AWS_REGION"]
    eventually(lambda: held and any(e.name.startswith("pin") for e in bucket.log))

    root = bucket.publisher(archive_retention="1s")
    qs("put", *root.target, "newer", "write")
    eventually(lambda: root.metric("qs_archive_snapshots_total") > 0)
    # Each pass is followed by a quarter of the retention, so the last two would have deleted.
    bucket.log.clear()
    eventually(lambda: sum("continuation-token" in e.path for e in bucket.log) >= 7)
    assert not any(e.method == "DELETE" for e in bucket.log)

    gate.set()
    eventually(lambda: old <= {e.name for e in bucket.log if e.method == "DELETE"})
    assert reader.wait_until_ready().metric("qs_snapshots_loaded_total") == 1
    eventually(lambda: reader.metric("qs_index") == root.metric("qs_index"))
    assert digest(qs, *reader.target) == restored(qs, bucket) == digest(qs, *root.target)


def test_a_reader_needs_no_right_to_write(qs, bucket):
    expected = bucket.fill(1)
    bucket.before = lambda e: setattr(e, "status", None if e.method == "GET" else 403)
    assert restored(qs, bucket) == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
        ({"AWS_ACCESS_KEY_ID": ""}, "needs AWS_ACCESS_KEY_ID"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "AWS_ENDPOINT_URL must be"),
        ({"AWS_REGION": "a/b"}, "AWS_REGION"),
    ],
)
def test_a_bad_environment_is_named(qs, bucket, environment, message):
    assert message in qs.error("restore", bucket.url, "--dir", "data", env=environment)


def test_a_missing_bucket_is_not_an_empty_archive(qs, bucket):
    assert "NoSuchBucket" in qs.error("restore", "s3://no-such-bucket", "--dir", "data")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--archive", "/a/dir"), "file:///DIR"),
        (("--archive", "file:///a", "--archive-retention", "1ms"), "at least 1s"),
        (("--role", "cache"), "archive is required"),
        (("--role", "replica", "--upstream", "unix:a", "--archive-cache", "unix:b"), "needs an"),
        (("--archive", "file:///a", "--db", "a", "--db", "b=cache"), "the whole process"),
    ],
)
def test_bad_settings_are_named(qs, flags, message):
    assert message in qs.error("serve", "--check", "--dir", "data", "--listen", "unix:s", *flags)
