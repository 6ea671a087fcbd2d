"""The nghttp2 transport, frame by frame, on the machine's library and on a recent one."""

import ctypes
import gc
import logging
import random
import socket
import struct

import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from epp.core.errors import SetupError
from epp.extproc.budget import Budget
from epp.extproc.transport import nghttp2
from epp.extproc.transport.interface import Status
from epp.extproc.transport.nghttp2 import ServerLimits
from epp.extproc.transport.nghttp2.connection import Connection
from epp.extproc.transport.nghttp2.library import PATH_VARIABLE
from epp.extproc.transport.nghttp2.stream import Stream
from epp.tools.testbed.fetch import tool
from epp.tools.testbed.wait import until
from tests.support.grpc_wire import Client, Served, framed

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture(autouse=True, params=["installed", "recent"])
def library(request, monkeypatch, caplog):
    if request.param == "recent" or not nghttp2.available():
        monkeypatch.setenv(PATH_VARIABLE, str(tool("libnghttp2")))
    yield
    assert "the transport failed" not in [record.message for record in caplog.get_records("call")]


@pytest.fixture
def served():
    with Served(nghttp2.start) as served:
        yield served


@pytest.fixture
def client(served):
    with Client(served.port) as client:
        yield client


def held_by(served, kind):
    return [o for o in gc.get_objects() if type(o) is kind and o._shared is served.server._shared]


def test_a_library_that_does_not_load_is_named_with_the_fix(monkeypatch, tmp_path, caplog):
    (tmp_path / "lib.so").write_text("not a library")
    monkeypatch.setenv(PATH_VARIABLE, str(tmp_path / "lib.so"))
    assert not nghttp2.available()
    assert "lib.so" in caplog.text
    with pytest.raises(SetupError, match=r"lib\.so.*--transport grpcio"), Served(nghttp2.start):
        pass


def test_a_call_without_replies_is_one_frame_of_trailers(client):
    reply = client.result(client.open(end=True))
    assert (reply.headers[":status"], reply.headers["content-type"]) == ("200", "application/grpc")
    assert (reply.status, reply.data) == (Status.OK, b"")


def test_padding_and_request_trailers(client):
    stream = client.open()
    client.h2.send_data(stream, framed(b"one") + framed(b"two")[:3], pad_length=200)
    client.h2.send_data(stream, b"")
    client.h2.send_data(stream, framed(b"two")[3:], pad_length=0)
    client.h2.send_headers(stream, [("x-end", "1")], end_stream=True)
    reply = client.result(stream)
    assert (reply.status, reply.messages) == (Status.OK, [b"one", b"two"])


@pytest.mark.parametrize(
    ("data", "status", "text"),
    [
        (framed(b"zipped", flags=1), Status.UNIMPLEMENTED, "compressed"),
        (framed(b"odd", flags=0x80), Status.INTERNAL, "unknown flags"),
        (b"\0\xff\xff\xff\xff", Status.RESOURCE_EXHAUSTED, "over the limit"),
        (framed(b"cut short")[:-1], Status.INTERNAL, "middle of a message"),
        (framed(b"cut short")[:5], Status.INTERNAL, "middle of a message"),
        (b"\0\0", Status.INTERNAL, "middle of a message"),
    ],
)
def test_a_bad_message_ends_its_call_after_earlier_replies(client, served, data, status, text):
    stream = client.open()
    client.send(stream, framed(b"fine") + data, end=True)
    reply = client.result(stream)
    assert (reply.status, reply.messages) == (status, [b"fine"])
    assert text in reply.headers["grpc-message"]
    assert reply.headers["grpc-accept-encoding"] == "identity"
    assert client.call(b"next").messages == [b"next"]
    assert served.calls[0].events == ["receive", "close"]


@pytest.mark.parametrize(
    ("headers", "status"), [({":method": "GET"}, "405"), ({"content-type": "application/json"}, "415")]
)
def test_a_request_that_is_not_grpc_gets_an_http_error(client, served, headers, status):
    assert client.call(b"{}", headers=headers).headers[":status"] == status
    assert not served.calls


def test_a_client_that_still_sends_is_told_to_stop_after_the_trailers(client, served):
    stream = client.open()
    client.send(stream, framed(b"first") + framed(b"!finish no") + framed(b"unheard"))
    until(lambda: client.sync() or served.calls[0].closed)
    reply = client.result(stream)
    assert (reply.ended, reply.status, reply.messages) == (True, Status.NOT_FOUND, [b"first"])
    assert served.calls[0].events == ["receive", "receive", "close"]


def test_oversized_headers_cost_only_their_call():
    with Served(nghttp2.start, ServerLimits(header_bytes=4 * KIB)) as served, Client(served.port) as client:
        many = {f"x-{i}": "v" * 500 for i in range(60)}
        assert client.call(b"no", headers=many).status == Status.RESOURCE_EXHAUSTED
        assert client.call(b"yes", headers={"x-1": "v" * 500}).messages == [b"yes"]
        assert len(served.calls) == 1


def test_headers_that_take_dozens_of_frames_cost_only_their_call(client):
    other = client.open()
    # Huffman coding makes these no shorter.
    many = {f"x-{i}": "X" * (16 * KIB) for i in range(24)}
    assert client.call(b"no", headers=many).status == Status.RESOURCE_EXHAUSTED
    client.send(other, framed(b"alive"), end=True)
    assert client.result(other).messages == [b"alive"]


@pytest.mark.parametrize("timeout", ["0", "n", "-1n", "1.5n", "1N", "000000001n"])
def test_a_malformed_timeout_sets_no_deadline(client, timeout):
    stream = client.open(headers={"grpc-timeout": timeout})
    client.send(stream, framed(b"!later hello"))
    client.wait(lambda: client.replies[stream].data or client.replies[stream].over)
    client.send(stream, b"", end=True)
    assert client.result(stream).status == Status.OK


def test_a_deadline_does_not_keep_a_finished_call_in_memory(client, served):
    assert client.call(b"x", headers={"grpc-timeout": "1H"}).status == Status.OK
    until(lambda: served.calls[0].closed)
    served.calls.clear()
    gc.collect()
    assert not held_by(served, Stream)


def test_the_limit_on_streams_spans_connections_and_frees_up():
    with (
        Served(nghttp2.start, ServerLimits(streams=2)) as served,
        Client(served.port) as a,
        Client(served.port) as b,
    ):
        first, _ = a.open(), a.open()
        a.sync()
        assert b.call(b"x").reset == ErrorCodes.REFUSED_STREAM
        a.h2.reset_stream(first)
        a.sync()
        assert b.call(b"x").messages == [b"x"]


def test_connections_are_limited_and_silent_ones_are_dropped():
    with Served(nghttp2.start, ServerLimits(connections=1)) as served, Client(served.port) as client:
        with socket.create_connection(("127.0.0.1", served.port), timeout=60) as extra:
            assert extra.recv(100) == b""
        assert client.call(b"x").messages == [b"x"]
    with (
        Served(nghttp2.start, ServerLimits(handshake_timeout_s=0.05)) as served,
        socket.create_connection(("127.0.0.1", served.port), timeout=60) as silent,
    ):
        until(lambda: silent.recv(1000) == b"")


def test_a_client_that_does_not_read_is_held_back_alone_and_loses_nothing():
    limits = ServerLimits(reply_bytes=128 * KIB, connection_window=128 * KIB)
    with Served(nghttp2.start, limits) as served, Client(served.port, window=16 * KIB) as client:
        client.gives_window = False
        rng = random.Random(1)
        data = b"".join(framed(rng.randbytes(5000)) for _ in range(400))
        stream, sent = client.open(), 0
        while size := client.offer(stream, data[sent:]):
            sent += size
            client.sync()
        assert 128 * KIB < sent <= (16 + 128 + 64 + 5) * KIB
        assert len(client.replies[stream].data) == 16 * KIB
        assert client.call(b"another call").messages == [b"another call"]

        client.gives_window = True
        client.h2.acknowledge_received_data(16 * KIB, stream)
        client.send(stream, data[sent:], end=True)
        assert client.result(stream).data == data


def test_replies_wait_for_a_full_socket_and_tokens_go_first(served):
    with Client(served.port, window=1 << 30) as client:
        bulk, token = client.open(), client.open()
        client.send(bulk, framed(b"!make %d" % (48 * MIB)), end=True)
        client.flush()
        (connection,) = served.server._shared.connections
        until(lambda: not connection._writer.max_direct_bytes)
        assert connection._transport.get_write_buffer_size() < 2 * MIB
        client.send(token, framed(b"token"))
        client.flush()
        until(lambda: served.calls[1].events)
        client.wait(lambda: client.replies[token].data)
        assert len(client.replies[bulk].data) < 40 * MIB
        assert len(client.result(bulk).data) == 48 * MIB + 5


@pytest.mark.parametrize("hoard", [framed(bytes(900 * KIB))[:-1], framed(b"!make %d" % (900 * KIB))], ids=len)
def test_when_buffers_are_full_the_largest_holder_goes(hoard):
    with (
        Served(nghttp2.start, budget=Budget(2 * MIB), max_message_bytes=MIB) as served,
        Client(served.port, window=KIB) as client,
    ):
        client.gives_window = False
        largest, others = client.open(), [client.open(), client.open()]
        client.send(largest, hoard)
        for stream in others:
            client.send(stream, framed(b"!make 1 ".ljust(700 * KIB))[:-1])
        assert client.result(largest).reset == ErrorCodes.ENHANCE_YOUR_CALM
        for stream in others:
            client.send(stream, b" ", end=True)
            assert client.result(stream).messages == [b"\0"]
        client.sync()
        assert served.server._shared.buffers.free_bytes == 2 * MIB


def offer_all(client, unsent):
    """Sends what the windows allow of each stream's bytes, until the server lets no more in."""
    before = None
    while unsent != before:
        before = dict(unsent)
        client.sync()
        for stream, data in before.items():
            unsent[stream] = data[client.offer(stream, data) :]


def slow_readers(client, count):
    """Calls that have been answered once. Each then tries to send two large messages, and reads nothing."""
    client.gives_window = False
    streams = [client.open() for _ in range(count)]
    for stream in streams:
        client.send(stream, framed(b"hi"))
    offer_all(client, unsent := dict.fromkeys(streams, framed(bytes(400 * KIB)) * 2))
    return unsent


def test_slow_readers_are_pushed_back_within_the_budget_and_none_is_cut():
    budget = Budget(8 * MIB)
    with (
        Served(nghttp2.start, budget=budget, max_message_bytes=MIB) as served,
        Client(served.port, window=16 * KIB) as client,
    ):
        unsent = slow_readers(client, 20)
        assert 4 * MIB <= budget.total <= 8 * MIB
        assert client.call(b"a token").messages == [b"a token"]

        client.gives_window = True
        for stream in unsent:
            client.h2.acknowledge_received_data(16 * KIB, stream)
        while any(unsent.values()):
            assert not any(client.replies[stream].over for stream in unsent)
            offer_all(client, unsent)
        for stream in unsent:
            client.send(stream, b"", end=True)
            assert client.result(stream).messages == [b"hi", *[bytes(400 * KIB)] * 2]
        assert budget.total == 0


def test_a_call_that_reads_nothing_is_cut_once_another_has_waited_for_its_memory():
    limits = ServerLimits(patience_s=0.05)
    with (
        Served(nghttp2.start, limits, budget=Budget(100 * KIB)) as served,
        Client(served.port, window=16 * KIB) as stalled,
        Client(served.port) as client,
    ):
        (hoarder,) = slow_readers(stalled, 1)
        assert client.call(b"hi", bytes(400 * KIB)).messages == [b"hi", bytes(400 * KIB)]
        assert stalled.result(hoarder).reset == ErrorCodes.ENHANCE_YOUR_CALM


def test_a_large_message_does_not_wait_for_ever_behind_many_small_unread_replies():
    with (
        Served(nghttp2.start, ServerLimits(patience_s=0.05), budget=Budget(100 * KIB)) as served,
        Client(served.port, window=KIB) as stalled,
        Client(served.port) as client,
    ):
        stalled.gives_window = False
        for _ in range(3):
            stalled.send(stalled.open(), framed(bytes(20 * KIB)))
        stalled.sync()
        assert client.call(b"hi", bytes(400 * KIB)).messages == [b"hi", bytes(400 * KIB)]


def test_a_call_whose_large_message_has_come_and_had_a_small_reply_is_not_cut_for_it():
    """In the buffered and streamed modes, the reply to a large chunk says only that it is unchanged."""
    with Served(nghttp2.start, budget=Budget(100 * KIB)) as served, Client(served.port) as client:
        message = framed(b"!make 2".ljust(400 * KIB))
        first, *_ = streams = [client.open() for _ in range(3)]
        for stream in streams:
            client.send(stream, framed(b"hi") + message[: 60 * KIB])
        client.send(first, message[60 * KIB :])
        client.sync()
        served.loop.call_soon_threadsafe(served.server._shared.buffers._lose_patience)
        client.sync()
        client.send(first, framed(b"a token"), end=True)
        assert client.result(first).messages == [b"hi", bytes(2), b"a token"]


def test_thousands_of_resets_leave_the_connection_alone(client, served):
    survivor = client.open()
    for _ in range(1500):
        stream = client.open()
        client.send(stream, framed(b"half a message")[:9])
        client.h2.reset_stream(stream, ErrorCodes.CANCEL)
    client.send(survivor, framed(b"alive"), end=True)
    assert client.result(survivor).messages == [b"alive"]
    assert not client.goaways
    assert all(call.events == ["close"] for call in served.calls[1:])


def test_a_lost_connection_closes_its_calls(served):
    with Client(served.port) as client:
        client.send(client.open(), framed(b"x") + b"\0\0\0\0\x09part")
        client.sync()
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    until(lambda: served.calls[0].closed)
    assert served.server._shared.buffers.free_bytes == Budget().limit


def frame(kind, stream, payload=b"", flags=0):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def test_data_before_the_settings_is_an_error(served):
    with socket.create_connection(("127.0.0.1", served.port), timeout=60) as faulty:
        faulty.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(8, 0, b"\0\0\0\1"))
        assert faulty.makefile("rb").read().endswith(frame(7, 0, struct.pack(">II", 0, 1)))


def test_a_protocol_error_gets_goaway_and_spares_other_connections(served, client):
    faults = {
        frame(0, 0, b"data on no stream"): ErrorCodes.PROTOCOL_ERROR,
        frame(0, 9, b"data on a stream that never began"): ErrorCodes.PROTOCOL_ERROR,
        frame(0, 1, b"\xffmore padding than frame", flags=8): ErrorCodes.PROTOCOL_ERROR,
        frame(0, 1, flags=8): ErrorCodes.PROTOCOL_ERROR,
        frame(0, 1, bytes(16385)): ErrorCodes.FRAME_SIZE_ERROR,
        frame(1, 3, b"\x83") + frame(0, 1, framed(b"amid headers")): ErrorCodes.PROTOCOL_ERROR,
        frame(1, 3, b"\x83") + frame(8, 0, b"\0\0\0\1"): ErrorCodes.PROTOCOL_ERROR,
        frame(1, 3, b"\xff\x7f", flags=4): ErrorCodes.COMPRESSION_ERROR,
        frame(1, 3, b"\x83" * 16000) + frame(9, 3, b"\x83" * 16000): ErrorCodes.ENHANCE_YOUR_CALM,
        frame(8, 0, b"\0\0\0\0"): ErrorCodes.PROTOCOL_ERROR,
        frame(8, 0, b"\0\0\1"): ErrorCodes.FRAME_SIZE_ERROR,
        frame(8, 0, b"\x7f\xff\xff\xff"): ErrorCodes.FLOW_CONTROL_ERROR,
        frame(8, 9, b"\0\0\0\1"): ErrorCodes.PROTOCOL_ERROR,
        frame(4, 0, struct.pack(">HI", 4, 1 << 31)): ErrorCodes.FLOW_CONTROL_ERROR,
    }
    for fault, code in faults.items():
        with Client(served.port) as faulty:
            faulty.open()
            faulty.sync()
            faulty.write(fault + frame(0, 1, framed(b"unheard")))
            faulty.wait(lambda faulty=faulty: faulty.closed)
            assert [sent for _, sent in faulty.goaways] == [code], fault[:40]
    assert [call.events for call in served.calls] == [["close"]] * len(faults)
    assert client.call(b"x").messages == [b"x"]


def test_a_stream_that_breaks_flow_control_is_reset_alone():
    limits = ServerLimits(stream_window=64 * KIB, reply_bytes=KIB)
    with Served(nghttp2.start, limits) as served, Client(served.port, window=KIB) as client:
        client.gives_window = False
        greedy, overflowing = client.open(), client.open()
        client.flush()
        client.write(frame(0, greedy, framed(bytes(16000))) * 8 + frame(8, overflowing, b"\x7f\xff\xff\xff"))
        assert client.result(greedy).reset == ErrorCodes.FLOW_CONTROL_ERROR
        assert client.result(overflowing).reset == ErrorCodes.FLOW_CONTROL_ERROR
        assert client.call(b"x").messages == [b"x"]


def test_replies_follow_a_window_that_settings_shrink_and_widen(served):
    with Client(served.port, window=1000) as client:
        client.gives_window = False
        stream = client.open()
        client.send(stream, framed(b"!make 9995"), end=True)
        client.sync()
        for window, update, total in ((1000, 0, 1000), (400, 500, 1000), (400, 150, 1050), (9350, 0, 10000)):
            client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
            client.sync()
            if update:
                client.h2.increment_flow_control_window(update, stream)
                client.sync()
            assert len(client.replies[stream].data) == total
        assert client.result(stream).status == Status.OK


def test_streams_share_a_small_connection_window(served):
    with Client(served.port, connection_window=65535) as client:
        streams = [client.open() for _ in range(5)]
        for stream in streams:
            client.send(stream, framed(b"!make 300000") + framed(b"small"), end=True)
        assert all(client.result(stream).messages == [bytes(300000), b"small"] for stream in streams)


def test_repeated_headers_mean_what_the_table_says_now(served):
    def literal(first, text):
        return bytes([first, len(text)]) + text

    # 0x44 adds a path to HPACK's table, 0x04 does not, and 0xbe is the table's newest entry.
    grpc = b"\x83\x0f\x10\x10application/grpc"
    adds_type = b"\x83" + literal(0x5F, b"application/grpc")
    blocks = [
        (adds_type + literal(0x04, b"/test/Echo"), Status.OK),
        *[(b"\x83\xbe" + literal(0x04, b"/test/Echo"), Status.OK)] * 2,
        *[(b"\x83\xbe" + literal(0x04, b"/test/Nope"), Status.UNIMPLEMENTED)] * 2,
        (grpc + literal(0x44, b"/test/Echo"), Status.OK),
        *[(b"\x83\xbf\xbe", Status.OK)] * 2,
        *[(b"\x83\x5f\x10application/grpc" + literal(0x44, b"/test/Nope"), Status.UNIMPLEMENTED)] * 2,
        (b"\x83\xbf\xbe", Status.UNIMPLEMENTED),
        (b"\x83\xbf\xc2", Status.OK),
    ]
    with Client(served.port) as client:
        for block, status in blocks:
            client.flush()
            stream = client.open(end=True)
            client.h2.clear_outbound_data_buffer()
            client.write(frame(1, stream, block, flags=5))
            assert client.result(stream).status == status, block


def test_unknown_frames_and_a_content_length_are_harmless(client):
    client.write(frame(0x42, 0, b"an extension"))
    assert client.call(b"x", headers={"content-length": "6"}).messages == [b"x"]


def test_http1_is_turned_away_with_a_hint(served, caplog):
    with caplog.at_level(logging.WARNING), socket.create_connection(("127.0.0.1", served.port), 60) as other:
        other.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        record = until(lambda: caplog.records)[0]
    assert "must speak HTTP/2" in record.reason


def test_draining_serves_calls_that_cross_the_goaway(served, client):
    before = client.open()
    client.sync()
    crossing = client.open()
    held = client.h2.data_to_send()
    (connection,) = served.server._shared.connections
    connection._after = lambda *_: None  # the client's pong, not a timer, must bring the second GOAWAY
    stopping = served.stop(60)
    client.wait(lambda: client.goaways)
    client.write(held)
    client.wait(lambda: len(client.goaways) == 2)
    assert client.goaways == [(2**31 - 1, 0), (crossing, 0)]
    for stream in (before, crossing):
        assert not stopping.done()
        client.send(stream, framed(b"x"), end=True)
        assert client.result(stream).status == Status.OK
    client.wait(lambda: client.closed)
    client.socket.close()
    stopping.result(30)


def native_bytes():
    class Mallinfo(ctypes.Structure):
        _fields_ = [("figures", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    gc.collect()
    return mallinfo().figures[7]


def test_sessions_and_streams_are_freed(served):
    def churn(connections):
        for _ in range(connections):
            with Client(served.port) as client:
                client.call(b"x")
                client.call(b"!finish now")
                client.h2.reset_stream(client.open())
                client.send(client.open(), framed(b"left open"))
                client.sync()
        until(lambda: not served.server._shared.connections)
        served.calls.clear()

    churn(10)
    before = native_bytes()
    churn(100)
    # A session alone takes over 20 KiB.
    assert native_bytes() - before < 100 * 2 * KIB
    assert not held_by(served, Connection)


def test_repeated_headers_and_a_table_that_changes_size_are_read_and_written_right(client):
    for table_bytes in (4096, 0, 100, 0):
        client.h2.update_settings({1: table_bytes})
        client.sync()
        for method, status in (("POST", "200"), ("PUT", "405"), ("POST", "200")):
            for _ in range(3):
                reply = client.call(b"again", headers={":method": method})
                assert reply.headers[":status"] == status
        assert (reply.headers["content-type"], reply.messages) == ("application/grpc", [b"again"])
        assert (reply.headers["grpc-accept-encoding"], reply.status) == ("identity", Status.OK)
