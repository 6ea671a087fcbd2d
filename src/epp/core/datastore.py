"""The pool as the picker sees it. Discovery, the scraper and the simulator all fill it the same way."""

from collections.abc import Callable, Iterable
from typing import Protocol

from epp.core.model_rules import Models
from epp.core.types import Endpoint, Metrics


class Watcher(Protocol):
    def endpoint_added(self, endpoint: Endpoint) -> None: ...
    def endpoint_removed(self, endpoint: Endpoint) -> None: ...
    def scraped(self, endpoint: Endpoint) -> None: ...


class Datastore:
    def __init__(self, name: str = "", namespace: str = "") -> None:
        self.name = name
        self.namespace = namespace
        self.synced = False
        """The pool is known and its pods have been listed. It may still be empty."""
        self.endpoints: tuple[Endpoint, ...] = ()
        self.models = Models()
        self.watchers: list[Watcher] = []
        self.after_change: list[Callable[[], None]] = []
        """Called once every watcher has heard of new endpoints or figures."""
        self._by_address: dict[str, Endpoint] = {}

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
        for watcher in self.watchers:
            for key, endpoint in before.items():
                if key not in after:
                    watcher.endpoint_removed(endpoint)
            for key, endpoint in after.items():
                if key not in before:
                    watcher.endpoint_added(endpoint)
        for callback in self.after_change:
            callback()

    def set_metrics(self, endpoint: Endpoint, metrics: Metrics) -> None:
        endpoint.metrics = metrics
        for watcher in self.watchers:
            watcher.scraped(endpoint)
        for callback in self.after_change:
            callback()

    def find(self, address: str) -> Endpoint | None:
        return self._by_address.get(address)
