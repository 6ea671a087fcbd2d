"""A filter of endpoints by upper limits on their load."""

from collections.abc import Callable, Sequence
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from epp.plugin import Context, Endpoint, Params, Request, register
from epp.plugins.prefix.producers import load_producer

_METRICS: dict[str, Callable[[Endpoint], float | None]] = {
    "active-requests": lambda e: e.inflight,
    "running-requests": lambda e: e.metrics.running,
    "waiting-queue": lambda e: e.metrics.waiting,
    "kv-cache-utilization": lambda e: e.metrics.kv_usage,
}


class LoadLimit(Params):
    metric: Literal["active-requests", "running-requests", "waiting-queue", "kv-cache-utilization"]
    max_value: NonNegativeFloat

    @model_validator(mode="after")
    def _is_reachable(self) -> Self:
        if self.metric == "kv-cache-utilization" and self.max_value > 1:
            raise ValueError("kv-cache-utilization is a fraction; give a maxValue from 0 to 1")
        return self


class UtilizationFilterParams(Params):
    conditions: tuple[LoadLimit, ...] = Field(min_length=1)
    fallback_on_empty: bool = False
    in_flight_load_producer_name: str = ""


@register("utilization-filter")
class UtilizationFilter:
    """Keeps the endpoints that are within every limit. As upstream, a metric that is unknown counts as zero."""

    def __init__(self, params: UtilizationFilterParams, context: Context) -> None:
        self._limits = [(_METRICS[limit.metric], limit.max_value) for limit in params.conditions]
        self._falls_back = params.fallback_on_empty
        if params.in_flight_load_producer_name:
            # Every producer counts the same requests, so only the name needs checking.
            load_producer(context, params.in_flight_load_producer_name)

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        kept = endpoints
        for read, most in self._limits:
            kept = [e for e in kept if (read(e) or 0) <= most]
        return kept if kept or not self._falls_back else endpoints
