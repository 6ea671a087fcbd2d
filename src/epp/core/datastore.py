"""The pool as the picker sees it. Discovery, the scraper and the simulator all fill it the same way."""

from collections.abc import Callable, Iterable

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
        self.models = ModelRules()
        self.events = Events(Guard())
        """Reaches all present observers of this pool and its requests."""
        self.wake_queue: Callable[[], None] = lambda: None
        """Set by the router. Called after a change that may have made room, once all observers know of it."""
        self._by_address: dict[str, Endpoint] = {}

    def subscribe(self, observer: Observer) -> None:
        """Adds one of the picker's own observers. It is not told of the endpoints that are here already."""
        self._set_own([*self.events.own, observer])

    def unsubscribe(self, observer: Observer) -> None:
        self._set_own([other for other in self.events.own if other is not observer])

    def set_endpoints(self, found: Iterable[Endpoint]) -> None:
        """Replaces the whole set. An endpoint with the same UID and address keeps its object and state."""
        before = {(e.uid, e.address): e for e in self.endpoints}
        after: dict[tuple[str, str], Endpoint] = {}
        for new in found:
            key = new.uid, new.address
            kept = after.setdefault(key, before.get(key, new))
            kept.name, kept.labels = new.name, new.labels
        self.endpoints = tuple(after.values())
        self._by_address = {e.address: e for e in self.endpoints}
        for key, endpoint in before.items():
            if key not in after:
                self.events.endpoint_removed(endpoint)
        for key, endpoint in after.items():
            if key not in before:
                self.events.endpoint_added(endpoint)
        self.wake_queue()

    def set_metrics(self, endpoint: Endpoint, metrics: Metrics) -> None:
        endpoint.metrics = metrics
        self.events.scraped(endpoint)
        self.wake_queue()

    def find(self, address: str) -> Endpoint | None:
        return self._by_address.get(address)

    def _set_own(self, observers: list[Observer]) -> None:
        events = self.events
        self.events = Events(events.guard, events.plugins, observers, events.policy)
