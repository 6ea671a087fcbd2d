"""Upstream's scorers and filter that read the approximate prefix index."""

from collections.abc import Sequence
from typing import Literal, Protocol, runtime_checkable

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from epp.plugin import Context, Endpoint, Lease, Observer, Params, Request, register
from epp.plugins.params import LATENCY_PRODUCER, Fraction
from epp.plugins.prefix.producers import load_producer, prefix_producer


class PrefixScorerParams(Params):
    prefix_match_info_producer_name: str = ""
    match_length_weight: Fraction = 0
    match_length_scale_tokens: PositiveInt = 8192


@register("prefix-cache-scorer")
class PrefixCacheScorer:
    """Prefers the endpoint that has cached most of the prompt."""

    def __init__(self, params: PrefixScorerParams, context: Context) -> None:
        self._prefix = prefix_producer(context, params.prefix_match_info_producer_name)
        self._weight = params.match_length_weight
        self._scale = params.match_length_scale_tokens

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        match, weight = self._prefix.match(request), self._weight
        ratios = match.ratios(endpoints)
        if not weight:
            return ratios
        return [
            (1 - weight) * ratio + weight * min(1.0, match.tokens(e) / self._scale) ** 2
            for e, ratio in zip(endpoints, ratios, strict=True)
        ]


@runtime_checkable
class _LatencySource(Protocol):
    def ttfts_s(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        """Each endpoint's predicted TTFT; none if there are no predictions."""


class AffinityParams(Params):
    affinity_threshold: Fraction = 0.8
    exploration_probability: Fraction = 0
    max_ttft_penalty_ms: NonNegativeFloat = Field(default=18000, alias="maxTTFTPenaltyMs")
    ttft_source: Literal["prefillThroughput", "latencyPredictor"] = "prefillThroughput"
    peak_prefill_throughput: PositiveFloat = 15928
    prefix_match_info_producer_name: str = ""
    in_flight_load_producer_name: str = ""
    latency_prediction_info_producer_name: str = ""


@register("prefix-cache-affinity-filter")
class PrefixAffinityFilter:
    """Keeps the endpoints that have cached most of the prompt, unless they are far busier than the rest."""

    def __init__(self, params: AffinityParams, context: Context) -> None:
        self._params = params
        self._rng = context.rng
        self._prefix = prefix_producer(context, params.prefix_match_info_producer_name)
        self._max_extra_tokens = params.max_ttft_penalty_ms / 1000 * params.peak_prefill_throughput
        self._load = self._latency = None
        name = params.latency_prediction_info_producer_name
        if self._max_extra_tokens and params.ttft_source == "latencyPredictor":
            self._latency = context.plugin(name or LATENCY_PRODUCER, _LatencySource, f"a {LATENCY_PRODUCER}")
        elif self._max_extra_tokens:
            self._load = load_producer(context, params.in_flight_load_producer_name)
        if name and not self._latency:
            context.warn(
                "has no effect unless ttftSource is latencyPredictor", "latencyPredictionInfoProducerName"
            )

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        params = self._params
        if not params.affinity_threshold or self._rng.random() < params.exploration_probability:
            return endpoints
        warm: list[Endpoint] = []
        cold: list[Endpoint] = []
        for e, ratio in zip(endpoints, self._prefix.match(request).ratios(endpoints), strict=True):
            (warm if ratio >= params.affinity_threshold else cold).append(e)
        if not warm or not cold:
            return endpoints
        if self._load is not None:
            tokens = self._load.tokens
            if min(tokens[e] for e in warm) - min(tokens[e] for e in cold) > self._max_extra_tokens:
                return endpoints
        elif self._latency is not None and (ttfts_s := self._latency.ttfts_s(request, warm + cold)):
            penalty_s = min(ttfts_s[: len(warm)]) - min(ttfts_s[len(warm) :])
            return endpoints if 1000 * penalty_s > params.max_ttft_penalty_ms else warm
        return warm


class GieAffinityParams(AffinityParams):
    exploration_probability: Fraction = 0.01
    max_ttft_penalty_ms: NonNegativeFloat = Field(default=5000, alias="maxTTFTPenaltyMs")


class GiePrefixAffinityFilter(PrefixAffinityFilter):
    """As in GIE: it explores now and then, and yields only to predicted latencies."""

    def __init__(self, params: GieAffinityParams, context: Context) -> None:
        update: dict[str, object] = {"max_ttft_penalty_ms": 0}
        if producers := context.declared(LATENCY_PRODUCER):
            update = {
                "ttft_source": "latencyPredictor",
                "latency_prediction_info_producer_name": producers[0],
            }
        elif "max_ttft_penalty_ms" in params.model_fields_set:
            why = "GIE applies it to predicted latencies only; llm-d's apiVersion estimates them"
            context.warn(f"has no effect: {why}", "maxTTFTPenaltyMs")
        super().__init__(params.model_copy(update=update), context)


class NoHitParams(Params):
    lru_size: int = 1024
    prefix_match_info_producer_name: str = ""


@register("no-hit-lru-scorer")
class NoHitLruScorer(Observer):
    """Deals out requests that no endpoint has cached, in turn."""

    def __init__(self, params: NoHitParams, context: Context) -> None:
        self._prefix = prefix_producer(context, params.prefix_match_info_producer_name)
        self._size = params.lru_size if params.lru_size > 0 else NoHitParams().lru_size
        self._lru: dict[Endpoint, None] = context.shared((NoHitLruScorer, context.name), dict)

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        cold = request.state[self] = self._prefix.match(request).held.keys().isdisjoint(endpoints)
        if not cold or len(endpoints) == 1:
            return [1.0 if cold else 0.5] * len(endpoints)
        candidates = set(endpoints)
        order = [e for e in endpoints if e not in self._lru] + [e for e in self._lru if e in candidates]
        rank = {e: position for position, e in enumerate(order)}
        return [1 - rank[e] / (len(endpoints) - 1) for e in endpoints]

    def booked(self, lease: Lease) -> None:
        if lease.request.state.get(self) and lease.stage in ("", "prefill"):
            self._lru.pop(lease.endpoint, None)
            self._lru[lease.endpoint] = None
            while len(self._lru) > self._size:
                del self._lru[next(iter(self._lru))]

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        self._lru.pop(endpoint, None)
