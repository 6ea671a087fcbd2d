"""A filter and a scorer of any one number about an endpoint: a custom metric, or its GPUs' utilisation."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Literal, Protocol, Self, runtime_checkable

from pydantic import Field, model_validator

from epp.plugin import Context, Endpoint, Params, Request, register

_METRICS = ("core-metrics-extractor", "model-server-protocol-metrics")
_DCGM = "dcgm-extractor"
_GPU_UTILIZATION = "GPUUtilization"

Reader = Callable[[Sequence[Endpoint]], list[float | None]]
"""Gives each endpoint's value, or None where it is unknown."""


@runtime_checkable
class _Extractor(Protocol):
    attribute_keys: Collection[str]


def _reader(context: Context, key: str, producer: str | None, parameter: str) -> Reader:
    """Reads the attribute `key`, with a warning if the config has nothing that produces it."""
    if producer is None:
        # Older configs write `GPUUtilization/dcgm-extractor`.
        name, slash, producer = key.rpartition("/")
        if slash and producer not in (_DCGM, *_METRICS):
            raise ValueError(f"{parameter} has a '/' in it; name its producer in the parameter producer")
        key, producer = (name, producer) if slash else (key, _METRICS[0])

    dcgm, extractors = context.declared(_DCGM), context.declared(*_METRICS)
    if producer in (_DCGM, *dcgm) and dcgm and key == _GPU_UTILIZATION:
        return lambda endpoints: [e.gpu_utilization for e in endpoints]

    def custom_metric(endpoints: Sequence[Endpoint]) -> list[float | None]:
        now, staleness = context.clock(), context.staleness
        return [e.metrics.custom.get(key) if e.metrics.fresh(now, staleness) else None for e in endpoints]

    if producer in (*_METRICS, *extractors) and any(
        key in context.plugin(name, _Extractor).attribute_keys for name in extractors
    ):
        return custom_metric
    context.warn(
        f"is always missing: no {producer!r} produces {key!r}. Add it to an engine's customMetrics, "
        f"or for {_GPU_UTILIZATION} declare a {_DCGM} and name it as the producer",
        parameter,
    )
    return lambda endpoints: [None] * len(endpoints)


_OPERATORS: dict[str, Callable[[float, float], bool]] = {
    "LessThan": operator.lt,
    "LessThanOrEqual": operator.le,
    "GreaterThan": operator.gt,
    "GreaterThanOrEqual": operator.ge,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
}


class Threshold(Params):
    operator: Literal["LessThan", "LessThanOrEqual", "GreaterThan", "GreaterThanOrEqual", "Equal", "NotEqual"]
    value: float = 0


class FilterAlgorithm(Params):
    type: Literal["threshold"]
    threshold: Threshold


class AttributeFilterParams(Params):
    attribute: str = Field(min_length=1)
    producer: str | None = None
    on_missing: Literal["Pass", "Fail"] = "Pass"
    fallback_on_empty: bool = False
    algorithm: FilterAlgorithm


@register("endpoint-attribute-filter")
class AttributeFilter:
    """Keeps the endpoints whose attribute passes a threshold."""

    def __init__(self, params: AttributeFilterParams, context: Context) -> None:
        self._read = _reader(context, params.attribute, params.producer, "attribute")
        self._holds = _OPERATORS[params.algorithm.threshold.operator]
        self._threshold = params.algorithm.threshold.value
        self._keeps_missing = params.on_missing == "Pass"
        self._falls_back = params.fallback_on_empty

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        kept = [
            endpoint
            for endpoint, value in zip(endpoints, self._read(endpoints), strict=True)
            if (self._keeps_missing if value is None else self._holds(value, self._threshold))
        ]
        return kept if kept or not self._falls_back else endpoints


class FixedRange(Params):
    min: float = 0
    max: float = 0


class AdaptiveRange(Params):
    pass


class Normalization(Params):
    fixed_range: FixedRange | None = None
    adaptive_range: AdaptiveRange | None = None

    @model_validator(mode="after")
    def _is_one_range(self) -> Self:
        if self.fixed_range and self.adaptive_range:
            raise ValueError("has both fixedRange and adaptiveRange; keep one")
        if self.fixed_range and self.fixed_range.min >= self.fixed_range.max:
            raise ValueError("fixedRange needs a min below its max")
        return self


class ScorerAlgorithm(Params):
    type: Literal["linear_lower_is_better", "linear_higher_is_better"]
    normalization: Normalization = Normalization()


class AttributeScorerParams(Params):
    attribute_key: str = Field(min_length=1)
    producer: str | None = None
    algorithm: ScorerAlgorithm


@register("endpoint-attribute-scorer")
class AttributeScorer:
    """Scores an attribute linearly, over a fixed range or the candidates' own. A missing one scores 0."""

    def __init__(self, params: AttributeScorerParams, context: Context) -> None:
        self._read = _reader(context, params.attribute_key, params.producer, "attributeKey")
        self._range = params.algorithm.normalization.fixed_range
        self._lower_is_better = params.algorithm.type == "linear_lower_is_better"

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        values = self._read(endpoints)
        if self._range:
            low, high = self._range.min, self._range.max
        else:
            known = [value for value in values if value is not None]
            low, high = min(known, default=0), max(known, default=0)
        if low == high:
            return [float(value is not None) for value in values]
        worst, best = (high, low) if self._lower_is_better else (low, high)
        return [0.0 if v is None else min(1.0, max(0.0, (v - worst) / (best - worst))) for v in values]
