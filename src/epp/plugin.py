"""Everything that a plugin needs, and the only public module.

A plugin is a class with the methods of one or more of the protocols below. Its constructor may take
`params`, annotated with a subclass of `Params`, and `context`. Plugins run on the event loop between two
tokens of other requests: they must not block, and they need no locks.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from random import Random
from typing import Any, Protocol, TypeVar, runtime_checkable

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from epp.core.errors import Code, Rejected
from epp.core.types import Clock, Endpoint, Lease, Metrics, Outcome, Request, Route, Scores, Usage

__all__ = [
    "Admitter",
    "Code",
    "Context",
    "Endpoint",
    "Filter",
    "Lease",
    "Metrics",
    "Observer",
    "Outcome",
    "Params",
    "Picker",
    "ProfileHandler",
    "Rejected",
    "Request",
    "Route",
    "SaturationDetector",
    "Scorer",
    "Scores",
    "Usage",
    "register",
]

T = TypeVar("T")


@runtime_checkable
class Filter(Protocol):
    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """The endpoints that may serve the request."""


@runtime_checkable
class Scorer(Protocol):
    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        """One figure in [0, 1] for each endpoint; higher is better."""


@runtime_checkable
class Picker(Protocol):
    def pick(
        self, request: Request, endpoints: Sequence[Endpoint], scores: Sequence[float]
    ) -> Sequence[Endpoint]:
        """The destination, then any fallbacks. `scores` are the weighted sums."""


@runtime_checkable
class ProfileHandler(Protocol):
    def route(self, request: Request, run: Callable[[str], Sequence[Endpoint]]) -> Route:
        """`run(name)` gives that profile's picks, or nothing if its filters left nothing."""


@runtime_checkable
class SaturationDetector(Protocol):
    def saturation(self, endpoints: Sequence[Endpoint]) -> float:
        """How full the endpoints are. At 1 or more, requests of negative priority are shed."""


@runtime_checkable
class Admitter(Protocol):
    def admit(self, request: Request, endpoints: Sequence[Endpoint]) -> None:
        """Raises `Rejected` to refuse the request. Runs just before the profiles."""


class Observer:
    """Subclass this to keep state, and override what you need."""

    def arrived(self, request: Request) -> None:
        """The request is parsed, and not yet queued. Its `fairness_id` may still be changed."""

    def endpoint_added(self, endpoint: Endpoint) -> None:
        """The endpoint joined the pool, or was in it when this observer was built."""

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        """The endpoint left the pool. Its open leases are still released later."""

    def scraped(self, endpoint: Endpoint) -> None:
        """`endpoint.metrics` is new."""

    def booked(self, lease: Lease) -> None:
        """The request is on its way. `endpoint.inflight` already counts it."""

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        """The response began. What is put in `headers` is set on it.

        `served` is the address that the gateway says answered: empty if its metadata lacks that key,
        and None if it sent no metadata.
        """

    def first_token(self, lease: Lease) -> None:
        """The first piece of a streamed response arrived."""

    def released(self, lease: Lease) -> None:
        """Called exactly once for each `booked`, however the request ended."""


class Params(BaseModel):
    """A plugin's `parameters`. The field `max_queue` is written `maxQueue` in a config."""

    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, extra="forbid", frozen=True, allow_inf_nan=False
    )


@dataclass(slots=True)
class Context:
    """What a plugin is given. Use this clock and this generator, so that one seed gives one simulation."""

    clock: Clock
    rng: Random
    staleness: float = 2.0
    """The threshold to pass to `Metrics.fresh`."""
    profiles: Sequence[str] = ()
    """The names of the config's profiles."""
    plugins: dict[str, object] = field(default_factory=dict)
    """The plugins built so far, by name."""
    _shared: dict[Hashable, Any] = field(default_factory=dict)
    _askers: dict[Hashable, str] = field(default_factory=dict)
    """For each key of `_shared` that this config uses, the first plugin that asked for it."""

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """The one object under `key`, for plugins that share state. An `Observer` gets its events."""
        self._askers.setdefault(key, getattr(self.plugins, "building", ""))
        if key not in self._shared:
            self._shared[key] = make()
        value: T = self._shared[key]
        return value

    def _drop_unasked(self) -> None:
        """What an earlier config left behind would hold its memory, and miss the pool's changes."""
        for key in self._shared.keys() - self._askers.keys():
            del self._shared[key]

    @contextmanager
    def _restored_on_error(self) -> Iterator[None]:
        profiles, plugins, shared = self.profiles, self.plugins, dict(self._shared)
        try:
            yield
        except Exception:
            self.profiles, self.plugins = profiles, plugins
            self._shared.clear()
            self._shared.update(shared)
            raise

    def _observers(self) -> list[tuple[str, Observer]]:
        """Each with its name, or with that of the plugin that it serves."""
        shared = ((self._askers.get(key, ""), x) for key, x in self._shared.items())
        found = {id(x): (name, x) for name, x in (*shared, *self.plugins.items())}
        return [(name, x) for name, x in found.values() if isinstance(x, Observer)]


_registry: dict[str, type] = {}


def register(type_name: str) -> Callable[[type[T]], type[T]]:
    """Makes a class available to configs as `type: <type_name>`."""

    def decorate(cls: type[T]) -> type[T]:
        if _registry.setdefault(type_name, cls) is not cls:
            raise ValueError(f"plugin type {type_name!r} is taken by {_registry[type_name].__module__}")
        return cls

    return decorate


def _available() -> Mapping[str, Callable[[], type]]:
    """A loader for every type name. Third parties' code is imported only when a config names it."""
    installed = {point.name: point.load for point in entry_points(group="epp.plugins")}
    return installed | {name: (lambda cls=cls: cls) for name, cls in _registry.items()}
