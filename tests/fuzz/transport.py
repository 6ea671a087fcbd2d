"""The nghttp2 transport, with a list in place of its socket."""

import asyncio
import os
from collections import defaultdict
from itertools import cycle
from types import SimpleNamespace

import hpack
from hyperframe import frame as h2

from epp.extproc.transport import nghttp2
from epp.extproc.transport.interface import Listen
from epp.extproc.transport.nghttp2.connection import Connection
from epp.extproc.transport.nghttp2.limits import ServerLimits
from epp.extproc.transport.nghttp2.shared import ServerState
from epp.tools.testbed.fetch import tool
from tests.fuzz.target import cut, no_errors_logged, target
from tests.support.grpc_wire import framed

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
FIELDS = {":method": "POST", ":scheme": "http", ":path": "/echo", "content-type": "application/grpc"}
BLOCK = hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*field) for field in FIELDS.items()])
STREAMS = (1, 3, 5)
MAX_MESSAGE = 1000


class Echo:
    def __init__(self, sink):
        self.sink, self.events = sink, []

    def receive(self, message):
        self.events.append(message)
        self.sink.send(message)

    def half_close(self):
        self.events.append("half_close")
        self.sink.finish()

    def close(self):
        self.events.append("close")


class Socket(asyncio.Transport):
    def __init__(self):
        super().__init__({"socket": SimpleNamespace(setsockopt=lambda *option: None)})
        self.written, self.closing = bytearray(), False

    def write(self, data):
        self.written += data

    def abort(self):
        self.closing = True

    close = abort

    def is_closing(self):
        return self.closing

    def can_write_eof(self):
        return False


async def serve(reads):
    """What each call was told, and the frames that came back."""
    if not nghttp2.available():
        os.environ["EPP_NGHTTP2_LIBRARY"] = str(tool("libnghttp2"))
    calls, socket = [], Socket()

    def begin(sink):
        calls.append(Echo(sink))
        return calls[-1]

    shared = ServerState(Listen("", 0, {"/echo": begin}, None, MAX_MESSAGE), ServerLimits())
    room, connection = shared.buffers.free_bytes, Connection(shared)
    connection.connection_made(socket)
    for data in reads:
        connection.get_buffer(-1)[: len(data)] = data
        connection.buffer_updated(len(data))
    await asyncio.sleep(0)
    connection.connection_lost(None)
    assert (shared.buffers.free_bytes, shared.streams) == (room, 0)
    assert all(call.events.index("close") == len(call.events) - 1 for call in calls)
    return [call.events for call in calls], list(parse(bytes(socket.written)))


def run(reads):
    with no_errors_logged():
        return asyncio.run(serve(reads))


def parse(data):
    while data:
        frame, size = h2.Frame.parse_frame_header(memoryview(data[:9]))
        frame.parse_body(memoryview(data[9 : 9 + size]))
        data = data[9 + size :]
        yield frame


def opening(window=65535):
    settings = h2.SettingsFrame(settings={h2.SettingsFrame.INITIAL_WINDOW_SIZE: window})
    calls = [h2.HeadersFrame(stream, BLOCK, flags=["END_HEADERS"]) for stream in STREAMS]
    return PREFACE + b"".join(frame.serialize() for frame in (settings, *calls))


def messages_of(data):
    """The reference: the messages before the first fault, and the status that the call must end with."""
    found = []
    while len(data) >= 5:
        size = int.from_bytes(data[1:5])
        if data[0] or size > MAX_MESSAGE:
            return found, {0: "8", 1: "12"}.get(data[0], "13")
        if len(data) < 5 + size:
            break
        found.append(data[5 : 5 + size])
        data = data[5 + size :]
    return found, "13" if data else "0"


@target(
    [b"\x03" + framed(b"one") + framed(b"") + framed(b"x" * 300), b"\xff" + framed(b"a", 1), b"\0\0\0"],
    [framed(b""), framed(b"abc"), b"\0\0\0\x03\xe8", b"\0\0\0\x03\xe9"],
)
def framing(data):
    """Three calls get the same bytes in different DATA frames, and answer through a narrow window."""
    window, payload = int.from_bytes(data[:1]), data[1:]
    sent = [opening(window)]
    pads = cycle([None, 0, None, window])
    for stream, pieces in zip(STREAMS, ([payload], cut(payload), [b"", *cut(payload)]), strict=True):
        for piece in pieces:
            pad = next(pads) if stream == 5 else None
            flags = [] if pad is None else ["PADDED"]
            sent.append(h2.DataFrame(stream, piece, flags=flags, pad_length=pad or 0).serialize())
        sent.append(h2.DataFrame(stream, flags=["END_STREAM"]).serialize())
    expected, status = messages_of(payload)
    echo = b"".join(map(framed, expected))

    for more in (0, len(echo)):
        widen = [h2.WindowUpdateFrame(stream, more).serialize() for stream in STREAMS if more]
        calls, frames_ = run(cut(b"".join(sent + widen)))
        assert [[event for event in call if isinstance(event, bytes)] for call in calls] == [expected] * 3
        replies, statuses, decoder = defaultdict(bytes), {}, hpack.Decoder()
        for frame in frames_:
            if isinstance(frame, h2.DataFrame):
                assert frame.stream_id not in statuses
                replies[frame.stream_id] += frame.data
            elif isinstance(frame, h2.HeadersFrame):
                fields = dict(decoder.decode(frame.data))
                if "END_STREAM" in frame.flags:
                    statuses[frame.stream_id] = fields["grpc-status"]
        assert [replies[stream] for stream in STREAMS] == [echo[: window + more]] * 3
        assert statuses == (dict.fromkeys(STREAMS, status) if len(echo) <= window + more else {})


FRAMES = [
    frame.serialize()
    for frame in (
        h2.DataFrame(1, framed(b"hello")),
        h2.DataFrame(3, framed(b"hello")[:7], flags=["PADDED"], pad_length=3),
        h2.SettingsFrame(settings={h2.SettingsFrame.INITIAL_WINDOW_SIZE: 2}),
        h2.DataFrame(5, framed(b"bye"), flags=["END_STREAM"]),
        h2.WindowUpdateFrame(5, 100),
        h2.WindowUpdateFrame(0, 100),
        h2.RstStreamFrame(3, 8),
        h2.HeadersFrame(7, BLOCK[:4]),
        h2.ContinuationFrame(7, BLOCK[4:], flags=["END_HEADERS"]),
        h2.HeadersFrame(9, BLOCK, flags=["END_HEADERS", "END_STREAM"]),
        h2.HeadersFrame(1, b"", flags=["END_HEADERS", "END_STREAM"]),
        h2.PingFrame(0, b"12345678"),
        h2.GoAwayFrame(0, 0, 0),
    )
]


@target([b"".join(FRAMES), *FRAMES], FRAMES)
def frames(data):
    """Any bytes: all calls are closed once, all memory is given back, and our own frames stay in order."""
    whole, _ = run([opening() + data])
    pieces, frames_ = run([opening(), *cut(data)])
    assert whole == pieces
    ended, begun = set(), set()
    for frame in frames_:
        if isinstance(frame, h2.DataFrame | h2.HeadersFrame):
            assert frame.stream_id not in ended
            assert frame.stream_id in begun or isinstance(frame, h2.HeadersFrame)
            begun.add(frame.stream_id)
        if "END_STREAM" in frame.flags or isinstance(frame, h2.RstStreamFrame):
            ended.add(frame.stream_id)
