"""Bodies of the gRPC model APIs."""

from contextlib import suppress

from epp.apis.grpc.frames import MAX_MESSAGE_BYTES, FrameReader
from epp.apis.grpc.response import grpc_reader
from epp.apis.parse import read_body
from epp.apis.table import APIS
from epp.core.errors import Rejected
from epp.core.types import Request
from tests.fuzz.target import cut, target
from tests.support.grpc_models import frame, generate, http_body, vertex_request, vllm_stream
from tests.support.routing import make_router, route

GRPC_APIS = [api for api in APIS.values() if api.grpc]
ROUTER, RECORDER = make_router("127.0.0.1:1")
SEEDS = [
    frame(generate(mm_inputs={"mm_placeholders": [{"offset": 1}], "mm_hashes": ["h"]})),
    frame(vertex_request(b'{"model":"m","input":"hi","stream":true}')),
    b"".join(map(frame, vllm_stream(3))) + frame(b"gzip", compressed=True),
    frame(http_body(b'{"choices":[{"text":"a"}],"usage":{"prompt_tokens":3}}')) * 2,
]


def messages_in(data):
    """The reference, which has the whole body at once."""
    while len(data) >= 5:
        end = 5 + int.from_bytes(data[1:5])
        if data[0] or end - 5 > MAX_MESSAGE_BYTES:
            yield None
        elif end <= len(data):
            yield data[5:end]
        data = data[end:]


def read_response(api, pieces):
    booking = route(ROUTER, Request(api=api.name, stream=True))
    booking.respond(200)
    reader = grpc_reader(booking, ROUTER.responses, api, timed=True)
    for piece in pieces:
        reader.feed(piece)
    reader.release(ended=True)
    assert booking.response_bytes == sum(map(len, pieces))
    RECORDER.bookings.clear()
    RECORDER.ended.clear()
    return booking.lease.usage, booking.lease.status


@target(SEEDS, [frame(b""), b"\0\0\0\0\x02", b"\x01\0\0\0\x01", b"\xff\xff\xff\xff", b"\x12\x05error"])
def grpc_frames(data):
    """A request is read or refused. A response never raises, and says the same wherever it is cut."""
    frames, pieces = FrameReader(), cut(data)
    assert [message for piece in pieces for message in frames.feed(piece)] == list(messages_in(data))
    for api in GRPC_APIS:
        with suppress(Rejected):
            read_body(Request(path=api.paths[0], headers={"content-type": "application/grpc"}), data)
        assert read_response(api, pieces) == read_response(api, [data])
