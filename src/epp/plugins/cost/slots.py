"""How many sequences an engine runs at once. Few engines say, so it is learned from their gauges."""

import math

from epp.plugin import Metrics

_FULL_MEMORY = 0.8
"""Above this KV usage, requests may be waiting for memory and not for a slot."""


class SequenceLimit:
    """An engine is at its limit when requests wait, and go on waiting, while it runs as many as it ever has."""

    __slots__ = ("_progress_when_full", "known", "peak")

    def __init__(self) -> None:
        self.known = math.inf
        """The limit that it reported or showed, if any."""
        self.peak = 0
        """The most that it has been seen to run."""
        self._progress_when_full: int | None = None

    def observe(self, metrics: Metrics, progress: int) -> None:
        """Takes a scrape. `progress` grows whenever the engine has had the chance to admit a request."""
        running = metrics.running or 0
        if running > self.peak:
            self.peak, self.known, self._progress_when_full = running, math.inf, None
        if metrics.max_running and metrics.max_running >= running:
            self.known = metrics.max_running
        elif not (metrics.waiting and running == self.peak > 0 and (metrics.kv_usage or 0) < _FULL_MEMORY):
            self._progress_when_full = None
        elif self._progress_when_full is None:
            self._progress_when_full = progress
        elif progress > self._progress_when_full:
            # One scrape proves nothing: requests also wait for the step in progress to end.
            self.known = running
