"""Waiting requests: a band for each priority, and in each band a flow for each fairness id."""

from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from operator import attrgetter

from epp.core.errors import Code
from epp.core.guard import Guard, Named, number_from
from epp.core.roles import Fairness, Ordering, UsageLimit
from epp.core.types import Ticket


class QueueOutcome(Enum):
    """How a wait ended. The values are upstream's `outcome` label."""

    DISPATCHED = "Dispatched"
    FULL = "RejectedCapacity"
    FULL_AND_NO_ENDPOINTS = "RejectedNoEndpoints"
    EXPIRED = "EvictedTTL"
    EXPIRED_WITH_NO_ENDPOINTS = "EvictedNoEndpoints"
    CANCELLED = "EvictedContextCancelled"
    SHUT_DOWN = "EvictedOther"


@dataclass(frozen=True, slots=True)
class QueueLimits:
    """The most that may wait. Zero is no limit."""

    requests: int = 0
    bytes: int = 0

    def exceeded_by(self, requests: int, size: int) -> bool:
        return 0 < self.requests < requests or 0 < self.bytes < size


@dataclass(frozen=True, slots=True)
class BandSpec:
    """What a config says about one priority."""

    limits: QueueLimits
    fairness: Named[Fairness]
    ordering: Named[Ordering]
    ttl: float | None = None
    """Takes the place of `FlowSpec.ttl`."""


@dataclass(frozen=True, slots=True)
class FlowSpec:
    """What a config says about flow control."""

    usage_limit: Named[UsageLimit]
    limits: QueueLimits
    bands: Mapping[int, BandSpec]
    default_band: BandSpec
    negative_band: BandSpec
    ttl: float
    """The longest wait, in seconds."""
    no_endpoint_ttl: float
    """The longest wait while the pool is empty."""
    expired: Code
    """The answer to a request that waited too long, on which GIE and llm-d differ."""

    def band(self, priority: int) -> BandSpec:
        return self.bands.get(priority) or (self.negative_band if priority < 0 else self.default_band)


_ORDER = attrgetter("order")


@dataclass(slots=True)
class Band:
    """The waiting requests of one priority. If one of its policies fails, they go in order of arrival."""

    spec: BandSpec
    guard: Guard
    flows: dict[str, list[Ticket]] = field(default_factory=dict)
    """By fairness id, least recently served first."""
    tickets: dict[Ticket, None] = field(default_factory=dict)
    """Oldest first."""
    requests: int = 0
    bytes: int = 0

    def __post_init__(self) -> None:
        self.guard.declare("OrderingPolicy", self.spec.ordering)
        self.guard.declare("FairnessPolicy", self.spec.fairness)

    def add(self, ticket: Ticket) -> None:
        ordering = self.spec.ordering
        arguments = (ordering.plugin.rank, ticket)
        rank = self.guard.call("OrderingPolicy", ordering, number_from, arguments, ticket.enqueued)
        ticket.order = rank, ticket.order[1]
        insort(self.flows.setdefault(ticket.request.fairness_id, []), ticket, key=_ORDER)
        self.tickets[ticket] = None
        self.requests += 1
        self.bytes += ticket.size

    def remove(self, ticket: Ticket) -> None:
        name = ticket.request.fairness_id
        flow = self.flows[name]
        del flow[bisect_left(flow, ticket.order, key=_ORDER)]
        if not flow:
            del self.flows[name]
        del self.tickets[ticket]
        self.requests -= 1
        self.bytes -= ticket.size

    def next(self) -> Ticket:
        """The ticket whose turn it is. Its flow goes to the back."""
        ticket = self.guard.call("FairnessPolicy", self.spec.fairness, self._take_turn, (), None)
        if ticket is None:
            ticket = min((flow[0] for flow in self.flows.values()), key=_ORDER)
        name = ticket.request.fairness_id
        self.flows[name] = self.flows.pop(name)
        return ticket

    def last(self) -> Ticket:
        """The ticket to evict first: the tail of the longest flow."""
        return max(self.flows.values(), key=len)[-1]

    def _take_turn(self) -> Ticket | None:
        ticket = self.spec.fairness.plugin.take_turn(self.flows)
        if ticket not in self.flows.get(ticket.request.fairness_id, ()):
            raise ValueError("returned a ticket that is not waiting in this band")
        return ticket
