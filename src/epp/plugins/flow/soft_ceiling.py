"""llm-d's usage limit policy that slows lower priorities as the pool fills, where others stop them."""

import math
from collections.abc import Sequence

from epp.plugin import Context, Lease, Observer, register

_CYCLE_S = 0.001
"""llm-d dispatches at most one request in each cycle of this length."""


@register("soft-reflective-ceiling-policy")
class SoftReflectiveCeiling(Observer):
    """Slows band i of N from a saturation s of (N - 1) / (N - 1 + i), to one request in s / (1 - s) cycles.

    So a band's ceiling falls with each of its requests, and then rises towards 1 with each cycle.
    """

    def __init__(self, context: Context) -> None:
        self._clock = context.clock
        self._sent_at: dict[int, float] = {}

    def ceiling(self, priority: int, priorities: Sequence[int]) -> float:
        rank, lowest = priorities.index(priority), len(priorities) - 1
        if not rank or priority not in self._sent_at:
            return 1.0
        cycles = max(1, math.floor((self._clock() - self._sent_at[priority]) / _CYCLE_S + 1e-3))
        # Below the second value, s / (1 - s) rounds to no more than the cycles that have passed.
        return max(lowest / (lowest + rank), (cycles + 0.5) / (cycles + 1.5))

    def reopens_at(self, priority: int, saturation: float) -> float:
        if saturation >= 1 or priority not in self._sent_at:
            return math.inf
        return self._sent_at[priority] + math.floor(saturation / (1 - saturation) + 0.5) * _CYCLE_S

    def booked(self, lease: Lease) -> None:
        if lease.request.remote_bytes is None:
            self._sent_at[lease.request.priority] = self._clock()
