"""Waiting requests: a band for each priority, a lane for each set of endpoints, and a flow for each tenant.

Everything is kept in order, so that choosing, adding or removing a request takes O(log n) comparisons.
"""

import math
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from operator import attrgetter

from epp.core.guard import Guard, number_from
from epp.core.queue import Ticket
from epp.core.types import Endpoint, Request
from epp.flow_control.spec import BandSpec

_MAX_LANES = 64
"""For each band. Clients choose model names, so further requests share the lane of their base model."""
_MAX_MOVES = 64
"""The most flows that are moved back for one dispatch. Past it, a flow keeps a place that is out of date."""


@dataclass(slots=True, eq=False)
class Flow:
    """One tenant's requests in one lane, in the ordering policy's order. It is never empty."""

    lane: "Lane"
    tenant: str
    tickets: list[Ticket] = field(default_factory=list)
    place: tuple[float, tuple[float, int]] = (0.0, (0.0, 0))
    """When the fairness policy last said that it is due, then its first ticket's order."""
    length: tuple[int, int] = (0, 0)
    """How many tickets it has, then a number that no other flow has."""


@dataclass(slots=True, eq=False)
class Lane:
    """The requests of one priority that the same endpoints could serve. It is never empty."""

    key: Hashable
    base_model: str
    model: str | None
    """The model that its requests ask for. None if they overflowed from other lanes."""
    endpoints: Sequence[Endpoint] | None = None
    """The endpoints that it waits for. None when they have to be looked up again."""
    flows: dict[str, Flow] = field(default_factory=dict)
    line: list[Flow] = field(default_factory=list)
    """The flows by `place`."""
    requests: int = 0

    def example(self) -> Request:
        """A request that stands for all of the lane's."""
        if self.model is None:
            return Request(target_model=self.base_model)
        return self.line[0].tickets[0].request


_ORDER, _PLACE, _LENGTH = attrgetter("order"), attrgetter("place"), attrgetter("length")


@dataclass(slots=True)
class Band:
    """The waiting requests of one priority. If one of its policies fails, they go in order of arrival."""

    spec: BandSpec
    guard: Guard
    lanes: dict[Hashable, Lane] = field(default_factory=dict)
    tickets: OrderedDict[Ticket, Flow] = field(default_factory=OrderedDict)
    """Oldest first."""
    flows: list[Flow] = field(default_factory=list)
    """Shortest first."""
    requests: int = 0
    bytes: int = 0
    _tenants: dict[str, Counter[str]] = field(default_factory=dict)
    """By base model: how many flows each tenant has."""

    def __post_init__(self) -> None:
        self.guard.declare("OrderingPolicy", self.spec.ordering)
        self.guard.declare("FairnessPolicy", self.spec.fairness)

    def add(self, ticket: Ticket, needs: Hashable) -> None:
        """`needs` is equal for requests that the same endpoints could serve."""
        ordering, tenant = self.spec.ordering, ticket.request.fairness_id
        arguments = (ordering.plugin.rank, ticket)
        rank = self.guard.call("OrderingPolicy", ordering, number_from, arguments, ticket.enqueued)
        ticket.order = rank, ticket.order[1]
        lane, is_new = self._lane(ticket, needs), False
        if flow := lane.flows.get(tenant):
            self._unlist(flow)
        else:
            flow = lane.flows[tenant] = Flow(lane, tenant)
            tenants = self._tenants.setdefault(lane.base_model, Counter())
            is_new = tenant not in tenants
            tenants[tenant] += 1
        insort(flow.tickets, ticket, key=_ORDER)
        self._list(flow, is_new)
        self.tickets[ticket] = flow
        lane.requests += 1
        self.requests += 1
        self.bytes += ticket.size

    def remove(self, ticket: Ticket) -> None:
        flow = self.tickets.pop(ticket)
        lane = flow.lane
        self._unlist(flow)
        del flow.tickets[bisect_left(flow.tickets, ticket.order, key=_ORDER)]
        lane.requests -= 1
        self.requests -= 1
        self.bytes -= ticket.size
        if flow.tickets:
            self._list(flow)
            return
        del lane.flows[flow.tenant]
        tenants = self._tenants[lane.base_model]
        tenants[flow.tenant] -= 1
        if not tenants[flow.tenant]:
            del tenants[flow.tenant]
        if not tenants:
            del self._tenants[lane.base_model]
        if not lane.flows:
            del self.lanes[lane.key]

    def next(self, has_room: Callable[[Lane], bool]) -> Ticket | None:
        """The ticket whose turn it is, among the lanes that have room.

        Tenants compete for the endpoints of one base model. Between base models, the earlier request decides.
        """
        lanes = sorted(self.lanes.values(), key=lambda lane: lane.line[0].tickets[0].order)
        if (first := next(filter(has_room, lanes), None)) is None:
            return None
        heads = self._heads([lane for lane in lanes if lane.base_model == first.base_model], has_room)
        arguments = (heads, len(self._tenants[first.base_model]), has_room)
        fallback = first.line[0].tickets[0]
        return self.guard.call("FairnessPolicy", self.spec.fairness, self._take_turn, arguments, fallback)

    def last(self) -> Ticket:
        """The ticket to evict first: the tail of the longest flow."""
        return self.flows[-1].tickets[-1]

    def gives_way_to(self, ticket: Ticket) -> bool:
        """Whether `last` should leave a full band, so that this ticket can stay."""
        return self.spec.shares_room and len(self.flows[-1].tickets) > len(self.tickets[ticket].tickets)

    def _lane(self, ticket: Ticket, needs: Hashable) -> Lane:
        key = ticket.base_model, needs
        if overflows := key not in self.lanes and len(self.lanes) >= _MAX_LANES:
            key = ticket.base_model, None
        if key not in self.lanes:
            self.lanes[key] = Lane(key, ticket.base_model, None if overflows else ticket.request.target_model)
        return self.lanes[key]

    def _heads(self, lanes: Sequence[Lane], has_room: Callable[[Lane], bool]) -> Iterator[Ticket]:
        """The first ticket of each flow, soonest due first. It does only as much work as is read."""
        fronts = [(lane.line[0].place, 0, lane) for lane in lanes]
        heapify(fronts)
        moves = 0
        while fronts:
            _, index, lane = heappop(fronts)
            if not has_room(lane):
                continue
            flow = lane.line[index]
            # Its tenant may have been charged since, for output or in another lane.
            if moves < _MAX_MOVES and (due := self._due(flow)) > flow.place[0]:
                moves += 1
                del lane.line[index]
                flow.place = due, flow.place[1]
                insort(lane.line, flow, key=_PLACE)
            else:
                yield flow.tickets[0]
                index += 1
            if index < len(lane.line):
                heappush(fronts, (lane.line[index].place, index, lane))

    def _take_turn(self, heads: Iterator[Ticket], tenants: int, has_room: Callable[[Lane], bool]) -> Ticket:
        ticket = self.spec.fairness.plugin.take_turn(heads, tenants)
        if ticket not in self.tickets or not has_room(self.tickets[ticket].lane):
            raise ValueError("returned a ticket that was not offered")
        return ticket

    def _due(self, flow: Flow, is_new: bool = False) -> float:
        fairness = self.spec.fairness
        arguments = (fairness.plugin.due, flow.tickets[0], is_new)
        return self.guard.call("FairnessPolicy", fairness, number_from, arguments, -math.inf)

    def _list(self, flow: Flow, is_new: bool = False) -> None:
        order = flow.tickets[0].order
        flow.place, flow.length = (self._due(flow, is_new), order), (len(flow.tickets), order[1])
        insort(flow.lane.line, flow, key=_PLACE)
        insort(self.flows, flow, key=_LENGTH)

    def _unlist(self, flow: Flow) -> None:
        del flow.lane.line[bisect_left(flow.lane.line, flow.place, key=_PLACE)]
        del self.flows[bisect_left(self.flows, flow.length, key=_LENGTH)]
