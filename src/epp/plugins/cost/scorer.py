"""The plugin `cost-scorer`."""

from collections.abc import Sequence

from epp.plugin import Context, Endpoint, Prediction, Request, Scores, Speed, register
from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.model import CostModel
from epp.plugins.cost.prediction import forecast


@register("cost-scorer")
class CostScorer:
    """Prefers the endpoint where the request costs the fewest seconds, to itself and to others."""

    def __init__(self, context: Context) -> None:
        self._clock = context.clock
        self.model = context.shared(CostModel, lambda: CostModel(context))

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Scores:
        model, now = self.model, self._clock()
        model.age_speeds(now)
        estimate, loads = model.estimate(request), [model.loads[endpoint] for endpoint in endpoints]
        result = forecast(model, estimate, loads, now)
        estimate.remember_matches(loads, result.cached_tokens)
        least_s = min(result.cost_s)
        facts = {"cached_tokens": result.cached_tokens, "ttft": result.ttft_s}
        return Scores([least_s / cost_s for cost_s in result.cost_s], result.terms_s, facts)

    def predict(self, request: Request, endpoint: Endpoint) -> Prediction:
        """Judges the endpoint alone, so `lost_hit` and `unseen`, which compare it with others, are zero.

        An endpoint that is not in the pool is taken to be idle, with an empty cache.
        """
        model, now = self.model, self._clock()
        model.age_speeds(now)
        load = model.loads.get(endpoint) or EndpointLoad(endpoint, now)
        result = forecast(model, model.estimate(request), [load], now)
        terms_s = {name: column[0] for name, column in result.terms_s.items()}
        return Prediction(result.ttft_s[0], result.time_per_token_s[0], result.cached_tokens[0], terms_s)

    def speed(self, endpoint: Endpoint) -> Speed | None:
        if (load := self.model.loads.get(endpoint)) is None:
            return None
        speeds = self.model.speeds
        return Speed(
            prefill_tokens_per_s=1 / load.prefill_s_per_work(speeds),
            time_per_token_s=load.decode_s_per_work(speeds) * load.step_work,
            prefill_vs_pool=1 / load.prefill_slowdown.value,
            decode_vs_pool=1 / load.decode_slowdown.value,
        )
