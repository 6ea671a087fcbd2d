"""What both transports promise, seen by grpcio's client and by one that cuts the bytes as it likes."""

import asyncio
import datetime
import random
import socket
import ssl

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from h2.errors import ErrorCodes

from epp.extproc.budget import Budget
from epp.extproc.transport import grpcio, nghttp2
from epp.extproc.transport.interface import KeyPair, Status, Tls
from epp.extproc.transport.nghttp2.library import PATH_VARIABLE
from epp.tools.testbed.fetch import tool
from epp.tools.testbed.wait import eventually, until
from tests.support.grpc_wire import Client, Echo, Served, framed

UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


@pytest.fixture(scope="module", autouse=True)
def library():
    with pytest.MonkeyPatch.context() as patch:
        if not nghttp2.available():
            patch.setenv(PATH_VARIABLE, str(tool("libnghttp2")))
        yield


@pytest.fixture(params=[grpcio.start, nghttp2.start], ids=["grpcio", "nghttp2"])
def start(request):
    return request.param


@pytest.fixture
def served(start):
    with Served(start) as served:
        yield served


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(served.address, UNLIMITED) as channel:
        yield channel


def call(channel, *messages, path="/test/Echo", **options):
    """The replies, the status and its details."""
    stream, replies = channel.stream_stream(path)(iter(messages), timeout=120, **options), []
    try:
        replies.extend(stream)
    except grpc.RpcError as error:
        return replies, Status(error.code().value[0]), error.details()
    return replies, Status.OK, ""


def refusing(*replies):
    """What an overloaded service answers to each call in turn."""
    left = iter(replies)
    return {"overloaded": lambda: True, "refusals": {"/test/Echo": lambda _: next(left)}}


def key_pair(key):
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return KeyPair(builder.sign(key, hashes.SHA256()).public_bytes(pem), private)


def trusting(pair):
    """Sends no SNI, as Envoy does not by default."""
    context = ssl.create_default_context(cadata=pair.certificate.decode())
    context.check_hostname = False
    context.set_alpn_protocols(["h2"])
    return context


def test_messages_of_every_size_come_back_in_order(channel):
    rng = random.Random(0)
    messages = [rng.randbytes(size) for size in (0, 1, 2047, 2048, 16379, 16384, 65536, 0, 1 << 20, 5)]
    assert call(channel, *messages) == (messages, Status.OK, "")


def test_60_mb_is_echoed_while_more_arrives(channel):
    rng = random.Random(0)
    messages = [rng.randbytes(1 << 20) * 60, *(rng.randbytes(1 << 20) for _ in range(8)), b"last"]
    replies, status, _ = call(channel, *messages)
    assert status == Status.OK
    assert [hash(reply) for reply in replies] == [hash(message) for message in messages]


def test_the_status_follows_the_replies_with_its_text_intact(channel):
    text = "100% gone: \u6a21\u578b\r\nx-injected: 1"
    assert call(channel, b"a", b"!finish " + text.encode(), b"b") == ([b"a"], Status.NOT_FOUND, text)


def test_an_unknown_method_is_unimplemented(channel):
    assert call(channel, b"x", path="/test/Other")[:2] == ([], Status.UNIMPLEMENTED)


def test_on_grpcio_a_call_that_is_refused_unread_gets_that_reply_alone_and_the_next_is_served():
    with (
        Served(grpcio.start, **refusing(b"busy", None)) as served,
        grpc.insecure_channel(served.address) as channel,
    ):
        assert call(channel, bytes(1 << 20), b"b") == ([b"busy"], Status.OK, "")
        assert call(channel, b"a") == ([b"a"], Status.OK, "")


def test_no_call_is_refused_without_an_overload(start):
    with Served(start, refusals={"/test/Echo": lambda _: b"busy"}) as served, Client(served.port) as client:
        assert [client.call(b"a").messages for _ in range(3)] == [[b"a"]] * 3


def test_the_limit_on_messages_is_exact(start):
    with Served(start, max_message_bytes=1000) as served, grpc.insecure_channel(served.address) as channel:
        assert call(channel, bytes(1000))[1] == Status.OK
        assert call(channel, bytes(1001))[:2] == ([], Status.RESOURCE_EXHAUSTED)


def test_nghttp2_refuses_compressed_messages():
    with Served(nghttp2.start) as served, grpc.insecure_channel(served.address) as channel:
        assert call(channel, bytes(5000), compression=grpc.Compression.Gzip)[:2] == ([], Status.UNIMPLEMENTED)


@pytest.mark.parametrize(
    ("messages", "status"),
    [
        ([b"!raise"], Status.INTERNAL),
        ([b"!fail-in half_close"], Status.INTERNAL),
        ([b"!fail-in close"], Status.OK),
        ([b"!cancelled"], Status.INTERNAL),
        ([b"!text"], Status.INTERNAL),
        (None, Status.INTERNAL),
    ],
)
def test_a_failure_stays_in_its_call(messages, status):
    with Served(nghttp2.start) as served, Client(served.port) as client:
        before, faulty, after = (
            client.open(),
            client.open("/test/Echo" if messages else "/test/Broken"),
            client.open(),
        )
        # All in one write, and so in one batch.
        client.send(before, framed(b"before"), end=True)
        client.send(faulty, b"".join(map(framed, messages or [])), end=True)
        client.send(after, framed(b"after"), end=True)
        assert client.result(faulty).status == status
        assert "bug" not in client.result(faulty).headers.get("grpc-message", "")
        assert [client.result(stream).messages for stream in (before, after)] == [[b"before"], [b"after"]]


def test_a_reply_can_come_while_no_message_does(served):
    with Client(served.port) as client:
        stream = client.open()
        client.send(stream, framed(b"!later hello"))
        client.wait(lambda: client.replies[stream].messages == [b"hello"])


async def test_cancelling_closes_the_call(served):
    async with grpc.aio.insecure_channel(served.address) as channel:
        stream = channel.stream_stream("/test/Echo")()
        await stream.write(b"x")
        assert await stream.read() == b"x"
        stream.cancel()
        await eventually(lambda: served.calls[0].closed)


@pytest.mark.parametrize("waits_for", ["a message", "the client to read"])
def test_on_grpcio_a_call_ends_its_reader_without_the_cancel_that_leaks(waits_for):
    readers = []

    class Noting(Echo):
        def receive(self, message):
            readers.append(asyncio.current_task())
            super().receive(message)

    with (
        Served(grpcio.start, methods={"/test/Echo": lambda sink: Noting(sink, served.calls)}) as served,
        Client(served.port, window=1000) as client,
    ):
        client.gives_window = False
        reply = client.replies[stream := client.open()]
        client.send(stream, framed(b"x" if waits_for == "a message" else b"!make 100000"))
        client.wait(lambda: reply.data)
        client.sync()
        if waits_for == "a message":
            served.loop.call_soon_threadsafe(served.calls[0].sink.finish)
        else:
            client.h2.reset_stream(stream)
        until(lambda: client.sync() or readers[0].done())
        assert not readers[0].cancelled()


def test_clients_that_leave_while_replies_are_being_written_log_no_error(start, caplog):
    with Served(start, **refusing(*[None, b"busy"] * 20)) as served, Client(served.port, window=1) as client:
        client.gives_window = False
        streams = [client.open() for _ in range(40)]
        for stream in streams:
            client.send(stream, framed(b"unread"))
        client.wait(lambda: all(client.replies[stream].data for stream in streams))
        for stream in streams:
            client.h2.reset_stream(stream, ErrorCodes.CANCEL)
        client.sync()
        until(lambda: all(call.closed for call in served.calls))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("timeout", ["1S", "200m", "200000u", "99999999n"])
def test_a_call_ends_at_its_deadline_though_the_client_lets_it_run(served, timeout):
    with Client(served.port) as client:
        patient = [client.open(headers={"grpc-timeout": text}) for text in ("10M", "99999999H")]
        late = client.result(client.open(headers={"grpc-timeout": timeout}))
        # The protocol asks for the reset. grpcio sends DEADLINE_EXCEEDED.
        assert late.reset == ErrorCodes.CANCEL or late.headers["grpc-status"] == "4"
        for stream in patient:
            client.send(stream, framed(b"in time"), end=True)
            assert client.result(stream).messages == [b"in time"]
        until(lambda: all(call.closed for call in served.calls))


def test_a_proxy_may_ping_as_often_as_it_likes(served):
    with Client(served.port) as client:
        for _ in range(10):
            client.sync()
        stream = client.open()
        for _ in range(10):
            client.sync()
        client.send(stream, framed(b"x"), end=True)
        assert (client.result(stream).messages, client.goaways) == ([b"x"], [])


def test_grpcio_goes_on_pinging_a_quiet_proxy_that_answers(monkeypatch):
    monkeypatch.setattr(grpcio, "_PING_EVERY_MS", 50)
    with Served(grpcio.start) as served, Client(served.port) as client:
        # gRPC's defaults allow no ping without a call, and only two without data.
        client.wait(lambda: client.pings >= 5)
        stream = client.open()
        client.wait(lambda: client.pings >= 10)
        client.send(stream, framed(b"x"), end=True)
        assert (client.result(stream).messages, client.goaways) == ([b"x"], [])


def test_grpcio_closes_the_calls_of_a_proxy_that_stops_answering(monkeypatch):
    monkeypatch.setattr(grpcio, "_PING_EVERY_MS", 50)
    monkeypatch.setattr(grpcio, "_PING_TIMEOUT_MS", 1500)
    with Served(grpcio.start) as served, Client(served.port) as client:
        client.open()
        client.wait(lambda: served.calls and client.pings >= 3)
        # The client answers only while it waits. The limit is under gRPC's default timeouts.
        until(lambda: served.calls[0].closed, timeout=15)
        client.wait(lambda: client.closed)


def test_a_burst_of_12000_streams_stays_open_and_is_answered():
    with Served(nghttp2.start) as served, Client(served.port) as client:
        streams = [client.open() for _ in range(12_000)]
        for stream in streams:
            client.h2.send_data(stream, framed(b"%d" % stream))
        client.wait(lambda: client.replies[streams[-1]].data)
        client.sync()
        assert all(client.replies[stream].messages == [b"%d" % stream] for stream in streams)
        assert sum(not call.closed for call in served.calls) == len(streams)


async def test_stopping_waits_for_open_calls_then_cancels_them(start):
    for grace in (60, 0.05):
        with Served(start) as served:
            async with grpc.aio.insecure_channel(served.address) as channel:
                stream = channel.stream_stream("/test/Echo")()
                await stream.write(b"before")
                assert await stream.read() == b"before"
                stopping = asyncio.wrap_future(served.stop(grace))
                if grace < 1:
                    assert await stream.code() != grpc.StatusCode.OK
                else:
                    await eventually(lambda: refuses(served.port))
                    await stream.write(b"during")
                    assert await stream.read() == b"during"
                    await stream.done_writing()
                    assert await stream.code() == grpc.StatusCode.OK
                await asyncio.wait_for(stopping, 30)


def refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_a_port_in_use_is_an_oserror(start, served):
    with pytest.raises(OSError, match="in use"), Served(start, port=served.port):
        pass


def test_tls_offers_h2_and_new_connections_get_the_new_certificate(start):
    pairs = [key_pair(rsa.generate_private_key(65537, 2048))]
    with (
        Served(start, tls=Tls(lambda: pairs[-1])) as served,
        Client(served.port, tls=trusting(pairs[0])) as old,
    ):
        assert old.socket.selected_alpn_protocol() == "h2"
        pairs.append(key_pair(ec.generate_private_key(ec.SECP256R1())))
        with Client(served.port, tls=trusting(pairs[1])) as new:
            assert new.socket.selected_alpn_protocol() == "h2"
            assert new.call(b"new").messages == [b"new"]
        assert old.call(b"old").messages == [b"old"]

        large = random.Random(0).randbytes(5 << 20)
        options = [*UNLIMITED, ("grpc.ssl_target_name_override", "localhost")]
        credentials = grpc.ssl_channel_credentials(pairs[1].certificate)
        with grpc.secure_channel(served.address, credentials, options) as channel:
            assert call(channel, large, b"small") == ([large, b"small"], Status.OK, "")


def test_nghttp2_enforces_the_tls_version_and_ciphers():
    pair = key_pair(ec.generate_private_key(ec.SECP256R1()))
    older = trusting(pair)
    older.maximum_version = ssl.TLSVersion.TLSv1_2
    with Served(nghttp2.start, tls=Tls(lambda: pair, min_version="1.3")) as served:
        with pytest.raises((ssl.SSLError, ConnectionError)):
            Client(served.port, tls=older)
        with Client(served.port, tls=trusting(pair)) as client:
            assert client.socket.version() == "TLSv1.3"
    cipher = "ECDHE-ECDSA-CHACHA20-POLY1305"
    with (
        Served(nghttp2.start, tls=Tls(lambda: pair, ciphers=cipher)) as served,
        Client(served.port, tls=older) as client,
    ):
        assert client.socket.cipher()[0] == cipher


def test_nghttp2_serves_tls_on_a_python_with_no_memory_files(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    pair = key_pair(ec.generate_private_key(ec.SECP256R1()))
    with (
        Served(nghttp2.start, tls=Tls(lambda: pair)) as served,
        Client(served.port, tls=trusting(pair)) as client,
    ):
        assert client.socket.selected_alpn_protocol() == "h2"


def test_grpcio_counts_unread_replies_and_takes_no_large_message_past_the_budget():
    budget, large = Budget(300_000), bytes(200_000)
    with (
        Served(grpcio.start, budget=budget, max_message_bytes=len(large)) as served,
        Client(served.port, window=1000) as client,
    ):
        client.gives_window = False
        for count in (1, 2, 3):
            client.send(client.open(), framed(large))
            until(lambda count=count: client.sync() or budget.unsent == count * len(large))
        assert client.call(large).status == Status.RESOURCE_EXHAUSTED
        assert client.call(b"a token").messages == [b"a token"]
    assert budget.unsent == 0
