"""Several replicas of the picker in front of one simulated pool, sharing their state or not."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from random import Random

from epp.config import WiredRouter
from epp.core.datastore import Datastore
from epp.core.events import Observer
from epp.core.types import Endpoint, Lease
from epp.replication.mirror import Mirror
from epp.replication.outbox import MIN_INTERVAL_S, Outbox
from epp.tools.sim.simulation import Build, Setup, Simulation


class Fleet(Simulation, Observer):
    """The gateway gives each request to a replica at random. All replicas scrape at the same moments.

    Each has a datastore, a queue and an outlier detector of its own. Updates are written at the server's pace
    and applied `delay_s` later. With None, nothing is shared.
    """

    def __init__(self, setup: Setup, build: Build, seed: int, replicas: int, delay_s: float | None) -> None:
        self.shared_bytes = 0
        self._replicas = replicas
        self._shares = delay_s is not None
        self._delay_s = delay_s or 0.0
        self._gateway = Random(f"gateway/{seed}")
        self._mirrors: list[Mirror] = []
        self._written_at: dict[Outbox, float] = {}
        super().__init__(setup, build, seed)
        self.store.subscribe(self)

    def scraped(self, endpoint: Endpoint) -> None:
        for router in self.routers:
            if own := router.store.find(endpoint.address):
                router.store.set_metrics(own, endpoint.metrics)

    def _build_routers(self, build: Build, seed: int, observers: Sequence[Observer]) -> list[WiredRouter]:
        routers = []
        for i in range(self._replicas):
            store = Datastore(self.store.name)
            store.set_endpoints(map(replace, self.store.endpoints))
            outboxes = [Outbox(str(i), lambda: self.now)] if self._shares else []
            own = [*observers, _PoolLoad(self.store), *outboxes]
            routers.append(router := self._build_router(store, build, Random(f"policy/{seed}/{i}"), own))
            for outbox in outboxes:
                outbox.wake = partial(self._wake, outbox)
                self._mirrors.append(Mirror(outbox.name, router))
        return routers

    def _choose_router(self) -> WiredRouter:
        return self._gateway.choice(self.routers)

    def _wake(self, outbox: Outbox) -> None:
        self.call_at(
            max(self.now, self._written_at.get(outbox, -math.inf) + MIN_INTERVAL_S), self._write, outbox
        )

    def _write(self, outbox: Outbox) -> None:
        self._written_at[outbox] = self.now
        while outbox.pending:
            batch = outbox.take()
            self.shared_bytes += len(batch)
            self.call_at(self.now + self._delay_s, self._apply, batch)

    def _apply(self, batch: bytes) -> None:
        for mirror in self._mirrors:
            mirror.apply(batch, self._delay_s)


class _PoolLoad(Observer):
    """Adds a replica's requests to the whole pool's endpoints, whose load sets the pace of scrapes."""

    def __init__(self, pool: Datastore) -> None:
        self._pool = pool

    def booked(self, lease: Lease) -> None:
        self._add(lease, 1)

    def released(self, lease: Lease) -> None:
        self._add(lease, -1)

    def _add(self, lease: Lease, requests: int) -> None:
        if endpoint := self._pool.find(lease.endpoint.address):
            endpoint.inflight += requests
