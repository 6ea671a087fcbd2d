"""The response half of an exchange: every byte goes straight back, and is observed on its way."""

from collections.abc import Mapping

from epp._proto import ext_proc_pb2 as pb
from epp.apis.forced_usage import UsageHider
from epp.apis.rename import NameRestorer
from epp.apis.response import ResponseReader
from epp.apis.table import APIS, OTHER, Api, Grpc, stored_at
from epp.core.booking import Booking
from epp.core.router import Router
from epp.core.types import Request
from epp.extproc import replies, wire
from epp.extproc.grpc_status import http_status
from epp.extproc.listing import ModelListing, asks_for_models
from epp.extproc.transport.interface import Sink
from epp.plugin.roles import Reporter

_MARK = {"x-went-into-resp-headers": "true"}
_PLAIN_HEADERS = replies.proceed("response_headers", _MARK)
_UNCHANGED_BODY = replies.proceed("response_body")
_MAX_NAME_CHARS = 1024
"""A longer name for the model is not restored, since it would be copied into every event."""


class Response:
    __slots__ = ("_booking", "_editor", "_ended", "_mode", "_reader", "_router", "_sink", "unedited")

    def __init__(self, sink: Sink, mode: int, router: Router, booking: Booking | None) -> None:
        """`mode` is the proxy's `response_body_mode`. There is no booking if the proxy answered first."""
        self._sink = sink
        self._mode = mode
        self._router = router
        self._booking = booking
        self._reader = None if booking is None else ResponseReader(booking, router.responses)
        self._editor: NameRestorer | UsageHider | ModelListing | None = None
        self._ended = False
        self.unedited: ResponseReader | None = None
        """The reader, while chunks only have to be echoed and read. `Exchange` then does so itself."""

    def headers(self, headers: dict[str, str], served: str | None, end: bool) -> None:
        extra: dict[str, str] = {}
        if (booking := self._booking) is not None and (reader := self._reader) is not None:
            text = headers.get(":status") or headers.get("status", "")
            status = int(text) if len(text) == 3 and text.isdecimal() else 200
            if status == 200 and "grpc-status" in headers:
                # A gRPC call that fails before its first message sends its status in the headers.
                status = http_status(headers)
            extra, request = booking.respond(status, served), booking.request
            if status == 200 and not end and not request.body_bytes and asks_for_models(request):
                self._editor = listing = ModelListing(self._router.store, booking)
                if self._mode == pb.NONE and (reply := listing.immediate_reply()):
                    self._sink.send(reply)
                    self._sink.finish()
                    return
            elif not end and self._mode != pb.NONE:
                if status == 200 and (api := APIS.get(request.api)) and api.grpc not in (None, Grpc.OPAQUE):
                    reader = self._reader = self._grpc_reader(booking, api)
                else:
                    self._prepare_for_body(reader, request, status, headers)
            if not reader.awaits_token:
                # A decode sidecar sends no headers until the prefill is done.
                booking.prefilled()
            self.unedited = reader if self._mode == pb.FULL_DUPLEX_STREAMED and not self._editor else None
        if extra or self._editor:
            remove = ["content-length"] if self._editor else []
            self._sink.send(replies.proceed("response_headers", _MARK | extra, remove))
        else:
            self._sink.send(_PLAIN_HEADERS)
        if end:
            self._end()

    def _grpc_reader(self, booking: Booking, api: Api) -> ResponseReader:
        from epp.apis.grpc.response import grpc_reader

        return grpc_reader(booking, self._router.responses, api, timed=self._mode != pb.BUFFERED)

    def _prepare_for_body(
        self, reader: ResponseReader, request: Request, status: int, headers: dict[str, str]
    ) -> None:
        """Arranges to read the body, and to restore the model's name, if it is plain JSON or events."""
        content_type = headers.get("content-type", "json").lower()
        events = "text/event-stream" in content_type
        # After 101 come a WebSocket's frames.
        if status < 200 or headers.get("content-encoding", "identity").lower() != "identity":
            return
        if not events and "json" not in content_type:
            return
        api = APIS.get(request.api)
        if api is not None:
            reader.read_usage(api)
        if status < 300:
            if events:
                reader.read_events(api or OTHER, timed=api is not None and self._mode != pb.BUFFERED)
            if api is not None and api.id_fields:
                reader.read_ids(api)
            elif request.response_id and (stored := stored_at(request.path)):
                # A finished batch names its output file, which is on the same server.
                reader.read_ids(stored[0])
        restorer = None
        if request.target_model != request.model and 0 < len(request.model) <= _MAX_NAME_CHARS:
            lines = events or "ndjson" in content_type
            restorer = NameRestorer(request.target_model, request.model, events=lines)
        self._editor = UsageHider(restorer) if events and UsageHider in request.state else restorer

    def body(self, data: bytes, end: bool) -> None:
        duplex = self._mode == pb.FULL_DUPLEX_STREAMED
        if self._ended and duplex:
            # Envoy can repeat the last chunk.
            return
        end = end or self._mode == pb.BUFFERED
        out = data
        if (editor := self._editor) is not None:
            out = editor.feed(data) + editor.flush() if end else editor.feed(data)
        if duplex and len(out) <= replies.PIECE_BYTES:
            self._sink.send(wire.streamed_body(wire.RESPONSE_BODY, out, end))
        elif duplex:
            self._send_in_pieces(out, end)
        else:
            self._sink.send(_UNCHANGED_BODY if out == data else replies.proceed("response_body", body=out))
        if data and self._reader is not None:
            self._reader.feed(data)
        if end:
            self._end()

    def trailers(self, trailers: Mapping[str, str]) -> None:
        if (booking := self._booking) and booking.lease.status < 400 <= (status := http_status(trailers)):
            booking.stream_failed(status)
        if self._editor and self._mode == pb.FULL_DUPLEX_STREAMED:
            self._send_in_pieces(self._editor.flush(), False)
        self._sink.send(replies.RESPONSE_TRAILERS)
        self._end()

    def between_events(self) -> bool:
        """Whether this is an unfinished stream of events, to which the picker could now add one."""
        return self._mode == pb.FULL_DUPLEX_STREAMED and bool(self._reader and self._reader.between_events())

    def close(self) -> None:
        """The stream is over. If the proxy shows no bodies, that is the only sign of the response's end."""
        if self._reader is not None:
            self._release(ended=self._mode == pb.NONE)

    def _send_in_pieces(self, data: bytes, end: bool) -> None:
        for piece in replies.pieces(wire.RESPONSE_BODY, data, end):
            self._sink.send(piece)

    def _end(self) -> None:
        self._ended = True
        self._release(ended=True)

    def _release(self, *, ended: bool) -> None:
        reader = self._reader
        self._booking = self._reader = self.unedited = None
        if reader is not None:
            reader.release(ended=ended)


def new_response(sink: Sink, mode: int, router: Router, booking: Booking | None) -> Response:
    """A `Response`, of the kind that also sends plugins' metadata if the config has any to send."""
    if router.policy.with_role(Reporter) and booking is not None and booking.request.is_inference:
        from epp.extproc.reporting import ReportingResponse

        return ReportingResponse(sink, mode, router, booking)
    return Response(sink, mode, router, booking)
