"""Detects a gateway that bypasses the picker, that ignores its picks, or that cannot take a list of them."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.decision import Decision
from epp.core.errors import Rejected
from epp.core.events import RouterObserver
from epp.core.types import Clock, Endpoint, Request

log = logging.getLogger(__name__)

_IDLE_RESET_S = 30.0
"""Once the whole pool has been idle for this long, earlier work is forgotten."""
_MAX_STEP_S = 0.5
"""The most busy time that one scrape adds, since nothing is known of the time between two."""
_MAX_RESPONSES = 100
"""The report covers this many of the latest responses."""


class GatewayWatch(RouterObserver):
    def __init__(self, store: Datastore, clock: Clock, leader: Callable[[], bool | None]) -> None:
        """`leader` gives None without an election."""
        self.leader = leader
        self._store = store
        self._clock = clock
        self._open_requests = 0
        self._last_request: float | None = None
        self._last_busy = -math.inf
        self._bypassed_s = 0.0
        self._suspects_lists = True
        """False once a fallback list has worked, or has been warned of."""
        self._responses: deque[tuple[str, str]] = deque(maxlen=_MAX_RESPONSES)

    def bypassed_seconds(self) -> float | None:
        """How long pods have been busy since the last request here. None on a standby, which gets none."""
        if self.leader() is False:
            return None
        return self._bypassed_s if self._clock() - self._last_busy <= _IDLE_RESET_S else 0.0

    def report(self) -> dict[str, Any]:
        kinds = Counter(kind for kind, _ in self._responses)
        elsewhere = Counter(address for kind, address in self._responses if kind == "elsewhere")
        bypassed, last = self.bypassed_seconds(), self._last_request
        return {
            "last_request_age_seconds": None if last is None else round(self._clock() - last, 3),
            "bypassed_seconds": None if bypassed is None else round(bypassed, 3),
            "served": {kind: kinds[kind] for kind in ("picked", "fallback", "elsewhere", "unreported")},
            "served_elsewhere": [
                {"address": address, "requests": requests, "in_pool": self._store.find(address) is not None}
                for address, requests in elsewhere.most_common(10)
            ],
        }

    def routed(self, booking: Booking) -> None:
        self._open_requests += 1
        self._note_request(booking.request)

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        self._note_request(request)

    def finished(self, booking: Booking) -> None:
        self._open_requests -= 1
        if not booking.lease.status:
            return
        if not (served := booking.served):
            self._responses.append(("unreported", ""))
            if self._suspects_lists and len(booking.route.targets) > 1:
                self._judge_list(booking)
        elif served in (offered := booking.route.addresses()):
            self._responses.append(("picked" if served == offered[0] else "fallback", ""))
        else:
            self._responses.append(("elsewhere", served))

    def scraped(self, endpoint: Endpoint) -> None:
        # With shared bookings, `inflight` counts the other replicas' requests too.
        if (
            self._open_requests
            or endpoint.inflight
            or not (endpoint.metrics.running or endpoint.metrics.waiting)
        ):
            return
        now = self._clock()
        gap, self._last_busy = now - self._last_busy, now
        # A standby gets no requests by design, so its count must be zero when it becomes the leader.
        forget = gap > _IDLE_RESET_S or self.leader() is False
        self._bypassed_s = 0.0 if forget else self._bypassed_s + min(gap, _MAX_STEP_S)

    def _judge_list(self, booking: Booking) -> None:
        """Envoy's settings are not shown to the picker, but one that cannot read a list answers each with 503."""
        self._suspects_lists = False
        if booking.lease.status == 503 and not booking.request.fallbacks:
            log.warning(
                "the gateway answered a fallback list with 503, and may not be able to follow one; "
                "if every request fails so, set maxNumOfEndpoints to 1"
            )

    def _note_request(self, request: Request) -> None:
        # Only inference counts: health checks may pass through the picker while real traffic bypasses it.
        if request.is_inference:
            self._last_request, self._bypassed_s = request.arrived, 0.0
