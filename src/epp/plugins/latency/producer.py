"""Predicts a request's latency on each endpoint, and how much room that leaves under its targets."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import PositiveFloat

from epp.plugin import Context, Endpoint, Lease, Observer, Params, Prediction, Request, Speed, register
from epp.plugins.cost.prediction import forecast, time_per_token_s
from epp.plugins.cost.scorer import CostParams, CostScorer
from epp.plugins.params import LATENCY_PRODUCER


class Headroom(NamedTuple):
    """Each target less its prediction, in seconds. A request with no target at all has minus the prediction."""

    ttft_s: float
    tpot_s: float
    predicted_ttft_s: float

    @property
    def meets(self) -> bool:
        return self.ttft_s >= 0 and self.tpot_s >= 0


class _OpenTargets(Observer):
    """The targets for time per token of the requests in flight, counted by endpoint."""

    def __init__(self) -> None:
        self.counts: dict[Endpoint, Counter[float]] = {}

    def booked(self, lease: Lease) -> None:
        if not lease.stage and (target_s := lease.request.tpot_target_s):
            self.counts.setdefault(lease.endpoint, Counter())[target_s] += 1

    def released(self, lease: Lease) -> None:
        if not lease.stage and (target_s := lease.request.tpot_target_s):
            counts = self.counts[lease.endpoint]
            counts -= Counter([target_s])
            if not counts:
                del self.counts[lease.endpoint]


class PredictionParams(Params):
    streaming_mode: bool = False
    """If false, the TTFT target is for the whole response, and time per token is not used."""
    slo_buffer_factor: PositiveFloat = 1
    endpoint_role_label: str = ""


class ProducerParams(PredictionParams):
    predict_in_produce: bool = True
    predict_in_prepare_data: bool = True
    """GIE's name for the same."""


@register(LATENCY_PRODUCER)
class LatencyProducer(Observer):
    """Predicts latencies for the plugins that route by them. It learns in the picker, and needs no sidecar."""

    def __init__(self, params: ProducerParams, context: Context) -> None:
        self._params = params
        self._clock = context.clock
        self._predictor = CostScorer(CostParams(), context)
        self._open = context.shared(_OpenTargets, _OpenTargets)

    def predict(self, request: Request, endpoint: Endpoint) -> Prediction:
        return self._predictor.predict(request, endpoint)

    def speed(self, endpoint: Endpoint) -> Speed | None:
        return self._predictor.speed(endpoint)

    def scraped(self, endpoint: Endpoint) -> None:
        self._predictor.scraped(endpoint)

    def booked(self, lease: Lease) -> None:
        lease.request.state.pop(self, None)

    def headrooms(self, request: Request, endpoints: Sequence[Endpoint]) -> list[Headroom] | None:
        """One for each endpoint, or None if predictions are turned off."""
        if not (self._params.predict_in_produce and self._params.predict_in_prepare_data):
            return None
        known: dict[Endpoint, Headroom] = request.state.setdefault(self, {})
        if new := [endpoint for endpoint in endpoints if endpoint not in known]:
            known.update(zip(new, self._predict_all(request, new), strict=True))
        return [known[endpoint] for endpoint in endpoints]

    def ttfts_s(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        """The predicted TTFTs; none if predictions are turned off."""
        return [each.predicted_ttft_s for each in self.headrooms(request, endpoints) or ()]

    def _predict_all(self, request: Request, endpoints: Sequence[Endpoint]) -> list[Headroom]:
        """What `predict` would give, in one pass."""
        model, now = self._predictor.model, self._clock()
        model.catch_up(now)
        estimate, loads = model.estimate(request), [model.loads[endpoint] for endpoint in endpoints]
        result = forecast(model, estimate, loads, now)
        estimate.remember_matches(loads, result.matched_tokens, result.ttft_s)
        return [
            self._headroom(request, load.endpoint, ttft_s, time_per_token_s(model, estimate, load))
            for load, ttft_s in zip(loads, result.ttft_s, strict=True)
        ]

    def _headroom(self, request: Request, endpoint: Endpoint, ttft_s: float, tpot_s: float) -> Headroom:
        params = self._params
        decodes = endpoint.labels.get(params.endpoint_role_label) != "prefill"
        if decodes and not params.streaming_mode:
            ttft_s += tpot_s * (self._predictor.model.estimate(request).output_tokens - 1)
        if not request.has_targets:
            return Headroom(-ttft_s, -tpot_s if decodes and params.streaming_mode else 0.0, ttft_s)
        # Upstream takes a missing target for 0, which no endpoint meets. Here it is met everywhere.
        ttft_room_s = request.ttft_target_s - ttft_s if request.ttft_target_s else 0.0
        limit_s = min([request.tpot_target_s or math.inf, *self._open.counts.get(endpoint, ())])
        limited = decodes and params.streaming_mode and limit_s < math.inf
        return Headroom(ttft_room_s, params.slo_buffer_factor * limit_s - tpot_s if limited else 0.0, ttft_s)


def latency_producer(context: Context, name: str) -> LatencyProducer:
    """The producer of that name. For an empty name the default one, which the loader adds if need be."""
    return context.plugin(name or LATENCY_PRODUCER, LatencyProducer, f"a {LATENCY_PRODUCER}")
