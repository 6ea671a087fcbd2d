"""Finds a few series in a page of Prometheus text, without parsing the thousand lines around them."""

import math
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import NamedTuple

from epp.config.resolved import MetricSpec

_MAX_LINE_BYTES = 16 * 1024
_MAX_SERIES = 4096
"""Bounds the time that one page can hold the event loop."""
_MAX_DRIFT_BYTES = 48
"""How far longer or shorter numbers may move a line. Less than a new series adds to a large page."""
_ABSENT = 0, 0, 0

_LABEL = re.compile(rb'[ \t]*(\w+)[ \t]*=[ \t]*"([^"\\]*(?:\\.[^"\\]*)*)"[ \t]*(?:,[ \t]*|\Z)')
_ESCAPE = re.compile(r'\\([\\"n])')


class Sample(NamedTuple):
    labels: Mapping[str, str]
    value: float


class Page:
    """One endpoint's latest page.

    Searching a whole page for each name would be most of the cost of reading it. From one scrape to the next only
    the digits change, so it remembers where each name's lines were, and which names were absent.
    """

    def __init__(self, text: bytes = b"") -> None:
        self._text = text
        self._searched_bytes = len(text)
        """The page's size when `_places` was last emptied."""
        self._places: dict[str, tuple[int, int, int]] = {}
        """For each name, where its lines start and end, and how many there are."""

    def load(self, text: bytes) -> None:
        """Takes the next scrape's text. If its size has changed by as much as a line, series may have come."""
        self._text = text
        if abs(len(text) - self._searched_bytes) > min(_MAX_DRIFT_BYTES, len(text) >> 10):
            self._searched_bytes = len(text)
            self._places.clear()

    def unload(self) -> None:
        """Frees the text, and keeps only what it knows of its layout."""
        self._text = b""

    def find(self, spec: MetricSpec) -> list[Sample]:
        """The finite samples of exactly that name that carry the spec's labels. Broken lines are skipped."""
        if self._places.get(spec.name) is _ABSENT:
            return []
        return [sample for line in self._lines(spec.name)[:_MAX_SERIES] if (sample := _sample(line, spec))]

    def find_largest(self, spec: MetricSpec) -> Sample | None:
        """The largest of what `find` looks for. There may be thousands, so the others' labels are not read."""
        for line in sorted(self._lines(spec.name), key=_value, reverse=True)[:_MAX_SERIES]:
            if sample := _sample(line, spec):
                return sample
        return None

    def _lines(self, name: str) -> list[bytes]:
        """What follows the name on each of its lines: labels, a value, and perhaps a timestamp."""
        text, (needle, pattern) = self._text, _patterns(name)
        if place := self._places.get(name):
            start, end, count = place
            if not count:
                return []
            end = text.find(b"\n", end)
            if (
                start >= 0
                and len(lines := pattern.findall(text, start, end if end >= 0 else len(text))) == count
            ):
                return lines
        if (first := text.find(needle)) < 0:
            self._places[name] = _ABSENT
            return []
        start, last = text.rfind(b"\n", 0, first) + 1, text.rfind(needle)
        end = text.find(b"\n", last)
        lines = pattern.findall(b"\n" + text[start : end if end >= 0 else None])
        self._places[name] = start - 1 - _MAX_DRIFT_BYTES, last + _MAX_DRIFT_BYTES, len(lines)
        return lines


@cache
def _patterns(name: str) -> tuple[bytes, re.Pattern[bytes]]:
    return name.encode(), re.compile(rb"\n[ \t]*%b([{ \t].*)" % re.escape(name.encode()))


def _value(line: bytes) -> float:
    """The line's value, or minus infinity if it has no finite one."""
    try:
        value = float(line[line.rfind(b"}") + 1 :].split(None, 1)[0])
    except (IndexError, ValueError):
        return -math.inf
    return value if math.isfinite(value) else -math.inf


def _sample(line: bytes, spec: MetricSpec) -> Sample | None:
    if len(line) > _MAX_LINE_BYTES or (value := _value(line)) == -math.inf:
        return None
    braced, brace, _ = line.rpartition(b"}")
    labels = _labels(braced) if brace else {}
    if labels is None:
        return None
    for label, wanted in spec.labels:
        if labels.get(label, "") != wanted:
            return None
    return Sample(labels, value)


# Label sets hardly change from scrape to scrape or from pod to pod, and vLLM's longest has forty labels.
@lru_cache(maxsize=512)
def _labels(braced: bytes) -> Mapping[str, str] | None:
    before, brace, text = braced.partition(b"{")
    if before.strip() or not brace:
        return None
    labels, at, text = {}, 0, text.strip()
    while at < len(text):
        if not (match := _LABEL.match(text, at)):
            return None
        value = match[2].decode(errors="replace")
        labels[match[1].decode()] = _ESCAPE.sub(lambda m: "\n" if m[1] == "n" else m[1], value)
        at = match.end()
    return labels
