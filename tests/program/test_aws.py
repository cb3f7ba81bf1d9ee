"""What S3 asks of a client, and the sources of credentials. Every server is a local one."""

import base64
import hashlib
import itertools
import json
import time
from datetime import UTC, datetime
from urllib.parse import parse_qs

import pytest
from harness import eventually
from s3 import Forwarder

RETENTION = (
    "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule>"
    "<DefaultRetention><Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention>"
    "</Rule></ObjectLockConfiguration>"
)


def writes_of_current(bucket):
    return sum((e.method, e.name, e.status) == ("PUT", "CURRENT", 200) for e in bucket.log)


def versions_of_current(bucket):
    return bucket.minio.curl(f"/{bucket.name}?versions=").count(b"/CURRENT</Key>")


@pytest.fixture
def keys(qs, bucket):
    """Takes the keys out of the environment."""
    (qs.directory / ".aws").mkdir()
    return [qs.environment.pop(name) for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]


def test_a_slow_or_spoilt_upload_is_sent_again_with_its_checksum(qs, bucket):
    tries = {}

    def refuse(exchange):
        if exchange.method == "PUT":
            codes = itertools.cycle(["RequestTimeout", "BadDigest", None])
            if code := next(tries.setdefault(exchange.name, codes)):
                exchange.refuse(400, code)

    bucket.before = refuse
    root = bucket.publisher()
    qs("put", *root.target, "a", "1")
    eventually(lambda: root.metric("qs_archive_index") == 1)
    assert root.metric("qs_archive_failures_total") == 0
    for put in (exchange for exchange in list(bucket.log) if exchange.method == "PUT"):
        assert base64.b64decode(put.headers["Content-MD5"]) == hashlib.md5(put.content).digest()


@pytest.mark.parametrize(
    ("permission", "denied"),
    [
        ("s3:GetObject, and s3:ListBucket", lambda e: e.method == "GET"),
        ("s3:PutObject", lambda e: e.method == "PUT"),
        ("s3:ListBucket", lambda e: "list-type" in e.path),
    ],
)
def test_a_missing_permission_is_named(bucket, permission, denied):
    bucket.before = lambda e: denied(e) and e.refuse(403, "AccessDenied")
    root = bucket.publisher()
    eventually(lambda: f"needs the permission {permission}" in root.log())


def test_an_idle_database_leaves_no_versions_and_its_follower_fresh(qs, bucket):
    versioning = b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"
    bucket.minio.put(f"/{bucket.name}?versioning=", versioning)
    root = bucket.publisher()
    eventually(lambda: writes_of_current(bucket) > 0)
    replica = bucket.follower("replica").wait_until_ready()
    idle_since = time.monotonic()
    eventually(lambda: writes_of_current(bucket) > 30)
    eventually(lambda: replica.metric("qs_age_seconds") < (time.monotonic() - idle_since) / 2)
    root.stop()
    assert versions_of_current(bucket) == 1


@pytest.mark.parametrize("obstacle", ["permission", "lock", "pretence"])
def test_versions_that_cannot_be_deleted_come_seldom(qs, bucket, obstacle):
    bucket.minio.curl(f"/{bucket.name}", "-X", "DELETE")
    bucket.minio.curl(
        f"/{bucket.name}", "-X", "PUT", "-H", "x-amz-bucket-object-lock-enabled: true"
    )
    if obstacle == "lock":
        bucket.minio.put(f"/{bucket.name}?object-lock=", RETENTION.encode())
    elif obstacle == "permission":
        bucket.before = lambda e: e.method == "DELETE" and e.refuse(403, "AccessDenied")
    else:
        bucket.after = lambda e: "versionId" in e.path and setattr(e, "body", b"the newest")
    root = bucket.publisher()
    eventually(lambda: "cannot delete old versions" in root.log())
    assert ("s3:DeleteObjectVersion" in root.log()) or obstacle != "permission"
    assert obstacle != "pretence" or not any(e.method == "DELETE" for e in bucket.log)
    bucket.log.clear()
    start = time.monotonic()
    eventually(lambda: sum(e.name == "CURRENT" for e in bucket.log) > 20)
    assert writes_of_current(bucket) <= 1 + (time.monotonic() - start) / 3
    qs("put", *root.target, "a", "1")
    eventually(lambda: root.metric("qs_archive_index") == 1)
    assert root.metric("qs_archive_failing") == 0


def test_a_profile_gives_keys_and_the_region_and_is_read_again(qs, bucket, keys):
    qs.file(".aws/config", "[profile prod]\nregion = eu-test-1\n")
    profile = "\ufeff[default]\r\naws_access_key_id=no\r\n[prod] ; ours\r\n"
    profile += "aws_access_key_id = {}\r\naws_secret_access_key = {}\r\n"
    qs.file(".aws/credentials", profile.format(keys[0], "revoked"))
    qs.environment["AWS_PROFILE"] = "prod"
    root = bucket.publisher()
    qs("put", *root.target, "a", "1")
    eventually(lambda: "SignatureDoesNotMatch" in root.log())
    qs.file(".aws/credentials", profile.format(*keys))
    eventually(lambda: root.metric("qs_archive_index") == 1)
    assert "/eu-test-1/s3/" in bucket.log[-1].headers["Authorization"]


class Issuer(Forwarder):
    """STS or a container's agent. MinIO's keys serve throughout, so it only varies their expiry."""

    def __init__(self, keys):
        super().__init__(None)
        self.keys, self.before = keys, self.issue
        self.life, self.expires, self.late = 3600, None, 0

    def issue(self, exchange):
        now = time.time()
        self.late += self.expires is not None and now > self.expires
        self.expires = now + self.life
        issued = dict(zip(("AccessKeyId", "SecretAccessKey"), self.keys, strict=True))
        issued["Expiration"] = datetime.fromtimestamp(self.expires, UTC).isoformat()
        xml = "".join(f"<{name}>{value}</{name}>" for name, value in issued.items())
        exchange.status = 200
        exchange.body = (xml if exchange.method == "POST" else json.dumps(issued)).encode()


@pytest.fixture
def issuer(qs, keys):
    server = Issuer(keys)
    qs.environment["AWS_ENDPOINT_URL_STS"] = f"http://{server.address}"
    yield server
    qs.close()
    server.close()


def configure(qs, issuer, source):
    """Returns a function that finds the token in a request to the issuer."""
    url = f"http://{issuer.address}/keys"
    if source == "container":
        qs.environment["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = url
        qs.environment["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"] = "token"
    elif source == "process":
        curl = f"curl -q -fsS --noproxy '*' -H \"Authorization: $(cat token)\" {url}"
        qs.file(".aws/config", f"[default]\ncredential_process = {curl}\n")
    else:
        if source == "web":
            qs.environment |= {"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": "arn:a/b"}
        else:
            qs.file(".aws/config", "[default]\nweb_identity_token_file=token\nrole_arn=arn:a/b")

        def token(exchange):
            form = parse_qs(exchange.content.decode())
            assert (form["Action"], form["RoleArn"]) == (["AssumeRoleWithWebIdentity"], ["arn:a/b"])
            return form["WebIdentityToken"][0]

        return token
    return lambda exchange: exchange.headers["Authorization"]


@pytest.mark.parametrize("source", ["container", "process", "web", "web in a profile"])
def test_keys_are_renewed_before_they_expire(qs, bucket, issuer, source):
    token_in = configure(qs, issuer, source)
    qs.file("token", "first+token\n")
    issuer.life = 6
    root = bucket.publisher()
    eventually(lambda: issuer.log)
    issuer.life = 3600
    qs.file("token", "second")
    eventually(lambda: len(issuer.log) == 2)
    qs("put", *root.target, "a", "1")
    eventually(lambda: root.metric("qs_archive_index") == 1)
    assert [token_in(exchange) for exchange in issuer.log] == ["first+token", "second"]
    assert (issuer.late, root.metric("qs_archive_failures_total")) == (0, 0)


def test_a_session_token_is_sent_and_one_that_is_refused_is_replaced(qs, bucket, issuer):
    configure(qs, issuer, "container")
    qs.file("token", "token")

    def issue(exchange):
        issuer.issue(exchange)
        if not issuer.log:
            exchange.body = json.dumps(json.loads(exchange.body) | {"Token": "old"}).encode()

    def refuse(exchange):
        if exchange.headers.get("x-amz-security-token") == "old":
            exchange.refuse(400, "ExpiredToken")

    issuer.before, bucket.before = issue, refuse
    root = bucket.publisher()
    qs("put", *root.target, "a", "1")
    eventually(lambda: root.metric("qs_archive_index") == 1)
    assert (len(issuer.log), bucket.log[0].status) == (2, 400)


def test_old_keys_serve_while_their_source_hangs(qs, bucket, issuer, request):
    configure(qs, issuer, "container")
    qs.file("token", "token")
    issuer.life = 8
    root = bucket.publisher()
    eventually(lambda: issuer.log)
    gate, held = issuer.hold(lambda exchange: True)
    request.addfinalizer(gate.set)
    eventually(lambda: held)
    qs("put", *root.target, "a", "1")
    eventually(lambda: root.metric("qs_archive_index") == 1)
    root.stop()


@pytest.mark.parametrize(
    ("config", "environment", "message"),
    [
        ("", {}, "asks no metadata service"),
        ("[prod]\nregion = a", {"AWS_PROFILE": "prod"}, 'AWS_PROFILE names "prod"'),
        ("[default]\nhunter2", {}, 'config": line 2'),
        ("[default]\naws_secret_access_key = hunter2", {}, "id or its secret is missing"),
        ("[default]\nrole_arn = a\nsource_profile = b", {}, "export-credentials"),
        ("[default]\nsso_session = a", {}, "uses SSO"),
        ("[default]\ncredential_process = echo hunter2", {}, "gave no JSON"),
        ("[default]\ncredential_process = echo log in >&2 && false", {}, 'with 1: "log in"'),
        ("", {"AWS_WEB_IDENTITY_TOKEN_FILE": "a"}, "needs AWS_ROLE_ARN"),
        ("", {"AWS_WEB_IDENTITY_TOKEN_FILE": "gone", "AWS_ROLE_ARN": "a"}, 'cannot open "gone"'),
        ("", {"AWS_WEB_IDENTITY_TOKEN_FILE": "tokens", "AWS_ROLE_ARN": "a"}, "InvalidIdentity"),
        ("", {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "agent"}, "carries secrets"),
    ],
)
def test_a_source_that_fails_is_named(qs, bucket, issuer, config, environment, message):
    issuer.before = lambda exchange: exchange.refuse(400, "InvalidIdentityToken")
    qs.file(".aws/config", config)
    error = qs.error("restore", bucket.url, "--dir", "data", env=environment)
    assert message in error
    assert "hunter2" not in error
    assert bucket.log == []
