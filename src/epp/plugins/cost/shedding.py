"""Refuses a request that would cause more missed targets than serving it is worth."""

import math

from epp.plugin import Code, Rejected, Request
from epp.plugins.cost.model import CostModel
from epp.plugins.cost.targets import Risk

_MAX_MISSES = 0.5
"""Serving a request is worth one met target, less the room that it takes from those that come later."""
_PRIORITY_FACTOR = 4.0
"""Each lower priority that is still being served raises a request's limit this many times."""
_HARMLESS = 0.05
_PRIORITY_MEMORY_S = 10.0
_MAX_PRIORITIES = 16
_MAX_RETRY_AFTER_S = 30


class Shedder:
    def __init__(self, model: CostModel) -> None:
        self._model = model
        self._served_at: dict[int, float] = {}
        """When a request of each priority was last let through, the oldest first."""

    def check(self, request: Request, risk: Risk, now: float) -> None:
        """Raises `Rejected` to refuse the request."""
        model, served_at = self._model, self._served_at
        # Refusals rest on timings only, and never on the first guess. A request that is in nobody's way is served.
        if model.speeds.settled and (risk.wait_s or risk.harm > _HARMLESS):
            since = now - _PRIORITY_MEMORY_S
            lower = sum(priority < request.priority and at > since for priority, at in served_at.items())
            if (risk.late + risk.harm) * model.timing_trust.value > _MAX_MISSES * _PRIORITY_FACTOR**lower:
                raise Rejected.for_now(
                    Code.RESOURCE_EXHAUSTED,
                    "the pool is too busy to serve this request within the latency targets",
                    "saturated",
                    min(_MAX_RETRY_AFTER_S, max(1, math.ceil(risk.wait_s))),
                )
        served_at.pop(request.priority, None)
        served_at[request.priority] = now
        if len(served_at) > _MAX_PRIORITIES:
            del served_at[next(iter(served_at))]
