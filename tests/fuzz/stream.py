"""The ext_proc messages of one exchange."""

import json
from contextlib import suppress
from random import Random

from google.protobuf.message import DecodeError

from epp._proto import ext_proc_pb2 as pb
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.types import Endpoint
from epp.extproc import messages, wire
from epp.extproc.exchange import Processor
from epp.extproc.transport.interface import Status
from epp.telemetry.logs import RequestLog
from epp.telemetry.metrics import Telemetry
from tests.fuzz.bodies import EVENTS, REQUESTS, WORDS
from tests.fuzz.target import cut, no_errors_logged, target
from tests.support.ext_proc import SSE, Stream, body, headers


def served_by(message, address):
    message.metadata_context.filter_metadata["envoy.lb"]["x-gateway-destination-endpoint-served"] = address
    return message


CHUNKS = [
    *(body(phase, b"x" * size, size == 0) for phase in ("request", "response") for size in (0, 5, 200)),
    served_by(body("response", b"y" * 200), "127.0.0.1:1"),
    pb.ProcessingRequest(
        request_headers={"headers": {"headers": [{"key": "A", "raw_value": b"z" * n} for n in (0, 3, 130)]}},
        protocol_config={},
    ),
]


@target([message.SerializeToString() for message in CHUNKS], [b"\x10\x01", b"\x42\x00", b"\x0a\x00"])
def chunks(data):
    """The short cuts agree with protobuf's own decoder."""
    try:
        message = pb.ProcessingRequest.FromString(data)
    except DecodeError:
        message = None
    with suppress(DecodeError):
        assert messages.decode(data) == (message and messages.decode_in_full(message))
    for kind, read in (("response_body", wire.response_chunk), ("request_body", wire.request_chunk)):
        if (chunk := read(data)) is not None and message is not None:
            piece = getattr(message, kind)
            assert (message.WhichOneof("request"), piece.body, piece.end_of_stream) == (kind, *chunk)
    end = len(data) % 2 == 1
    reply = pb.ProcessingResponse.FromString(wire.streamed_body(wire.RESPONSE_BODY, data, end))
    piece = reply.response_body.response.body_mutation.streamed_response
    assert (piece.body, piece.end_of_stream) == (data, end)


STORE = Datastore("pool")
STORE.set_endpoints(Endpoint(f"e{port}", "127.0.0.1", port) for port in (1, 2, 3))
OBSERVERS = [Telemetry(STORE, lambda: 1.0, schemes=["gie", "llm-d", "v0.5"], staleness=2.0), RequestLog()]
ROUTER = build_router(STORE, lambda: 1.0, Random(1), observers=OBSERVERS).router
PART = b"\xfe\xfd"


def script(path, request, response, extra=()):
    asked = headers("request", {":path": path, ":method": "POST", **dict(extra)})
    answered = served_by(headers("response", SSE), "127.0.0.1:2")
    return PART.join([asked.SerializeToString(), request, answered.SerializeToString(), response])


@target(
    [
        *(script(f"/v1/{api}", request, EVENTS[0]) for api, request in REQUESTS.items()),
        script("/v1/responses", REQUESTS["responses"], EVENTS[2], {"x-gateway-model-name-rewrite": "b"}),
        script("/v1/models", b"", b'{"data":[{"id":"m"}]}', {":method": "GET"}),
        script("/ws", b"hi", b"hi", {":method": "GET", "upgrade": "websocket", "connection": "upgrade"}),
        PART.join(message.SerializeToString() for message in CHUNKS),
    ],
    [PART, *WORDS, b"content-length", b"content-encoding", b'data: {"error":{"code":500}}\n\n'],
)
def exchange(data):
    """Any messages leave nothing held. Taken as headers and bodies, the bodies come out as they went in."""
    parts, processor = data.split(PART), Processor(ROUTER, max_request_bytes=2000)
    with no_errors_logged():
        Stream(processor).feed(*parts).close()
        if len(parts) == 4:
            _in_order(Stream(processor), *parts)
    assert (processor.open_streams, processor.budget.total, processor.uploads) == (0, 0, {})
    assert [endpoint.inflight for endpoint in STORE.endpoints] == [0, 0, 0]


def _in_order(stream, asked, request, answered, response):
    try:
        opening = [pb.ProcessingRequest.FromString(text) for text in (asked, answered)]
    except DecodeError:
        opening = []
    kinds = [message.WhichOneof("request") for message in opening]
    if kinds == ["request_headers", "response_headers"] and not any(
        message.HasField("protocol_config") or getattr(message, kind).end_of_stream
        for message, kind in zip(opening, kinds, strict=True)
    ):
        for message, phase, text in zip(opening, ("request", "response"), (request, response), strict=True):
            stream.feed(message, *(body(phase, piece) for piece in cut(text)), body(phase, b"", True))
        if refusals := stream.of_kind("immediate_response"):
            assert stream.status is Status.OK
            assert json.loads(refusals[0].body)["error"]["message"]
        else:
            assert stream.status is None
            if b"name-rewrite" not in asked.lower() and b"/v1/models" not in asked:
                assert (stream.forwarded("request"), stream.forwarded("response")) == (request, response)
    stream.close()
