"""The pool as the picker sees it. Discovery, the scraper and the simulator all fill it the same way."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import filterfalse
from weakref import WeakSet

from epp.core.events import Events, Observer
from epp.core.guard import Guard
from epp.core.model_rules import ModelRules
from epp.core.types import Endpoint, Metrics


class Datastore:
    def __init__(self, name: str = "", namespace: str = "") -> None:
        self.name = name
        self.namespace = namespace
        self.synced = False
        """The pool is known and its pods have been listed. It may still be empty."""
        self.endpoints: tuple[Endpoint, ...] = ()
        self.has_ranks = False
        """Some port has several data-parallel ranks."""
        self.models = ModelRules()
        self.events = Events(Guard())
        """Reaches all present observers of this pool and its requests."""
        self.wake_queue: Callable[[], None] = lambda: None
        """Set by the router. Called after a change that may have made room, once all observers know of it."""
        self._ports: dict[tuple[str, str], tuple[Endpoint, ...]] = {}
        """Each port's ranks, by UID and address. Discovery knows of the first, and scrapes reveal the others."""
        self._by_address: dict[str, tuple[Endpoint, ...]] = {}
        self._to_drain: list[Endpoint] = []
        self._departed: WeakSet[Endpoint] = WeakSet()
        """Endpoints that have left the pool. Their open leases keep them alive."""

    def subscribe(self, observer: Observer) -> None:
        """Adds one of the picker's own observers. It is not told of the endpoints that are here already."""
        self._set_own([*self.events.own, observer])

    def unsubscribe(self, observer: Observer) -> None:
        self._set_own([other for other in self.events.own if other is not observer])

    def set_endpoints(self, found: Iterable[Endpoint]) -> None:
        """Replaces the whole set. An endpoint with the same UID and address keeps its object and state."""
        ports: dict[tuple[str, str], tuple[Endpoint, ...]] = {}
        self._to_drain = []
        for new in found:
            if new.drain:
                self._to_drain.append(new)
            elif not new.rank:
                key = new.uid, new.address
                for kept in ports.setdefault(key, self._ports.get(key, (new,))):
                    kept.name, kept.labels = _name(new, kept.rank), new.labels
        self._publish(ports)

    def draining(self) -> dict[str, int]:
        """The open requests of each endpoint that takes no more, by name.

        One that has left the pool is listed until its last request ends. One that was told to drain stays, at 0.
        """
        counts = {endpoint.name: 0 for endpoint in self._to_drain}
        for endpoint in self._departed:
            if endpoint.inflight:
                counts[endpoint.name] = counts.get(endpoint.name, 0) + endpoint.inflight
        return dict(sorted(counts.items()))

    def set_ranks(self, first: Endpoint, count: int) -> tuple[Endpoint, ...]:
        """Gives a port so many ranks, and returns them. The endpoint that discovery found is rank 0."""
        ranks = self.ranks(first)
        if len(ranks) != count and (key := (first.uid, first.address)) in self._ports:
            first.rank = 0 if count > 1 else None
            ranks = ranks[:count] + tuple(
                replace(first, name=_name(first, rank), rank=rank, metrics=Metrics(), inflight=0)
                for rank in range(len(ranks), count)
            )
            self._publish({**self._ports, key: ranks})
        return ranks

    def ranks(self, endpoint: Endpoint) -> tuple[Endpoint, ...]:
        """All the endpoints behind this one's port, in order."""
        return self._ports.get((endpoint.uid, endpoint.address), (endpoint,))

    def set_metrics(self, endpoint: Endpoint, metrics: Metrics) -> None:
        endpoint.metrics = metrics
        self.events.scraped(endpoint)
        self.wake_queue()

    def find(self, address: str, rank: int | None = None) -> Endpoint | None:
        """The endpoint at this address. If the port has no such rank, its first stands for it."""
        if not (ranks := self._by_address.get(address)):
            return None
        return ranks[rank] if rank and rank < len(ranks) else ranks[0]

    def _publish(self, ports: dict[tuple[str, str], tuple[Endpoint, ...]]) -> None:
        before, self._ports = self.endpoints, ports
        self.endpoints = tuple(endpoint for ranks in ports.values() for endpoint in ranks)
        self.has_ranks = len(self.endpoints) > len(ports)
        self._by_address = {address: ranks for (_, address), ranks in ports.items()}
        for endpoint in filterfalse(set(self.endpoints).__contains__, before):
            self._departed.add(endpoint)
            self.events.endpoint_removed(endpoint)
        for endpoint in filterfalse(set(before).__contains__, self.endpoints):
            self._departed.discard(endpoint)
            self.events.endpoint_added(endpoint)
        self.wake_queue()

    def _set_own(self, observers: list[Observer]) -> None:
        events = self.events
        self.events = Events(events.guard, events.plugins, observers, events.policy)


def _name(port: Endpoint, rank: int | None) -> str:
    return f"{port.name}-dp-{rank}" if rank else port.name
