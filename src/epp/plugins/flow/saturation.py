"""How full the pool is, counting what was sent since each endpoint's last scrape."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from epp.plugin import Context, Endpoint, Lease, Metrics, Observer

if TYPE_CHECKING:
    from epp.plugins.flow.detectors import UtilizationParams

_FIRST_SCRAPE = 5.0


class Unscraped(Observer):
    """Our requests that an endpoint's figures do not show yet, and that may be in its queue."""

    def __init__(self, context: Context) -> None:
        self.joined: dict[Endpoint, float] = {}
        self._clock = context.clock
        self._recent: dict[Endpoint, set[Lease]] = {}
        self._unstarted: dict[Endpoint, set[Lease]] = {}

    def count(self, endpoint: Endpoint) -> int:
        recent, unstarted = self._recent.get(endpoint, ()), self._unstarted.get(endpoint, ())
        metrics = endpoint.metrics
        if metrics.running is None:
            return len(recent)
        # A request sent before the scrape is missing from it too, if it was still on its way.
        missing = endpoint.inflight - metrics.running - (metrics.waiting or 0)
        return max(len(recent), min(missing, len(unstarted)))

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self.joined[endpoint] = self._clock()
        self._recent[endpoint], self._unstarted[endpoint] = set(), set()

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        for table in (self.joined, self._recent, self._unstarted):
            table.pop(endpoint, None)

    def scraped(self, endpoint: Endpoint) -> None:
        if recent := self._recent.get(endpoint):
            self._recent[endpoint] = {lease for lease in recent if lease.started >= endpoint.metrics.at}

    def booked(self, lease: Lease) -> None:
        if lease.endpoint in self.joined:
            self._recent[lease.endpoint].add(lease)
            self._unstarted[lease.endpoint].add(lease)

    def first_token(self, lease: Lease) -> None:
        if lease.endpoint in self.joined:
            self._recent[lease.endpoint].discard(lease)
            self._unstarted[lease.endpoint].discard(lease)

    released = first_token


class BookedUtilization:
    """`utilization-detector` for a queue: without our own bookings, one good scrape would empty it."""

    def __init__(self, params: "UtilizationParams", context: Context) -> None:
        self._params = params
        self._clock = context.clock
        self._unscraped = context.shared(Unscraped, lambda: Unscraped(context))

    def saturation(self, endpoints: Sequence[Endpoint]) -> float:
        params, now = self._params, self._clock()
        loads = []
        for endpoint in endpoints:
            metrics = endpoint.metrics
            if not metrics.fresh(now, params.metrics_staleness_threshold):
                if metrics.engine or now - self._unscraped.joined.get(endpoint, now) > _FIRST_SCRAPE:
                    continue
                # A new pod is empty, but must not be handed the whole queue before its first scrape.
                metrics = Metrics()
            queue = (metrics.waiting or 0) + self._unscraped.count(endpoint)
            kv = (metrics.kv_usage or 0) / params.kv_cache_util_threshold
            loads.append(max(queue / params.queue_depth_threshold, kv))
        return sum(loads) / len(loads) if loads else float(not endpoints)
