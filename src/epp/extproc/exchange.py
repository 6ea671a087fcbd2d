"""One HTTP exchange as the proxy shows it: a state machine that takes messages and queues replies.

It never ends the stream while the exchange is alive. In full duplex, Envoy would drop what it had already
sent us and still tell the client that all was well.
"""

import logging
from collections.abc import Container
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from google.protobuf.message import DecodeError

from epp._proto import ext_proc_pb2 as pb
from epp.apis.parse import reading
from epp.apis.rename import setting_model
from epp.apis.steps import SMALL_BODY, Steps, finish, joined
from epp.core.booking import Booking
from epp.core.errors import Code, Rejected
from epp.core.router import Router
from epp.core.types import Request, Ticket
from epp.extproc import headers, replies, wire
from epp.extproc.backlog import Backlog
from epp.extproc.listing import asks_for_models
from epp.extproc.response import PIECE_BYTES, Response
from epp.extproc.transport.interface import Sink, Status

log = logging.getLogger(__name__)

PROCESS = "/envoy.service.ext_proc.v3.ExternalProcessor/Process"

_LEAST_CHUNK = 4096
_REQUEST_MODES = (pb.FULL_DUPLEX_STREAMED, pb.BUFFERED)
_RESPONSE_MODES = (pb.FULL_DUPLEX_STREAMED, pb.STREAMED, pb.BUFFERED, pb.NONE)


@dataclass(slots=True)
class Processor:
    """What all exchanges share. Calling it begins one."""

    router: Router
    apis: Container[str] | None = None
    max_request_bytes: int = 64 << 20
    max_buffered_bytes: int = 512 << 20
    upload_timeout: float = 300.0
    honour_subset: bool = True
    emit_scores: bool = False
    destination_key: str = headers.DESTINATION
    metadata_namespace: str = "envoy.lb"
    backlog: Backlog = field(default_factory=Backlog)
    open_streams: int = 0
    buffered_bytes: int = 0
    uploads: dict["Exchange", float] = field(default_factory=dict)
    """When each unfinished upload began, oldest first."""

    def __call__(self, sink: Sink) -> "Exchange":
        return Exchange(self, sink)

    def expire_uploads(self) -> None:
        """Call this now and then. In full duplex the proxy has no deadline of its own for a slow client."""
        began_by = self.router.clock() - self.upload_timeout
        for exchange in list(takewhile(lambda each: self.uploads[each] <= began_by, self.uploads)):
            exchange.expire()


class Exchange:
    __slots__ = (
        "_booking",
        "_buffered",
        "_chunks",
        "_duplex",
        "_echoing",
        "_half_closed",
        "_processor",
        "_request",
        "_response",
        "_response_mode",
        "_sink",
        "_ticket",
        "_tunnel",
        "_work",
    )

    def __init__(self, processor: Processor, sink: Sink) -> None:
        processor.open_streams += 1
        self._processor = processor
        self._sink = sink
        # A proxy that names no modes is set up for upstream's picker, which knows only full duplex.
        self._duplex = True
        self._response_mode: int = pb.FULL_DUPLEX_STREAMED
        self._request: Request | None = None
        self._chunks: list[bytes] | None = None
        """The request's body so far; None unless it is being uploaded."""
        self._buffered = 0
        self._tunnel = False
        """The client sends nothing until it is answered, so its bytes pass as they come."""
        self._work: Steps[None] | None = None
        self._echoing = self._half_closed = False
        self._ticket: Ticket | None = None
        self._booking: Booking | None = None
        self._response: Response | None = None

    def receive(self, message: bytes) -> None:
        if self._response is not None and (chunk := wire.response_chunk(message)) is not None:
            self._response.body(*chunk)
            return
        try:
            if self._chunks is not None and (chunk := wire.request_chunk(message)) is not None:
                self._piece(*chunk)
            else:
                self._dispatch(pb.ProcessingRequest.FromString(message))
        except DecodeError:
            self._sink.finish(Status.INVALID_ARGUMENT, "the message is not a ProcessingRequest")
        except Rejected as error:
            self._refuse(error)

    def half_close(self) -> None:
        """A large body that is being worked on still gets its replies, as a small one would have."""
        self._half_closed = True
        if self._work is None or self._ticket is not None:
            self._release()
            self._sink.finish()

    def expire(self) -> None:
        message = f"the request body took longer than --upload-timeout ({self._processor.upload_timeout:g}s)"
        self._refuse(self._refused(Code.UPLOAD_TIMEOUT, message))

    def close(self) -> None:
        self._processor.open_streams -= 1
        self._release()

    def _dispatch(self, message: pb.ProcessingRequest) -> None:
        kind = message.WhichOneof("request")
        if kind == "request_headers":
            if self._request is not None or self._response is not None:
                return
            self._request = headers.new_request(
                headers.as_dict(message.request_headers), self._processor.router.clock()
            )
        if message.HasField("protocol_config"):
            self._adopt(message.protocol_config)
        if message.observability_mode:
            raise self._misconfigured("observability_mode is on, so the picker's choice would be ignored")

        if kind == "response_headers":
            served = headers.served_endpoint(message.metadata_context)
            fields = headers.as_dict(message.response_headers)
            self._responding().headers(fields, served, message.response_headers.end_of_stream)
        elif kind == "response_body":
            self._responding().body(message.response_body.body, message.response_body.end_of_stream)
        elif kind == "response_trailers":
            self._responding().trailers()
        elif kind is None:
            self._sink.finish(Status.INVALID_ARGUMENT, "the message is of no kind that the picker knows")
        elif self._request is None:
            raise self._misconfigured("request_header_mode must be SEND")
        else:
            self._upload(self._request, kind, message)

    def _adopt(self, config: pb.ProtocolConfiguration) -> None:
        for setting, usable in (
            ("request_body_mode", _REQUEST_MODES),
            ("response_body_mode", _RESPONSE_MODES),
        ):
            if (mode := getattr(config, setting)) not in usable:
                name = pb.BodySendMode.Name(mode) if mode in pb.BodySendMode.values() else mode
                choices = " or ".join(map(pb.BodySendMode.Name, usable))
                raise self._misconfigured(f"{setting} is {name}; set it to {choices}")
        self._duplex = config.request_body_mode == pb.FULL_DUPLEX_STREAMED
        self._response_mode = config.response_body_mode

    def _upload(self, request: Request, kind: str, message: pb.ProcessingRequest) -> None:
        if self._processor.honour_subset and message.HasField("metadata_context"):
            subset = headers.subset_hint(message.metadata_context)
            request.subset = request.subset if subset is None else subset

        if kind == "request_headers":
            self._chunks = []
            self._tunnel = not message.request_headers.end_of_stream and _upgrades(request)
            if self._tunnel and not self._duplex:
                raise self._misconfigured("a WebSocket needs request_body_mode FULL_DUPLEX_STREAMED")
            if message.request_headers.end_of_stream or self._tunnel:
                self._route(request, None)
                return
            self._processor.uploads[self] = request.arrived
            length = request.headers.get("content-length", "")
            self._check_size(int(length) if length.isdecimal() and len(length) < 20 else 0)
            if not self._duplex:
                # The owned headers go now, in case the proxy gives up on us and lets the request through.
                self._sink.send(replies.proceed("request_headers", remove=headers.OWNED))
        elif kind == "request_body" and self._chunks is not None:
            self._piece(message.request_body.body, message.request_body.end_of_stream)
        elif kind == "request_body" and self._tunnel:
            piece = message.request_body
            self._sink.send(wire.streamed_body(wire.REQUEST_BODY, piece.body, piece.end_of_stream))
        elif kind == "request_trailers":
            if self._chunks is None:
                self._sink.send(replies.REQUEST_TRAILERS)
            elif self._duplex:
                self._route(request, self._chunks, end=False)
            else:
                raise self._refused(Code.BAD_REQUEST, "the request has trailers but no body")

    def _piece(self, data: bytes, end: bool) -> None:
        assert self._request is not None and self._chunks is not None
        # Envoy ends a body with an empty piece. Left out, it lets `join` return a lone piece uncopied.
        if data:
            self._buffer(self._chunks, data)
        if end or not self._duplex:
            self._route(self._request, self._chunks, end=end)

    def _buffer(self, chunks: list[bytes], data: bytes) -> None:
        processor = self._processor
        if chunks and len(chunks[-1]) + len(data) < _LEAST_CHUNK:
            # Held one by one, tiny chunks would take many times the bytes that they count for.
            chunks[-1] += data
        else:
            chunks.append(data)
        self._buffered += len(data)
        processor.buffered_bytes += len(data)
        self._check_size(self._buffered)
        if processor.buffered_bytes > processor.max_buffered_bytes:
            message = (
                f"uploads and queued requests exceed --max-buffered-bytes ({processor.max_buffered_bytes})"
            )
            # Under a name, the error and this frame would be a cycle that keeps the whole upload.
            raise self._recorded(Rejected.for_now(Code.UNAVAILABLE, message, "saturated"))

    def _check_size(self, size: int) -> None:
        if size > (limit := self._processor.max_request_bytes):
            raise self._refused(Code.TOO_LARGE, f"the request body exceeds --max-request-bytes ({limit})")

    def _route(self, request: Request, chunks: list[bytes] | None, *, end: bool = True) -> None:
        """Takes a whole request. `chunks` is None if its headers ended it, and `end` is false if trailers do."""
        self._chunks = None
        self._processor.uploads.pop(self, None)
        self._begin(self._submit(request, chunks, end))

    def _begin(self, steps: Steps[None]) -> None:
        self._work = self._guarded(steps)
        self._processor.backlog.start(self._work)

    def _guarded(self, steps: Steps[None]) -> Steps[None]:
        """These may run on another stream's turn, and must not harm that one."""
        try:
            yield from steps
        except Exception:
            log.exception("cannot forward a request")
            self._sink.finish(Status.INTERNAL, "the picker failed; see its log")
        if self._half_closed:
            self.half_close()

    def _submit(self, request: Request, chunks: list[bytes] | None, end: bool) -> Steps[None]:
        router, body = self._processor.router, None
        if chunks is not None:
            body = yield from joined(chunks)
            chunks.clear()
        try:
            yield from reading(request, body or b"", self._processor.apis)
        except Rejected as error:
            router.refused(request, error)
            self._refuse(error)
            return
        result = router.submit(request, partial(self._placed, body, end))
        if isinstance(result, Ticket):
            self._ticket = result
        else:
            self._placed(body, end, result)

    def _placed(self, body: bytes | None, end: bool, result: Booking | Rejected) -> None:
        self._ticket = None
        if isinstance(result, Rejected):
            self._refuse(result)
        else:
            self._booking = result
            self._begin(self._forward(result, body, end))

    def _forward(self, booking: Booking, body: bytes | None, end: bool) -> Steps[None]:
        request, send = booking.request, self._sink.send
        changed = request.target_model != request.model
        if changed and body is not None:
            body = yield from setting_model(body, request.target_model)
            request.body_bytes = len(body)
        if body is None:
            send(self._routed("request_headers", booking))
        elif not self._duplex:
            send(self._routed("request_body", booking, end, body if changed else None))
        else:
            send(self._routed("request_headers", booking, end))
            self._echoing, view = True, memoryview(body)
            for start in range(0, len(body) or int(end), PIECE_BYTES):
                stop = start + PIECE_BYTES
                send(wire.streamed_body(wire.REQUEST_BODY, view[start:stop], end and stop >= len(body)))
                if len(body) > SMALL_BODY:
                    yield
            if not end:
                send(replies.REQUEST_TRAILERS)
        self._drop_upload()

    def _routed(
        self, phase: replies.Phase, booking: Booking, end: bool = True, body: bytes | None = None
    ) -> bytes:
        processor, request = self._processor, booking.request
        destination = ",".join(booking.route.addresses())
        fields = {**booking.route.headers, processor.destination_key: destination}
        remove = [name for name in headers.OWNED if name not in fields]
        remove += filter(request.headers.__contains__, headers.CONTROL)
        if not request.headers.get("x-request-id"):
            fields["x-request-id"] = request.id
        # Over HTTP/1.1, a length would rule out the trailers that follow.
        if request.body_bytes and (end or "content-length" in request.headers):
            fields["content-length"] = str(request.body_bytes)
        if request.target_model != request.model or (not request.body_bytes and asks_for_models(request)):
            # A compressed response cannot be edited.
            remove.append("accept-encoding")

        namespace, key = processor.metadata_namespace, processor.destination_key
        if processor.emit_scores:
            scores = {key: destination, f"{headers.DESTINATION}-scores": _scores(booking)}
            metadata = replies.metadata(namespace, scores)
        else:
            metadata = replies.destination(namespace, key, destination)
        return replies.proceed(phase, fields, remove, body, metadata)

    def _responding(self) -> Response:
        if self._response is None:
            if self._echoing and self._work is not None:
                # The model server has answered early, and may still want the rest of the body.
                finish(self._work)
            self._drop_upload()
            self._response = Response(self._sink, self._response_mode, self._processor.router, self._booking)
        return self._response

    def _refuse(self, error: Rejected) -> None:
        self._sink.send(replies.refuse(error))
        self._sink.finish()
        self._release()

    def _refused(self, code: Code, message: str) -> Rejected:
        return self._recorded(Rejected(code, message))

    def _recorded(self, error: Rejected) -> Rejected:
        self._processor.router.refused(self._request or Request(), error)
        return error

    def _misconfigured(self, fault: str) -> Rejected:
        return self._refused(Code.INTERNAL, f"the proxy's ext_proc filter cannot work as it is set: {fault}")

    def _drop_upload(self) -> None:
        if self._work is not None:
            self._processor.backlog.drop(self._work)
            self._work = None
        if self._ticket is not None:
            self._processor.router.flow.cancel(self._ticket)
            self._ticket = None
        self._processor.uploads.pop(self, None)
        self._processor.buffered_bytes -= self._buffered
        self._chunks, self._buffered = None, 0

    def _release(self) -> None:
        self._drop_upload()
        if self._response is not None:
            self._response.close()
        elif self._booking is not None:
            self._booking.release(complete=False)


def _upgrades(request: Request) -> bool:
    """Whether it opens a WebSocket or the like. Envoy shows HTTP/2's form as HTTP/1.1's."""
    get = request.headers.get
    return bool(get("upgrade")) and get(":method") == "GET" and "upgrade" in get("connection", "").lower()


def _scores(booking: Booking) -> dict[str, float]:
    """The totals of the profile that chose the destination."""
    for run in booking.decision.runs:
        if booking.route.targets[0] in run.picked:
            return {endpoint.address: total for endpoint, total in zip(run.scored, run.totals, strict=True)}
    return {}
