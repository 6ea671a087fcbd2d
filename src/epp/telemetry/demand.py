"""How many model server pods the requests to this picker need, for an autoscaler.

The figure is the rate of requests divided by the rate that one pod can take. Each picker counts only the requests
that came to it, so the sum over pickers is right whether they share state or stand by. Active pickers that share
nothing miss each other's prefills, and so take the pods for faster than they are.
"""

from collections import deque
from dataclasses import dataclass

from epp.core.booking import Booking
from epp.core.decision import Decision
from epp.core.errors import Rejected
from epp.core.events import RouterObserver
from epp.core.router import Router
from epp.core.types import Outcome, Request
from epp.plugin.roles import CapacityModel

_WINDOW_S, _BUCKET_S = 60.0, 5.0
_CATCH_UP_S = 180.0
"""Waiting requests count as the further rate that would clear them in this time."""
_LEAST = 0.01
"""Any demand gives this much. It rounds up to one pod, however many pickers report it."""
_MAX_GROWTH = 2.0
"""Without learned speeds the figure is a guess, so it stays within this multiple of the pool."""
_NO_ROOM = frozenset({"rejected-saturated", "rejected-ttl-expired", "rejected-no-endpoints"})
"""The refusals that more pods would have prevented."""


@dataclass(slots=True)
class _Bucket:
    """The requests that arrived in a few seconds."""

    began: float
    wanted: int = 0
    refused: int = 0
    """Those of `wanted` that found no room."""


class Demand(RouterObserver):
    def __init__(self, router: Router) -> None:
        self._router = router
        self._buckets = deque([_Bucket(router.clock())], maxlen=int(_WINDOW_S / _BUCKET_S) + 1)
        self._open = 0
        self._endpoints_per_pod = 1.0
        """As last seen, so that it is still known when the pool is empty."""

    def arrived(self, request: Request) -> None:
        if request.is_inference and request.prefills:
            if (now := self._router.clock()) >= self._buckets[-1].began + _BUCKET_S:
                self._buckets.append(_Bucket(now))
            bucket = request.state[self] = self._buckets[-1]
            bucket.wanted += 1

    def routed(self, booking: Booking) -> None:
        self._open += self in booking.request.state

    def finished(self, booking: Booking) -> None:
        if bucket := booking.request.state.pop(self, None):
            self._open -= 1
            # A bad key or a bad request gave the engine no work.
            if booking.lease.outcome is Outcome.REFUSED and booking.lease.status != 429:
                bucket.wanted -= 1

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        if bucket := request.state.pop(self, None):
            # The OpenAI and Anthropic SDKs number their attempts, and the first has been counted.
            is_first = request.headers.get("x-stainless-retry-count", "0") == "0"
            if is_first and error.headers.get("x-llm-d-request-dropped-reason") in _NO_ROOM:
                bucket.refused += 1
            else:
                bucket.wanted -= 1

    def needed_replicas(self) -> float:
        """This picker's part of the pods that are needed. It is 0 after a minute without requests."""
        router = self._router
        endpoints, since = router.store.endpoints, router.clock() - _WINDOW_S
        if endpoints:
            self._endpoints_per_pod = len(endpoints) / len({e.pod or e.address for e in endpoints})
        # The oldest bucket may lie partly outside the window.
        recent = [(b, min(1.0, 1 + (b.began - since) / _BUCKET_S)) for b in self._buckets]
        wanted = sum(b.wanted * part for b, part in recent if part > 0)
        refused = sum(b.refused * part for b, part in recent if part > 0)
        queued, capacity = len(router.flow.waiting), self._endpoint_capacity()
        if not (wanted or queued or self._open):
            return 0.0

        # Engines' gauges count every picker's requests, so this one answers for its share of them.
        held = sum(max(e.inflight, (e.metrics.running or 0) + (e.metrics.waiting or 0)) for e in endpoints)
        share = self._open / max(held, self._open, 1)
        if capacity:
            waiting = queued + share * sum(e.metrics.waiting or 0 for e in endpoints)
            needed = (wanted / _WINDOW_S + waiting / _CATCH_UP_S) / capacity
        elif share and endpoints:
            unserved = (refused + queued) / max(wanted - refused - queued, self._open)
            fullness = router.saturation(router.candidates.usable()) * (1 + unserved)
            needed = share * len(endpoints) * min(fullness, _MAX_GROWTH)
        else:
            needed = 0.0
        return max(_LEAST, needed / self._endpoints_per_pod)

    def _endpoint_capacity(self) -> float | None:
        for model in self._router.policy.with_role(CapacityModel):
            return self._router.guard.call("CapacityModel", model, model.plugin.endpoint_capacity, (), None)
        return None
