"""Calls that an overloaded service refuses at their first message, which libnghttp2 never sees."""

import pytest
from h2.errors import ErrorCodes

from epp.extproc.transport import nghttp2
from epp.extproc.transport.interface import Status
from epp.extproc.transport.nghttp2 import ServerLimits, frames
from epp.tools.testbed.wait import until
from tests.extproc.test_nghttp2 import library  # noqa: F401
from tests.support.grpc_wire import Client, Served, framed

BUSY = b"busy" * 50


@pytest.fixture
def served():
    refusals = {"/test/Echo": lambda message: BUSY if message.startswith(b"low") else None}
    limits = ServerLimits(connection_window=128 << 10)
    with Served(nghttp2.start, limits, overloaded=lambda: True, refusals=refusals) as served:
        yield served


def warmed(client):
    """From the third call on, a client's headers are the same bytes as the last."""
    for _ in range(2):
        assert client.call(b"high").messages == [b"high"]
    return client


@pytest.fixture
def client(served):
    with Client(served.port) as client:
        yield warmed(client)


def test_a_refused_call_gets_its_reply_and_reaches_no_service(served, client):
    streams = [client.open()]
    client.send(streams[0], framed(b"high"))
    for message in (b"low", b"low", b"high too", b"low"):
        streams.append(client.open())
        client.send(streams[-1], framed(message))
        client.send(streams[-1], framed(b"body"), end=True)
    client.send(streams[0], framed(b"token"), end=True)
    results = [client.result(stream) for stream in streams]
    assert [each.messages for each in results] == [
        [b"high", b"token"],
        [BUSY],
        [BUSY],
        [b"high too", b"body"],
        [BUSY],
    ]
    assert {(each.status, each.headers["content-type"]) for each in results} == {
        (Status.OK, "application/grpc")
    }
    assert (len(served.calls), client.goaways) == (4, [])


@pytest.mark.parametrize(
    "follow",
    [
        lambda h2, stream: h2.reset_stream(stream, ErrorCodes.CANCEL),
        lambda h2, stream: h2.increment_flow_control_window(1000, stream),
        lambda h2, stream: h2.send_data(stream, b"more", end_stream=True, pad_length=10),
        lambda h2, stream: h2.send_headers(stream, [("new-trailer", "1")], end_stream=True),
        lambda h2, stream: h2.prioritize(stream, weight=5),
    ],
    ids=["reset", "window", "padded data", "trailers", "priority"],
)
def test_frames_that_cross_a_refusal_harm_no_other_call(served, client, follow):
    other = client.open()
    client.send(other, framed(b"high"))
    refused = client.open()
    client.send(refused, framed(b"low"))
    follow(client.h2, refused)
    client.sync()
    client.send(other, framed(b"token"), end=True)
    assert client.result(other).messages == [b"high", b"token"]
    assert client.call(b"high").messages == [b"high"]
    assert (len(served.calls), client.goaways) == (4, [])
    until(lambda: served.server._shared.streams == 0)


def test_a_fault_in_deciding_harms_no_call(caplog):
    refusals = {"/test/Echo": lambda message: 1 / 0}
    with (
        Served(nghttp2.start, ServerLimits(), overloaded=lambda: True, refusals=refusals) as served,
        Client(served.port) as client,
    ):
        assert warmed(client).call(b"low").messages == [b"low"]
    assert "ZeroDivisionError" in caplog.text


def test_refusals_keep_both_of_the_connections_windows(served):
    """The client's library fails if we overrun its window, and the client stalls if we do not refill ours."""
    with Client(served.port, connection_window=frames.DEFAULT_WINDOW) as client:
        warmed(client)
        for _ in range(700):
            stream = client.open()
            client.send(stream, framed(b"low" * 200))
            client.wait(lambda stream=stream: client.replies[stream].messages)
        refused = [reply for reply in client.replies.values() if reply.messages == [BUSY]]
        assert len(refused) > 600
        # A reply of several windows shows that ours is still right.
        assert client.call(b"!make 300000").messages == [bytes(300_000)]


def test_a_reply_is_never_sent_past_a_streams_window(served):
    with Client(served.port, window=10) as client:
        stream = warmed(client).open()
        client.send(stream, framed(b"low" * 10))
        client.send(stream, b"", end=True)
        assert client.result(stream).messages == [b"low" * 10]


def test_wherever_the_bytes_are_cut_a_call_is_either_refused_or_served_whole(served, client):
    found = []
    for cut in range(1, 40):
        stream = client.open()
        client.send(stream, framed(b"low priority"))
        client.h2.end_stream(stream)
        data = client.h2.data_to_send()
        client.write(data[:cut])
        (connection,) = served.server._shared.connections
        until(lambda c=connection, s=stream: c._partial_frame or s in c.streams)
        client.write(data[cut:])
        found.append(client.result(stream).messages)
    assert {message for (message,) in found} == {BUSY, b"low priority"}


@pytest.mark.parametrize(
    ("data", "messages", "status"),
    [
        (framed(b"low") + framed(b"second"), [b"low", b"second"], Status.OK),
        (framed(b"low", flags=1), [], Status.UNIMPLEMENTED),
    ],
)
def test_a_first_frame_that_is_not_one_plain_message_goes_to_the_service(client, data, messages, status):
    client.send(stream := client.open(), data, end=True)
    assert (client.result(stream).messages, client.result(stream).status) == (messages, status)


def test_new_headers_reach_the_library_whose_table_they_change(client):
    assert client.call(b"low", headers={"x-new": "1"}).messages == [b"low"]
    assert client.call(b"high", headers={"x-new": "1"}).messages == [b"high"]
    assert client.call(b"low", headers={"x-new": "1"}).messages == [BUSY]
