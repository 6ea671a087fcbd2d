"""Both transports give the state machine's own replies, however the bytes are cut and interleaved."""

import json
import time
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp._proto import ext_proc_pb2 as pb
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.types import Endpoint
from epp.extproc.exchange import PROCESS, Processor
from epp.extproc.transport import grpcio, nghttp2
from epp.extproc.transport.interface import Status
from epp.extproc.transport.nghttp2.connection import Connection
from epp.extproc.transport.nghttp2.library import PATH_VARIABLE
from epp.tools.testbed.fetch import tool
from tests.support.grpc_wire import Client, Served, framed


def processor():
    store = Datastore()
    router = build_router(store, time.monotonic, Random(0)).router
    store.set_endpoints([Endpoint("only", "127.0.0.1", 8000)])
    return Processor(router)


@pytest.fixture(scope="module")
def servers():
    with pytest.MonkeyPatch.context() as patch:
        if not nghttp2.available():
            patch.setenv(PATH_VARIABLE, str(tool("libnghttp2")))
        # The kernel joins up writes that the server is slow to read, so the reads are cut too.
        rng, whole = Random(0), Connection.get_buffer
        sizes = [1, 2, 5, 9, 14, 100, 1000, 16393, 1 << 20]
        patch.setattr(Connection, "get_buffer", lambda *args: whole(*args)[: rng.choice(sizes)])
        with (
            Served(grpcio.start, methods={PROCESS: processor()}) as portable,
            Served(nghttp2.start, methods={PROCESS: processor()}) as fast,
        ):
            yield portable, fast


def cut(rng, data, largest):
    pieces = []
    while data:
        size = rng.choice([0, 1, 4, 5, 6, rng.randint(1, largest), largest])
        pieces.append(data[:size])
        data = data[size:]
    return pieces


def exchange(rng):
    def headers(phase, fields):
        listed = [{"key": name, "raw_value": value.encode()} for name, value in fields.items()]
        return {phase: {"headers": {"headers": listed}}}

    def body(phase, pieces):
        return [{phase: {"body": p, "end_of_stream": i == len(pieces)}} for i, p in enumerate(pieces, 1)]

    prompt = json.dumps({"model": "m", "prompt": rng.randbytes(rng.choice([0, 100, 70_000])).hex()}).encode()
    events = [b"data: %b\n\n" % rng.randbytes(rng.choice([1, 100, 9000])).hex().encode() for _ in range(6)]
    fields = [
        headers("request_headers", {":path": "/v1/completions", "x-request-id": "r"}),
        *body("request_body", cut(rng, prompt[: rng.choice([None, None, None, -1])], 60_000)),
        headers("response_headers", {":status": "200", "content-type": "text/event-stream"}),
        *body("response_body", events),
    ]
    messages = [pb.ProcessingRequest(**each).SerializeToString() for each in fields]
    if rng.random() < 0.2:
        messages.insert(rng.randrange(len(messages)), rng.choice([b"", b"\xff"]))
    return messages[: rng.choice([None, None, rng.randrange(len(messages))])]


class Recorder:
    def __init__(self, messages):
        self.replies, self.status = [], None
        call = processor()(self)
        for message in messages:
            if self.status is None:
                call.receive(message)
        if self.status is None:
            call.half_close()

    def send(self, message):
        self.replies.append(message)

    def finish(self, status=Status.OK, details=""):
        self.status = status


@settings(max_examples=40)
@given(st.integers(0, 1 << 32))
def test_the_same_replies_however_the_bytes_are_cut(servers, seed):
    rng = Random(seed)
    exchanges = [exchange(rng) for _ in range(3)]
    expected = [(each.replies, each.status) for each in map(Recorder, exchanges)]
    for served in servers:
        with Client(served.port, window=rng.choice([1000, 65535, 1 << 24])) as client:
            client.write = lambda data, send=client.write: list(map(send, cut(rng, data, 30_000)))
            streams = [client.open(PROCESS) for _ in exchanges]
            left = {
                stream: cut(rng, b"".join(map(framed, messages)), 20_000)
                for stream, messages in zip(streams, exchanges, strict=True)
            }
            while left:
                stream = rng.choice(list(left))
                piece = left[stream].pop(0) if left[stream] else b""
                client.send(stream, piece, end=not left[stream])
                if not left[stream]:
                    del left[stream]
            assert [(reply.messages, reply.status) for reply in map(client.result, streams)] == expected
