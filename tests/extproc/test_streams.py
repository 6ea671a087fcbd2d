"""What a stream of events says of its first token, its output and its failure."""

import json

import pytest

from epp.core.types import Metrics, Outcome
from epp.extproc.exchange import Processor
from tests.support.ext_proc import SSE, Stream, body, headers
from tests.support.routing import make_router

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
DONE, COMMENT = b"data: [DONE]\n\n", b": data: ping\n\n"


def chunk(finish=None, extra=(), **delta):
    fields = {"id": "c", "choices": [{"delta": delta, "finish_reason": finish}], **dict(extra)}
    return b"data: %b\n\n" % json.dumps(fields).encode()


def event(kind, **fields):
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), json.dumps({"type": kind} | fields).encode())


TOKENS = {
    CHAT: lambda text: chunk(content=text),
    MESSAGES: lambda text: event("content_block_delta", delta={"type": "text_delta", "text": text}),
    RESPONSES: lambda text: event("response.output_text.delta", delta=text),
}
ROLE = chunk(role="assistant", content="")
START = event("message_start", message={"role": "assistant", "content": []})


def streamed(path, chunks, engine="", end=False):
    """The lease, once these chunks have passed."""
    router, recorder = make_router("127.0.0.1:1")
    router.store.endpoints[0].metrics = Metrics(engine=engine)
    stream = Stream(Processor(router)).feed(headers("request", {":path": path}), body("request", b"{}", True))
    stream.feed(headers("response", SSE), *(body("response", each) for each in chunks))
    assert stream.forwarded("response") == b"".join(chunks)
    if end:
        stream.feed(body("response", b"", True))
    return recorder.bookings[0].lease


def in_pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@pytest.mark.parametrize(
    ("path", "data", "engine", "is_first"),
    [
        *((CHAT, ROLE, engine, True) for engine in ("vllm", "sglang", "trtllm-serve")),
        (CHAT, ROLE, "llama.cpp", False),
        (CHAT, ROLE, "", False),
        (CHAT, chunk(role="assistant", extra={"prompt_progress": {"total": 9}}), "llama.cpp", False),
        ("/completion", b'data: {"content":"","prompt_progress":{"total":9}}\n\n', "llama.cpp", False),
        (CHAT, chunk(reasoning_content="a"), "llama.cpp", True),
        (CHAT, chunk(tool_calls=[{"index": 0}]), "llama.cpp", True),
        (CHAT, chunk("length"), "llama.cpp", True),
        (CHAT, COMMENT + event("ping") + DONE, "vllm", False),
        (MESSAGES, START, "vllm", True),
        (MESSAGES, START + event("ping"), "llama.cpp", False),
        (MESSAGES, event("content_block_start", content_block={"name": "f"}), "llama.cpp", True),
        (RESPONSES, event("response.created", response={"instructions": "a.delta"}), "vllm", False),
        (RESPONSES, event("response.output_item.added"), "vllm", True),
    ],
)
def test_the_first_token_is_the_end_of_the_prefill(path, data, engine, is_first):
    for chunks in ([data], in_pieces(data, 7)):
        assert (streamed(path, chunks, engine).first_token_at is not None) == is_first


@pytest.mark.parametrize("path", [CHAT, "/unknown"])
def test_comments_pings_and_empty_events_are_not_output(path):
    idle = [COMMENT, event("ping"), chunk(content=""), chunk(), b"\n"]
    assert streamed(path, [ROLE, *idle], "vllm").output_events == 0
    assert streamed(path, [ROLE, chunk(content="a"), *idle * 3, DONE], "vllm").output_events == 1


@pytest.mark.parametrize("path", TOKENS)
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_the_output_is_measured_however_it_is_packed(path, newline):
    words = [" word"[: 2 + n % 4] for n in range(400)]
    singly = [TOKENS[path](word).replace(b"\n", newline) for word in words]
    in_fours = [TOKENS[path]("".join(words[at : at + 4])).replace(b"\n", newline) for at in range(0, 400, 4)]
    coalesced = [b"".join(singly[at : at + 4]) for at in range(0, 400, 4)]
    for chunks in (singly, in_fours, coalesced, in_pieces(b"".join(singly), 61), [b"".join(singly)]):
        assert streamed(path, chunks).output_bytes == len("".join(words))
    assert streamed(path, in_fours).output_events == 100


def test_log_probabilities_are_not_taken_for_text():
    chunks = [chunk(content="word", extra={"logprobs": {"logprob": -(0.5**n)}}) for n in range(20)]
    assert streamed(CHAT, chunks).output_bytes == 80


@pytest.mark.parametrize(("name", "engine", "tokens"), [("vllm", "vllm", 8), ("llamacpp", "llama.cpp", 24)])
def test_real_streams(shared, name, engine, tokens):
    data = (shared / f"samples/streams/{name}-chat-stream.sse").read_bytes()
    chunks = [each + b"\n\n" for each in data.split(b"\n\n")[:-1]]
    lease = streamed(CHAT, chunks, engine, end=True)
    assert (lease.outcome, lease.usage.output_tokens) == (Outcome.COMPLETED, tokens)
    assert abs(lease.output_events - tokens) <= 1
    deltas = [json.loads(each[6:])["choices"][0]["delta"] for each in chunks[:-2]]
    text = "".join(json.dumps(delta.get("content") or "")[1:-1] for delta in deltas)
    # The event that gives the finish reason may pass for a token.
    assert 0 <= lease.output_bytes - len(text) <= 32
    assert (streamed(CHAT, chunks[:1], engine).first_token_at is not None) == (engine == "vllm")


def error(**fields):
    return b"data: %b\n\n" % json.dumps({"error": fields}).encode()


LONG = "x" * 20_000


@pytest.mark.parametrize(
    ("path", "data", "status"),
    [
        (RESPONSES, event("response.failed", response={"error": None}), 500),
        (
            RESPONSES,
            event("response.failed", response={"tools": [{"code": 404}], "error": {"code": "x"}}),
            500,
        ),
        (
            RESPONSES,
            event("response.failed", response={"text": LONG, "error": {"code": "invalid_prompt"}}),
            400,
        ),
        (RESPONSES, event("error", code="server_error"), 500),
        (MESSAGES, event("error", error={"type": "api_error"}), 500),
        (MESSAGES, event("error", error={"type": "internal_error", "message": LONG}), 500),
        (MESSAGES, event("error", error={"type": "overloaded_error"}), 503),
        (MESSAGES, event("error", error={"type": "rate_limit_error"}), 429),
        (MESSAGES, event("error", error={"type": "invalid_request_error"}), 400),
        (CHAT, error(message=LONG, code=503) + DONE, 503),
        (CHAT, error(type="InternalServerError") + chunk() * 40 + DONE, 500),
        (CHAT, b'data: {"object":"error","code":"502"}', 502),
        (CHAT, chunk("error") + DONE, 500),
        (CHAT, chunk(content='data: {"error": {"code": 500}}') + DONE, 200),
        (RESPONSES, event("response.completed", response={"error": None, "text": LONG}), 200),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
@pytest.mark.parametrize("tokens", [0, 3])
def test_a_failure_inside_a_stream_has_its_status(path, data, status, tokens):
    before = [TOKENS[path]("a")] * tokens
    events = [each + b"\n\n" for each in data.split(b"\n\n")] if data.endswith(b"\n") else [data]
    for chunks in ([data], events, [b"".join(before) + data], in_pieces(data, 97)):
        assert streamed(path, before + chunks, end=True).status == status
