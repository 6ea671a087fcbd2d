"""The filter, the scorer and the admitter that read predicted latencies."""

from collections.abc import Sequence
from random import Random

from pydantic import Field, NonNegativeFloat

from epp.plugin import Code, Context, Endpoint, Params, Rejected, Request, Scores, register
from epp.plugins.latency.producer import Headroom, latency_producer
from epp.plugins.params import Fraction
from epp.plugins.prefix.producers import prefix_producer

_COLD_KV_USAGE = 0.02


class ConsumerParams(Params):
    latency_prediction_info_producer_name: str = ""


class TierParams(ConsumerParams):
    epsilon_explore_neg: Fraction = 0.01


@register("slo-headroom-tier-filter")
class TierFilter:
    """Keeps the endpoints that are predicted to meet the request's targets, or now and then the others."""

    def __init__(self, params: TierParams, context: Context) -> None:
        self._producer = latency_producer(context, params.latency_prediction_info_producer_name)
        self._exploration = params.epsilon_explore_neg
        self._rng = context.rng

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        return choose_tier(
            endpoints, self._producer.headrooms(request, endpoints), self._exploration, self._rng
        )


def choose_tier(
    endpoints: Sequence[Endpoint], rooms: Sequence[Headroom] | None, exploration: float, rng: Random
) -> Sequence[Endpoint]:
    if not rooms or len({room.meets for room in rooms}) == 1:
        return endpoints
    meets = rng.random() >= exploration
    return [endpoint for endpoint, room in zip(endpoints, rooms, strict=True) if room.meets == meets]


class CompositeParams(Params):
    headroom_selection_strategy: str = "least"
    composite_kv_weight: NonNegativeFloat = Field(default=1, alias="compositeKVWeight")
    composite_queue_weight: NonNegativeFloat = 1
    composite_prefix_weight: NonNegativeFloat = 1


class LatencyScorerParams(ConsumerParams, CompositeParams):
    ttft_weight: NonNegativeFloat = 0.8
    tpot_weight: NonNegativeFloat = 0.2
    prefix_match_info_producer_name: str = ""


@register("latency-scorer")
class LatencyScorer:
    """Scores the best tier of endpoints by how close their predicted latencies are to the request's targets."""

    def __init__(self, params: LatencyScorerParams, context: Context) -> None:
        self._params = params
        self._producer = latency_producer(context, params.latency_prediction_info_producer_name)
        self._prefix = prefix_producer(context, params.prefix_match_info_producer_name)
        if params.headroom_selection_strategy not in ("least", "most"):
            context.warn("is neither least nor most, so least applies", "headroomSelectionStrategy")

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        params = self._params
        if (rooms := self._producer.headrooms(request, endpoints)) is None:
            ratios = self._prefix.match(request).ratios(endpoints)
            return [round(score, 2) for score in composite(params, endpoints, ratios)]
        tiers = list(map(_tier, endpoints, rooms))
        best = min(tiers)
        members = [index for index, tier in enumerate(tiers) if tier == best]
        most = best == 0 and params.headroom_selection_strategy == "most"
        scores = [0.0] * len(endpoints)
        spread = distances([rooms[index] for index in members], params.ttft_weight, params.tpot_weight)
        for index, distance in zip(members, spread, strict=True):
            scores[index] = min(1.0, (int(100 * (distance if most else 1 - distance)) + 1) / 100)
        return Scores(scores, facts={"ttft": [room.predicted_ttft_s for room in rooms]})


def _tier(endpoint: Endpoint, room: Headroom) -> int:
    """From the best: it meets both targets; is idle; misses only the time per token; only the TTFT; both."""
    if room.meets or not endpoint.inflight:
        return 0 if room.meets else 1
    return 1 + (room.tpot_s < 0) + 2 * (room.ttft_s < 0)


def distances(rooms: Sequence[Headroom], ttft_weight: float, tpot_weight: float) -> list[float]:
    """How far each is from its targets, on either side: 0 for the nearest, and 1 for the furthest."""
    ttft, tpot = _scaled([abs(room.ttft_s) for room in rooms]), _scaled([abs(room.tpot_s) for room in rooms])
    if not (ttft and tpot):
        # A time that is the same everywhere gives its weight to the other.
        return ttft or tpot or [0.5] * len(rooms)
    share = ttft_weight / (ttft_weight + tpot_weight) if ttft_weight or tpot_weight else 1.0
    return [share * a + (1 - share) * b for a, b in zip(ttft, tpot, strict=True)]


def _scaled(values: Sequence[float]) -> list[float]:
    """From 0 to 1. Empty if they are all the same."""
    low, high = min(values), max(values)
    return [(value - low) / (high - low) for value in values] if high - low > 1e-12 else []


def composite(params: CompositeParams, endpoints: Sequence[Endpoint], ratios: Sequence[float]) -> list[float]:
    """The score that needs no prediction: a weighted mean of free memory, a short queue and the cached share."""
    weights = params.composite_kv_weight, params.composite_queue_weight, params.composite_prefix_weight
    kv, queue, prefix = (weight / sum(weights) for weight in weights) if any(weights) else (1, 0, 0)
    longest = max(e.metrics.waiting or 0 for e in endpoints) or 1
    return [
        kv * (1 - (e.metrics.kv_usage or 0))
        + queue * (1 - (e.metrics.waiting or 0) / longest)
        + prefix * ratio
        for e, ratio in zip(endpoints, ratios, strict=True)
    ]


@register("latency-slo-admitter")
class LatencyAdmitter:
    """Refuses a request of negative priority if no endpoint is idle, or predicted to meet its targets."""

    def __init__(self, params: ConsumerParams, context: Context) -> None:
        self._producer = latency_producer(context, params.latency_prediction_info_producer_name)

    def admit(self, request: Request, endpoints: Sequence[Endpoint]) -> None:
        if request.priority >= 0 or not request.has_targets:
            return
        if any(not e.metrics.running or (e.metrics.kv_usage or 0) < _COLD_KV_USAGE for e in endpoints):
            return
        if (rooms := self._producer.headrooms(request, endpoints)) and not any(room.meets for room in rooms):
            message = "no valid endpoint available to serve the request"
            raise Rejected.for_now(Code.RESOURCE_EXHAUSTED, message, "saturated")
