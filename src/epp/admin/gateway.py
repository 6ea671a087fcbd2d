"""Whether the gateway asks the picker at all, and whether it then does as it was told."""

import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.errors import Rejected
from epp.core.events import RouterObserver
from epp.core.types import Clock, Decision, Endpoint, Request

_LULL = 30.0
"""Once the whole pool has been idle for this long, earlier work is forgotten."""
_LONGEST_STEP = 0.5
"""How much busy time one scrape can vouch for."""
_ANSWERS = 100


class GatewayWatch(RouterObserver):
    def __init__(self, store: Datastore, clock: Clock, leader: Callable[[], bool | None]) -> None:
        """`leader` gives None without an election."""
        self.leader = leader
        self._store = store
        self._clock = clock
        self._open = 0
        self._last_request: float | None = None
        self._last_busy = -math.inf
        self._bypassed = 0.0
        self._answers: deque[tuple[str, str]] = deque(maxlen=_ANSWERS)

    def bypassed_seconds(self) -> float | None:
        """How long pods have been busy since the last request here. None on a standby, which gets none."""
        if self.leader() is False:
            return None
        return self._bypassed if self._clock() - self._last_busy <= _LULL else 0.0

    def report(self) -> dict[str, Any]:
        kinds = Counter(kind for kind, _ in self._answers)
        strays = Counter(address for kind, address in self._answers if kind == "elsewhere")
        bypassed, last = self.bypassed_seconds(), self._last_request
        return {
            "last_request_age_seconds": None if last is None else round(self._clock() - last, 3),
            "bypassed_seconds": None if bypassed is None else round(bypassed, 3),
            "served": {kind: kinds[kind] for kind in ("picked", "fallback", "elsewhere", "unreported")},
            "served_elsewhere": [
                {"address": address, "requests": requests, "in_pool": self._store.find(address) is not None}
                for address, requests in strays.most_common(10)
            ],
        }

    def routed(self, booking: Booking) -> None:
        self._open += 1
        self._saw(booking.request)

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        self._saw(request)

    def finished(self, booking: Booking) -> None:
        self._open -= 1
        if not booking.lease.status:
            return
        if not (served := booking.served):
            self._answers.append(("unreported", ""))
        elif served in (offered := booking.route.addresses()):
            self._answers.append(("picked" if served == offered[0] else "fallback", ""))
        else:
            self._answers.append(("elsewhere", served))

    def scraped(self, endpoint: Endpoint) -> None:
        # With shared bookings, `inflight` counts the other replicas' requests too.
        if self._open or endpoint.inflight or not (endpoint.metrics.running or endpoint.metrics.waiting):
            return
        now = self._clock()
        gap, self._last_busy = now - self._last_busy, now
        # What a standby saw must not count against it when it takes over.
        forget = gap > _LULL or self.leader() is False
        self._bypassed = 0.0 if forget else self._bypassed + min(gap, _LONGEST_STEP)

    def _saw(self, request: Request) -> None:
        # Health checks may come this way while the work goes round.
        if request.is_inference:
            self._last_request, self._bypassed = request.arrived, 0.0
