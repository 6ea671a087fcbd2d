"""A pool of model servers behind the real router, in virtual time.

`run` takes each job in turn: it plays the events that come before it, brings the router's view of the pool up
to date, and submits it. A routed request goes to its prefill server if it has one, and then to its destination.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any

from epp.config import build_router
from epp.config.options import Settings
from epp.config.pacing import Pacing, is_busy
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.errors import Rejected
from epp.core.events import Observer
from epp.core.guard import Named
from epp.core.policy import Policy
from epp.core.router import Router
from epp.core.scheduler import Scheduler
from epp.core.types import Endpoint, Request, Ticket
from epp.plugin import Context
from epp.tools.sim.engine import Engine, EngineModel, Generation
from epp.tools.sim.responses import Responses, SimulatedResponse
from epp.tools.sim.servers import SCRAPE_DELAY_S, Server
from epp.tools.sim.stats import Sample
from epp.tools.sim.workloads import Job

log = logging.getLogger(__name__)

Engines = dict[Endpoint, Engine]

_NETWORK_DELAY_S = 0.005
"""For a request to reach a server, from the gateway or from another server."""
_CHUNK_COUNT_INTERVAL_S = 1.0


@dataclass(frozen=True, slots=True)
class Build:
    """What the router is built from."""

    text: str | None = None
    """A config; None is the built-in one."""
    source: str = "built-in"
    """Names the config in messages."""
    peer: Callable[[Context, Engines], Any] | None = None
    """Makes another router's rule, which replaces our plugins and our ejection. It may look inside the engines."""


@dataclass(frozen=True, slots=True)
class Setup:
    """The pool, and what the router gets to see of it."""

    engines: Sequence[EngineModel]
    """One for each model server."""
    responses: Responses = "streamed"
    pacing: Pacing | None = field(default_factory=Pacing)
    """None makes no scrapes."""
    bypass: float = 0.0
    """The share of requests that other clients send straight to the first quarter of the servers."""
    reports_capacity: bool = True
    """Whether the metrics give the size of the KV cache."""
    labels: Mapping[int, Mapping[str, str]] = field(default_factory=dict)
    """By the server's index."""
    failing: Collection[int] = ()
    """The indexes of the servers that answer every request with 500."""


def server_names(servers: int) -> list[str]:
    return [f"replica-{i}" for i in range(servers)]


@dataclass(slots=True)
class _OpenRequest:
    """A request on its way through the servers."""

    job: Job
    sample: Sample
    destination: Server
    response: SimulatedResponse | None = None
    """None if it bypassed the router."""
    prefill_server: Server | None = None
    """With split serving, the server that computes its prompt."""
    prefilled: bool = False
    """That server has finished."""

    @property
    def in_prefill_stage(self) -> bool:
        return self.prefill_server is not None and not self.prefilled


class Simulation:
    def __init__(self, setup: Setup, build: Build, seed: int, observers: Sequence[Observer] = ()) -> None:
        self.now = 0.0
        self.setup = setup
        self._rng = Random(f"pool/{seed}")
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = count()
        self._polling = False
        self._scrape_intervals_s = (math.inf, math.inf)
        """For a busy server, and for an idle one."""
        self._chunks_counted_at = 0.0
        servers = [
            self._make_server(i, name, seed) for i, name in enumerate(server_names(len(setup.engines)))
        ]
        self.servers = {server.endpoint.uid: server for server in servers}
        self.store = Datastore("simulated")
        self.store.set_endpoints(server.endpoint for server in servers)
        self.routers = self._build_routers(build, seed, observers)

    def run(self, jobs: Iterable[Job], rate: float) -> list[Sample]:
        """Sends `rate` jobs a second, and returns a sample for each that went through the router."""
        samples = []
        for job in jobs:
            self._advance(job.at / rate)
            self._refresh()
            sample = Sample(self.now, job.prompt.tokens, job.output_tokens, priority=job.priority)
            if self.setup.bypass and self._rng.random() < self.setup.bypass:
                endpoint = self._rng.choice(self.store.endpoints[: math.ceil(len(self.servers) / 4)])
                request = _OpenRequest(job, sample, self.servers[endpoint.uid])
                self.call_at(self.now + _NETWORK_DELAY_S, self._arrive, request)
            else:
                samples.append(sample)
                self._route(job, sample)
        self._advance(math.inf)
        return samples

    def plugin_faults(self) -> Counter[tuple[str, str, str]]:
        """The calls into plugins that failed, by extension point, plugin name and plugin type."""
        return sum((router.guard.faults for router in self.routers), Counter())

    def ejections(self) -> int:
        detectors = [router.outliers for router in self.routers if router.outliers]
        return sum(record.ejections for detector in detectors for record in detector.records.values())

    def call_at(self, at: float, action: Callable[[Any], None], argument: Any) -> None:
        heappush(self._events, (at, next(self._order), action, argument))

    def _advance(self, until: float) -> None:
        events = self._events
        while events and events[0][0] <= until:
            self.now, _, action, argument = heappop(events)
            action(argument)
        if until < math.inf:
            self.now = until

    def _make_server(self, index: int, name: str, seed: int) -> Server:
        setup = self.setup
        labels = setup.labels.get(index, {})
        # The first scrape is in the past, so that the first request finds metrics.
        first_scrape_at = self._rng.random() - 2
        return Server(
            Endpoint(name, "127.0.0.1", 8000 + index, pod=name, uid=str(index), labels=labels),
            Engine(setup.engines[index], Random(f"engine/{seed}/{index}"), leap=True),
            first_scrape_at if setup.pacing else math.inf,
            failing=index in setup.failing,
            reports_capacity=setup.reports_capacity,
        )

    # Routing.

    def _build_routers(self, build: Build, seed: int, observers: Sequence[Observer]) -> list[Router]:
        return [self._build_router(self.store, build, Random(f"policy/{seed}"), observers)]

    def _choose_router(self) -> Router:
        return self.routers[0]

    def _build_router(
        self, store: Datastore, build: Build, rng: Random, observers: Sequence[Observer]
    ) -> Router:
        configured = build_router(
            store,
            lambda: self.now,
            rng,
            build.text,
            call_at=lambda at, action: self.call_at(at, lambda _: action(), None),
            source=build.source,
            settings=Settings(eject_sick_pods=False) if build.peer else Settings(),
            observers=observers,
        )
        router = configured.router
        if build.peer:
            rule = build.peer(configured.context, {e: self.servers[e.uid].engine for e in store.endpoints})
            peer = Named(build.source, build.source, rule)
            router.adopt(Policy(Scheduler({}, peer), router.policy.detector, [peer]))
        return router

    def _route(self, job: Job, sample: Sample) -> None:
        router = self._choose_router()
        models, objective, text = router.store.models, str(job.priority), job.prompt.text()
        if objective not in models.objectives:
            models.set_objectives({**models.objectives, objective: job.priority})
        request = Request(
            path="/v1/completions",
            arrived=self.now,
            body_bytes=len(text),
            api="completions",
            model=job.adapter or "simulated",
            prompts=(text,),
            stream=self.setup.responses != "whole",
            objective=objective,
            state={Job: job},
        )
        result = router.submit(request, partial(self._placed, job, sample))
        if not isinstance(result, Ticket):
            self._placed(job, sample, result)
        elif not self._polling:
            self._poll(None)

    def _placed(self, job: Job, sample: Sample, result: Booking | Rejected) -> None:
        if isinstance(result, Rejected):
            log.warning("the router refused requests: %s", result)
            return
        for lease in (result.lease, *result.stages):
            # The server is busy now, so it is scraped sooner.
            server = self.servers[lease.endpoint.uid]
            server.next_scrape_at = min(server.next_scrape_at, self.now + self._scrape_intervals_s[0])
        response = SimulatedResponse(result, self.setup.responses)
        request = _OpenRequest(job, sample, self.servers[result.lease.endpoint.uid], response)
        if prefill := result.route.stages.get("prefill"):
            request.prefill_server = self.servers[prefill.uid]
        self.call_at(self.now + _NETWORK_DELAY_S, self._arrive, request)

    # Serving.

    def _arrive(self, request: _OpenRequest) -> None:
        """Gives a request to the server of its next stage."""
        job, response = request.job, request.response
        server, output_tokens = request.destination, job.output_tokens
        if request.prefill_server and not request.prefilled:
            server, output_tokens = request.prefill_server, 1
        generation = Generation(
            job.prompt.tokens, output_tokens, job.prompt.blocks, request, job.adapter, request.prefilled
        )
        # With split serving it is the destination that calls the prefill server, so both must work.
        status = 500 if server.failing or request.destination.failing else self._submit(server, generation)
        if response and status != 200:
            response.failed(status)
        elif response and not request.in_prefill_stage:
            response.accepted()

    def _submit(self, server: Server, generation: Generation) -> int:
        """Returns the HTTP status."""
        self._scrape(server)
        try:
            server.engine.submit(generation, self.now)
        except ValueError:
            log.warning("requests failed because they are larger than an engine's whole KV cache")
            return 400
        self._schedule_step(server)
        return 200

    def _schedule_step(self, server: Server) -> None:
        if server.engine.due < server.step_at:
            server.step_at = server.engine.due
            self.call_at(server.step_at, self._step, server)

    def _step(self, server: Server) -> None:
        if server.step_at != self.now:
            # An arrival brought this step forward, and it has been taken.
            return
        self._scrape(server)
        server.step_at = math.inf
        if changed := server.engine.step():
            self._deliver_metrics(server)
            for generation in changed:
                self._report(generation)
        self._schedule_step(server)

    def _report(self, generation: Generation) -> None:
        """Passes on a generation's first token or its end."""
        request: _OpenRequest = generation.owner
        sample, response = request.sample, request.response
        if response is None:
            return
        if not request.prefilled:
            sample.cached_tokens = generation.cached_tokens
        if request.in_prefill_stage:
            request.prefilled = True
            transfer_s = request.destination.engine.transfer_s(generation)
            self.call_at(self.now + _NETWORK_DELAY_S + transfer_s, self._arrive, request)
            return
        if sample.first_token is None:
            sample.first_token = self.now
            response.generated(1)
        if generation.done:
            sample.ended = self.now
            response.generated(generation.output_tokens)
            response.completed(generation.prompt_tokens, generation.output_tokens)

    # Keeping the router up to date.

    def _refresh(self) -> None:
        if self.now - self._chunks_counted_at >= _CHUNK_COUNT_INTERVAL_S:
            self._count_chunks()
        if self.setup.pacing:
            busy = sum(map(is_busy, self.store.endpoints))
            self._scrape_intervals_s = self.setup.pacing.intervals(busy, len(self.servers) - busy)
            for server in self.servers.values():
                self._deliver_metrics(server)

    def _poll(self, _: None) -> None:
        """Refreshes often while requests are queued in a router, because any scrape may let one go."""
        self._refresh()
        self._polling = any(router.flow.waiting for router in self.routers)
        if self._polling:
            self.call_at(self.now + min(self._scrape_intervals_s[0], SCRAPE_DELAY_S), self._poll, None)

    def _count_chunks(self) -> None:
        """Shows the router that streams are moving. It would take a long answer for a stall otherwise."""
        self._chunks_counted_at = self.now
        for server in self.servers.values():
            for generation, tokens in server.engine.progress(self.now):
                if response := generation.owner.response:
                    response.generated(tokens)

    def _scrape(self, server: Server) -> None:
        if server.next_scrape_at <= self.now:
            server.take_scrapes(self.now, self._scrape_intervals_s[not is_busy(server.endpoint)])

    def _deliver_metrics(self, server: Server) -> None:
        self._scrape(server)
        if metrics := server.new_metrics(self.now):
            self.store.set_metrics(server.endpoint, metrics)
