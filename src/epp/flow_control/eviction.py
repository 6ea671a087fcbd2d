"""Ends sheddable requests in flight when a higher priority waits for their endpoints. Off unless a config asks."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.errors import Code, Rejected
from epp.core.events import RouterObserver
from epp.core.types import Clock
from epp.flow_control.room import Stop
from epp.flow_control.spec import EvictionSpec

_MAX_VICTIMS = 2
_CONFIRM_S = 10.0
"""How long a victim's stream may take to end before the next eviction goes ahead anyway."""
_SEARCH_AGAIN_S = 0.05
"""After a search that found no victim, which may have gone through every request."""


class Evictor(RouterObserver):
    """It evicts a few requests, and then waits until the detector can have seen the effect."""

    def __init__(self, spec: EvictionSpec, store: Datastore, clock: Clock) -> None:
        self.spec = spec
        self.issued: Counter[int] = Counter()
        """By the priority that waited."""
        self.outcomes = Counter({"confirmed": 0, "timed_out": 0})
        self.target = 0.0
        """By how much the saturation exceeded the waiting band's ceiling, when that was last looked at."""
        self.resumes_at = -math.inf
        self._store = store
        self._clock = clock
        self._sheddable: dict[int, dict[Booking, None]] = {}
        """By priority, oldest first."""
        self._unconfirmed: dict[Booking, float] = {}
        """The victims whose streams have not ended, and when each was evicted."""
        self._freeing = 0.0

    def routed(self, booking: Booking) -> None:
        if (priority := booking.request.priority) < 0 and booking.request.is_inference:
            self._sheddable.setdefault(priority, {})[booking] = None

    def finished(self, booking: Booking) -> None:
        for bookings in self._sheddable.values():
            bookings.pop(booking, None)
        if (evicted_at := self._unconfirmed.pop(booking, None)) is not None:
            self.outcomes["confirmed"] += 1
            self._store.events.eviction_confirmed(self._clock() - evicted_at)
            if not self._unconfirmed:
                self.resumes_at = self._clock() + self.spec.grace_s

    def pending(self) -> float:
        """The saturation that the latest victims should free, until the detector can have seen that."""
        return self._freeing if self._clock() < self.resumes_at else 0.0

    def make_room(self, stops: Iterable[Stop]) -> None:
        """Evicts for the first of the stopped lanes that has victims. They come highest priority first."""
        if (now := self._clock()) < self.resumes_at:
            return
        self.outcomes["timed_out"] += len(self._unconfirmed)
        self._unconfirmed.clear()
        self.target = self._freeing = 0.0
        lowest = min(
            (priority for priority, bookings in self._sheddable.items() if bookings), default=math.inf
        )
        for stop in stops:
            inflight = sum(endpoint.inflight for endpoint in stop.endpoints)
            if stop.priority <= lowest or stop.ceiling <= 0 or not inflight:
                continue
            share, excess = stop.saturation / inflight, stop.saturation - stop.ceiling
            count = max(1, math.ceil(min(_MAX_VICTIMS, excess / share) - 1e-9))
            if victims := list(islice(self._evict(stop, now), count)):
                self._unconfirmed = dict.fromkeys(victims, now)
                self.issued[stop.priority] += len(victims)
                self.target, self._freeing = excess, share * len(victims)
                self.resumes_at = now + _CONFIRM_S + self.spec.grace_s
                return
            self.resumes_at = now + _SEARCH_AGAIN_S

    def _evict(self, stop: Stop, now: float) -> Iterator[Booking]:
        """Evicts one request for each that is read: of the lowest priority first, and of those the newest."""
        # An endpoint whose metrics are late only seems full.
        staleness_s = self.spec.staleness_s
        endpoints = {e for e in stop.endpoints if staleness_s is None or e.metrics.fresh(now, staleness_s)}
        headers = {"x-llm-d-request-dropped-reason": "evicted", "retry-after": "1"}
        error = Rejected(Code.RESOURCE_EXHAUSTED, "request evicted by flow control", headers)
        for priority in sorted(p for p in self._sheddable if p < stop.priority):
            for booking in reversed(self._sheddable[priority]):
                if booking.lease.endpoint in endpoints and booking.evict and booking.evict(error):
                    booking.evict = None
                    yield booking
