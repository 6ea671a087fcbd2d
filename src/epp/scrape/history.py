"""What an engine's scrapes say when they are compared: that it lost its cache, or that its gauges froze."""

import math

from epp.core.types import Metrics

_OWN_LOAD_FROZEN_AFTER_S = 2.0
"""For a load that our own requests explain, once they have ended."""
_FROZEN_AFTER_S = 10.0
"""An engine at work for other clients moves its KV gauge or its token counter sooner than this."""
_FROZEN_WITHOUT_KV_AFTER_S = 60.0
"""With no KV gauge, one long answer changes nothing on the page."""


class History:
    """One endpoint's earlier scrapes."""

    __slots__ = (
        "_asleep",
        "_cache_resets",
        "_generated",
        "_load",
        "_load_since",
        "_own",
        "_process_start",
        "_queries",
    )

    def __init__(self) -> None:
        self._cache_resets = 0
        self._asleep = False
        self._process_start: float | None = None
        self._generated = self._queries = 0.0
        self._load: object = None
        self._load_since = 0.0
        """When its metrics last changed, or it last had a request of ours."""
        self._own = 0
        """The most requests of ours that it has had while showing this load."""

    def booked(self, inflight: int) -> None:
        """The endpoint got a request, which will refresh its gauges."""
        self._load_since = math.inf
        self._own = max(self._own, inflight)

    def revise(self, metrics: Metrics, now: float, inflight: int) -> None:
        """Sets the new scrape's `cache_resets`, and zeroes its load if that has frozen."""
        if self._restarted(metrics) or (metrics.asleep and not self._asleep):
            self._cache_resets += 1
        self._asleep, metrics.cache_resets = metrics.asleep, self._cache_resets

        # Some engines refresh their gauges only while they work, so a pod that is avoided would look busy for good.
        load = metrics.waiting, metrics.running, metrics.kv_usage, metrics.generated_tokens
        if load != self._load:
            self._load, self._load_since, self._own = load, now, inflight
        elif inflight or self._load_since > now:
            self._load_since, self._own = now, max(self._own, inflight)
        elif (metrics.waiting or metrics.running) and now - self._load_since > self._frozen_after_s(metrics):
            metrics.waiting, metrics.running = metrics.waiting and 0, metrics.running and 0
            metrics.kv_usage = metrics.kv_usage and 0.0

    def _frozen_after_s(self, metrics: Metrics) -> float:
        if metrics.kv_usage is None:
            return _FROZEN_WITHOUT_KV_AFTER_S
        is_ours = (metrics.waiting or 0) + (metrics.running or 0) <= self._own
        return _OWN_LOAD_FROZEN_AFTER_S if is_ours else _FROZEN_AFTER_S

    def _restarted(self, metrics: Metrics) -> bool:
        """Servers that run as several processes give no start time, but a restart also resets their counters."""
        start, generated, queries = metrics.process_start, metrics.generated_tokens, metrics.cache_queries
        restarted = (
            (start is not None and self._process_start not in (None, start))
            or (generated is not None and generated < self._generated)
            or (queries is not None and queries < self._queries)
        )
        # A counter can be absent until the first request after a restart, so its last value is kept till then.
        self._generated = generated or (0.0 if restarted else self._generated)
        self._queries = queries or (0.0 if restarted else self._queries)
        self._process_start = start or self._process_start
        return restarted
