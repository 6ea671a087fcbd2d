"""Placement for a request with latency targets: where the fewest requests would miss theirs.

Two terms join the cost. `late` is the chance that the request misses its own targets, and `harm` is the number of
running answers that it would make miss theirs. A miss counts as a fixed number of seconds, so the other terms
decide among endpoints where nobody misses. Both shrink with the trust in predicted times, down to nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from epp.plugin import Request
from epp.plugins.cost.answers import BADLY_LATE, BADLY_LATE_WEIGHT
from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.model import CostModel
from epp.plugins.cost.prediction import Forecast, added_step_s

MISS_S = 16.0
"""What one missed target counts for, in the seconds of the other terms."""
LOST_HIT_FACTOR = 10.0
"""Misses outweigh the usual price of a lost hit, though computing a prefix twice causes later ones."""
MAX_EXAMINED = 8
"""The endpoints whose answers one pick may look at."""
_TTFT_ERROR, _TTFT_ERROR_S = 0.15, 0.02
"""The spread of the true TTFT around its forecast: a share of it, and a little more."""


@dataclass(slots=True)
class Risk:
    """The misses that the best placement of a request would cause."""

    late: float
    harm: float
    wait_s: float
    """Its predicted TTFT if it would wait behind other requests, and else zero."""


class Outlook:
    """One request's targets, against one forecast."""

    def __init__(self, model: CostModel, request: Request, now: float) -> None:
        self.model, self.now = model, now
        self.miss_s = MISS_S * model.timing_trust.value
        self.tpot_s = request.tpot_target_s if request.has_output else None
        self._ttft_s = request.ttft_target_s
        self._waited_s = now - request.arrived
        self._added_step_s = added_step_s(model, model.estimate(request))

    def late(self, ttft_s: float, slow: float = 0.0) -> float:
        """Its own misses, if its first token takes so long and its later ones are too slow by the chance `slow`."""
        if (target_s := self._ttft_s) is None:
            return slow
        # The logistic function is close to the normal distribution's.
        scale = 0.85 / (_TTFT_ERROR * ttft_s + _TTFT_ERROR_S)
        total_s = self._waited_s + ttft_s
        late = 0.5 + 0.5 * math.tanh(scale * (total_s - target_s))
        badly_late = 0.5 + 0.5 * math.tanh(scale * (total_s - BADLY_LATE * target_s))
        return late + (1 - late) * slow + BADLY_LATE_WEIGHT * badly_late

    def step_s(self, load: EndpointLoad) -> float:
        """The endpoint's step, once the request decodes there."""
        return load.step_s + self._added_step_s * load.decode_slowdown.value

    def slow(self, load: EndpointLoad) -> float:
        if self.tpot_s is None:
            return 0.0
        return 0.5 + 0.5 * math.tanh(_SLOW_SCALE * (self.step_s(load) / self.tpot_s - 1))

    def harm(self, load: EndpointLoad, prefill_s: float, *, decodes: bool = True) -> float:
        """The misses that it would cause by prefilling on the endpoint for so long, and by decoding there."""
        share, prefills = self.model.speeds.stall_share, load.prefills
        backlog_s = share * max(0.0, prefills.finish_at - self.now) if prefills.pending else 0.0
        step_s = self._added_step_s * load.decode_slowdown.value if decodes else 0.0
        return self.model.answers.misses_added(load, share * prefill_s, step_s, backlog_s, self.now)


_SLOW_SCALE = 8.0


def add_target_terms(outlook: Outlook, loads: Sequence[EndpointLoad], result: Forecast) -> Risk:
    miss_s, terms_s = outlook.miss_s, result.terms_s
    if any(lost_s := terms_s["lost_hit"]):
        more = (LOST_HIT_FACTOR - 1) * outlook.model.timing_trust.value
        result.cost_s = [cost_s + more * each_s for cost_s, each_s in zip(result.cost_s, lost_s, strict=True)]
        terms_s["lost_hit"] = [(1 + more) * each_s for each_s in lost_s]
    lates = list(map(outlook.late, result.ttft_s, map(outlook.slow, loads)))
    result.add_term("late", [miss_s * late for late in lates])

    # Harm takes long to work out, and only adds to a cost. So the cheapest endpoints are examined first, until
    # no other could win. The rest are taken to be as bad as the worst of those.
    costs_s, prefill_s, harms = result.cost_s, terms_s["prefill"], {}
    best, least_s = 0, math.inf
    for index in sorted(range(len(loads)), key=costs_s.__getitem__)[:MAX_EXAMINED]:
        if costs_s[index] > least_s:
            break
        harms[index] = harm = outlook.harm(loads[index], prefill_s[index])
        if (cost_s := costs_s[index] + miss_s * harm) < least_s:
            best, least_s = index, cost_s
    harm_s = [miss_s * max(harms.values())] * len(loads)
    for index, harm in harms.items():
        harm_s[index] = miss_s * harm
    result.add_term("harm", harm_s)
    waits = any(terms_s[name][best] for name in ("backlog", "queue", "memory_wait"))
    return Risk(lates[best], harms[best], result.ttft_s[best] if waits else 0.0)
