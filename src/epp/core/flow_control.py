"""The queue in front of the scheduler. It holds requests while the pool is saturated.

It does not poll: the router calls `dispatch` after anything that may have made room.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from time import perf_counter
from typing import TYPE_CHECKING

from epp.core.booking import Booking
from epp.core.errors import Code, Rejected
from epp.core.flow_queues import Band, FlowSpec, QueueOutcome
from epp.core.guard import number_from
from epp.core.types import Endpoint, Request, Ticket

if TYPE_CHECKING:
    from epp.core.router import Router

Done = Callable[[Booking | Rejected], None]
"""Is given the result of a request's wait. It must not raise."""
CallAt = Callable[[float, Callable[[], None]], object]
"""Calls a function once the router's clock has reached a time."""

# Metrics go stale and ejections end with no event, so a queue that stands still is checked this often.
_RECHECK_S = 0.25
_MAX_RETRY_AFTER_S = 60
_ROLE_LABEL = "llm-d.ai/role"
_PREFILL_ROLES = ("prefill", "encode-prefill")

# The status, the message and llm-d's reason. The config decides the status of an expired request.
_REFUSALS = {
    QueueOutcome.FULL: (Code.RESOURCE_EXHAUSTED, "the queue is full", "saturated"),
    QueueOutcome.FULL_AND_NO_ENDPOINTS: (
        Code.UNAVAILABLE,
        "the pool is empty and the queue is full",
        "no-endpoints",
    ),
    QueueOutcome.EXPIRED: (None, "request timed out in queue", "ttl-expired"),
    QueueOutcome.EXPIRED_WITH_NO_ENDPOINTS: (
        Code.UNAVAILABLE,
        "request timed out waiting for an endpoint",
        "no-endpoints",
    ),
    QueueOutcome.SHUT_DOWN: (Code.UNAVAILABLE, "the picker is shutting down", "shutting-down"),
}


class FlowControl:
    def __init__(self, router: "Router", call_at: CallAt) -> None:
        self.spec: FlowSpec | None = None
        """None while the feature is off."""
        self.bands: dict[int, Band] = {}
        """Highest priority first. Priorities come from the cluster's objects, never from clients."""
        self.waiting: dict[Ticket, Done] = {}
        """Oldest first."""
        self.bytes = 0
        self._router = router
        self._clock = router.clock
        self._call_at = call_at
        self._serials = count()
        self._max_bytes = 0
        self._timer_at = math.inf
        self._closed = self._dispatching = self._pool_empty = False
        self._pool_filled_at = -math.inf
        self._dispatch_gaps_s: deque[float] = deque(maxlen=32)
        """How long the queue stood still before each of its latest dispatches."""
        self._advanced_at: float | None = None
        """When the queue last advanced, or formed. None for a request that finds nothing ahead of it."""

    def configure(self, spec: FlowSpec | None) -> None:
        """Waiting requests keep their places under a new spec. With no spec, they all go at once."""
        if spec and self._max_bytes and not 0 < spec.limits.bytes < self._max_bytes:
            spec = replace(spec, limits=replace(spec.limits, bytes=self._max_bytes))
        self.spec, self.bands = spec, {}
        waiting, self.waiting, self.bytes = self.waiting, {}, 0
        if spec is None:
            for ticket, done in waiting.items():
                self._finish(ticket, done, QueueOutcome.DISPATCHED)
            return
        self._router.guard.declare("UsageLimitPolicy", spec.usage_limit)
        for priority in sorted(spec.bands, reverse=True):
            self.bands[priority] = Band(spec.bands[priority], self._router.guard)
        for ticket, done in waiting.items():
            self._add(spec, ticket, done)
        self.dispatch()

    def cap_bytes(self, most: int) -> None:
        """Bounds the bytes of all bands together, under this spec and every later one."""
        self._max_bytes = most
        self.configure(self.spec)

    def enter(self, request: Request, done: Done) -> Booking | Rejected | Ticket:
        """Queues a request. Returns its ticket if it has to wait, and otherwise the result."""
        spec, began = self.spec, perf_counter()
        assert spec is not None
        ticket = Ticket(request, self._clock(), request.body_bytes, (0.0, next(self._serials)))
        if not self.waiting:
            self._advanced_at = None
        # A result that comes during this call is returned, so that the caller is not called back from within it.
        result: list[Booking | Rejected] = []
        band = self._add(spec, ticket, result.append)
        self.dispatch()
        outcome = QueueOutcome.DISPATCHED if result else self._make_room(spec, band, ticket)
        if outcome and not result:
            self._leave(ticket, outcome)
        self._router.store.events.queue_entered(request, outcome, perf_counter() - began)
        if result:
            return result.pop()
        self.waiting[ticket] = done
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """The client left. Does nothing if the wait is over."""
        if ticket in self.waiting:
            self._leave(ticket, QueueOutcome.CANCELLED)

    def close(self) -> None:
        """From now on, refuses any request that would wait, so that its client can try another replica."""
        self._closed = True
        while self.waiting:
            self._leave(next(iter(self.waiting)), QueueOutcome.SHUT_DOWN)

    def dispatch(self) -> None:
        """Lets go as many requests as the pool has room for, and refuses those that have waited too long."""
        spec = self.spec
        if spec is None or not self.waiting or self._dispatching:
            return
        began, self._dispatching = perf_counter(), True
        try:
            endpoints = self._router.candidates.usable()
            if endpoints and self._pool_empty:
                self._pool_filled_at = self._clock()
            self._pool_empty = not endpoints
            self._expire(spec)
            while endpoints and (band := self._next_band(spec, endpoints)):
                if self._advanced_at is not None:
                    now = self._clock()
                    self._dispatch_gaps_s.append(now - self._advanced_at)
                    self._advanced_at = now
                self._leave(band.next(), QueueOutcome.DISPATCHED)
        finally:
            self._dispatching = False
        if self.waiting:
            if self._advanced_at is None:
                self._advanced_at = self._clock()
            deadlines = (self._deadline(spec, band) for band in self.bands.values() if band.requests)
            due = min(*deadlines, self._clock() + _RECHECK_S)
            if due < self._timer_at:
                self._timer_at = due
                self._call_at(due, partial(self._on_timer, due))
        self._router.store.events.queue_cycled(perf_counter() - began)

    def saturation(self) -> dict[str, float]:
        """The pool's saturation by stage, with `effective` for the value that dispatch goes by."""
        return self._by_stage(self._router.candidates.usable()) if self.spec else {}

    def _by_stage(self, endpoints: Sequence[Endpoint]) -> dict[str, float]:
        """With split serving a request needs both stages, so the fuller one decides."""
        measure = self._router.saturation
        decode = [e for e in endpoints if e.labels.get(_ROLE_LABEL) not in (*_PREFILL_ROLES, "encode")]
        if not decode or len(decode) == len(endpoints):
            return {"effective": measure(endpoints)}
        stages = {"decode": measure(decode)}
        if prefill := [e for e in endpoints if e.labels.get(_ROLE_LABEL) in _PREFILL_ROLES]:
            stages["prefill"] = measure(prefill)
        return stages | {"effective": max(stages.values())}

    def _on_timer(self, due: float) -> None:
        # Timers cannot be cancelled. One that an earlier timer replaced must not set another, or they multiply.
        if due == self._timer_at:
            self._timer_at = math.inf
            self.dispatch()

    def _add(self, spec: FlowSpec, ticket: Ticket, done: Done) -> Band:
        priority = ticket.request.priority
        if priority not in self.bands:
            self.bands[priority] = Band(spec.band(priority), self._router.guard)
            self.bands = dict(sorted(self.bands.items(), reverse=True))
        self.bands[priority].add(ticket)
        self.waiting[ticket] = done
        self.bytes += ticket.size
        return self.bands[priority]

    def _next_band(self, spec: FlowSpec, endpoints: Sequence[Endpoint]) -> Band | None:
        """The highest band with requests, if the pool has room for it. A lower one never overtakes it."""
        for priority, band in self.bands.items():
            if band.requests:
                arguments = (spec.usage_limit.plugin.ceiling, priority, list(self.bands))
                ceiling = self._router.guard.call(
                    "UsageLimitPolicy", spec.usage_limit, number_from, arguments, 1.0
                )
                return band if self._by_stage(endpoints)["effective"] < ceiling else None
        return None

    def _make_room(self, spec: FlowSpec, band: Band, ticket: Ticket) -> QueueOutcome | None:
        """Evicts lower priorities if the queue is full. Returns why the new ticket cannot stay, if it cannot."""
        if self._closed:
            return QueueOutcome.SHUT_DOWN
        full = QueueOutcome.FULL_AND_NO_ENDPOINTS if self._pool_empty else QueueOutcome.FULL
        lower = [other for priority, other in self.bands.items() if priority < ticket.request.priority]
        requests = len(self.waiting) - sum(other.requests for other in lower)
        size = self.bytes - sum(other.bytes for other in lower)
        if band.spec.limits.exceeded_by(band.requests, band.bytes) or spec.limits.exceeded_by(requests, size):
            return full
        for other in reversed(lower):
            while other.requests and spec.limits.exceeded_by(len(self.waiting), self.bytes):
                self._leave(other.last(), full)
        return None

    def _deadline(self, spec: FlowSpec, band: Band) -> float:
        """When the band's oldest ticket expires. A later one never expires sooner, so it needs no timer."""
        ticket = next(iter(band.tickets))
        if self._pool_empty:
            return ticket.enqueued + spec.no_endpoint_ttl
        # Time spent waiting for the pool's first endpoint does not count against the request.
        start = min(max(ticket.enqueued, self._pool_filled_at), ticket.enqueued + spec.no_endpoint_ttl)
        return start + (band.spec.ttl or spec.ttl)

    def _expire(self, spec: FlowSpec) -> None:
        outcome = QueueOutcome.EXPIRED_WITH_NO_ENDPOINTS if self._pool_empty else QueueOutcome.EXPIRED
        for band in list(self.bands.values()):
            while band.requests and self._deadline(spec, band) <= self._clock():
                self._leave(next(iter(band.tickets)), outcome)

    def _leave(self, ticket: Ticket, outcome: QueueOutcome) -> None:
        done = self.waiting.pop(ticket)
        # Not found by its priority, which a plugin may have changed while it waited.
        next(band for band in self.bands.values() if ticket in band.tickets).remove(ticket)
        self.bytes -= ticket.size
        self._finish(ticket, done, outcome)

    def _finish(self, ticket: Ticket, done: Done, outcome: QueueOutcome) -> None:
        router, request = self._router, ticket.request
        router.store.events.queue_left(request, outcome, self._clock() - ticket.enqueued)
        if outcome is QueueOutcome.DISPATCHED:
            done(router.place(request))
        elif outcome is QueueOutcome.CANCELLED:
            router.store.events.abandoned(request)
        else:
            assert self.spec is not None
            code, message, reason = _REFUSALS[outcome]
            error = Rejected.for_now(code or self.spec.expired, message, reason, self._retry_after())
            router.refused(request, error)
            done(error)

    def _retry_after(self) -> int:
        """About how many seconds the queue will take to clear, at the pace of its latest dispatches."""
        gaps = self._dispatch_gaps_s
        if not gaps or self._advanced_at is None or self._closed:
            return 1
        each = (sum(gaps) + self._clock() - self._advanced_at) / len(gaps)
        return min(_MAX_RETRY_AFTER_S, max(1, math.ceil(each * len(self.waiting))))
