"""Whole exchanges, while the pool, the config and the clock change under them."""

import json
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from epp.admin.history import History
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.model_rules import Rule
from epp.core.types import Endpoint, Metrics
from epp.extproc.exchange import Processor
from epp.extproc.transport.interface import Status
from epp.plugins.cost.model import CostModel
from epp.plugins.prefix.producers import LoadProducer
from epp.telemetry.logs import RequestLog
from epp.telemetry.metrics import Telemetry
from tests.fuzz.target import no_errors_logged
from tests.support.ext_proc import SSE, Stream, body, headers
from tests.support.routing import Recorder, config_of
from tests.support.stack import Samples

EXAMPLES = Path(__file__).parents[2] / "config/examples"
QUEUE = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
- type: cost-scorer
- type: token-fairness-policy
- {type: concurrency-detector, parameters: {maxConcurrency: 1}}
schedulingProfiles:
- {name: default, plugins: [{pluginRef: cost-scorer}]}
flowControl:
  saturationDetector: {pluginRef: concurrency-detector}
  maxRequests: 3
  defaultRequestTTL: 5s
  priorityBands: [{priority: 0, fairnessPolicyRef: token-fairness-policy}]
"""
CONFIGS = [
    QUEUE,
    None,
    (EXAMPLES / "prefill-decode.yaml").read_text(),
    (EXAMPLES / "sticky-sessions.yaml").read_text(),
    config_of("prefix-cache-scorer", "token-load-scorer", ("max-score-picker", {"maxNumOfEndpoints": 2})),
    config_of("cost-scorer") + "featureGates: [flowControl]\n",
]
TOKEN = b'data: {"model":"target","usage":{"prompt_tokens":900,"completion_tokens":1}}\n\n'


class World:
    """Each public method but `end` is a step, and takes a small number that varies it."""

    def __init__(self):
        self.now, self.store, self.recorder = 0.0, Datastore("pool"), Recorder()
        self.store.models.set_objectives({"0": -1, "1": 1})
        self.store.models.set_rewrites([Rule("rule", "alias", [("target", 1)])])
        self.timers, clock = [], lambda: self.now
        self.telemetry = Telemetry(self.store, clock, schemes=["gie", "llm-d"], staleness=2.0)
        observers = [self.recorder, self.telemetry, RequestLog(), History(self.store, clock)]
        self.configured = build_router(
            self.store,
            clock,
            Random(1),
            QUEUE,
            call_at=lambda at, action: self.timers.append(action),
            observers=observers,
        )
        self.router = self.configured.router
        self.health = self.router.outliers
        self.telemetry.watch(self.router)
        self.processor = Processor(self.router, upload_timeout=30)
        self.streams, self.pods, self.sent = [], set(), {}
        self.resize(3)

    def ask(self, n):
        fields = {"x-gateway-inference-objective": str(n % 4), "x-session-id": str(n % 2)}
        text = json.dumps({"model": ["m", "alias"][n % 2], "prompt": str(n % 3) * 4000, "stream": True})
        stream = Stream(self.processor).feed(headers("request", fields))
        self.streams.append(stream.feed(body("request", text.encode(), end=n != 11)))

    def respond(self, n):
        if stream := self._one(n, lambda s: s.of_kind("request_headers") and s not in self.sent):
            message = headers("response", SSE | {":status": "500" if n % 3 == 2 else "200"})
            if n > 7:
                metadata = message.metadata_context.filter_metadata["envoy.lb"]
                metadata["x-gateway-destination-endpoint-served"] = f"127.0.0.1:{n - 7}"
            self.sent[stream.feed(message)] = 0

    def token(self, n):
        if stream := self._one(n, self.sent.__contains__):
            stream.feed(body("response", TOKEN, end=n > 5))
            self.sent[stream] += 1
            if n > 5:
                stream.close()

    def leave(self, n):
        if stream := self._one(n, bool):
            stream.close()

    def fail(self, n):
        for _ in range(3):
            self.ask(n)
            if (stream := self.streams[-1]).of_kind("request_headers"):
                stream.feed(headers("response", {":status": "503"}, end=True)).close()

    def resize(self, n):
        """From 5 on, the pods are newcomers at the old addresses."""
        roles = [{"llm-d.ai/role": role} for role in ("decode", "prefill", "decode", "prefill")[: n % 5]]
        self.store.set_endpoints(
            Endpoint(f"e{i}", "127.0.0.1", i + 1, uid=str(n // 5), labels=role)
            for i, role in enumerate(roles)
        )
        self.pods.update(self.store.endpoints)

    def scrape(self, n):
        for pod in self.store.endpoints:
            figures = Metrics(self.now, 0.05, "vllm", n // 2, pod.inflight, n / 12, 16, 200)
            self.store.set_metrics(pod, figures)

    def wait(self, n):
        self.now += 0.01 * 2.5**n
        due, self.timers = self.timers, []
        for action in due:
            action()
        self.processor.expire_uploads()

    def reload(self, n):
        self.configured.reload(CONFIGS[n % len(CONFIGS)])

    def end(self):
        self.router.flow.close()
        self.wait(11)
        self.processor.backlog.take_turn()
        for stream in self.streams:
            answers = len(stream.of_kind("request_headers")) + len(stream.of_kind("immediate_response"))
            assert answers == 1 or (stream.closed and not answers)
            assert stream.status in (None, Status.OK)
            assert stream.forwarded("response").replace(b"alias", b"target") == TOKEN * self.sent.get(
                stream, 0
            )
            stream.close()

    def _one(self, n, wanted):
        streams = [s for s in self.streams if not s.closed and s.status is None and wanted(s)]
        return streams[n % len(streams)] if streams else None


STEPS = [*["ask"] * 4, *["respond", "token"] * 2, "leave", "fail", "resize", "scrape", "wait", "reload"]


@pytest.mark.parametrize("seed", range(25))
def test_any_order_of_events_answers_each_request_once_and_leaves_every_count_at_zero(seed):
    rng = Random(seed)
    steps = [(rng.choice(STEPS), rng.randrange(12)) for _ in range(100)]
    with no_errors_logged():
        world = World()
        for step, n in steps:
            getattr(world, step)(n)
            if n % 3:
                world.processor.backlog.take_turn()
            assert all(pod.inflight >= 0 for pod in world.pods)
        world.end()

    processor, flow, health = world.processor, world.router.flow, world.health
    assert sorted(map(id, world.recorder.bookings)) == sorted(map(id, world.recorder.ended))
    assert {processor.open_streams, processor.budget.total, flow.bytes} == {0}
    assert not (processor.uploads or flow.waiting or any(band.flows for band in flow.bands.values()))
    assert not any(pod.inflight for pod in world.pods)
    assert not any(r.open or r.probe or any(t.open for t in r.tallies) for r in health.records.values())
    for observer in (named.plugin for named in world.router.policy.observers):
        if isinstance(observer, CostModel):
            assert observer.loads.keys() == set(world.store.endpoints)
            assert not any(
                a.sequences or a.prefills.pending or a.models.running or a.memory.cache.pins
                for a in observer.loads.values()
            )
        elif isinstance(observer, LoadProducer):
            assert not any(observer.tokens.values())
    page = Samples(world.telemetry.render().decode())
    assert not page.value("inference_objective_running_requests")


class Broken:
    """A third party's detector."""

    def saturation(self, endpoints):
        raise RuntimeError("a plugin's bug")


@pytest.mark.parametrize("queue", [True, False])
def test_a_detector_that_raises_strands_no_request_and_stops_no_scrape(queue):
    world = World()
    world.reload(0 if queue else 1)
    for _ in range(5):
        world.ask(2)
    policy = world.router.policy
    world.router.adopt(replace(policy, detector=replace(policy.detector, plugin=Broken())))
    world.ask(0)
    world.scrape(0)
    world.processor.backlog.take_turn()
    assert [len(stream.of_kind("request_headers")) for stream in world.streams] == [1] * 6
    world.end()
    assert not any(pod.inflight for pod in world.pods)
