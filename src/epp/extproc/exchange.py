"""One HTTP exchange as the proxy shows it: a state machine that takes messages and queues replies.

`phases` lists its states. Once the response begins, `Response` handles the messages.

It never ends the stream while the exchange is alive. In full duplex, Envoy would drop what it had already
sent us and still tell the client that all was well.
"""

import logging
from functools import partial

from google.protobuf.message import DecodeError

from epp._proto import ext_proc_pb2 as pb
from epp.apis.parse import reading
from epp.apis.steps import SMALL_BODY, Steps, finish, joined
from epp.core.booking import Booking
from epp.core.errors import Code, Rejected
from epp.core.types import Request, Ticket
from epp.extproc import headers, replies, wire
from epp.extproc.arrivals import OVERLOADED, early_priority
from epp.extproc.budget import Holding
from epp.extproc.destination import destination_reply, edited_body, with_usage
from epp.extproc.gateways import guess_path
from epp.extproc.phases import TRANSITIONS, WORKING, Phase
from epp.extproc.response import Response, new_response
from epp.extproc.shared import Shared
from epp.extproc.transport.interface import Sink, Status
from epp.extproc.wire import token_layout

log = logging.getLogger(__name__)

PROCESS = "/envoy.service.ext_proc.v3.ExternalProcessor/Process"

_OVERLOADED_REPLY = replies.refuse(OVERLOADED)


class Processor(Shared):
    """The ext_proc service. Calling it begins an exchange."""

    def __call__(self, sink: Sink) -> "Exchange":
        return Exchange(self, sink)

    def turns_away(self, message: bytes) -> bool:
        return self.arrivals is not None and self.arrivals.turns_away(message, self.router.store.models)


class Exchange:
    __slots__ = (
        "_booking",
        "_duplex",
        "_half_closed",
        "_held",
        "_processor",
        "_request",
        "_response",
        "_response_mode",
        "_sink",
        "_ticket",
        "_tunnel",
        "_work",
        "phase",
    )

    _read = staticmethod(reading)

    def __init__(self, processor: Processor, sink: Sink) -> None:
        processor.open_streams += 1
        self._processor = processor
        self._sink = sink
        self.phase = Phase.NEW
        # A proxy that names no modes is set up for upstream's picker, which knows only full duplex.
        self._duplex = True
        self._response_mode: int = pb.FULL_DUPLEX_STREAMED
        self._request: Request | None = None
        self._held = Holding(processor.budget)
        self._tunnel = False
        """A WebSocket or the like: the client sends nothing until it is answered, so its bytes pass as they come."""
        self._half_closed = False
        self._work: Steps[None] | None = None
        self._ticket: Ticket | None = None
        self._booking: Booking | None = None
        self._response: Response | None = None

    def receive(self, message: bytes) -> None:
        if (response := self._response) is not None:
            # Nearly every message is a token that needs no editing.
            if (reader := response.unedited) is not None and (
                layout := token_layout(message[:6], len(message))
            ):
                stop, after, head = layout
                if message.startswith(after, stop):
                    self._sink.send(head + (data := message[6:stop]))
                    reader.feed(data)
                    return
            if (chunk := wire.response_chunk(message)) is not None:
                response.body(*chunk)
                return
        try:
            if self.phase is Phase.UPLOADING and (chunk := wire.request_chunk(message)) is not None:
                self._on_upload_chunk(*chunk)
            elif self.phase is Phase.NEW and self._processor.turns_away(message):
                self.shed()
            elif self.phase is not Phase.ENDED:
                self._dispatch(pb.ProcessingRequest.FromString(message))
        except DecodeError:
            self._sink.finish(Status.INVALID_ARGUMENT, "the message is not a ProcessingRequest")
        except Rejected as error:
            self._refuse(error)

    def half_close(self) -> None:
        """The proxy will send no more. A request that is being worked on still gets its replies first.

        From NGINX this says that the request is whole, so it may wait. From the others, that the client left.
        """
        self._half_closed = True
        if self.phase not in WORKING and not (self._ticket and self._ticket.request.unseen):
            self._end()
            self._sink.finish()

    def start(self) -> None:
        assert self._work is not None
        self._processor.backlog.start(self._work)

    def shed(self) -> None:
        arrivals = self._processor.arrivals
        self._refuse(self._recorded(OVERLOADED) if arrivals and arrivals.wants_sample() else OVERLOADED)

    def expire(self) -> None:
        message = f"the request body took longer than --upload-timeout ({self._processor.upload_timeout:g}s)"
        self._refuse(self._recorded(Rejected(Code.UPLOAD_TIMEOUT, message)))

    def close(self) -> None:
        self._processor.open_streams -= 1
        self._end()

    def _enter(self, phase: Phase) -> None:
        """Moves to a phase. An exchange that has ended stays so: the transport may close it during any send."""
        if phase in TRANSITIONS[self.phase]:
            self.phase = phase
        elif self.phase is not Phase.ENDED:
            raise RuntimeError(f"an exchange cannot go from {self.phase.name} to {phase.name}")

    def _dispatch(self, message: pb.ProcessingRequest) -> None:
        kind = message.WhichOneof("request")
        if kind == "request_headers":
            if self.phase is not Phase.NEW:
                return
            fields, processor = headers.as_dict(message.request_headers.headers), self._processor
            self._request = headers.new_request(fields, processor.router.clock(), processor.ignored_headers)
            self._request.fallbacks = headers.fallbacks_wanted(message)
        if message.HasField("protocol_config"):
            if fault := headers.unusable_mode(config := message.protocol_config):
                raise self._misconfigured(fault)
            self._duplex = config.request_body_mode == pb.FULL_DUPLEX_STREAMED
            self._response_mode = config.response_body_mode
        if message.observability_mode:
            raise self._misconfigured("observability_mode is on, so the picker's choice would be ignored")

        if kind == "response_headers":
            served = headers.served_endpoint(message)
            fields = headers.as_dict(message.response_headers.headers)
            had_prompts = self._request is not None and self._request.prompts
            self._responding().headers(fields, served, message.response_headers.end_of_stream)
            if had_prompts and self.phase is Phase.RESPONDING:
                self._held.keep(self._request)
        elif kind == "response_body":
            self._responding().body(message.response_body.body, message.response_body.end_of_stream)
        elif kind == "response_trailers":
            self._responding().trailers(headers.as_dict(message.response_trailers.trailers))
        elif kind is None:
            self._sink.finish(Status.INVALID_ARGUMENT, "the message is of no kind that the picker knows")
        elif self._request is None:
            raise self._misconfigured("request_header_mode must be SEND")
        else:
            self._on_request_message(self._request, kind, message)

    def _on_request_message(self, request: Request, kind: str, message: pb.ProcessingRequest) -> None:
        if self._processor.honour_subset and message.HasField("metadata_context"):
            subset = headers.subset_hint(message.metadata_context)
            request.subset = request.subset if subset is None else subset

        if kind == "request_headers":
            self._on_request_headers(request, message.request_headers.end_of_stream)
        elif kind == "request_body":
            data, end = message.request_body.body, message.request_body.end_of_stream
            if self.phase is Phase.UPLOADING:
                self._on_upload_chunk(data, end)
            elif self._tunnel:
                self._sink.send(wire.streamed_body(wire.REQUEST_BODY, data, end))
        elif self.phase is not Phase.UPLOADING:
            self._sink.send(replies.REQUEST_TRAILERS)
        elif self._duplex:
            self._begin_routing(has_body=True, end=False)
        else:
            raise self._recorded(Rejected(Code.BAD_REQUEST, "the request has trailers but no body"))

    def _on_request_headers(self, request: Request, end: bool) -> None:
        self._tunnel = not end and headers.is_upgrade(request)
        if self._tunnel and not self._duplex:
            raise self._misconfigured("a WebSocket needs request_body_mode FULL_DUPLEX_STREAMED")
        if end or self._tunnel:
            self._begin_routing(has_body=False, end=True)
            return
        self._enter(Phase.UPLOADING)
        self._processor.uploads[self] = request.arrived
        length = request.headers.get("content-length", "")
        self._check_size(int(length) if length.isdecimal() and len(length) < 20 else 0)
        if not self._duplex:
            # The owned headers go now, in case the proxy gives up on us and lets the request through.
            self._sink.send(replies.proceed("request_headers", remove=headers.OWNED))

    def _on_upload_chunk(self, data: bytes, end: bool) -> None:
        # Envoy ends a body with an empty chunk. Leaving that out lets `join` return a lone chunk uncopied.
        if data:
            self._held.add(data)
            self._check_size(self._held.body_bytes)
            if (budget := self._processor.budget).total > budget.limit:
                message = f"open requests and unread responses exceed --max-buffered-bytes ({budget.limit})"
                # In a variable, the error would form a cycle with this frame, and keep the whole upload.
                raise self._recorded(Rejected.for_now(Code.UNAVAILABLE, message, "saturated"))
        if end or not self._duplex:
            self._begin_routing(has_body=True, end=end)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._processor.max_request_bytes):
            message = f"the request body exceeds --max-request-bytes ({limit})"
            raise self._recorded(Rejected(Code.TOO_LARGE, message))

    def _begin_routing(self, *, has_body: bool, end: bool) -> None:
        """The whole request is here. `end` is false if trailers follow its body."""
        self._enter(Phase.READING)
        processor, request = self._processor, self._request
        assert request is not None
        processor.uploads.pop(self, None)
        self._work = self._job(self._route(has_body, end))
        if processor.arrivals is None:
            self.start()
        else:
            processor.arrivals.add(
                self, early_priority(request, self._held.chunks, processor.router.store.models)
            )

    def _job(self, steps: Steps[None]) -> Steps[None]:
        """Makes steps fit for the backlog, where a failure must end this stream and no other."""
        try:
            yield from steps
        except Exception:
            log.exception("cannot forward a request")
            self._sink.finish(Status.INTERNAL, "the picker failed; see its log")
            self._end()
        if self._half_closed:
            self.half_close()

    def _route(self, has_body: bool, end: bool) -> Steps[None]:
        router, request = self._processor.router, self._request
        assert request is not None
        body = (yield from joined(self._held.chunks)) if has_body else None
        self._held.chunks.clear()
        if not request.path:
            request.path = guess_path(body or b"", self._processor.apis)
        try:
            yield from self._read(request, body or b"", self._processor.apis)
        except Rejected as error:
            self._refuse(self._recorded(error))
            return
        if request.body_bytes > SMALL_BODY:
            yield
        if not router.store.endpoints and (listing := self._processor.last_models.reply(request)):
            self._sink.send(listing)
            self._sink.finish()
            self._end()
            return
        result = router.submit(request, partial(self._on_left_queue, body, end))
        if isinstance(result, Ticket):
            self._enter(Phase.QUEUED)
            self._ticket = result
        else:
            self._record_result(result)
            yield from self._answer(result, body, end)

    def _on_left_queue(self, body: bytes | None, end: bool, result: Booking | Rejected) -> None:
        """Called deep inside another stream's work, or a scrape, so the replies wait for the backlog's turn."""
        self._record_result(result)
        self._work = self._job(self._answer(result, body, end))
        self._processor.backlog.start_later(self._work)

    def _record_result(self, result: Booking | Rejected) -> None:
        self._enter(Phase.PLACED)
        self._ticket = None
        if isinstance(result, Booking):
            self._booking = result
            if self._processor.router.flow.evictor and result.request.priority < 0:
                result.evict = self._evict

    def _evict(self, error: Rejected) -> bool:
        """Called deep inside another stream's work, so the request ends in the backlog's turn."""
        if can := self._can_evict():
            self._processor.backlog.call_soon(partial(self._end_evicted, error))
        return can

    def _can_evict(self) -> bool:
        """Whether the client can be told. A response that has begun is never just cut short."""
        if self._response is not None:
            return self._response.between_events()
        return self.phase is Phase.FORWARDED and not (self._tunnel or self._half_closed)

    def _end_evicted(self, error: Rejected) -> None:
        if self._booking is not None and self._can_evict():
            self._booking.request.evicted = True
            if self._response is not None:
                self._sink.send(wire.streamed_body(wire.RESPONSE_BODY, replies.error_event(error), False))
            self._refuse(error)

    def _answer(self, result: Booking | Rejected, body: bytes | None, end: bool) -> Steps[None]:
        """Gives the proxy the refusal, or the destination and the body."""
        request, send, options = self._request, self._sink.send, self._processor
        assert request is not None
        if request.unseen:
            options.gateway.check_unseen(request, options.router.policy, result)
        if isinstance(result, Rejected):
            self._refuse(result)
            return
        rewritten = request.target_model != request.model or result.route.priority is not None
        if rewritten and body is not None:
            body = yield from edited_body(body, result, options)
        if options.force_usage and body is not None:
            duplex, sent = self._response_mode == pb.FULL_DUPLEX_STREAMED, body
            body = yield from with_usage(body, result, options, sees_response=duplex)
            rewritten |= body is not sent
        if body is None:
            send(destination_reply("request_headers", result, options, end))
        elif not self._duplex:
            send(destination_reply("request_body", result, options, end, body if rewritten else None))
        else:
            send(destination_reply("request_headers", result, options, end))
            self._enter(Phase.ECHOING)
            for piece in replies.pieces(wire.REQUEST_BODY, body, end):
                send(piece)
                if len(body) > SMALL_BODY:
                    yield
            if not end:
                send(replies.REQUEST_TRAILERS)
        self._enter(Phase.FORWARDED)
        self._drop_request()
        # A response that will not be seen has yet to be predicted, from the prompt.
        if self.phase is Phase.FORWARDED and not request.unseen:
            result.forwarded()
            self._held.keep(request)

    def _responding(self) -> Response:
        if self._response is None:
            if self.phase is Phase.ECHOING and self._work is not None:
                # The model server has answered early, and may still want the rest of the body.
                finish(self._work)
            if self.phase is not Phase.FORWARDED:
                self._drop_request()
            self._enter(Phase.RESPONDING)
            self._response = new_response(
                self._sink, self._response_mode, self._processor.router, self._booking
            )
        return self._response

    def _refuse(self, error: Rejected) -> None:
        if self._request is not None and headers.is_grpc(self._request.headers):
            self._sink.send(replies.refuse_call(error))
        else:
            self._sink.send(_OVERLOADED_REPLY if error is OVERLOADED else replies.refuse(error))
        self._sink.finish()
        self._end()

    def _recorded(self, error: Rejected) -> Rejected:
        """Tells the router of a refusal that it did not make itself."""
        self._processor.router.refused(self._request or Request(), error)
        return error

    def _misconfigured(self, fault: str) -> Rejected:
        message = f"the proxy's ext_proc filter cannot work as it is set: {fault}"
        return self._recorded(Rejected(Code.INTERNAL, message))

    def _drop_request(self) -> None:
        """Lets go of the request's body, its place in the queue and any work on it."""
        processor = self._processor
        if self._work is not None:
            if processor.arrivals is not None:
                processor.arrivals.discard(self)
            processor.backlog.drop(self._work)
            self._work = None
        if self._ticket is not None:
            processor.router.flow.cancel(self._ticket)
            self._ticket = None
        processor.uploads.pop(self, None)
        self._held.drop_body()

    def _end(self) -> None:
        phase, self.phase = self.phase, Phase.ENDED
        self._held.keep(None)
        if self._response is not None:
            self._response.close()
            return
        self._drop_request()
        if phase is Phase.FORWARDED and self._booking is not None and self._booking.request.unseen:
            booking, self._booking = self._booking, None
            self._processor.unseen.hold(booking)
        elif self._booking is not None:
            self._booking.release(complete=False)
