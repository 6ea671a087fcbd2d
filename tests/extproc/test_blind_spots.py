"""Failures that a proxy or an engine does not spell out, and health that only looks like failure."""

import json
from random import Random

import pytest

from epp._proto import ext_proc_pb2 as pb
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.model_rules import Rule
from epp.core.types import Endpoint, Metrics, Outcome
from epp.extproc.exchange import Processor
from tests.support.cuts import every_cut
from tests.support.ext_proc import SSE, Stream, body, headers
from tests.support.routing import Recorder, config_of


class Gateway:
    def __init__(self, text=None):
        self.now, self.rng, self.store, self.recorder = 0.0, Random(1), Datastore("pool"), Recorder()
        self.store.set_endpoints(Endpoint(f"e{i}", "127.0.0.1", i + 1) for i in range(3))
        self.pods = self.store.endpoints
        router = build_router(self.store, lambda: self.now, self.rng, text, observers=[self.recorder]).router
        self.health = router.outliers
        self.processor = Processor(router)

    def ask(self, extra=None, **fields):
        """The stream, and its lease."""
        text = json.dumps({"model": "m", "prompt": self.rng.randbytes(100).hex()} | fields).encode()
        stream = Stream(self.processor).feed(headers("request", extra or {}), body("request", text, True))
        return stream, self.recorder.bookings[-1].lease

    def scrape(self, pods, kv_usage=0.0):
        for pod in pods:
            figures = Metrics(self.now, engine="vllm", waiting=0, running=pod.inflight, kv_usage=kv_usage)
            self.store.set_metrics(pod, figures)

    def ejections(self):
        return [self.health.records[pod].ejections for pod in self.pods]


def answer(stream):
    stream.feed(headers("response", {":status": "200"}, end=True)).close()


@pytest.mark.parametrize("seconds", [0.001, 10], ids=["refused", "timed-out"])
def test_a_dead_pod_is_ejected_though_the_proxy_hides_its_own_errors(seconds):
    gateway, failed = Gateway(config_of("random-picker")), 0
    dead = gateway.pods[0]
    gateway.scrape(gateway.pods)
    for _ in range(200):
        gateway.scrape(gateway.pods[1:])
        dead.failed_scrapes += 1
        stream, lease = gateway.ask()
        if lease.endpoint is dead:
            gateway.now, failed = gateway.now + seconds, failed + 1
            stream.close()
        else:
            answer(stream)
    assert (failed < 10, gateway.ejections()[0] > 0) == (True, True)


@pytest.mark.parametrize(("together", "patience"), [(60, 0.01), (1, 0.5)], ids=["burst", "one-by-one"])
def test_clients_that_give_up_eject_nobody(together, patience):
    gateway = Gateway()
    answer(gateway.ask()[0])
    for _ in range(60 // together):
        streams = [gateway.ask()[0] for _ in range(together)]
        gateway.now += patience
        gateway.scrape(gateway.pods)
        for stream in streams:
            stream.close()
    assert gateway.ejections() == [0, 0, 0]


def test_a_conversation_stays_on_a_pod_that_fails_only_other_requests():
    gateway, prompt = Gateway(), Random(2).randbytes(4000).hex()
    stream, lease = gateway.ask(prompt=prompt)
    answer(stream)
    while lease.endpoint not in gateway.health.avoided:
        stream, other = gateway.ask()
        status = "500" if other.endpoint is lease.endpoint else "200"
        stream.feed(headers("response", {":status": status}, end=True)).close()
        gateway.now += 0.01
        assert gateway.now < 1
    assert gateway.ask(prompt=prompt + "and then?" * 100)[1].endpoint is lease.endpoint


def test_a_proxy_that_shows_no_responses_ejects_nobody():
    gateway = Gateway()
    for _ in range(60):
        gateway.ask()[0].close()
    assert gateway.ejections() == [0, 0, 0]


def test_long_answers_that_are_not_streamed_are_no_stall_while_the_cache_grows():
    gateway = Gateway()
    for second in range(300):
        gateway.now = second
        gateway.scrape(gateway.pods[:2], kv_usage=second / 1000)
        gateway.scrape(gateway.pods[2:], kv_usage=0.15)
        if second % 5 == 0:
            gateway.ask()
    assert list(gateway.health.avoided) == [gateway.pods[2]]


def test_a_quiet_websocket_is_no_stall_and_its_closing_no_failure():
    gateway = Gateway(config_of("random-picker"))
    upgrade = {":method": "GET", ":path": "/v1/realtime", "upgrade": "websocket", "connection": "upgrade"}
    sockets = [Stream(gateway.processor).feed(headers("request", upgrade)) for _ in range(9)]
    for socket in sockets:
        socket.feed(headers("response", {":status": "101"}))
    for gateway.now in range(600):
        gateway.scrape(gateway.pods)
    for socket in sockets:
        socket.close()
    assert [gateway.health.records[pod].cause for pod in gateway.pods] == [""] * 3


TOKEN, DONE = b'data: {"choices":[{"text":"error"}]}\n\n', b"data: [DONE]\n\n"


@pytest.mark.parametrize(
    ("events", "outcome", "had_token"),
    [
        (TOKEN + DONE, Outcome.COMPLETED, True),
        (b': ping\r\n\r\ndata: {"error": {"code": 400}}\r\n\r\n' + DONE, Outcome.REFUSED, False),
        (
            TOKEN + b'data: {"error": {"message": "EngineDeadError", "code": 500}}\n\n' + DONE,
            Outcome.FAILED,
            True,
        ),
        (b'error: {"code":500,"message":"x"}\n\n' + DONE, Outcome.FAILED, False),
        (TOKEN + b'data: {"error": {"message": "%b"}}\n\n' % (b"x" * 1500) + DONE, Outcome.FAILED, True),
        (TOKEN * 120 + DONE, Outcome.COMPLETED, True),
        (TOKEN, Outcome.ABORTED, True),
    ],
    ids=["whole", "refused", "engine-died", "llama.cpp", "long-error", "long", "left"],
)
def test_how_a_stream_ended_does_not_depend_on_its_cuts(events, outcome, had_token):
    gateway = Gateway()
    for chunks in list(every_cut(events))[-150:]:
        stream, lease = gateway.ask()
        stream.feed(headers("response", SSE), *(body("response", chunk) for chunk in chunks)).close()
        assert (lease.outcome, lease.first_token_at is not None) == (outcome, had_token), chunks
        assert stream.forwarded("response") == events


def test_a_model_list_of_another_form_is_not_held_for_an_end_that_trailers_may_bring():
    modes = {"request_body_mode": pb.BUFFERED, "response_body_mode": pb.STREAMED}
    asked = headers("request", {":method": "GET", ":path": "/v1/models"}, end=True, protocol_config=modes)
    stream = Stream(Gateway().processor).feed(asked, headers("response", {":status": "200"}))
    (reply,) = stream.feed(body("response", b'["a", "b"]')).of_kind("response_body")
    assert not reply.response.HasField("body_mutation")


def test_a_huge_model_name_is_not_copied_into_every_token():
    stream, _ = Gateway().ask({"x-gateway-model-name-rewrite": "b"}, model="x" * 100_000)
    stream.feed(headers("response", SSE), body("response", events := b'data: {"model":"b"}\n\n' * 100))
    assert stream.forwarded("response") == events


@pytest.mark.parametrize("size", [62_000, 124_000, 1_200_000])
def test_no_reply_is_larger_than_a_cloud_load_balancer_takes(size):
    stream, _ = Gateway().ask(prompt="x" * 200_000)
    chunk = Random(size).randbytes(size)
    stream.feed(
        headers("response", {":status": "200"}), body("response", chunk), body("response", chunk, True)
    )
    ends = [r.response.body_mutation.streamed_response.end_of_stream for r in stream.of_kind("response_body")]
    assert max(reply.ByteSize() for reply in stream.replies) < 65_536
    assert (stream.forwarded("response") == 2 * chunk, ends.index(True)) == (True, len(ends) - 1)


def test_a_request_with_no_model_gets_the_default_one():
    gateway = Gateway()
    gateway.store.models.set_rewrites([Rule("default", None, [("base", 1)])])
    stream = Stream(gateway.processor).feed(headers("request", {}), body("request", b'{"prompt":"hi"}', True))
    assert stream.forwarded("request") == b'{"model":"base","prompt":"hi"}'


def test_a_request_that_is_silent_for_an_hour_stays_booked_and_then_ends_well():
    gateway = Gateway()
    stream, lease = gateway.ask(stream=True)
    for _ in range(60):
        gateway.now += 60
        gateway.scrape(gateway.pods)
        gateway.processor.expire_uploads()
        answer(gateway.ask()[0])
        assert (lease.endpoint.inflight, stream.status) == (1, None)
    stream.feed(headers("response", SSE), body("response", TOKEN, True))
    assert (stream.forwarded("response"), lease.outcome, lease.endpoint.inflight) == (
        TOKEN,
        Outcome.COMPLETED,
        0,
    )
