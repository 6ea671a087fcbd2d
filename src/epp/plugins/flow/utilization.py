"""The saturation detector that reads scraped metrics. It is also a filter, where a profile lists it."""

from collections.abc import Sequence

from pydantic import Field, NonNegativeFloat, PositiveInt

from epp.plugin import Context, Duration, Endpoint, Lease, Metrics, Observer, Params, Request, register

_FIRST_SCRAPE_WAIT_S = 5.0
"""How long a new endpoint that has not been scraped counts as empty. After that it is left out."""


def scraped_utilization(endpoints: Sequence[Endpoint], max_waiting: int, max_kv_usage: float) -> float:
    """The mean over the endpoints of queue or KV cache use, whichever is nearer its limit. 0 for none."""
    loads = [
        max((e.metrics.waiting or 0) / max_waiting, (e.metrics.kv_usage or 0) / max_kv_usage)
        for e in endpoints
    ]
    return sum(loads) / len(loads) if loads else 0.0


class _UnscrapedRequests(Observer):
    """Counts the requests that may be in an endpoint's queue, but are not in its last scrape."""

    def __init__(self, context: Context) -> None:
        self.added_at: dict[Endpoint, float] = {}
        self._clock = context.clock
        self._unstarted: dict[Endpoint, set[Lease]] = {}
        """The leases that have had no token yet."""
        self._recent: dict[Endpoint, set[Lease]] = {}
        """Those of them that began after the last scrape."""

    def count(self, endpoint: Endpoint) -> int:
        recent, unstarted = self._recent.get(endpoint, ()), self._unstarted.get(endpoint, ())
        metrics = endpoint.metrics
        if metrics.running is None:
            return len(recent)
        # A request sent before the scrape is missing from it too, if it was still on its way.
        missing = endpoint.inflight - metrics.running - (metrics.waiting or 0)
        return max(len(recent), min(missing, len(unstarted)))

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self.added_at[endpoint] = self._clock()
        self._recent[endpoint], self._unstarted[endpoint] = set(), set()

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        for table in (self.added_at, self._recent, self._unstarted):
            table.pop(endpoint, None)

    def scraped(self, endpoint: Endpoint) -> None:
        if recent := self._recent.get(endpoint):
            self._recent[endpoint] = {lease for lease in recent if lease.started >= endpoint.metrics.at}

    def booked(self, lease: Lease) -> None:
        if lease.endpoint in self.added_at:
            self._recent[lease.endpoint].add(lease)
            self._unstarted[lease.endpoint].add(lease)

    def first_token(self, lease: Lease) -> None:
        if lease.endpoint in self.added_at:
            self._recent[lease.endpoint].discard(lease)
            self._unstarted[lease.endpoint].discard(lease)

    released = first_token


class UtilizationParams(Params):
    queue_depth_threshold: PositiveInt = 5
    kv_cache_util_threshold: float = Field(default=0.8, gt=0, le=1)
    metrics_staleness_threshold: Duration = Field(default=0.2, gt=0, json_schema_extra={"default": "200ms"})
    headroom: NonNegativeFloat = 0


@register("utilization-detector")
class UtilizationDetector:
    """Judges by scraped queues and KV use."""

    def __init__(self, params: UtilizationParams, context: Context) -> None:
        self._params = params
        self._clock = context.clock
        self._unscraped = None
        if context.flow_control:
            self._unscraped = context.shared(_UnscrapedRequests, lambda: _UnscrapedRequests(context))

    def _fresh(self, endpoints: Sequence[Endpoint]) -> list[Endpoint]:
        now, threshold = self._clock(), self._params.metrics_staleness_threshold
        return [e for e in endpoints if e.metrics.fresh(now, threshold)]

    def saturation(self, endpoints: Sequence[Endpoint]) -> float:
        """An endpoint whose metrics are stale is left out of the mean, since its load is unknown."""
        if not endpoints:
            return 1.0
        if self._unscraped is not None:
            return self._with_unscraped(endpoints, self._unscraped)
        params = self._params
        return scraped_utilization(
            self._fresh(endpoints), params.queue_depth_threshold, params.kv_cache_util_threshold
        )

    def _with_unscraped(self, endpoints: Sequence[Endpoint], unscraped: _UnscrapedRequests) -> float:
        """Also counts what was sent since the scrape. Otherwise one low reading would release the whole queue."""
        params, now = self._params, self._clock()
        loads = []
        for endpoint in endpoints:
            metrics = endpoint.metrics
            if not metrics.fresh(now, params.metrics_staleness_threshold):
                if metrics.engine or now - unscraped.added_at.get(endpoint, now) > _FIRST_SCRAPE_WAIT_S:
                    continue
                # A new pod is empty, but must not be handed the whole queue before its first scrape.
                metrics = Metrics()
            queue = (metrics.waiting or 0) + unscraped.count(endpoint)
            kv = (metrics.kv_usage or 0) / params.kv_cache_util_threshold
            loads.append(max(queue / params.queue_depth_threshold, kv))
        return sum(loads) / len(loads) if loads else 0.0

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        params = self._params
        queue = params.queue_depth_threshold * (1 + params.headroom)
        kv = params.kv_cache_util_threshold * (1 + params.headroom)
        fresh = self._fresh(endpoints)
        kept = [e for e in fresh if (e.metrics.waiting or 0) < queue and (e.metrics.kv_usage or 0) < kv]
        return kept or endpoints
