"""GIE 1.5's older plugin, which predicts, filters and draws an endpoint by itself."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, NonNegativeFloat

from epp.plugin import Context, Endpoint, Request, register
from epp.plugins.latency.consumers import CompositeParams, choose_tier, composite, distances
from epp.plugins.latency.producer import Headroom, LatencyProducer, PredictionParams, ProducerParams
from epp.plugins.params import Fraction
from epp.plugins.prefix.producers import prefix_producer


class AllInOneParams(PredictionParams, CompositeParams):
    streaming_mode: bool = True
    headroom_selection_strategy: Literal[
        "least", "most", "composite-least", "composite-most", "composite-only"
    ] = "least"
    headroom_ttft_weight: NonNegativeFloat = Field(default=0.8, alias="headroomTTFTWeight")
    headroom_tpot_weight: NonNegativeFloat = Field(default=0.2, alias="headroomTPOTWeight")
    neg_headroom_ttft_weight: NonNegativeFloat = Field(default=0.8, alias="negHeadroomTTFTWeight")
    neg_headroom_tpot_weight: NonNegativeFloat = Field(default=0.2, alias="negHeadroomTPOTWeight")
    epsilon_explore_sticky: Fraction = 0.01
    epsilon_explore_neg: Fraction = 0.01
    affinity_gate_tau: Fraction = 0.8
    affinity_gate_tau_global: Fraction = 0.99
    affinity_max_ttft_penalty_ms: NonNegativeFloat = Field(default=5000, alias="affinityMaxTTFTPenaltyMs")
    selection_mode: Literal["linear", "max"] = "linear"


@register("predicted-latency-scorer")
class PredictedLatencyScorer(LatencyProducer):
    """Draws one endpoint by its cached prefix and its predicted latencies. That one scores 1, and the rest 0."""

    def __init__(self, params: AllInOneParams, context: Context) -> None:
        super().__init__(
            ProducerParams(**params.model_dump(include={*PredictionParams.model_fields})), context
        )
        self._options = params
        self._rng = context.rng
        self._prefix = prefix_producer(context, "")

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        options, strategy = self._options, self._options.headroom_selection_strategy
        kept = self._warm(request, endpoints, options.affinity_gate_tau_global)
        if strategy != "composite-only":
            kept = choose_tier(kept, self._rooms(request, kept), options.epsilon_explore_neg, self._rng)
            if not self._rooms(request, kept)[0].meets:
                kept = [endpoint for endpoint in kept if not endpoint.inflight] or kept
            kept = self._warm(request, kept, options.affinity_gate_tau)
        if strategy.startswith("composite"):
            scores = composite(options, kept, self._prefix.match(request).ratios(kept))
            weights = [1 + round(99 * (1 - s if strategy == "composite-least" else s)) for s in scores]
        else:
            weights = self._weights(self._rooms(request, kept))
        if options.selection_mode == "max":
            weights = [weight == max(weights) for weight in weights]
        (drawn,) = self._rng.choices(kept, weights)
        return [float(endpoint is drawn) for endpoint in endpoints]

    def _rooms(self, request: Request, endpoints: Sequence[Endpoint]) -> list[Headroom]:
        return self.headrooms(request, endpoints) or []

    def _warm(self, request: Request, endpoints: Sequence[Endpoint], threshold: float) -> Sequence[Endpoint]:
        """Those that hold this share of the prompt, unless they are much slower than the best of all."""
        ratios = self._prefix.match(request).ratios(endpoints)
        warm = [endpoint for endpoint, ratio in zip(endpoints, ratios, strict=True) if ratio >= threshold]
        if not threshold or not warm or self._rng.random() < self._options.epsilon_explore_sticky:
            return endpoints
        penalty_ms = 1000 * (min(self.ttfts_s(request, warm)) - min(self.ttfts_s(request, endpoints)))
        return endpoints if 0 < self._options.affinity_max_ttft_penalty_ms < penalty_ms else warm

    def _weights(self, rooms: Sequence[Headroom]) -> list[int]:
        options = self._options
        if rooms[0].meets:
            most = options.headroom_selection_strategy == "most"
            spread = distances(rooms, options.headroom_ttft_weight, options.headroom_tpot_weight)
            return [int(99 * (distance if most else 1 - distance)) + 2 for distance in spread]
        # Each kind of miss is compared only with its own kind.
        kinds, weights = [(room.ttft_s < 0, room.tpot_s < 0) for room in rooms], [0] * len(rooms)
        for kind in set(kinds):
            members = [index for index, other in enumerate(kinds) if other == kind]
            alike = [rooms[index] for index in members]
            spread = distances(alike, options.neg_headroom_ttft_weight, options.neg_headroom_tpot_weight)
            for index, distance in zip(members, spread, strict=True):
                weights[index] = int(80 * (1 - distance)) + 2
        return weights
