"""A transport on a uvloop of its own, small services for it, and a client that controls every frame."""

import asyncio
import socket
import struct
import threading
from collections import defaultdict
from dataclasses import dataclass, field

import h2.config
import h2.connection
import h2.events
import h2.settings
import uvloop

from epp.extproc.transport.interface import Listen, Status


def framed(message, flags=0):
    return struct.pack(">BI", flags, len(message)) + message


class Echo:
    """Echoes each message, but for a few commands."""

    def __init__(self, sink, calls):
        self.sink = sink
        self.events = []
        self.fail_in = None
        calls.append(self)

    @property
    def closed(self):
        return "close" in self.events

    def receive(self, message):
        self.events.append("receive")
        command, _, argument = message[:2000].partition(b" ")
        if command == b"!raise":
            raise RuntimeError("a service's bug")
        if command == b"!cancelled":
            raise asyncio.CancelledError
        if command == b"!text":
            self.sink.send("not bytes")
        elif command == b"!fail-in":
            self.fail_in = argument.decode()
        elif command == b"!finish":
            self.sink.finish(Status.NOT_FOUND, argument.decode())
            self.sink.send(b"too late")
        elif command == b"!later":
            asyncio.get_running_loop().call_later(0.001, self.sink.send, argument)
        elif command == b"!make":
            self.sink.send(bytes(int(argument)))
        else:
            self.sink.send(message)

    def half_close(self):
        self._note("half_close")
        self.sink.finish()

    def close(self):
        self._note("close")

    def _note(self, event):
        self.events.append(event)
        if self.fail_in == event:
            raise RuntimeError("a service's bug")


class Served:
    """Runs `start(listen, *args)` in a thread. `/test/Echo` is served unless `methods` is given."""

    def __init__(self, start, *args, host="127.0.0.1", port=0, methods=None, **listen):
        self.calls = []
        methods = methods or {
            "/test/Echo": lambda sink: Echo(sink, self.calls),
            "/test/Broken": lambda _: 1 / 0,
        }
        self._starting = lambda: start(Listen(host, port, methods, **listen), *args)

    def __enter__(self):
        self.loop = uvloop.new_event_loop()
        self.errors = []
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self.server = self.submit(self._starting()).result(60)
        except BaseException:
            self._end_loop()
            raise
        self.port = self.server.port
        self.address = f"127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self.stop(0).result(60)
        self._end_loop()
        assert not self.errors
        for call in self.calls:
            assert call.events.count("close") == 1
            assert call.events[-1] == "close"

    def submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def stop(self, grace):
        return self.submit(self.server.stop(grace))

    def _end_loop(self):
        self.submit(asyncio.sleep(0.01)).result(60)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


@dataclass
class Reply:
    headers: dict = field(default_factory=dict)
    """Trailers too."""
    data: bytearray = field(default_factory=bytearray)
    ended: bool = False
    reset: int | None = None

    @property
    def over(self):
        return self.ended or self.reset is not None

    @property
    def status(self):
        return Status(int(self.headers["grpc-status"]))

    @property
    def messages(self):
        found, at = [], 0
        while at + 5 <= len(self.data):
            end = at + 5 + int.from_bytes(self.data[at + 1 : at + 5])
            if end > len(self.data):
                break
            found.append(bytes(self.data[at + 5 : end]))
            at = end
        return found


class _Connection(h2.connection.H2Connection):
    @property
    def open_outbound_streams(self):
        """The library counts them anew for each stream, which is too slow for thousands."""
        return 0

    def _receive_goaway_frame(self, frame):
        """The library takes any GOAWAY for the end, though open streams go on."""
        event = h2.events.ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]


class Client:
    """Blocking. Frames are written by `flush`, and by whatever waits."""

    def __init__(self, port, *, window=1 << 24, connection_window=1 << 30, tls=None):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket)
        self.h2 = _Connection(h2.config.H2Configuration(header_encoding="utf-8"))
        self.h2.initiate_connection()
        self.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: window})
        if connection_window > 65535:
            self.h2.increment_flow_control_window(connection_window - 65535)
        self.replies = defaultdict(Reply)
        self.goaways = []
        self.pings = 0
        self.pongs = 0
        self.closed = False
        self.gives_window = True
        self.write = self.socket.sendall
        self.sync()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def open(self, path="/test/Echo", headers=None, end=False):
        stream = self.h2.get_next_available_stream_id()
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        fields |= {"te": "trailers", "content-type": "application/grpc", **(headers or {})}
        self.h2.send_headers(stream, list(fields.items()), end_stream=end)
        return stream

    def offer(self, stream, data):
        """Sends as much as the windows allow, and says how much that was."""
        size = min(len(data), self.h2.local_flow_control_window(stream))
        for start in range(0, size, step := self.h2.max_outbound_frame_size):
            self.h2.send_data(stream, bytes(data[start : min(size, start + step)]))
        return size

    def send(self, stream, data, end=False):
        """Sends it all, unless the server ends the stream first."""
        data, reply = memoryview(data), self.replies[stream]
        while data and not reply.over:
            if data := data[self.offer(stream, data) :]:
                self.wait(lambda: reply.over or self.h2.local_flow_control_window(stream))
        if end and not reply.over:
            self.h2.end_stream(stream)

    def call(self, *messages, **options):
        """A whole call."""
        stream = self.open(**options)
        self.send(stream, b"".join(map(framed, messages)), end=True)
        return self.result(stream)

    def result(self, stream):
        self.wait(lambda: self.replies[stream].over)
        return self.replies[stream]

    def sync(self):
        """Returns when the server has dealt with all that was sent. A pong may overtake replies, so twice."""
        for _ in range(2):
            self.h2.ping(b"12345678")
            self.wait(lambda before=self.pongs: self.pongs > before)

    def flush(self):
        if data := self.h2.data_to_send():
            self.write(data)

    def wait(self, predicate):
        while not predicate():
            assert not self.closed, f"the server closed the connection, after {self.goaways}"
            try:
                self.flush()
                data = self.socket.recv(1 << 20)
            except ConnectionError:
                data = b""
            self.closed = not data
            for event in self.h2.receive_data(data):
                self._note(event)

    def _note(self, event):
        match event:
            case h2.events.ResponseReceived() | h2.events.TrailersReceived():
                self.replies[event.stream_id].headers.update(event.headers)
            case h2.events.DataReceived():
                self.replies[event.stream_id].data += event.data
                if self.gives_window:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case h2.events.StreamEnded():
                self.replies[event.stream_id].ended = True
            case h2.events.StreamReset():
                self.replies[event.stream_id].reset = event.error_code
            case h2.events.PingReceived():
                self.pings += 1
            case h2.events.PingAckReceived():
                self.pongs += 1
            case h2.events.ConnectionTerminated():
                self.goaways.append((event.last_stream_id, event.error_code))
