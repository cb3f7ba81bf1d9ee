"""Python's grpcio as a client, with nothing but the .proto file."""

import itertools
import queue
import signal
import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pb2, empty_pb2, message_factory, unknown_fields
from harness import PATIENCE, READER, REPOSITORY, WRITER, eventually

# grpc.health.v1.HealthCheckResponse has one field, the status.
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def channel(server):
    return grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)])


def health(server):
    with channel(server) as opened:
        return opened.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=PATIENCE)


@pytest.fixture(scope="module")
def call(request, tmp_path_factory):
    """call(server, "Get", key=b"k") calls a method of qs.v1.Data. `then` has further requests."""
    compiled = tmp_path_factory.mktemp("proto") / "data.pb"
    protoc = [request.config.getoption("--protoc"), f"-I{REPOSITORY / 'proto'}", f"-o{compiled}"]
    subprocess.run([*protoc, "--include_imports", "qs/v1/data.proto"], check=True)
    files = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    messages = message_factory.GetMessages(files)
    methods = {method.name: method for method in files[-1].service[0].method}

    def call(server, name, token=READER, database="default", then=(), **fields):
        method = methods[name]
        make = messages[method.input_type.lstrip(".")]
        requests = (make(**each).SerializeToString() for each in itertools.chain([fields], then))
        parse = messages[method.output_type.lstrip(".")].FromString
        stub = channel(server).stream_stream(f"/qs.v1.Data/{name}", response_deserializer=parse)
        metadata = [("authorization", f"Bearer {token}"), ("qs-database", database)]
        replies = stub(requests, metadata=metadata, timeout=PATIENCE)
        return replies if method.server_streaming else list(replies)[0]

    return call


def test_write_to_a_root_and_read_from_a_proxy(qs, root, call):
    proxy = qs.follow(root, "proxy")
    large = b"\xff\0" * 10_000
    operations = [{"key": b"large", "value": large}, {"key": b"empty", "value": b""}]
    assert [r.index for r in call(root, "Write", token=WRITER, operations=operations)] == [1]
    call(proxy, "WaitFor", index=1, timeout_micros=PATIENCE * 1_000_000)
    assert call(proxy, "Get", key=b"large").value.data == large
    assert call(proxy, "Get", key=b"empty").HasField("value")
    assert not call(proxy, "Get", key=b"absent").HasField("value")
    assert [item.key for page in call(proxy, "Scan") for item in page.items] == [b"empty", b"large"]


def test_get_first_and_scans_that_move(root, call):
    operations = [{"key": key, "value": key.upper()} for key in (b"a", b"b", b"c")]
    list(call(root, "Write", token=WRITER, operations=operations))
    first = call(root, "GetFirst", keys=[b"none", b"c", b"a"])
    assert (first.position, first.value.data, first.index) == (1, b"C", 1)
    assert not call(root, "GetFirst", keys=[b"none"]).HasField("value")

    pages = list(call(root, "Scan", reverse=True))
    assert pages[0].reverse
    assert [item.key for page in pages for item in page.items] == [b"c", b"b", b"a"]

    seek = {"scan": {"begin": b"c"}, "pages": 9}
    pages = call(root, "OpenScanner", scan={"end": b"b"}, pages=9, then=[seek])
    seen = [([item.key for item in page.items], page.last) for page in pages]
    assert seen == [([], False), ([b"a"], True), ([b"c"], True)]


def test_a_token_is_limited_to_its_rights_and_databases(qs, call):
    qs.file("tokens", f"{READER} read a\n")
    server = qs.serve("data", "--db=a", "--db=b")
    assert call(server, "Stats", database="a").ready
    for method, options, code in [
        ("Stats", {"database": "a", "token": WRITER}, grpc.StatusCode.UNAUTHENTICATED),
        ("Stats", {"database": "b"}, grpc.StatusCode.PERMISSION_DENIED),
        ("Write", {"database": "a"}, grpc.StatusCode.PERMISSION_DENIED),
    ]:
        with pytest.raises(grpc.RpcError) as refused:
            list(call(server, method, **options))
        assert refused.value.code() == code


def test_a_write_stream_ends_with_its_right_and_holds_up_no_shutdown(qs, call):
    root = qs.serve("root", shutdown_grace="1h")
    put = {"operations": [{"key": b"k", "value": b"v"}]}
    later = queue.Queue()
    idle = call(root, "Write", token=WRITER, then=iter(later.get, None), **put)
    assert next(idle).index == 1
    later.put(put)
    assert next(idle).index == 2

    rest = queue.Queue()
    begun = call(root, "Write", token=WRITER, then=iter(rest.get, None), more=True, **put)
    pending = queue.Queue()
    revoked = call(root, "Write", token=WRITER, then=iter(pending.get, None), **put)
    assert next(revoked).index == 3
    qs.file("tokens", f"{WRITER} read\n")

    def refused():
        pending.put(put)
        try:
            next(revoked)
        except grpc.RpcError as error:
            return error.code() == grpc.StatusCode.PERMISSION_DENIED
        return False

    eventually(refused)
    rest.put(put)
    with pytest.raises(grpc.RpcError) as ended:
        next(begun)
    assert ended.value.code() == grpc.StatusCode.PERMISSION_DENIED
    root.process.send_signal(signal.SIGTERM)
    assert root.process.wait(PATIENCE) == 0
    for requests in (later, rest, pending):
        requests.put(None)


def test_only_a_stream_or_a_call_with_a_deadline_may_keep_its_request_back(root):
    metadata = [("authorization", f"Bearer {WRITER}")]
    queues = []

    def start(opened, method, timeout=None):
        queues.append(queue.Queue())
        stub = opened.stream_stream(f"/qs.v1.Data/{method}")
        return queues[-1], stub(iter(queues[-1].get, None), timeout, metadata)

    def ask(requests, replies):
        requests.put(b"\x0a\x01k")  # A GetRequest for the key "k", which is absent.
        assert next(replies) == b""

    try:
        with channel(root) as opened:
            used, unused = start(opened, "GetStream"), start(opened, "GetStream")
            patient = start(opened, "Get", timeout=3600)
            # After this round trip, those three are older than the calls that the server will end.
            ask(*used)
            silent = [start(opened, method)[1] for method in ("Get", "Watch", "Commit")]
            for each in silent:
                eventually(each.done)
                assert each.code() == grpc.StatusCode.UNAVAILABLE
                assert "its request did not arrive" in each.details()
            for each in (used, unused, patient):
                ask(*each)
    finally:
        for requests in queues:
            requests.put(None)


def test_health_follows_readiness(qs):
    replica = qs.serve("replica", role="replica", upstream="unix:root.sock", shutdown_drain="1h")
    assert health(replica) == NOT_SERVING
    qs.serve("root", listen="unix:root.sock")
    eventually(lambda: health(replica) == SERVING)
    replica.process.send_signal(signal.SIGTERM)
    eventually(lambda: health(replica) == NOT_SERVING)


def test_shutdown_ends_a_watch_with_its_position(qs, root, call):
    events = call(root, "Watch", prefix=b"watched/")
    next(event for event in events if event.kind == event.SYNCED)
    qs("put", *root.target, "elsewhere", "v")
    root.stop()
    positions = []
    with pytest.raises(grpc.RpcError) as ended:
        for event in events:
            positions.append(event.cursor.index)
    assert ended.value.code() == grpc.StatusCode.UNAVAILABLE
    assert positions[-1] == 1


def test_a_write_is_one_plain_call(root, call):
    put = {"operations": [{"key": b"k", "value": b"v"}], "conditions": [{"key": b"k"}]}
    assert call(root, "Commit", token=WRITER, message=b"why", **put).index == 1
    assert call(root, "Get", key=b"k").value.data == b"v"
    assert [write.message for write in call(root, "ListWrites").writes] == [b"why"]
    for options, code in [
        ({"token": WRITER}, grpc.StatusCode.ABORTED),
        ({"token": WRITER, "more": True}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"token": READER}, grpc.StatusCode.PERMISSION_DENIED),
    ]:
        with pytest.raises(grpc.RpcError) as refused:
            call(root, "Commit", **options, **put)
        assert refused.value.code() == code


def fields(message):
    """The (number, value) pairs of an encoded message."""
    parsed = empty_pb2.Empty.FromString(message)
    return [(field.field_number, field.data) for field in unknown_fields.UnknownFieldSet(parsed)]


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_describes_the_services_to_those_with_a_token(root, version):
    def ask(question, text, token=READER):
        request = bytes([question << 3 | 2, len(text)]) + text
        path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        metadata = [("authorization", f"Bearer {token}")]
        with channel(root) as opened:
            (reply,) = opened.stream_stream(path)(iter([request]), PATIENCE, metadata)
        return dict(fields(reply))

    # The numbers are those of gRPC's reflection.proto.
    list_services, file_containing_symbol = 7, 4
    services, files, error = 6, 4, 7
    listed = [fields(service)[0][1] for _, service in fields(ask(list_services, b"")[services])]
    assert listed == [b"qs.v1.Data", b"qs.v1.Replication"]
    described = fields(ask(file_containing_symbol, b"qs.v1.Data")[files])
    protos = [descriptor_pb2.FileDescriptorProto.FromString(file) for _, file in described]
    request = message_factory.GetMessages(protos)["qs.v1.GetRequest"](key=b"k")
    with channel(root) as opened:
        get = opened.unary_unary("/qs.v1.Data/Get")
        assert (
            get(request.SerializeToString(), PATIENCE, [("authorization", f"Bearer {READER}")])
            == b""
        )
    assert error in ask(file_containing_symbol, b"google.protobuf.FileDescriptorProto")
    with pytest.raises(grpc.RpcError) as refused:
        ask(list_services, b"", token="unknown")
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("method", ["Check", "Watch"])
def test_a_large_health_request_is_refused(root, method):
    with channel(root) as opened, pytest.raises(grpc.RpcError) as refused:
        call = opened.unary_stream(f"/grpc.health.v1.Health/{method}")
        next(call(bytes(1025), timeout=PATIENCE))
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "the limit is 1024" in refused.value.details()


def test_a_health_call_without_a_request_is_ended(root):
    requests = queue.Queue()
    with channel(root) as opened, pytest.raises(grpc.RpcError) as ended:
        call = opened.stream_unary("/grpc.health.v1.Health/Check")
        call(iter(requests.get, None), timeout=PATIENCE)
    requests.put(None)
    assert ended.value.code() == grpc.StatusCode.CANCELLED


def test_a_watcher_of_health_hears_of_a_shutdown(root):
    with channel(root) as opened:
        watch = opened.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=PATIENCE)
        assert next(watch) == SERVING
        root.process.send_signal(signal.SIGTERM)
        assert next(watch) == NOT_SERVING
        with pytest.raises(grpc.RpcError) as ended:
            next(watch)
        assert ended.value.code() == grpc.StatusCode.UNAVAILABLE
