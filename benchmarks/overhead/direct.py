"""An ext_proc client that stands in for Envoy, which would run out of CPU long before the picker did.

It writes HTTP/2 frames by hand, because it has to cost far less than the server for each message.
"""

import socket
import ssl
import struct
import time
from collections import deque
from collections.abc import Iterator
from itertools import count

import hpack

from benchmarks.overhead import backend
from benchmarks.overhead.prompts import Prompts
from epp._proto import ext_proc_pb2 as pb
from epp.core.errors import SetupError
from epp.extproc.exchange import PROCESS
from epp.tools.testbed.process import LOOPBACK

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW = 0, 1, 3, 4, 6, 7, 8
_HEADER = struct.Struct(">IBI")
_REQUEST_BYTES = 4096


def _frame(kind: int, stream: int, payload: bytes, flags: int = 0) -> bytes:
    return _HEADER.pack(len(payload) << 8 | kind, flags, stream) + payload


def _message(**fields: object) -> bytes:
    data = pb.ProcessingRequest(**fields).SerializeToString()  # type: ignore[arg-type]
    return struct.pack(">BI", 0, len(data)) + data


def _headers(phase: str, fields: dict[str, str]) -> bytes:
    headers = [{"key": name, "raw_value": value.encode()} for name, value in fields.items()]
    return _message(**{phase: {"headers": {"headers": headers}}})


_CALL = {":method": "POST", ":scheme": "http", ":path": PROCESS, ":authority": "picker"}
_CALL |= {"te": "trailers", "content-type": "application/grpc"}
_ASKING = _headers(
    "request_headers",
    {":authority": "gateway", ":path": "/v1/chat/completions", ":method": "POST", ":scheme": "http"}
    | {"accept": "application/json", "user-agent": "OpenAI/Python", "authorization": "Bearer none"}
    | {"content-type": "application/json", "content-length": str(_REQUEST_BYTES), "x-forwarded-proto": "http"}
    | {"x-request-id": "00000000-0000-4000-8000-000000000000"},
)
_STREAMING = _headers("response_headers", {":status": "200", "content-type": "text/event-stream"})
_WHOLE = _headers("response_headers", {":status": "200", "content-type": "application/json"})
_WHOLE += _message(response_body={"body": backend.ending(_REQUEST_BYTES, 0), "end_of_stream": True})
_CHUNK = _message(response_body={"body": backend.token(0)})
# Replies are known by their ends, since the Go pickers re-encode a body: the flag that ends one, or an event's.
_BODY_END, _CHUNK_END = b"}\x10\x01", b"}]}\n\n"


class Direct:
    """One connection. A stream has one step in flight, so only the connection's window can run out."""

    def __init__(self, port: int, prompts: Prompts, tls: bool) -> None:
        self._socket = socket.create_connection((LOOPBACK, port), timeout=60)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            context.set_alpn_protocols(["h2"])
            self._socket = context.wrap_socket(self._socket)
        self._prompts = prompts
        self._ids = count(1, 2)
        encoder = hpack.Encoder()
        self._first_block, self._block = encoder.encode(_CALL), encoder.encode(_CALL)
        self._window = 65535
        self._pending: deque[tuple[int, bytes]] = deque()
        self._urgent = [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
            _frame(_SETTINGS, 0, struct.pack(">HI", 4, 1 << 30)),
            _frame(_WINDOW, 0, struct.pack(">I", 1 << 30)),
        ]

    def close(self) -> None:
        self._socket.close()

    def open_streams(self, total: int, *, answered: bool = True) -> list[int]:
        """Takes so many requests as far as their first token, or only until they are routed, and leaves them open."""
        opened: list[int] = []
        begun = min(total, 64)
        for _ in range(begun):
            self._ask(1000)
        for stream, data in self._replies():
            if answered and data.endswith(_BODY_END):
                self._send(stream, _STREAMING + _CHUNK)
            elif data.endswith(_CHUNK_END if answered else _BODY_END):
                opened.append(stream)
                if len(opened) == total:
                    break
                if begun < total:
                    begun += 1
                    self._ask(1000)
        return opened

    def chunk_rate(self, streams: int, seconds: float) -> float:
        """Chunks a second, when each stream sends its next as soon as the last is back."""
        for stream in self.open_streams(streams):
            self._send(stream, _CHUNK)
        done, start = 0, time.monotonic()
        for stream, data in self._replies():
            if data.endswith(_CHUNK_END):
                self._send(stream, _CHUNK)
                done += 1
                if not done % 256 and time.monotonic() - start > seconds:
                    break
        return done / (time.monotonic() - start)

    def request_rate(self, streams: int, seconds: float) -> float:
        """Whole exchanges a second, with so many in flight."""
        for _ in range(streams):
            self._ask(0)
        done, start, answered = 0, time.monotonic(), set()
        for stream, data in self._replies():
            if not data.endswith(_BODY_END):
                continue
            if stream not in answered:
                answered.add(stream)
                self._send(stream, _WHOLE, end=True)
            else:
                answered.remove(stream)
                self._ask(0)
                done += 1
                if time.monotonic() - start > seconds:
                    break
        return done / (time.monotonic() - start)

    def _ask(self, tokens: int) -> None:
        stream = next(self._ids)
        self._pending.append(
            (0, _frame(_HEADERS, stream, self._first_block if stream == 1 else self._block, 4))
        )
        body = {"body": self._prompts.body(_REQUEST_BYTES, tokens), "end_of_stream": True}
        self._send(stream, _ASKING + _message(request_body=body))

    def _send(self, stream: int, data: bytes, end: bool = False) -> None:
        self._pending.append((len(data), _frame(_DATA, stream, data, end)))

    def _replies(self) -> Iterator[tuple[int, bytes]]:
        """DATA frames, without end. Reads are kept small, so that the server is never left without work."""
        data, unpack, pending, received = b"", _HEADER.unpack_from, self._pending, 0
        while True:
            out, self._urgent = self._urgent, []
            while pending and pending[0][0] <= self._window:
                size, frame = pending.popleft()
                self._window -= size
                out.append(frame)
            if received > 1 << 24:
                out.append(_frame(_WINDOW, 0, struct.pack(">I", received)))
                received = 0
            if out:
                self._socket.sendall(b"".join(out))
            if not (more := self._socket.recv(32768)):
                raise SetupError("the server closed the connection")
            data, at = data + more, 0
            while at + 9 <= len(data):
                word, flags, stream = unpack(data, at)
                if (end := at + 9 + (word >> 8)) > len(data):
                    break
                payload, at = data[at + 9 : end], end
                if word & 255 == _DATA:
                    received += len(payload)
                    yield stream, payload
                else:
                    self._control(word & 255, flags, stream, payload)
            data = data[at:]

    def _control(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _WINDOW and not stream:
            self._window += int.from_bytes(payload)
        elif kind in (_SETTINGS, _PING) and not flags:
            self._urgent.append(_frame(kind, 0, payload if kind == _PING else b"", 1))
        elif kind == _GOAWAY or (kind == _RESET and any(payload)):
            raise SetupError(f"the server gave up on stream {stream}: frame type {kind}, {payload!r}")
