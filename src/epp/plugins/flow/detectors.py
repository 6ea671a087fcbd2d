"""Saturation detectors. Each is also a filter, where a profile lists it."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from epp.plugin import Context, Duration, Endpoint, Params, Request, register
from epp.plugins.flow.saturation import BookedUtilization
from epp.plugins.prefix.producers import load_producer


class UtilizationParams(Params):
    queue_depth_threshold: PositiveInt = 5
    kv_cache_util_threshold: float = Field(default=0.8, gt=0, le=1)
    metrics_staleness_threshold: Duration = Field(default=0.2, gt=0, json_schema_extra={"default": "200ms"})
    headroom: NonNegativeFloat = 0


@register("utilization-detector")
class UtilizationDetector:
    """Judges by scraped queues and KV use."""

    def __init__(self, params: UtilizationParams, context: Context) -> None:
        self.params = params
        self._clock = context.clock
        self._for_queue = BookedUtilization(params, context) if context.flow_control else None

    def _fresh(self, endpoints: Sequence[Endpoint]) -> list[Endpoint]:
        now, threshold = self._clock(), self.params.metrics_staleness_threshold
        return [e for e in endpoints if e.metrics.fresh(now, threshold)]

    def saturation(self, endpoints: Sequence[Endpoint]) -> float:
        """Stale figures are unknown, so they count neither way."""
        if self._for_queue:
            return self._for_queue.saturation(endpoints)
        queue, kv = self.params.queue_depth_threshold, self.params.kv_cache_util_threshold
        loads = [
            max((e.metrics.waiting or 0) / queue, (e.metrics.kv_usage or 0) / kv)
            for e in self._fresh(endpoints)
        ]
        return sum(loads) / len(loads) if loads else float(not endpoints)

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        params = self.params
        queue = params.queue_depth_threshold * (1 + params.headroom)
        kv = params.kv_cache_util_threshold * (1 + params.headroom)
        fresh = self._fresh(endpoints)
        kept = [e for e in fresh if (e.metrics.waiting or 0) < queue and (e.metrics.kv_usage or 0) < kv]
        return kept or endpoints


class ConcurrencyParams(Params):
    max_concurrency: PositiveInt = 100
    max_token_concurrency: PositiveInt = 1_000_000
    concurrency_mode: Literal["requests", "tokens", "hybrid"] = "requests"
    headroom: NonNegativeFloat = 0
    in_flight_load_producer_name: str = ""


@register("concurrency-detector")
class ConcurrencyDetector:
    """Judges by the requests or tokens that this picker has in flight."""

    def __init__(self, params: ConcurrencyParams, context: Context) -> None:
        self._params = params
        self._by_requests = params.concurrency_mode != "tokens"
        self._by_tokens = params.concurrency_mode != "requests"
        producer = params.in_flight_load_producer_name
        self._tokens = load_producer(context, producer).tokens if self._by_tokens or producer else {}

    def _counts(self, endpoint: Endpoint) -> tuple[int, int]:
        return endpoint.inflight * self._by_requests, self._tokens.get(endpoint, 0) * self._by_tokens

    def saturation(self, endpoints: Sequence[Endpoint]) -> float:
        if not endpoints:
            return 1.0
        # Whole numbers until the last step: a pool exactly at its limit must give exactly 1.
        max_requests, max_tokens = self._params.max_concurrency, self._params.max_token_concurrency
        used = sum(max(r * max_tokens, t * max_requests) for r, t in map(self._counts, endpoints))
        return used / (len(endpoints) * max_requests * max_tokens)

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        max_requests = int(self._params.max_concurrency * (1 + self._params.headroom))
        max_tokens = int(self._params.max_token_concurrency * (1 + self._params.headroom))
        counts = zip(endpoints, map(self._counts, endpoints), strict=True)
        return [e for e, (requests, tokens) in counts if requests < max_requests and tokens < max_tokens]
