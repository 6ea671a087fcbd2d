"""libnghttp2's side of one connection: HPACK, the states of streams, settings, pings, resets and GOAWAY.

The library is shown a connection that carries no data, because its callbacks for one DATA frame cost several
times all the rest that we do for a token. It gets each other frame as it came, and an empty DATA frame
wherever one ends a stream or breaks a rule. Its windows therefore never move, and we keep our own.
"""

import logging
from typing import Any

from epp.extproc.transport.nghttp2 import frames
from epp.extproc.transport.nghttp2.library import load
from epp.extproc.transport.nghttp2.limits import ServerLimits

log = logging.getLogger(__name__)

_ERR_CALLBACK_FAILURE = -902
_UNANSWERED = (frames.DATA, frames.HEADERS, frames.RST_STREAM)
"""Frames that need no reply if they are valid."""
_WANTED_LENGTHS = frozenset(map(len, (":path", ":method", "content-type", "grpc-timeout")))
"""A header whose name has another length is not one that we read, and is not copied."""


class SessionError(Exception):
    """The connection cannot go on."""


class Fields:
    """Header fields in the library's form."""

    __slots__ = ("_texts", "array", "count", "literal")

    def __init__(self, fields: dict[bytes, bytes], literal: bytes = b"") -> None:
        """`literal` is the same fields in HPACK, with no use of its dynamic table."""
        self.literal = literal
        ffi, _ = load()
        # The array does not own what it points at.
        self._texts = [(ffi.from_buffer(name), ffi.from_buffer(value)) for name, value in fields.items()]
        self.array = ffi.new("nv[]", [(name, value, len(name), len(value), 0) for name, value in self._texts])
        self.count = len(fields)


class Session:
    """Wraps one nghttp2 session. Each method appends the frames that it causes to `out`, in order.

    The callbacks only record what happened. No service runs inside the library, which is not re-entrant.
    """

    def __init__(self, limits: ServerLimits, out: list[bytes | memoryview]) -> None:
        self._ffi, self._lib = ffi, lib = load()
        self._out = out
        self._frame = ffi.new("char **")
        self._accepted = False
        self._ending = False
        self._failure = 0
        self.headers: dict[bytes, bytes] = {}
        self.header_bytes = 0
        """The size of the latest block of headers, as HTTP/2 counts it."""
        self._repeatable = b""
        """That block, if it would mean the same when it came again."""
        self._table_announced = False
        """The library has sent a block since the client's last SETTINGS, and with it any new size of its table."""
        self.closed: list[int] = []
        """Streams that have closed. The caller empties it."""
        self._callbacks = {
            name: ffi.callback(name, getattr(self, f"_{name}"), _ERR_CALLBACK_FAILURE, _report)
            for name in ("on_header", "on_frame_recv", "on_stream_close")
        }
        self._session = _create(ffi, lib, self._callbacks, limits)
        settings = [
            (frames.MAX_CONCURRENT_STREAMS, limits.streams),
            (frames.INITIAL_WINDOW_SIZE, limits.stream_window),
            (frames.MAX_HEADER_LIST_SIZE, limits.header_bytes),
            (frames.NO_RFC7540_PRIORITIES, 1),
        ]
        self._emit(lib.nghttp2_submit_settings(self._session, 0, settings, len(settings)))

    def free(self) -> None:
        """No other method may be called afterwards."""
        self._lib.nghttp2_session_del(self._session)
        del self._session, self._callbacks

    def receive(self, frame: bytes) -> bool:
        """Gives the library a frame. Returns whether it was accepted; headers are, with their last frame."""
        self._accepted = False
        result = self._lib.nghttp2_session_mem_recv(self._session, frame, len(frame))
        if result < 0 or not self._accepted or frame[3] not in _UNANSWERED:
            self._ending |= frame[3] == frames.GOAWAY
            if frame[3] == frames.SETTINGS:
                self._repeatable, self._table_announced = b"", False
            self._emit(result)
        return self._accepted

    def receive_headers(self, frame: bytes) -> bool:
        """Like `receive`, for the HEADERS frame that begins a block. The block's fields go to `headers`."""
        is_whole = frame[4] & ~frames.END_STREAM == frames.END_HEADERS
        block = frame[frames.HEADER.size :] if is_whole else b""
        if self._repeats(block):
            # A proxy begins call after call with the same bytes. `headers` has their fields already.
            return self.receive(bytes(3) + frame[3 : frames.HEADER.size])
        self.headers, self.header_bytes = {}, 0
        accepted = self.receive(frame)
        self._repeatable = block if accepted and _leaves_table_alone(block) else b""
        return accepted

    def can_skip(self, block: bytes) -> bool:
        """Whether a call that begins with this block can be answered without the library. `headers` has its fields."""
        return self._table_announced and self._repeats(block)

    def _repeats(self, block: bytes) -> bool:
        return bool(block) and block == self._repeatable

    def alive(self) -> bool:
        """False after a protocol error, or once a GOAWAY has passed and no stream is left."""
        if self._failure:
            raise SessionError(self._ffi.string(self._lib.nghttp2_strerror(self._failure)).decode())
        return not self._ending or bool(self._lib.nghttp2_session_want_read(self._session))

    def initial_window(self) -> int:
        """The window that the client gives each new stream."""
        return int(self._lib.nghttp2_session_get_remote_settings(self._session, frames.INITIAL_WINDOW_SIZE))

    def send_headers(self, stream_id: int, fields: Fields, flags: int = 0) -> None:
        if fields.literal and self._table_announced and not flags:
            # The library need not know of a block that changes neither its table nor the stream's state.
            head = frames.HEADER.pack(
                len(fields.literal) << 8 | frames.HEADERS, frames.END_HEADERS, stream_id
            )
            self._out.append(head + fields.literal)
            return
        submit = self._lib.nghttp2_submit_headers
        self._emit(submit(self._session, flags, stream_id, 0, fields.array, fields.count, 0))

    def reset(self, stream_id: int, code: int) -> None:
        self._emit(self._lib.nghttp2_submit_rst_stream(self._session, 0, stream_id, code))

    def announce_shutdown(self) -> None:
        """Sends a GOAWAY that refuses nothing yet, and a ping whose answer shows that the client saw it."""
        self._emit(self._lib.nghttp2_submit_shutdown_notice(self._session))
        self._emit(self._lib.nghttp2_submit_ping(self._session, 0, 0))

    def go_away(self) -> None:
        last = self._lib.nghttp2_session_get_last_proc_stream_id(self._session)
        self._emit(self._lib.nghttp2_submit_goaway(self._session, 0, last, frames.NO_ERROR, 0, 0))

    def terminate(self, code: int) -> None:
        self._emit(self._lib.nghttp2_session_terminate_session(self._session, code))

    def _emit(self, result: int) -> None:
        """Moves the library's pending frames to `out`.

        A failure is kept for `alive` to raise, so that it does not reach whichever service was sending.
        """
        if result >= 0 and not self._failure:
            while (result := self._lib.nghttp2_session_mem_send(self._session, self._frame)) > 0:
                self._out.append(frame := self._ffi.buffer(self._frame[0], result)[:])
                self._ending |= frame[3] == frames.GOAWAY
                self._table_announced |= frame[3] == frames.HEADERS
        if result < 0:
            self._failure = self._failure or result

    def _on_header(
        self, _: int, __: int, name: Any, size: int, value: Any, length: int, ___: int, ____: int
    ) -> int:
        self.header_bytes += size + length + 32
        if size in _WANTED_LENGTHS and len(self.headers) < 64:
            buffer = self._ffi.buffer
            self.headers[buffer(name, size)[:]] = buffer(value, length)[:1024]
        return 0

    def _on_frame_recv(self, _: int, __: int, ___: int) -> int:
        self._accepted = True
        return 0

    def _on_stream_close(self, _: int, stream_id: int, __: int, ___: int) -> int:
        self.closed.append(stream_id)
        return 0


def _leaves_table_alone(block: bytes) -> bool:
    """Whether a valid block has only HPACK's indexed fields, and short literals that are not to be indexed."""
    at = 0
    while at < len(block):
        if 0x80 <= block[at] < 0xFF:
            at += 1
        elif 0 < block[at] & 0xEF < 0x0F and (length := block[at + 1] & 0x7F) < 0x7F:
            at += 2 + length
        else:
            return False
    return True


def _report(kind: Any, error: Any, traceback: Any) -> None:
    log.error("the transport failed", exc_info=(kind, error, traceback))


def _create(ffi: Any, lib: Any, callbacks: dict[str, Any], limits: ServerLimits) -> int:
    table, option, session = (ffi.new("address *") for _ in range(3))
    try:
        if lib.nghttp2_session_callbacks_new(table) or lib.nghttp2_option_new(option):
            raise MemoryError
        for name, callback in callbacks.items():
            getattr(lib, f"nghttp2_session_callbacks_set_{name}_callback")(table[0], callback)
        # Otherwise the library would check content-length against DATA frames, which it never sees.
        lib.nghttp2_option_set_no_http_messaging(option[0], 1)
        lib.nghttp2_option_set_no_closed_streams(option[0], 1)
        # By default, newer versions drop a connection after some 1,000 resets, or frames for closed streams.
        # Envoy sends those whenever users hang up, on a connection that carries everyone's tokens.
        for name in ("stream_reset", "glitch"):
            if set_rate := getattr(lib, f"nghttp2_option_set_{name}_rate_limit", None):
                set_rate(option[0], 1_000_000, 1_000_000)
        # They also drop it when a block of headers takes more than nine frames.
        if set_most := getattr(lib, "nghttp2_option_set_max_continuations", None):
            set_most(option[0], max(8, limits.header_block_bytes // frames.MAX_PAYLOAD))
        if lib.nghttp2_session_server_new2(session, table[0], 0, option[0]):
            raise MemoryError
    finally:
        lib.nghttp2_session_callbacks_del(table[0])
        lib.nghttp2_option_del(option[0])
    return int(session[0])
