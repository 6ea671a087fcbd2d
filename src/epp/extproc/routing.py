"""The half of an exchange that acts on a whole request: it has it read and placed, answers the proxy, and ends.

It owns all that a request holds: its body, its place in `Arrivals` or in the queue, and its booking.
"""

import logging
from functools import partial

from epp._proto import ext_proc_pb2 as pb
from epp.apis.parse import reading
from epp.apis.steps import SMALL_BODY, Steps, joined
from epp.core.booking import Booking
from epp.core.errors import Code, Rejected
from epp.core.queue import Ticket
from epp.core.types import Request
from epp.extproc import headers, replies, wire
from epp.extproc.arrivals import OVERLOADED, OVERLOADED_REPLY, early_priority
from epp.extproc.budget import Holding
from epp.extproc.destination import destination_reply, edited_body, with_usage
from epp.extproc.gateways import guess_path
from epp.extproc.phases import TRANSITIONS, WORKING, Phase
from epp.extproc.response import Response
from epp.extproc.shared import Shared
from epp.extproc.transport.interface import Sink, Status

log = logging.getLogger(__name__)


class Routing:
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

    def __init__(self, processor: Shared, sink: Sink) -> None:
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
        self._processor.record_shed(self._request)
        self._refuse(OVERLOADED)

    def expire(self) -> None:
        message = f"the request body took longer than --upload-timeout ({self._processor.upload_timeout:g}s)"
        self._refuse(self._reported(Rejected(Code.UPLOAD_TIMEOUT, message)))

    def close(self) -> None:
        self._processor.open_streams -= 1
        self._end()

    def _enter(self, phase: Phase) -> None:
        """Moves to a phase. An exchange that has ended stays so: the transport may close it during any send."""
        if phase in TRANSITIONS[self.phase]:
            self.phase = phase
        elif self.phase is not Phase.ENDED:
            raise RuntimeError(f"an exchange cannot go from {self.phase.name} to {phase.name}")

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
            self._refuse(self._reported(error))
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
        request, send, processor = self._request, self._sink.send, self._processor
        assert request is not None
        if request.unseen:
            processor.gateway.check_unseen(request, processor.router, result)
        if isinstance(result, Rejected):
            self._refuse(result)
            return
        rewritten = request.target_model != request.model or result.route.priority is not None
        if rewritten and body is not None:
            body = yield from edited_body(body, result, processor)
        if processor.force_usage and body is not None:
            duplex, sent = self._response_mode == pb.FULL_DUPLEX_STREAMED, body
            body = yield from with_usage(body, result, processor, sees_response=duplex)
            rewritten |= body is not sent
        if body is None:
            send(destination_reply("request_headers", result, processor, end))
        elif not self._duplex:
            send(destination_reply("request_body", result, processor, end, body if rewritten else None))
        else:
            send(destination_reply("request_headers", result, processor, end))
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

    def _refuse(self, error: Rejected) -> None:
        if self._request is not None and headers.is_grpc(self._request.headers):
            self._sink.send(replies.refuse_call(error))
        else:
            self._sink.send(OVERLOADED_REPLY if error is OVERLOADED else replies.refuse(error))
        self._sink.finish()
        self._end()

    def _reported(self, error: Rejected) -> Rejected:
        """Tells the router of a refusal that it did not make itself."""
        self._processor.router.refused(self._request or Request(), error)
        return error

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
