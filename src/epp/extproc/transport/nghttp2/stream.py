"""One gRPC call: cuts arriving bytes into messages, and frames the replies within the client's windows."""

import asyncio
import io
import logging
import re
import struct
from collections.abc import Callable
from urllib.parse import quote

from epp.extproc.transport.interface import CallHandler, Sink, Status
from epp.extproc.transport.nghttp2 import frames
from epp.extproc.transport.nghttp2.session import Fields
from epp.extproc.transport.nghttp2.shared import RESPONSE, ServerState
from epp.extproc.transport.nghttp2.writer import Writer

log = logging.getLogger(__name__)

_PREFIX = struct.Struct(">BI")
_unpack_prefix = _PREFIX.unpack_from
_pack_header_and_prefix = frames.HEADER_AND_PREFIX.pack
_UNESCAPED = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_UNIT_SECONDS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}

# A service that asks a cancelled task for its result raises CancelledError, which is not an Exception.
_FAILURES = (Exception, asyncio.CancelledError)


class Stream:
    __slots__ = (
        "_at_message_start",
        "_awaiting_turn",
        "_bytes_until_update",
        "_call",
        "_can_send_now",
        "_deadline",
        "_headers_sent",
        "_id",
        "_missing_bytes",
        "_partial",
        "_partial_bytes",
        "_partial_prefix",
        "_promised_bytes",
        "_queue",
        "_queued_bytes",
        "_send_closed",
        "_shared",
        "_status",
        "_window",
        "_writer",
        "receiving",
    )

    def __init__(self, stream_id: int, window: int, writer: Writer, shared: ServerState) -> None:
        self._id = stream_id
        self._writer = writer
        self._shared = shared
        self._call: CallHandler
        self._status: tuple[Status, str] | None = None
        self._send_closed = False
        """Nothing more may be sent."""
        self._deadline: asyncio.TimerHandle | None = None

        self.receiving = True
        self._bytes_until_update = shared.limits.stream_window // 2
        """Bytes that may still arrive before the client is sent a WINDOW_UPDATE."""
        self._at_message_start = True
        """The next byte begins a message, and the call is still open."""
        self._partial_prefix = b""
        """The start of a length prefix."""
        self._partial: io.BytesIO | None = None
        """The start of a message. Unlike a bytearray, it becomes bytes without a copy."""
        self._missing_bytes = 0
        self._partial_bytes = 0
        """What has been counted of that message as it arrived."""
        self._promised_bytes = 0
        """The rest of it, if it was let in. That is counted ahead, as if it were its reply already."""

        self._window = window
        self._headers_sent = False
        self._can_send_now = False
        """The response has begun, and nothing is queued or finished."""
        self._queue: list[memoryview] = []
        self._queued_bytes = 0
        self._awaiting_turn = False

    @property
    def unsent_bytes(self) -> int:
        return self._queued_bytes + self._promised_bytes

    @property
    def held_bytes(self) -> int:
        return self.unsent_bytes + self._partial_bytes

    # The service's end

    def send(self, message: bytes) -> None:
        size, writer = len(message) + 5, self._writer
        if (
            self._can_send_now
            and size <= writer.max_direct_bytes
            and size <= self._window
            and size <= writer.window
        ):
            writer.out.append(_pack_header_and_prefix(size << 8, 0, self._id, 0, size - 5) + message)
            self._window -= size
            writer.window -= size
            if not writer.flush_scheduled:
                writer.flush_soon()
        elif self._status:
            return
        elif not self._headers_sent:
            self.send_headers(self._shared.response)
            self.send(message)
        else:
            self._queue += (memoryview(_PREFIX.pack(0, size - 5)), memoryview(message))
            self._queued_bytes += size
            self._can_send_now = False
            self._wait_for_turn()
            self._shared.buffers.hold(unsent=size)

    def finish(self, status: Status = Status.OK, details: str = "") -> None:
        if not self._status:
            self._stop(status, details)
            if not self._queued_bytes:
                self._send_status(status, details)

    # The connection's end

    def send_headers(self, fields: Fields) -> None:
        self._headers_sent = self._can_send_now = True
        self._writer.session.send_headers(self._id, fields)

    def expire_after(self, timeout: bytes) -> None:
        """Takes the value of `grpc-timeout`. One that is malformed sets no deadline."""
        if match := _TIMEOUT.fullmatch(timeout):
            seconds = int(match[1]) * _UNIT_SECONDS[match[2]]
            self._deadline = asyncio.get_running_loop().call_later(seconds, self.cancel, frames.CANCEL)

    def begin(self, method: Callable[[Sink], CallHandler]) -> None:
        try:
            self._call = method(self)
        except _FAILURES:
            self._fail()

    def feed(self, start: int, end: int, size: int) -> None:
        """Takes a DATA frame's payload from the shared buffer. With padding, it used `size` bytes of window."""
        shared = self._shared
        self._bytes_until_update -= size
        if self._bytes_until_update < 0:
            self.offer_window()
        if self._at_message_start and start + 5 <= end:
            # Nearly always, a frame is one whole message.
            compressed, size = _unpack_prefix(shared.buffer, start)
            if start + 5 + size == end and not compressed and size <= shared.max_message:
                try:
                    self._call.receive(shared.buffer[start + 5 : end])
                except _FAILURES:
                    self._fail()
                return
        while start < end and not self._status:
            start = self._feed_part(start, end)

    def half_close(self) -> None:
        self.receiving = False
        if self._status:
            return
        if not self._at_message_start:
            self.finish(Status.INTERNAL, "the stream ended in the middle of a message")
            return
        try:
            self._call.half_close()
        except _FAILURES:
            self._fail()

    def grow_window(self, increment: int) -> None:
        self._window += increment
        if self._window > frames.MAX_WINDOW:
            self.cancel(frames.FLOW_CONTROL_ERROR)
        elif self._queued_bytes:
            self._wait_for_turn()

    def take_turn(self, most: int) -> int:
        """Frames up to `most` queued bytes for the writer, and returns how many."""
        self._awaiting_turn = False
        total = min(most, self._queued_bytes, self._window)
        if total <= 0:
            return 0
        out, queue, used = self._writer.out, self._queue, 0
        for left in range(total, 0, -frames.MAX_PAYLOAD):
            size = min(left, frames.MAX_PAYLOAD)
            out.append(frames.HEADER.pack(size << 8, 0, self._id))
            while size:
                piece = queue[used]
                if len(piece) > size:
                    piece, queue[used] = piece[:size], piece[size:]
                else:
                    used += 1
                out.append(piece)
                size -= len(piece)
        del queue[:used]
        self._queued_bytes -= total
        self._window -= total
        self._writer.window -= total
        self._shared.buffers.release(unsent=total)
        self._shared.buffers.unread.discard(self)
        if self._queued_bytes:
            self._wait_for_turn()
        elif self._status:
            self._send_status(*self._status)
        else:
            self._can_send_now = True
        self.offer_window()
        return total

    def offer_window(self) -> None:
        """Lets the client send more if it needs to, unless it is behind with reading or there is no room."""
        limits, buffers = self._shared.limits, self._shared.buffers
        if self._bytes_until_update >= 0 or self._send_closed:
            return
        if (left := self._bytes_until_update + limits.stream_window // 2) < 0:
            self.cancel(frames.FLOW_CONTROL_ERROR)
            return
        if self._queued_bytes > limits.reply_bytes or not self.receiving:
            return
        window, promised = limits.stream_window, 0
        if not self._headers_sent:
            window = limits.upload_window + self._missing_bytes
        elif self._missing_bytes > window:
            if not buffers.let_in(self):
                return
            self._promised_bytes = promised = self._missing_bytes
        self._writer.out.append(frames.window_update(self._id, window + promised - left))
        self._writer.flush_soon()
        self._bytes_until_update += window + promised - left
        buffers.hold(unsent=promised)

    def cancel(self, code: int) -> None:
        """Resets the stream without waiting for its replies to be read."""
        if not self._send_closed:
            self.abandon()
            self._writer.session.reset(self._id, code)
            self._writer.flush_soon()

    def abandon(self) -> None:
        """Stops all sending, and drops what is buffered."""
        self._send_closed = True
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
        self._stop(Status.UNAVAILABLE, "")
        if self._queued_bytes:
            self._shared.buffers.release(unsent=self._queued_bytes)
            self._queued_bytes = 0
            self._queue.clear()
        self._shared.buffers.forget(self)

    def close(self) -> None:
        """Tells the service that the call is over. Call `abandon` first."""
        if hasattr(self, "_call"):
            call = self._call
            del self._call
            try:
                call.close()
            except _FAILURES:
                log.exception("a call failed while closing")

    def _feed_part(self, start: int, end: int) -> int:
        """Consumes bytes up to the end of a length prefix or of a message, and returns where it stopped."""
        shared, self._at_message_start = self._shared, False
        if self._partial is None:
            stop = min(end, start + 5 - len(self._partial_prefix))
            self._partial_prefix += shared.buffer[start:stop]
            if len(self._partial_prefix) < 5:
                return stop
            compressed, size = _unpack_prefix(self._partial_prefix)
            self._partial_prefix = b""
            if compressed or size > shared.max_message:
                self._refuse(compressed, size)
                return end
            if stop + size > end:
                self._partial, self._missing_bytes = io.BytesIO(), size
                return stop
            message = shared.buffer[stop : stop + size]
            stop += size
        else:
            stop = min(end, start + self._missing_bytes)
            self._missing_bytes -= self._partial.write(shared.view[start:stop])
            if not self._promised_bytes:
                self._partial_bytes += stop - start
                shared.buffers.hold(partial=stop - start)
            if self._missing_bytes or self._status:
                return stop
            message = self._partial.getvalue()
            self._drop_partial()
        self._at_message_start = True
        try:
            self._call.receive(message)
        except _FAILURES:
            self._fail()
        return stop

    def _drop_partial(self) -> None:
        if self._promised_bytes:
            # That is progress too, and its reply may be too small to wait for a turn.
            self._shared.buffers.unread.discard(self)
        self._shared.buffers.release(partial=self._partial_bytes, unsent=self._promised_bytes)
        self._partial = None
        self._missing_bytes = self._partial_bytes = self._promised_bytes = 0

    def _wait_for_turn(self) -> None:
        if not self._awaiting_turn and self._window > 0:
            self._awaiting_turn = True
            self._writer.waiting.append(self)
        self._writer.flush_soon()

    def _send_status(self, status: Status, details: str) -> None:
        if self._headers_sent and not status and not details:
            trailers = self._shared.success
        else:
            fields = {b"grpc-status": b"%d" % status}
            if text := details[:1000].strip():
                fields[b"grpc-message"] = quote(text, _UNESCAPED, errors="replace").encode()
            trailers = Fields(fields if self._headers_sent else RESPONSE | fields)
        self._send_closed = True
        self._writer.session.send_headers(self._id, trailers, frames.END_STREAM)
        if self.receiving:
            self._writer.session.reset(self._id, frames.NO_ERROR)
        self._writer.flush_soon()

    def _refuse(self, compressed: int, size: int) -> None:
        if compressed == 1:
            self.finish(Status.UNIMPLEMENTED, "compressed messages are not supported")
        elif compressed:
            self.finish(Status.INTERNAL, f"a message has the unknown flags {compressed:#x}")
        else:
            limit = self._shared.max_message
            self.finish(Status.RESOURCE_EXHAUSTED, f"a message of {size} bytes is over the limit of {limit}")

    def _fail(self) -> None:
        log.exception("a call failed")
        self.finish(Status.INTERNAL, "the picker failed; see its log")

    def _stop(self, status: Status, details: str) -> None:
        self._status = status, details
        self._can_send_now = self._at_message_start = False
        if self._partial:
            self._drop_partial()
