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
    tickets: dict[Ticket, str] = field(default_factory=dict)
    """Oldest first, each with the fairness id that it entered under."""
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
        name = self.tickets[ticket] = ticket.request.fairness_id
        insort(self.flows.setdefault(name, []), ticket, key=_ORDER)
        self.requests += 1
        self.bytes += ticket.size

    def remove(self, ticket: Ticket) -> None:
        name = self.tickets.pop(ticket)
        flow = self.flows[name]
        del flow[bisect_left(flow, ticket.order, key=_ORDER)]
        if not flow:
            del self.flows[name]
        self.requests -= 1
        self.bytes -= ticket.size

    def next(self) -> Ticket:
        """The ticket whose turn it is. Its flow goes to the back."""
        ticket = self.guard.call("FairnessPolicy", self.spec.fairness, self._take_turn, (), None)
        if ticket is None:
            self._restore_flows()
            ticket = min((flow[0] for flow in self.flows.values()), key=_ORDER)
        name = self.tickets[ticket]
        self.flows[name] = self.flows.pop(name)
        return ticket

    def last(self) -> Ticket:
        """The ticket to evict first: the tail of the longest flow."""
        return max(self.flows.values(), key=len)[-1]

    def _take_turn(self) -> Ticket | None:
        ticket = self.spec.fairness.plugin.take_turn(self.flows)
        if ticket not in self.tickets:
            raise ValueError("returned a ticket that is not waiting in this band")
        if ticket not in self.flows.get(self.tickets[ticket], ()):
            raise ValueError("removed the ticket from `flows`, which it may only read")
        return ticket

    def _restore_flows(self) -> None:
        """Puts back any tickets that a faulty fairness policy took out of `flows`."""
        if sum(map(len, self.flows.values())) != self.requests:
            self.flows = {}
            for ticket in sorted(self.tickets, key=_ORDER):
                self.flows.setdefault(self.tickets[ticket], []).append(ticket)
