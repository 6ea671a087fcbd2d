"""A pool of engines behind the real router, in virtual time."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any, Literal

from epp.config import build_router
from epp.config.options import Settings
from epp.config.pacing import Pacing, is_busy
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.errors import Rejected
from epp.core.events import RouterObserver
from epp.core.guard import Named
from epp.core.policy import Policy
from epp.core.router import Router
from epp.core.scheduler import Scheduler
from epp.core.types import Endpoint, Metrics, Request, Ticket, Usage
from epp.plugin import Context
from epp.tools.sim.engine import Engine, EngineModel, Gauges, Generation
from epp.tools.sim.stats import Sample
from epp.tools.sim.workloads import Job

log = logging.getLogger(__name__)

Responses = Literal["streamed", "whole", "hidden"]
Engines = dict[Endpoint, Engine]


@dataclass(frozen=True, slots=True)
class Build:
    """What to route with."""

    text: str | None = None
    """A config; None is the built-in one."""
    source: str = "built-in"
    peer: Callable[[Context, Engines], Any] | None = None
    """Makes another router's rule, which replaces the config's plugins. It may look inside the engines."""


_DISPATCH = 0.005
_SCRAPE_DELAY = 0.05
_REPORTED_BLOCK = 16


@dataclass(frozen=True, slots=True)
class Setup:
    engines: Sequence[EngineModel]
    """One for each replica."""
    responses: Responses = "streamed"
    """`whole` has no first token to see. With `hidden`, Envoy shows the picker no usage either."""
    pacing: Pacing | None = field(default_factory=Pacing)
    """None makes no scrapes."""
    bypass: float = 0.0
    """The share of requests that other clients send straight to the first quarter of the replicas."""
    reports_capacity: bool = True


class Replica:
    """An engine and its scrapes. Between two events, a scrape that a later one hides is never made."""

    def __init__(self, endpoint: Endpoint, engine: Engine, first_scrape: float) -> None:
        self.endpoint = endpoint
        self.engine = engine
        self.alarm = math.inf
        self.next_scrape = first_scrape
        self.scrapes: deque[tuple[float, float, Gauges, tuple[frozenset[str], frozenset[str]]]] = deque()
        """Those on their way: when each was taken, the interval in force, and what it saw."""

    def scrape(self, now: float, interval: float) -> None:
        """Takes the scrapes that fell due since the engine last changed."""
        due = int((now - self.next_scrape) / interval) + 1
        for k in range(max(0, due - 1 - math.ceil(_SCRAPE_DELAY / interval)), due):
            at = self.next_scrape + k * interval
            self.scrapes.append((at, interval, self.engine.gauges(at), self.engine.adapters()))
        self.next_scrape += due * interval


class Simulation:
    def __init__(
        self, setup: Setup, build: Build, seed: int, listeners: Sequence[RouterObserver] = ()
    ) -> None:
        self.now = 0.0
        self.setup = setup
        self.store = Datastore("simulated")
        self.replicas: dict[Endpoint, Replica] = {}
        self._rng = Random(f"pool/{seed}")
        for i, model in enumerate(setup.engines):
            endpoint = Endpoint(f"replica-{i}", "127.0.0.1", 8000 + i, pod=f"replica-{i}", uid=str(i))
            engine = Engine(model, Random(f"engine/{seed}/{i}"), leap=True)
            first_scrape = self._rng.random() - 2
            self.replicas[endpoint] = Replica(endpoint, engine, first_scrape if setup.pacing else math.inf)
        self.store.set_endpoints(self.replicas)
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = count()
        self._polling = False
        self.router = self._build_router(self.store, build, Random(f"policy/{seed}"), listeners)
        self._intervals = (math.inf, math.inf)

    def _build_router(
        self, store: Datastore, build: Build, rng: Random, observers: Sequence[RouterObserver]
    ) -> Router:
        configured = build_router(
            store,
            lambda: self.now,
            rng,
            build.text,
            call_at=lambda at, action: self.call_at(at, lambda _: action(), None),
            source=build.source,
            settings=Settings(eject_sick_pods=False),
            observers=observers,
        )
        router = configured.router
        if build.peer:
            rule = build.peer(configured.context, {e: self.replicas[e].engine for e in store.endpoints})
            peer = Named(build.source, build.source, rule)
            router.adopt(Policy(Scheduler({}, peer), router.policy.detector, [peer]))
        return router

    def run(self, jobs: Iterable[Job], rate: float) -> list[Sample]:
        """Sends so many jobs a second, and returns a sample for each that went through the router."""
        samples = []
        for job in jobs:
            self.advance(job.at / rate)
            self._refresh()
            sample = Sample(self.now, job.prompt.tokens, job.output_tokens, priority=job.priority)
            if self.setup.bypass and self._rng.random() < self.setup.bypass:
                endpoint = self._rng.choice(self.store.endpoints[: math.ceil(len(self.replicas) / 4)])
                self._send(job, sample, endpoint, None)
            else:
                samples.append(sample)
                self._route(job, sample)
        self.advance(math.inf)
        return samples

    def call_at(self, at: float, action: Callable[[Any], None], argument: Any) -> None:
        heappush(self._events, (at, next(self._order), action, argument))

    def advance(self, until: float) -> None:
        events = self._events
        while events and events[0][0] <= until:
            self.now, _, action, argument = heappop(events)
            action(argument)
        if until < math.inf:
            self.now = until

    def _route(self, job: Job, sample: Sample) -> None:
        models, text = self.store.models, job.prompt.text()
        if str(job.priority) not in models.objectives:
            models.set_objectives({**models.objectives, str(job.priority): job.priority})
        request = Request(
            path="/v1/completions",
            arrived=self.now,
            body_bytes=len(text),
            api="completions",
            model=job.adapter or "simulated",
            prompts=(text,),
            stream=self.setup.responses != "whole",
            objective=str(job.priority),
            state={Job: job},
        )
        result = self.router.submit(request, partial(self._placed, job, sample))
        if not isinstance(result, Ticket):
            self._placed(job, sample, result)
        elif not self._polling:
            self._poll(None)

    def _placed(self, job: Job, sample: Sample, result: Booking | Rejected) -> None:
        if isinstance(result, Rejected):
            log.warning("the router refused requests: %s", result)
            return
        replica = self.replicas[result.lease.endpoint]
        replica.next_scrape = min(replica.next_scrape, self.now + self._intervals[0])
        self._send(job, sample, replica.endpoint, result)

    def _poll(self, _: None) -> None:
        """While requests wait in the router, any scrape may let one go."""
        self._refresh()
        self._polling = bool(self.router.flow.waiting and self.setup.pacing)
        if self._polling:
            self.call_at(self.now + min(self._intervals[0], _SCRAPE_DELAY), self._poll, None)

    def _refresh(self) -> None:
        if self.setup.pacing:
            busy = sum(map(is_busy, self.store.endpoints))
            self._intervals = self.setup.pacing.intervals(busy, len(self.replicas) - busy)
            for replica in self.replicas.values():
                self._deliver(replica)

    def _send(self, job: Job, sample: Sample, endpoint: Endpoint, booking: Booking | None) -> None:
        generation = Generation(
            job.prompt.tokens, job.output_tokens, job.prompt.blocks, (sample, booking), job.adapter
        )
        self.call_at(self.now + _DISPATCH, self._submit, (self.replicas[endpoint], generation))

    def _submit(self, pair: tuple[Replica, Generation]) -> None:
        replica, generation = pair
        self._scrape(replica)
        try:
            replica.engine.submit(generation, self.now)
        except ValueError:
            log.warning("requests failed because they are larger than an engine's whole KV cache")
            if booking := generation.owner[1]:
                booking.respond(400)
                booking.release(complete=True)
        self._set_alarm(replica)

    def _step(self, replica: Replica) -> None:
        if replica.alarm != self.now:
            return
        self._scrape(replica)
        replica.alarm = math.inf
        if news := replica.engine.step():
            self._deliver(replica)
            for generation in news:
                self._report(generation)
        self._set_alarm(replica)

    def _report(self, generation: Generation) -> None:
        sample, booking = generation.owner
        if booking is None:
            return
        if sample.first_token is None:
            sample.first_token, sample.cached_tokens = self.now, generation.cached_tokens
            if self.setup.responses == "streamed":
                booking.respond(200)
                booking.first_token()
        if generation.done:
            sample.ended = self.now
            if not booking.lease.status:
                booking.respond(200)
            # By default vLLM does not say how many tokens were cached.
            usage = Usage(generation.prompt_tokens, generation.output_tokens)
            booking.release(complete=True, usage=None if self.setup.responses == "hidden" else usage)

    def _set_alarm(self, replica: Replica) -> None:
        if replica.engine.due < replica.alarm:
            replica.alarm = replica.engine.due
            self.call_at(replica.alarm, self._step, replica)

    def _scrape(self, replica: Replica) -> None:
        if replica.next_scrape <= self.now:
            replica.scrape(self.now, self._intervals[not is_busy(replica.endpoint)])

    def _deliver(self, replica: Replica) -> None:
        """Hands the router the latest scrape to have arrived."""
        self._scrape(replica)
        scrapes, latest, taken_by = replica.scrapes, None, self.now - _SCRAPE_DELAY
        while scrapes and scrapes[0][0] <= taken_by:
            latest = scrapes.popleft()
        if latest:
            at, interval, gauges, adapters = latest
            metrics = Metrics(at, interval, "vllm", *gauges)
            metrics.max_lora = replica.engine.model.max_adapters
            metrics.running_lora, metrics.waiting_lora = adapters
            if self.setup.reports_capacity:
                metrics.block_size = _REPORTED_BLOCK
                metrics.num_blocks = replica.engine.model.kv_tokens // _REPORTED_BLOCK
            self.store.set_metrics(replica.endpoint, metrics)
