"""Reads page after page of one endpoint, looking only where the wanted families were before."""

import math
from copy import copy

from epp.core.types import Metrics
from epp.scrape.engines import Engine

_SURVEY_EVERY = 10.0
_DRIFT = 128
"""Bytes. Counters change a page's length by less than this, and a new family by more."""
_REACH = 1024


class Reader:
    """Searching 50 KB for five names is much of what a scrape costs, and a page's layout seldom changes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._places: list[tuple[bytes, int]] = []
        """The TYPE line of each family, and where to start looking for it."""
        self._length = 0
        self._surveyed = -math.inf
        self._excerpt = b""
        self._metrics = Metrics()

    def read(self, page: bytes, now: float) -> Metrics:
        if now - self._surveyed > _SURVEY_EVERY or abs(len(page) - self._length) > _DRIFT:
            return self._survey(page, now)
        if not (excerpt := self._cut(page)):
            return self._engine.read(page)
        if excerpt != self._excerpt:
            self._excerpt, self._metrics = excerpt, self._engine.read(excerpt)
        return copy(self._metrics)

    def _survey(self, page: bytes, now: float) -> Metrics:
        self._length, self._surveyed = len(page), now
        markers = [b"# TYPE %b " % name.encode() for name in self._engine.names()]
        self._places = [(marker, max(0, at - _REACH)) for marker in markers if (at := page.find(marker)) >= 0]
        self._excerpt, self._metrics = self._cut(page), self._engine.read(page)
        if self._engine.read(self._excerpt) != self._metrics:
            # This page does not keep each family together under its TYPE line.
            self._places = []
        return copy(self._metrics)

    def _cut(self, page: bytes) -> bytes:
        families = []
        for marker, near in self._places:
            if (start := page.find(marker, near, near + 2 * _REACH)) < 0:
                return b""
            families.append(page[start : page.find(b"\n#", start) + 1 or None])
        return b"\n".join(families)
