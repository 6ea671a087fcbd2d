"""llm-d's admitter, which sheds low priorities gradually as the pool fills."""

import math
from collections.abc import Sequence

from pydantic import Field, PositiveFloat

from epp.plugin import Code, Context, Endpoint, Params, Rejected, Request, register
from epp.plugins.flow.utilization import scraped_utilization


class AdmitterParams(Params):
    queue_depth_threshold: int = Field(default=5, gt=0)
    kv_cache_util_threshold: float = Field(default=0.8, gt=0, le=1)
    power: PositiveFloat = 5
    k: PositiveFloat = 300


@register("probabilistic-admitter")
class ProbabilisticAdmitter:
    """Sheds a share of negative priorities that grows steeply with saturation."""

    def __init__(self, params: AdmitterParams, context: Context) -> None:
        self._params = params
        self._rng = context.rng
        self._clock = context.clock
        self._staleness_s = context.staleness

    def admit(self, request: Request, endpoints: Sequence[Endpoint]) -> None:
        if request.priority >= 0:
            return
        params, now = self._params, self._clock()
        fresh = [e for e in endpoints if e.metrics.fresh(now, self._staleness_s)]
        saturation = scraped_utilization(fresh, params.queue_depth_threshold, params.kv_cache_util_threshold)
        if not saturation:
            return
        # k * saturation ** power, in logarithms because the power can overflow for a long queue.
        chance = math.exp(min(0.0, math.log(params.k) + params.power * math.log(saturation)))
        if self._rng.random() < chance:
            raise Rejected.for_now(Code.RESOURCE_EXHAUSTED, "request cannot be admitted", "saturated")
