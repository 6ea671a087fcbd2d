"""The plugin `cost-scorer`."""

import math
from collections.abc import Sequence

from epp.plugin import Context, Endpoint, Observer, Params, Prediction, Request, Scores, Speed, register
from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.model import CostModel
from epp.plugins.cost.prediction import Forecast, forecast, time_per_token_s
from epp.plugins.cost.shedding import Shedder
from epp.plugins.cost.shortlist import Shortlist
from epp.plugins.cost.targets import Outlook

_REPORT_INTERVAL_S = 2.0
_NEAR_TIE_S = 0.001
_NEAR_TIE_TOKENS = 8
"""Less than this is under half of an engine's smallest block."""


class CostParams(Params):
    shed: bool = False
    """Refuses a request with latency targets if serving it would cause more misses than it is worth."""


@register("cost-scorer")
class CostScorer(Observer):
    """Prefers the endpoint where the request costs the fewest seconds, to itself and to others."""

    def __init__(self, params: CostParams, context: Context) -> None:
        self._clock = context.clock
        self.model = context.shared(CostModel, lambda: CostModel(context))
        self.shortlist = context.shared(Shortlist, lambda: Shortlist(self.model, context)).shortlist
        self._shedder = Shedder(self.model) if params.shed else None
        # With a profile for each stage, the endpoint that it scores may do only a part of the request.
        self._follows_targets = len(context.profiles) == 1 or "prefill" not in context.profiles
        if params.shed and not self._follows_targets:
            context.warn("has no effect beside a prefill profile; use cost-split-handler", "shed")
        self._error = context.gauge(
            "cost_prediction_error_ratio",
            "How far recent predictions were from what engines did.",
            ["belief"],
        )
        self._trust = context.gauge(
            "cost_trust_ratio", "The weight of a prediction in picks, from 0 to 1.", ["belief"]
        )
        self._anchored = context.gauge(
            "cost_anchored_ratio", "The share of recent requests whose blocks were found in KV events."
        )
        self._next_report_at = -math.inf

    def scraped(self, endpoint: Endpoint) -> None:
        if (now := self._clock()) >= self._next_report_at:
            self._report(now)

    def _report(self, now: float) -> None:
        model, self._next_report_at = self.model, now + _REPORT_INTERVAL_S
        hit_trusts = [load.hit_trust for load in model.loads.values()]
        self._error.set(math.expm1(model.timing_trust.log_error), belief="ttft")
        self._error.set(model.hit_error.value, belief="cached_tokens")
        self._trust.set(model.timing_trust.value, belief="ttft")
        self._trust.set(min(hit_trusts, default=1.0), belief="cached_tokens")
        if shares := [anchors.anchored_share for anchors in model.anchors.values()]:
            self._anchored.set(sum(shares) / len(shares))

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Scores:
        model, now = self.model, self._clock()
        model.catch_up(now)
        if now >= self._next_report_at:
            self._report(now)
        estimate, loads = model.estimate(request), list(map(model.loads.__getitem__, endpoints))
        result = forecast(model, estimate, loads, now)
        estimate.remember_matches(loads, result.matched_tokens, result.ttft_s)
        if (request.ttft_target_s or request.tpot_target_s) and self._follows_targets and request.prefills:
            risk = Outlook(model, request, loads, result, now).add_terms(len(loads))
            if self._shedder:
                self._shedder.check(request, risk, now)
        facts = {"cached_tokens": result.cached_tokens, "ttft": result.ttft_s}
        if model.timing_trust.value < 1:
            facts["ttft_trust"] = [model.timing_trust.value] * len(loads)
        if model.doubts_hits and result.cached_tokens != result.matched_tokens:
            facts["cache_trust"] = [load.hit_trust for load in loads]
        return Scores(_scores(result, loads), result.terms_s, facts)

    def predict(self, request: Request, endpoint: Endpoint) -> Prediction:
        """Judges the endpoint alone, so `lost_hit` and `unseen`, which compare it with others, are zero.

        An endpoint that is not in the pool is taken to be idle, with an empty cache.
        """
        model, now = self.model, self._clock()
        model.catch_up(now)
        load = model.loads.get(endpoint) or EndpointLoad(endpoint, model.speeds, now)
        estimate = model.estimate(request)
        result = forecast(model, estimate, [load], now)
        terms_s = {name: column[0] for name, column in result.terms_s.items()}
        return Prediction(
            result.ttft_s[0], time_per_token_s(model, estimate, load), result.cached_tokens[0], terms_s
        )

    def speed(self, endpoint: Endpoint) -> Speed | None:
        if (load := self.model.loads.get(endpoint)) is None:
            return None
        self.model.catch_up(self._clock())
        return Speed(
            prefill_tokens_per_s=1 / load.prefill_s_per_work,
            time_per_token_s=load.step_s,
            prefill_vs_pool=1 / load.prefill_slowdown.value,
            decode_vs_pool=1 / load.decode_slowdown.value,
        )


def _scores(result: Forecast, loads: list[EndpointLoad]) -> list[float]:
    """The lowest cost divided by each. One that is nearly as low ties, unless it has more load or less cached.

    No prediction is good to a millisecond, and on a quiet pool such a difference would decide every pick.
    """
    least_s = min(result.cost_s)
    near_s = least_s + _NEAR_TIE_S
    running = loads[best := result.cost_s.index(least_s)].running
    enough_tokens = result.cached_tokens[best] - _NEAR_TIE_TOKENS / result.copy_share
    return [
        1.0 if cost_s < near_s and load.running <= running and cached > enough_tokens else least_s / cost_s
        for cost_s, load, cached in zip(result.cost_s, loads, result.cached_tokens, strict=True)
    ]
