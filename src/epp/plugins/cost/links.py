"""How long a prompt's KV cache takes to reach the endpoint that decodes it."""

import math

from epp.plugin import Lease
from epp.plugins.cost.endpoint_load import EndpointLoad

HANDOVER_S = 0.03
"""From the end of a prefill until the sidecar has asked its own engine to decode."""
_WINDOW = 20.0
"""About how many recent copies count."""
_OTHER_ERROR = 0.15
"""How far off the forecast of all but the copy usually is, as a share of it."""
_MAX_LOG_FACTOR = math.log(1000)
_HALF_LIFE_S = 1800.0
"""What was learned fades, so that a link that was too slow to use gets another chance."""


class Links:
    """Each endpoint receives one copy at a time, and all at one speed, which split requests' latencies reveal."""

    def __init__(self, guess_s_per_token: float) -> None:
        self._guess_s_per_token = guess_s_per_token
        self._log_factor = 0.0
        self._evidence = 1.0
        self._learned_at = -math.inf
        self._free_at: dict[EndpointLoad, float] = {}
        self._due_at: dict[EndpointLoad, dict[Lease, float]] = {}
        """When the first token of each split stream should come, oldest first."""

    def s_per_token(self, now: float) -> float:
        return self._guess_s_per_token * math.exp(self._log_factor * self._kept(now))

    def wait_s(self, load: EndpointLoad, now: float) -> float:
        """The copies into the endpoint that are not yet over. If the oldest is overdue, a new one will be too."""
        due_at = self._due_at.get(load)
        overdue_s = max(0.0, now - next(iter(due_at.values()))) if due_at else 0.0
        return overdue_s + max(0.0, self._free_at.get(load, now) - now)

    def book(self, load: EndpointLoad, tokens: float, now: float) -> None:
        free_at = max(now, self._free_at.get(load, now)) + tokens * self.s_per_token(now)
        self._free_at = {other: at for other, at in self._free_at.items() if at > now} | {load: free_at}

    def expect(self, load: EndpointLoad, lease: Lease, ttft_s: float) -> None:
        self._due_at.setdefault(load, {})[lease] = lease.started + (1 + 2 * _OTHER_ERROR) * ttft_s

    def settle(self, load: EndpointLoad, lease: Lease) -> None:
        """The request's first token came, or never will."""
        if (due_at := self._due_at.get(load)) and due_at.pop(lease, None) is not None and not due_at:
            del self._due_at[load]

    def learn(self, tokens: float, other_s: float, actual_s: float, now: float) -> None:
        """Takes a wait for `tokens` to be copied, of which `other_s` was forecast to have other causes."""
        expected_s, seen_s = max(tokens * self.s_per_token(now), 1e-6), actual_s - other_s
        error = math.log(min(10.0, max(0.3, seen_s / expected_s)))
        # A short copy after a long wait says little, since the wait's own error may be larger than the copy.
        weight = 1 / (1 + (_OTHER_ERROR * other_s / max(expected_s, seen_s - other_s)) ** 2)
        kept, self._learned_at = self._kept(now), now
        self._evidence = min(_WINDOW, 1 + (self._evidence - 1) * kept + weight)
        log_factor = self._log_factor * kept + error * weight / self._evidence
        self._log_factor = min(_MAX_LOG_FACTOR, max(-_MAX_LOG_FACTOR, log_factor))

    def _kept(self, now: float) -> float:
        return math.exp2((self._learned_at - now) / _HALF_LIFE_S)
