"""Checks of the policy's beliefs against what engines did. A belief's trust, from 0 to 1, is its weight in picks."""

import math
from collections import deque

from epp.plugin import Metrics
from epp.plugins.cost.prefill_queue import LeaseLoad

_TIMING_WINDOW = 32
"""About how many recent checks count."""
_TIMING_SLACK_S = 0.05
"""Added to both times, since a few milliseconds say more about the network than about the engine."""
_TRUSTED_ERROR, _USELESS_ERROR = math.log(1.7), math.log(3)
_WORST_ERROR = math.log(5)

_HIT_DECAY = 0.9
_PRIOR_CHECKS = 1.0
_TRUSTED_HITS = 0.8
"""Engines cache whole blocks, and we count bytes, so even a true prediction is a little off."""
_COUNTER_WINDOW_S = 10.0
"""Counters that have not caught up with our requests in this time are given up on."""


class TimingTrust:
    """How near the predicted times have come to the real ones, over the whole pool."""

    __slots__ = ("log_error", "value")

    def __init__(self) -> None:
        self.value = 1.0
        self.log_error = 0.0
        """The mean size of the logarithm of actual over predicted."""

    def check(self, predicted_s: float, actual_s: float) -> None:
        error = abs(math.log((actual_s + _TIMING_SLACK_S) / (predicted_s + _TIMING_SLACK_S)))
        self.log_error += (min(error, _WORST_ERROR) - self.log_error) / _TIMING_WINDOW
        if self.log_error <= _TRUSTED_ERROR:
            self.value = 1.0
        else:
            self.value = max(0.0, (_USELESS_ERROR - self.log_error) / (_USELESS_ERROR - _TRUSTED_ERROR))


class HitTrust:
    """The share of the cache hits predicted on one endpoint that its engine confirmed."""

    __slots__ = ("_checks", "_confirmed_tokens", "_excused", "_predicted_tokens")

    def __init__(self) -> None:
        self._checks = self._predicted_tokens = self._confirmed_tokens = 0.0
        self._excused = False

    def excuse(self) -> None:
        """Drops all checks so far, and the one that is about to be made."""
        self._excused = True

    def check(self, predicted_tokens: float, actual_tokens: float) -> None:
        if self._excused:
            self._checks = self._predicted_tokens = self._confirmed_tokens = 0.0
            self._excused = False
            return
        self._checks = _HIT_DECAY * self._checks + 1
        self._predicted_tokens = _HIT_DECAY * self._predicted_tokens + predicted_tokens
        self._confirmed_tokens = _HIT_DECAY * self._confirmed_tokens + min(predicted_tokens, actual_tokens)

    def fade(self, kept: float) -> None:
        self._checks *= kept

    def value(self, prior: float) -> float:
        """`prior` is the share that the pool's timings suggest. It stands until the engine says otherwise."""
        share = prior
        if checks := self._checks:
            confirmed = self._confirmed_tokens / self._predicted_tokens
            share = (checks * confirmed + _PRIOR_CHECKS * prior) / (checks + _PRIOR_CHECKS)
        return 1.0 if share > _TRUSTED_HITS else 0.0 if share < 1 - _TRUSTED_HITS else share


class HitCounters:
    """Lines up the hits that we predicted with the engine's own counters, for engines whose `usage` has none."""

    __slots__ = (
        "_at",
        "_hits",
        "_predicted_tokens",
        "_progress",
        "_queries",
        "_sent_tokens",
        "counted",
        "uncounted",
    )

    def __init__(self) -> None:
        self.uncounted: deque[LeaseLoad] = deque(maxlen=64)
        """The latest of the requests that were sent since the last reading."""
        self.counted: list[LeaseLoad] = []
        """Those that the last reading covered."""
        self._at, self._progress = -math.inf, 0
        self._queries = self._hits = self._sent_tokens = self._predicted_tokens = 0.0

    def sent(self, tokens: float, predicted_tokens: float) -> None:
        self._sent_tokens += tokens
        self._predicted_tokens += predicted_tokens

    def read(self, metrics: Metrics, last_sent_at: float, progress: int) -> tuple[float, float, float] | None:
        """The tokens sent, predicted and found since the last reading, if the counters cover just our requests."""
        if metrics.cache_queries is None or metrics.cache_hits is None:
            return None
        queries, hits, sent = (
            metrics.cache_queries - self._queries,
            metrics.cache_hits - self._hits,
            self._sent_tokens,
        )
        all_counted = metrics.at > last_sent_at and not metrics.waiting and queries >= 0.6 * sent
        if not all_counted and queries >= 0 and metrics.at - self._at < _COUNTER_WINDOW_S:
            return None
        only_ours = all_counted and 0 < queries <= 1.6 * sent and hits >= 0
        found = (queries, queries * self._predicted_tokens / sent, hits) if only_ours else None
        if sent and not metrics.cache_queries and progress > self._progress + 2:
            # It has served requests and never looked one up, so its prefix cache is turned off.
            found = sent, self._predicted_tokens, 0.0
        self._progress, self.counted = progress, [*self.uncounted]
        self.uncounted.clear()
        self._at, self._queries, self._hits = metrics.at, metrics.cache_queries, metrics.cache_hits
        self._sent_tokens = self._predicted_tokens = 0.0
        return found
