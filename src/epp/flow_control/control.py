"""Takes requests into the queue, and lets them go when there is room or their time is up.

It does not poll: the router calls `dispatch` after anything that may have made room. Each call does a bounded
step, and leaves the rest to `call_soon`, so that tokens pass while thousands of requests are let go.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from time import perf_counter
from typing import TYPE_CHECKING

from epp.core.booking import Booking
from epp.core.errors import Code, Rejected
from epp.core.queue import Done, QueueOutcome, Ticket
from epp.core.router import Router
from epp.core.types import CallAt, Endpoint, Request
from epp.flow_control.queues import Band
from epp.flow_control.room import Room, saturation_by_stage
from epp.flow_control.spec import EvictionSpec, FlowSpec

if TYPE_CHECKING:
    from epp.flow_control.eviction import Evictor

# Metrics go stale and ejections end with no event, so a queue that stands still is checked this often.
_RECHECK_S = 0.25
_MIN_PACE_S = 0.001
_MAX_RETRY_AFTER_S = 60
_STEP_REQUESTS = 8
"""The most requests that leave the queue in one step."""
_STEP_ENDPOINTS = 500
"""After a step that measured more endpoints than this, all the events of one turn share the next step."""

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
    def __init__(self, router: Router, call_at: CallAt) -> None:
        self.spec: FlowSpec | None = None
        self.enabled = False
        self.bands: dict[int, Band] = {}
        """Highest priority first. Priorities come from the cluster's objects, never from clients."""
        self.waiting: OrderedDict[Ticket, Done] = OrderedDict()
        """Oldest first."""
        self.bytes = 0
        self.call_soon: Callable[[Callable[[], None]], object] | None = None
        """Calls a function once other work has had a turn. Without it, `dispatch` takes all its steps at once."""
        self.evictor: Evictor | None = None
        self._router = router
        self._clock = router.clock
        self._call_at = call_at
        self._serials = count()
        self._max_bytes = 0
        self._timer_at = math.inf
        self._stepping = self._pool_empty = False
        self._closed_at: int | None = None
        """The serial number of the first ticket after `close`."""
        self._woken = self._put_off = self._costly = False
        self._looked_up: tuple[Sequence[Endpoint], float] = (), -math.inf
        """The pool for which the lanes' endpoints were last looked up, and when."""
        self._pool_filled_at = -math.inf
        self._dispatch_gaps_s: deque[float] = deque(maxlen=32)
        """How long the queue stood still before each of its latest dispatches."""
        self._advanced_at: float | None = None
        """When the queue last advanced, or formed. None for a request that finds nothing ahead of it."""

    def configure(self, spec: FlowSpec | None) -> None:
        """Waiting requests keep their places under a new spec. With no spec, they all go."""
        if spec and self._max_bytes and not 0 < spec.limits.bytes < self._max_bytes:
            spec = replace(spec, limits=replace(spec.limits, bytes=self._max_bytes))
        self.spec, self.enabled, self.bands = spec, spec is not None, {}
        self._configure_eviction(spec.eviction if spec else None)
        if spec is not None:
            self._router.guard.declare("UsageLimitPolicy", spec.usage_limit)
            for priority in sorted(spec.bands, reverse=True):
                self.bands[priority] = Band(spec.bands[priority], self._router.guard)
            for ticket in self.waiting:
                self._line_up(spec, ticket)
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
        band = self._line_up(spec, ticket)
        self.waiting[ticket] = result.append
        self.bytes += ticket.size
        # Each arrival takes a step even if one is put off, so that arrivals cannot outrun dispatch.
        self._run()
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
        self._closed_at = next(self._serials)
        self.dispatch()

    def dispatch(self) -> None:
        """Lets go as many requests as there is room for, and refuses those that have waited too long."""
        if self.waiting and not self._put_off:
            if self._costly and self.call_soon:
                self._put_off = True
                self.call_soon(self._resume)
            else:
                self._run()

    def saturation(self) -> dict[str, float]:
        """The whole pool's saturation by stage, with `effective` for the fuller one."""
        router = self._router
        return saturation_by_stage(router.saturation, router.candidates.usable()) if self.spec else {}

    def waiting_for(self, model: str) -> int:
        lanes = (lane for band in self.bands.values() for lane in band.lanes.values())
        return sum(lane.requests for lane in lanes if lane.model == model)

    def _configure_eviction(self, spec: EvictionSpec | None) -> None:
        store = self._router.store
        if spec and self.evictor:
            self.evictor.spec = spec
        elif spec:
            from epp.flow_control.eviction import Evictor

            self.evictor = Evictor(spec, store, self._clock)
            store.subscribe(self.evictor)
        elif self.evictor:
            store.unsubscribe(self.evictor)
            self.evictor = None

    def _resume(self) -> None:
        self._put_off = False
        self._run()

    def _run(self) -> None:
        if self._stepping:
            self._woken = True
            return
        began, self._stepping = perf_counter(), True
        try:
            while (more := self._step()) and not self.call_soon:
                pass
        finally:
            self._stepping = False
        if self.waiting and self._advanced_at is None:
            self._advanced_at = self._clock()
        if more and self.call_soon and not self._put_off:
            self._put_off = True
            self.call_soon(self._resume)
        self._router.store.events.queue_cycled(perf_counter() - began)

    def _step(self) -> bool:
        """Ends a few requests' waits. Returns whether there is more to do now, and sets a timer if not."""
        spec, self._woken = self.spec, False
        if spec is None:
            for _ in range(min(_STEP_REQUESTS, len(self.waiting))):
                self._leave(next(iter(self.waiting)), QueueOutcome.DISPATCHED)
            return bool(self.waiting)
        room = Room(self._router, spec, self._look_at_pool())
        for _ in range(_STEP_REQUESTS):
            if not self.waiting or not self._end_one_wait(spec, room):
                break
        else:
            return bool(self.waiting)
        self._costly = room.measured > _STEP_ENDPOINTS
        if self.waiting:
            if self.evictor:
                self.evictor.make_room(room.stops.values())
            self._set_timer(spec, room)
        return self._woken and bool(self.waiting)

    def _set_timer(self, spec: FlowSpec, room: Room) -> None:
        now = self._clock()
        deadlines = (self._deadline(spec, band) for band in self.bands.values() if band.requests)
        due = min(*deadlines, now + _RECHECK_S, max(room.reopens_at(), now + _MIN_PACE_S))
        if self.evictor and self.evictor.resumes_at > now:
            due = min(due, self.evictor.resumes_at)
        if due < self._timer_at:
            self._timer_at = due
            self._call_at(due, partial(self._on_timer, due))

    def _look_at_pool(self) -> Sequence[Endpoint]:
        """Returns the usable endpoints. Lists of models change with no event, so lanes look theirs up anew."""
        endpoints, now = self._router.store.endpoints, self._clock()
        if endpoints and self._pool_empty:
            self._pool_filled_at = now
        self._pool_empty = not endpoints
        if endpoints is not self._looked_up[0] or now >= self._looked_up[1] + _RECHECK_S:
            self._looked_up = endpoints, now
            for band in self.bands.values():
                for lane in band.lanes.values():
                    lane.endpoints = None
        return self._router.candidates.usable()

    def _end_one_wait(self, spec: FlowSpec, room: Room) -> bool:
        """Returns False if every request has to go on waiting."""
        now = self._clock()
        for band in self.bands.values():
            if band.requests and self._deadline(spec, band) <= now:
                outcome = QueueOutcome.EXPIRED_WITH_NO_ENDPOINTS if self._pool_empty else QueueOutcome.EXPIRED
                self._leave(next(iter(band.tickets)), outcome)
                return True
        if not self._pool_empty and (ticket := room.next(self.bands)):
            if self._advanced_at is not None:
                self._dispatch_gaps_s.append(now - self._advanced_at)
                self._advanced_at = now
            self._leave(ticket, QueueOutcome.DISPATCHED, room.held)
            return True
        # A request that arrives later is refused by `enter`.
        if self._closed_at is not None and (oldest := next(iter(self.waiting))).order[1] < self._closed_at:
            self._leave(oldest, QueueOutcome.SHUT_DOWN)
            return True
        return False

    def _on_timer(self, due: float) -> None:
        # Timers cannot be cancelled. One that an earlier timer replaced must not set another, or they multiply.
        if due == self._timer_at:
            self._timer_at = math.inf
            self.dispatch()

    def _line_up(self, spec: FlowSpec, ticket: Ticket) -> Band:
        priority = ticket.request.priority
        if priority not in self.bands:
            self.bands[priority] = Band(spec.band(priority), self._router.guard)
            self.bands = dict(sorted(self.bands.items(), reverse=True))
        band = self.bands[priority]
        needs, endpoints = self._router.candidates.able(ticket.request)
        # Engines list their base model first.
        ticket.base_model = next((next(iter(e.models)) for e in endpoints if e.models), "")
        band.add(ticket, needs)
        if (lane := band.tickets[ticket].lane).model is not None:
            lane.endpoints = endpoints
        return band

    def _make_room(self, spec: FlowSpec, band: Band, ticket: Ticket) -> QueueOutcome | None:
        """Evicts other requests if the queue is full. Returns why the new ticket cannot stay, if it cannot."""
        if self._closed_at is not None:
            return QueueOutcome.SHUT_DOWN
        full = QueueOutcome.FULL_AND_NO_ENDPOINTS if self._pool_empty else QueueOutcome.FULL
        lower = [other for priority, other in self.bands.items() if priority < ticket.request.priority]
        never_fits = any(limits.exceeded_by(1, ticket.size) for limits in (spec.limits, band.spec.limits))
        while band.spec.limits.exceeded_by(band.requests, band.bytes) or spec.limits.exceeded_by(
            len(self.waiting) - sum(other.requests for other in lower),
            self.bytes - sum(other.bytes for other in lower),
        ):
            # Otherwise tenants would get places, and so their shares, by how fast they send.
            if never_fits or not band.gives_way_to(ticket):
                return full
            self._leave(band.last(), full)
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

    def _leave(self, ticket: Ticket, outcome: QueueOutcome, held: Collection[Endpoint] = ()) -> None:
        router, request, done = self._router, ticket.request, self.waiting.pop(ticket)
        # Not found by its priority, which a plugin may have changed while it waited.
        band = next((band for band in self.bands.values() if ticket in band.tickets), None)
        if band is not None:
            band.remove(ticket)
        self.bytes -= ticket.size
        router.store.events.queue_left(request, outcome, self._clock() - ticket.enqueued)
        if outcome is QueueOutcome.DISPATCHED:
            done(router.place(request, held))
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
        if not gaps or self._advanced_at is None or self._closed_at is not None:
            return 1
        each = (sum(gaps) + self._clock() - self._advanced_at) / len(gaps)
        return min(_MAX_RETRY_AFTER_S, max(1, math.ceil(each * len(self.waiting))))
