"""Upstream's scorers of scraped metrics. As there, a metric that was never scraped counts as zero."""

from collections.abc import Sequence

from epp.plugin import Endpoint, Metrics, Params, Request, register


def _fewest(values: Sequence[int]) -> list[float]:
    """Scores the lowest value 1 and the highest 0, linearly. If all are equal, each gets 1."""
    low, high = min(values), max(values)
    return [(high - value) / (high - low) for value in values] if high > low else [1.0] * len(values)


@register("queue-scorer")
class QueueScorer:
    """Prefers the shortest waiting queue."""

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        return _fewest([e.metrics.waiting or 0 for e in endpoints])


@register("running-requests-size-scorer")
class RunningRequestsScorer:
    """Prefers the fewest running requests."""

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        return _fewest([e.metrics.running or 0 for e in endpoints])


@register("kv-cache-scorer")
@register("kv-cache-utilization-scorer")
class KvCacheScorer:
    """Prefers free KV cache."""

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        return [1.0 - (e.metrics.kv_usage or 0.0) for e in endpoints]


def has_lora_slot(metrics: Metrics) -> bool:
    """Whether the engine can load another adapter. One that is both running and waiting takes one slot."""
    return len(metrics.running_lora | metrics.waiting_lora) < (metrics.max_lora or 0)


@register("lora-affinity-scorer")
class LoraAffinityScorer:
    """Prefers endpoints that have the adapter loaded, then those with room for it."""

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        return [self._affinity(request.target_model, e.metrics) for e in endpoints]

    @staticmethod
    def _affinity(model: str, metrics: Metrics) -> float:
        if model in metrics.running_lora:
            return 1.0
        if has_lora_slot(metrics):
            return 0.8
        return 0.6 if model in metrics.waiting_lora else 0.0


class LoadAwareParams(Params):
    threshold: int = 128


@register("load-aware-scorer")
class LoadAwareScorer:
    """Falls from 0.5 to 0 as the waiting queue grows to a threshold."""

    def __init__(self, params: LoadAwareParams) -> None:
        self._limit = params.threshold if params.threshold > 0 else LoadAwareParams().threshold

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        return [0.5 * (1 - min(e.metrics.waiting or 0, self._limit) / self._limit) for e in endpoints]
