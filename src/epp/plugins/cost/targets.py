"""Placement for a request with latency targets: where the fewest requests would miss theirs.

Two terms join the cost. `late` is the chance that the request misses its own targets, and `harm` is the number of
running answers that its prefill would make miss theirs. A miss counts as a fixed number of seconds, so the other
terms decide among endpoints where nobody misses. Both shrink with the trust in predicted times, down to nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf, tanh
from operator import add, sub

from epp.plugin import Request
from epp.plugins.cost.answers import BADLY_LATE, BADLY_LATE_WEIGHT
from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.model import CostModel
from epp.plugins.cost.prediction import Forecast, added_step_s
from epp.plugins.cost.speeds import prefill_work

MISS_S = 16.0
"""What one missed target counts for, in the seconds of the other terms."""
_LOST_HIT_PER_MISS_S = 0.55
"""The missed targets that one second of `lost_hit` causes later, in a busy pool."""
_BUSY_SHARE = 0.25
"""A pool is busy once it spends this share of its time on prefills."""
_MAX_EXAMINED, _MAX_EXAMINED_ANSWERS = 8, 150
"""A pick works out `harm` for at most this many endpoints and this many answers, but may always do two endpoints."""
_TTFT_ERROR, _TTFT_ERROR_S = 0.15, 0.02
"""The spread of the true TTFT around its forecast: a share of it, and a little more."""
_STEP_ERROR = 0.05
_STEEPNESS = 0.85
"""(1 + tanh(this * x)) / 2 is close to the chance that a normal error is under x times its spread."""


@dataclass(slots=True)
class Risk:
    """What would come of the best placement of a request."""

    late: float
    harm: float
    wait_s: float
    """Its predicted TTFT if it would wait behind other requests, and else zero."""


class Outlook:
    """One request's targets, against its forecast on some endpoints, which are given by their index."""

    def __init__(
        self, model: CostModel, request: Request, loads: Sequence[EndpointLoad], result: Forecast, now: float
    ) -> None:
        self.model, self.loads, self.result, self.now = model, loads, result, now
        self.miss_s = MISS_S * model.timing_trust.value if request.has_targets else 0.0
        self.tpot_s = request.tpot_target_s if request.has_output else None
        self.estimate = model.estimate(request)
        self._ttft_s = request.ttft_target_s
        self._waited_s = now - request.arrived
        added_s = added_step_s(model, self.estimate)
        self.steps_s = [load.step_s + added_s * load.decode_slowdown.value for load in loads]
        """Each endpoint's step, once the request decodes there."""
        self.slow = [0.0] * len(loads)
        """The chance that it misses its time per token there."""
        if tpot_s := self.tpot_s:
            self.slow = [0.5 + 0.5 * tanh(_STEEPNESS / _STEP_ERROR * (1 - tpot_s / s)) for s in self.steps_s]

    def add_terms(self, destinations: int) -> Risk:
        """Completes the forecast, in which only the first `destinations` endpoints may be picked."""
        miss_s, loads, result = self.miss_s, self.loads, self.result
        if any(result.terms_s["lost_hit"]):
            busy = 1 - len(loads) / sum([load.decode_stretch for load in loads])
            self.scale_term("lost_hit", 1 + _LOST_HIT_PER_MISS_S * miss_s * min(1.0, busy / _BUSY_SHARE) ** 2)
        if "unseen" in result.terms_s:
            # An endpoint that may be dead looks idle, but would miss every target.
            self.scale_term("unseen", 1 + 2 * miss_s)
        lates = list(map(add, self.late(result.ttft_s), self.slow))
        result.add_term("late", [miss_s * late for late in lates])
        best, harms = self.examine(dict(enumerate(result.cost_s[:destinations])))
        # An endpoint that was not examined is taken to be as bad as the worst that was.
        worst = max(harms.values())
        result.add_term("harm", [miss_s * harms.get(index, worst) for index in range(len(loads))])
        return Risk(lates[best], harms[best], result.ttft_s[best] if self.waits(best) else 0.0)

    def late(self, ttfts_s: Sequence[float]) -> list[float]:
        """For each endpoint, the expected misses of the TTFT target, given the predicted TTFT there."""
        result = self.result
        if adapter_s := result.terms_s.get("adapter"):
            ttfts_s = list(map(add, ttfts_s, adapter_s))
        lates = self._late(ttfts_s)
        if (share := result.copy_share) == 1 or not any(lates):
            return lates
        # Whoever copies a popular prefix may be late, but spares the later requests that share the price.
        tokens, prompts = self.estimate.prompt_tokens, self.estimate.prompts
        least_work = prefill_work(tokens, max(result.cached_tokens), prompts)
        warm_s = [
            max(0.0, ttft_s - (prefill_work(tokens, cached, prompts) - least_work) * load.loaded_s_per_work)
            for ttft_s, cached, load in zip(ttfts_s, result.cached_tokens, self.loads, strict=True)
        ]
        return [warm + share * (late - warm) for warm, late in zip(self._late(warm_s), lates, strict=True)]

    def _late(self, ttfts_s: Sequence[float]) -> list[float]:
        lates = [0.0] * len(ttfts_s)
        if self._ttft_s is not None:
            left_s, badly_left_s = self._ttft_s - self._waited_s, BADLY_LATE * self._ttft_s - self._waited_s
            # Four times its error from the target, a first token is as good as safe.
            safe_s = (left_s - 4 * _TTFT_ERROR_S) / (1 + 4 * _TTFT_ERROR)
            for index, ttft_s in enumerate(ttfts_s):
                if ttft_s >= safe_s:
                    scale = _STEEPNESS / (_TTFT_ERROR * ttft_s + _TTFT_ERROR_S)
                    badly_late = BADLY_LATE_WEIGHT * (1 + tanh(scale * (ttft_s - badly_left_s)))
                    lates[index] = 0.5 * (1 + tanh(scale * (ttft_s - left_s)) + badly_late)
        return lates

    def examine(self, costs_s: Mapping[int, float]) -> tuple[int, dict[int, float]]:
        """The endpoint that costs least once its harm is added, and the harm on each one that was examined.

        Harm takes long to work out, and only adds to a cost. So the cheapest come first, until no other could win.
        """
        best, least_s, examined_answers = 0, inf, 0
        harms: dict[int, float] = {}
        answers, stall_share = self.model.answers, self.model.speeds.stall_share
        prefill_s = self.result.terms_s["prefill"]
        for index in sorted(costs_s, key=costs_s.__getitem__)[:_MAX_EXAMINED]:
            examined_answers += self.loads[index].sequences
            if costs_s[index] > least_s or (examined_answers > _MAX_EXAMINED_ANSWERS and len(harms) > 1):
                break
            harms[index] = harm = self.miss_s and answers.misses_added(
                self.loads[index], prefill_s[index], stall_share, self.now
            )
            if (cost_s := costs_s[index] + self.miss_s * harm) < least_s:
                best, least_s = index, cost_s
        return best, harms

    def waits(self, index: int) -> bool:
        """Whether the request would wait behind others on that endpoint."""
        terms_s = self.result.terms_s
        return bool(terms_s["backlog"][index] or terms_s["queue"][index] or terms_s["memory_wait"][index])

    def scale_term(self, name: str, factor: float) -> None:
        self.replace_term(name, [factor * term_s for term_s in self.result.terms_s[name]])

    def replace_term(self, name: str, column_s: Sequence[float]) -> None:
        result = self.result
        result.cost_s = list(map(sub, result.cost_s, result.terms_s[name]))
        result.add_term(name, column_s)
