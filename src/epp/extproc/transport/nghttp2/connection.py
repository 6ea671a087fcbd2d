"""One HTTP/2 connection. Each socket read is cut into frames, and all that they cause goes in one write."""

import asyncio
import logging
import socket
import sys
from collections.abc import Callable
from typing import cast

from epp.extproc.transport.interface import Status
from epp.extproc.transport.nghttp2 import frames, refusals
from epp.extproc.transport.nghttp2.session import Fields, SessionError
from epp.extproc.transport.nghttp2.shared import ServerState
from epp.extproc.transport.nghttp2.stream import Stream
from epp.extproc.transport.nghttp2.writer import Writer

log = logging.getLogger(__name__)

_MAX_UNREAD_BYTES = 16 << 20
"""How far frames that flow control does not limit may pile up for a client that does not read."""
_ROUND_TRIP_S = 1.0
_unpack_header = frames.HEADER.unpack_from


class _ClosedTransport(asyncio.Transport):
    def abort(self) -> None:
        pass


class Connection(asyncio.BufferedProtocol):
    def __init__(self, shared: ServerState) -> None:
        self._shared = shared
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self.streams: dict[int, Stream] = {}
        self._last_stream_id = 0
        self._open = False
        self._timer: asyncio.TimerHandle | None = None
        self._partial_frame = b""
        """The start of a frame whose end has not arrived."""
        self._got_preface = False
        self._got_settings = False
        self._open_headers: tuple[int, int] | None = None
        """The stream and flags of a HEADERS frame whose block has yet to end."""
        self._initial_window = frames.DEFAULT_WINDOW
        self._bytes_until_update = shared.limits.connection_window // 2
        """Bytes that may still arrive before the client is sent a WINDOW_UPDATE."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        shared, limits = self._shared, self._shared.limits
        if shared.draining or len(shared.connections) >= limits.connections:
            self._transport.abort()
            return
        _make_room(self._transport, 2 * limits.connection_window)
        self._writer = Writer(limits, self._flush)
        self._session = self._writer.session
        self._open = True
        shared.connections.add(self)
        self._after(limits.handshake_timeout_s, self.abort)
        self._writer.out.append(frames.window_update(0, limits.connection_window - frames.DEFAULT_WINDOW))
        self._flush()

    def get_buffer(self, sizehint: int) -> memoryview:
        if not self._partial_frame:
            return self._shared.view
        self._shared.view[: len(self._partial_frame)] = self._partial_frame
        return self._shared.view[len(self._partial_frame) :]

    def buffer_updated(self, nbytes: int) -> None:
        if not self._open:
            return
        writer, buffer, streams = self._writer, self._shared.buffer, self.streams
        writer.flush_scheduled = True
        at, end = 0, nbytes
        if self._partial_frame:
            end += len(self._partial_frame)
            self._partial_frame = b""
        if not self._got_preface:
            if end < frames.PREFACE_BYTES:
                self._partial_frame, writer.flush_scheduled = buffer[:end], False
                return
            at, self._got_preface = frames.PREFACE_BYTES, True
            self._session.receive(buffer[:at])
            self._reap_closed()
        while at + 9 <= end and self._open:
            word, flags, stream_id = _unpack_header(buffer, at)
            size = word >> 8
            stop = at + 9 + size
            if size > frames.MAX_PAYLOAD:
                self._terminate(frames.FRAME_SIZE_ERROR)
                return
            if stop > end:
                break
            stream = streams.get(stream_id)
            # The low byte of `word` is the frame's type, and DATA is 0. Tokens take the second branch.
            if word & 255 or flags or stream is None or not stream.receiving or self._open_headers:
                stop = self._frame(word & 255, flags, stream_id & frames.STREAM_MASK, at, stop, end)
            else:
                self._bytes_until_update -= size
                stream.feed(at + 9, stop, size)
            at = stop
        if at < end:
            self._partial_frame = buffer[at:end]
        if self._bytes_until_update < 0:
            # The connection's window is always refilled, so that one stalled call cannot stall the others.
            used = self._shared.limits.connection_window // 2 - self._bytes_until_update
            writer.out.append(frames.window_update(0, used))
            self._bytes_until_update += used
        self._flush()

    def pause_writing(self) -> None:
        self._writer.max_direct_bytes = 0

    def resume_writing(self) -> None:
        self._writer.max_direct_bytes = frames.MAX_PAYLOAD
        self._writer.flush_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._shared.connections.discard(self)
        self.closed.set_result(None)
        # This object and its writer form a reference cycle, which must not hold on to the TLS buffers.
        self._transport = _ClosedTransport()

    def drain(self) -> None:
        """Asks the client to start no more calls. The final GOAWAY waits a round trip, for calls in transit."""
        if self._open:
            self._session.announce_shutdown()
            self._after(_ROUND_TRIP_S, self._go_away)
            self._flush()

    def abort(self) -> None:
        self._release()
        self._transport.abort()

    # Receiving

    def _frame(self, kind: int, flags: int, stream_id: int, at: int, stop: int, end: int) -> int:
        """Handles any frame other than DATA without flags on an open stream. Returns where to read on."""
        if self._session.closed:
            self._reap_closed()
            if not self._open:
                return stop
        if kind in (frames.DATA, frames.WINDOW_UPDATE) and (self._open_headers or not self._got_settings):
            self._terminate(frames.PROTOCOL_ERROR)
        elif kind == frames.DATA:
            self._data(flags, stream_id, at + 9, stop)
        elif (
            kind in (frames.RST_STREAM, frames.WINDOW_UPDATE) and stop - at == 13 and self._is_over(stream_id)
        ):
            pass
        elif (
            kind == frames.HEADERS
            and self._shared.overloaded()
            and (size := self._refuse(flags, stream_id, at + 9, stop, end))
        ):
            return stop + 9 + size
        elif kind != frames.WINDOW_UPDATE or not self._window_update(
            stream_id, self._shared.buffer[at + 9 : stop]
        ):
            self._control(kind, flags, stream_id, self._shared.buffer[at:stop])
        return stop

    def _is_over(self, stream_id: int) -> bool:
        """Whether a frame was on its way when its stream closed, as the body of every refused request is."""
        is_known = stream_id % 2 == 1 and stream_id <= self._last_stream_id
        return is_known and stream_id not in self.streams and not self._open_headers

    def _refuse(self, flags: int, stream_id: int, start: int, stop: int, end: int) -> int:
        """Answers a new call at once, if the service wants that. Returns the size of the DATA frame that it used."""
        shared, writer = self._shared, self._writer
        is_new = stream_id % 2 == 1 and stream_id > self._last_stream_id and not self._open_headers
        can_send = min(self._initial_window, writer.window, writer.max_direct_bytes) >= frames.MAX_PAYLOAD
        if flags != frames.END_HEADERS or not is_new or not can_send or shared.draining:
            return 0
        if size := refusals.try_to_refuse(shared, writer, stream_id, start, stop, end):
            self._last_stream_id = stream_id
            self._bytes_until_update -= size
        return size

    def _data(self, flags: int, stream_id: int, start: int, stop: int) -> None:
        size = stop - start
        self._bytes_until_update -= size
        if flags & frames.PADDED:
            if not size or (padding := self._shared.buffer[start]) >= size:
                self._terminate(frames.PROTOCOL_ERROR)
                return
            start, stop = start + 1, stop - padding
        stream, last = self.streams.get(stream_id), flags & frames.END_STREAM
        if stream is None and self._is_over(stream_id):
            return
        if stream is None or not stream.receiving:
            # The library knows which error this is.
            self._session.receive(frames.HEADER.pack(frames.DATA, last, stream_id))
            self._reap_closed()
            return
        if last:
            self._session.receive(frames.HEADER.pack(frames.DATA, last, stream_id))
            stream.receiving = False
        if size:
            stream.feed(start, stop, size)
        if last:
            stream.half_close()

    def _window_update(self, stream_id: int, payload: bytes) -> bool:
        """Applies a WINDOW_UPDATE. Returns False to leave it to the library, which rejects or ignores it."""
        increment = int.from_bytes(payload) & frames.MAX_WINDOW
        if len(payload) != 4 or not increment:
            return False
        if not stream_id:
            self._writer.window += increment
            if self._writer.window > frames.MAX_WINDOW:
                self._terminate(frames.FLOW_CONTROL_ERROR)
        elif stream := self.streams.get(stream_id):
            stream.grow_window(increment)
        else:
            return False
        return True

    def _control(self, kind: int, flags: int, stream_id: int, frame: bytes) -> None:
        session = self._session
        if kind == frames.HEADERS:
            self._open_headers = stream_id, flags
            accepted = session.receive_headers(frame)
        else:
            accepted = session.receive(frame)
        # A stream that the frame has closed must not be sent another byte.
        self._reap_closed()
        if not self._open:
            return
        if kind in (frames.HEADERS, frames.CONTINUATION) and self._open_headers:
            if flags & frames.END_HEADERS:
                block, self._open_headers = self._open_headers, None
                if accepted:
                    self._headers(*block)
            elif session.header_bytes > self._shared.limits.header_block_bytes:
                self._terminate(frames.ENHANCE_YOUR_CALM)
        elif kind == frames.SETTINGS and accepted and not flags & frames.ACK:
            self._settings()
        elif kind == frames.PING and flags & frames.ACK and self._shared.draining:
            self._go_away()

    def _settings(self) -> None:
        if not self._got_settings and self._timer and not self._shared.draining:
            self._timer.cancel()
        self._got_settings = True
        if change := self._session.initial_window() - self._initial_window:
            self._initial_window += change
            for stream in self.streams.values():
                stream.grow_window(change)

    def _headers(self, stream_id: int, flags: int) -> None:
        shared, session, last = self._shared, self._session, flags & frames.END_STREAM
        if stream := self.streams.get(stream_id):
            if last:
                stream.half_close()
            else:
                stream.cancel(frames.PROTOCOL_ERROR)
            return
        # An id that we have passed is that of a call which was refused without the library.
        if shared.streams >= shared.limits.streams or stream_id <= self._last_stream_id:
            session.reset(stream_id, frames.REFUSED_STREAM)
            return
        shared.streams += 1
        self._last_stream_id = stream_id
        stream = self.streams[stream_id] = Stream(stream_id, self._initial_window, self._writer, shared)
        stream.receiving = not last
        path = session.headers.get(b":path", b"")
        if session.header_bytes > shared.limits.header_bytes:
            stream.finish(
                Status.RESOURCE_EXHAUSTED, f"the metadata is over {shared.limits.header_bytes} bytes"
            )
        elif session.headers.get(b":method") != b"POST":
            _reject_non_grpc(stream, b"405")
        elif not session.headers.get(b"content-type", b"").startswith(b"application/grpc"):
            _reject_non_grpc(stream, b"415")
        elif method := shared.methods.get(path):
            if timeout := session.headers.get(b"grpc-timeout"):
                stream.expire_after(timeout)
            stream.begin(method)
        else:
            stream.finish(Status.UNIMPLEMENTED, f"unknown method {path.decode(errors='replace')}")
        if last:
            stream.half_close()

    # Sending and ending

    def _flush(self) -> None:
        if not self._open:
            return
        writer = self._writer
        writer.flush_scheduled = True
        more = writer.serve_waiting() if writer.waiting else False
        writer.flush_scheduled = False
        if writer.out:
            self._write()
            if not writer.max_direct_bytes and self._transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
                self.abort()
        if more:
            writer.flush_soon()
        if self._session.closed:
            self._reap_closed()

    def _write(self) -> None:
        data = b"".join(self._writer.out)
        self._writer.out.clear()
        if not self._transport.is_closing():
            self._transport.write(data)

    def _reap_closed(self) -> None:
        """Closes the calls whose streams have closed, and the connection if the library is done with it."""
        if not self._open:
            return
        while self._session.closed:
            ended = [stream for key in self._session.closed if (stream := self.streams.pop(key, None))]
            self._session.closed.clear()
            self._close(ended)
        try:
            alive = self._session.alive()
        except SessionError as error:
            hint = (
                ""
                if self._got_settings
                else "; the client must speak HTTP/2, with TLS only if this port has it"
            )
            peer = str(self._transport.get_extra_info("peername"))
            log.warning("closing a gRPC connection", extra={"peer": peer, "reason": f"{error}{hint}"})
            self.abort()
            return
        if not alive:
            self._write()
            self._release()
            # The client gets to close first: a socket closed while frames arrive loses what it last sent.
            self._after(_ROUND_TRIP_S, self._transport.close)
            if self._transport.can_write_eof() and not self._transport.is_closing():
                self._transport.write_eof()

    def _close(self, streams: list[Stream]) -> None:
        # Closing one call may make a service send on another, which must already know that it is gone.
        self._shared.streams -= len(streams)
        for stream in streams:
            stream.abandon()
        for stream in streams:
            stream.close()

    def _go_away(self) -> None:
        if self._open:
            self._session.go_away()
            self._writer.flush_soon()
            self._reap_closed()

    def _terminate(self, code: int) -> None:
        self._session.terminate(code)
        self._reap_closed()

    def _release(self) -> None:
        if self._open:
            self._open = False
            streams = list(self.streams.values())
            self.streams.clear()
            self._close(streams)
            self._session.free()
            self._writer.waiting.clear()
            self._writer.out.clear()

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, action)


def _make_room(transport: asyncio.Transport, size: int) -> None:
    """Has Linux take `size` bytes for a picker that is not reading, as it grows the buffer to fit the low-water mark.

    SO_RCVBUF will not do: without privileges, many systems cap it at 208 KiB.
    """
    if sys.platform == "linux":
        for low_water in (size, 1):
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, low_water)


def _reject_non_grpc(stream: Stream, http_status: bytes) -> None:
    """Answers with an HTTP error, since such a client would take a gRPC error's status of 200 for success."""
    stream.send_headers(Fields({b":status": http_status}))
    stream.finish(Status.INTERNAL, "this port serves gRPC only")
