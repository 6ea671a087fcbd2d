"""gRPC model APIs, as lists of ext_proc messages."""

import json

import pytest

from epp._proto import ext_proc_pb2 as pb
from epp._proto import model_apis_pb2 as ours
from epp.apis.grpc.frames import MAX_MESSAGE_BYTES, FrameReader
from epp.apis.parse import read_body
from epp.core.model_rules import Rule
from epp.extproc.exchange import Processor
from epp.plugin import Outcome, Request, Usage
from tests.support.ext_proc import Stream, body, headers
from tests.support.grpc_models import (
    VERTEX,
    VLLM,
    frame,
    generate,
    http_body,
    vertex_request,
    vllm,
    vllm_stream,
)
from tests.support.routing import config_of, make_router

GRPC = {"content-type": "application/grpc"}
GENERATE = f"{VLLM}/Generate"
CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


def parsed(data, path=GENERATE, fields=GRPC):
    read_body(request := Request(path=path, headers=fields), data)
    return request


class Call:
    """A request through a picker with one endpoint."""

    def __init__(self, data, path=GENERATE, text=None):
        router, self.recorder = make_router("127.0.0.1:1", text=text)
        router.store.models.set_rewrites([Rule("all", None, (("other", None),))])
        self.stream = Stream(Processor(router, force_usage=True))
        self.stream.feed(headers("request", {":path": path, ":method": "POST", **GRPC}))
        self.stream.feed(body("request", data, True))

    def answer(self, *chunks, status="0"):
        self.stream.feed(headers("response", {":status": "200", **GRPC}))
        self.stream.feed(*(body("response", chunk) for chunk in chunks))
        if status is not None:
            trailers = {"headers": [{"key": "grpc-status", "raw_value": status.encode()}]}
            self.stream.feed(pb.ProcessingRequest(response_trailers={"trailers": trailers}))
        self.stream.close()
        assert self.stream.forwarded("response") == b"".join(chunks)
        return self.recorder.bookings[0].lease


def test_our_fields_have_vllm_s_numbers():
    for name, message in ours.DESCRIPTOR.message_types_by_name.items():
        if name not in ("PredictRequest", "HttpBody"):
            theirs = {field.name: field.number for field in getattr(vllm, name).DESCRIPTOR.fields}
            assert {field.name: field.number for field in message.fields}.items() <= theirs.items()


def test_token_ids_have_the_key_that_they_have_in_json():
    ids = list(range(40_000))
    request = parsed(frame(generate(ids, sampling_params={"max_tokens": 7, "n": 2})))
    assert request.prompts == parsed(json.dumps({"prompt": ids}).encode(), "/v1/completions", {}).prompts
    assert (request.tokenized, request.stream, request.max_tokens, request.choices) == (True, True, 7, 2)
    assert parsed(frame(vllm.GenerateRequest(text="héllo"))).prompts == ["héllo".encode()]


def test_prompts_differ_from_the_place_of_a_different_image():
    def key(digest):
        places = [{"offset": 2, "length": 2}, {"offset": 99}]
        media = {"mm_placeholders": places, "mm_hashes": [digest, "beyond the end"]}
        return parsed(frame(generate([1, 2, 9, 9], mm_inputs=media))).prompts[0]

    assert key("cat") == key("cat") != key("dog")
    assert key("cat")[:8] == key("dog")[:8] and len(key("cat")) == 16


@pytest.mark.parametrize(
    ("path", "data", "fault"),
    [
        (GENERATE, b"\0\0", "it has 2 bytes"),
        (GENERATE, frame(generate())[:-1], "announces 9 bytes, and has 8"),
        (GENERATE, frame(b"\x12\x05"), "not of the method's type"),
        (GENERATE, frame(vllm.GenerateRequest(stream=True)), "neither tokenized nor text"),
        (f"{VERTEX}/RawPredict", frame(b""), "no http_body"),
        (f"{VERTEX}/ChatCompletions", frame(vertex_request(b"{")), "not valid JSON"),
    ],
)
def test_a_broken_request_is_an_invalid_argument(path, data, fault):
    (refusal,) = Call(data, path).stream.of_kind("immediate_response")
    assert refusal.grpc_status.status == 3 and fault in refusal.body.decode()
    assert "content-type" not in [option.header.key for option in refusal.headers.set_headers]


@pytest.mark.parametrize(
    ("path", "data"),
    [
        (GENERATE, frame(generate())),
        (GENERATE, frame(b"gzip", compressed=True)),
        (GENERATE, frame(b"\xff" * (MAX_MESSAGE_BYTES + 1))),
        (f"{VLLM}/HealthCheck", frame(b"")),
        (f"{VERTEX}/ChatCompletions", frame(vertex_request(json.dumps(CHAT | {"stream": True}).encode()))),
    ],
    ids=["plain", "compressed", "large", "health", "vertex"],
)
def test_no_model_priority_or_option_is_written_into_a_message(path, data):
    call = Call(data, path, config_of("cost-scorer") + "requestHandler: {propagatePriority: true}\n")
    assert call.stream.forwarded("request") == data


def test_a_call_that_runs_no_model_is_no_work():
    assert not parsed(frame(b""), f"{VLLM}/GetModelInfo").prefills


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_a_stream_is_read_wherever_it_is_cut(size):
    data = b"".join(map(frame, vllm_stream(5)))
    lease = Call(frame(generate())).answer(*(data[at : at + size] for at in range(0, len(data), size)))
    assert (lease.outcome, lease.usage, lease.output_bytes) == (Outcome.COMPLETED, Usage(3, 5, 2), 20)
    assert lease.streaming and lease.first_token_at is not None


def test_whole_answers_give_usage_and_no_first_token():
    complete = frame(vllm.GenerateResponse(complete={"prompt_tokens": 3, "completion_tokens": 8}))
    lease = Call(frame(generate(stream=False, sampling_params={"n": 2}))).answer(complete * 2)
    assert (lease.usage, lease.first_token_at) == (Usage(3, 16, 0), None)
    call = Call(frame(vllm.EmbedRequest(tokenized={"input_ids": [1, 2]})), f"{VLLM}/Embed")
    lease = call.answer(frame(vllm.EmbedResponse(embedding=[0.5], prompt_tokens=2)))
    assert (lease.usage.prompt_tokens, lease.request.has_output) == (2, False)


@pytest.mark.parametrize("unreadable", [frame(b"gzip", compressed=True), frame(b"\x0a\x05")])
def test_a_message_that_cannot_be_read_passes_and_counts_as_output(unreadable):
    lease = Call(frame(generate())).answer(unreadable, b"\0\0\0\0\x09cut")
    assert (lease.outcome, lease.usage, lease.output_events) == (Outcome.COMPLETED, Usage(), 1)
    assert lease.first_token_at is not None


def test_a_huge_message_is_skipped_and_not_held():
    frames = FrameReader()
    data = frame(bytes(MAX_MESSAGE_BYTES + 1)) + frame(b"next")
    assert (frames.feed(data[:-20]), len(frames._held)) == ([None], 0)
    assert frames.feed(data[-20:]) == [b"next"]


@pytest.mark.parametrize(
    ("status", "finish_reason", "outcome"),
    [
        ("14", "stop", Outcome.FAILED),
        ("2", "stop", Outcome.FAILED),
        ("3", "stop", Outcome.REFUSED),
        ("4", "stop", Outcome.REFUSED),
        ("0", "error", Outcome.FAILED),
        (None, "stop", Outcome.COMPLETED),
    ],
)
def test_how_a_stream_ends(status, finish_reason, outcome):
    chunks = map(frame, vllm_stream(1, finish_reason=finish_reason))
    assert Call(frame(generate())).answer(*chunks, status=status).outcome is outcome


def test_a_stream_that_has_begun_is_not_evicted():
    call = Call(frame(generate()))
    call.stream.feed(headers("response", {":status": "200", **GRPC}))
    assert not call.stream._exchange._can_evict()


def test_a_stream_that_stops_before_its_last_message_is_aborted():
    assert Call(frame(generate())).answer(frame(next(vllm_stream(1))), status=None).outcome is Outcome.ABORTED


TOKEN = b'{"choices":[{"delta":{"content":"four"}}]}'
USAGE = b'{"choices":[],\n"usage":{"prompt_tokens":3,"completion_tokens":2}}'


@pytest.mark.parametrize(
    ("stream", "pieces"),
    [
        (True, [TOKEN, TOKEN, USAGE]),
        (True, [b"data: " + TOKEN[:9], TOKEN[9:] + b"\n\n", b"data: " + USAGE.replace(b"\n", b"") + b"\n\n"]),
        (False, [USAGE]),
    ],
    ids=["bare", "sse", "whole"],
)
def test_vertex_wraps_openai_s_json(stream, pieces):
    document = json.dumps(CHAT | {"stream": stream}).encode()
    data = frame(vertex_request(document))
    request, plain = parsed(data, f"{VERTEX}/ChatCompletions"), parsed(document, "/v1/chat/completions", {})
    assert (request.model, request.prompts) == ("m", plain.prompts)
    lease = Call(data, f"{VERTEX}/ChatCompletions").answer(*(frame(http_body(piece)) for piece in pieces))
    assert (lease.usage, lease.first_token_at is not None) == (Usage(3, 2), stream)
    assert lease.request.target_model == "m"
