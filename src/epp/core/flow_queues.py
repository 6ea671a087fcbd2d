"""Waiting requests: a band for each priority, and in it a flow for each fairness id."""

from bisect import bisect_left, insort
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol, runtime_checkable

from epp.core.booking import Booking
from epp.core.errors import Code, Rejected
from epp.core.types import Request
from epp.plugin import SaturationDetector

Done = Callable[[Booking | Rejected], None]
"""Takes the end of a request's wait. It must not raise."""


@dataclass(slots=True, eq=False)
class Ticket:
    request: Request
    done: Done
    enqueued: float
    serial: int
    size: int
    order: tuple[float, int] = (0.0, 0)
    """Its place in its flow; lowest goes first."""


Flows = Mapping[str, Sequence[Ticket]]
"""A band's flows by fairness id, least recently served first. None is empty."""


@runtime_checkable
class Ordering(Protocol):
    def rank(self, ticket: Ticket) -> float:
        """Lowest goes first; of equals, the earliest to arrive."""


@runtime_checkable
class Fairness(Protocol):
    def take_turn(self, flows: Flows) -> Ticket:
        """The head of the flow that goes now."""


@runtime_checkable
class UsageLimit(Protocol):
    def ceiling(self, priority: int, priorities: Sequence[int]) -> float:
        """The saturation at which a band stops. `priorities` are those of all bands, highest first."""


@dataclass(frozen=True, slots=True)
class Limits:
    """Zero is no limit."""

    requests: int = 0
    bytes: int = 0

    def passed_by(self, requests: int, size: int) -> bool:
        return 0 < self.requests < requests or 0 < self.bytes < size


@dataclass(frozen=True, slots=True)
class BandSpec:
    limits: Limits
    fairness: Fairness
    ordering: Ordering


@dataclass(frozen=True, slots=True)
class FlowSpec:
    """What a config says about flow control."""

    detector: SaturationDetector
    usage_limit: UsageLimit
    limits: Limits
    bands: Mapping[int, BandSpec]
    default_band: BandSpec
    negative_band: BandSpec
    ttl: float
    no_endpoint_ttl: float
    expired: Code
    """GIE and llm-d answer an expired request differently."""

    def band(self, priority: int) -> BandSpec:
        return self.bands.get(priority) or (self.negative_band if priority < 0 else self.default_band)


_ORDER = attrgetter("order")


@dataclass(slots=True)
class Band:
    spec: BandSpec
    flows: dict[str, list[Ticket]] = field(default_factory=dict)
    requests: int = 0
    bytes: int = 0

    def add(self, ticket: Ticket) -> None:
        ticket.order = self.spec.ordering.rank(ticket), ticket.serial
        insort(self.flows.setdefault(ticket.request.fairness_id, []), ticket, key=_ORDER)
        self.requests += 1
        self.bytes += ticket.size

    def remove(self, ticket: Ticket) -> None:
        name = ticket.request.fairness_id
        flow = self.flows[name]
        del flow[bisect_left(flow, ticket.order, key=_ORDER)]
        if not flow:
            del self.flows[name]
        self.requests -= 1
        self.bytes -= ticket.size

    def next(self) -> Ticket:
        """The ticket whose turn it is. Its flow goes to the back."""
        ticket = self.spec.fairness.take_turn(self.flows)
        name = ticket.request.fairness_id
        self.flows[name] = self.flows.pop(name)
        return ticket

    def last(self) -> Ticket:
        """The ticket that is easiest to spare: the tail of the longest flow."""
        return max(self.flows.values(), key=len)[-1]
