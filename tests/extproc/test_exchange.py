"""The state machine, fed lists of messages. Its replies are read with Envoy's own message classes."""

import json
import sys

import pytest
from envoy_data_plane.envoy.service.ext_proc.v3 import ProcessingResponse
from hypothesis import given
from hypothesis import strategies as st

from epp._proto import ext_proc_pb2 as pb
from epp.core.types import Outcome, Usage
from epp.extproc.backlog import Backlog
from epp.extproc.budget import Budget
from epp.extproc.exchange import Processor
from epp.extproc.phases import Phase
from epp.extproc.transport.interface import Status
from tests.support.cuts import cuts_of
from tests.support.routing import config_of, make_router

DESTINATION = "x-gateway-destination-endpoint"
A, B, V6 = "127.0.0.1:1", "127.0.0.1:2", "[::1]:1"
BODY = b'{"model": "m", "prompt": "hello"}'
REWRITE = {"x-gateway-model-name-rewrite": "adapter"}
SSE = {":status": "200", "content-type": "text/event-stream"}


def header_map(headers, end):
    fields = [{"key": name, "raw_value": value.encode()} for name, value in headers.items()]
    return {"headers": {"headers": fields}, "end_of_stream": end}


def request_headers(extra=None, end=False, modes=None, **rest):
    if modes:
        rest["protocol_config"] = {"request_body_mode": modes[0], "response_body_mode": modes[1]}
    headers = {":path": "/v1/completions", **(extra or {})}
    return pb.ProcessingRequest(request_headers=header_map(headers, end), **rest)


def request_body(data=BODY, end=True):
    return pb.ProcessingRequest(request_body={"body": data, "end_of_stream": end})


def response_headers(headers=SSE, end=False):
    return pb.ProcessingRequest(response_headers=header_map(headers, end))


def response_body(data, end=False):
    return pb.ProcessingRequest(response_body={"body": data, "end_of_stream": end})


REQUEST_TRAILERS = pb.ProcessingRequest(request_trailers={})
RESPONSE_TRAILERS = pb.ProcessingRequest(response_trailers={})


def hinted(message, value):
    message.metadata_context.filter_metadata["envoy.lb.subset_hint"][f"{DESTINATION}-subset"] = value
    return message


class Proxy:
    def __init__(self, *addresses, text=None, processor=None, **options):
        self.router, self.recorder = make_router(*addresses or [A], text=text)
        self.processor = processor or Processor(self.router, **options)
        self.exchange = self.processor(self)
        self.sent, self.status = [], None

    def send(self, message):
        self.sent.append(ProcessingResponse.parse(message))

    def finish(self, status=Status.OK, details=""):
        self.status = status if self.status is None else self.status

    def feed(self, *messages):
        """The replies to these messages."""
        self.sent = []
        for message in messages:
            if self.status is None:
                self.exchange.receive(message.SerializeToString())
        return self.sent

    @property
    def inflight(self):
        return sum(e.inflight for e in self.router.store.endpoints)


def set_headers(mutation):
    return {option.header.key: option.header.raw_value.decode() for option in mutation.set_headers}


def destination(replies):
    return set_headers(replies[0].request_headers.response.header_mutation)[DESTINATION]


def pieces(replies, phase):
    bodies = [getattr(reply, phase) for reply in replies if getattr(reply, phase)]
    streamed = [body.response.body_mutation.streamed_response for body in bodies]
    return [(piece.body, piece.end_of_stream) for piece in streamed]


def refusal(proxy, *messages):
    response = proxy.feed(*messages)[-1].immediate_response
    assert set_headers(response.headers)["content-type"] == "application/json"
    assert (proxy.status, len(proxy.recorder.errors), proxy.inflight) == (Status.OK, 1, 0)
    return response.status.code, json.loads(response.body)["error"]["message"]


def test_full_duplex_answers_once_the_body_is_whole():
    proxy = Proxy()
    body = json.dumps({"model": "m", "prompt": "x" * 130_000}).encode()
    assert proxy.feed(request_headers(), request_body(body[:10], end=False)) == []
    first, *rest = proxy.feed(request_body(body[10:]))
    headers = set_headers(first.request_headers.response.header_mutation)
    assert (headers[DESTINATION], headers["content-length"]) == (A, str(len(body)))
    assert headers["x-request-id"] == proxy.recorder.bookings[0].request.id
    assert first.dynamic_metadata.to_dict() == {"envoy.lb": {DESTINATION: A}}
    assert first.request_headers.response.clear_route_cache
    assert pieces(rest, "request_body") == [
        (body[:62000], False),
        (body[62000:124000], False),
        (body[124000:], True),
    ]


def test_a_stream_is_echoed_chunk_by_chunk_and_booked_until_its_end():
    proxy = Proxy()
    proxy.feed(request_headers(), request_body(), response_headers())
    lease = proxy.recorder.bookings[0].lease
    assert pieces(proxy.feed(response_body(b": ping\n\n")), "response_body") == [(b": ping\n\n", False)]
    assert lease.first_token_at is None
    proxy.feed(response_body(b'data: {"usage":{"prompt_tokens":3,"completion_tokens":1}}\n\n'))
    assert (lease.first_token_at, proxy.inflight) == (0.0, 1)
    assert pieces(proxy.feed(response_body(b"", end=True)), "response_body") == [(b"", True)]
    assert (lease.outcome, lease.usage, proxy.inflight) == (Outcome.COMPLETED, Usage(3, 1), 0)
    assert proxy.status is None


@pytest.mark.parametrize("extra", [{}, REWRITE, {":path": "/unknown"}], ids=["plain", "rewritten", "unread"])
@pytest.mark.parametrize("mode", ["FULL_DUPLEX_STREAMED", "STREAMED"])
def test_each_chunk_is_counted_as_it_passes(extra, mode):
    proxy = Proxy()
    proxy.feed(
        request_headers(extra, modes=("FULL_DUPLEX_STREAMED", mode)), request_body(), response_headers()
    )
    (booking,) = proxy.recorder.bookings
    for count in (1, 2, 3):
        proxy.feed(response_body(b"data: 1\n\n"), response_body(b""))
        assert (booking.lease.chunks, booking.response_bytes) == (count, 9 * count)


def test_a_token_after_the_first_costs_five_python_calls():
    proxy, calls = Proxy(), []
    token = response_body(b'data: {"text":"%b"}\n\n' % (b"x" * 200))
    proxy.feed(request_headers(), request_body(), response_headers(), token)
    proxy.send, message = proxy.sent.append, token.SerializeToString()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    proxy.exchange.receive(message)
    sys.setprofile(None)
    assert len(calls) <= 5, calls


def queued(turns):
    """An exchange that waits for the pool to have an endpoint, and that endpoint."""
    proxy = Proxy(
        text=config_of("cost-scorer") + "featureGates: [flowControl]\n", backlog=Backlog(turns.append)
    )
    endpoints = list(proxy.router.store.endpoints)
    proxy.router.store.set_endpoints([])
    assert (proxy.feed(request_headers(), request_body()), proxy.exchange.phase) == ([], Phase.QUEUED)
    return proxy, endpoints


def test_a_request_that_leaves_the_queue_is_forwarded_on_the_next_turn_ahead_of_large_bodies():
    proxy, endpoints = queued(turns := [])
    for _ in range(5):
        Proxy(processor=proxy.processor).feed(request_headers(), request_body(LARGE))
    proxy.router.store.set_endpoints(endpoints)
    proxy.exchange.half_close()
    assert (proxy.sent, proxy.inflight, proxy.exchange.phase) == ([], 1, Phase.PLACED)
    turns.pop()()
    assert (destination(proxy.sent), pieces(proxy.sent, "request_body")) == (A, [(BODY, True)])
    assert proxy.status is Status.OK


def test_a_request_that_the_queue_refuses_is_answered_on_the_next_turn():
    proxy, _ = queued(turns := [])
    proxy.router.flow.close()
    assert (proxy.sent, proxy.status) == ([], None)
    turns.pop()()
    assert (proxy.sent[0].immediate_response.status.code, proxy.processor.buffered_bytes) == (503, 0)


def test_a_client_that_leaves_between_the_queue_and_the_next_turn_is_released():
    proxy, endpoints = queued(turns := [])
    proxy.router.store.set_endpoints(endpoints)
    proxy.exchange.close()
    turns.pop()()
    assert (proxy.sent, proxy.inflight, proxy.processor.buffered_bytes) == ([], 0, 0)
    assert proxy.recorder.ended[0].lease.outcome is Outcome.ABORTED


def test_an_opening_event_is_not_the_first_token():
    proxy = Proxy()
    proxy.feed(request_headers({":path": "/v1/responses"}), request_body(), response_headers())
    proxy.feed(response_body(b'data: {"type":"response.created"}\n\n'))
    assert proxy.recorder.bookings[0].lease.first_token_at is None
    proxy.feed(response_body(b'data: {"type":"response.output_text.delta"}\n\n'))
    assert proxy.recorder.bookings[0].lease.first_token_at is not None


def test_repeated_final_chunks_are_ignored():
    proxy = Proxy()
    proxy.feed(request_headers(), request_body())
    assert (proxy.feed(request_body()), proxy.inflight) == ([], 1)
    proxy.feed(response_headers(), response_body(b"x", end=True))
    assert (proxy.feed(response_body(b"x", end=True)), len(proxy.recorder.ended)) == ([], 1)


def test_trailers_end_either_body():
    proxy = Proxy()
    replies = proxy.feed(request_headers(REWRITE), request_body(end=False), REQUEST_TRAILERS)
    assert destination(replies) == A
    assert pieces(replies, "request_body") == [(BODY.replace(b'"m"', b'"adapter"'), False)]
    assert replies[-1].request_trailers is not None
    replies = proxy.feed(response_headers(), response_body(b'{"mod'), RESPONSE_TRAILERS)
    assert pieces(replies, "response_body") == [(b"{", False), (b'"mod', False)]
    assert (replies[-1].response_trailers is not None, proxy.inflight) == (True, 0)


def test_empty_bodies():
    assert len(Proxy().feed(request_headers(end=True))) == 1
    assert pieces(Proxy().feed(request_headers(), request_body(b"")), "request_body") == [(b"", True)]
    assert len(Proxy().feed(request_headers(), REQUEST_TRAILERS)) == 2


def test_header_values_are_read_from_either_field_and_llm_ds_name_wins():
    message = request_headers({"x-gateway-inference-objective": "gie", DESTINATION: B})
    message.request_headers.headers.headers.add(key="X-LLM-D-Inference-Objective", value="llm-d")
    proxy = Proxy()
    mutation = proxy.feed(message, request_body())[0].request_headers.response.header_mutation
    request = proxy.recorder.bookings[0].request
    assert (request.objective, DESTINATION in request.headers) == ("llm-d", False)
    assert {"x-gateway-inference-objective", "x-llm-d-inference-objective"} < set(mutation.remove_headers)


@pytest.mark.parametrize(
    ("hint", "allowed"),
    [
        ([B], {B}),
        (["127.0.0.1"], {A, B}),
        (f"{B}, [0::1]:1", {B, V6}),
        (["::1"], {V6}),
        (["127.0.0.1:9"], {A, B}),
        (["[::1]:9"], {V6}),
        ([B, "127.0.0.1:9"], {B}),
        (7, {A, B, V6}),
    ],
)
@pytest.mark.parametrize("on_body", [False, True])
def test_subset_hints(hint, allowed, on_body):
    proxy = Proxy(A, B, V6, text=config_of(("random-picker", {"maxNumOfEndpoints": 3})))
    messages = [request_headers(), request_body()]
    hinted(messages[on_body], hint)
    assert set(destination(proxy.feed(*messages)).split(",")) == allowed


@pytest.mark.parametrize("hint", [[], ["127.0.0.9:1"], ""])
def test_a_subset_that_matches_nothing_is_503(hint):
    messages = request_headers(), hinted(request_body(), hint)
    assert refusal(Proxy(), *messages)[0] == 503
    assert destination(Proxy(honour_subset=False).feed(*messages)) == A


def test_the_metadata_can_carry_scores_and_take_other_names():
    proxy = Proxy(
        text=config_of("queue-scorer"), emit_scores=True, destination_key="to", metadata_namespace=""
    )
    metadata = proxy.feed(request_headers(end=True))[0].dynamic_metadata.to_dict()
    assert metadata == {"to": A, f"{DESTINATION}-scores": {A: 1}}


def test_buffered_mode_routes_on_the_bodys_reply():
    proxy = Proxy()
    (first,) = proxy.feed(request_headers(REWRITE, modes=("BUFFERED", "STREAMED")))
    assert DESTINATION in first.request_headers.response.header_mutation.remove_headers
    (reply,) = proxy.feed(request_body(end=False))
    assert set_headers(reply.request_body.response.header_mutation)[DESTINATION] == A
    assert reply.request_body.response.body_mutation.body == BODY.replace(b'"m"', b'"adapter"')
    _, changed, same = proxy.feed(
        response_headers(), response_body(b'{"model":"adapter"}\n'), response_body(b"x")
    )
    assert changed.response_body.response.body_mutation.body == b'{"model":"m"}\n'
    assert same.response_body.response.body_mutation is None


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (
            [request_headers(modes=("STREAMED", "NONE"))],
            "request_body_mode is STREAMED; set it to FULL_DUPLEX",
        ),
        ([request_headers(modes=("NONE", "NONE"))], "request_body_mode is NONE"),
        ([request_headers(modes=("BUFFERED", "BUFFERED_PARTIAL"))], "response_body_mode is BUFFERED_PARTIAL"),
        ([request_headers(modes=("BUFFERED", 99))], "response_body_mode is 99"),
        ([request_headers(observability_mode=True)], "observability_mode"),
        ([request_body()], "request_header_mode must be SEND"),
    ],
)
def test_a_mode_that_cannot_work_is_named(messages, cause):
    status, message = refusal(Proxy(), *messages)
    assert status == 500
    assert cause in message


LARGE = b'{"prompt": [%b0], "model": "m"}' % (b"1," * 600_000)


def test_other_streams_go_on_while_a_large_body_is_read_and_rewritten():
    turns = []
    large = Proxy(backlog=Backlog(turns.append))
    assert large.feed(request_headers(REWRITE), request_body(LARGE)) == []
    assert destination(Proxy(processor=large.processor).feed(request_headers(), request_body())) == A
    assert large.processor.buffered_bytes == len(LARGE)
    while turns:
        turns.pop()()
    assert b"".join(data for data, _ in pieces(large.sent, "request_body")) == LARGE.replace(
        b'"m"', b'"adapter"'
    )
    assert (large.inflight, large.processor.buffered_bytes) == (2, 0)


def test_a_large_body_is_answered_though_the_caller_has_finished_sending():
    turns = []
    proxy = Proxy(backlog=Backlog(turns.append))
    proxy.feed(request_headers(), request_body(LARGE))
    proxy.exchange.half_close()
    while turns:
        turns.pop()()
    assert b"".join(data for data, _ in pieces(proxy.sent, "request_body")) == LARGE
    assert (proxy.status, proxy.inflight) == (Status.OK, 0)


def test_an_early_response_does_not_cut_a_large_request_short(monkeypatch):
    monkeypatch.setattr("epp.extproc.backlog._TURN_SECONDS", 0)
    turns = []
    proxy = Proxy(backlog=Backlog(turns.append))
    proxy.feed(request_headers(), request_body(LARGE))
    while not proxy.sent:
        turns.pop()()
    *replies, last = [*proxy.sent, *proxy.feed(response_headers())]
    assert b"".join(data for data, _ in pieces(replies, "request_body")) == LARGE
    assert last.response_headers


@pytest.mark.parametrize("booked", [False, True])
def test_a_client_that_leaves_ends_the_work_on_its_body(booked, monkeypatch):
    monkeypatch.setattr("epp.extproc.backlog._TURN_SECONDS", 0)
    turns = []
    proxy = Proxy(backlog=Backlog(turns.append))
    proxy.feed(request_headers(REWRITE), request_body(LARGE))
    while booked and not proxy.inflight:
        turns.pop()()
    proxy.exchange.close()
    turns.pop()()
    assert (turns, proxy.sent, proxy.inflight, proxy.processor.buffered_bytes) == ([], [], 0, 0)
    assert len(proxy.recorder.bookings) == booked


def test_a_body_over_the_limit_is_413_as_early_as_can_be_known():
    assert refusal(Proxy(max_request_bytes=10), request_headers({"content-length": "11"}))[0] == 413
    assert (
        refusal(Proxy(max_request_bytes=10), request_headers(), request_body(b"x" * 11, end=False))[0] == 413
    )
    assert destination(Proxy(max_request_bytes=len(BODY)).feed(request_headers(), request_body())) == A


def test_an_upload_that_takes_too_long_is_408_and_a_finished_one_is_left_alone():
    slow = Proxy(upload_timeout=0)
    quick = Proxy(processor=slow.processor)
    slow.feed(request_headers(), request_body(b"{", end=False))
    quick.feed(request_headers(), request_body())
    slow.processor.expire_uploads()
    assert (slow.sent[0].immediate_response.status.code, quick.status) == (408, None)
    assert (slow.processor.buffered_bytes, slow.processor.uploads) == (0, {})


@pytest.mark.parametrize(
    ("chunks", "outcome"),
    [
        ([b"data: 1\n\ndata: [DO", b"NE]\n\n"], Outcome.COMPLETED),
        ([b"event: message_stop\ndata: {}\n\n"], Outcome.COMPLETED),
        ([b'data: {"text":"data: [DONE]"}\n\n'], Outcome.ABORTED),
        ([b'data: {"error":{"code":400}}\n\n', b"data: [DONE]\n\n"], Outcome.REFUSED),
        ([b'data: {"error": {"code": 500}}\n\n'], Outcome.FAILED),
    ],
)
def test_a_stream_that_the_client_closes_is_judged_by_its_events(chunks, outcome):
    proxy = Proxy()
    proxy.feed(request_headers(), request_body(), response_headers(), *map(response_body, chunks))
    proxy.exchange.close()
    assert proxy.recorder.ended[0].lease.outcome is outcome


def test_all_uploads_together_are_bounded():
    first = Proxy(budget=Budget(10))
    second = Proxy(processor=first.processor)
    first.feed(request_headers(), request_body(b"x" * 6, end=False))
    (reply,) = second.feed(request_headers(), request_body(b"x" * 6, end=False))
    assert (reply.immediate_response.status.code, first.processor.buffered_bytes) == (503, 6)


def test_a_response_that_the_proxy_made_itself_passes_through():
    replies = Proxy().feed(response_headers({":status": "401"}), response_body(b"no", end=True))
    assert pieces(replies, "response_body") == [(b"no", True)]


def test_a_message_that_cannot_be_decoded_ends_the_call():
    proxy = Proxy()
    proxy.exchange.receive(b"\x12\x7f")
    assert proxy.status is Status.INVALID_ARGUMENT


@given(st.data())
def test_nothing_depends_on_where_the_chunks_are_cut(data):
    stream = b'data: {"model":"adapter","usage":{"prompt_tokens":3}}\n\ndata: [DONE]\n\n'
    proxy = Proxy()
    uploads = [request_body(chunk, end=False) for chunk in data.draw(cuts_of(BODY))]
    downloads = [response_body(chunk) for chunk in data.draw(cuts_of(stream))]
    replies = proxy.feed(
        request_headers(REWRITE),
        *uploads,
        request_body(b""),
        response_headers(),
        *downloads,
        response_body(b"", True),
    )
    assert b"".join(body for body, _ in pieces(replies, "request_body")) == BODY.replace(b'"m"', b'"adapter"')
    assert b"".join(body for body, _ in pieces(replies, "response_body")) == stream.replace(b"adapter", b"m")
    assert proxy.recorder.ended[0].lease.usage == Usage(3)


ANY_MESSAGE = st.sampled_from(
    [
        request_headers(),
        request_headers(end=True),
        request_headers(modes=("BUFFERED", "NONE")),
        request_body(),
        request_body(BODY[:5], end=False),
        REQUEST_TRAILERS,
        response_headers(),
        response_headers(end=True),
        response_body(b"data: 1\n\n"),
        response_body(b"", end=True),
        RESPONSE_TRAILERS,
    ]
)


@given(st.lists(ANY_MESSAGE, max_size=8))
def test_any_order_of_messages_leaves_every_count_at_zero(messages):
    proxy = Proxy()
    proxy.feed(request_headers(), *messages)
    proxy.exchange.close()
    assert (proxy.inflight, proxy.processor.open_streams, proxy.processor.budget.total) == (0, 0, 0)
    assert len(proxy.recorder.bookings) == len(proxy.recorder.ended) <= 1
