"""The queue in front of the scheduler. It moves only when it is told that something changed."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from itertools import count
from time import perf_counter
from typing import Protocol

from epp.core.booking import Booking
from epp.core.errors import Code, Rejected
from epp.core.flow_queues import Band, Done, FlowSpec, Ticket
from epp.core.types import Clock, Endpoint, Request
from epp.plugins.flow.saturation import by_stage

# Figures go stale and ejections lapse with no event, so a queue that stands still is looked at this often.
_RECHECK = 0.25
_MAX_RETRY_AFTER = 60


class Exit(Enum):
    """How a wait ended, in upstream's words."""

    DISPATCHED = "Dispatched"
    FULL = "RejectedCapacity"
    FULL_AND_NO_ENDPOINTS = "RejectedNoEndpoints"
    EXPIRED = "EvictedTTL"
    EXPIRED_WITH_NO_ENDPOINTS = "EvictedNoEndpoints"
    CANCELLED = "EvictedContextCancelled"
    SHUT_DOWN = "EvictedOther"


_REFUSALS = {
    Exit.FULL: (Code.RESOURCE_EXHAUSTED, "the queue is full", "saturated"),
    Exit.FULL_AND_NO_ENDPOINTS: (Code.UNAVAILABLE, "the pool is empty and the queue is full", "no-endpoints"),
    Exit.EXPIRED: (None, "request timed out in queue", "ttl-expired"),
    Exit.EXPIRED_WITH_NO_ENDPOINTS: (
        Code.UNAVAILABLE,
        "request timed out waiting for an endpoint",
        "no-endpoints",
    ),
    Exit.SHUT_DOWN: (Code.UNAVAILABLE, "the picker is shutting down", "shutting-down"),
}


class Gate(Protocol):
    """What lies behind the queue."""

    def usable(self) -> Sequence[Endpoint]: ...
    def place(self, request: Request) -> Booking | Rejected: ...
    def refused(self, request: Request, error: Rejected) -> None: ...
    def abandoned(self, request: Request) -> None: ...


class Meter:
    """Hears what the queue does, for metrics."""

    def entered(self, request: Request, outcome: Exit | None, seconds: float) -> None:
        """`seconds` were spent on entering. `outcome` is None if the request must wait."""

    def left(self, request: Request, outcome: Exit, waited: float) -> None: ...

    def cycled(self, seconds: float) -> None: ...


class FlowControl:
    def __init__(self, gate: Gate, clock: Clock) -> None:
        self.spec: FlowSpec | None = None
        """None while the feature is off."""
        self.bands: dict[int, Band] = {}
        """Highest priority first. Priorities come from the cluster's objects, never from clients."""
        self.waiting: dict[Ticket, None] = {}
        """Oldest first."""
        self.bytes = 0
        self.meter = Meter()
        self.set_alarm: Callable[[float], object] = lambda at: None
        """Whoever drives the router sets this, and calls `tick` when the clock reaches `at`."""
        self._gate = gate
        self._clock = clock
        self._serials = count()
        self._max_bytes = 0
        self._alarm = math.inf
        self._closed = self._moving = self._was_empty = False
        self._filled_at = -math.inf
        self._gaps: deque[float] = deque(maxlen=32)
        """How long the queue stood before each of its latest dispatches."""
        self._moved_at: float | None = None
        """When the queue last moved, or formed. None for a request that finds nothing ahead of it."""

    def configure(self, spec: FlowSpec | None) -> None:
        """Waiting requests keep their places under a new spec, and go at once under none."""
        if spec and self._max_bytes and not 0 < spec.limits.bytes < self._max_bytes:
            spec = replace(spec, limits=replace(spec.limits, bytes=self._max_bytes))
        self.spec, self.bands = spec, {}
        tickets, self.waiting, self.bytes = list(self.waiting), {}, 0
        if spec is None:
            for ticket in tickets:
                self._finish(ticket, Exit.DISPATCHED)
            return
        self.bands = {priority: Band(spec.bands[priority]) for priority in sorted(spec.bands, reverse=True)}
        for ticket in tickets:
            self._add(spec, ticket)
        self.move()

    def cap_bytes(self, most: int) -> None:
        """Bounds all bands together, under this spec and every later one."""
        self._max_bytes = most
        self.configure(self.spec)

    def enter(self, request: Request, done: Done) -> Ticket | None:
        """The request's ticket, unless `done` has been called already."""
        spec, began = self.spec, perf_counter()
        assert spec is not None
        ticket = Ticket(request, done, self._clock(), next(self._serials), request.body_bytes)
        if not self.waiting:
            self._moved_at = None
        band = self._add(spec, ticket)
        self.move()
        outcome = None if ticket in self.waiting else Exit.DISPATCHED
        if outcome is None and (outcome := self._make_room(spec, band, ticket)):
            self._leave(ticket, outcome)
        self.meter.entered(request, outcome, perf_counter() - began)
        return None if outcome else ticket

    def cancel(self, ticket: Ticket) -> None:
        """The client left. Harmless if the wait is over."""
        if ticket in self.waiting:
            self._leave(ticket, Exit.CANCELLED)
            self._gate.abandoned(ticket.request)

    def close(self) -> None:
        """From now on, a request that would wait is refused, so that its client can try another replica."""
        self._closed = True
        for ticket in list(self.waiting):
            self._leave(ticket, Exit.SHUT_DOWN)

    def tick(self) -> None:
        self._alarm = math.inf
        self.move()

    def move(self) -> None:
        """Dispatches all that the pool has room for. Call it whenever that may have changed."""
        spec = self.spec
        if spec is None or not self.waiting or self._moving:
            return
        began, self._moving = perf_counter(), True
        try:
            endpoints = self._gate.usable()
            if endpoints and self._was_empty:
                self._filled_at = self._clock()
            self._was_empty = not endpoints
            self._expire(spec)
            while endpoints and (band := self._open_band(spec, endpoints)):
                if self._moved_at is not None:
                    now = self._clock()
                    self._gaps.append(now - self._moved_at)
                    self._moved_at = now
                self._leave(band.next(), Exit.DISPATCHED)
        finally:
            self._moving = False
        if self.waiting:
            if self._moved_at is None:
                self._moved_at = self._clock()
            due = min(self._deadline(spec, next(iter(self.waiting))), self._clock() + _RECHECK)
            if due < self._alarm:
                self._alarm = due
                self.set_alarm(due)
        self.meter.cycled(perf_counter() - began)

    def saturation(self) -> dict[str, float]:
        """By stage, with `effective` for the figure that dispatch goes by."""
        return by_stage(self.spec.detector, self._gate.usable()) if self.spec else {}

    def _add(self, spec: FlowSpec, ticket: Ticket) -> Band:
        priority = ticket.request.priority
        if priority not in self.bands:
            self.bands[priority] = Band(spec.band(priority))
            self.bands = dict(sorted(self.bands.items(), reverse=True))
        self.bands[priority].add(ticket)
        self.waiting[ticket] = None
        self.bytes += ticket.size
        return self.bands[priority]

    def _open_band(self, spec: FlowSpec, endpoints: Sequence[Endpoint]) -> Band | None:
        """The highest band with requests, if it may go. A lower one never overtakes it."""
        for priority, band in self.bands.items():
            if band.requests:
                ceiling = spec.usage_limit.ceiling(priority, list(self.bands))
                return band if by_stage(spec.detector, endpoints)["effective"] < ceiling else None
        return None

    def _make_room(self, spec: FlowSpec, band: Band, ticket: Ticket) -> Exit | None:
        """Why the newcomer cannot stay, if it cannot. In a full queue, lower priorities give way to it."""
        if self._closed:
            return Exit.SHUT_DOWN
        full = Exit.FULL_AND_NO_ENDPOINTS if self._was_empty else Exit.FULL
        lower = [other for priority, other in self.bands.items() if priority < ticket.request.priority]
        requests = len(self.waiting) - sum(other.requests for other in lower)
        size = self.bytes - sum(other.bytes for other in lower)
        if band.spec.limits.passed_by(band.requests, band.bytes) or spec.limits.passed_by(requests, size):
            return full
        for other in reversed(lower):
            while other.requests and spec.limits.passed_by(len(self.waiting), self.bytes):
                self._leave(other.last(), full)
        return None

    def _deadline(self, spec: FlowSpec, ticket: Ticket) -> float:
        """Later for a later ticket, so only the oldest needs watching."""
        if self._was_empty:
            return ticket.enqueued + spec.no_endpoint_ttl
        # Time spent waiting for a first endpoint is not held against the request.
        return min(max(ticket.enqueued, self._filled_at), ticket.enqueued + spec.no_endpoint_ttl) + spec.ttl

    def _expire(self, spec: FlowSpec) -> None:
        while self.waiting and self._deadline(spec, oldest := next(iter(self.waiting))) <= self._clock():
            self._leave(oldest, Exit.EXPIRED_WITH_NO_ENDPOINTS if self._was_empty else Exit.EXPIRED)

    def _leave(self, ticket: Ticket, outcome: Exit) -> None:
        del self.waiting[ticket]
        self.bands[ticket.request.priority].remove(ticket)
        self.bytes -= ticket.size
        self._finish(ticket, outcome)

    def _finish(self, ticket: Ticket, outcome: Exit) -> None:
        self.meter.left(ticket.request, outcome, self._clock() - ticket.enqueued)
        if outcome is Exit.DISPATCHED:
            ticket.done(self._gate.place(ticket.request))
        elif outcome is not Exit.CANCELLED:
            assert self.spec is not None
            code, message, reason = _REFUSALS[outcome]
            error = Rejected.for_now(code or self.spec.expired, message, reason, self._retry_after())
            self._gate.refused(ticket.request, error)
            ticket.done(error)

    def _retry_after(self) -> int:
        """About how long the queue will take to clear, at the pace of its latest dispatches."""
        if not self._gaps or self._moved_at is None or self._closed:
            return 1
        each = (sum(self._gaps) + self._clock() - self._moved_at) / len(self._gaps)
        return min(_MAX_RETRY_AFTER, max(1, math.ceil(each * len(self.waiting))))
