"""How one endpoint's speed differs from the pool's."""

import math

_DECAY = 0.98
"""What is kept of the evidence with each second of samples."""
_PRIOR_S = 1.5
"""Every endpoint is credited with this much work at the pool's speed."""
_NOISE = 0.15
"""An endpoint this close to the pool counts as equal, so that chance does not unbalance equal replicas."""


class Slowdown:
    """How many times as long as the pool one endpoint takes over one kind of work."""

    __slots__ = ("_log_error", "_weight_s", "log_mean", "value")

    def __init__(self) -> None:
        self.value = 1.0
        """Exactly 1 until the difference is clear."""
        self.log_mean = 0.0
        """The best guess at its logarithm, however small."""
        self._weight_s = 0.0
        self._log_error = 0.0

    def add(self, log_error: float, weight_s: float) -> None:
        self._log_error += log_error * weight_s
        self._weight_s += weight_s
        self.fade(_DECAY**weight_s)

    def fade(self, kept: float) -> None:
        self._log_error *= kept
        self._weight_s *= kept
        mean = self.log_mean = self._log_error / (self._weight_s + _PRIOR_S)
        # The less evidence there is, the larger a difference must be to count.
        threshold = _NOISE + _PRIOR_S / (self._weight_s + _PRIOR_S) / 2
        self.value = math.exp(mean) if abs(mean) > threshold else 1.0
