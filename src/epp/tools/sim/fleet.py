"""Several pickers in front of one simulated pool, sharing their state or not."""

import math
from dataclasses import replace
from functools import partial
from random import Random

from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.events import Events, Observer, RouterObserver
from epp.core.router import Router
from epp.core.types import Endpoint
from epp.replication.mirror import Mirror
from epp.replication.outbox import PACE, Outbox
from epp.tools.sim.simulation import Build, Replica, Setup, Simulation
from epp.tools.sim.stats import Sample
from epp.tools.sim.workloads import Job


class _Engines(dict[Endpoint, Replica]):
    """Each picker has endpoint objects of its own, which stand for the same engines."""

    def __missing__(self, endpoint: Endpoint) -> Replica:
        return next(replica for known, replica in self.items() if known.uid == endpoint.uid)


class _Busy(RouterObserver):
    """Scrapes are paced by what all pickers have sent."""

    def __init__(self, engines: _Engines) -> None:
        self._engines = engines

    def routed(self, booking: Booking) -> None:
        self._engines[booking.lease.endpoint].endpoint.inflight += 1

    def finished(self, booking: Booking) -> None:
        self._engines[booking.lease.endpoint].endpoint.inflight -= 1


class Fleet(Simulation, Observer):
    """The gateway gives each request to a picker at random. All pickers scrape at the same moments.

    Batches are written at the server's pace and applied `delay` seconds later. None shares nothing.
    """

    def __init__(self, setup: Setup, build: Build, seed: int, pickers: int, delay: float | None) -> None:
        super().__init__(setup, build, seed)
        self.replicas = engines = _Engines(self.replicas)
        self.store.events = Events(self.router.guard, own=[self])
        self.routers: list[Router] = []
        self.shared_bytes = 0
        self._delay = delay or 0.0
        self._gateway = Random(f"gateway/{seed}")
        self._mirrors: list[Mirror] = []
        self._written: dict[Outbox, float] = {}
        for i in range(pickers):
            store = Datastore(self.store.name)
            store.set_endpoints(map(replace, self.store.endpoints))
            outboxes = [] if delay is None else [Outbox(str(i), lambda: self.now)]
            router = self._build_router(
                store, build, Random(f"policy/{seed}/{i}"), [_Busy(engines), *outboxes]
            )
            self.routers.append(router)
            for outbox in outboxes:
                outbox.wake = partial(self._wake, outbox)
                self._mirrors.append(Mirror(outbox.name, router))

    def scraped(self, endpoint: Endpoint) -> None:
        for router in self.routers:
            if own := router.store.find(endpoint.address):
                router.store.set_metrics(own, endpoint.metrics)

    def _route(self, job: Job, sample: Sample) -> None:
        self.router = self._gateway.choice(self.routers)
        super()._route(job, sample)

    def _wake(self, outbox: Outbox) -> None:
        self.call_at(max(self.now, self._written.get(outbox, -math.inf) + PACE), self._write, outbox)

    def _write(self, outbox: Outbox) -> None:
        self._written[outbox] = self.now
        while outbox.pending:
            batch = outbox.take()
            self.shared_bytes += len(batch)
            self.call_at(self.now + self._delay, self._apply, batch)

    def _apply(self, batch: bytes) -> None:
        for mirror in self._mirrors:
            mirror.apply(batch, self._delay)
