"""The roles in which the router calls a plugin. `plugin/roles.py` has the others.

A class has a role if it has that role's methods. The picker asks for plugins by role, and never by class.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from epp.core.types import Endpoint, Request, Route

# Scheduling


@runtime_checkable
class Filter(Protocol):
    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """The endpoints that may serve the request."""


@runtime_checkable
class Scorer(Protocol):
    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        """One score in [0, 1] for each endpoint; higher is better."""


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


# Admission


@runtime_checkable
class Admitter(Protocol):
    def admit(self, request: Request, endpoints: Sequence[Endpoint]) -> None:
        """Raises `Rejected` to refuse the request. Runs just before the profiles.

        A class that sets `admits_on_arrival = True` goes by the request alone. It is also asked, with no
        endpoints, before the request queues, so that one that it refuses does not wait first.
        """


@runtime_checkable
class SaturationDetector(Protocol):
    def saturation(self, endpoints: Sequence[Endpoint]) -> float:
        """How full the endpoints are. At 1 or more the queue holds, or negative priorities are shed."""


# Prefix caches


@dataclass(slots=True)
class CacheMatch:
    """How much of a prompt one endpoint is believed to have cached."""

    tokens: Mapping[str, float]
    """By the fastest tier that holds them. The engine's own KV cache is `gpu`."""
    bytes: int
    """The length of the cached prefix, in any tier."""
    share: float
    """The part of the prompt that is cached, from 0 to 1."""


@runtime_checkable
class CacheIndex(Protocol):
    def cache_match(self, request: Request, endpoint: Endpoint) -> CacheMatch | None:
        """What the endpoint held before this request was sent to it. None if there is no prompt to match."""

    def cache_blocks(self) -> int:
        """The number of entries in the index, summed over the endpoints."""
