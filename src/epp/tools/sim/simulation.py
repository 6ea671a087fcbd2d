"""A pool of model servers behind the real router, in virtual time.

`run` takes each job in turn: it plays the events that come before it, brings the router's view of the pool up
to date, and submits it. A routed request goes to its prefill server if it has one, and then to its destination.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from epp.config import WiredRouter, build_router
from epp.config.options import Settings
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.errors import Rejected
from epp.core.events import Observer
from epp.core.guard import Named
from epp.core.policy import Policy
from epp.core.queue import Ticket
from epp.core.scheduler import Scheduler
from epp.core.types import Request
from epp.plugin import Context
from epp.tools.sim.observed import SimulatedResponse, read_job
from epp.tools.sim.pool import Engines, SimulatedPool
from epp.tools.sim.servers import SCRAPE_DELAY_S, Exchange
from epp.tools.sim.setup import Setup
from epp.tools.sim.stats import Sample
from epp.tools.sim.workloads import Job

__all__ = ["Build", "Clients", "Engines", "Setup", "Simulation"]

log = logging.getLogger(__name__)

_FINE_CHUNK_COUNT_INTERVAL_S = 0.05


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
class Clients:
    """A closed loop: each client sends the next job as soon as its last has ended."""

    count: int
    joining_s: float = 0.0
    """They join at even intervals over this time."""
    backoff_s: float = 1.0
    """The pause after a request that failed through no fault of its own."""


class Simulation(SimulatedPool):
    def __init__(self, setup: Setup, build: Build, seed: int, observers: Sequence[Observer] = ()) -> None:
        super().__init__(setup, seed)
        self.exchanges: list[Exchange] = []
        """Each request that went through the router."""
        self._luck = Random(f"luck/{seed}")
        self._sent = 0
        self._polling = False
        self._reads_bodies = build.peer is None
        self._clients: Clients | None = None
        self._unsent: Iterator[Job] = iter(())
        self.routers = self._build_routers(build, seed, observers)

    def run(self, jobs: Iterable[Job], rate: float) -> list[Sample]:
        """Sends `rate` jobs a second, and returns a sample for each that went through the router."""
        for job in jobs:
            self._advance(job.at / rate)
            self._send(job)
        return self._drain()

    def run_clients(self, jobs: Iterable[Job], clients: Clients) -> list[Sample]:
        """As `run`, in a closed loop. The jobs' own times are not used."""
        self._clients, self._unsent = clients, iter(jobs)
        for index in range(clients.count):
            self.call_at(clients.joining_s * index / clients.count, self._send_next, None)
        return self._drain()

    def plugin_faults(self) -> Counter[tuple[str, str, str]]:
        """The calls into plugins that failed, by extension point, plugin name and plugin type."""
        return sum((router.guard.faults for router in self.routers), Counter())

    def ejections(self) -> int:
        detectors = [router.outliers for router in self.routers if router.outliers]
        return sum(record.ejections for detector in detectors for record in detector.records.values())

    # Clients.

    def _drain(self) -> list[Sample]:
        self._advance(math.inf)
        return [exchange.sample for exchange in self.exchanges]

    def _send_next(self, _: None) -> None:
        if job := next(self._unsent, None):
            self._send(job)

    def _send(self, job: Job) -> None:
        self._update_faults(self._sent)
        self._sent += 1
        self._refresh()
        sample = Sample(self.now, job.prompt.tokens, job.output_tokens, priority=job.priority)
        exchange = Exchange(job, sample, self._luck.random())
        if self.setup.bypass and self._rng.random() < self.setup.bypass:
            endpoints = self.store.endpoints
            endpoint = self._rng.choice(endpoints[: math.ceil(len(endpoints) / 4)])
            self._dispatch(exchange, self.servers[endpoint.uid])
        else:
            self.exchanges.append(exchange)
            self._route(exchange)

    def _ended(self, exchange: Exchange) -> None:
        if self._clients:
            backs_off = exchange.failure and self.setup.can_serve(exchange.job)
            self.call_at(self.now + (self._clients.backoff_s if backs_off else 0), self._send_next, None)

    # Routing.

    def _build_routers(self, build: Build, seed: int, observers: Sequence[Observer]) -> list[WiredRouter]:
        return [self._build_router(self.store, build, Random(f"policy/{seed}"), observers)]

    def _choose_router(self) -> WiredRouter:
        return self.routers[0]

    def _build_router(
        self, store: Datastore, build: Build, rng: Random, observers: Sequence[Observer]
    ) -> WiredRouter:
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
            rule = build.peer(configured.context, self.engines)
            peer = Named(build.source, build.source, rule)
            router.adopt(Policy(Scheduler({}, peer), router.policy.detector, [peer]))
        return router

    def _route(self, exchange: Exchange) -> None:
        router, job = self._choose_router(), exchange.job
        models, objective = router.store.models, str(job.priority)
        if objective not in models.objectives:
            models.set_objectives({**models.objectives, objective: job.priority})
        request = Request(arrived=self.now, objective=objective, state={Job: job})
        if self._reads_bodies:
            read_job(request, job, len(self.exchanges), stream=self.setup.responses != "whole")
        result = router.submit(request, partial(self._placed, exchange))
        if request.tpot_target_s:
            # Placement by targets goes by each answer's tokens so far, which a real picker always knows.
            self._chunk_count_interval_s = _FINE_CHUNK_COUNT_INTERVAL_S
        if not isinstance(result, Ticket):
            self._placed(exchange, result)
        elif not self._polling:
            self._poll(None)

    def _placed(self, exchange: Exchange, result: Booking | Rejected) -> None:
        if isinstance(result, Rejected):
            log.warning("the router refused requests: %s", result)
            self._end(exchange, "refused by the router")
            return
        for lease in (result.lease, *result.stages):
            # The server is busy now, so it is scraped sooner.
            server = self.servers[lease.endpoint.uid]
            server.next_scrape_at = min(server.next_scrape_at, self.now + self._scrape_intervals_s[0])
        destination = self.servers[result.lease.endpoint.uid]
        exchange.response = SimulatedResponse(
            result, exchange.job, destination.engine.model, self.setup.responses, self.setup.usage
        )
        if prefill := result.route.stages.get("prefill"):
            exchange.prefill_server = self.servers[prefill.uid]
        self._dispatch(exchange, destination)

    def _poll(self, _: None) -> None:
        """Refreshes often while requests are queued in a router, because any scrape may let one go."""
        self._refresh()
        self._polling = any(router.flow.waiting for router in self.routers)
        if self._polling:
            self.call_at(self.now + min(self._scrape_intervals_s[0], SCRAPE_DELAY_S), self._poll, None)
