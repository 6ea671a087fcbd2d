"""One HTTP exchange as the proxy shows it: a state machine that takes messages and queues replies.

`phases` lists its states. This part reads the messages, and its base, `Routing`, acts on a whole request.
Once the response begins, `Response` handles the messages.

It never ends the stream while the exchange is alive. In full duplex, Envoy would drop what it had already
sent us and still tell the client that all was well.
"""

from google.protobuf.message import DecodeError

from epp._proto import ext_proc_pb2 as pb
from epp.apis.steps import finish
from epp.core.errors import Code, Rejected
from epp.core.types import Request
from epp.extproc import headers, messages, replies, wire
from epp.extproc.phases import Phase
from epp.extproc.response import Response, new_response
from epp.extproc.routing import Routing
from epp.extproc.shared import Shared
from epp.extproc.transport.interface import Sink, Status
from epp.extproc.wire import token_layout

PROCESS = "/envoy.service.ext_proc.v3.ExternalProcessor/Process"


class Processor(Shared):
    """The ext_proc service. Calling it begins an exchange."""

    def __call__(self, sink: Sink) -> "Exchange":
        return Exchange(self, sink)


class Exchange(Routing):
    __slots__ = ()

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
            elif self.phase is not Phase.ENDED:
                self._dispatch(messages.decode(message))
        except DecodeError:
            self._sink.finish(Status.INVALID_ARGUMENT, "the message is not a ProcessingRequest")
        except Rejected as error:
            self._refuse(error)

    def _dispatch(self, message: messages.Message) -> None:
        kind, envelope = message.kind, message.envelope
        if kind == "request_headers":
            if self.phase is not Phase.NEW:
                return
            clock, ignored = self._processor.router.clock, self._processor.ignored_headers
            self._request = headers.new_request(message.fields, clock(), ignored)
            self._request.fallbacks = envelope.fallbacks
        if envelope.fault:
            raise self._misconfigured(envelope.fault)
        if envelope.body_modes:
            request_mode, self._response_mode = envelope.body_modes
            self._duplex = request_mode == pb.FULL_DUPLEX_STREAMED

        if kind == "response_headers":
            had_prompts = self._request is not None and self._request.prompts
            self._responding().headers(message.fields, envelope.served, message.end)
            if had_prompts and self.phase is Phase.RESPONDING:
                self._held.keep(self._request)
        elif kind == "response_body":
            self._responding().body(message.data, message.end)
        elif kind == "response_trailers":
            self._responding().trailers(message.fields)
        elif kind is None:
            self._sink.finish(Status.INVALID_ARGUMENT, "the message is of no kind that the picker knows")
        elif self._request is None:
            raise self._misconfigured("request_header_mode must be SEND")
        else:
            self._on_request_message(self._request, message)

    def _on_request_message(self, request: Request, message: messages.Message) -> None:
        if message.envelope.subset is not None and self._processor.honour_subset:
            request.subset = message.envelope.subset

        if message.kind == "request_headers":
            self._on_request_headers(request, message.end)
        elif message.kind == "request_body":
            if self.phase is Phase.UPLOADING:
                self._on_upload_chunk(message.data, message.end)
            elif self._tunnel:
                self._sink.send(wire.streamed_body(wire.REQUEST_BODY, message.data, message.end))
        elif self.phase is not Phase.UPLOADING:
            self._sink.send(replies.REQUEST_TRAILERS)
        elif self._duplex:
            self._begin_routing(has_body=True, end=False)
        else:
            raise self._reported(Rejected(Code.BAD_REQUEST, "the request has trailers but no body"))

    def _on_request_headers(self, request: Request, end: bool) -> None:
        if self._processor.turns_away(request.objective):
            self.shed()
            return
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
            # Headers that only the picker may set are removed now, in case the proxy later fails open.
            self._sink.send(replies.proceed("request_headers", remove=headers.OWNED))

    def _on_upload_chunk(self, data: bytes, end: bool) -> None:
        # Envoy ends a body with an empty chunk. Leaving that out lets a lone chunk be used uncopied.
        if data:
            self._held.add(data)
            self._check_size(self._held.body_bytes)
            if (budget := self._processor.budget).total > budget.limit:
                message = f"open requests and unread responses exceed --max-buffered-bytes ({budget.limit})"
                # In a variable, the error would form a cycle with this frame, and keep the whole upload.
                raise self._reported(Rejected.for_now(Code.UNAVAILABLE, message, "saturated"))
        if end or not self._duplex:
            self._begin_routing(has_body=True, end=end)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._processor.max_request_bytes):
            message = f"the request body exceeds --max-request-bytes ({limit})"
            raise self._reported(Rejected(Code.TOO_LARGE, message))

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

    def _misconfigured(self, fault: str) -> Rejected:
        message = f"the proxy's ext_proc filter cannot work as it is set: {fault}"
        return self._reported(Rejected(Code.INTERNAL, message))
