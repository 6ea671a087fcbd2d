"""The response half of an exchange: every byte goes straight back, and is observed on its way."""

import re

from epp._proto import ext_proc_pb2 as pb
from epp.apis.rename import NameRestorer
from epp.apis.usage import UsageReader
from epp.core.booking import Booking
from epp.core.router import Router
from epp.extproc import replies, wire
from epp.extproc.listing import ModelListing, asks_for_models
from epp.extproc.transport.interface import Sink

_MARK = {"x-went-into-resp-headers": "true"}
_PLAIN_HEADERS = replies.proceed("response_headers", _MARK)
_UNCHANGED_BODY = replies.proceed("response_body")
# These APIs open their streams before the prefill, so their first event is not the first token.
_TOKEN_MARKERS = {"responses": b".delta", "messages": b"content_block"}
_LAST_EVENT = re.compile(
    rb"^(?:data: ?\[DONE\]|event: ?(?:message_stop|response\.(?:in)?complete))", re.MULTILINE
)
_EVENT_END = re.compile(rb"\n\r?\n")
_ERROR_EVENT = re.compile(rb'(?m)^(?:event: ?error\s+data:|error: ?\{|data: ?\{\s*"error"\s*:\s*[{"])')
_ERROR_CODE = re.compile(rb'"code"\s*:\s*([45]\d\d)\b')
_RESPONSE_ID = re.compile(rb'"id"\s*:\s*"([^"\\]{1,256})"')
_HEAD_BYTES = 8192
PIECE_BYTES = 62000
"""Of a body in one reply. Google Cloud's load balancers end a stream at a message over 128 kB."""
_TAIL_BYTES = 2048
"""An error event after the first token is seen only if it begins within this of the end."""
# The client's name for the model is copied into every event.
_MAX_NAME = 1024


class Response:
    __slots__ = (
        "_booking",
        "_editor",
        "_ended",
        "_head",
        "_last",
        "_mode",
        "_opening",
        "_router",
        "_sink",
        "_token_marker",
        "_usage",
    )

    def __init__(self, sink: Sink, mode: int, router: Router, booking: Booking | None) -> None:
        """There is no booking if the proxy answered before the picker did."""
        self._sink = sink
        self._mode = mode
        self._router = router
        self._booking = booking
        self._ended = False
        self._usage: UsageReader | None = None
        self._editor: NameRestorer | ModelListing | None = None
        self._head: bytes | None = None
        """The start of a response whose id is still to be seen."""
        self._last = b"", b""
        """The end of the body so far."""
        self._opening = b""
        """The start of an event that may be the first token."""
        self._token_marker = b""

    def headers(self, headers: dict[str, str], served: str | None, end: bool) -> None:
        extra: dict[str, str] = {}
        if (booking := self._booking) is not None:
            text = headers.get(":status") or headers.get("status", "")
            status = int(text) if len(text) == 3 and text.isdecimal() else 200
            extra = booking.respond(status, served)
            if status == 200 and not end and asks_for_models(booking.request):
                self._editor = listing = ModelListing(self._router.store, booking)
                if self._mode == pb.NONE and (reply := listing.instead()):
                    self._sink.send(reply)
                    self._sink.finish()
                    return
            elif not end and self._mode != pb.NONE:
                self._watch(booking, status, headers)
            if not self._token_marker:
                # A decode sidecar sends no headers until the prefill is done.
                booking.prefilled()
        if extra or self._editor:
            remove = ["content-length"] if self._editor else []
            self._sink.send(replies.proceed("response_headers", _MARK | extra, remove))
        else:
            self._sink.send(_PLAIN_HEADERS)
        if end:
            self._end()

    def _watch(self, booking: Booking, status: int, headers: dict[str, str]) -> None:
        request = booking.request
        content_type = headers.get("content-type", "json").lower()
        events = "text/event-stream" in content_type
        if not request.api or headers.get("content-encoding", "identity").lower() != "identity":
            return
        if not events and "json" not in content_type:
            return
        self._usage = UsageReader(request.api)
        if request.api == "responses" and status < 300:
            self._head = b""
        if events and status < 300 and self._mode != pb.BUFFERED:
            booking.stream_began()
            self._token_marker = _TOKEN_MARKERS.get(request.api, b"data:")
        if request.target_model != request.model and 0 < len(request.model) <= _MAX_NAME:
            lines = events or "ndjson" in content_type
            self._editor = NameRestorer(request.target_model, request.model, events=lines)

    def body(self, data: bytes, end: bool) -> None:
        duplex = self._mode == pb.FULL_DUPLEX_STREAMED
        if self._ended and duplex:
            # Envoy can repeat the last chunk.
            return
        end = end or self._mode == pb.BUFFERED
        out = data
        if (editor := self._editor) is not None:
            out = editor.feed(data) + editor.flush() if end else editor.feed(data)
        if duplex and len(out) <= PIECE_BYTES:
            self._sink.send(wire.streamed_body(wire.RESPONSE_BODY, out, end))
        elif duplex:
            self._send_in_pieces(out, end)
        else:
            self._sink.send(_UNCHANGED_BODY if out == data else replies.proceed("response_body", body=out))

        if data and (booking := self._booking) is not None:
            booking.count_chunk(len(data))
            if self._usage is not None:
                self._usage.feed(data)
            if self._head is not None:
                self._look_for_id(booking, self._head + data[:_HEAD_BYTES])
            if self._token_marker:
                self._look_for_token(booking, data)
            before, last = self._last
            self._last = (last, data) if len(last) >= _TAIL_BYTES else (before, last + data)
        if end:
            self._end()

    def _send_in_pieces(self, data: bytes, end: bool) -> None:
        view = memoryview(data)
        for start in range(0, len(data), PIECE_BYTES):
            stop = start + PIECE_BYTES
            self._sink.send(
                wire.streamed_body(wire.RESPONSE_BODY, view[start:stop], end and stop >= len(data))
            )

    def _look_for_id(self, booking: Booking, head: bytes) -> None:
        if found := _RESPONSE_ID.search(head, 0, _HEAD_BYTES):
            self._router.responses.remember(found[1].decode(errors="replace"), booking.lease.endpoint)
        self._head = None if found or len(head) >= _HEAD_BYTES else head

    def _look_for_token(self, booking: Booking, data: bytes) -> None:
        *events, self._opening = _EVENT_END.split(self._opening + data)
        if len(self._opening) > _HEAD_BYTES:
            events.append(self._opening)
            self._opening = b""
        for event in events:
            # A stream has sent its 200 before the engine sees the request, so an event is how it refuses.
            if status := _status_of_error(event, 400):
                booking.stream_failed(status)
            elif self._token_marker in event and not _LAST_EVENT.match(event):
                booking.first_token()
            else:
                continue
            self._token_marker = self._opening = b""
            return

    def trailers(self) -> None:
        if self._editor and self._mode == pb.FULL_DUPLEX_STREAMED and (held := self._editor.flush()):
            self._send_in_pieces(held, False)
        self._sink.send(replies.RESPONSE_TRAILERS)
        self._end()

    def close(self) -> None:
        """The stream is over. If the proxy shows no bodies, that is the only sign of the response's end."""
        if self._booking is not None:
            # SDKs hang up at the last event, without waiting for the end of the body.
            self._release(complete=self._mode == pb.NONE or bool(_LAST_EVENT.search(b"".join(self._last))))

    def _end(self) -> None:
        self._ended = True
        self._release(complete=True)

    def _release(self, *, complete: bool) -> None:
        booking, self._booking = self._booking, None
        if booking is None:
            return
        lease = booking.lease
        if lease.streaming and lease.status < 400:
            # An engine that dies in mid-stream says so in an event, and then ends the stream as usual.
            tail = b"".join(self._last)[-_TAIL_BYTES:]
            if status := _status_of_error(tail, 500):
                booking.stream_failed(status)
        booking.release(complete=complete, usage=self._usage.usage() if self._usage else None)


def _status_of_error(events: bytes, default: int) -> int | None:
    if b"error" not in events or not (error := _ERROR_EVENT.search(events)):
        return None
    code = _ERROR_CODE.search(events, error.start())
    return int(code[1]) if code else default
