"""Gateways that show the picker less than Envoy does, or that take less from it, on a clock of the test's."""

import json
from random import Random

import pytest

from epp.admin.gateway import GatewayWatch
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.extproc.exchange import Processor
from epp.extproc.transport.interface import Status
from epp.plugin import CacheIndex, Endpoint, Metrics, Outcome, Prediction, Predictor, register
from epp.replication.outbox import Outbox
from epp.telemetry.metrics import Telemetry
from tests.support.ext_proc import Stream, body, headers
from tests.support.gateways import agentgateway_request, destination_in, nginx_request
from tests.support.pipeline import config, plugin, profile
from tests.support.replicas import Replica, endpoints
from tests.support.routing import Recorder

TEXT = "a long shared system prompt " * 200
LISTS = config("cost-scorer", plugin("max-score-picker", maxNumOfEndpoints=3))
REWRITE = {"x-gateway-model-name-rewrite": "other"}


def chat(**fields):
    return json.dumps({"model": "m", "messages": [{"role": "user", "content": TEXT}], **fields}).encode()


def envoy_request(data, extra=None):
    return [
        headers("request", {":path": "/v1/chat/completions", **(extra or {})}),
        body("request", data, True),
    ]


class Rig:
    def __init__(self, text=None):
        self.now, self.timers = 100.0, []
        self.store, self.recorder, self.outbox = (
            Datastore("pool", "default"),
            Recorder(),
            Outbox("a", self.clock),
        )
        self.store.set_endpoints(endpoints())
        self.telemetry = Telemetry(self.store, self.clock, schemes=["gie"], staleness=2)
        observers = [self.recorder, self.outbox, self.telemetry, GatewayWatch(self.store, self.clock, bool)]
        self.router = build_router(self.store, self.clock, Random(1), text, observers=observers).router
        self.processor = Processor(self.router, lambda at, action: self.timers.append((at, action)))

    def clock(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds
        due, self.timers = (
            [t for t in self.timers if t[0] <= self.now],
            [t for t in self.timers if t[0] > self.now],
        )
        for _, action in due:
            action()

    def nginx(self, data, extra=None):
        """A whole call. Returns its booking."""
        stream = Stream(self.processor).feed(*nginx_request(data, extra))
        stream._exchange.half_close()
        stream.close()
        booking = self.recorder.bookings[-1]
        assert (stream.status, destination_in(stream.replies)) == (Status.OK, booking.lease.endpoint.address)
        return booking

    @property
    def inflight(self):
        return sum(endpoint.inflight for endpoint in self.store.endpoints)


@register("fixed-predictor")
class FixedPredictor:
    ttft_s = 2.0

    def score(self, request, endpoints):
        return [1.0] * len(endpoints)

    def predict(self, request, endpoint):
        return Prediction(self.ttft_s, 0.1)

    def speed(self, endpoint):
        return None


@pytest.mark.parametrize(
    ("scorer", "ttft_s", "fields", "held_s"),
    [
        ("fixed-predictor", 2, {"max_tokens": 30}, 5),
        ("fixed-predictor", 2, {}, 27.6),
        ("fixed-predictor", 1e9, {}, 60),
        ("fixed-predictor", -1e9, {}, 0.1),
        ("fixed-predictor", float("nan"), {"max_tokens": 40}, 1.14),
        ("queue-scorer", 0, {"max_tokens": 40}, 1.14),
    ],
)
def test_behind_nginx_the_load_is_held_for_its_predicted_time(monkeypatch, scorer, ttft_s, fields, held_s):
    monkeypatch.setattr(FixedPredictor, "ttft_s", ttft_s)
    rig = Rig(config(scorer))
    booking = rig.nginx(chat(**fields))
    rig.advance(held_s - 0.02)
    assert (rig.inflight, booking.request.prompts) == (1, ())
    rig.advance(0.04)
    assert (rig.inflight, booking.lease.outcome) == (0, Outcome.UNSEEN)


def test_a_hold_ends_early_when_the_engine_has_fewer_requests():
    rig = Rig(config("fixed-predictor"))
    rig.store.set_endpoints(rig.store.endpoints[:1])
    short, long = rig.nginx(chat(max_tokens=100)), rig.nginx(chat(max_tokens=200))

    def scrape(**gauges):
        rig.store.set_metrics(rig.store.endpoints[0], Metrics(at=rig.now, **gauges))
        rig.advance(0)
        return [booking.lease.outcome for booking in (short, long)]

    assert scrape(running=0, waiting=0) == [None, None], "they may not have reached the engine yet"
    rig.advance(1)
    assert scrape() == scrape(running=1, waiting=1) == [None, None]
    assert scrape(running=1, waiting=0) == [Outcome.UNSEEN, None]
    rig.advance(60)
    assert (rig.inflight, len(rig.recorder.ended)) == (0, 2)


@pytest.mark.parametrize("text", [None, config("prefix-cache-scorer")], ids=["default", "upstream"])
def test_the_prefix_is_kept_here_and_on_other_replicas(text):
    rig, peer = Rig(text), Replica("b", text)
    stream = Stream(rig.processor).feed(*nginx_request(chat()))
    (booking,) = rig.recorder.bookings
    (prompt,) = booking.request.prompts
    stream.close()
    rig.advance(60)
    peer.mirror.apply(rig.outbox.take(), 0)
    for router in rig.router, peer.router:
        (index,) = router.policy.with_role(CacheIndex)
        endpoint = router.store.find(booking.lease.endpoint.address)
        assert index.plugin.cache_match(peer.request(prompt, target_model="m"), endpoint).share > 0.8
        assert endpoint.inflight == 0


def test_an_unseen_response_teaches_no_speed_and_is_neither_success_nor_failure():
    rig = Rig()
    (predictor,) = rig.router.policy.with_role(Predictor)
    speeds = [predictor.plugin.speed(endpoint) for endpoint in rig.store.endpoints]
    records = rig.router.outliers.records.values()
    for record in records:
        # A success would end this run of failures, and a failure would lengthen it.
        record.streak = 1
    for _ in range(20):
        rig.nginx(chat(stream=True))
        rig.now += 100
        rig.router.candidates.usable()
        rig.advance(0)
    assert [predictor.plugin.speed(endpoint) for endpoint in rig.store.endpoints] == speeds
    assert {(record.streak, record.cause) for record in records} == {(1, "")}
    page = rig.telemetry.render().decode()
    assert 'epp_requests_finished_total{outcome="unseen"} 20\n' in page
    assert not [name for name in ("request_duration", "request_ttft", "request_error") if name in page]


def test_a_request_with_no_body_is_not_held():
    rig = Rig()
    rig.nginx(b"")
    assert rig.inflight == 0


@pytest.mark.parametrize(
    ("document", "api"),
    [
        ({"prompt": TEXT}, "completions"),
        ({"messages": [{"role": "system", "content": TEXT, "input": 1}]}, "chat"),
        ({"system": TEXT, "messages": []}, "messages"),
        ({"instructions": TEXT, "input": "hi"}, "responses"),
        ({"input": TEXT, "encoding_format": "base64"}, "embeddings"),
    ],
)
def test_with_no_path_the_body_shows_the_api(document, api):
    request = Rig().nginx(json.dumps(document).encode()).request
    assert (request.api, request.prompt_bytes >= len(TEXT)) == (api, True)


def test_a_client_cannot_pass_its_gateway_off_as_nginx():
    rig = Rig()
    Stream(rig.processor).feed(*envoy_request(chat(), {"x-epp-host": "epp"})).close()
    assert rig.recorder.bookings[0].lease.outcome is Outcome.ABORTED


@pytest.mark.parametrize(
    ("messages", "addresses"), [(nginx_request, 1), (agentgateway_request, 1), (envoy_request, 3)]
)
def test_a_list_goes_only_to_a_gateway_that_may_take_one(messages, addresses):
    stream = Stream(Rig(LISTS).processor).feed(*messages(chat()))
    assert len(destination_in(stream.replies).split(",")) == addresses


SPLIT = config(
    "always-disagg-pd-decider",
    "random-picker",
    plugin("disagg-profile-handler", deciders={"prefill": "always-disagg-pd-decider"}),
    schedulingProfiles=[profile("random-picker", name=name) for name in ("prefill", "decode")],
)
QUEUE = config("cost-scorer", featureGates=["flowControl"])


@pytest.mark.parametrize(
    ("messages", "text", "extra", "warning"),
    [
        (nginx_request, None, None, None),
        (nginx_request, None, REWRITE, "NGINX Gateway Fabric ignores changes to a request"),
        (nginx_request, SPLIT, None, "NGINX Gateway Fabric ignores the picker's headers, so split serving"),
        (nginx_request, LISTS, None, "NGINX Gateway Fabric takes one destination"),
        (nginx_request, QUEUE, None, "NGINX Gateway Fabric does not pass refusals on"),
        (agentgateway_request, LISTS, None, "agentgateway takes one destination"),
        (agentgateway_request, SPLIT, REWRITE, None),
        (envoy_request, LISTS, {"x-ai-eg-model": "m"}, "Envoy AI Gateway answers a fallback list with 503"),
        (envoy_request, None, {"x-ai-eg-model": "m", **REWRITE}, "Envoy AI Gateway sends the client's own"),
        (envoy_request, LISTS, REWRITE, None),
    ],
    ids=range(10),
)
def test_what_the_gateway_cannot_do_is_warned_of_once(caplog, messages, text, extra, warning):
    rig = Rig(text)
    for _ in range(2):
        Stream(rig.processor).feed(*messages(chat(), extra)).close()
    assert [line[: len(warning or "")] for line in caplog.messages] == ([warning] if warning else [])


@pytest.mark.parametrize(("text", "status", "warned"), [(LISTS, 503, 1), (LISTS, 200, 0), (None, 503, 0)])
def test_an_envoy_that_fails_its_first_list_is_warned_of(caplog, text, status, warned):
    rig = Rig(text)
    for each in status, 503:
        response = headers("response", {":status": str(each)}, end=True)
        Stream(rig.processor).feed(*envoy_request(chat()), response).close()
    assert caplog.text.count("answered a fallback list with 503") == warned


def test_a_pod_that_leaves_takes_no_hold_with_it():
    rig = Rig()
    booking = rig.nginx(chat())
    rig.store.set_endpoints([Endpoint("new", "127.0.0.1", 9000)])
    rig.advance(60)
    assert (booking.lease.endpoint.inflight, rig.router.guard.faults.total()) == (0, 0)
