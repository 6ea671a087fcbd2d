"""The saturation detector that reads scraped metrics. It is also a filter, where a profile lists it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import Field, NonNegativeFloat, PositiveInt

from epp.plugin import Context, Duration, Endpoint, Lease, Observer, Params, Request, register

_GRACE_S = 5.0
"""How long the queue goes by an endpoint's last metrics once they are late. After that it is left out."""
_MAX_GAP_S = 0.5
"""The queue looks more often than this. A longer gap is a pause of the picker's, which uses up no grace."""


def scraped_utilization(endpoints: Sequence[Endpoint], max_waiting: int, max_kv_usage: float) -> float:
    """The mean over the endpoints of queue or KV cache use, whichever is nearer its limit. 0 for none."""
    loads = [
        max((e.metrics.waiting or 0) / max_waiting, (e.metrics.kv_usage or 0) / max_kv_usage)
        for e in endpoints
    ]
    return sum(loads) / len(loads) if loads else 0.0


@dataclass(slots=True)
class _Load:
    """What the picker knows of one endpoint's load, beyond its last scrape."""

    unstarted: set[Lease] = field(default_factory=set)
    """The leases that have had no token yet."""
    recent: set[Lease] = field(default_factory=set)
    """Those of them that began after the last scrape."""
    inflight_then: int = 0
    queue_then: int = 0
    """With `inflight_then`: as they were when the last scrape came."""
    late_s: float = 0.0
    """For how long its metrics have been seen to be late."""
    seen_late_at: float | None = None

    def queue(self, endpoint: Endpoint) -> int:
        """The scraped queue, and the requests that may be in it but are not in the scrape."""
        metrics, unscraped = endpoint.metrics, len(self.recent)
        waiting = metrics.waiting or 0
        if metrics.running is not None:
            # A request sent before the scrape is missing from it too, if it was still on its way.
            missing = endpoint.inflight - metrics.running - waiting
            unscraped = max(unscraped, min(missing, len(self.unstarted)))
        return waiting + unscraped

    def while_late(self, endpoint: Endpoint, now: float) -> tuple[float, float] | None:
        """The queue and KV use, when metrics are late or have never come. None once the grace is over.

        Each request that has ended since the scrape made room for one more, so the endpoint stays busy.
        """
        if self.seen_late_at is not None:
            self.late_s += min(now - self.seen_late_at, _MAX_GAP_S)
        self.seen_late_at = now
        if self.late_s > _GRACE_S:
            return None
        queue = min(self.queue(endpoint), max(0, self.queue_then + endpoint.inflight - self.inflight_then))
        still_open = min(1.0, endpoint.inflight / self.inflight_then) if self.inflight_then else 1.0
        return queue, (endpoint.metrics.kv_usage or 0) * still_open


class _Loads(Observer):
    def __init__(self) -> None:
        self.of: dict[Endpoint, _Load] = {}

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self.of[endpoint] = _Load()
        self.scraped(endpoint)

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self.of.pop(endpoint, None)

    def scraped(self, endpoint: Endpoint) -> None:
        if load := self.of.get(endpoint):
            if load.recent:
                load.recent = {lease for lease in load.recent if lease.started >= endpoint.metrics.at}
            load.inflight_then, load.queue_then = endpoint.inflight, load.queue(endpoint)
            load.late_s, load.seen_late_at = 0.0, None

    def booked(self, lease: Lease) -> None:
        if load := self.of.get(lease.endpoint):
            load.recent.add(lease)
            load.unstarted.add(lease)

    def first_token(self, lease: Lease) -> None:
        if load := self.of.get(lease.endpoint):
            load.recent.discard(lease)
            load.unstarted.discard(lease)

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
        self._loads = context.shared(_Loads, _Loads) if context.flow_control else None

    def _fresh(self, endpoints: Sequence[Endpoint]) -> list[Endpoint]:
        now, threshold = self._clock(), self._params.metrics_staleness_threshold
        return [e for e in endpoints if e.metrics.fresh(now, threshold)]

    def saturation(self, endpoints: Sequence[Endpoint]) -> float:
        """The mean over the endpoints whose load is known."""
        if not endpoints:
            return 1.0
        if self._loads is not None:
            return self._with_leases(endpoints, self._loads)
        params = self._params
        return scraped_utilization(
            self._fresh(endpoints), params.queue_depth_threshold, params.kv_cache_util_threshold
        )

    def _with_leases(self, endpoints: Sequence[Endpoint], loads: _Loads) -> float:
        """Also counts what was sent since the scrape. Otherwise one low or late reading would empty the queue."""
        params, now = self._params, self._clock()
        shares = []
        for endpoint in endpoints:
            load, metrics = loads.of.get(endpoint) or _Load(), endpoint.metrics
            queue: float
            if metrics.fresh(now, params.metrics_staleness_threshold):
                queue, kv = load.queue(endpoint), metrics.kv_usage or 0
            elif late := load.while_late(endpoint, now):
                queue, kv = late
            else:
                continue
            shares.append(max(queue / params.queue_depth_threshold, kv / params.kv_cache_util_threshold))
        return sum(shares) / len(shares) if shares else 0.0

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        params = self._params
        queue = params.queue_depth_threshold * (1 + params.headroom)
        kv = params.kv_cache_util_threshold * (1 + params.headroom)
        fresh = self._fresh(endpoints)
        kept = [e for e in fresh if (e.metrics.waiting or 0) < queue and (e.metrics.kv_usage or 0) < kv]
        return kept or endpoints
