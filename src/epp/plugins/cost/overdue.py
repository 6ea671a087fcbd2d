"""Notices an endpoint whose first tokens are late, seconds before it could be called hung."""

import math

from epp.plugins.cost.prefill_queue import LeaseLoad

_LATE_FACTOR = 2.0
_SLACK_S = 0.1


class AwaitedTokens:
    """Our streams on one endpoint that have had no token yet."""

    __slots__ = ("_leases", "due_at")

    def __init__(self) -> None:
        self._leases: set[LeaseLoad] = set()
        self.due_at = math.inf
        """By then one of them should have, even if the prediction was poor."""

    def add(self, lease: LeaseLoad, now: float, predicted_s: float) -> None:
        self._leases.add(lease)
        self.due_at = min(self.due_at, now + _LATE_FACTOR * predicted_s + _SLACK_S)

    def remove(self, lease: LeaseLoad) -> None:
        self._leases.discard(lease)
        if not self._leases:
            self.due_at = math.inf

    def progressed(self, lease: LeaseLoad, now: float, left_s: float) -> None:
        """The engine has shown that it works, so the others get all the time that their prompts should take."""
        self._leases.discard(lease)
        self.due_at = now + _LATE_FACTOR * left_s + _SLACK_S if self._leases else math.inf

    def late_s(self, now: float) -> float:
        """What has kept them waiting is likely to last as long again, and each one is more evidence of it."""
        return len(self._leases) * (now - self.due_at + _SLACK_S) if now > self.due_at else 0.0
