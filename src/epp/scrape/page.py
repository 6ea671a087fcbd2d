"""Finds a few series in a page of Prometheus text, without parsing the thousand lines around them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from epp.config.resolved import MetricSpec

_MAX_LINE_BYTES = 16 * 1024
_MAX_SERIES = 4096
"""Bounds the time that one page can hold the event loop."""
_MAX_DRIFT_BYTES = 48
"""How far longer or shorter numbers may move a line. Less than a new series adds to a large page."""
_MAX_KEPT_LINES = 8

_LABEL = re.compile(rb'[ \t]*(\w+)[ \t]*=[ \t]*"([^"\\]*(?:\\.[^"\\]*)*)"[ \t]*(?:,[ \t]*|\Z)')
_ESCAPE = re.compile(r'\\([\\"n])')


class Sample(NamedTuple):
    labels: Mapping[str, str]
    value: float


@dataclass(slots=True)
class _Place:
    """Where a name's lines start and end, and how many there are."""

    pattern: re.Pattern[bytes]
    start: int
    end: int
    count: int
    spec: MetricSpec | None = None
    lines: Sequence[bytes] = ()
    samples: Sequence[Sample] = ()
    """What `spec` last found in these `lines`."""


class Page:
    """One endpoint's latest page.

    Searching a whole page for each name would be most of the cost of reading it. From one scrape to the next only
    some digits change, so it remembers where each name's lines were, what they said, and which names were absent.
    """

    def __init__(self, text: bytes = b"") -> None:
        self._text = text
        self._searched_bytes = len(text)
        """The page's size when `_places` was last emptied."""
        self._places: dict[str, _Place] = {}
        self.absent: set[str] = set()
        """Names that were searched for in vain. Most series of an engine are optional."""

    def load(self, text: bytes) -> None:
        """Takes the next scrape's text. If its size has changed by as much as a line, series may have come."""
        self._text = text
        if abs(len(text) - self._searched_bytes) > min(_MAX_DRIFT_BYTES, len(text) >> 10):
            self._searched_bytes = len(text)
            self._places.clear()
            self.absent.clear()

    def unload(self) -> None:
        """Frees the text, and keeps only what it knows of its layout."""
        self._text = b""

    def find(self, spec: MetricSpec) -> Sequence[Sample]:
        """The finite samples of exactly that name that carry the spec's labels. Broken lines are skipped."""
        if spec.name in self.absent or not (lines := self._lines(spec.name)):
            return []
        place = self._places[spec.name]
        if lines == place.lines and spec is place.spec:
            return place.samples
        samples = [sample for line in lines[:_MAX_SERIES] if (sample := _sample(line, spec))]
        if len(lines) <= _MAX_KEPT_LINES and max(map(len, lines)) <= _MAX_LINE_BYTES:
            place.spec, place.lines, place.samples = spec, lines, samples
        return samples

    def find_largest(self, spec: MetricSpec) -> Sample | None:
        """The largest of what `find` looks for. There may be thousands, so the others' labels are not read."""
        for line in sorted(self._lines(spec.name), key=_value, reverse=True)[:_MAX_SERIES]:
            if sample := _sample(line, spec):
                return sample
        return None

    def _lines(self, name: str) -> list[bytes]:
        """What follows the name on each of its lines: labels, a value, and perhaps a timestamp."""
        text = self._text
        if (place := self._places.get(name)) and place.start >= 0:
            end = text.find(b"\n", place.end)
            lines: list[bytes] = place.pattern.findall(text, place.start, end if end >= 0 else len(text))
            if len(lines) == place.count:
                return lines
        elif name in self.absent:
            return []
        needle, pattern = _patterns(name)
        if (first := text.find(needle)) >= 0:
            start, last = text.rfind(b"\n", 0, first) + 1, text.rfind(needle)
            end = text.find(b"\n", last)
            if lines := pattern.findall(b"\n" + text[start : end if end >= 0 else None]):
                start, end = start - 1 - _MAX_DRIFT_BYTES, last + _MAX_DRIFT_BYTES
                self._places[name] = _Place(pattern, start, end, len(lines))
                return lines
        self._places.pop(name, None)
        self.absent.add(name)
        return []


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
